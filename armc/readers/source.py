"""What a reader gives. No later stage knows which format the model came in."""

import abc
from collections.abc import Callable, Sequence

from torch import Tensor

from armc.frontend.model import Model
from armc.ir.module import Module
from armc.options import Options

Original = Callable[[str, Sequence[Tensor]], list[Tensor]]  # from a method's name and its inputs to its outputs


class Source(abc.ABC):
    model: Model  # for its example inputs, samples and labels

    @property
    @abc.abstractmethod
    def is_quantized(self) -> bool:
        """Whether it brings scales for its activations, and so needs no --int."""

    @abc.abstractmethod
    def trace(self, options: Options, *, quantized: bool, warn: Callable[[str], None]) -> Module:
        """A new module of primitives. The scales that the model brings are in its nodes and its ports' formats."""

    @abc.abstractmethod
    def original(self) -> Original:
        """The model as its author wrote it, with fresh state that carries over from call to call."""

    @abc.abstractmethod
    def as_text(self) -> str:
        """For --intermediates."""

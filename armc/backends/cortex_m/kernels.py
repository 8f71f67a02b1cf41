"""How a kernel is called, and the table of substitutions."""

import contextlib
import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from armc.backends.emitter import Emitter, constant
from armc.core.errors import Refusal, at_most
from armc.core.qparams import QParams, fixed_point
from armc.ir.graph import Op, Shape
from armc.pte import memory
from armc.pte.program import Tensor
from armc.report.instructions import instructions_of
from armc.targets import Core
from armc.tosa.autotuner import MARGIN, SCRATCH_WEIGHT

NO_CLAMP = (-128, 127)
UINT16_MAX, INT16_MAX = 2**16 - 1, 2**15 - 1  # CMSIS-NN narrows many sizes and positions to these, and checks none


@dataclass(frozen=True)
class Quantized:
    tensor: Tensor
    qparams: QParams

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    def view(self, *shape: int) -> "Quantized":
        rest = self.tensor.nbytes // max(abs(math.prod(shape)), 1)
        return replace(self, tensor=self.tensor.view(tuple(rest if size == -1 else size for size in shape)))


Form = Callable[["Kernels", Quantized], Quantized]


@dataclass
class Kernels:
    emitter: Emitter
    core: Core

    def call(self, name: str, args: Sequence[Any], shape: Sequence[int], qparams: QParams) -> Quantized:
        values = [
            arg.tensor if isinstance(arg, Quantized) else constant(arg) if isinstance(arg, np.ndarray) else arg
            for arg in args
        ]
        return Quantized(
            self.emitter.call(name if "::" in name else f"cortex_m::{name}.out", values, "int8", shape), qparams
        )

    def scratch(self, query: str, **geometry: Any) -> Tensor:
        """A buffer of the size that CMSIS-NN asks for on this core."""
        library = importlib.import_module("executorch.backends.cortex_m.library.cmsis_nn")
        backend = getattr(library.Backend, self.core.family.upper())
        size = getattr(library, f"{query}_buffer_size")(backend, library.DataType.A8W8, **geometry)
        return Tensor("uint8", (int(size),))

    def cheapest(self, forms: Sequence[Form], x: Quantized) -> Quantized:
        """Weighs each form's estimated instructions and its memory, as for an NPU. The first is the plain one."""
        best, lowest = forms[0], math.inf
        for form in forms if forms[1:] else ():
            with contextlib.suppress(Refusal):
                if (price := self._price(form, x)) < lowest * MARGIN:
                    best, lowest = form, price
        return best(self, x)

    def _price(self, form: Form, x: Quantized) -> float:
        trial = Kernels(Emitter(), self.core)
        form(trial, Quantized(Tensor("int8", x.shape), x.qparams))
        method = trial.emitter.method
        memory.plan(method)
        count = sum(instructions_of(call, self.core.family) or math.inf for call in method.instructions)
        return float(count * method.arenas[1] ** SCRATCH_WEIGHT)


Substitution = Callable[..., Quantized]
SUBSTITUTIONS: dict[type[Op], tuple[Substitution, str, str]] = {}


def substitutes(*kinds: type[Op], kernel: str, serves: str) -> Callable[[Substitution], Substitution]:
    def register(function: Substitution) -> Substitution:
        SUBSTITUTIONS.update(dict.fromkeys(kinds, (function, kernel, serves)))
        return function

    return register


def multiplier_of(factor: float, largest_operand: float = 0) -> tuple[int, int]:
    """Here a positive shift goes left. It comes before the product, and wraps around."""
    multiplier, shift = fixed_point(factor)
    at_most("its rescale's left shift", 31 - shift, min(max(31 - int(largest_operand).bit_length(), 0), 16))
    return (multiplier, 31 - shift) if shift <= 62 else (0, 0)

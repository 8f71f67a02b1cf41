"""What a call of a CPU kernel can be asked."""

import dataclasses
import functools
import importlib
import typing
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from armc import codegen
from armc.c.code import Code, Inexpressible
from armc.codegen.layers import Layer, Picture
from armc.kernels.loops import Loops, instructions_in
from armc.schedule import Step, Tensor
from armc.schedule.tensors import tensors_in

UINT16_MAX, INT16_MAX = 2**16 - 1, 2**15 - 1  # CMSIS-NN narrows many sizes and positions to these, and checks none


class Overlap(NamedTuple):
    """The C allows an operand and a result to share bytes, if `lower` starts at least `lead` bytes before `upper`."""

    lower: Tensor
    upper: Tensor
    lead: int = 0


class Call(Step):
    @property
    def kernel(self) -> str:
        """ExecuTorch's name for it, such as `aten::add.out`."""
        raise NotImplementedError

    @property
    def args(self) -> list[Any]:
        """As in a .pte, where the result comes twice: as the `out` argument, and as the return value."""
        raise NotImplementedError

    @property
    def operator(self) -> str:
        """Its name without the overload."""
        return self.kernel.partition(".")[0]

    @property
    def only_converts(self) -> bool:
        """Quantizing, casting and copying are part of any program; a change of layout is work."""
        return False

    @property
    def is_integer_kernel(self) -> bool:
        """Whether it is among those that a Cortex-M's layers are meant to run on."""
        return False

    @property
    def is_only_in_c(self) -> bool:
        """Whether ExecuTorch lacks the kernel."""
        return self.kernel.startswith("armc::")

    def loops(self, family: str) -> Loops | None:
        """The path that ExecuTorch's kernel takes on this family of cores, and how often each of its loops turns."""
        return None

    def instructions(self, family: str) -> int | None:
        """An estimate for ExecuTorch's kernel, if it has one."""
        loops = self.loops(family)
        return instructions_in(loops, family) if loops else None

    def reference(self, read: Callable[[Tensor], np.ndarray]) -> list[np.ndarray] | None:
        """Its results on the host, without the scratch. None leaves that to the PyTorch operator of its name.

        The arrays have their axes in the order in which they are stored.
        """
        return None

    def overlaps(self) -> list[Overlap]:
        return []

    def write_c(self, c: Code) -> None:
        """Raises Inexpressible."""
        raise NotImplementedError


KERNELS: dict[str, type["Kernel"]] = {}


class Kernel(Call):
    """A dataclass whose fields are the arguments of the ExecuTorch kernel `NAME`, in their order."""

    NAME: ClassVar[str]
    out: Tensor

    def __init_subclass__(cls) -> None:
        if "NAME" in vars(cls):
            KERNELS[cls.NAME] = cls

    @classmethod
    def accepts(cls, args: Sequence[Any]) -> bool:
        types = list(_signature(cls).values())
        return len(args) == len(types) + 1 and all(map(_has_type, args, types))

    @property
    def kernel(self) -> str:
        return self.NAME

    @property
    def args(self) -> list[Any]:
        return [*(getattr(self, name) for name in _signature(type(self))), self.out]

    @property
    def reads(self) -> list[Tensor]:
        return tensors_in(getattr(self, name) for name in _signature(type(self)) if name not in ("scratch", "out"))

    @property
    def writes(self) -> list[Tensor]:
        return tensors_in([getattr(self, "scratch", None), self.out])

    @property
    def is_integer_kernel(self) -> bool:
        return self.NAME.startswith("cortex_m::") or self.is_only_in_c

    def prepare(self, family: str) -> None:
        """Checks its limits, and sizes its scratch for this family of cores. Raises Refusal."""

    @property
    def operands(self) -> list[Tensor]:
        """The tensors that it computes on, without its weights and tables."""
        return tensors_in(getattr(self, name, None) for name in ("x", "y"))

    def as_layer(self) -> Layer | None:
        """What `armc.codegen` calls its work, if that covers these arguments. It gives the C and the reference."""
        return None

    @functools.cached_property
    def layer(self) -> Layer | None:
        is_int8 = all(tensor.dtype == "int8" for tensor in (*self.operands, self.out))
        return self.as_layer() if is_int8 or self.is_only_in_c else None

    def reference(self, read: Callable[[Tensor], np.ndarray]) -> list[np.ndarray] | None:
        return [codegen.reference(self.layer, *map(read, self.operands))] if self.layer else None

    def write_c(self, c: Code) -> None:
        raise Inexpressible("armc has no C for such arguments")


def _signature(kernel: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(kernel) if not field.kw_only}


def _has_type(value: object, wanted: Any) -> bool:
    if typing.get_origin(wanted) is list:
        return isinstance(value, list) and all(isinstance(each, typing.get_args(wanted)) for each in value)
    return isinstance(value, (int, float) if wanted is float else wanted)


def no_scratch() -> Tensor:
    """Until `prepare` knows the size."""
    return Tensor("uint8", (0,))


def cmsis_nn_scratch(function: str, family: str, **geometry: Any) -> Tensor:
    """A buffer of the size that CMSIS-NN asks for."""
    library = importlib.import_module("executorch.backends.cortex_m.library.cmsis_nn")
    backend = getattr(library.Backend, family.upper())
    size = getattr(library, f"{function}_buffer_size")(backend, library.DataType.A8W8, **geometry)
    return Tensor("uint8", (int(size),))


def pair(values: Sequence[int]) -> tuple[int, int]:
    """Vertical, horizontal."""
    vertical, horizontal = values
    return vertical, horizontal


def picture(tensor: Tensor) -> Picture:
    batch, height, width, channels = tensor.shape
    return batch, height, width, channels

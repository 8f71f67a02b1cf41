"""ExecuTorch's portable kernels. PyTorch runs them on the host, so most need only their C."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from armc.c.code import Code, Inexpressible
from armc.kernels.call import Call, Overlap
from armc.kernels.loops import Loops
from armc.schedule import Tensor
from armc.schedule.tensors import tensors_in

F = TypeVar("F", bound=Callable[..., None])
_MODES = ("none", "tanh", "floor", "trunc")
_CONVERSIONS = ("quantize_per_tensor", "et_view", "copy_", "_to_dim_order_copy", "_clone_dim_order")
_MOVERS = ("_copy", "::cat", "::flip", "::index_select", "::gather", "::index_put", "::clone")


@dataclass(frozen=True)
class Form:
    """Each function takes the kernel's arguments, with its results last."""

    write: Callable[..., None]  # after the code
    loops: Callable[..., Loops] | None = None
    reference: Callable[..., list[np.ndarray]] | None = None  # where PyTorch's results would differ from the C's
    is_elementwise: bool = False  # and runs backwards, so its result may start at or after an operand of its shape
    is_in_place: bool | Callable[..., bool] = False  # its first result may start at or before its first operand


FORMS: dict[str, Form] = {}


def portable(*names: str, **traits: Any) -> Callable[[F], F]:
    """Registers the function that writes these kernels' C. `traits` are the other fields of a `Form`."""

    def register(write: F) -> F:
        FORMS.update(dict.fromkeys(names, Form(write, **traits)))
        return write

    return register


@dataclass(eq=False)
class Portable(Call):
    name: str
    arguments: list[Any]

    @property
    def kernel(self) -> str:
        return self.name

    @property
    def args(self) -> list[Any]:
        return self.arguments

    @property
    def reads(self) -> list[Tensor]:
        operands = tensors_in(self.arguments[:-1])
        if self.operator.endswith("_"):  # it works in place
            return operands
        results = self.writes
        return [tensor for tensor in operands if tensor not in results]

    @property
    def writes(self) -> list[Tensor]:
        return tensors_in(self.arguments[-1:])

    @property
    def only_converts(self) -> bool:
        shapes = {tensor.shape for tensor in self.tensors}
        layouts = {(tensor.shape, tensor.dim_order) for tensor in self.tensors}
        return self.operator.endswith(_CONVERSIONS) and len(layouts) == len(shapes)

    @property
    def is_integer_kernel(self) -> bool:
        gives_codes = any(x.dtype in ("int8", "int16") for x in self.writes[-1:])
        return (gives_codes and self.operator.endswith(_MOVERS)) or self.name.startswith("cortex_m::")

    def loops(self, family: str) -> Loops | None:
        form = FORMS.get(self.name)
        has_work = any(result.size for result in self.writes)
        return form.loops(*self.arguments[:-1]) if form and form.loops and has_work else None

    def reference(self, read: Callable[[Tensor], np.ndarray]) -> list[np.ndarray] | None:
        form = FORMS.get(self.name)
        if not form or not form.reference or any(tensor.dim_order for tensor in self.tensors):
            return None
        return form.reference(*(read(each) if isinstance(each, Tensor) else each for each in self.arguments[:-1]))

    def overlaps(self) -> list[Overlap]:
        form = FORMS.get(self.name)
        if not form or not self.reads or not self.writes:
            return []
        out = self.writes[0]
        if not form.is_elementwise:
            is_in_place = form.is_in_place(*self.arguments[:-1]) if callable(form.is_in_place) else form.is_in_place
            is_row_major = not any(tensor.dim_order for tensor in self.tensors)
            return [Overlap(out, self.reads[0])] if is_in_place and is_row_major else []
        alike = [x for x in self.reads if (x.shape, x.dim_order) == (out.shape, out.dim_order)]
        return [Overlap(x, out) for x in alike if x.nbytes <= out.nbytes]

    def write_c(self, c: Code) -> None:
        if self.name not in FORMS:
            raise Inexpressible("armc has no C for that kernel")
        # A file may hold text where a number belongs, and numbers go into the C as they are.
        for argument in self.arguments:
            for each in argument if isinstance(argument, list) else [argument]:
                if isinstance(each, str) and each not in _MODES:
                    raise Inexpressible("it takes text")
        if any(result.size for result in self.writes):
            FORMS[self.name].write(c, *self.arguments[:-1])

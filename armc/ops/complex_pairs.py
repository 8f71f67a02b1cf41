"""Complex numbers, as pairs of real tensors. A pair lasts only while the model is traced."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from armc.core.torch_private import pytree
from armc.ir.graph import Op, Traced, node_of, tensor_of, wide
from armc.ops.registry import converts, converts_complex
from armc.ops.tables import Table
from armc.ops.tracing import active
from armc.ops.views import blank

Number = Tensor | complex
Function = Callable[..., Any]


@dataclass(frozen=True)
class Pair(Op):
    """Its readers take its two operands, so it never stays in the graph."""

    def evaluate(self, real: Tensor, imag: Tensor) -> Tensor:
        return torch.complex(real, imag)


def parts(z: Number) -> tuple[Any, Any]:
    """A real operand's imaginary part is the number 0."""
    if not isinstance(z, Tensor):
        return z.real, z.imag
    if not z.is_complex():
        return z, 0
    if not isinstance(z, Traced):
        return z.real.float(), z.imag.resolve_neg().float()
    real, imag = map(tensor_of, node_of(z).inputs)
    return real, imag


def _is_zero(x: Any) -> bool:
    return not isinstance(x, Traced) and not torch.as_tensor(x).any()


@converts("complex", is_direct=True)
def pair(real: Any, imag: Any) -> Tensor:
    return Pair()(*(x.float() for x in torch.broadcast_tensors(*map(_tensor, (real, imag)))))


def _tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else torch.tensor(float(x))


@converts("polar", is_direct=True)
def polar(size: Tensor, angle: Tensor) -> Tensor:
    return pair(size * angle.cos(), size * angle.sin())


@converts("view_as_complex", is_direct=True)
def view_as_complex(x: Tensor) -> Tensor:
    return pair(x[..., 0], x[..., 1])


@converts_complex("view_as_real")
def view_as_real(_: Function, z: Tensor) -> Tensor:
    return torch.stack(parts(z), -1)


@converts_complex("real")
def real_part(_: Function, z: Tensor) -> Any:
    return parts(z)[0]


@converts_complex("imag")
def imaginary_part(_: Function, z: Tensor) -> Any:
    return parts(z)[1]


@converts_complex("conj _conj conj_physical _conj_physical")
def conjugate(_: Function, z: Tensor) -> Tensor:
    real, imag = parts(z)
    return pair(real, -imag)


@converts_complex(
    "alias clone contiguous detach resolve_conj resolve_neg view reshape _unsafe_view squeeze unsqueeze permute "
    "transpose t expand repeat slice select split split_with_sizes unbind flip roll unfold index index_select gather "
    "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d neg sum mean cumsum"
)
def on_each_part(func: Function, z: Tensor, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("dtype", None)
    return pytree.tree_map(pair, *(func(part, *args, **kwargs) for part in parts(z)))


def _part(operands: Any, which: int) -> Any:
    def part(z: Number) -> Any:
        x = parts(z)[which]
        return torch.zeros(z.shape) if isinstance(z, Tensor) and not isinstance(x, Tensor) else x

    return pytree.tree_map_only((Tensor, complex, float, int), part, operands)


@converts_complex("cat stack")
def joined(func: Function, tensors: list[Tensor], *args: Any) -> Tensor:
    return pair(*(func(_part(tensors, which), *args) for which in (0, 1)))


@converts_complex("slice_scatter select_scatter copy")
def written(func: Function, z: Tensor, source: Tensor, *args: Any) -> Any:
    real, imag = (func(*_part([z, source], which), *args) for which in (0, 1))
    return pair(real, imag) if z.is_complex() else real


@converts_complex("where")
def where(_: Function, mask: Tensor, *branches: Number) -> Tensor:
    return pair(*(torch.where(mask, *_part(branches, which)) for which in (0, 1)))


@converts_complex("masked_fill")
def masked_fill(func: Function, z: Tensor, mask: Tensor, value: Number) -> Tensor:
    return where(func, mask, value, z)


@converts_complex("constant_pad_nd")
def constant_pad(func: Function, z: Tensor, amounts: list[int], value: complex = 0) -> Tensor:
    return pair(*(func(part, amounts, fill) for part, fill in zip(parts(z), parts(value), strict=True)))


@converts_complex("zeros_like ones_like full_like new_zeros new_ones new_full")
def made_alike(func: Function, z: Tensor, *args: Any, **kwargs: Any) -> Any:
    return func(blank(z), *args, **kwargs)


@converts_complex("_to_copy")
def to_copy(_: Function, z: Tensor, *, dtype: torch.dtype | None = None, **__: Any) -> Any:
    real, imag = parts(z)
    if dtype == torch.bool:
        return (real != 0) | (imag != 0)
    return pair(real, imag) if dtype is None or dtype.is_complex else real.to(dtype)


def _total(*terms: tuple[int, Any]) -> Any:
    """Of terms with their signs, leaving out those that are the number 0."""
    total: Any = 0
    for sign, term in terms:
        if isinstance(term, Tensor) or term:
            is_first = not isinstance(total, Tensor) and not total
            if sign < 0:
                total = total - term
            elif is_first:
                total = term
            else:
                total = total + term
    return total


def _register_sum(name: str, first: int, second: int) -> None:
    @converts_complex(name)
    def total(_: Function, z: Tensor, other: Number, alpha: complex = 1) -> Tensor:
        x, y = (z, other) if first > 0 else (other, z)
        terms = zip(parts(x), parts(y if alpha == 1 else y * alpha), strict=True)
        return pair(*(_total((1, a), (first * second, b)) for a, b in terms))


_register_sum("add", 1, 1)
_register_sum("sub", 1, -1)
_register_sum("rsub", -1, 1)


@converts_complex("mul matmul mm bmm mv dot")
def product(func: Function, z: Tensor, other: Number) -> Tensor:
    (a, b), (c, d) = parts(z), parts(other)

    def times(x: Any, y: Any) -> Any:
        if _is_zero(x) or _is_zero(y):
            return 0
        return func(x, y) if isinstance(y, Tensor) else x * y

    real, imag = _total((1, times(a, c)), (-1, times(b, d))), _total((1, times(a, d)), (1, times(b, c)))
    return pair(
        real if any(isinstance(x, Tensor) for x in (real, imag)) else torch.zeros_like(func(a, _tensor(c))), imag
    )


@converts_complex("div true_divide")
def quotient(_: Function, z: Number, other: Number) -> Tensor:
    (a, b), (c, d) = parts(z), parts(other)
    if _is_zero(d):
        return pair(a / c, b / c if isinstance(b, Tensor) or b else 0)
    if not isinstance(other, Traced):
        return product(torch.mul, torch.as_tensor(z), 1 / other)
    power = c * c + d * d
    return pair(*(part / power for part in parts(other.conj() * z)))


@converts_complex("reciprocal")
def reciprocal(func: Function, z: Tensor) -> Tensor:
    return quotient(func, 1.0, z)


@converts_complex("pow")
def power(_: Function, z: Number, exponent: Number) -> Any:
    if not isinstance(z, Tensor) or not isinstance(exponent, (int, float)):
        return NotImplemented
    return z * z if exponent == 2 else polar(z.abs() ** exponent, z.angle() * exponent)


@converts_complex("abs")
def magnitude(_: Function, z: Tensor) -> Tensor:
    return torch.hypot(*parts(z))


@converts_complex("sgn")
def direction(_: Function, z: Tensor) -> Tensor:
    return z / z.abs().clamp(min=torch.finfo(torch.float32).tiny)


@converts_complex("exp")
def exponential(_: Function, z: Tensor) -> Tensor:
    real, imag = parts(z)
    return polar(real.exp(), imag)


@converts_complex("angle")
def angle(_: Function, z: Tensor) -> Tensor:
    return torch.atan2(*reversed(parts(z)))


@converts("atan2", "quantized only")
def atan2(y: Tensor, x: Tensor) -> Any:
    """Within each quadrant, the angle is a smooth function of |y| / (|y| + |x|)."""
    if not active().quantized or active().target.core or active().refusal:
        return NotImplemented
    y, x = wide(y.float()), wide(x.float())
    height, width = wide(y.abs()), wide(x.abs())
    first = wide(wide(height / wide(height + width + 1e-20)).clamp(0, 1))
    first = wide(Table(lambda share: torch.atan2(share, 1 - share))(first))
    upper = wide(torch.where(x < 0, wide(math.pi - first), first))
    return torch.where(y < 0, -upper, upper)

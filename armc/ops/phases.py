"""Sines and cosines of a position times a frequency, as in rotary embeddings.

The angle grows with the position, so no scale holds it finely enough. In fixed point, the low bits of the product
are the angle less its whole turns.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from armc.core.errors import Refusal
from armc.core.qparams import INT16, INT32
from armc.ir.graph import Lowering, Node, Op, Shape, node_of, tensor_of
from armc.ops.arithmetic import Affine, Div, Mul
from armc.ops.casts import Cast
from armc.ops.movement import Concat, Expand
from armc.ops.registry import converts
from armc.ops.tables import Table
from armc.ops.tracing import active
from armc.ops.transposes import Permute, inverse, permuted
from armc.ops.views import Reshape, reshaped
from armc.tosa import build
from armc.tosa.dialect import Value

_HEADROOM = 4  # times the positions that calibration saw


@dataclass(frozen=True, eq=False)
class RangeReduce(Op):
    """position * frequencies, brought into -pi to pi."""

    frequencies: Tensor

    def evaluate(self, positions: Tensor) -> Tensor:
        return torch.remainder(positions.float() * self.frequencies + math.pi, 2 * math.pi) - math.pi

    def permuted(self, perm: Shape) -> Self:
        return replace(self, frequencies=self.frequencies.permute(inverse(perm)))

    def lower(self, ctx: Lowering, node: Node, positions: Value) -> Value:
        seen, turns = node.inputs[0].plan.seen, self.frequencies.double().numpy() / (2 * math.pi)
        furthest = max(_HEADROOM * max(map(abs, seen)) if seen else 0, 1024) * max(abs(turns).max(), 2**-10)
        bits = min(30 - math.ceil(math.log2(furthest)), 28)
        if bits < 16:
            raise Refusal(f"its angle reaches {furthest / _HEADROOM:,.0f} turns, too many for 32 bits")
        steps = build.constant(turns * 2**bits, INT32)
        product = build.elementwise("MUL", [build.requantize(positions, INT32), steps], INT32)
        shifted = build.elementwise("ARITHMETIC_RIGHT_SHIFT", [product, build.scalar(bits - 16, product)], INT32)
        phase = build.relabel(build.unary("CAST", shifted, INT16), replace(INT16, scale=math.pi / 32767))
        return build.requantize(phase, node.qparams)


def _as_product(angle: Node) -> tuple[Node, Tensor] | None:
    """Integer positions and constant frequencies of the angle's rank, whose product it is."""
    op, operands = angle.op, [x for x in dict.fromkeys(angle.inputs) if not x.is_constant]
    if isinstance(op, Cast) and angle.inputs[0].dtype in (torch.int64, torch.int32):
        return angle.inputs[0], torch.ones([1] * angle.rank)
    is_linear = isinstance(op, (Affine, Mul, Div, Permute, Reshape, Concat, Expand))
    if len(operands) != 1 or not angle.is_float or not is_linear:
        return None
    found = _as_product(operands[0])
    if not found:
        return None
    positions, frequencies = found
    if isinstance(op, Affine) and not op.offset.any():
        return positions, frequencies * op.scale
    constants = [x.example for x in angle.inputs if x.is_constant]
    if isinstance(op, Mul) and constants:
        return positions, frequencies * constants[0] * op.factor
    if isinstance(op, Div) and angle.inputs[1].is_constant:
        return positions, frequencies / angle.inputs[1].example
    if isinstance(op, Permute):
        return permuted(positions, op.perm), frequencies.permute(op.perm)
    if isinstance(op, Expand):
        return positions, frequencies.expand(
            [n if p == 1 else f for n, p, f in zip(op.shape, positions.shape, frequencies.shape, strict=True)]
        )
    if isinstance(op, Concat) and len(set(angle.inputs)) == 1 and positions.shape[op.axis] == 1:
        return positions, torch.cat([frequencies] * len(angle.inputs), op.axis)
    if isinstance(op, Reshape) and frequencies.numel() == 1:
        return reshaped(positions, op.shape), frequencies.reshape([1] * angle.rank)
    if isinstance(op, Reshape) and positions.size == 1:
        return reshaped(positions, [1] * angle.rank), frequencies.reshape(op.shape)
    return None


def _register(name: str) -> None:
    @converts(name, "of an integer position times constants, exact at any position")
    def periodic(angle: Tensor) -> Any:
        found = _as_product(node_of(angle)) if active().quantized and not active().target.core else None
        if found is None:
            return NotImplemented
        phase = RangeReduce(found[1]).on(found[0]).hinted(min_bits=16, bounds=(-math.pi, math.pi))
        return tensor_of(Table(getattr(torch, name), name).on(phase))


_register("sin")
_register("cos")

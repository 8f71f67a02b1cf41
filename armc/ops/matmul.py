"""Products of two computed tensors. A product with a constant matrix is a linear layer."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from armc.core.errors import Refusal
from armc.core.qparams import QParams
from armc.ir.graph import Lowering, Node, Op, Traced, wide
from armc.ops.convolution import multiplicand
from armc.ops.kernels import ACCUMULATORS
from armc.ops.registry import converts, declare
from armc.ops.transposes import permuted
from armc.targets import Target
from armc.tosa import build
from armc.tosa.autotuner import Form
from armc.tosa.dialect import Value

_WORTH_A_TRIAL = 4096  # elements
_UNFUSED = ("INPUT", "CONCAT", "PAD", "SCATTER")
_MOST_PARTS, _MOST_SINGLES = 7, 16


@dataclass(frozen=True)
class MatMul(Op):
    """The leading axes of both operands are the same."""

    factor: float = 1.0
    is_by_rows: bool = False  # the right operand comes transposed, so that rows are multiplied with rows

    def evaluate(self, x: Tensor, y: Tensor) -> Tensor:
        y = y.mT if self.is_by_rows else y
        return x @ y if self.factor == 1 else x @ y * self.factor

    def resolution(self, *steps: float) -> float:
        return math.prod(steps) * self.factor

    def reads_int16(self, target: Target) -> bool:
        return target.has_int16 and target.has_int16_matmul

    def products(self, node: Node) -> int:
        return node.size * node.inputs[0].shape[-1]

    def lower(self, ctx: Lowering, node: Node, x: Value, y: Value) -> Value:
        x, y = (
            build.reshape(multiplicand(each, source, self.reads_int16(ctx.target)), (-1, *each.shape[-2:]))
            for each, source in zip((x, y), node.inputs, strict=True)
        )
        if x.dtype != y.dtype:
            x, y = build.as_int16(x), build.as_int16(y)

        if self.is_by_rows and ctx.target.npu and ctx.target.npu.has_chaining and build.viewed(y).op in _UNFUSED:
            y = build.copied(y)  # or Vela makes a slower copy of its own

        def whole(x: Value, y: Value) -> Value:
            y = _swapped(y) if self.is_by_rows else y
            sums = Value("MATMUL", [x, y], QParams(ACCUMULATORS[x.dtype], x.qparams.scale * y.qparams.scale))
            if x.qparams.is_float:
                return build.scaled(sums, self.factor)
            return build.rescale(sums, sums.qparams.scale * self.factor / node.qparams.scale, node.qparams)

        def transposed(x: Value, y: Value) -> Value:
            return _swapped(whole(y, x))

        def in_parts(x: Value, y: Value, size: int) -> Value:
            starts = range(0, x.shape[0], size)
            return build.concat([whole(build.narrow(x, 0, at, size), build.narrow(y, 0, at, size)) for at in starts], 0)

        forms: dict[str, Form] = {"matmul": whole}
        if self.is_by_rows and not ctx.target.has_int16_matmul and x.size >= _WORTH_A_TRIAL:
            # The U55 holds one int32 product for each element of the left operand, and that usually sets the peak.
            forms["matmul of the transposes"] = transposed
            batch = x.shape[0]
            parts = next((n for n in range(2, _MOST_PARTS + 1) if batch % n == 0), None)
            if parts:
                for size in [batch // parts, 1] if batch <= _MOST_SINGLES else [batch // parts]:
                    forms[f"matmul in parts, {size} at a time"] = functools.partial(in_parts, size=size)
        return build.reshape(ctx.choose(forms, x, y, max_slowdown=1.1, scratch_weight=0.5), node.shape)


def product_by_rows(node: Node) -> Node | None:
    """x @ y   becomes   x @ (y.mT).mT

    An NPU multiplies rows with rows, so Vela transposes the right operand. It then cancels the outer transpose, and
    armc can merge the inner one with those before it.
    """
    if not isinstance(node.op, MatMul) or node.op.is_by_rows:
        return None
    (x, y), rank = node.inputs, node.rank
    return replace(node.op, is_by_rows=True).on(x, permuted(y, (*range(rank - 2), rank - 1, rank - 2)))


def _swapped(x: Value) -> Value:
    """On four axes, or Vela does not see that it undoes its own."""
    batch, rows, columns = x.shape
    swapped = Value("TRANSPOSE", [build.reshape(x, (1, *x.shape))], x.qparams, perm=(0, 1, 3, 2))
    return build.reshape(swapped, (batch, columns, rows))


@converts("matmul mm bmm mv dot", lambda target: "" if target.has_int16_matmul else "computed operands are int8")
def matmul(x: Tensor, y: Tensor) -> Any:
    if not x.is_floating_point():
        if x.dim() == y.dim() and x.dim() in (2, 3):
            raise Refusal("it multiplies integer matrices", "convert its operands to float")
        return NotImplemented
    if y.dim() == 1:
        return matmul(x, y[:, None]).squeeze(-1)
    if x.dim() == 1:
        return matmul(x[None], y).squeeze(-2)
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    shape = (*batch, x.shape[-2], y.shape[-1])
    if not x.shape[-1] or not math.prod(shape):
        return torch.zeros(shape)
    if x.shape[-1] == 1:
        return x * y
    if math.prod(x.shape[:-2]) == 1 and not isinstance(x, Traced) and isinstance(y, Traced):
        return matmul(y.mT, x.mT).mT
    if math.prod(y.shape[:-2]) == 1:
        y = y.reshape(y.shape[-2:])
        return (MatMul()(x.flatten(0, -2), y) if isinstance(y, Traced) else F.linear(x, y.T)).reshape(shape)
    return MatMul()(x.expand(*batch, -1, -1), y.expand(*batch, -1, -1))


@converts("addmm baddbmm addmv")
def add_product(bias: Tensor, x: Tensor, y: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = x @ y if alpha == 1 else x @ y * alpha
    return product + (bias if beta == 1 else bias * beta) if beta else product


@converts("bilinear")
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(wide(x[..., :, None] * y[..., None, :]).flatten(-2), weight.flatten(1), bias)


declare("einsum outer tensordot inner", __name__)

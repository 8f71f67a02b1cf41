"""Products of two computed tensors. A product with a constant matrix is a linear layer."""

import functools
import math
from dataclasses import dataclass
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
from armc.targets import Target
from armc.tosa import build
from armc.tosa.autotuner import Form
from armc.tosa.dialect import Value

_WORTH_A_TRIAL = 4096  # elements
_MOST_PARTS, _MOST_SINGLES = 7, 16


@dataclass(frozen=True)
class MatMul(Op):
    """The leading axes of both operands are the same."""

    factor: float = 1.0

    def evaluate(self, x: Tensor, y: Tensor) -> Tensor:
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

        def whole(x: Value, y: Value) -> Value:
            sums = Value("MATMUL", [x, y], QParams(ACCUMULATORS[x.dtype], x.qparams.scale * y.qparams.scale))
            if x.qparams.is_float:
                return build.scaled(sums, self.factor)
            return build.rescale(sums, sums.qparams.scale * self.factor / node.qparams.scale, node.qparams)

        def transposed(x: Value, y: Value) -> Value:
            return _swapped(whole(_swapped(y), _swapped(x)))

        def in_parts(x: Value, y: Value, size: int) -> Value:
            starts = range(0, x.shape[0], size)
            return build.concat([whole(build.narrow(x, 0, at, size), build.narrow(y, 0, at, size)) for at in starts], 0)

        forms: dict[str, Form] = {"matmul": whole}
        if not ctx.target.has_int16_matmul and x.size >= _WORTH_A_TRIAL:
            # The U55 holds one int32 product for each element of the left operand, and that usually sets the peak.
            forms["matmul of the transposes"] = transposed
            batch = x.shape[0]
            if parts := next((n for n in range(2, _MOST_PARTS + 1) if batch % n == 0), None):
                for size in dict.fromkeys([batch // parts, *[1] * (batch <= _MOST_SINGLES)]):
                    forms[f"matmul in parts, {size} at a time"] = functools.partial(in_parts, size=size)
        return build.reshape(ctx.choose(forms, x, y, max_slowdown=1.1, scratch_weight=0.5), node.shape)


def _swapped(x: Value) -> Value:
    return Value("TRANSPOSE", [x], x.qparams, perm=(0, 2, 1))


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

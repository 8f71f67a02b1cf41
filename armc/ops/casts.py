"""Changes of type."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from armc.core.dag import ordered
from armc.core.errors import Refusal
from armc.core.qparams import INT8, INT32
from armc.ir.graph import Lowering, Node, Op, Traced
from armc.ops.arithmetic import NARROW_INTEGERS
from armc.ops.division import TrueDivide, redivided
from armc.ops.registry import converts, declare
from armc.ops.tracing import active
from armc.tosa import build
from armc.tosa.dialect import Value
from armc.tosa.integers import wrapped


@dataclass(frozen=True)
class Cast(Op):
    dtype: torch.dtype
    pointwise = True
    keeps_whole_numbers = tells_neighbours_apart = True

    def evaluate(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        source = node.inputs[0]
        if source.is_float and not source.plan.is_whole:
            raise Refusal("it truncates floats to integers, and TOSA's CAST rounds them", "stay in float")
        if self.dtype in NARROW_INTEGERS and source.dtype != torch.bool and not _stays_within(source, self.dtype):
            return wrapped(build.requantize(x, INT32), node.qparams)
        return build.requantize(x, node.qparams)


def _stays_within(source: Node, dtype: torch.dtype) -> bool:
    """A quantized float is clipped to its calibrated range in any case, but an integer is not."""
    low, high = source.plan.seen if source.is_float and source.plan.seen else (-math.inf, math.inf)
    return torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max


@converts("_to_copy", "a float input is truncated on the CPU, unless it is rounded first")
def to_copy(x: Tensor, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    dtype = torch.float32 if dtype and dtype.is_floating_point else dtype
    if dtype in (None, x.dtype):
        return x.clone()
    assert dtype
    if dtype.is_complex:
        return torch.complex(x.float(), torch.zeros(x.shape))
    if dtype == torch.bool:
        return x != 0
    is_quantized = isinstance(x, Traced) and x.is_floating_point() and active().quantized and not _is_raw(x.node)
    if is_quantized:
        return Cast(dtype)(x.trunc())
    quotient = redivided(x, TrueDivide())
    return Cast(dtype)(x if quotient is None else quotient)


def _is_raw(node: Node) -> bool:
    """Whether it follows from float inputs element by element, so that the CPU can have it exactly at little cost."""
    steps = [each for each in ordered([node]) if not each.is_constant]
    is_cheap = all(each.op.pointwise or each.op.moves_data or not each.inputs for each in steps)
    return is_cheap and all(each.is_float for each in steps if not each.inputs)


def as_bits(x: Value) -> Value:
    """Truth values as int8 zeros and ones."""
    return build.requantize(x, INT8)


declare("to type_as", __name__)

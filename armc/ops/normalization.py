"""Softmax and the norms. Their statistics are small and sensitive, so they get 16 bits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from armc.core.errors import Refusal
from armc.ir.graph import Node, node_of, wide
from armc.ops.arithmetic import Mul, Sub
from armc.ops.convolution import Linear
from armc.ops.matmul import MatMul
from armc.ops.movement import OnAxis
from armc.ops.reductions import ReduceMinMax, Sum
from armc.ops.registry import converts, declare
from armc.ops.tables import Table
from armc.ops.tracing import active

# Further below the row's maximum than this, the exponential rounds to zero.
REACH_IN_8_BITS, REACH_IN_16_BITS = 6.25, 11.1


@dataclass(frozen=True)
class Softmax(OnAxis):
    needs_extremes = ignores_lowest = True

    def evaluate(self, x: Tensor) -> Tensor:
        return x.softmax(self.axis)

    def parts(self, x: Node, bits: int) -> tuple[Node, Node]:
        """The exponentials, and the reciprocal of their sum."""
        below = (
            Sub()
            .on(x, ReduceMinMax((self.axis,), largest=True).on(x))
            .hinted(min_bits=bits, bounds=(-REACH_IN_16_BITS, 0))
        )
        powers = Table(torch.exp, "exp", (-math.inf, 0)).on(below).hinted(min_bits=bits, bounds=(0, 1))
        total = Sum((self.axis,)).on(powers).hinted(min_bits=16, bounds=(1, x.shape[self.axis]))
        # The largest power is 1, less what rounding takes.
        return powers, Table(torch.reciprocal, "reciprocal", (0.9, math.inf)).on(total).hinted(
            min_bits=16, bounds=(0, 1)
        )

    def expand(self, node: Node) -> Node:
        return Mul().on(*self.parts(node.inputs[0], 16))


def normalize_after_product(node: Node) -> Node | None:
    """softmax(x) @ v   becomes   (exp(x - max) @ v) / sum, so that each row's weights use all 8 bits"""
    if not isinstance(node.op, MatMul) and not (isinstance(node.op, Linear) and not node.op.bias.any()):
        return None
    weights, *values = node.inputs
    if not isinstance(weights.op, Softmax) or weights.op.axis != weights.rank - 1 or not weights.is_private:
        return None
    powers, reciprocal = weights.op.parts(weights.inputs[0], 8)
    return Mul().on(node.op.on(powers, *values).hinted(min_bits=16), reciprocal)


@converts("softmax _softmax")
def softmax(x: Tensor, dim: int, _: Any = None) -> Tensor:
    if not x.dim() or x.shape[dim] == 1:
        return torch.ones(x.shape)
    result = Softmax(dim % x.dim())(x.float())
    if active().target.core:
        node_of(result).bounds = (0, 255 / 256)  # the only range that the int8 kernel writes
    return result


@converts("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, _: Any = None) -> Tensor:
    return softmax(x, dim) * (x.amax(dim, keepdim=True) > -1e4)


def _needs_int16() -> None:
    if active().target.core:
        raise Refusal("its statistics need more than the 8 bits that CMSIS-NN's kernels keep")


@converts("log_softmax _log_softmax")
def log_softmax(x: Tensor, dim: int, _: Any = None) -> Tensor:
    _needs_int16()
    below = wide(x.float() - x.float().amax(dim, keepdim=True))
    return below - wide(wide(below.exp()).sum(dim, keepdim=True).log())


@converts("logsumexp")
def logsumexp(x: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
    top = x.float().amax(dims, keepdim=True)
    result = wide(wide(wide(x - top).exp()).sum(dims, keepdim=True).log()) + top
    return result if keepdim else result.squeeze(dims)


def _standardized(x: Tensor, dims: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the reciprocal of the deviation."""
    _needs_int16()
    mean = x.mean(dims, keepdim=True)
    centred = wide(x - mean)
    reciprocal = torch.rsqrt((centred * centred).mean(dims, keepdim=True) + eps)
    return centred * reciprocal, mean, reciprocal


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    x = x if weight is None else x * weight.reshape(*weight.shape, *[1] * trailing)
    return x if bias is None else x + bias.reshape(*bias.shape, *[1] * trailing)


@converts("native_layer_norm")
def layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    result, *statistics = _standardized(x, list(range(-len(shape), 0)), eps)
    return _affine(result, weight, bias), *statistics


@converts("rms_norm")
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    square = (x * x).mean(list(range(-len(shape), 0)), keepdim=True)
    return _affine(x * torch.rsqrt(square + (torch.finfo(x.dtype).eps if eps is None else eps)), weight, None)


@converts("native_group_norm")
def group_norm(x: Tensor, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float) -> Any:
    # The spatial axes stay as they are, so that a channels-last tensor needs no transposition.
    grouped = x.unflatten(1, (groups, -1))
    result, *statistics = _standardized(grouped, list(range(2, grouped.dim())), eps)
    return _affine(result.flatten(1, 2), weight, bias, x.dim() - 2), *(
        each.reshape(batch, groups) for each in statistics
    )


@converts("instance_norm")
def instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, own_statistics: bool, _: float, eps: float, *__: Any
) -> Tensor:
    if not own_statistics:
        return batch_norm(x, weight, bias, mean, variance, False, 0, eps)
    return _affine(_standardized(x, list(range(2, x.dim())), eps)[0], weight, bias, x.dim() - 2)


@converts("batch_norm", "folded into a neighbouring layer where there is one")
def batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, _: float, eps: float, *__: Any
) -> Tensor:
    if training:
        return _affine(_standardized(x, [0, *range(2, x.dim())], eps)[0], weight, bias, x.dim() - 2)
    scale = _affine(torch.rsqrt(variance + eps), weight, None)
    return _affine(x, scale, _affine(-mean * scale, None, bias), x.dim() - 2)


@converts("_native_batch_norm_legit_no_training")
def inference_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, _: float, eps: float) -> Any:
    return batch_norm(x, weight, bias, mean, variance, False, 0, eps), torch.zeros(0), torch.zeros(0)


declare("layer_norm group_norm", __name__)

"""Grids that are given rather than calibrated: those of a model that arrives quantized, and of its outputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from armc.core.errors import Untraceable
from armc.core.qparams import Quant
from armc.ir.graph import Lowering, Node, Op, Scaling, Traced, Value, node_of, tensor_of
from armc.ops.arithmetic import Clamp
from armc.ops.registry import converts
from armc.ops.tracing import active
from armc.tosa import build


@dataclass(frozen=True)
class Regrid(Op):
    """The same values, on the given grid or on one that calibration finds."""

    quant: Quant | None = None
    scaling, pointwise, moves_data = Scaling.JOIN, True, True

    def evaluate(self, x: Tensor) -> Tensor:
        return on_grid(x, self.quant) if self.quant else x

    def lower(self, b: Lowering, node: Node, x: Value) -> Value:
        return build.requantize(x, node.quant)


def on_grid(x: Tensor, quant: Quant) -> Tensor:
    low, high = (code - quant.zero_point for code in quant.codes)
    return torch.round(x * (1 / quant.scale)).clamp(low, high) * quant.scale


@dataclass(frozen=True)
class Codes(Op):
    """A tensor's codes as integers. The grid must be the one that its operand is on."""

    quant: Quant
    pointwise, moves_data = True, True

    def evaluate(self, x: Tensor) -> Tensor:
        codes = torch.round(x * (1 / self.quant.scale)) + self.quant.zero_point
        return codes.clamp(*self.quant.codes).to(getattr(torch, self.quant.dtype))

    def lower(self, b: Lowering, node: Node, x: Value) -> Value:
        return build.relabel(build.requantize(x, signed(self.quant)), node.quant)


@dataclass(frozen=True)
class FromCodes(Op):
    quant: Quant
    pointwise, moves_data = True, True

    def evaluate(self, codes: Tensor) -> Tensor:
        return (codes.float() - self.quant.zero_point) * self.quant.scale

    def lower(self, b: Lowering, node: Node, codes: Value) -> Value:
        return build.requantize(build.relabel(codes, signed(self.quant)), node.quant)


def signed(quant: Quant) -> Quant:
    return Quant("int8", quant.scale, quant.zero_point - 128) if quant.dtype == "uint8" else quant


@converts("quantize_per_tensor", "from PT2E or QAT; the scales are kept")
def quantize(x: Tensor, scale: Any, zero_point: Any, low: int, high: int, dtype: torch.dtype) -> Tensor:
    if isinstance(scale, Traced):
        raise Untraceable("it is quantized dynamically, and the NPU needs fixed scales: export the float model")
    quant = Quant(str(dtype).removeprefix("torch."), float(scale), int(zero_point))
    if quant.dtype not in ("int8", "uint8", "int16") or (quant.dtype == "int16" and quant.zero_point):
        raise Untraceable(f"an activation is quantized to {quant}; TOSA takes int8, or int16 with no zero point")
    if (low, high) != quant.codes:
        x = Clamp(*(float(end) for end in quant.decode([low, high])))(x)
    return Codes(quant)(Regrid(signed(quant))(x))


@converts("dequantize_per_tensor", "from PT2E or QAT; the scales are kept")
def dequantize(codes: Tensor, scale: Any, zero_point: Any, *_: Any, **__: Any) -> Tensor:
    node, grid = node_of(codes), (float(scale), int(zero_point))
    if isinstance(node.op, Codes) and (node.op.quant.scale, node.op.quant.zero_point) == grid:
        return tensor_of(node.inputs[0])
    real = (codes.float() - grid[1]) * grid[0]
    if node.is_constant:
        _remember(real, codes.int() - grid[1], torch.tensor(grid[:1]))
    return real


@converts("dequantize_per_channel", "of weights; the scales are kept")
def dequantize_channels(
    codes: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, *_: Any, **__: Any
) -> Tensor:
    shape = [-1 if dim == axis % codes.dim() else 1 for dim in range(codes.dim())]
    centred = codes.float() if zero_points is None else codes.float() - zero_points.reshape(shape)
    real = centred * scales.float().reshape(shape)
    if not isinstance(real, Traced):
        _remember(real, centred, scales.float())
    return real


def _remember(weight: Tensor, centred: Tensor, scales: Tensor) -> None:
    """Weights with a zero point may not fit int8 once it is taken out. Those are quantized anew."""
    if centred.numel() and centred.min() >= -128 and centred.max() <= 127:
        active().weight_scales[id(weight)] = weight, scales

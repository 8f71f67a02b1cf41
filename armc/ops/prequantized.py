"""Scales and zero points that are given, not calibrated: those of a quantized model, and of its outputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from armc.core.errors import AtTheEdge, Refusal, Untraceable
from armc.core.qparams import QParams
from armc.ir.graph import TRACER, Lowering, Node, Op, Scaling, Traced, node_of, tensor_of
from armc.ops.arithmetic import Clamp
from armc.ops.registry import converts
from armc.ops.tracing import active
from armc.tosa import build
from armc.tosa.dialect import Value


@dataclass(frozen=True)
class Requantize(Op):
    """The same values, with the given scale and zero point, or with those that calibration finds."""

    qparams: QParams | None = None
    scaling, pointwise, moves_data, is_view = Scaling.JOIN, True, True, True

    def evaluate(self, x: Tensor) -> Tensor:
        return fake_quantize(x, self.qparams) if self.qparams else x

    @property
    def given_qparams(self) -> QParams | None:
        return self.qparams

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        return build.requantize(x, node.qparams)


def fake_quantize(x: Tensor, qparams: QParams) -> Tensor:
    low, high = (code - qparams.zero_point for code in qparams.limits)
    # In place, since the simulator spends much of its time here. vmap has no rule for `clamp_`.
    return (x * (1 / qparams.scale)).round_().clamp_min_(low).clamp_max_(high).mul_(qparams.scale)


@dataclass(frozen=True)
class Quantize(Op):
    """A tensor's codes as integers. Its operand must have the same scale and zero point."""

    qparams: QParams
    pointwise, moves_data = True, True

    @property
    def is_view(self) -> bool:
        return self.qparams.dtype != "uint8"

    def evaluate(self, x: Tensor) -> Tensor:
        codes = torch.round(x * (1 / self.qparams.scale)) + self.qparams.zero_point
        return codes.clamp(*self.qparams.limits).to(getattr(torch, self.qparams.dtype))

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        return build.relabel(build.requantize(x, signed(self.qparams)), node.qparams)


@dataclass(frozen=True)
class Dequantize(Op):
    qparams: QParams
    pointwise, moves_data = True, True

    @property
    def is_view(self) -> bool:
        return self.qparams.dtype != "uint8"

    def evaluate(self, codes: Tensor) -> Tensor:
        return (codes.float() - self.qparams.zero_point) * self.qparams.scale

    def lower(self, ctx: Lowering, node: Node, codes: Value) -> Value:
        return build.requantize(build.relabel(codes, signed(self.qparams)), node.qparams)


@dataclass(frozen=True, eq=False)
class Restore(Op):
    """The last step of dequantizing an output whose parts have scales and offsets of their own."""

    scale: Tensor
    offset: Tensor
    needs_extremes = True

    def evaluate(self, x: Tensor) -> Tensor:
        x = x if bool((self.scale == 1).all()) else x * self.scale
        return x + self.offset if bool(self.offset.any()) else x

    def refusal(self) -> Refusal:
        return AtTheEdge("it converts an output to float")


class Squared(Op):
    """The last step of dequantizing an output that leaves the delegate as its root."""

    needs_extremes = True

    def evaluate(self, x: Tensor) -> Tensor:
        return x * x

    def refusal(self) -> Refusal:
        return AtTheEdge("it converts an output to float")


def signed(qparams: QParams) -> QParams:
    return QParams("int8", qparams.scale, qparams.zero_point - 128) if qparams.dtype == "uint8" else qparams


@converts("quantize_per_tensor", "from PT2E or QAT; the scales are kept", is_direct=True)
def quantize(x: Tensor, scale: Any, zero_point: Any, low: int, high: int, dtype: torch.dtype) -> Tensor:
    if isinstance(scale, Traced):
        raise Untraceable("it is quantized dynamically, and the NPU needs fixed scales: export the float model")
    qparams = QParams(str(dtype).removeprefix("torch."), float(scale), int(zero_point))
    if qparams.dtype not in ("int8", "uint8", "int16") or (qparams.dtype == "int16" and qparams.zero_point):
        raise Untraceable(f"an activation is quantized to {qparams}; TOSA takes int8, or int16 with no zero point")
    if (low, high) != qparams.limits:
        x = Clamp(*(float(end) for end in qparams.decode([low, high])))(x)
    return Quantize(qparams)(Requantize(signed(qparams))(x))


@converts("dequantize_per_tensor", "from PT2E or QAT; the scales are kept", is_direct=True)
def dequantize(codes: Tensor, scale: Any, zero_point: Any, *_: Any, **__: Any) -> Tensor:
    node, scale, zero_point = node_of(codes), float(scale), int(zero_point)
    if isinstance(node.op, Quantize) and (node.op.qparams.scale, node.op.qparams.zero_point) == (scale, zero_point):
        return tensor_of(node.inputs[0])
    return dequantize_channels(codes, torch.tensor([scale]), torch.tensor([zero_point]), axis=0)


@converts("dequantize_per_channel", "of weights; the scales are kept", is_direct=True)
def dequantize_channels(
    codes: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, *_: Any, **__: Any
) -> Tensor:
    shape = [-1 if dim in (axis, axis + codes.dim()) else 1 for dim in range(codes.dim())]
    centred = codes.float() if zero_points is None else codes.float() - zero_points.float().reshape(shape)
    scales = scales.float().reshape(shape)
    real = centred * scales
    tracer = TRACER.get(None)
    if tracer and not isinstance(real, Traced):
        # Filed under its storage, so that the layer finds the scales behind any transpose or slice of the weight.
        real = real.contiguous()
        tracer.weight_scales[real.untyped_storage().data_ptr()] = real, scales.expand(real.shape).contiguous()
    return real


def given_scales(weight: Tensor, outputs: int, axis: int = 0) -> Tensor | None:
    """For a weight that arrived quantized: the scale of each output channel. Those lie along `axis`, in each group."""
    _, stored = active().weight_scales.get(weight.untyped_storage().data_ptr(), (None, None))
    if stored is None:
        return None
    scales = stored.as_strided(weight.shape, weight.stride(), weight.storage_offset()).movedim(axis, 0).flatten(1)
    if not bool((scales == scales[:, :1]).all()):
        return None
    channels, scales = weight.movedim(axis, 0).flatten(1), scales[:, 0]
    # Once its zero point is taken out, a channel may not fit int8. Only such a channel is rounded anew.
    fits = (channels.amin(1) / scales > -128.5) & (channels.amax(1) / scales < 127.5)
    return torch.where(fits, scales, channels.abs().amax(1) / 127).repeat(outputs // len(scales))

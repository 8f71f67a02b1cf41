"""Convolution weights as the target takes them, and the one place that emits a convolution."""

from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from armc.core.qparams import FLOAT, INT8, QParams
from armc.tosa import build
from armc.tosa.dialect import Shape, Value

ACCUMULATORS = {"int8": "int32", "int16": "int48", "float32": "float32"}


@dataclass(frozen=True)
class Window:
    stride: Shape = (1, 1)
    pad: Shape = (0, 0, 0, 0)  # top, bottom, left, right
    dilation: Shape = (1, 1)

    def output_size(self, axis: int, size: int, taps: int) -> int:
        return (size + sum(self.pad[2 * axis : 2 * axis + 2]) - self.reach(axis, taps)) // self.stride[axis] + 1

    def reach(self, axis: int, taps: int) -> int:
        return (taps - 1) * self.dilation[axis] + 1

    def fit(self, x: Value, taps: Shape) -> tuple[Value, Shape]:
        """TOSA wants the last window to end at the padded edge: trim the padding, and then the input."""
        pad = list(self.pad)
        for axis in (0, 1):
            size, before = x.shape[1 + axis], pad[2 * axis]
            end = (self.output_size(axis, size, taps[axis]) - 1) * self.stride[axis] + self.reach(axis, taps[axis])
            if end <= before:  # every window lies in the padding
                x, size, before, pad[2 * axis] = build.pad(x, 1 + axis, before, 0), size + before, 0, 0
            pad[2 * axis + 1] = max(end - before - size, 0)
            x = build.narrow(x, 1 + axis, 0, min(size, end - before))
        return x, tuple(pad)

    def on_rows(self, rows: range, height: int, taps: int) -> "tuple[Window, range] | None":
        """The window for only these rows of the result, and the rows of the picture that it reads."""
        if max(self.pad[:2]) >= self.reach(0, taps):
            return None
        start = rows.start * self.stride[0] - self.pad[0]
        stop = rows[-1] * self.stride[0] - self.pad[0] + self.reach(0, taps)
        pad = (max(-start, 0), max(stop - height, 0), *self.pad[2:])
        return replace(self, pad=pad), range(max(start, 0), min(stop, height))

    def sideways(self) -> "Window":
        return Window(self.stride[::-1], (*self.pad[2:], *self.pad[:2]), self.dilation[::-1])

    def strides(self, x: Value, taps: Shape) -> Shape:
        """A stride that is never taken would still cost Vela a split, so it becomes 1."""
        return tuple(self.stride[i] if self.output_size(i, x.shape[1 + i], taps[i]) > 1 else 1 for i in (0, 1))


@dataclass(frozen=True)
class ConvParams:
    """result = convolution(x, weight * scales) + bias, quantized as `out` says."""

    weight: np.ndarray  # [out, height, width, in / groups]: whole numbers, unless the target is float
    scales: np.ndarray
    bias: np.ndarray
    out: QParams
    window: Window = Window()
    groups: int = 1
    rounds_twice: bool = False

    @staticmethod
    def exact(
        weight: np.ndarray, scale: float, out: QParams, window: Window | None = None, groups: int = 1
    ) -> "ConvParams":
        count = len(weight)
        return ConvParams(weight, np.full(count, scale), np.zeros(count), out, window or Window(), groups)

    @property
    def taps(self) -> Shape:
        return self.weight.shape[1:3]

    def outputs(self, channels: npt.NDArray[np.int64] | slice) -> "ConvParams":
        return replace(self, weight=self.weight[channels], scales=self.scales[channels], bias=self.bias[channels])

    def parameters(self, x: Value) -> tuple[np.ndarray, Value]:
        """The weight to store, and the bias as a constant."""
        if x.qparams.is_float:
            return self.weight * self.scales.reshape(-1, 1, 1, 1), build.constant(self.bias, FLOAT)
        codes = np.rint(self.bias / (self.scales * x.qparams.scale))
        return self.weight, build.raw_constant(codes, QParams(ACCUMULATORS[x.dtype]))

    def finish(self, sums: Value, x: Value) -> Value:
        if x.qparams.is_float:
            return sums
        factors = self.scales * x.qparams.scale / self.out.scale
        if self.rounds_twice and sums.dtype == "int32":  # TOSA has no double rounding from 48 bits
            return build.rescale(sums, factors, self.out, rounds_twice=True)
        return build.rescale(sums, factors, self.out)


def weight_scales(weight: np.ndarray, bias: np.ndarray, x: QParams) -> np.ndarray:
    """One scale for each output channel: the finest at which its weights fit int8 and its bias fits the sum."""
    largest = np.abs(weight.reshape(len(weight), -1)).max(axis=1).astype(np.float64)
    room = 2**29 if x.dtype == "int8" else 2**37  # the NPU's bias has 40 bits
    scales = np.maximum(largest / 127, np.abs(bias) / (x.scale * room))
    return np.where(scales > 1e-30, scales, 1e-30)


def rounded(
    weight: np.ndarray, bias: np.ndarray, x: QParams, out: QParams, scales: np.ndarray | None = None
) -> ConvParams:
    if x.is_float:
        return ConvParams(weight, np.ones(len(weight)), bias, out)
    if scales is None:
        scales = weight_scales(weight, bias, x)
    codes = np.clip(np.rint(weight / scales.astype(weight.dtype).reshape(-1, 1, 1, 1)), -128, 127).astype(np.int8)
    return ConvParams(codes, scales.astype(np.float64), bias.astype(np.float64), out)


def convolve(x: Value, kernel: ConvParams) -> Value:
    """One CONV2D, or one DEPTHWISE_CONV2D if each channel is a group."""
    window, op = kernel.window, "CONV2D"
    stride = window.strides(x, kernel.taps)
    dilation = tuple(step if taps > 1 else 1 for step, taps in zip(window.dilation, kernel.taps, strict=True))
    x, pad = window.fit(x, kernel.taps)
    weight, bias = kernel.parameters(x)
    if build.unsigned_source(x) and x.qparams.zero_point and not any(pad):
        # Vela reads a uint8 input as it is, but only for a layer with no zero point. So that goes into the bias.
        offsets = weight.reshape(len(weight), -1).sum(1, np.int64) * x.qparams.zero_point
        bias = build.raw_constant(bias.attrs["values"] - offsets, bias.qparams)
        x = build.relabel(x, replace(x.qparams, zero_point=0))
    if kernel.groups > 1:
        op, weight = "DEPTHWISE_CONV2D", weight.reshape(kernel.groups, -1, *kernel.taps).transpose(2, 3, 0, 1)
    operands = [x, build.raw_constant(weight, FLOAT if x.qparams.is_float else INT8), bias]
    return kernel.finish(Value(op, operands, bias.qparams, stride=stride, pad=pad, dilation=dilation), x)

"""Convolutions of int8 pictures, with channels last."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from armc.codegen import layers
from armc.kernels.call import INT16_MAX, UINT16_MAX, Kernel, cmsis_nn_scratch, pair, picture
from armc.kernels.loops import Loops, Turns, copy_loop, loop, nest, size, taps_inside, vector_loop
from armc.schedule import Tensor


@dataclass(eq=False)
class Convolution(Kernel):
    NAME = "cortex_m::quantized_conv2d_nhwc.out"
    LONGEST_AXIS: ClassVar[int] = UINT16_MAX

    x: Tensor
    weights: Tensor  # outputs, height, width, inputs of a group
    bias: Tensor | None
    stride: list[int]
    padding: list[int]  # at both ends of each axis
    dilation: list[int]
    input_offset: int  # the negative of its zero point
    output_offset: int
    multipliers: Tensor
    shifts: Tensor
    low: int
    high: int
    scratch: Tensor
    out: Tensor

    def prepare(self, family: str) -> None:
        self.scratch = cmsis_nn_scratch("convolve_wrapper", family, **_geometry(self, list(self.weights.shape)))

    def as_layer(self) -> layers.Convolution:
        return _layer(self, self.weights.values)

    def loops(self, family: str) -> Loops:
        x, out, (outputs, *taps, channels) = self.x, self.out, self.weights.shape
        groups, depth, pixels = x.shape[3] // channels, size(self.weights, 1), size(out, 0, 3)
        is_pointwise = taps == [1, 1] and not any(self.padding)
        is_one_row = x.shape[1] == taps[0] == self.dilation[1] == 1
        has_row_path = family == "MVE" and is_one_row and self.stride[1] * channels % 4 == 0
        if groups == 1 and (is_pointwise or has_row_path):  # these read their input where it lies
            rows = pixels if is_pointwise and self.stride == [1, 1] else out.shape[2]
            return "direct convolution", [1, *nest([pixels // rows], _products(family, rows, outputs, depth))]
        inside = taps_inside(x, out, taps, self.stride, self.padding, self.dilation)
        outside = pixels * math.prod(taps) - inside
        gathering = [pixels * taps[0], *nest([inside, outside], copy_loop(family, channels))]
        products = nest([out.shape[0]], _products(family, size(out, 1, 3), outputs // groups, depth))
        return "convolution", [1, *nest([groups], [*gathering, *products])]


@dataclass(eq=False)
class DepthwiseConvolution(Kernel):
    """It takes no batch."""

    NAME = "cortex_m::quantized_depthwise_conv2d_nhwc.out"
    LONGEST_AXIS: ClassVar[int] = INT16_MAX

    x: Tensor
    weights: Tensor  # 1, height, width, outputs
    bias: Tensor | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    depth_multiplier: int
    input_offset: int
    output_offset: int
    multipliers: Tensor
    shifts: Tensor
    low: int
    high: int
    scratch: Tensor
    out: Tensor

    def prepare(self, family: str) -> None:
        _, height, width, outputs = self.weights.shape
        geometry = _geometry(self, [outputs, height, width, 1])
        self.scratch = cmsis_nn_scratch("depthwise_conv_wrapper", family, ch_mult=self.depth_multiplier, **geometry)

    def as_layer(self) -> layers.Convolution:
        return _layer(self, self.weights.values.transpose(3, 1, 2, 0))

    def loops(self, family: str) -> Loops:
        x, out, (_, *taps, channels) = self.x, self.out, self.weights.shape
        pixels, inside = size(out, 0, 3), taps_inside(x, out, taps, self.stride, self.padding, self.dilation)
        reads = [1, pixels, pixels * taps[0], inside, pixels * math.prod(taps) - inside]
        if max(self.dilation) == 1 and self.depth_multiplier % 4 == 0:
            return "depthwise by fours", nest(reads, [*loop(channels), x.shape[3]])
        if max(self.dilation) == 1 == self.depth_multiplier:
            if family == "MVE":
                blocks = [-(-channels // lanes) for lanes in (124, 16, 4)]
                return "depthwise", [1, *nest([*reads, pixels % 4, pixels % 4 * math.prod(taps)], blocks)]
            if taps == [3, 3] and max(self.padding) <= 1:
                return "depthwise 3x3", nest(reads, loop(channels, 4))
            if family == "DSP":
                return "depthwise", nest(reads, loop(channels, 4))
        dilated = pixels * sum(step > 1 for step in self.dilation)
        return "general depthwise", nest([*reads, dilated], [*loop(channels), x.shape[3]])


def _layer(call: Convolution | DepthwiseConvolution, weights: np.ndarray) -> layers.Convolution:
    outputs = call.out.shape[3]
    return layers.Convolution(
        input_shape=picture(call.x),
        output_shape=picture(call.out),
        window=layers.Window(pair(weights.shape[1:3]), pair(call.stride), pair(call.padding), pair(call.dilation)),
        weights=weights.reshape(outputs, *weights.shape[1:]),
        bias=call.bias.values.reshape(outputs) if call.bias else np.zeros(outputs, np.int32),
        input_zero_point=-call.input_offset,
        rescale=layers.Rescale(call.multipliers.values, call.shifts.values, call.output_offset, call.low, call.high),
    )


def _geometry(call: Convolution | DepthwiseConvolution, filter_shape: list[int]) -> dict[str, Any]:
    return {
        "input_nhwc": list(call.x.shape),
        "filter_nhwc": filter_shape,
        "output_nhwc": list(call.out.shape),
        "padding_hw": call.padding,
        "stride_hw": call.stride,
        "dilation_hw": call.dilation,
        "input_offset": call.input_offset,
        "output_offset": call.output_offset,
    }


def _products(family: str, rows: int, outputs: int, depth: int) -> Turns:
    """Of several rows at once with a matrix of weights."""
    if family == "MVE":
        return nest(loop(rows, 4), loop(outputs), vector_loop(depth, 16))
    return nest(loop(rows, 2), loop(outputs, 2), loop(depth, 16, 4) if family == "DSP" else loop(depth))

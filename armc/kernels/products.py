"""Products of int8 matrices."""

from dataclasses import dataclass

import numpy as np

from armc.codegen import layers
from armc.kernels.call import Kernel, cmsis_nn_scratch
from armc.kernels.loops import Loops, Turns, byte_loop, loop, nest, size
from armc.schedule import Tensor


@dataclass(eq=False)
class Linear(Kernel):
    """It has one scale for all channels."""

    NAME = "cortex_m::quantized_linear.out"

    x: Tensor
    weights: Tensor
    bias: Tensor | None
    sums: Tensor | None  # for Helium, in place of the bias: with the input's offset times each row of weights added
    input_offset: int
    weight_offset: int
    output_offset: int
    multipliers: list[int]
    shifts: list[int]
    high: int
    low: int
    out: Tensor

    def as_layer(self) -> layers.Convolution | None:
        if self.weight_offset:
            return None
        rows, depth, outputs = size(self.x, 0, -1), self.x.shape[-1], self.out.shape[-1]
        weights = self.weights.values.reshape(outputs, 1, 1, depth)
        if self.sums:
            bias = self.sums.values.reshape(outputs) - self.input_offset * weights.sum((1, 2, 3), np.int64)
        else:
            bias = self.bias.values.reshape(outputs) if self.bias else np.zeros(outputs, np.int32)
        rescale = layers.Rescale(self.multipliers[0], self.shifts[0], self.output_offset, self.low, self.high)
        shapes = (1, 1, rows, depth), (1, 1, rows, outputs)
        return layers.Convolution(*shapes, layers.Window(), weights, bias, -self.input_offset, rescale)

    def loops(self, family: str) -> Loops:
        return "linear", _row_products(family, size(self.x, 0, -1), self.weights.shape[0], self.x.shape[-1])


@dataclass(eq=False)
class MatMul(Kernel):
    """Each row of x with each row of y, for a batch of both."""

    NAME = "cortex_m::quantized_batch_matmul.out"

    x: Tensor
    x_offset: int
    y: Tensor
    y_offset: int
    output_offset: int
    multiplier: int
    shift: int
    scratch: Tensor
    out: Tensor

    def prepare(self, family: str) -> None:
        _, rows, depth = self.y.shape
        self.scratch = cmsis_nn_scratch("fully_connected", family, filter_nhwc=[depth, -1, -1, rows])

    def as_layer(self) -> layers.MatMul:
        (batch, rows, depth), columns = self.x.shape, self.y.shape[1]
        rescale = layers.Rescale(self.multiplier, self.shift, self.output_offset)
        return layers.MatMul(batch, rows, columns, depth, (-self.x_offset, -self.y_offset), rescale)

    def loops(self, family: str) -> Loops:
        (batch, rows, depth), outputs = self.x.shape, self.y.shape[1]
        path = "matmul with an offset" if self.y_offset else "matmul"
        return path, [1, batch * outputs * depth, *nest([batch], _row_products(family, rows, outputs, depth))]


def _row_products(family: str, rows: int, outputs: int, depth: int) -> Turns:
    return nest(loop(rows), loop(outputs, 2 if family == "DSP" else 3), byte_loop(family, depth))

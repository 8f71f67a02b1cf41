"""Products of int8 matrices."""

from dataclasses import dataclass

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

    def loops(self, family: str) -> Loops:
        (batch, rows, depth), outputs = self.x.shape, self.y.shape[1]
        path = "matmul with an offset" if self.y_offset else "matmul"
        return path, [1, batch * outputs * depth, *nest([batch], _row_products(family, rows, outputs, depth))]


def _row_products(family: str, rows: int, outputs: int, depth: int) -> Turns:
    return nest(loop(rows), loop(outputs, 2 if family == "DSP" else 3), byte_loop(family, depth))

"""Pools and softmax of int8 tensors."""

import math
from dataclasses import dataclass

from armc.codegen import layers
from armc.core.errors import at_most
from armc.kernels.call import Kernel, cmsis_nn_scratch, pair, picture
from armc.kernels.loops import Loops, Turns, byte_loop, loop, nest, size, taps_inside
from armc.schedule import Tensor

_LONGEST_SOFTMAX = 2**13 - 1  # the sum of the exponentials has 13 whole bits, and wraps around


@dataclass(eq=False)
class MaxPool(Kernel):
    NAME = "cortex_m::quantized_max_pool2d_nhwc.out"

    x: Tensor
    taps: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    ceil_mode: bool
    input_zero_point: int
    output_zero_point: int
    low: int
    high: int
    out: Tensor

    def as_layer(self) -> layers.MaxPool | None:
        if self.dilation != [1, 1] or (self.low, self.high) != (-128, 127):
            return None
        return layers.MaxPool(picture(self.x), picture(self.out), _window(self))

    def loops(self, family: str) -> Loops:
        return "max pool", _pool_loops(self, family)


@dataclass(eq=False)
class AveragePool(Kernel):
    """The padding does not count, and the result keeps the input's scale."""

    NAME = "cortex_m::quantized_avg_pool2d_nhwc.out"

    x: Tensor
    taps: list[int]
    stride: list[int]
    padding: list[int]
    ceil_mode: bool
    zero_point: int
    multiplier: int
    shift: int
    scratch: Tensor
    out: Tensor

    def prepare(self, family: str) -> None:
        self.scratch = cmsis_nn_scratch("avgpool", family, dim_dst_width=self.out.shape[2], ch_src=self.x.shape[3])

    def as_layer(self) -> layers.AveragePool:
        return layers.AveragePool(picture(self.x), picture(self.out), _window(self))

    def loops(self, family: str) -> Loops:
        return "average pool", _pool_loops(self, family)


def _window(pool: MaxPool | AveragePool) -> layers.Window:
    return layers.Window(pair(pool.taps), pair(pool.stride), pair(pool.padding))


def _pool_loops(pool: MaxPool | AveragePool, family: str) -> Turns:
    pixels, inside = size(pool.out, 0, 3), taps_inside(pool.x, pool.out, pool.taps, pool.stride, pool.padding)
    reads = [1, pixels, pixels * pool.taps[0], inside - pixels, pixels * math.prod(pool.taps) - inside]
    return nest(reads, byte_loop(family, pool.x.shape[3]))


@dataclass(eq=False)
class Softmax(Kernel):
    """Along the last axis. The result has a scale of 1/256 and a zero point of -128."""

    NAME = "cortex_m::softmax.out"

    x: Tensor
    axis: int
    input_zero_point: int
    output_zero_point: int
    multiplier: int
    shift: int
    least_difference: int  # from the row's largest value, below which an exponential counts as zero
    out: Tensor

    def prepare(self, family: str) -> None:
        self.check_length(self.x.shape[-1])

    @staticmethod
    def check_length(length: int) -> None:
        at_most("the length of its axis", length, _LONGEST_SOFTMAX)

    def as_layer(self) -> layers.Softmax | None:
        rows, length, inner = self.x.around(self.axis)
        if inner > 1 or self.x.dim_order:
            return None
        return layers.Softmax(rows, length, self.multiplier, self.shift, self.least_difference)

    def loops(self, family: str) -> Loops:
        return "softmax", nest(loop(size(self.x, 0, -1)), loop(self.x.shape[-1]))

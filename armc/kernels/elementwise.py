"""Arithmetic on int8 tensors, element by element."""

from dataclasses import dataclass

from armc.codegen import layers
from armc.kernels.call import Kernel
from armc.kernels.loops import Loops, Turns, byte_loop, loop, nest, vector_loop
from armc.schedule import Tensor


@dataclass(eq=False)
class Add(Kernel):
    """Either operand may be one row of channels, if all three tensors say that their channels are last."""

    NAME = "cortex_m::quantized_add.out"

    x: Tensor
    x_zero_point: int
    x_multiplier: int
    x_shift: int
    y: Tensor
    y_zero_point: int
    y_multiplier: int
    y_shift: int
    zero_point: int
    multiplier: int
    shift: int
    low: int
    high: int
    out: Tensor

    def as_layer(self) -> layers.Add:
        return layers.Add(
            sizes=(self.x.size, self.y.size),
            zero_points=(self.x_zero_point, self.y_zero_point),
            multipliers=(self.x_multiplier, self.y_multiplier),
            shifts=(self.x_shift, self.y_shift),
            rescale=layers.Rescale(self.multiplier, self.shift, self.zero_point, self.low, self.high),
        )

    def loops(self, family: str) -> Loops:
        return "add", _by_rows(family, self.x, self.y)


@dataclass(eq=False)
class Multiply(Kernel):
    """Either operand may be one row of channels, as for `Add`."""

    NAME = "cortex_m::quantized_mul.out"

    x: Tensor
    x_zero_point: int
    y: Tensor
    y_zero_point: int
    zero_point: int
    multiplier: int
    shift: int
    out: Tensor

    def as_layer(self) -> layers.Multiply:
        rescale = layers.Rescale(self.multiplier, self.shift, self.zero_point)
        return layers.Multiply((self.x.size, self.y.size), (self.x_zero_point, self.y_zero_point), rescale)

    def loops(self, family: str) -> Loops:
        return "multiply", _by_rows(family, self.x, self.y)


def _by_rows(family: str, x: Tensor, y: Tensor) -> Turns:
    row, whole = sorted((x.size, y.size))
    return [1, *nest([whole // row], vector_loop(row, 4) if family == "MVE" else loop(row, 4))]


@dataclass(eq=False)
class Divide(Kernel):
    NAME = "cortex_m::quantized_div.out"

    x: Tensor
    x_zero_point: int
    y: Tensor
    y_zero_point: int
    zero_point: int
    factor: float
    out: Tensor

    def as_layer(self) -> layers.Divide | None:
        if self.x.shape != self.y.shape:
            return None
        return layers.Divide(self.x.size, (self.x_zero_point, self.y_zero_point), self.zero_point, self.factor)

    def loops(self, family: str) -> Loops:
        return "divide", loop(self.x.size)


@dataclass(eq=False)
class Maximum(Kernel):
    NAME = "cortex_m::maximum.out"
    IS_MAXIMUM = True

    x: Tensor
    y: Tensor
    out: Tensor

    def as_layer(self) -> layers.Extreme | None:
        return layers.Extreme(self.x.size, self.IS_MAXIMUM) if self.x.shape == self.y.shape else None

    def loops(self, family: str) -> Loops:
        return "extreme", byte_loop(family, self.x.size)


class Minimum(Maximum):
    NAME = "cortex_m::minimum.out"
    IS_MAXIMUM = False


@dataclass(eq=False)
class Table(Kernel):
    NAME = "cortex_m::quantized_activation.out"

    x: Tensor
    table: Tensor  # the results for -128 to 127
    out: Tensor

    def as_layer(self) -> layers.LookUp:
        return layers.LookUp(self.x.size, self.table.values.reshape(256))

    def loops(self, family: str) -> Loops:
        return "table", loop(self.x.size, 16, 4)

"""What the generator is asked for: layers on int8 codes, with the arithmetic of ExecuTorch's `cortex_m` operators.

Pictures are [batch, height, width, channels].
"""

from dataclasses import dataclass

import numpy as np

Pair = tuple[int, int]  # vertical, horizontal
Picture = tuple[int, int, int, int]


@dataclass(frozen=True, eq=False)
class Rescale:
    """code = clamp(round(sum * multiplier * 2**(shift - 31)) + zero_point, low, high).

    A positive shift comes before the product. The product rounds ties up, and a negative shift then rounds once more,
    ties away from zero. There is one multiplier and one shift for each channel, or one for all.
    """

    multipliers: np.ndarray | int
    shifts: np.ndarray | int
    zero_point: int = 0
    low: int = -128
    high: int = 127


@dataclass(frozen=True)
class Window:
    """`padding` lies above and to the left. Below and to the right lies as much as the output's shape implies."""

    taps: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)

    def reach(self, axis: int) -> int:
        return (self.taps[axis] - 1) * self.dilation[axis] + 1


@dataclass(frozen=True, eq=False)
class Convolution:
    """Plain, grouped or depthwise. A linear layer is one with a single tap."""

    input_shape: Picture
    output_shape: Picture
    window: Window
    weights: np.ndarray  # [output channels, height, width, input channels of a group]
    bias: np.ndarray
    input_zero_point: int
    rescale: Rescale

    @property
    def groups(self) -> int:
        return int(self.input_shape[3] // self.weights.shape[3])


@dataclass(frozen=True)
class MaxPool:
    input_shape: Picture
    output_shape: Picture
    window: Window


@dataclass(frozen=True)
class AveragePool:
    """Padding does not count, and ties round away from code 0."""

    input_shape: Picture
    output_shape: Picture
    window: Window


@dataclass(frozen=True, eq=False)
class Sum:
    """[outer, count, channels] to [outer, channels]."""

    outer: int
    count: int
    channels: int
    bias: np.ndarray | int
    input_zero_point: int
    rescale: Rescale


@dataclass(frozen=True, eq=False)
class MatMul:
    """[batch, rows, depth] by [batch, columns, depth] gives [batch, rows, columns]."""

    batch: int
    rows: int
    columns: int
    depth: int
    zero_points: tuple[int, int]
    rescale: Rescale


@dataclass(frozen=True, eq=False)
class Add:
    """Each operand, less its zero point, is shifted left by `HEADROOM_BITS` and scaled. Their sum is rescaled.

    The smaller operand, if there is one, is a row that serves every row of the other.
    """

    HEADROOM_BITS = 20

    sizes: tuple[int, int]
    zero_points: tuple[int, int]
    multipliers: tuple[int, int]
    shifts: tuple[int, int]
    rescale: Rescale


@dataclass(frozen=True, eq=False)
class Multiply:
    """The smaller operand, if there is one, is a row that serves every row of the other."""

    sizes: tuple[int, int]
    zero_points: tuple[int, int]
    rescale: Rescale


@dataclass(frozen=True)
class Divide:
    """In float32. Ties round away from zero, and a division by zero gives zero."""

    size: int
    zero_points: tuple[int, int]
    output_zero_point: int
    factor: float


@dataclass(frozen=True)
class Extreme:
    """The larger or the smaller of two operands of one size."""

    size: int
    is_maximum: bool


@dataclass(frozen=True, eq=False)
class LookUp:
    size: int
    table: np.ndarray  # for the codes from -128 up


@dataclass(frozen=True)
class Softmax:
    """Along the rows. The result has a scale of 1/256 and a zero point of -128.

    A code's difference from the largest of its row is shifted left and multiplied, which gives a Q5.26 number.
    """

    rows: int
    length: int
    multiplier: int
    shift: int
    least_difference: int  # below it, the exponential counts as zero


@dataclass(frozen=True)
class Copy:
    size: int
    is_aligned: bool = False  # both buffers start at a multiple of 4


Layer = Convolution | MaxPool | AveragePool | Sum | MatMul | Add | Multiply | Divide | Extreme | LookUp | Softmax | Copy

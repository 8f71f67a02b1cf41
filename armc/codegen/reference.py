"""What each layer gives, to the bit: the arithmetic of the `cortex_m` operators on a core, in NumPy."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from armc.codegen import layers
from armc.codegen.layers import Picture, Rescale, Window

SOFTMAX_SUM_BITS = 12  # the whole bits of a sum of exponentials
NEWTON_START, NEWTON_SLOPE = round(2**29 * 48 / 17), round(2**29 * -32 / 17)  # the best line under 1/x, in Q2.29
_ONE = 2**31  # in Q0.31


def reference(layer: layers.Layer, *inputs: np.ndarray) -> np.ndarray:
    """The inputs may have any shape that has their size. The result is flat."""
    wide = [np.asarray(codes, np.int64).reshape(-1) for codes in inputs]
    return np.asarray(_result(layer, *wide)).astype(np.int8).reshape(-1)


@functools.singledispatch
def _result(layer: layers.Layer, *inputs: np.ndarray) -> np.ndarray:
    raise TypeError(f"{layer} is not a layer")


def _product(a: npt.ArrayLike, b: npt.ArrayLike) -> np.ndarray:
    return np.asarray((np.multiply(a, b, dtype=np.int64) + _ONE // 2) >> 31)


def _halved(x: np.ndarray, times: np.ndarray | int) -> np.ndarray:
    """Ties round away from zero."""
    return np.asarray(np.sign(x) * ((np.abs(x) + (1 << times >> 1)) >> times))


def _scaled(sums: np.ndarray, multipliers: npt.ArrayLike, shifts: npt.ArrayLike) -> np.ndarray:
    shifts = np.asarray(shifts, np.int64).reshape(-1)
    return _halved(_product(sums << np.maximum(shifts, 0), np.ravel(multipliers)), np.maximum(-shifts, 0))


def _codes(sums: np.ndarray, rescale: Rescale) -> np.ndarray:
    return np.clip(_scaled(sums, rescale.multipliers, rescale.shifts) + rescale.zero_point, rescale.low, rescale.high)


def _taps(x: np.ndarray, result: Picture, window: Window, padding: int) -> Iterator[np.ndarray]:
    """For each tap, row by row, what it reads at every pixel of the result."""
    lengths = [(result[1 + axis] - 1) * window.stride[axis] + 1 for axis in (0, 1)]
    after = [
        max(lengths[axis] + window.reach(axis) - 1 - window.padding[axis] - x.shape[1 + axis], 0) for axis in (0, 1)
    ]
    padded = np.pad(x, [(0, 0), *zip(window.padding, after, strict=True), (0, 0)], constant_values=padding)
    for top in range(0, window.reach(0), window.dilation[0]):
        for left in range(0, window.reach(1), window.dilation[1]):
            yield padded[:, top : top + lengths[0] : window.stride[0], left : left + lengths[1] : window.stride[1]]


@_result.register
def _convolution(layer: layers.Convolution, x: np.ndarray) -> np.ndarray:
    """In float64, which holds these sums exactly and has the faster products."""
    groups, (channels, _, _, depth) = layer.groups, layer.weights.shape
    centred = (x - layer.input_zero_point).astype(np.float64).reshape(layer.input_shape)
    weights = layer.weights.reshape(groups, channels // groups, -1, depth).transpose(2, 0, 3, 1).astype(np.float64)
    sums = np.zeros((groups, math.prod(layer.output_shape[:3]), channels // groups))
    for codes, tap_weights in zip(_taps(centred, layer.output_shape, layer.window, 0), weights, strict=True):
        by_group = codes.reshape(-1, groups, depth).swapaxes(0, 1)
        sums += by_group * tap_weights if depth == 1 else by_group @ tap_weights
    return _codes(sums.swapaxes(0, 1).reshape(-1, channels).astype(np.int64) + layer.bias, layer.rescale)


@_result.register
def _max_pool(layer: layers.MaxPool, x: np.ndarray) -> np.ndarray:
    return functools.reduce(np.maximum, _taps(x.reshape(layer.input_shape), layer.output_shape, layer.window, -128))


@_result.register
def _average_pool(layer: layers.AveragePool, x: np.ndarray) -> np.ndarray:
    x = x.reshape(layer.input_shape)
    sums, counts = (sum(_taps(each, layer.output_shape, layer.window, 0)) for each in (x, np.ones_like(x)))
    return np.asarray(np.sign(sums) * ((np.abs(sums) + counts // 2) // counts))


@_result.register
def _sum(layer: layers.Sum, x: np.ndarray) -> np.ndarray:
    sums = (x - layer.input_zero_point).reshape(layer.outer, layer.count, layer.channels).sum(1)
    return _codes(sums + layer.bias, layer.rescale)


@_result.register
def _matmul(layer: layers.MatMul, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    left = (x - layer.zero_points[0]).reshape(layer.batch, layer.rows, layer.depth).astype(np.float64)
    right = (y - layer.zero_points[1]).reshape(layer.batch, layer.columns, layer.depth).astype(np.float64)
    return _codes((left @ right.swapaxes(1, 2)).astype(np.int64), layer.rescale)


@_result.register
def _add(layer: layers.Add, *operands: np.ndarray) -> np.ndarray:
    x, y = (
        _scaled((codes.reshape(-1, min(layer.sizes)) - zero_point) << layer.HEADROOM_BITS, multiplier, shift)
        for codes, zero_point, multiplier, shift in zip(
            operands, layer.zero_points, layer.multipliers, layer.shifts, strict=True
        )
    )
    return _codes(x + y, layer.rescale)


@_result.register
def _multiply(layer: layers.Multiply, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    row, (x_zero, y_zero) = min(layer.sizes), layer.zero_points
    return _codes((x.reshape(-1, row) - x_zero) * (y.reshape(-1, row) - y_zero), layer.rescale)


@_result.register
def _divide(layer: layers.Divide, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    above, below = (x - layer.zero_points[0]).astype(np.float32), (y - layer.zero_points[1]).astype(np.float32)
    steps = np.divide(above, below, out=np.zeros_like(above), where=below != 0) * np.float32(layer.factor)
    whole = np.sign(steps) * np.floor(np.abs(steps.astype(np.float64)) + 0.5)
    return np.asarray(np.clip(whole + layer.output_zero_point, -128, 127))


@_result.register
def _extreme(layer: layers.Extreme, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(x, y) if layer.is_maximum else np.minimum(x, y))


@_result.register
def _look_up(layer: layers.LookUp, x: np.ndarray) -> np.ndarray:
    return np.asarray(layer.table.reshape(-1)[x + 128])


@_result.register
def _copy(layer: layers.Copy, x: np.ndarray) -> np.ndarray:
    return x


def exponentials(layer: layers.Softmax) -> np.ndarray:
    """In Q0.31, for a code that lies 0, 1, ... 255 below the largest of its row."""
    differences = np.arange(0, -256, -1)
    x = _product(np.maximum(differences, layer.least_difference) << layer.shift, layer.multiplier)  # in Q5.26

    # A Taylor series within a quarter, times a factor for each higher bit.
    within = x % 2**24 - 2**24
    t = (within << 5) + _ONE // 8
    square = _product(t, t)
    higher = _product(_halved(_product(square, square), 2) + _product(square, t), round(_ONE / 3))
    centre = round(_ONE * math.exp(-1 / 8))
    result = centre + _product(centre, t + _halved(higher + square, 1))
    for bit in range(7):
        factor = round(_ONE * math.exp(-(2.0**bit) / 4))
        result = np.where((within - x) >> (24 + bit) & 1, _product(result, factor), result)
    return np.where(differences < layer.least_difference, 0, np.where(x == 0, _ONE - 1, result))


def _reciprocal(x: np.ndarray) -> np.ndarray:
    """Of a Q1.31 number from 1 to 2, in Q0.31, by three of Newton's steps in Q2.29."""
    half = x // 2
    guess = NEWTON_START + _product(half, NEWTON_SLOPE)
    for _ in range(3):
        guess = guess + 4 * _product(guess, 2**29 - _product(half, guess))
    return np.asarray(np.minimum(2 * guess, _ONE - 1))


@_result.register
def _softmax(layer: layers.Softmax, x: np.ndarray) -> np.ndarray:
    x = x.reshape(layer.rows, layer.length)
    powers = exponentials(layer)[x.max(1, keepdims=True) - x]
    sums = _halved(powers, SOFTMAX_SUM_BITS).sum(1, keepdims=True)
    bits = np.frexp(sums)[1].astype(np.int64)
    shares = _product(_reciprocal(sums << (32 - bits)), powers)
    return np.asarray(np.minimum(_halved(shares, bits + SOFTMAX_SUM_BITS - 9), 255) - 128)

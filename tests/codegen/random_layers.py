"""Random layers of every kind, with the extremes that packed arithmetic might get wrong."""

import math

import numpy as np

from armc.codegen import layers, rescaling
from armc.core.qparams import fixed_point


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def zero_point(random):
    return pick(random, -128, -128, 127, 0, int(random.integers(-128, 128)))


def channel_count(random):
    return pick(random, 1, 2, 3, 4, 8, 16, 32, int(random.integers(1, 40)), 4 * int(random.integers(1, 20)))


def rounding_twice(factor):
    multiplier, shift = fixed_point(factor)
    return multiplier, 31 - shift


def rescale(random, family, factors, largest_sums):
    """Mostly with the multipliers that armc now chooses, and otherwise with those of its earlier releases."""
    quick = rescaling.quick_multipliers(factors, largest_sums, family)
    if quick is not None and random.random() < 0.7:
        return layers.Rescale(quick, 0, zero_point(random))
    multipliers, shifts = np.array([rounding_twice(factor) for factor in factors]).T
    return layers.Rescale(multipliers, shifts, zero_point(random), *pick(random, (-128, 127), (-128, 127), (-20, 90)))


def geometry(random, channels, out_channels, *, is_pool=False):
    """The input's shape, the output's, and the window."""
    kind = pick(random, "pointwise", "picture", "picture", "picture", "row", "column")
    sizes, results, settings = [], [], []
    for axis in (0, 1):
        is_flat = (kind, axis) in (("row", 0), ("column", 1))
        size = pick(random, 1, 2, 3, 5, 6, 8, 12) if kind in ("picture", "pointwise") else pick(random, 9, 40, 150)
        taps, stride, dilation = (
            pick(random, 1, 2, 3, 3, 3, 5, 7),
            pick(random, 1, 1, 2, 3),
            pick(random, 1, 1, 1, 2, 5),
        )
        if kind in ("row", "column") and random.random() < 0.1:
            taps = pick(random, 20, 170)
        if is_flat or kind == "pointwise":
            taps, stride = 1, 1
        size, dilation = 1 if is_flat else size, 1 if is_pool else dilation
        reach = (taps - 1) * dilation + 1
        most_padding = reach - 1 if is_pool or reach == 1 else reach + 1
        before, after = (pick(random, 0, reach // 2, int(random.integers(most_padding + 1))) for _ in range(2))
        size = max(size, reach - before - after)
        sizes.append(size)
        results.append((size + before + after - reach) // stride + 1)
        settings.append((taps, stride, before, dilation))
    batch = pick(random, 1, 1, 1, 2)
    return (batch, *sizes, channels), (batch, *results, out_channels), layers.Window(*zip(*settings, strict=True))


def _convolution(random, family, groups, depth, out_channels):
    source, result, window = geometry(random, groups * depth, out_channels)
    shape = (out_channels, *window.taps, depth)
    if math.prod(shape) * math.prod(result[:3]) > 1_500_000 or math.prod(shape) > 30_000:
        return _convolution(random, family, groups, depth, out_channels)
    weights = random.integers(-127, 128, shape)
    weights[random.integers(out_channels)] = pick(random, 127, -127, 127, -127, 0, 127, -127, -128)
    typical = 5000 * math.sqrt(weights[0].size)
    bias = random.normal(0, typical, out_channels).astype(np.int32)
    factors = 60 / typical * 2 ** random.uniform(-3, 1, out_channels)
    if random.random() < 0.2:  # a dead channel
        bias[0], factors[0] = pick(random, 2**29, -(2**29)), pick(random, 1e-7, 1e-9)
    largest = 255 * np.abs(weights).sum((1, 2, 3))
    scaling = rescale(random, family, factors * pick(random, 1, 1, 1, 1, 1, 1, 1, 200), largest)
    if np.max(scaling.shifts) > 0:
        bias, weights = bias % 100, np.sign(weights)
    return layers.Convolution(source, result, window, weights.astype(np.int8), bias, zero_point(random), scaling)


def convolution(random, family):
    depth = pick(random, *(channel_count(random) for _ in range(7)), int(random.integers(100, 1200)))
    out_channels = channel_count(random)
    if depth < 20 and random.random() < 0.1:
        out_channels = 1100
    while depth * out_channels > 20_000:
        out_channels //= 2
    return _convolution(random, family, 1, depth, out_channels)


def grouped(random, family):
    groups = int(random.integers(2, 5))
    return _convolution(random, family, groups, pick(random, 2, 3, 4, 16), groups * pick(random, 1, 2, 4, 9))


def depthwise(random, family):
    groups = max(pick(random, *(channel_count(random) for _ in range(7)), 136, 900), 2)
    return _convolution(random, family, groups, 1, groups * pick(random, 1, 1, 1, 1, 2, 3))


def max_pool(random, family):
    channels = channel_count(random)
    return layers.MaxPool(*geometry(random, channels, channels, is_pool=True))


def average_pool(random, family):
    channels = channel_count(random)
    return layers.AveragePool(*geometry(random, channels, channels, is_pool=True))


def channel_sums(random, family):
    count, channels = int(random.integers(1, 200)), channel_count(random)
    scaling = rescale(random, family, [random.uniform(0.3, 3) / count], 255 * count)
    return layers.Sum(pick(random, 1, 3), count, channels, 0, zero_point(random), scaling)


def matmul(random, family):
    depth = pick(random, channel_count(random), channel_count(random), int(random.integers(1, 1500)))
    scaling = rescale(random, family, [random.uniform(0.001, 0.01) / math.sqrt(depth)], 255**2 * depth)
    sizes = pick(random, 1, 2), pick(random, 1, 2, 5), int(random.integers(1, 14)), depth
    return layers.MatMul(*sizes, (zero_point(random), zero_point(random)), scaling)


def size(random):
    return int(random.integers(1, pick(random, 20, 100, 1000)))


def _operands(random):
    row = size(random)
    return pick(random, (row, row), (row, row), (row, 3 * row), (2 * row, row)), (
        zero_point(random),
        zero_point(random),
    )


def add(random, family):
    factors = 2 ** random.uniform(-4, pick(random, 0, 0, 5), 2)
    quick = rescaling.quick_addition(*factors)
    if quick is not None and random.random() < 0.7:
        return layers.Add(*_operands(random), quick[:2], (0, 0), layers.Rescale(quick[2], 0, zero_point(random)))
    unit = 2 * factors.max()
    multipliers, shifts = zip(*(rounding_twice(factor / unit) for factor in factors), strict=True)
    scaling = layers.Rescale(*rounding_twice(unit / 2**20), zero_point(random))
    return layers.Add(*_operands(random), multipliers, shifts, scaling)


def multiply(random, family):
    factor = 2 ** random.uniform(-10, pick(random, -6, -6, 2)) * pick(random, 1, 1, 1, -1)
    return layers.Multiply(*_operands(random), rescale(random, family, [factor], 255**2))


def divide(random, family):
    zero_points = zero_point(random), zero_point(random)
    return layers.Divide(size(random), zero_points, zero_point(random), pick(random, 0.5, random.uniform(1, 90)))


def extreme(random, family):
    return layers.Extreme(size(random), pick(random, True, False))


def look_up(random, family):
    return layers.LookUp(size(random), random.integers(-128, 128, 256))


def softmax(random, family):
    multiplier, shift = rounding_twice(2 ** random.uniform(-10, 1) * 2**26)
    length = pick(random, *(size(random) for _ in range(9)), 8191)
    return layers.Softmax(pick(random, 1, 3), length, multiplier, shift, -((31 << 26) >> shift))


def copy(random, family):
    return layers.Copy(size(random), pick(random, True, False))


KINDS = (
    convolution, grouped, depthwise, max_pool, average_pool, channel_sums, matmul,
    add, multiply, divide, extreme, look_up, softmax, copy,
)  # fmt: skip


def input_sizes(layer):
    match layer:
        case layers.Convolution() | layers.MaxPool() | layers.AveragePool():
            return [math.prod(layer.input_shape)]
        case layers.Sum():
            return [layer.outer * layer.count * layer.channels]
        case layers.MatMul():
            return [layer.batch * rows * layer.depth for rows in (layer.rows, layer.columns)]
        case layers.Add() | layers.Multiply():
            return list(layer.sizes)
        case layers.Divide() | layers.Extreme():
            return [layer.size, layer.size]
        case layers.Softmax():
            return [layer.rows * layer.length]
    return [layer.size]


def inputs_for(random, layer):
    """Random codes, with a stretch of the lowest or the highest."""
    inputs = [random.integers(-128, 128, count).astype(np.int8) for count in input_sizes(layer)]
    for codes in inputs:
        codes[: pick(random, 0, 0, len(codes) // 2)] = pick(random, -128, -128, 127)
    return inputs

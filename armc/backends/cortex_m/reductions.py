"""Pools, sums, extremes and softmax."""

import numpy as np
import torch

from armc.backends.cortex_m import wide
from armc.backends.cortex_m.kernels import NO_CLAMP, Kernels, Quantized, multiplier_of, result, substitutes
from armc.backends.cortex_m.layers import convolve, dense
from armc.backends.cortex_m.movement import padded_for_windows, transposed
from armc.backends.cortex_m.tables import lookup, negated, requantize
from armc.core.errors import Refusal
from armc.core.qparams import QParams, fixed_point
from armc.ir.graph import Node, Shape
from armc.kernels import reductions
from armc.kernels.call import no_scratch
from armc.ops.kernels import ConvParams, Window
from armc.ops.normalization import Softmax
from armc.ops.pooling import AvgPool, MaxPool
from armc.ops.reductions import ReduceMinMax, Sum
from armc.tosa.build import around

SOFTMAX_QPARAMS = QParams("int8", 1 / 256, -128)


def _max_pool(k: Kernels, x: Quantized, taps: Shape, window: Window, shape: Shape) -> Quantized:
    if wide.is_wide(x):
        return wide.pool(k, x, taps, window, shape, takes_largest=True)
    x, padding = padded_for_windows(k, x, taps, window, -128)
    geometry, zero_point = (list(taps), list(window.stride), padding, [1, 1]), x.qparams.zero_point
    kernel = reductions.MaxPool(x.tensor, *geometry, False, zero_point, zero_point, *NO_CLAMP, result(shape))
    return k.call(kernel, x.qparams)


@substitutes(MaxPool, kernel="quantized_max_pool2d_nhwc", serves="max pooling")
def _max_pool2d(k: Kernels, node: Node, x: Quantized) -> Quantized:
    return _max_pool(k, x, node.op.taps, node.op.window, node.shape)


@substitutes(AvgPool, kernel="quantized_avg_pool2d_nhwc", serves="average pooling")
def _avg_pool2d(k: Kernels, node: Node, x: Quantized) -> Quantized:
    window = node.op.window
    if wide.is_wide(x, node.qparams):
        fine = x if wide.is_wide(x) else requantize(k, x, QParams.covering(*x.qparams.bounds, "int16"))
        return wide.pool(k, fine, node.op.taps, window, node.shape, takes_largest=False)
    ceil_mode = window.pad[1] > window.pad[0] or window.pad[3] > window.pad[2]
    # The kernel miscounts the results of a window that overhangs the whole padded axis, as ceil_mode allows.
    taps = [min(node.op.taps[axis], x.shape[1 + axis] + 2 * window.pad[2 * axis]) for axis in (0, 1)]
    geometry = taps, list(window.stride), list(window.pad[::2]), ceil_mode
    qparams = x.qparams.zero_point, *multiplier_of(x.qparams.scale)
    return k.call(reductions.AveragePool(x.tensor, *geometry, *qparams, no_scratch(), result(node.shape)), x.qparams)


def _gathered(k: Kernels, node: Node, x: Quantized) -> Quantized:
    """As one picture, whose width is what is reduced."""
    order, count, inner = node.op.gathering(x.shape)
    return transposed(k, x, order).view(1, -1, count, inner)


@substitutes(Sum, kernel="quantized_linear, or a convolution", serves="sum, mean, global average pooling")
def _sum(k: Kernels, node: Node, x: Quantized) -> Quantized:
    """CMSIS-NN's average keeps the input's scale, which is too coarse for a mean."""
    rows = _gathered(k, node, x)
    _, _, count, inner = rows.shape

    def along_last_axis(k: Kernels, x: Quantized) -> Quantized:
        ones = ConvParams.exact(np.ones((1, 1, 1, count), np.int8), node.op.factor, node.qparams)
        return dense(k, transposed(k, x, (0, 1, 3, 2)), ones)

    def by_windows(k: Kernels, x: Quantized) -> Quantized:
        ones = ConvParams.exact(np.ones((inner, 1, count, 1), np.int8), node.op.factor, node.qparams, groups=inner)
        return convolve(k, x, ones)

    return k.cheapest([along_last_axis, by_windows], rows)


@substitutes(ReduceMinMax, kernel="quantized_max_pool2d_nhwc", serves="amax, amin")
def _extreme(k: Kernels, node: Node, x: Quantized) -> Quantized:
    def largest(k: Kernels, x: Quantized) -> Quantized:
        return _max_pool(k, x, (1, x.shape[2]), Window(), (*x.shape[:2], 1, x.shape[3]))

    def with_rows_as_channels(k: Kernels, x: Quantized) -> Quantized:
        return largest(k, transposed(k, x, (0, 2, 1, 3)).view(1, 1, x.shape[2], -1))

    rows = _gathered(k, node, x)
    if wide.is_wide(x):
        name = "aten::amax.out" if node.op.largest else "aten::amin.out"
        return k.move(name, [rows.tensor, [2], False], (*rows.shape[:2], rows.shape[3]), x.qparams)
    top = k.cheapest([largest, with_rows_as_channels], rows if node.op.largest else negated(k, rows))
    return top if node.op.largest else lookup(k, top, torch.neg, node.qparams)


@substitutes(Softmax, kernel="softmax", serves="softmax")
def _softmax(k: Kernels, node: Node, x: Quantized) -> Quantized:
    outer, count, inner = around(x.shape, node.op.axis)
    reductions.Softmax.check_length(count)  # first, since a softmax that is in float anyway may be given 16 bits
    if wide.is_wide(x, node.qparams):
        raise Refusal("the integer kernel takes and gives int8, and not int16")
    rows = transposed(k, x.view(outer, count, inner), (0, 2, 1)).view(-1, count)
    # Differences are Q5.26 numbers, and those that would overflow count as zero.
    multiplier, right_shift = fixed_point(min(max(x.qparams.scale * 2**26, 1), 2**31 - 1))
    shift = 31 - right_shift
    kernel = reductions.Softmax(
        x=rows.tensor,
        axis=1,
        input_zero_point=x.qparams.zero_point,
        output_zero_point=SOFTMAX_QPARAMS.zero_point,
        multiplier=multiplier,
        shift=shift,
        least_difference=-((31 << 26) >> shift),
        out=result(rows.shape),
    )
    return transposed(k, k.call(kernel, SOFTMAX_QPARAMS).view(outer, inner, count), (0, 2, 1))

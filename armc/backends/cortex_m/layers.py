"""Convolutions, linear layers and matrix products."""

from dataclasses import replace
from typing import Any

import numpy as np

from armc.backends.cortex_m.kernels import NO_CLAMP, Codes, Kernels, multiplier_of, substitutes
from armc.backends.cortex_m.movement import padded, padded_for_windows, transposed
from armc.backends.cortex_m.tables import lookup
from armc.errors import at_most
from armc.ops.arithmetic import Affine
from armc.ops.base import Node
from armc.ops.convolution import Conv, ConvTranspose, Linear
from armc.ops.kernels import Kernel, rounded
from armc.ops.matmul import MatMul
from armc.tosa.build import around


def _requantization(x: Codes, kernel: Kernel) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The bias, multipliers and shifts."""
    unit = kernel.scales * x.quant.scale
    multipliers, shifts = zip(*map(multiplier_of, unit / kernel.out.scale), strict=True)
    return np.rint(kernel.bias / unit).astype(np.int32), np.array(multipliers, np.int32), np.array(shifts, np.int32)


def convolve(k: Kernels, x: Codes, kernel: Kernel) -> Codes:
    window, outputs, out = kernel.window, len(kernel.weight), kernel.out
    at_most("an axis of its operand", max(*x.shape, outputs), 2**16 - 1)
    shape = (x.shape[0], *(window.output_size(axis, x.shape[1 + axis], kernel.taps[axis]) for axis in (0, 1)), outputs)
    # CMSIS-NN's path for a single row works out its own padding.
    x, padding = padded_for_windows(k, x, window.pad, x.quant.zero_point, keep=x.shape[1] > 1 or kernel.taps[0] > 1)
    bias, multipliers, shifts = _requantization(x, kernel)
    weight, offsets = kernel.weight.astype(np.int8), [-x.quant.zero_point, out.zero_point]
    geometry: dict[str, Any] = {
        "input_nhwc": list(x.shape),
        "filter_nhwc": list(weight.shape),
        "output_nhwc": list(shape),
        "padding_hw": padding,
        "stride_hw": list(window.stride),
        "dilation_hw": list(window.dilation),
        "input_offset": offsets[0],
        "output_offset": offsets[1],
    }
    head = [bias, list(window.stride), padding, list(window.dilation)]
    tail = [*offsets, multipliers, shifts, *NO_CLAMP]
    if 1 < kernel.groups == x.shape[3] and x.shape[0] == 1:
        scratch = k.scratch("depthwise_conv_wrapper", ch_mult=outputs // kernel.groups, **geometry)
        args = [x, np.ascontiguousarray(weight.transpose(3, 1, 2, 0)), *head, outputs // kernel.groups, *tail, scratch]
        return k.call("quantized_depthwise_conv2d_nhwc", args, shape, out)
    return k.call(
        "quantized_conv2d_nhwc", [x, weight, *head, *tail, k.scratch("convolve_wrapper", **geometry)], shape, out
    )


@substitutes(
    Conv, kernel="quantized_conv2d_nhwc, quantized_depthwise_conv2d_nhwc", serves="convolutions of 1 to 3 axes"
)
def _conv(k: Kernels, node: Node, x: Codes) -> Codes:
    return convolve(k, x, node.op.kernel(x.quant, node.quant))


@substitutes(Linear, kernel="quantized_linear", serves="linear; a 1x1 convolution if the channels' scales differ")
def _linear(k: Kernels, node: Node, x: Codes) -> Codes:
    kernel = node.op.kernel(x.quant, node.quant)
    if np.any(kernel.scales != kernel.scales[0]):
        return convolve(k, x if len(x.shape) == 4 else x.view(1, -1, 1, x.shape[-1]), kernel)
    bias, multipliers, shifts = _requantization(x, kernel)
    weight, rows = kernel.weight.reshape(len(bias), -1), x.view(-1, x.shape[-1])
    # Helium's kernel takes the input's zero point and the bias as one precomputed sum.
    sums = (bias - x.quant.zero_point * weight.sum(1, dtype=np.int64)).astype(np.int32)[None]
    offsets = [None, sums] if k.core.family == "MVE" else [bias, None]
    args = [
        rows,
        weight,
        *offsets,
        -x.quant.zero_point,
        0,
        node.quant.zero_point,
        [int(multipliers[0])],
        [int(shifts[0])],
    ]
    return k.call("quantized_linear", [*args, *reversed(NO_CLAMP)], (rows.shape[0], len(bias)), node.quant)


@substitutes(ConvTranspose, kernel="quantized_transpose_conv2d_nhwc", serves="transposed convolutions")
def _conv_transpose(k: Kernels, node: Node, x: Codes) -> Codes:
    kernel = node.op.kernel(x.quant, node.quant)
    stride, crops, outputs = list(kernel.window.stride), kernel.window.pad, len(kernel.weight)
    # The kernel crops both ends alike. Zeros after the input make room for a longer result, and a slice trims it.
    padding = [crops[0], crops[2]]
    for axis in (0, 1):
        x = padded(k, x, 1 + axis, 0, -(-(crops[2 * axis] - crops[2 * axis + 1]) // stride[axis]), x.quant.zero_point)
    sizes = [(x.shape[1 + axis] - 1) * stride[axis] + kernel.taps[axis] - 2 * padding[axis] for axis in (0, 1)]
    shape, offsets = [x.shape[0], *sizes, outputs], [-x.quant.zero_point, node.quant.zero_point]
    geometry: dict[str, Any] = {
        "input_nhwc": list(x.shape),
        "filter_nhwc": list(kernel.weight.shape),
        "padding_hw": padding,
        "stride_hw": stride,
        "dilation_hw": [1, 1],
        "padding_offsets_hw": [0, 0],
        "input_offset": offsets[0],
        "output_offset": offsets[1],
    }
    second = k.scratch("transpose_conv_reverse_conv", **geometry)
    rows = ((x.shape[2] - 1) * stride[1] + max(kernel.taps[1], stride[1])) * max(kernel.taps[0], stride[0])
    first = k.scratch("transpose_conv", 0 if second.nbytes else 4 * rows * outputs, output_nhwc=shape, **geometry)
    bias, multipliers, shifts = _requantization(x, kernel)
    args = [
        x,
        kernel.weight,
        bias,
        stride,
        padding,
        [0, 0],
        [1, 1],
        *offsets,
        multipliers,
        shifts,
        *NO_CLAMP,
        first,
        second,
    ]
    result = k.call("quantized_transpose_conv2d_nhwc", args, shape, node.quant)
    for axis in (1, 2):
        if shape[axis] != node.shape[axis]:
            shape[axis] = node.shape[axis]
            result = k.call("aten::slice_copy.Tensor_out", [result, axis, 0, shape[axis], 1], shape, node.quant)
    return result


@substitutes(Affine, kernel="quantized_depthwise_conv2d_nhwc", serves="batch norm alone; a constant scale and offset")
def _affine(k: Kernels, node: Node, x: Codes) -> Codes:
    op = node.op
    if op.axis is None:
        return lookup(k, x, op.evaluate, node.quant)
    outer, channels, inner = around(x.shape, op.axis)
    kernel = rounded(op.scale.reshape(-1, 1, 1, 1).numpy(), op.offset.flatten().numpy(), x.quant, node.quant)
    last = transposed(k, x.view(outer, channels, inner), (0, 2, 1)).view(1, outer, inner, channels)
    return transposed(k, convolve(k, last, replace(kernel, groups=channels)).view(outer, inner, channels), (0, 2, 1))


@substitutes(MatMul, kernel="quantized_batch_matmul", serves="matmul, bmm, attention")
def _matmul(k: Kernels, node: Node, x: Codes, y: Codes) -> Codes:
    x, y = x.view(-1, *x.shape[-2:]), transposed(k, y.view(-1, *y.shape[-2:]), (0, 2, 1))
    scratch = k.scratch("fully_connected", filter_nhwc=[y.shape[2], -1, -1, y.shape[1]])
    factor = x.quant.scale * y.quant.scale * node.op.factor / node.quant.scale
    args = [x, -x.quant.zero_point, y, -y.quant.zero_point, node.quant.zero_point, *multiplier_of(factor), scratch]
    return k.call("quantized_batch_matmul", args, (*x.shape[:2], y.shape[1]), node.quant)

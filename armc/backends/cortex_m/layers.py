"""Convolutions, linear layers and matrix products."""

from dataclasses import replace
from typing import Any

import numpy as np

from armc.backends.cortex_m import wide
from armc.backends.cortex_m.kernels import NO_CLAMP, Form, Kernels, Quantized, multiplier_of, result, substitutes
from armc.backends.cortex_m.movement import joined, padded, padded_for_windows, sliced, transposed
from armc.backends.cortex_m.tables import lookup
from armc.codegen.rescaling import quick_multipliers
from armc.core.errors import at_most
from armc.ir.graph import Node
from armc.kernels import products
from armc.kernels.call import UINT16_MAX, no_scratch
from armc.kernels.convolutions import Convolution, DepthwiseConvolution
from armc.ops.arithmetic import Affine, Divided
from armc.ops.convolution import Conv, ConvTranspose, Linear, phase_kernel
from armc.ops.kernels import ConvParams, Window, rounded
from armc.ops.matmul import MatMul
from armc.schedule import Tensor
from armc.tosa.build import around

_MOST_ZERO_WEIGHTS = 1024  # they take flash, which a form's price leaves out


def _requantization(k: Kernels, x: Quantized, kernel: ConvParams) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The bias, multipliers and shifts. The generated kernels are fastest with shifts of 0, which round only once."""
    unit = kernel.scales * x.qparams.scale
    largest_sums = 255 * np.abs(kernel.weight.astype(np.int16)).sum((1, 2, 3))
    quick = quick_multipliers(unit / kernel.out.scale, largest_sums, k.core.family)
    if quick is not None:
        bias = np.rint(kernel.bias / kernel.out.scale / (quick / 2**31))
        if np.max(largest_sums + np.abs(bias)) < 2**31:
            return bias.astype(np.int32), quick, np.zeros_like(quick)
    bias = np.rint(kernel.bias / unit)
    multipliers, shifts = zip(*map(multiplier_of, unit / kernel.out.scale, largest_sums + np.abs(bias)), strict=True)
    return bias.astype(np.int32), np.array(multipliers, np.int32), np.array(shifts, np.int32)


def _is_depthwise(x: Quantized, kernel: ConvParams) -> bool:
    """That kernel takes no batch."""
    return 1 < kernel.groups == x.shape[3] and x.shape[0] == 1


def convolve(k: Kernels, x: Quantized, kernel: ConvParams) -> Quantized:
    if wide.is_wide(x, kernel.out):
        return wide.convolve(k, x, kernel)
    forms: list[Form] = [lambda k, x: _convolve(k, x, kernel)]
    if kernel.groups > 1 and kernel.weight.size * (kernel.groups - 1) <= _MOST_ZERO_WEIGHTS:
        forms.append(lambda k, x: _convolve(k, x, _ungrouped(kernel)))
    if 1 < kernel.groups == x.shape[3] and x.shape[0] > 1:
        forms.append(lambda k, x: _stacked(k, x, kernel))
    return k.cheapest(forms, x)


def _ungrouped(kernel: ConvParams) -> ConvParams:
    """Each output reads every channel, those of other groups with a weight of zero."""
    outputs, _, _, channels = kernel.weight.shape
    is_own = np.eye(kernel.groups, dtype=bool).repeat(outputs // kernel.groups, 0).repeat(channels, 1)
    return replace(kernel, weight=np.tile(kernel.weight, kernel.groups) * is_own[:, None, None], groups=1)


def _stacked(k: Kernels, x: Quantized, kernel: ConvParams) -> Quantized:
    """A batch as one tall picture, for the depthwise kernel. A gap pads both of the pictures that it lies between."""
    window, (batch, height, width, channels) = kernel.window, x.shape
    (top, bottom, *sides), stride, reach = window.pad, window.stride[0], window.reach(0, kernel.taps[0])
    kept = window.output_size(0, height, kernel.taps[0])
    rows = max(-(-(height + max(top, bottom)) // stride), kept)  # of results, from one picture to the next
    tall = padded(k, x, 1, 0, rows * stride - height, x.qparams.zero_point).view(1, -1, width, channels)
    window = replace(window, pad=(top, max(top, reach - top - stride), *sides))
    whole = sliced(k, _convolve(k, tall, replace(kernel, window=window)), 1, 0, batch * rows)
    return sliced(k, whole.view(batch, rows, *whole.shape[2:]), 1, 0, kept)


def _convolve(k: Kernels, x: Quantized, kernel: ConvParams) -> Quantized:
    # The dilation of a lone tap changes no result, but it would change the kernel's path.
    dilation = tuple(step if taps > 1 else 1 for step, taps in zip(kernel.window.dilation, kernel.taps, strict=True))
    window = replace(kernel.window, dilation=dilation)
    kernel = replace(kernel, window=window)
    longest = DepthwiseConvolution.LONGEST_AXIS if _is_depthwise(x, kernel) else Convolution.LONGEST_AXIS
    at_most("its number of channels", max(x.shape[3], len(kernel.weight)), UINT16_MAX)
    at_most("the number of values in its window", kernel.weight[0].size, UINT16_MAX)
    for axis in (0, 1):
        at_most("the reach of its window", window.reach(axis, kernel.taps[axis]), longest)
        if x.shape[1 + axis] + sum(window.pad[2 * axis : 2 * axis + 2]) > longest:
            return _in_pieces(k, x, kernel, axis, longest)
    if x.shape[1] == kernel.taps[0] == kernel.groups == 1 < kernel.taps[1] and not any(window.pad[:2]):
        # Helium's path for one row works out its own padding, wrongly if there is any or if a sample is spare.
        has_spare = (x.shape[2] + sum(window.pad) - window.reach(1, kernel.taps[1])) % window.stride[1]
        as_row: list[Form] = [] if has_spare else [lambda k, x: _convolution_call(k, *_padded_first(k, x, kernel))]
        return k.cheapest([*as_row, lambda k, x: _as_column(k, x, kernel)], x)
    return _convolution_call(k, x, kernel)


def _padded_first(k: Kernels, x: Quantized, kernel: ConvParams) -> tuple[Quantized, ConvParams]:
    window = kernel.window
    for axis in (0, 1):
        x = padded(k, x, 1 + axis, window.pad[2 * axis], window.pad[2 * axis + 1], x.qparams.zero_point)
    return x, replace(kernel, window=replace(window, pad=(0, 0, 0, 0)))


def _in_pieces(k: Kernels, x: Quantized, kernel: ConvParams, axis: int, longest: int) -> Quantized:
    x, kernel = _padded_first(k, x, kernel)
    stride, reach = kernel.window.stride[axis], kernel.window.reach(axis, kernel.taps[axis])
    total, most = ((size - reach) // stride + 1 for size in (x.shape[1 + axis], longest))
    spans = [(first * stride, (min(most, total - first) - 1) * stride + reach) for first in range(0, total, most)]
    return joined(k, [_convolve(k, sliced(k, x, 1 + axis, *span), kernel) for span in spans], 1 + axis)


def _as_column(k: Kernels, row: Quantized, kernel: ConvParams) -> Quantized:
    (batch, _, _, channels), window = row.shape, kernel.window
    upright = Window(window.stride[::-1], (*window.pad[2:], 0, 0), window.dilation[::-1])
    kernel = replace(kernel, weight=kernel.weight.swapaxes(1, 2), window=upright)
    return _convolution_call(k, row.view(batch, -1, 1, channels), kernel).view(batch, 1, -1, len(kernel.weight))


def _convolution_call(k: Kernels, x: Quantized, kernel: ConvParams) -> Quantized:
    window, outputs, out = kernel.window, len(kernel.weight), kernel.out
    shape = (x.shape[0], *(window.output_size(axis, x.shape[1 + axis], kernel.taps[axis]) for axis in (0, 1)), outputs)
    x, padding = padded_for_windows(k, x, kernel.taps, window, x.qparams.zero_point)
    bias, multipliers, shifts = map(Tensor.constant, _requantization(k, x, kernel))
    weights = kernel.weight.astype(np.int8)
    arguments: dict[str, Any] = {
        "x": x.tensor,
        "bias": bias,
        "stride": list(window.stride),
        "padding": padding,
        "dilation": list(window.dilation),
        "input_offset": -x.qparams.zero_point,
        "output_offset": out.zero_point,
        "multipliers": multipliers,
        "shifts": shifts,
        "low": NO_CLAMP[0],
        "high": NO_CLAMP[1],
        "scratch": no_scratch(),
        "out": result(shape),
    }
    if _is_depthwise(x, kernel):
        by_taps, multiplier = Tensor.constant(weights.transpose(3, 1, 2, 0)), outputs // kernel.groups
        return k.call(DepthwiseConvolution(weights=by_taps, depth_multiplier=multiplier, **arguments), out)
    return k.call(Convolution(weights=Tensor.constant(weights), **arguments), out)


@substitutes(
    Conv, kernel="quantized_conv2d_nhwc, quantized_depthwise_conv2d_nhwc", serves="convolutions of 1 to 3 axes"
)
def _conv(k: Kernels, node: Node, x: Quantized) -> Quantized:
    return convolve(k, x, node.op.kernel(x.qparams, node.qparams))


@substitutes(Linear, kernel="quantized_linear", serves="linear, unless a 1x1 convolution is finer or cheaper")
def _linear(k: Kernels, node: Node, x: Quantized) -> Quantized:
    return dense(k, x, node.op.kernel(x.qparams, node.qparams))


def dense(k: Kernels, x: Quantized, kernel: ConvParams) -> Quantized:
    """A 1x1 kernel over the last axis. The linear kernel has one scale for all channels."""
    forms: list[Form] = [lambda k, x: convolve(k, x if len(x.shape) == 4 else x.view(1, -1, 1, x.shape[-1]), kernel)]
    if np.all(kernel.scales == kernel.scales[0]) and not wide.is_wide(x, kernel.out):
        forms.insert(0, lambda k, x: _linear_call(k, x, kernel))
    return k.cheapest(forms, x)


def _linear_call(k: Kernels, x: Quantized, kernel: ConvParams) -> Quantized:
    bias, multipliers, shifts = _requantization(k, x, kernel)
    weight, rows = kernel.weight.astype(np.int8).reshape(len(bias), -1), x.view(-1, x.shape[-1])
    # Helium's kernel takes the input's zero point and the bias as one precomputed sum.
    sums = (bias - x.qparams.zero_point * weight.sum(1, dtype=np.int64)).astype(np.int32)[None]
    has_helium = k.core.family == "MVE"
    call = products.Linear(
        x=rows.tensor,
        weights=Tensor.constant(weight),
        bias=None if has_helium else Tensor.constant(bias),
        sums=Tensor.constant(sums) if has_helium else None,
        input_offset=-x.qparams.zero_point,
        weight_offset=0,
        output_offset=kernel.out.zero_point,
        multipliers=[int(multipliers[0])],
        shifts=[int(shifts[0])],
        high=NO_CLAMP[1],
        low=NO_CLAMP[0],
        out=result((rows.shape[0], len(bias))),
    )
    return k.call(call, kernel.out)


@substitutes(ConvTranspose, kernel="quantized_conv2d_nhwc", serves="transposed convolutions")
def _conv_transpose(k: Kernels, node: Node, x: Quantized) -> Quantized:
    """CMSIS-NN's own kernel garbles most crops. Here each phase of the vertical stride is a plain convolution."""
    phases, kept = phase_kernel(node.op.kernel(x.qparams, node.qparams), x.shape)
    phases = replace(phases, window=Window(pad=tuple(max(amount, 0) for amount in phases.window.pad)))
    by_row = np.arange(len(phases.weight)).reshape(node.op.window.stride[0], -1)
    rows = [convolve(k, x, phases.outputs(channels)) for channels in by_row]
    batch, height, _, _ = rows[0].shape
    whole = joined(k, rows, 2).view(batch, height * len(rows), -1, node.shape[3])
    return sliced(k, sliced(k, whole, 1, *kept[0]), 2, *kept[1])


@substitutes(
    Affine, Divided, kernel="quantized_depthwise_conv2d_nhwc", serves="batch norm alone; a constant scale and offset"
)
def _affine(k: Kernels, node: Node, x: Quantized) -> Quantized:
    op = node.op
    if wide.is_wide(x, node.qparams):
        rows = x if op.axis is None else x.view(*around(x.shape, op.axis))
        return wide.affine(k, rows, op.scale.numpy(), op.offset.numpy(), node.qparams)
    if op.axis is None:
        return lookup(k, x, op.evaluate, node.qparams)
    outer, channels, inner = around(x.shape, op.axis)
    kernel = rounded(op.scale.reshape(-1, 1, 1, 1).numpy(), op.offset.flatten().numpy(), x.qparams, node.qparams)
    last = transposed(k, x.view(outer, channels, inner), (0, 2, 1)).view(1, outer, inner, channels)
    return transposed(k, convolve(k, last, replace(kernel, groups=channels)).view(outer, inner, channels), (0, 2, 1))


@substitutes(MatMul, kernel="quantized_batch_matmul", serves="matmul, bmm, attention")
def _matmul(k: Kernels, node: Node, x: Quantized, y: Quantized) -> Quantized:
    x, y = x.view(-1, *x.shape[-2:]), y.view(-1, *y.shape[-2:])
    y = y if node.op.is_by_rows else transposed(k, y, (0, 2, 1))
    if wide.is_wide(x, y, node.qparams):
        return wide.matmul(k, x, y, node.op.factor, node.qparams)
    factor = x.qparams.scale * y.qparams.scale * node.op.factor / node.qparams.scale
    rescale = k.rescale(factor, 255**2 * x.shape[2])
    operands = x.tensor, -x.qparams.zero_point, y.tensor, -y.qparams.zero_point
    out = result((*x.shape[:2], y.shape[1]))
    return k.call(products.MatMul(*operands, node.qparams.zero_point, *rescale, no_scratch(), out), node.qparams)

"""Forms of one convolution that give the same codes, for Vela to price."""

import functools
import itertools
import math
from dataclasses import replace

import numpy as np

from armc.core.errors import at_most
from armc.ir.graph import Lowering
from armc.ops.kernels import ConvParams, Window, convolve
from armc.ops.transposes import transpose
from armc.tosa import build
from armc.tosa.autotuner import Form
from armc.tosa.build import largest_factor
from armc.tosa.dialect import Shape, Value
from armc.tosa.limits import MAX_DILATION, MAX_STRIDE

# Forms that add zeros to the weights are tried only while the weights stay small.
MAX_TRIAL_WEIGHTS = 2**19
# A U85 multiplies 64 channels of one tap at a time, or 16 channels of several taps. These counts fill neither.
_UNDERFILLING = range(18, 33, 2)


def convolution(ctx: Lowering, x: Value, kernel: ConvParams) -> Value:
    channels, outputs = x.shape[3], len(kernel.weight)
    stride = kernel.window.strides(x, kernel.taps)
    if stride != kernel.window.stride:
        x, pad = kernel.window.fit(x, kernel.taps)
        kernel = replace(kernel, window=replace(kernel.window, stride=stride, pad=pad))
    window = kernel.window
    if x.shape[0] > 1 and x.shape[1] == kernel.taps[0] == 1 and not any(window.pad[:2]):
        rows = convolution(ctx, build.reshape(x, (1, x.shape[0], *x.shape[2:])), kernel)
        return build.reshape(rows, (x.shape[0], 1, *rows.shape[2:]))
    if kernel.groups > 1 and (kernel.groups, outputs) != (channels, channels):
        return ctx.choose(_group_forms(ctx, kernel, channels), x)

    def plain(x: Value) -> Value:
        if ctx.target.npu and max(window.stride) > MAX_STRIDE:  # Vela would take minutes to make one for each
            at_most("the number of pixels at so large a stride", x.shape[0] * math.prod(_output_size(x, kernel)), 16)
        return convolve(x, kernel)

    forms: dict[str, Form] = {"convolution": plain}
    if not ctx.target.npu:
        return ctx.choose(forms, x)
    if max(window.stride) > MAX_STRIDE:
        if kernel.groups == 1:
            forms["stride as space-to-depth"] = lambda x: _space_to_depth(ctx, x, kernel)
        if kernel.groups > 1 or max(window.stride) <= 8:
            forms["stride as subsampling"] = lambda x: _subsampled(ctx, x, kernel)
    elif any(step > MAX_DILATION and taps > 1 for step, taps in zip(window.dilation, kernel.taps, strict=True)):
        if window.stride == (1, 1):
            forms["dilation as interleaved convolutions"] = lambda x: _interleaved(ctx, x, kernel)
        if max(window.reach(axis, kernel.taps[axis]) for axis in (0, 1)) <= 16 and channels < 8:
            forms["dilation as zeros in the kernel"] = lambda x: convolution(ctx, x, _undilated(kernel))
    elif kernel.groups == 1 and min(channels, outputs) < 16:
        whole = x.shape[2] + -x.shape[2] % window.stride[1]
        for fold in sorted({fold for fold in (2, 3, 4, 6, 8) if 2 * fold <= whole} | {whole} - {1}):
            if fold % window.stride[1] == 0 and fold * min(channels, outputs) <= 32:
                forms[f"width folded into depth, {fold}"] = functools.partial(_width_folded, kernel=kernel, fold=fold)
        height, width = kernel.taps
        blocks = {
            (window.stride[0], width),
            (height, width),
            (height, window.stride[1] if 1 < height < width else width),
        }
        for block in sorted(blocks):
            if window.dilation == (1, 1) and channels <= 2 < math.prod(block) * channels <= outputs // 2:
                forms[f"taps gathered into depth, {block}"] = functools.partial(_gathered, kernel=kernel, block=block)
    elif x.shape[1] == kernel.taps[0] == 1 and window.dilation[1] == 2 and window.stride == (1, 1):
        forms["dilation as interleaved convolutions"] = lambda x: _interleaved(ctx, x, kernel)
    is_pointwise = kernel.taps == window.stride == (1, 1) and kernel.groups == 1 and not any(window.pad)
    if is_pointwise and channels in _UNDERFILLING and ctx.target.npu.family == "EthosU85":
        forms["channels as two taps"] = functools.partial(_channels_as_taps, kernel=kernel)
    return ctx.choose(forms, x)


def _output_size(x: Value, kernel: ConvParams) -> tuple[int, int]:
    height, width = (kernel.window.output_size(axis, x.shape[1 + axis], kernel.taps[axis]) for axis in (0, 1))
    return height, width


def _undilated(kernel: ConvParams) -> ConvParams:
    window, (outputs, height, width, inputs) = kernel.window, kernel.weight.shape
    weight = np.zeros((outputs, window.reach(0, height), window.reach(1, width), inputs), kernel.weight.dtype)
    weight[:, :: window.dilation[0], :: window.dilation[1]] = kernel.weight
    return replace(kernel, weight=weight, window=replace(window, dilation=(1, 1)))


def _fold(x: Value, kernel: ConvParams, axis: int, fold: int) -> tuple[Value, ConvParams]:
    """Pad one axis to whole blocks of `fold` pixels, and give the kernel that reads each block as one pixel."""
    window, size, taps = kernel.window, x.shape[1 + axis], kernel.taps[axis]
    stride, count = window.stride[axis], window.output_size(axis, size, taps)
    at_once = fold // stride
    offsets = np.add.outer(np.arange(at_once) * stride, np.arange(taps) * window.dilation[axis]) - window.pad[2 * axis]
    first, last = offsets.min() // fold, offsets.max() // fold
    source = np.moveaxis(kernel.weight, 1 + axis, 1)
    outputs, _, across, channels = source.shape
    weight = np.zeros((at_once, outputs, last - first + 1, across, fold, channels), source.dtype)
    for output, tap in itertools.product(range(at_once), range(taps)):
        block, phase = divmod(offsets[output, tap], fold)
        weight[output, :, block - first, :, phase] = source[:, tap]
    weight = np.moveaxis(weight.reshape(at_once * outputs, -1, across, fold * channels), 1, 1 + axis)

    read = (count - 1) * stride + offsets[0].max() + 1
    blocks = max(-(-min(size, read) // fold), 1)
    if count <= at_once and first <= 0 < blocks <= last + 1:  # one window, which need not read the padding at all
        weight, first, last = weight.take(range(-first, blocks - first), 1 + axis), 0, blocks - 1
    after = -(-count // at_once) + last - blocks

    def changed(values: tuple[int, ...], *new: int) -> tuple[int, ...]:
        return (*values[: axis * len(new)], *map(int, new), *values[(axis + 1) * len(new) :])

    window = Window(changed(window.stride, 1), changed(window.pad, -first, after), changed(window.dilation, 1))
    scales, bias = np.tile(kernel.scales, at_once), np.tile(kernel.bias, at_once)
    folded = replace(kernel, weight=weight, scales=scales, bias=bias, window=window)
    return build.pad(x, 1 + axis, 0, int(blocks * fold - size)), folded


def _width_folded(x: Value, kernel: ConvParams, fold: int) -> Value:
    """Neighbouring pixels are neighbours in memory, so they become channels for free, and so do the results."""
    height, width = _output_size(x, kernel)
    x, folded = _fold(x, kernel, 1, fold)
    at_most("weight count", folded.weight.size, MAX_TRIAL_WEIGHTS)
    result = convolve(build.reshape(x, (*x.shape[:2], -1, fold * x.shape[3])), folded)
    return build.narrow(build.reshape(result, (x.shape[0], height, -1, len(kernel.weight))), 2, 0, width)


def _channels_as_taps(x: Value, kernel: ConvParams) -> Value:
    """Each pixel of a 1x1 layer's operand is read as two pixels of half the depth."""
    batch, height, width, channels = x.shape
    weight = kernel.weight.reshape(-1, 1, 2, channels // 2)
    halves = build.reshape(x, (batch, height, 2 * width, channels // 2))
    return convolve(halves, replace(kernel, weight=weight, window=Window(stride=(1, 2))))


def _gathered(x: Value, kernel: ConvParams, block: Shape) -> Value:
    """Each tap of one channel fills one lane of eight or more. A convolution with ones puts taps side by side first.

    Along each axis, the `block` that it gathers is the kernel's whole length, or else one stride.
    """
    window, counts = kernel.window, _output_size(x, kernel)
    gathering_pad: list[int] = []
    layer_pad: list[int] = []
    for axis, (taps, length) in enumerate(zip(kernel.taps, block, strict=True)):
        size, before = x.shape[1 + axis], window.pad[2 * axis]
        blocks_before, before = (0, before) if length == taps else divmod(before, length)
        needed = counts[axis] + -(-taps // length) - 1 - blocks_before
        made = needed if length == taps else max(min(needed, -(-(before + size) // length)), 1)
        gathering_pad += [before, (made - 1) * window.stride[axis] + length - before - size]
        layer_pad += [blocks_before, needed - made]
    (height, width), (rows, columns), depth = kernel.taps, block, math.prod(block) * x.shape[3]
    ones = np.eye(depth).reshape(depth, rows, columns, -1)
    patches = convolve(x, ConvParams.exact(ones, 1.0, x.qparams, Window(window.stride, tuple(gathering_pad))))
    weight = np.pad(kernel.weight, ((0, 0), (0, -height % rows), (0, -width % columns), (0, 0)))
    weight = weight.reshape(len(weight), -1, rows, weight.shape[2] // columns, columns * x.shape[3]).swapaxes(2, 3)
    weight = weight.reshape(*weight.shape[:3], depth)
    return convolve(patches, replace(kernel, weight=weight, window=Window(pad=tuple(layer_pad))))


def _space_to_depth(ctx: Lowering, x: Value, kernel: ConvParams) -> Value:
    down, across = kernel.window.stride
    x, kernel = _fold(x, kernel, 1, across)
    x = build.reshape(x, (*x.shape[:2], -1, across * x.shape[3]))
    if down > MAX_STRIDE:
        x, kernel = _fold(x, kernel, 0, down)
        batch, height, width, depth = x.shape
        blocks = transpose(ctx, build.reshape(x, (batch * height // down, down, width, depth)), (0, 2, 1, 3))
        x = build.reshape(blocks, (batch, height // down, width, down * depth))
    return convolve(x, kernel)


def _subsampled(ctx: Lowering, x: Value, kernel: ConvParams) -> Value:
    """Take small strides, and keep the results that the large ones would have given."""
    counts = _output_size(x, kernel)
    small = tuple(largest_factor(stride, MAX_STRIDE) for stride in kernel.window.stride)
    result = convolution(ctx, x, replace(kernel, window=replace(kernel.window, stride=small)))
    for axis in (0, 1):
        result = build.every_nth(result, 1 + axis, 0, counts[axis], kernel.window.stride[axis] // small[axis])
    return result


def _interleaved(ctx: Lowering, x: Value, kernel: ConvParams) -> Value:
    """Pixels that lie one dilation apart form a smaller picture, on which the kernel is dense."""
    counts, window = _output_size(x, kernel), kernel.window
    steps = [step if taps > 1 else 1 for step, taps in zip(window.dilation, kernel.taps, strict=True)]
    pad: list[int] = []
    for axis, step in enumerate(steps):
        whole, rest = divmod(window.pad[2 * axis], step)
        x = build.pad(x, 1 + axis, rest, -(x.shape[1 + axis] + rest) % step)
        pad += [whole, -(-counts[axis] // step) + kernel.taps[axis] - 1 - whole - x.shape[1 + axis] // step]
    batch, height, width, channels = x.shape
    if height == kernel.taps[0] == counts[0] == 1:  # a sequence: rows of one dilation need no transposition
        upright = replace(kernel, weight=kernel.weight.transpose(0, 2, 1, 3), window=Window(pad=(*pad[2:], 0, 0)))
        result = convolve(build.reshape(x, (batch, -1, steps[1], channels)), upright)
        return build.narrow(build.reshape(result, (batch, 1, -1, result.shape[3])), 2, 0, counts[1])
    split = build.reshape(x, (batch, height // steps[0], steps[0], width // steps[1], steps[1], channels))
    pictures = transpose(ctx, split, (0, 2, 4, 1, 3, 5))
    dense = replace(kernel, window=Window(pad=tuple(pad)))
    result = convolve(build.reshape(pictures, (-1, *pictures.shape[3:])), dense)
    merged = transpose(ctx, build.reshape(result, (batch, *steps, *result.shape[1:])), (0, 3, 1, 4, 2, 5))
    result = build.reshape(merged, (batch, result.shape[1] * steps[0], result.shape[2] * steps[1], -1))
    return build.narrow(build.narrow(result, 1, 0, counts[0]), 2, 0, counts[1])


def _group_forms(ctx: Lowering, kernel: ConvParams, channels: int) -> dict[str, Form]:
    """TOSA has no groups, and Vela is slow on depthwise multipliers."""
    inputs, outputs = channels // kernel.groups, len(kernel.weight) // kernel.groups

    def dense(x: Value, together: int) -> Value:
        parts = []
        for first in range(0, kernel.groups, together):
            count = min(together, kernel.groups - first)
            part = kernel.outputs(slice(first * outputs, (first + count) * outputs))
            blocks = part.weight.reshape(count, outputs, *kernel.taps, 1, inputs)
            diagonal = blocks * np.eye(count, dtype=blocks.dtype).reshape(count, 1, 1, 1, count, 1)
            part = replace(part, weight=diagonal.reshape(count * outputs, *kernel.taps, -1), groups=1)
            piece = build.narrow(x, 3, first * inputs, count * inputs)
            parts.append(
                convolution(ctx, piece, part) if max(kernel.window.stride) > MAX_STRIDE else convolve(piece, part)
            )
        return build.concat(parts, 3)

    forms: dict[str, Form] = {}
    if inputs == 1 and not ctx.target.npu:
        forms["depthwise convolution"] = functools.partial(convolve, kernel=kernel)
    sizes = sorted({min(max(depth // inputs, 1), kernel.groups) for depth in (1, 8, 16, 32)})
    for together in [size for size in sizes if kernel.groups <= 32 * size] or sizes[-1:]:
        forms[f"groups as dense convolutions, {together} at a time"] = functools.partial(dense, together=together)
    return forms

"""Layers with weights: convolutions of every kind, and linear layers. The primitives are channels-last."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from armc.core.errors import Refusal
from armc.core.qparams import FLOAT, INT8, QParams
from armc.ir.graph import Lowering, Node, Op, Shape, Traced, are_whole
from armc.ir.interfaces import ChannelWise, Turnable, Windowed
from armc.ops.convolution_forms import convolution
from armc.ops.kernels import ConvParams, Window, convolve, rounded
from armc.ops.prequantized import given_scales
from armc.ops.registry import converts, declare
from armc.ops.transposes import transpose
from armc.ops.unsigned_inputs import layer_of_unsigned
from armc.targets import Target
from armc.tosa import build
from armc.tosa.autotuner import Form
from armc.tosa.dialect import Value
from armc.tosa.integers import LARGEST_POWER, apply, clamped


@dataclass(frozen=True, eq=False)
class Conv(ChannelWise, Windowed, Turnable):
    weight: Tensor  # [out, height, width, in / groups]
    bias: Tensor
    scales: Tensor | None = None  # set once the weights are rounded, and may no longer be changed
    window: Window = Window()
    groups: int = 1
    coarse_steps: Tensor | None = None  # for each channel, where the user has rounded or clustered the weights
    rounds_twice: bool = False  # as TensorFlow Lite's kernel does, so that a .tflite keeps its results to the bit

    def evaluate(self, x: Tensor) -> Tensor:
        top, bottom, left, right = self.window.pad
        x, padding = x.permute(0, 3, 1, 2), (top, left)
        if padding != (bottom, right):
            x, padding = F.pad(x, (left, right, top, bottom)), (0, 0)
        weight = self.weight.permute(0, 3, 1, 2)
        result = F.conv2d(x, weight, self.bias, self.window.stride, padding, self.window.dilation, self.groups)
        return result.permute(0, 2, 3, 1)

    def resolution(self, *steps: float) -> float:
        return steps[0] * max(map(abs, map(float, torch.aminmax(self.weight)))) / 127

    def reads_int16(self, target: Target) -> bool:
        return target.has_int16

    def kernel(self, x: QParams, out: QParams) -> ConvParams:
        scales = None if self.scales is None else self.scales.numpy()
        if scales is not None and x.dtype == "int8":
            # A dead channel may come with so fine a scale that its bias nearly fills int32. The sum needs room too.
            scales = np.maximum(scales, np.abs(self.bias.numpy()) / (x.scale * 2**30))
        kernel = rounded(self.weight.numpy(), self.bias.numpy(), x, out, scales)
        return replace(kernel, window=self.window, groups=self.groups)

    @property
    def has_free_weights(self) -> bool:
        return self.scales is None

    @property
    def keeps_whole_numbers(self) -> bool:
        return self.scales is None and are_whole(self.weight, self.bias) and float(self.weight.abs().max()) <= 127

    @property
    def gains(self) -> Tensor:
        return self.weight.flatten(1).norm(dim=1)

    def products(self, node: Node) -> int:
        return node.size * self.weight[0].numel()

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        if x.dtype == "int32":
            return self._on_power(ctx, x, node.qparams)
        x = multiplicand(x, node.inputs[0], self.reads_int16(ctx.target))
        kernel, unsigned = self.kernel(x.qparams, node.qparams), build.unsigned_source(x)
        if self.rounds_twice and ctx.target.npu:  # elsewhere it would need an extension of TOSA
            kernel = replace(kernel, rounds_twice=True)
        if unsigned and ctx.target.npu and build.viewed(x) not in ctx.choose.shared:
            return layer_of_unsigned(ctx, unsigned, x, kernel, functools.partial(self.emit, ctx), self.reads_padding)
        return self.emit(ctx, x, kernel)

    def _on_power(self, ctx: Lowering, x: Value, out: QParams) -> Value:
        """From 32 bits to 32, with weights that are not negative: the high 15 bits and the low ones, one at a time."""
        high = build.requantize(x, QParams("int16", x.qparams.scale * 2**15))
        rest = build.relabel(apply("SUB", x, build.requantize(high, x.qparams)), x.qparams)
        low, kernel = build.requantize(rest, QParams("int16", x.qparams.scale)), self.kernel(x.qparams, out)
        # The NPU need not saturate at 32 bits, so the high half gets a scale on which it cannot overflow.
        gain = float(self.weight.abs().flatten(1).sum(1).max())
        spare = 2 ** max(math.ceil(math.log2(gain * x.qparams.scale / out.scale + 1e-9)), 0)
        coarse = replace(kernel, bias=0 * kernel.bias, out=replace(out, scale=out.scale * spare))
        upper = self.emit(ctx, high, coarse)
        if spare > 1:
            upper = apply("MUL", apply("MINIMUM", upper, LARGEST_POWER // spare), spare)
        return build.relabel(clamped(apply("ADD", upper, self.emit(ctx, low, kernel)), 0, LARGEST_POWER), out)

    def emit(self, ctx: Lowering, x: Value, kernel: ConvParams) -> Value:
        return convolution(ctx, x, kernel)

    def on_rows(self, node: Node, rows: range) -> tuple[Op, range] | None:
        tile = self.window.on_rows(rows, node.inputs[0].shape[1], self.weight.shape[1])
        if tile is None:
            return None
        window, read = tile
        return replace(self, window=window), read

    def sideways(self) -> Self:
        return replace(self, weight=self.weight.transpose(1, 2).contiguous(), window=self.window.sideways())

    def patches(self, x: Tensor, rows: Tensor) -> Tensor:
        """What some pixels of a batch of results are sums of: [groups, rows, as many as one channel's weights]."""
        top, bottom, left, right = self.window.pad
        x = F.pad(x.flatten(0, -4), (0, 0, left, right, top, bottom))
        for axis, taps in enumerate(self.weight.shape[1:3]):
            x = x.unfold(1 + axis, self.window.reach(axis, taps), self.window.stride[axis])
            x = x[..., :: self.window.dilation[axis]]
        chosen = x[tuple(map(torch.from_numpy, np.unravel_index(rows.numpy(), x.shape[:3])))]
        return chosen.unflatten(1, (self.groups, -1)).permute(1, 0, 3, 4, 2).flatten(2)

    def per_input(self, vector: Tensor) -> Tensor:
        """A value for each input channel, laid out to broadcast against the weight."""
        grouped = vector.reshape(-1).expand(self.groups * self.weight.shape[3]).reshape(self.groups, 1, 1, -1)
        return grouped.repeat_interleave(len(self.weight) // self.groups, 0)

    def then_affine(self, scale: Tensor, offset: Tensor | float = 0.0) -> Self:
        weight = self.weight * scale.reshape(-1, 1, 1, 1)
        steps = None if self.coarse_steps is None else self.coarse_steps * scale.abs()
        return replace(self, weight=weight, bias=self.bias * scale + offset, coarse_steps=steps)

    def after_scale(self, scale: Tensor) -> Self:
        steps = None if self.coarse_steps is None or scale.numel() > 1 else self.coarse_steps * abs(scale.item())
        return replace(self, weight=self.weight * self.per_input(scale), coarse_steps=steps)

    def after_offset(self, offset: Tensor) -> Self | None:
        if self.reads_padding:
            return None  # the padding would have to take the offset too
        return replace(self, bias=self.bias + (self.weight * self.per_input(offset)).sum((1, 2, 3)))

    @property
    def reads_padding(self) -> bool:
        return any(self.window.pad)

    def keeps_channels_apart(self, node: Node) -> bool:
        return self.has_free_weights and self.weight.shape[3] == 1 < self.groups == len(self.weight)

    def with_channels(self, kept: Tensor) -> Self:
        """Of a layer that is ungrouped or depthwise."""
        return replace(self.outputs(kept), groups=min(self.groups, len(kept)))

    def with_inputs(self, kept: Tensor, stand_ins: Tensor) -> Self:
        """Of an ungrouped layer. The other input channels are taken to hold their stand-ins, in the padding too."""
        offsets = self.weight.sum((1, 2)) @ stand_ins.index_fill(0, kept, 0)
        return replace(self, weight=self.weight[..., kept], bias=self.bias + offsets)

    def channel_ranges(self, node: Node, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        if self.reads_padding:
            low, high = low.clamp(max=0), high.clamp(min=0)
        middle = (self.weight * self.per_input((high + low) / 2)).sum((1, 2, 3)) + self.bias
        reach = (self.weight.abs() * self.per_input((high - low) / 2)).sum((1, 2, 3))
        return middle - reach, middle + reach

    def outputs(self, channels: slice | Tensor) -> Self:
        scales, steps = (None if each is None else each[channels] for each in (self.scales, self.coarse_steps))
        return replace(self, weight=self.weight[channels], bias=self.bias[channels], scales=scales, coarse_steps=steps)


@dataclass(frozen=True, eq=False)
class Linear(Conv):
    """A 1x1 convolution over the last axis of a tensor of any rank."""

    def evaluate(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.flatten(1), self.bias)

    def patches(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-1])[rows][None]

    def permuted(self, perm: Shape) -> Self | None:
        return self if perm[-1] == len(perm) - 1 else None

    def emit(self, ctx: Lowering, x: Value, kernel: ConvParams) -> Value:
        return dense(ctx, x, kernel)


@dataclass(frozen=True, eq=False)
class ConvTranspose(Conv):
    """Ungrouped and undilated. Here `window.pad` is what is cropped from the result, or added if negative."""

    def evaluate(self, x: Tensor) -> Tensor:
        top, bottom, left, right = self.window.pad
        full = F.conv_transpose2d(x.permute(0, 3, 1, 2), self.weight.permute(3, 0, 1, 2), None, self.window.stride)
        return F.pad(full, (-left, -right, -top, -bottom)).permute(0, 2, 3, 1) + self.bias

    @property
    def reads_padding(self) -> bool:
        """The zeros between its pixels."""
        return True

    def with_inputs(self, kept: Tensor, stand_ins: Tensor) -> Self:
        return super().with_inputs(kept, stand_ins / math.prod(self.window.stride))

    def on_rows(self, node: Node, rows: range) -> None:
        return None

    def patches(self, x: Tensor, rows: Tensor) -> Tensor:
        x, (down, across), taps = x.flatten(0, -4), self.window.stride, self.weight.shape[1:3]
        spread = x.new_zeros(len(x), (x.shape[1] - 1) * down + 1, (x.shape[2] - 1) * across + 1, x.shape[3])
        spread[:, ::down, ::across] = x
        pad = tuple(taps[end // 2] - 1 - crop for end, crop in enumerate(self.window.pad))
        mirrored = Conv(self.weight, self.bias, window=Window(pad=pad)).patches(spread, rows)
        return mirrored.unflatten(2, (*taps, -1)).flip(2, 3).flatten(2)

    def emit(self, ctx: Lowering, x: Value, kernel: ConvParams) -> Value:
        forms: dict[str, Form] = {}
        crops = self.window.pad
        if all(0 <= crop < kernel.taps[end // 2] for end, crop in enumerate(crops)):
            forms["transposed convolution"] = lambda x: _transposed(x, kernel)
        forms["transposed convolution as depth-to-space"] = lambda x: _by_phases(ctx, x, kernel)
        return ctx.choose(forms, x)


def multiplicand(x: Value, source: Node, takes_int16: bool) -> Value:
    return x if x.dtype != "int16" or takes_int16 else build.requantize(x, source.plan.as_int8)


def dense(ctx: Lowering, x: Value, kernel: ConvParams) -> Value:
    """A 1x1 kernel over the last axis. The other axes may be laid out as any picture."""
    is_picture = x.rank == 4 and x.shape[0] == 1 < min(x.shape[1:3]) and build.viewed(x) not in ctx.choose.shared
    rows = x if is_picture else build.as_rows(x, x.shape[-1])
    return build.reshape(convolution(ctx, rows, kernel), (*x.shape[:-1], -1))


def _transposed(x: Value, kernel: ConvParams) -> Value:
    weight, bias = kernel.parameters(x)
    operands = [x, build.raw_constant(weight, FLOAT if x.qparams.is_float else INT8), bias]
    pad = tuple(-crop for crop in kernel.window.pad)
    return kernel.finish(Value("TRANSPOSE_CONV2D", operands, bias.qparams, stride=kernel.window.stride, pad=pad), x)


def phase_kernel(kernel: ConvParams, shape: Shape) -> tuple[ConvParams, list[tuple[int, int]]]:
    """Each phase of a transposed convolution's stride is a plain convolution with every stride-th tap, in reverse.

    Gives them all as one kernel, and the start and size of what to keep of each axis once they are interleaved.
    """
    (down, across), crops, outputs = kernel.window.stride, kernel.window.pad, len(kernel.weight)
    taps = [-(-size // stride) for size, stride in zip(kernel.taps, (down, across), strict=True)]
    filled = ((0, 0), (0, taps[0] * down - kernel.taps[0]), (0, taps[1] * across - kernel.taps[1]), (0, 0))
    weight = np.pad(kernel.weight, filled).reshape(outputs, taps[0], down, taps[1], across, -1)[:, ::-1, :, ::-1]
    weight = weight.transpose(2, 4, 0, 1, 3, 5).reshape(down * across * outputs, *taps, -1)
    pad, kept = [], []
    for axis, stride in enumerate((down, across)):
        start, size = crops[2 * axis], shape[1 + axis]
        stop = (size - 1) * stride + kernel.taps[axis] - crops[2 * axis + 1]
        skipped = min(start // stride, taps[axis] - 1)
        pad += [taps[axis] - 1 - skipped, -(-stop // stride) - size]
        kept.append((start - skipped * stride, stop - start))
    repeated = np.tile(np.arange(outputs), down * across)
    return replace(kernel.outputs(repeated), weight=weight, window=Window(pad=tuple(pad))), kept


def _by_phases(ctx: Lowering, x: Value, kernel: ConvParams) -> Value:
    (down, across), outputs = kernel.window.stride, len(kernel.weight)
    plain, kept = phase_kernel(kernel, x.shape)
    phases = convolve(x, plain)
    batch, height, width, _ = phases.shape
    rows = transpose(ctx, build.reshape(phases, (batch * height, width, down, across * outputs)), (0, 2, 1, 3))
    result = build.reshape(rows, (batch, height * down, width * across, outputs))
    return build.narrow(build.narrow(result, 1, *kept[0]), 2, *kept[1])


def _with_bias(layer: Any, bias: Tensor | None, outputs: int) -> Tensor:
    """`layer` takes a constant bias and gives a channels-last result. A computed bias is added after it."""
    fixed = bias is not None and not isinstance(bias, Traced)
    result: Tensor = layer(bias.float().expand(outputs) if bias is not None and fixed else torch.zeros(outputs))
    return result if bias is None or fixed else result + bias


@converts("linear", "a computed weight makes it a matmul")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    plain = weight.dim() == 2 and weight.numel() > 0 and (bias is None or bias.dim() <= 1)
    if isinstance(weight, Traced) or not isinstance(x, Traced) or not x.is_floating_point() or not plain:
        product = x @ weight.t()
        return product if bias is None else product + bias
    scales = given_scales(weight, len(weight))
    return _with_bias(lambda bias: Linear(weight.float()[:, None, None], bias, scales)(x), bias, len(weight))


def along(x: Tensor, dim: int, matrix: Tensor) -> Tensor:
    """Mix the elements of one axis by a constant [new, old] matrix."""
    return F.linear(x.movedim(dim, -1), matrix).movedim(-1, dim)


def _each(values: Sequence[int], count: int) -> list[int]:
    return list(values) * count if len(values) == 1 else list(values)


@converts("convolution _convolution", "1-D to 3-D, any groups, stride and dilation; weights must be constant")
def any_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *_: Any,
) -> Tensor:
    if isinstance(weight, Traced):
        raise Refusal("its weight is computed from the model's inputs", "write it with unfold and matmul")
    if not x.is_floating_point():
        raise Refusal("it convolves integers", "convert its operands to float")
    rank = weight.dim() - 2
    stride, padding, dilation, extra = (_each(each, rank) for each in (stride, padding, dilation, output_padding))
    outputs = weight.shape[1] * groups if transposed else len(weight)
    scales = given_scales(weight, outputs, axis=1 if transposed else 0)
    x, weight = x.movedim(1, -1), weight.float()

    def layer(bias: Tensor) -> Tensor:
        if not transposed:
            conv = Conv(weight.movedim(1, -1), bias, scales, groups=groups)
            return _convolve(x, conv, stride, [(p, p) for p in padding], dilation)
        flipped = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).movedim(1, -1)
        crops = [(p, p - more) for p, more in zip(padding, extra, strict=True)]
        return _deconvolve(x, Conv(flipped, bias, scales, groups=groups), stride, crops, dilation)

    return _with_bias(layer, bias, outputs).movedim(-1, 1)


def _convolve(x: Tensor, conv: Conv, stride: list[int], pads: list[tuple[int, int]], dilation: list[int]) -> Tensor:
    """`x` and `conv.weight` are channels-last, with one to three spatial axes."""
    weight = conv.weight
    if conv.groups == 1 and weight[0].numel() == x.shape[-1] and set(stride) == {1} and not any(map(any, pads)):
        return Linear(weight.reshape(len(weight), 1, 1, -1), conv.bias, conv.scales)(x)
    if len(stride) == 1:
        flat = replace(conv, weight=weight[:, None])
        return _convolve(x[:, None], flat, [1, *stride], [(0, 0), *pads], [1, *dilation]).squeeze(1)
    if len(stride) == 2:
        window = Window(tuple(stride), (*pads[0], *pads[1]), tuple(dilation))
        return replace(conv, weight=weight.contiguous(), window=window)(x)
    if weight.shape[2:4] == (1, 1) and set(stride[1:]) == {1} and not any(map(any, pads[1:])):
        # Along the depth alone: each plane is one row of a picture.
        flat = replace(conv, weight=weight[:, :, 0])
        planes = _convolve(x.flatten(2, 3), flat, [stride[0], 1], [pads[0], (0, 0)], [dilation[0], 1])
        return planes.unflatten(2, x.shape[2:4])
    # In three dimensions, the depth taps become channels and the depth becomes the batch.
    x = F.pad(x, (0, 0, 0, 0, 0, 0, *pads[0]))
    span = x.shape[1] - (weight.shape[1] - 1) * dilation[0]
    taps = [x[:, at * dilation[0] : at * dilation[0] + span : stride[0]] for at in range(weight.shape[1])]
    stacked = torch.cat([tap.unflatten(-1, (conv.groups, -1)) for tap in taps], -1).flatten(-2)
    flat = replace(conv, weight=weight.movedim(1, 3).flatten(3))
    return _convolve(stacked.flatten(0, 1), flat, stride[1:], pads[1:], dilation[1:]).unflatten(0, (len(x), -1))


def _deconvolve(x: Tensor, conv: Conv, stride: list[int], crops: list[tuple[int, int]], dilation: list[int]) -> Tensor:
    weight = conv.weight
    if len(stride) == 1:
        flat = replace(conv, weight=weight[:, None])
        return _deconvolve(x[:, None], flat, [1, *stride], [(0, 0), *crops], [1, *dilation]).squeeze(1)
    if len(stride) == 2 and conv.groups == 1 and set(dilation) == {1} and set(stride) != {1}:
        return ConvTranspose(
            weight.contiguous(), conv.bias, conv.scales, Window(tuple(stride), (*crops[0], *crops[1]))
        )(x)
    # Otherwise: zeros between the pixels, then a plain convolution with the mirrored kernel.
    pads = []
    for dim, step in enumerate(stride, start=1):
        behind = (0, 0) * (x.dim() - 1 - dim)
        x = F.pad(x.unsqueeze(dim + 1), (*behind, 0, step - 1)).flatten(dim, dim + 1)
        reach = (weight.shape[dim] - 1) * dilation[dim - 1]
        before, after = reach - crops[dim - 1][0], reach - crops[dim - 1][1] - (step - 1)
        if min(before, after) < 0:
            x, before, after = F.pad(x, (*behind, before, after)), 0, 0
        pads.append((before, after))
    mirrored = replace(conv, weight=weight.flip(list(range(1, len(stride) + 1))))
    return _convolve(x, mirrored, [1] * len(stride), pads, dilation)


declare("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d", __name__, "as convolution")

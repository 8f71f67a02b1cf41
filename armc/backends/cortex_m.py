"""CMSIS-NN kernels for primitives: one table of substitutions. Tensors between them are int8 and channels-last."""

import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from armc.backends.emitter import Emitter, constant
from armc.errors import Refusal, at_most
from armc.ops.arithmetic import Add, Affine, Clamp, Div, Maximum, Minimum, Mul, Sub
from armc.ops.base import Node, Op, Shape
from armc.ops.convolution import Conv, ConvTranspose, Linear
from armc.ops.kernels import Kernel, Window, rounded
from armc.ops.matmul import MatMul
from armc.ops.movement import Concat, Pad
from armc.ops.normalization import Softmax
from armc.ops.pooling import AvgPool, MaxPool
from armc.ops.prequantized import Regrid
from armc.ops.reductions import Extreme, Sum
from armc.ops.tables import Table, table_codes
from armc.ops.transposes import Permute
from armc.pte.program import Tensor
from armc.quant import Quant, fixed_point
from armc.targets import Core
from armc.tosa.build import around, merge_axes

SOFTMAX_GRID = Quant("int8", 1 / 256, -128)
_ADD_HEADROOM_BITS = 20
_NO_CLAMP = (-128, 127)


@dataclass(frozen=True)
class Codes:
    tensor: Tensor
    quant: Quant

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    def view(self, *shape: int) -> "Codes":
        rest = self.tensor.nbytes // max(abs(math.prod(shape)), 1)
        return replace(self, tensor=self.tensor.view(tuple(rest if size == -1 else size for size in shape)))


@dataclass
class Kernels:
    emitter: Emitter
    core: Core

    def call(self, name: str, args: Sequence[Any], shape: Sequence[int], quant: Quant) -> Codes:
        values = [
            arg.tensor if isinstance(arg, Codes) else constant(arg) if isinstance(arg, np.ndarray) else arg
            for arg in args
        ]
        return Codes(self.emitter.call(name if "::" in name else f"cortex_m::{name}.out", values, "int8", shape), quant)

    def scratch(self, query: str, at_least: int = 0, **geometry: Any) -> Tensor:
        """A buffer of the size that CMSIS-NN asks for on this core."""
        library = importlib.import_module("executorch.backends.cortex_m.library.cmsis_nn")
        backend = getattr(library.Backend, self.core.family.upper())
        size = getattr(library, f"{query}_buffer_size")(backend, library.DataType.A8W8, **geometry)
        return Tensor("uint8", (max(int(size), at_least),))


Substitution = Callable[..., Codes]
SUBSTITUTIONS: dict[type[Op], tuple[Substitution, str, str]] = {}


def substitutes(*kinds: type[Op], kernel: str, serves: str) -> Callable[[Substitution], Substitution]:
    def register(function: Substitution) -> Substitution:
        SUBSTITUTIONS.update(dict.fromkeys(kinds, (function, kernel, serves)))
        return function

    return register


def substitute(k: Kernels, node: Node, operands: Sequence[Tensor]) -> Tensor:
    """The driver. Raises Refusal if no kernel fits."""
    if type(node.op) not in SUBSTITUTIONS:
        raise Refusal("CMSIS-NN has no kernel for it")
    if not all(each.is_float and each.quant.dtype == "int8" for each in (node, *node.inputs)):
        raise Refusal("CMSIS-NN's kernels take int8 tensors, not booleans, integers or int16")
    codes = [Codes(tensor, x.quant) for tensor, x in zip(operands, node.inputs, strict=True)]
    result = SUBSTITUTIONS[type(node.op)][0](k, node, *codes)
    return _regrid(k, result, node.quant).view(*node.shape).tensor


def _multiplier(factor: float) -> tuple[int, int]:
    """Here a positive shift goes left."""
    multiplier, shift = fixed_point(factor)
    at_most("its rescale's left shift", 31 - shift, 16)
    return (multiplier, 31 - shift) if shift <= 62 else (0, 0)


def _lookup(k: Kernels, x: Codes, function: Callable[[torch.Tensor], torch.Tensor], out: Quant) -> Codes:
    table = table_codes(function, x.quant, out)
    if np.array_equal(table, np.arange(-128, 128)):
        return replace(x, quant=out)
    return k.call("quantized_activation", [x, table], x.shape, out)


def _regrid(k: Kernels, x: Codes, out: Quant) -> Codes:
    return x if x.quant == out else _lookup(k, x, torch.clone, out)


@substitutes(Table, Clamp, Regrid, kernel="quantized_activation", serves="any function of one tensor")
def _activation(k: Kernels, node: Node, x: Codes) -> Codes:
    return _lookup(k, x, node.op.evaluate, node.quant)


def _transpose(k: Kernels, x: Codes, perm: Sequence[int]) -> Codes:
    result = [x.shape[axis] for axis in perm]
    shape, perm = merge_axes(x.shape, perm)
    if len(perm) > 1:
        name = "transpose" if len(perm) <= 4 else "aten::permute_copy.out"
        x = k.call(name, [x.view(*shape), list(perm)], [shape[axis] for axis in perm], x.quant)
    return x.view(*result)


@substitutes(Permute, kernel="transpose", serves="permute, transpose")
def _permute(k: Kernels, node: Node, x: Codes) -> Codes:
    return _transpose(k, x, node.op.perm)


def _padded(k: Kernels, x: Codes, axis: int, before: int, after: int, code: int) -> Codes:
    if not before and not after:
        return x
    outer, size, inner = around(x.shape, axis)  # with three axes, the kernel has no layout to guess
    size += before + after
    result = k.call(
        "pad", [x.view(outer, -1, inner), [0, 0, before, 0], [0, 0, after, 0], code], (outer, size, inner), x.quant
    )
    return result.view(*x.shape[:axis], size, *x.shape[axis + 1 :])


@substitutes(Pad, kernel="pad", serves="constant padding")
def _pad(k: Kernels, node: Node, x: Codes) -> Codes:
    return _padded(k, x, node.op.axis, node.op.before, node.op.after, x.quant.zero_point)


@substitutes(Concat, kernel="aten::cat on int8", serves="cat, stack")
def _concat(k: Kernels, node: Node, *parts: Codes) -> Codes:
    tensors = [_regrid(k, part, node.quant).tensor for part in parts]
    return k.call("aten::cat.out", [tensors, node.op.axis], node.shape, node.quant)


def _symmetric(k: Kernels, x: Codes, pad: Shape, code: int, *, keep: bool = True) -> tuple[Codes, list[int]]:
    """The kernels pad both ends alike, so the rest is padded first."""
    own = [min(pad[:2]), min(pad[2:])] if keep else [0, 0]
    for axis in (0, 1):
        x = _padded(k, x, 1 + axis, pad[2 * axis] - own[axis], pad[2 * axis + 1] - own[axis], code)
    return x, own


def _requantization(x: Codes, kernel: Kernel) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The bias, multipliers and shifts."""
    unit = kernel.scales * x.quant.scale
    multipliers, shifts = zip(*map(_multiplier, unit / kernel.out.scale), strict=True)
    return np.rint(kernel.bias / unit).astype(np.int32), np.array(multipliers, np.int32), np.array(shifts, np.int32)


def _convolve(k: Kernels, x: Codes, kernel: Kernel) -> Codes:
    window, outputs, out = kernel.window, len(kernel.weight), kernel.out
    at_most("an axis of its operand", max(*x.shape, outputs), 2**16 - 1)
    shape = (x.shape[0], *(window.output_size(axis, x.shape[1 + axis], kernel.taps[axis]) for axis in (0, 1)), outputs)
    # CMSIS-NN's path for a single row works out its own padding.
    x, padding = _symmetric(k, x, window.pad, x.quant.zero_point, keep=x.shape[1] > 1 or kernel.taps[0] > 1)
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
    tail = [*offsets, multipliers, shifts, *_NO_CLAMP]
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
    return _convolve(k, x, node.op.kernel(x.quant, node.quant))


@substitutes(Linear, kernel="quantized_linear", serves="linear; a 1x1 convolution if the channels' scales differ")
def _linear(k: Kernels, node: Node, x: Codes) -> Codes:
    kernel = node.op.kernel(x.quant, node.quant)
    if np.any(kernel.scales != kernel.scales[0]):
        return _convolve(k, x if len(x.shape) == 4 else x.view(1, -1, 1, x.shape[-1]), kernel)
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
    return k.call("quantized_linear", [*args, *reversed(_NO_CLAMP)], (rows.shape[0], len(bias)), node.quant)


@substitutes(ConvTranspose, kernel="quantized_transpose_conv2d_nhwc", serves="transposed convolutions")
def _conv_transpose(k: Kernels, node: Node, x: Codes) -> Codes:
    kernel = node.op.kernel(x.quant, node.quant)
    stride, crops, outputs = list(kernel.window.stride), kernel.window.pad, len(kernel.weight)
    # The kernel crops both ends alike. Zeros after the input make room for a longer result, and a slice trims it.
    padding = [crops[0], crops[2]]
    for axis in (0, 1):
        x = _padded(k, x, 1 + axis, 0, -(-(crops[2 * axis] - crops[2 * axis + 1]) // stride[axis]), x.quant.zero_point)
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
        *_NO_CLAMP,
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
        return _activation(k, node, x)
    outer, channels, inner = around(x.shape, op.axis)
    kernel = rounded(op.scale.reshape(-1, 1, 1, 1).numpy(), op.offset.flatten().numpy(), x.quant, node.quant)
    last = _transpose(k, x.view(outer, channels, inner), (0, 2, 1)).view(1, outer, inner, channels)
    return _transpose(k, _convolve(k, last, replace(kernel, groups=channels)).view(outer, inner, channels), (0, 2, 1))


def _max_pool(k: Kernels, x: Codes, taps: Shape, window: Window, shape: Shape) -> Codes:
    x, padding = _symmetric(k, x, window.pad, -128)
    args = [x, list(taps), list(window.stride), padding, [1, 1], False, *[x.quant.zero_point] * 2, *_NO_CLAMP]
    return k.call("quantized_max_pool2d_nhwc", args, shape, x.quant)


@substitutes(MaxPool, kernel="quantized_max_pool2d_nhwc", serves="max pooling, amax")
def _max_pool2d(k: Kernels, node: Node, x: Codes) -> Codes:
    return _max_pool(k, x, node.op.taps, node.op.window, node.shape)


@substitutes(AvgPool, kernel="quantized_avg_pool2d_nhwc", serves="average pooling")
def _avg_pool2d(k: Kernels, node: Node, x: Codes) -> Codes:
    window = node.op.window
    ceil_mode = window.pad[1] > window.pad[0] or window.pad[3] > window.pad[2]
    scratch = k.scratch("avgpool", dim_dst_width=node.shape[2], ch_src=x.shape[3])
    args = [x, list(node.op.taps), list(window.stride), list(window.pad[::2]), ceil_mode, x.quant.zero_point]
    return k.call("quantized_avg_pool2d_nhwc", [*args, *_multiplier(x.quant.scale), scratch], node.shape, x.quant)


@substitutes(Sum, Extreme, kernel="quantized_depthwise_conv2d_nhwc", serves="sum, mean, global average pooling")
def _reduce(k: Kernels, node: Node, x: Codes) -> Codes:
    op: Any = node.op
    order, count, inner = op.gathering(x.shape)
    rows = _transpose(k, x, order).view(1, -1, count, inner)
    if isinstance(op, Sum):  # CMSIS-NN's average keeps the input's grid, which is too coarse for a mean
        return _convolve(k, rows, Kernel.exact(np.ones((inner, 1, count, 1)), op.factor, node.quant, groups=inner))
    if not op.largest:
        rows = _lookup(k, rows, torch.neg, replace(x.quant, zero_point=-1 - x.quant.zero_point))
    top = _max_pool(k, rows, (1, count), Window(), (1, rows.shape[1], 1, inner))
    return top if op.largest else _lookup(k, top, torch.neg, node.quant)


def _expanded(k: Kernels, x: Codes, shape: Shape) -> Codes:
    return x if x.shape == shape else k.call("aten::expand_copy.out", [x, list(shape), False], shape, x.quant)


def _broadcasting(
    k: Kernels, name: str, node: Node, x: Codes, y: Codes, arguments: Callable[[Codes, Codes], list[Any]]
) -> Codes:
    """Add and mul broadcast a row of channels themselves, if the tensors say that they are channels-last."""
    channels, sizes = node.shape[-1:] or (1,), sorted(each.tensor.nbytes for each in (x, y))
    by_channel = sizes == [channels[0], node.size] and 1 < channels[0] < node.size and x.shape[-1] == y.shape[-1]
    if not by_channel:
        return k.call(name, arguments(_expanded(k, x, node.shape), _expanded(k, y, node.shape)), node.shape, node.quant)

    def nchw(tensor: Tensor) -> Tensor:
        return Tensor("int8", (1, channels[0], tensor.nbytes // channels[0], 1), tensor.storage, dim_order=(0, 2, 3, 1))

    result = Tensor("int8", node.shape)
    k.call(name, arguments(*(replace(each, tensor=nchw(each.tensor)) for each in (x, y))), node.shape, node.quant)
    k.emitter.method.instructions[-1].args[-2:] = [nchw(result)] * 2
    return Codes(result, node.quant)


@substitutes(Add, Sub, kernel="quantized_add", serves="add, sub")
def _add(k: Kernels, node: Node, x: Codes, y: Codes) -> Codes:
    if isinstance(node.op, Sub):
        y = _lookup(k, y, torch.neg, replace(y.quant, zero_point=-1 - y.quant.zero_point))
    unit = 2 * max(x.quant.scale, y.quant.scale)
    out = [node.quant.zero_point, *_multiplier(unit / 2**_ADD_HEADROOM_BITS / node.quant.scale), *_NO_CLAMP]

    def arguments(*operands: Codes) -> list[Any]:
        return [
            *(arg for each in operands for arg in (each, each.quant.zero_point, *_multiplier(each.quant.scale / unit))),
            *out,
        ]

    return _broadcasting(k, "quantized_add", node, x, y, arguments)


@substitutes(Mul, kernel="quantized_mul", serves="mul")
def _mul(k: Kernels, node: Node, x: Codes, y: Codes) -> Codes:
    out = [node.quant.zero_point, *_multiplier(x.quant.scale * y.quant.scale * node.op.factor / node.quant.scale)]
    return _broadcasting(
        k, "quantized_mul", node, x, y, lambda x, y: [x, x.quant.zero_point, y, y.quant.zero_point, *out]
    )


@substitutes(Div, kernel="quantized_div", serves="div")
def _div(k: Kernels, node: Node, x: Codes, y: Codes) -> Codes:
    x, y = (_expanded(k, each, node.shape) for each in (x, y))
    factor = x.quant.scale / y.quant.scale / node.quant.scale
    return k.call(
        "quantized_div",
        [x, x.quant.zero_point, y, y.quant.zero_point, node.quant.zero_point, factor],
        node.shape,
        node.quant,
    )


@substitutes(Maximum, Minimum, kernel="maximum, minimum", serves="maximum, minimum")
def _extreme(k: Kernels, node: Node, *operands: Codes) -> Codes:
    flat = [_expanded(k, _regrid(k, x, node.quant), node.shape).view(1, 1, 1, -1) for x in operands]
    return k.call(node.op.tosa.lower(), flat, flat[0].shape, node.quant)


@substitutes(MatMul, kernel="quantized_batch_matmul", serves="matmul, bmm, attention")
def _matmul(k: Kernels, node: Node, x: Codes, y: Codes) -> Codes:
    x, y = x.view(-1, *x.shape[-2:]), _transpose(k, y.view(-1, *y.shape[-2:]), (0, 2, 1))
    scratch = k.scratch("fully_connected", filter_nhwc=[y.shape[2], -1, -1, y.shape[1]])
    factor = x.quant.scale * y.quant.scale * node.op.factor / node.quant.scale
    args = [x, -x.quant.zero_point, y, -y.quant.zero_point, node.quant.zero_point, *_multiplier(factor), scratch]
    return k.call("quantized_batch_matmul", args, (*x.shape[:2], y.shape[1]), node.quant)


@substitutes(Softmax, kernel="softmax", serves="softmax")
def _softmax(k: Kernels, node: Node, x: Codes) -> Codes:
    outer, count, inner = around(x.shape, node.op.axis)
    rows = _transpose(k, x.view(outer, count, inner), (0, 2, 1)).view(-1, count)
    # Differences are Q5.26 numbers, and those that would overflow count as zero.
    multiplier, right_shift = fixed_point(min(max(x.quant.scale * 2**26, 1), 2**31 - 1))
    shift = 31 - right_shift
    args = [rows, 1, x.quant.zero_point, SOFTMAX_GRID.zero_point, multiplier, shift, -((31 << 26) >> shift)]
    return _transpose(k, k.call("softmax", args, rows.shape, SOFTMAX_GRID).view(outer, inner, count), (0, 2, 1))

"""TensorFlow Lite's operators, in plain torch.

A function takes the `Operator`, for its options, and then its operands as real numbers. Pictures are channels-last.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from ethosu.vela.tflite.ActivationFunctionType import ActivationFunctionType
from ethosu.vela.tflite.MirrorPadMode import MirrorPadMode
from ethosu.vela.tflite.Padding import Padding
from torch import Tensor

from armc.readers import common_layers
from armc.readers.network import constant_value, constant_values, require
from armc.readers.tflite_quantization import codes_of, rounded_twice, with_ties_as_in_pools
from armc.readers.tflite_schema import Operator

Function = TypeVar("Function", bound=Callable[..., Any])
OPERATORS: dict[str, Callable[..., Any]] = {}


def reads(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names.split(), function))
        return function

    return register


_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    ActivationFunctionType.NONE: lambda x: x,
    ActivationFunctionType.RELU: torch.relu,
    ActivationFunctionType.RELU_N1_TO_1: F.hardtanh,
    ActivationFunctionType.RELU6: lambda x: x.clamp(0, 6),
    ActivationFunctionType.TANH: torch.tanh,
}


def activated(x: Tensor, activation: int) -> Tensor:
    require(activation in _ACTIVATIONS, f"its fused activation is number {activation}")
    return _ACTIVATIONS[activation](x)


# Operators with no options of their own

_PLAIN: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name.lower())
        for name in [
            "ABS",
            "ADD",
            "ATAN2",
            "CEIL",
            "COS",
            "EXP",
            "FLOOR",
            "GREATER",
            "GREATER_EQUAL",
            "LESS",
            "LESS_EQUAL",
            "LOG",
            "LOGICAL_AND",
            "LOGICAL_NOT",
            "LOGICAL_OR",
            "MAXIMUM",
            "MINIMUM",
            "MUL",
            "NEG",
            "NOT_EQUAL",
            "RELU",
            "ROUND",
            "RSQRT",
            "SIGN",
            "SIN",
            "SQRT",
            "SQUARE",
            "SUB",
            "TANH",
            "ZEROS_LIKE",
        ]
    },
    "ADD_N": lambda *terms: functools.reduce(torch.add, terms),
    "DENSIFY": lambda x: x,  # a constant is dense once it is read
    "DEQUANTIZE": lambda x: x,
    "DIV": lambda x, y: x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc"),
    "ELU": F.elu,
    "EMBEDDING_LOOKUP": lambda indices, table: common_layers.gather(table, indices, 0),
    "EQUAL": torch.eq,
    "FLOOR_DIV": torch.floor_divide,
    "FLOOR_MOD": torch.remainder,
    "GATHER_ND": common_layers.gather_nd,
    "HARD_SWISH": F.hardswish,
    "L2_NORMALIZATION": lambda x: F.normalize(x, dim=-1, eps=1e-6),
    "LOG_SOFTMAX": lambda x: x.log_softmax(-1),
    "LOGISTIC": torch.sigmoid,
    "POW": common_layers.power,
    "PRELU": common_layers.prelu,
    "RANK": lambda x: torch.tensor(x.dim()),
    "RELU6": lambda x: x.clamp(0, 6),
    "RELU_0_TO_1": lambda x: x.clamp(0, 1),
    "RELU_N1_TO_1": F.hardtanh,
    "SELECT_V2": torch.where,
    "SHAPE": lambda x: torch.tensor(x.shape),
    "SQUARED_DIFFERENCE": lambda x, y: (x - y).square(),
}


def _without_options(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda _, *operands: function(*operands)


OPERATORS |= {name: _without_options(function) for name, function in _PLAIN.items()}


@reads("LEAKY_RELU")
def leaky_relu(op: Operator, x: Tensor) -> Tensor:
    return F.leaky_relu(x, op.options["Alpha"])


@reads("GELU")
def gelu(op: Operator, x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh" if op.options["Approximate"] else "none")


@reads("SOFTMAX")
def softmax(op: Operator, x: Tensor) -> Tensor:
    beta = op.options["Beta"]
    return (x if beta == 1 else x * beta).softmax(-1)


@reads("SELECT")
def select(_: Operator, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A condition with one axis chooses whole rows."""
    return torch.where(condition.reshape(*condition.shape, *[1] * (x.dim() - condition.dim())), x, y)


@reads("QUANTIZE")
def quantize(op: Operator, x: Tensor) -> Tensor:
    """Every result is rounded anyway. But no target holds 32 bits with a scale, so those become plain integers."""
    own, wanted = op.input(0).qparams, op.outputs[0].qparams
    if wanted is None or wanted.dtype != "int32":
        return x
    require(own, "it converts floats to int32")
    return codes_of(x, own or wanted, wanted)


@reads("CAST")
def cast(op: Operator, x: Tensor) -> Tensor:
    """It converts the stored numbers, whatever their scales."""
    own, wanted = op.input(0).qparams, op.outputs[0].qparams
    require(wanted is None, "its result is quantized")
    return (codes_of(x, own, own) if own else x).to(op.outputs[0].dtype)


# Layers


def _channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _strides(op: Operator) -> tuple[int, int]:
    return op.options["StrideH"], op.options["StrideW"]


def _pads(op: Operator, sizes: Sequence[int], taps: Sequence[int], dilations: Sequence[int]) -> common_layers.Pads:
    require(op.options["Padding"] in (Padding.SAME, Padding.VALID), "its padding is neither SAME nor VALID")
    if op.options["Padding"] == Padding.VALID:
        return [(0, 0), (0, 0)]
    return common_layers.same_pads(sizes, taps, _strides(op), dilations)


@reads("CONV_2D DEPTHWISE_CONV_2D")
def convolution(op: Operator, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = _channels_first(weight) if op.name == "CONV_2D" else weight.permute(3, 0, 1, 2)
    dilations = op.options["DilationHFactor"], op.options["DilationWFactor"]
    pads, groups = _pads(op, x.shape[1:3], weight.shape[2:], dilations), x.shape[3] // weight.shape[1]
    result = common_layers.convolution(_channels_first(x), weight, bias, _strides(op), pads, dilations, groups)
    return rounded_twice(_channels_last(result), op.input(0), op.input(1), op.outputs[0])


def _transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, strides: Sequence[int], sizes: Sequence[int], is_same: bool
) -> Tensor:
    """It undoes the convolution that would take a picture of these sizes."""
    taps = weight.shape[1:3]
    pads = common_layers.same_pads(sizes, taps, strides, (1, 1)) if is_same else [(0, 0), (0, 0)]
    crops = []
    for axis, (before, _) in enumerate(pads):
        full = (x.shape[1 + axis] - 1) * strides[axis] + taps[axis]
        crops.append((before, full - before - sizes[axis]))
    weight = weight.permute(3, 0, 1, 2)
    result = common_layers.transposed_convolution(_channels_first(x), weight, bias, strides, crops, (1, 1), 1)
    return _channels_last(result)


@reads("TRANSPOSE_CONV")
def transposed_convolution(
    op: Operator, shape: Tensor, weight: Tensor, x: Tensor, bias: Tensor | None = None
) -> Tensor:
    result = op.outputs[0]
    is_declared = op.input(0).values is None and not {1, 2} & set(result.free_axes)
    sizes = result.shape if is_declared else constant_values(shape, "output shape")
    sums = _transposed(x, weight, bias, _strides(op), sizes[1:3], op.options["Padding"] == Padding.SAME)
    return rounded_twice(sums, op.input(2), op.input(1), result)


@reads("Convolution2DTransposeBias")
def mediapipe_transposed_convolution(op: Operator, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """MediaPipe's custom operator. Its options are a C struct, in which a padding of 1 is SAME."""
    padding, across, down = struct.unpack_from("<3i", op.custom_options)
    sizes = []
    for size, taps, stride in zip(x.shape[1:3], weight.shape[1:3], (down, across), strict=True):
        sizes.append(size * stride if padding == 1 else (size - 1) * stride + taps)
    return _transposed(x, weight, bias, (down, across), sizes, padding == 1)


@reads("FULLY_CONNECTED")
def fully_connected(op: Operator, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require(not op.options["WeightsFormat"], "its weights are shuffled")
    rows = x if op.options["KeepNumDims"] else x.reshape(-1, weight.shape[1])
    return F.linear(rows, weight, None if bias is None else bias.flatten())


@reads("BATCH_MATMUL")
def batch_matmul(op: Operator, x: Tensor, y: Tensor) -> Tensor:
    return (x.mT if op.options["AdjX"] else x) @ (y.mT if op.options["AdjY"] else y)


@reads("MAX_POOL_2D AVERAGE_POOL_2D")
def pool(op: Operator, x: Tensor) -> Tensor:
    taps = op.options["FilterHeight"], op.options["FilterWidth"]
    pads, largest = _pads(op, x.shape[1:3], taps, (1, 1)), op.name == "MAX_POOL_2D"
    is_global = taps == x.shape[1:3] and not any(map(any, pads))
    if is_global and not largest:
        return with_ties_as_in_pools(x.mean((1, 2), keepdim=True), op.outputs[0], is_global=True)
    result = _channels_last(common_layers.pool(_channels_first(x), taps, _strides(op), pads, (1, 1), largest=largest))
    return result if largest else with_ties_as_in_pools(result, op.outputs[0], is_global=False)


@reads("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
def resize(op: Operator, x: Tensor, size: Tensor) -> Tensor:
    aligns, is_half_pixel = op.options["AlignCorners"], op.options["HalfPixelCenters"]
    require(not (aligns and is_half_pixel), "it has both align_corners and half_pixel_centers")
    mode = "align_corners" if aligns else "half_pixel" if is_half_pixel else "asymmetric"
    x, (height, width) = _channels_first(x), constant_values(size, "size")
    positions = {dim: common_layers.source_positions(x.shape[dim], new, mode) for dim, new in ((2, height), (3, width))}
    if op.name == "RESIZE_BILINEAR":
        return _channels_last(common_layers.resize_smoothly(x, positions))
    half = 0 if mode == "asymmetric" else 0.5
    sources = {dim: (each + half).round(decimals=5).floor() for dim, each in positions.items()}
    return _channels_last(common_layers.resize_nearest(x, sources))


# Shapes and movement


@reads("RESHAPE")
def reshape(op: Operator, x: Tensor, shape: Tensor | None = None) -> Tensor:
    if shape is not None and shape.dim() == 1:
        return x.reshape(constant_values(shape, "shape"))
    return x.reshape(op.options["NewShape"] or op.outputs[0].shape)


@reads("SQUEEZE")
def squeeze(op: Operator, x: Tensor) -> Tensor:
    return x.squeeze(op.options["SqueezeDims"]) if op.options["SqueezeDims"] else x.squeeze()


@reads("EXPAND_DIMS")
def expand_dims(_: Operator, x: Tensor, axis: Tensor) -> Tensor:
    return x.unsqueeze(constant_value(axis, "axis"))


@reads("BROADCAST_TO")
def broadcast_to(_: Operator, x: Tensor, shape: Tensor) -> Tensor:
    return x.expand(constant_values(shape, "shape"))


@reads("FILL")
def fill(_: Operator, shape: Tensor, value: Tensor) -> Tensor:
    return value.expand(constant_values(shape, "shape"))


@reads("RANGE")
def range_(_: Operator, *limits: Tensor) -> Tensor:
    return torch.arange(*(constant_value(each, "range") for each in limits))


@reads("TRANSPOSE")
def transpose(_: Operator, x: Tensor, perm: Tensor) -> Tensor:
    return x.permute(constant_values(perm, "permutation"))


@reads("CONCATENATION")
def concatenation(op: Operator, *parts: Tensor) -> Tensor:
    return torch.cat(parts, op.options["Axis"])


@reads("PACK")
def pack(op: Operator, *parts: Tensor) -> Tensor:
    return torch.stack(parts, op.options["Axis"])


@reads("UNPACK")
def unpack(op: Operator, x: Tensor) -> Sequence[Tensor]:
    require(x.shape[op.options["Axis"]] == len(op.outputs), "it has the wrong number of outputs")
    return x.unbind(op.options["Axis"])


@reads("SPLIT")
def split(op: Operator, axis: Tensor, x: Tensor) -> Sequence[Tensor]:
    return x.chunk(len(op.outputs), constant_value(axis, "axis"))


@reads("SPLIT_V")
def split_unevenly(_: Operator, x: Tensor, sizes: Tensor, axis: Tensor) -> Sequence[Tensor]:
    dim, given = constant_value(axis, "axis"), constant_values(sizes, "split")
    rest = x.shape[dim] - sum(size for size in given if size >= 0)
    return x.split([rest if size < 0 else size for size in given], dim)


@reads("SLICE")
def slice_(_: Operator, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    parts = zip(constant_values(begin, "start"), constant_values(size, "size"), strict=True)
    for dim, (start, count) in enumerate(parts):
        x = x.narrow(dim, start, x.shape[dim] - start if count < 0 else count)
    return x


@reads("STRIDED_SLICE")
def strided_slice(op: Operator, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor) -> Tensor:
    """Each mask has a bit for each item of what Python writes between square brackets."""
    given = (constant_values(each, "slice") for each in (begin, end, strides))
    items, dim = list(zip(*given, strict=True)), 0

    def is_set(mask: str, at: int) -> bool:
        return bool(op.options[mask] >> at & 1)

    for at, (start, stop, step) in enumerate(items):
        if is_set("EllipsisMask", at):
            dim = x.dim() - sum(not is_set("NewAxisMask", later) for later in range(at + 1, len(items)))
        elif is_set("NewAxisMask", at):
            x, dim = x.unsqueeze(dim), dim + 1
        elif is_set("ShrinkAxisMask", at):
            x = x.select(dim, 0 if is_set("BeginMask", at) else start)
        else:
            stop = start + stop if op.options["Offset"] else stop
            part = slice(None if is_set("BeginMask", at) else start, None if is_set("EndMask", at) else stop, step)
            x, dim = common_layers.sliced(x, dim, part), dim + 1
    return x


def _ends(paddings: Tensor) -> list[tuple[int, int]]:
    amounts = constant_values(paddings, "padding")
    return list(zip(amounts[::2], amounts[1::2], strict=True))


@reads("PAD PADV2")
def pad(_: Operator, x: Tensor, paddings: Tensor, value: Tensor | None = None) -> Tensor:
    return common_layers.pad(x, _ends(paddings), value=0 if value is None else constant_value(value, "value"))


@reads("MIRROR_PAD")
def mirror_pad(op: Operator, x: Tensor, paddings: Tensor) -> Tensor:
    mode = "reflect" if op.options["Mode"] == MirrorPadMode.REFLECT else "symmetric"
    return common_layers.pad(x, _ends(paddings), mode)


@reads("TILE")
def tile(_: Operator, x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(constant_values(repeats, "repeats"))


@reads("REVERSE_V2")
def reverse(_: Operator, x: Tensor, axes: Tensor) -> Tensor:
    return x.flip(constant_values(axes, "axes"))


@reads("GATHER")
def gather(op: Operator, x: Tensor, indices: Tensor) -> Tensor:
    require(not op.options["BatchDims"], "it has batch_dims")
    return common_layers.gather(x, indices, op.options["Axis"])


@reads("DEPTH_TO_SPACE")
def depth_to_space(op: Operator, x: Tensor) -> Tensor:
    return _channels_last(common_layers.depth_to_space(_channels_first(x), op.options["BlockSize"]))


@reads("SPACE_TO_DEPTH")
def space_to_depth(op: Operator, x: Tensor) -> Tensor:
    return _channels_last(common_layers.space_to_depth(_channels_first(x), op.options["BlockSize"]))


@reads("SPACE_TO_BATCH_ND")
def space_to_batch(_: Operator, x: Tensor, block: Tensor, paddings: Tensor) -> Tensor:
    """With its inverse, it is how TensorFlow writes a dilated convolution."""
    steps = constant_values(block, "block")
    x = common_layers.pad(x, [*_ends(paddings), *[(0, 0)] * (x.dim() - 1 - len(steps))])
    for dim in reversed(range(1, len(steps) + 1)):
        x = x.unflatten(dim, (-1, steps[dim - 1])).movedim(dim + 1, 0).flatten(0, 1)
    return x


@reads("BATCH_TO_SPACE_ND")
def batch_to_space(_: Operator, x: Tensor, block: Tensor, crops: Tensor) -> Tensor:
    for dim, (step, (before, after)) in enumerate(zip(constant_values(block, "block"), _ends(crops), strict=True), 1):
        x = x.unflatten(0, (step, -1)).movedim(0, dim + 1).flatten(dim, dim + 1)
        x = x.narrow(dim, before, x.shape[dim] - before - after)
    return x


# Reductions

_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "MEAN": lambda x, dims: x.mean(dims, keepdim=True),
    "REDUCE_ALL": lambda x, dims: x.all(dims, keepdim=True),
    "REDUCE_ANY": lambda x, dims: x.any(dims, keepdim=True),
    "REDUCE_MAX": lambda x, dims: x.amax(dims, keepdim=True),
    "REDUCE_MIN": lambda x, dims: x.amin(dims, keepdim=True),
    "REDUCE_PROD": lambda x, dims: functools.reduce(lambda rest, dim: rest.prod(dim, keepdim=True), dims, x),
    "SUM": lambda x, dims: x.sum(dims, keepdim=True),
}


@reads(" ".join(_REDUCTIONS))
def reduction(op: Operator, x: Tensor, axes: Tensor) -> Tensor:
    dims = sorted({range(x.dim())[axis] for axis in constant_values(axes, "axes")})
    if not dims:
        return x
    result = _REDUCTIONS[op.name](x, dims)
    return result if op.options["KeepDims"] else result.squeeze(dims)


@reads("ARG_MAX ARG_MIN")
def place_of_extreme(op: Operator, x: Tensor, axis: Tensor) -> Tensor:
    extreme = torch.argmax if op.name == "ARG_MAX" else torch.argmin
    return extreme(x, constant_value(axis, "axis"))


@reads("TOPK_V2")
def top_k(_: Operator, x: Tensor, k: Tensor) -> Sequence[Tensor]:
    return common_layers.top_k(x, constant_value(k, "k"), -1, largest=True)


@reads("CUMSUM")
def cumulative_sum(op: Operator, x: Tensor, axis: Tensor) -> Tensor:
    return common_layers.cumulative_sum(x, constant_value(axis, "axis"), op.options["Exclusive"], op.options["Reverse"])

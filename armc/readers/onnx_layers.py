"""ONNX's layers, pools, norms, resizing and quantization, in plain torch."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from armc.ir.graph import Traced
from armc.ops import prequantized
from armc.readers import common_layers
from armc.readers.network import constant_value, constant_values, require
from armc.readers.onnx_operators import reads, torch_type

Sizes = Sequence[int]


def _pads(
    x: Tensor, taps: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str
) -> list[tuple[int, int]]:
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        ends = common_layers.same_pads(x.shape[2:], taps, strides, dilations)
        return ends if auto_pad == "SAME_UPPER" else [(after, before) for before, after in ends]
    require(auto_pad in ("NOTSET", "VALID", ""), f"its auto_pad is {auto_pad}")
    if auto_pad == "VALID" or not pads:
        return [(0, 0)] * len(taps)
    return list(zip(pads[: len(taps)], pads[len(taps) :], strict=True))


def _or_ones(given: Sizes, x: Tensor) -> Sizes:
    return given or [1] * (x.dim() - 2)


@reads("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    strides, dilations = _or_ones(strides, x), _or_ones(dilations, x)
    ends = _pads(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    return common_layers.convolution(x, weight, bias, strides, ends, dilations, group)


@reads("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    strides, dilations, rank = _or_ones(strides, x), _or_ones(dilations, x), x.dim() - 2
    if auto_pad.startswith("SAME") and not output_shape:
        output_shape = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
    crops = []
    for axis in range(rank):
        added = output_padding[axis] if output_padding else 0
        full = (x.shape[2 + axis] - 1) * strides[axis] + (weight.shape[2 + axis] - 1) * dilations[axis] + 1
        if output_shape:
            total = full + added - output_shape[axis - rank]
            before = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        else:
            before, after = (pads[axis], pads[rank + axis]) if pads else (0, 0)
        crops.append((before, after - added))
    return common_layers.transposed_convolution(x, weight, bias, strides, crops, dilations, group)


@reads("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    x, weight = a.T if transA else a, b if transB else b.T
    if alpha == beta == 1 and (c is None or c.shape == weight.shape[:1]):
        return F.linear(x, weight, c)
    product = F.linear(x, weight) * alpha
    return (product if c is None else product + c * beta).to(a.dtype)


# Pools


def _with_last_window(
    x: Tensor, taps: Sizes, strides: Sizes, dilations: Sizes, pads: common_layers.Pads
) -> list[tuple[int, int]]:
    """For ceil_mode: the padding that one more window needs, unless that would start past the picture."""
    longer = []
    for size, count, stride, dilation, (before, after) in zip(x.shape[2:], taps, strides, dilations, pads, strict=True):
        room = size + before + after - (count - 1) * dilation - 1
        last_start = math.ceil(room / stride) * stride
        longer.append((before, after + last_start - room if last_start < size + before else after))
    return longer


@reads("MaxPool")
def max_pool(
    x: Tensor,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes = (),
) -> Tensor:
    strides, dilations = _or_ones(strides, x), _or_ones(dilations, x)
    ends = _pads(x, kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode:
        ends = _with_last_window(x, kernel_shape, strides, dilations, ends)
    return common_layers.pool(x.float(), kernel_shape, strides, ends, dilations, largest=True).to(x.dtype)


@reads("AveragePool")
def average_pool(
    x: Tensor,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Tensor:
    strides, dilations = _or_ones(strides, x), _or_ones(dilations, x)
    given = _pads(x, kernel_shape, strides, dilations, pads, auto_pad)
    ends = _with_last_window(x, kernel_shape, strides, dilations, given) if ceil_mode else given
    if count_include_pad:  # that of the file, and never what ceil_mode adds
        x = common_layers.pad(x, given)
        ends = [(0, after - own) for (_, after), (_, own) in zip(ends, given, strict=True)]
    return common_layers.pool(x, kernel_shape, strides, ends, dilations, largest=False)


@reads("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.dim())), keepdim=True)


@reads("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.dim())), keepdim=True)


# Norms


@reads("Softmax", since=13)
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return x.softmax(axis)


@reads("LogSoftmax", since=13)
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    return x.log_softmax(axis)


@reads("Softmax")
def softmax_of_last_axes(x: Tensor, axis: int = 1) -> Tensor:
    return x.flatten(axis).softmax(-1).reshape(x.shape)


@reads("LogSoftmax")
def log_softmax_of_last_axes(x: Tensor, axis: int = 1) -> Tensor:
    return x.flatten(axis).log_softmax(-1).reshape(x.shape)


@reads("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    require(not training_mode, "it is in training mode")
    return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@reads("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Tensor:
    return F.instance_norm(x, weight=scale, bias=bias, eps=epsilon)


@reads("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if len(scale) != x.shape[1]:  # before opset 21, there is one for each group
        scale, bias = (each.repeat_interleave(x.shape[1] // num_groups) for each in (scale, bias))
    return F.group_norm(x, num_groups, scale, bias, epsilon)


@reads("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Sequence[Tensor]:
    normalized, mean, reciprocal_deviation = torch.native_layer_norm(x, x.shape[axis:], None, None, epsilon)
    result = normalized * scale
    return result if bias is None else result + bias, mean, reciprocal_deviation


@reads("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return F.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * scale


@reads("LpNormalization")
def lp_norm(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    return F.normalize(x, p, axis)


@reads("LRN")
def local_response_norm(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Tensor:
    require(size % 2, "its window has an even size")
    return F.local_response_norm(x, size, alpha, beta, bias)


# Resizing

_NEAREST: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda at: (at - 0.5).ceil(),
    "round_prefer_ceil": lambda at: (at + 0.5).floor(),
    "floor": torch.floor,
    "ceil": torch.ceil,
}


@reads("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    antialias: int = 0,
    axes: Sizes = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    require(not antialias and not exclude_outside, "it has antialias or exclude_outside")
    require(keep_aspect_ratio_policy == "stretch", "it has a keep_aspect_ratio_policy")
    dims = [range(x.dim())[axis] for axis in axes or range(x.dim())]
    if sizes is not None and sizes.numel():
        counts = constant_values(sizes, "size")
        factors = [count / x.shape[dim] for dim, count in zip(dims, counts, strict=True)]
    else:
        require(scales is not None, "it has neither scales nor sizes")
        factors = constant_values(scales if scales is not None else (), "scale")
        counts = (torch.tensor([x.shape[dim] for dim in dims]) * torch.tensor(factors)).long().tolist()  # in float32
    positions = {}
    for dim, count, factor in zip(dims, counts, factors, strict=True):
        positions[dim] = common_layers.source_positions(x.shape[dim], count, coordinate_transformation_mode, factor)
    if mode == "nearest":
        # Rounded first, so that a position that is whole or a half in theory stays so.
        positions = {dim: _NEAREST[nearest_mode](each.round(decimals=5)) for dim, each in positions.items()}
    changed = {dim: each for dim, each in positions.items() if each.tolist() != list(range(x.shape[dim]))}
    if mode == "nearest":
        return common_layers.resize_nearest(x, changed)
    require(mode in ("linear", "cubic"), f"its mode is {mode}")
    return common_layers.resize_smoothly(x, changed, cubic_coeff_a if mode == "cubic" else None)


@reads("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


# Quantization


@reads("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    require(not block_size, "it has a scale for each block")
    if zero_point is None:
        zero_point = torch.zeros(scale.shape, dtype=torch_type(output_dtype) if output_dtype else torch.uint8)
    limits = torch.iinfo(zero_point.dtype)
    if isinstance(x, Traced):
        require(scale.numel() == 1, "an activation has a scale for each channel")
        given = constant_value(scale, "scale"), constant_value(zero_point, "zero point")
        require(given[0] > 0, "its scale is not positive")
        return prequantized.quantize(x, *given, limits.min, limits.max, zero_point.dtype)
    shape = [-1 if dim in (axis, axis + x.dim()) else 1 for dim in range(x.dim())] if scale.numel() > 1 else []
    codes = (x / scale.reshape(shape)).round() + zero_point.reshape(shape)
    return codes.clamp(limits.min, limits.max).to(zero_point.dtype)


@reads("DequantizeLinear")
def dequantize(
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    require(not block_size, "it has a scale for each block")
    if scale.numel() > 1:
        return prequantized.dequantize_channels(codes, scale, zero_point, axis)
    offset = 0 if zero_point is None else constant_value(zero_point, "zero point")
    return prequantized.dequantize(codes, constant_value(scale, "scale"), offset)

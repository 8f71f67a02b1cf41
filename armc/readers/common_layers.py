"""What ONNX and TensorFlow Lite can say and torch has no one call for. Pictures are channels-first here."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from armc.ir.graph import Traced
from armc.ops.sorting import LONGEST_NETWORK
from armc.options import check_size
from armc.readers.network import constant_value, require

Pads = Sequence[tuple[int, int]]  # before and after each axis


def same_pads(
    sizes: Sequence[int], taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> list[tuple[int, int]]:
    """The padding that gives ceil(size / stride) results. An odd pixel goes at the end."""
    pads = []
    for size, count, stride, dilation in zip(sizes, taps, strides, dilations, strict=True):
        total = max((math.ceil(size / stride) - 1) * stride + (count - 1) * dilation + 1 - size, 0)
        pads.append((total // 2, total - total // 2))
    return pads


def pad(x: Tensor, pads: Pads, mode: str = "constant", value: float = 0) -> Tensor:
    """Of the last axes. The modes are NumPy's, and a negative amount crops."""
    for dim, (before, after) in enumerate(pads, start=x.dim() - len(pads)):
        if not before and not after:
            continue
        if mode == "constant" or min(before, after) < 0:
            require(mode == "constant" or max(before, after) <= 0, f"it crops and pads one axis, in {mode} mode")
            later_axes = [0] * 2 * (x.dim() - 1 - dim)
            x = F.pad(x, [*later_axes, before, after], value=value)
        else:
            check_size("its padding", before + after)
            sources = np.pad(np.arange(x.shape[dim]), (before, after), mode)  # type: ignore[call-overload]
            x = x.index_select(dim, torch.from_numpy(sources))
    return x


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    require(min(*strides, *dilations, groups) > 0, "its strides, dilations and groups must be positive")
    if any(before != after for before, after in pads):
        x, pads = pad(x, pads), [(0, 0)] * len(pads)
    padding = [before for before, _ in pads]
    return torch.convolution(x, weight, bias, strides, padding, dilations, False, [0] * len(pads), groups)


def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    crops: Pads,
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    """`crops` are cut from the full result. A negative one adds pixels, which hold the bias alone."""
    require(min(*strides, *dilations, groups) > 0, "its strides, dilations and groups must be positive")
    # torch crops both ends alike, and can add less than a stride at the end. What is left over is done after it.
    padding, added, rest = [], [], []
    for (before, after), stride in zip(crops, strides, strict=True):
        both_ends = max(min(before, after + stride - 1), 0)
        at_the_end = min(max(both_ends - after, 0), stride - 1)
        padding.append(both_ends)
        added.append(at_the_end)
        rest.append((both_ends - before, both_ends - at_the_end - after))
    if bias is not None and max(map(max, rest)) > 0:
        result = torch.convolution(x, weight, None, strides, padding, dilations, True, added, groups)
        return pad(result, rest) + bias.reshape(-1, *[1] * len(crops))
    return pad(torch.convolution(x, weight, bias, strides, padding, dilations, True, added, groups), rest)


def pool(
    x: Tensor, taps: Sequence[int], strides: Sequence[int], pads: Pads, dilations: Sequence[int], *, largest: bool
) -> Tensor:
    """The maximum or the mean of each window, of which the padding is no part."""
    require(min(*taps, *strides, *dilations) > 0, "its window, strides and dilations must be positive")
    require(largest or set(dilations) == {1}, "it is a dilated average")
    rank, sizes = len(taps), x.shape[2:]
    counts = [
        (size + sum(ends) - (count - 1) * dilation - 1) // stride + 1
        for size, ends, count, dilation, stride in zip(sizes, pads, taps, dilations, strides, strict=True)
    ]

    def pooled(x: Tensor, padding: Sequence[int], ceil_mode: bool) -> Tensor:
        if largest:
            return getattr(F, f"max_pool{rank}d")(x, taps, strides, padding, dilations, ceil_mode)
        return getattr(F, f"avg_pool{rank}d")(x, taps, strides, padding, ceil_mode, count_include_pad=False)

    # torch pads both ends alike, but its ceil_mode allows one more window at the end.
    padding = [before for before, _ in pads]
    if all(0 <= before <= count // 2 for before, count in zip(padding, taps, strict=True)):
        for ceil_mode in (False, True):
            try:
                shape = pooled(torch.zeros(1, 1, *sizes), padding, ceil_mode).shape
            except RuntimeError:  # no window fits
                continue
            if list(shape[2:]) == counts:
                return pooled(x, padding, ceil_mode)
    if not largest:
        share_inside = pooled(pad(torch.ones(1, 1, *sizes), pads), [0] * rank, False)
        return pooled(pad(x, pads), [0] * rank, False) / share_inside
    if set(dilations) == {1}:
        return pooled(pad(x, pads, "edge"), [0] * rank, False)  # a second copy of the edge changes no maximum
    return pooled(pad(x, pads, value=-math.inf), [0] * rank, False)


def source_positions(old: int, new: int, mode: str, scale: float | None = None) -> Tensor:
    """Where each pixel of a resized axis lies among the old ones. The modes have ONNX's names."""
    at, scale = torch.arange(new, dtype=torch.float64), scale or new / old
    exact = old * scale  # the new size, before it was rounded down
    match mode:
        case "asymmetric":
            return at / scale
        case "align_corners" if new > 1:
            reason = "it aligns corners by a scale that gives no whole size, on which runtimes differ: give the size"
            require(math.isclose(exact, new, rel_tol=1e-5), reason)
            return at * (old - 1) / (new - 1)
        case "align_corners" | "pytorch_half_pixel" if new == 1:
            return at
        case "half_pixel" | "pytorch_half_pixel":
            return (at + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / exact) + (at + 0.5) / scale - 0.5
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
    raise NotImplementedError(f"it places pixels by {mode}")


def resize_nearest(x: Tensor, sources: dict[int, Tensor]) -> Tensor:
    """`sources` has, for each axis that changes, the old index of each new pixel."""
    sources = {dim: each.long().clamp(0, x.shape[dim] - 1) for dim, each in sources.items()}
    if x.dim() == 4 and sources.keys() == {2, 3} and x.is_floating_point():
        factor = len(sources[2]) // x.shape[2]
        repeats = (torch.arange(x.shape[dim]).repeat_interleave(factor) for dim in (2, 3))
        if all(map(torch.equal, repeats, (sources[2], sources[3]))):
            return F.interpolate(x, (len(sources[2]), len(sources[3])), mode="nearest")
    for dim, each in sources.items():
        x = x.index_select(dim, each)
    return x


def resize_smoothly(x: Tensor, positions: dict[int, Tensor], cubic_slope: float | None = None) -> Tensor:
    """Linear or cubic interpolation at these positions of each axis that changes."""
    if x.dim() == 4 and positions.keys() == {2, 3} and cubic_slope is None:
        size = len(positions[2]), len(positions[3])
        for mode in ("half_pixel", "align_corners"):
            usual = {dim: source_positions(x.shape[dim], len(each), mode) for dim, each in positions.items()}
            if all(torch.allclose(positions[dim], usual[dim]) for dim in positions):
                return F.interpolate(x, size, mode="bilinear", align_corners=mode == "align_corners")
    for dim, each in positions.items():
        matrix = _interpolation_matrix(each, x.shape[dim], cubic_slope)
        x = F.linear(x.movedim(dim, -1), matrix).movedim(-1, dim)
    return x


def _interpolation_matrix(positions: Tensor, old: int, cubic_slope: float | None) -> Tensor:
    taps = positions.floor()[:, None] + torch.arange(-1, 3)
    distance = (taps - positions[:, None]).abs()
    if cubic_slope is None:
        weights = (1 - distance).clamp(min=0)
    else:
        near = ((cubic_slope + 2) * distance - (cubic_slope + 3)) * distance**2 + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * cubic_slope
        weights = torch.where(distance <= 1, near, far)
    return torch.zeros(len(positions), old).scatter_add(1, taps.long().clamp(0, old - 1), weights.float())


def sliced(x: Tensor, dim: int, part: slice) -> Tensor:
    """As in Python, so the step may be negative."""
    kept = range(x.shape[dim])[part]
    if not kept:
        return x.narrow(dim, 0, 0)
    forwards = kept if kept.step > 0 else kept[::-1]
    result = torch.ops.aten.slice(x, dim, forwards[0], forwards[-1] + 1, min(forwards.step, x.shape[dim]))
    return result if kept.step > 0 else result.flip(dim)


def gather(x: Tensor, indices: Tensor, dim: int) -> Tensor:
    """The indices' axes take the place of `dim`."""
    dim = range(x.dim())[dim]
    if not isinstance(indices, Traced) and not indices.dim():
        return x.select(dim, int(indices))
    return torch.ops.aten.index(x, [*[None] * dim, indices.long().flatten()]).reshape(
        (*x.shape[:dim], *indices.shape, *x.shape[dim + 1 :])
    )


def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    """The last axis of the indices holds a place along x's first axes."""
    rows = indices.long().reshape(-1, indices.shape[-1])
    return x[rows.unbind(1)].reshape((*indices.shape[:-1], *x.shape[indices.shape[-1] :]))


def power(x: Tensor, exponent: Tensor) -> Tensor:
    if isinstance(exponent, Traced) or exponent.numel() > 1 or exponent.dim() > x.dim():
        return torch.pow(x, exponent).to(x.dtype)
    return torch.pow(x, constant_value(exponent, "exponent")).to(x.dtype)


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """The slope broadcasts, as any operand does. torch's lies along axis 1."""
    if slope.numel() == 1:
        return F.prelu(x, slope.flatten())
    if x.dim() > 1 and slope.numel() in slope.shape:
        axis = slope.shape.index(slope.numel()) - slope.dim()
        return F.prelu(x.movedim(axis, 1), slope.flatten()).movedim(1, axis)
    return x.relu() + slope * x.clamp(max=0)


def top_k(x: Tensor, count: int, dim: int, largest: bool) -> Sequence[Tensor]:
    """Of equal values, the first comes first. A long axis is too dear to sort, and its ties may come in any order."""
    if isinstance(x, Traced) and x.shape[dim] > LONGEST_NETWORK:
        return x.topk(count, dim, largest)
    return [each.narrow(dim, 0, count) for each in x.sort(dim=dim, descending=largest, stable=True)]


def cumulative_sum(x: Tensor, dim: int, exclusive: bool, reverse: bool) -> Tensor:
    if reverse:
        return cumulative_sum(x.flip(dim), dim, exclusive, False).flip(dim)
    sums = x.cumsum(dim).to(x.dtype)
    if not exclusive:
        return sums
    return torch.cat([torch.zeros_like(x.narrow(dim, 0, 1)), sums.narrow(dim, 0, x.shape[dim] - 1)], dim)


def depth_to_space(x: Tensor, block: int) -> Tensor:
    """Each pixel's channels are ordered by row, column and channel. torch's pixel_shuffle has the channel first."""
    batch, _, height, width = x.shape
    blocks = x.permute(0, 2, 3, 1).reshape(batch * height, width, block, -1).transpose(1, 2)
    return blocks.reshape(batch, height * block, width * block, -1).permute(0, 3, 1, 2)


def space_to_depth(x: Tensor, block: int) -> Tensor:
    batch, channels, height, width = x.shape
    require(height % block == 0 and width % block == 0, "its block does not divide the picture")
    blocks = x.permute(0, 2, 3, 1).reshape(-1, block, width // block, block * channels).transpose(1, 2)
    return blocks.reshape(batch, height // block, width // block, -1).permute(0, 3, 1, 2)

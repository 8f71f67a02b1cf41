"""Operators that move elements without changing them: slices, joins, padding, flips and repeats."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from armc.core.errors import Refusal
from armc.ir.graph import Lowering, Node, Op, Scaling, Shape, node_of, tensor_of
from armc.ir.interfaces import ChannelWise
from armc.ops.picking import picking_forms
from armc.ops.registry import converts, declare
from armc.ops.transposes import inverse, transpose
from armc.ops.views import blank
from armc.tosa import build
from armc.tosa.autotuner import Form, Site
from armc.tosa.dialect import Value

aten = torch.ops.aten
_FEW_PIECES, _MOST_SLICES, _MANY_PIXELS = 8, 64, 256
_THIN = 4  # elements that lie side by side


@dataclass(frozen=True)
class OnAxis(Op):
    axis: int

    def permuted(self, perm: Shape) -> Self:
        return replace(self, axis=perm[self.axis])


@dataclass(frozen=True)
class Slice(OnAxis, ChannelWise):
    start: int
    count: int
    step: int = 1
    scaling, moves_data = Scaling.PICK, True

    def evaluate(self, x: Tensor) -> Tensor:
        stop = self.start + (self.count - 1) * self.step + 1
        result: Tensor = aten.slice.Tensor(x, self.axis, self.start, stop, self.step)
        return result

    def commutes_with_channel_scales(self, node: Node) -> bool:
        return self.axis != node.rank - 1

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        forms: dict[str, Form] = {"slice": lambda x: build.every_nth(x, self.axis, self.start, self.count, self.step)}
        _, size, inner = build.around(x.shape, self.axis)
        if self.step > 1 and inner <= _THIN:
            period = self.step if size == self.count * self.step else size
            picks = np.arange(period * inner).reshape(period, inner)[self.start :: self.step][: self.count]
            forms |= picking_forms(ctx, "strided slice as a convolution", x, period * inner, picks)
        part = build.reshape(ctx.choose(forms, x), node.shape)
        # The NPU stores 16 channels for each pixel, of this and of all that is computed from it.
        is_thin = build.viewed(part).shape[-1] == 1 and part.size >= _MANY_PIXELS
        if is_thin and ctx.target.npu and part.qparams.is_narrow and not node.exits:
            in_place, copied = "channel read in place", "channel copied into rows"
            if ctx.choose.untried(Site(node.name, 1), [in_place, copied]) == copied:
                return build.reshape(build.copied_as(part, build.four_axes(part.shape)), part.shape)
        return part


@dataclass(frozen=True)
class Concat(OnAxis):
    scaling, moves_data = Scaling.JOIN, True

    def evaluate(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, self.axis)

    def lower(self, ctx: Lowering, node: Node, *parts: Value) -> Value:
        return build.concat([build.requantize(part, node.qparams) for part in parts], self.axis)


@dataclass(frozen=True)
class Pad(OnAxis, ChannelWise):
    """With zeros. Any other value is a Concat, so that the range makes room for it."""

    before: int
    after: int
    scaling, moves_data = Scaling.PICK, True

    def evaluate(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 0) * (x.dim() - 1 - self.axis) + (self.before, self.after))

    def commutes_with_channel_scales(self, node: Node) -> bool:
        return self.axis != node.rank - 1

    def channel_ranges(self, node: Node, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return low.clamp(max=0), high.clamp(min=0)

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        forms: dict[str, Form] = {"pad": lambda x: build.pad(x, self.axis, self.before, self.after)}
        _, size, inner = build.around(x.shape, self.axis)
        if inner == 1:  # Vela would copy the zeros from flash, a few for each pixel
            picks = np.arange(-self.before, size + self.after)
            forms |= picking_forms(ctx, "channels padded by a convolution", x, size, picks)
        return build.reshape(ctx.choose(forms, x), node.shape)


@dataclass(frozen=True)
class Reverse(OnAxis):
    scaling, moves_data = Scaling.PICK, True

    def evaluate(self, x: Tensor) -> Tensor:
        return x.flip(self.axis)

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        rows = build.reshape(x, (1, *build.around(x.shape, self.axis)))
        return build.reshape(_reversed_rows(ctx, rows), x.shape)


def _reversed_rows(ctx: Lowering, x: Value) -> Value:
    """Along the third of four axes."""
    _, outer, size, inner = x.shape

    def direct(x: Value) -> Value:
        return Value("REVERSE", [x], x.qparams, axis=2)

    def between_transposes(x: Value) -> Value:
        return transpose(ctx, direct(transpose(ctx, x, (0, 3, 2, 1))), (0, 3, 2, 1))

    def by_slices(x: Value) -> Value:
        return build.concat([build.narrow(x, 2, row, 1) for row in reversed(range(size))], 2)

    def in_blocks(x: Value) -> Value:
        """The order of the blocks is reversed, and then each block."""
        block = math.isqrt(size)
        filler = -size % block
        blocks = _reversed_rows(ctx, build.reshape(build.pad(x, 2, filler, 0), (1, outer, -1, block * inner)))
        rows = _reversed_rows(ctx, build.reshape(blocks, (1, -1, block, inner)))
        return build.narrow(build.reshape(rows, (1, outer, -1, inner)), 2, 0, size)

    forms: dict[str, Form] = {}
    # The U55 and U65 reverse by a pool, and their pools take no int32.
    if x.dtype != "int32" or ctx.target.has_bool:
        forms["reverse"] = direct
        if inner == 1 < outer:
            forms["reverse between transposes"] = between_transposes
    if size <= _MOST_SLICES:
        forms["reverse by slices"] = by_slices
    if inner <= _THIN:
        picks = np.arange(size * inner).reshape(size, inner)[::-1]
        forms |= picking_forms(ctx, "reverse by a convolution", x, size * inner, picks)
    return build.reshape(ctx.choose(forms or {"reverse in blocks": in_blocks}, x), x.shape)


@dataclass(frozen=True)
class Expand(Op):
    shape: Shape
    scaling, moves_data = Scaling.PICK, True

    def evaluate(self, x: Tensor) -> Tensor:
        return x.expand(self.shape)

    def permuted(self, perm: Shape) -> Self:
        return replace(self, shape=tuple(self.shape[axis] for axis in inverse(perm)))

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        return broadcast(ctx, x, self.shape)


def broadcast(ctx: Lowering, x: Value, shape: Shape) -> Value:
    for axis in reversed(range(len(shape))):
        if x.shape[axis] != shape[axis]:
            rows = build.reshape(x, build.around(x.shape, axis))
            x = build.reshape(ctx.choose(_repeat_forms(ctx, shape[axis], rows), rows), (*x.shape[:axis], *shape[axis:]))
    return x


def _repeat_forms(ctx: Lowering, times: int, x: Value) -> dict[str, Form]:
    def by_addition(x: Value) -> Value:
        zeros = build.constant([[[0]] * times], x.qparams)
        return build.elementwise("ADD", [x, zeros], x.qparams)

    forms: dict[str, Form] = {"tile": lambda x: Value("TILE", [x], x.qparams, multiples=(1, times, 1))}
    if times <= 8:
        forms["repeat by concatenation"] = lambda x: build.concat([x] * times, 1)
    if x.dtype != "bool":
        forms["repeat by a broadcast addition"] = by_addition
    inner = x.shape[2]
    if inner <= _THIN:
        forms |= picking_forms(ctx, "repeat by a convolution", x, inner, np.tile(np.arange(inner), times))
    return forms


@converts("slice slice_copy", "any positive step")
def slice_(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    count = aten.slice.Tensor(blank(x), dim, start, end, step).shape[dim]  # PyTorch's own check of the arguments
    if count == x.shape[dim]:
        return x.clone()
    if not count:
        return x.new_zeros([0 if axis == dim % x.dim() else size for axis, size in enumerate(x.shape)])
    return Slice(dim % x.dim(), range(x.shape[dim])[start:end].start, count, step if count > 1 else 1)(x)


@converts("select select_copy")
def select(x: Tensor, dim: int, index: int) -> Tensor:
    return slice_(x, dim, index, index + 1 or None).squeeze(dim)


@converts("split split_with_sizes split_copy split_with_sizes_copy unsafe_split unsafe_split_with_sizes")
def split(x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    ends = itertools.accumulate((part.shape[dim] for part in blank(x).split(sizes, dim)), initial=0)
    return [slice_(x, dim, start, end) for start, end in itertools.pairwise(ends)]


@converts("unbind unbind_copy")
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@converts("cat")
def cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = torch.cat([torch.zeros(0, dtype=part.dtype) for part in parts]).dtype
    parts = [part.to(dtype) for part in parts if part.numel()]
    return parts[0].clone() if len(parts) == 1 else Concat(dim % parts[0].dim())(*parts)


@converts("stack")
def stack(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([part.unsqueeze(dim) for part in parts], dim)


def _padded_axes(x: Tensor, amounts: Sequence[int]) -> list[tuple[int, int, int]]:
    pairs = [(x.dim() - 1 - n, amounts[2 * n], amounts[2 * n + 1]) for n in range(len(amounts) // 2)]
    return [pair for pair in pairs if pair[1] or pair[2]]


@converts("constant_pad_nd")
def constant_pad(x: Tensor, amounts: Sequence[int], value: float = 0) -> Tensor:
    for dim, before, after in _padded_axes(x, amounts):
        size, ends = x.shape[dim], [max(before, 0), max(after, 0)]
        if any(ends) and value == 0:
            x = Pad(dim, *ends)(x)
        elif any(ends):
            first, last = (x.new_full((*x.shape[:dim], n, *x.shape[dim + 1 :]), value) for n in ends)
            x = torch.cat([first, x, last], dim)
        x = slice_(x, dim, ends[0] - before, ends[0] + size + after)
    return x.clone()


def _register_edge_padding(names: str, source: Any) -> None:
    @converts(names)
    def edge_padding(x: Tensor, amounts: Sequence[int]) -> Tensor:
        for dim, before, after in _padded_axes(x, amounts):
            x = take(x, dim, [source(at, x.shape[dim]) for at in range(-before, x.shape[dim] + after)])
        return x.clone()


_register_edge_padding("reflection_pad1d reflection_pad2d reflection_pad3d", lambda at, n: n - 1 - abs(n - 1 - abs(at)))
_register_edge_padding("replication_pad1d replication_pad2d replication_pad3d", lambda at, n: min(max(at, 0), n - 1))


@converts("pad", "constant, reflect, replicate and circular")
def pad(x: Tensor, amounts: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    if mode != "circular":
        return NotImplemented
    for dim, before, after in _padded_axes(x, amounts):
        x = slice_(x, dim, max(-before, 0), x.shape[dim] + min(after, 0))
        x = take(x, dim, [at % x.shape[dim] for at in range(-max(before, 0), x.shape[dim] + max(after, 0))])
    return x.clone()


MAX_RUNS = 256


def take(x: Tensor, dim: int, indices: Sequence[int]) -> Tensor:
    """Constant indices, as slices that are joined."""
    size, dim = x.shape[dim], dim % x.dim()
    if not indices:
        return slice_(x, dim, 0, 0)
    times = len(indices) // size
    if times > 1 and list(indices) == [at // times for at in range(size * times)]:
        return x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], times, *x.shape[dim + 1 :]).flatten(dim, dim + 1)
    runs: list[list[int]] = []
    for index in indices:
        if runs and (len(runs[-1]) == 1 or index - runs[-1][-1] == runs[-1][1] - runs[-1][0]):
            runs[-1].append(index)
        else:
            runs.append([index])
        if len(runs[-1]) == 2 and index - runs[-1][0] != 1 and (len(runs) > 1 or len(indices) > 8):
            # A pair is no pattern yet: it stays a run only if the next index continues it.
            done = sum(map(len, runs))
            if done == len(indices) or indices[done] - index != index - runs[-1][0]:
                runs[-1:] = [[runs[-1][0]], [index]]
    if len(runs) > MAX_RUNS:
        raise Refusal(f"its constant indices fall into {len(runs):,} runs, over the limit of {MAX_RUNS}")
    return torch.cat([_run(x, dim, run) for run in runs], dim)


def _run(x: Tensor, dim: int, run: list[int]) -> Tensor:
    step = run[1] - run[0] if len(run) > 1 else 1
    part = slice_(x, dim, min(run), max(run) + 1, abs(step) or 1)
    if step == 0:
        return part.expand(*x.shape[:dim], len(run), *x.shape[dim + 1 :])
    return part.flip(dim) if step < 0 else part


@converts("slice_scatter", "any positive step")
def slice_scatter(
    x: Tensor, source: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    wanted = aten.slice.Tensor(blank(x), dim, start, end, step).shape
    if wanted != source.shape:
        raise ValueError(f"slice_scatter writes {list(source.shape)} into a slice of {list(wanted)}")
    dim, count, source = dim % x.dim(), wanted[dim], source.to(x.dtype)
    if not count:
        return x.clone()
    first = range(x.shape[dim])[start:end].start
    last = first + (count - 1) * step
    if step > 1 and count <= _FEW_PIECES:
        pieces = [
            (slice_(source, dim, n, n + 1), slice_(x, dim, at + 1, at + step))
            for n, at in enumerate(range(first, last + 1, step))
        ]
        source = torch.cat([piece for pair in pieces for piece in pair][:-1], dim)
    elif step > 1:
        # Fold the span into rows of `step`; the source is their first column.
        gaps = slice_(x, dim, first, last).unflatten(dim, (count - 1, step))
        rows = torch.cat([slice_(source, dim, 0, -1).unsqueeze(dim + 1), slice_(gaps, dim + 1, 1)], dim + 1)
        source = torch.cat([rows.flatten(dim, dim + 1), slice_(source, dim, -1)], dim)
    return torch.cat([slice_(x, dim, 0, first), source, slice_(x, dim, last + 1)], dim)


@converts("select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    return slice_scatter(x, source.unsqueeze(dim), dim, index, index + 1 or None)


@converts("copy fill")
def copy(x: Tensor, source: Tensor | float, non_blocking: bool = False) -> Tensor:
    source = source if isinstance(source, Tensor) else torch.tensor(source)
    return source.to(x.dtype).reshape(source.shape[max(source.dim() - x.dim(), 0) :]).expand(x.shape)


@converts("flip")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        if x.dim() and x.shape[dim] > 1:
            x = Reverse(dim % x.dim())(x)
    return x.clone()


@converts("roll")
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = torch.cat([slice_(x, dim, cut), slice_(x, dim, 0, cut)], dim)
    return x


@converts("expand expand_copy")
def expand(x: Tensor, sizes: Sequence[int], implicit: bool = False) -> Tensor:
    shape = tuple(blank(x).expand(sizes).shape)
    node = node_of(x.reshape((1,) * (len(shape) - x.dim()) + tuple(x.shape)))
    return tensor_of(node if node.shape == shape else Expand(shape).on(node))


@converts("repeat")
def repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x.reshape((1,) * (len(repeats) - x.dim()) + tuple(x.shape))
    for dim, times in enumerate(repeats):
        x = x.unsqueeze(dim).expand(*x.shape[:dim], times, *x.shape[dim:]).flatten(dim, dim + 1)
    return x


@converts("unfold unfold_copy")
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.dim():
        return x.reshape(1)[:size]
    dim = dim % x.dim()
    count = (x.shape[dim] - size) // step + 1
    if size % step == 0:  # windows are runs of whole blocks
        blocks = slice_(x, dim, 0, (count - 1) * step + size).unflatten(dim, (-1, step))
        windows = torch.cat([slice_(blocks, dim, n, n + count) for n in range(size // step)], dim + 1)
    elif count <= size:
        windows = torch.stack([slice_(x, dim, n * step, n * step + size) for n in range(count)], dim)
    else:
        windows = torch.stack([slice_(x, dim, n, n + (count - 1) * step + 1, step) for n in range(size)], dim + 1)
    return windows.movedim(dim + 1, -1)


@converts("im2col")
def im2col(x: Tensor, kernel: Shape, dilation: Shape, padding: Shape, stride: Shape) -> Tensor:
    x = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    for axis in (0, 1):
        x = x.unfold(-2, (kernel[axis] - 1) * dilation[axis] + 1, stride[axis])[..., :: dilation[axis]]
    return x.flatten(-2).flatten(-3, -2).transpose(-1, -2).flatten(-3, -2)


@converts("diagonal diagonal_copy")
def diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    count, x = blank(x).diagonal(offset, first, second).shape[-1], x.movedim((first, second), (-2, -1))
    start = offset if offset >= 0 else -offset * x.shape[-1]
    return x.flatten(-2)[..., start :: x.shape[-1] + 1][..., :count]


declare("chunk narrow tensor_split hstack vstack concat expand_as broadcast_to tile rot90 fliplr flipud", __name__)

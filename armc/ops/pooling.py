"""Pooling and unpooling. The primitives are channels-last."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from armc.core.errors import Refusal
from armc.ir.graph import Lowering, Node, Op, Scaling, Shape, node_of, wide
from armc.ir.interfaces import ChannelWise, Turnable, Windowed
from armc.ops.convolution import Conv, along
from armc.ops.kernels import Window
from armc.ops.movement import slice_, take
from armc.ops.portable import kernel_for, portable
from armc.ops.registry import converts, declare
from armc.ops.tracing import active, on_cpu
from armc.ops.views import Reshape
from armc.tosa import build
from armc.tosa.autotuner import Form
from armc.tosa.build import largest_factor
from armc.tosa.dialect import Value
from armc.tosa.limits import MAX_PADDED_AVERAGE, MAX_STRIDE

aten = torch.ops.aten
_NO_INDICES = Refusal(
    "TOSA's pools give no indices", "use them only to unpool, with a stride equal to the kernel and no padding"
)
_MOST_UNPOOLED_TAPS = 64  # each is a few operations


@dataclass(frozen=True)
class Pool(ChannelWise, Windowed, Turnable):
    taps: Shape
    window: Window
    tosa: ClassVar[str]

    def commutes_with_channel_scales(self, node: Node) -> bool:
        return True

    def on_rows(self, node: Node, rows: range) -> tuple[Op, range] | None:
        tile = self.window.on_rows(rows, node.inputs[0].shape[1], self.taps[0])
        if tile is None:
            return None
        window, read = tile
        return replace(self, window=window), read

    def sideways(self) -> Self:
        return replace(self, taps=self.taps[::-1], window=self.window.sideways())

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        strides = self.window.strides(x, self.taps)
        small = tuple(largest_factor(stride, MAX_STRIDE) for stride in strides) if ctx.target.npu else strides
        x, pad = self.window.fit(x, self.taps)

        def pool(x: Value, axes: Shape = (0, 1)) -> Value:
            kernel, stride = (
                tuple(each[axis] if axis in axes else 1 for axis in (0, 1)) for each in (self.taps, small)
            )
            own = tuple(amount if end // 2 in axes else 0 for end, amount in enumerate(pad))
            return Value(self.tosa, [x], x.qparams, kernel=kernel, stride=stride, pad=own)

        forms: dict[str, Form] = {"pool": pool}
        if self.scaling is Scaling.PICK and min(self.taps) > 1 and small == (1, 1):
            forms["max pool by rows and then columns"] = lambda x: pool(pool(x, (0,)), (1,))
        result = ctx.choose(forms, x)
        for axis in (0, 1):
            result = build.every_nth(result, 1 + axis, 0, node.shape[1 + axis], strides[axis] // small[axis])
        return result

    def padded(self, x: Tensor, value: float) -> Tensor:
        top, bottom, left, right = self.window.pad
        return F.pad(x.permute(0, 3, 1, 2), (left, right, top, bottom), value=value)


class MaxPool(Pool):
    tosa, scaling = "MAX_POOL2D", Scaling.PICK
    is_maximum = True

    def evaluate(self, x: Tensor) -> Tensor:
        return F.max_pool2d(self.padded(x, -math.inf), self.taps, self.window.stride).permute(0, 2, 3, 1)


class AvgPool(Pool):
    """Padding is left out of the count."""

    tosa, scaling = "AVG_POOL2D", Scaling.BLEND

    def evaluate(self, x: Tensor) -> Tensor:
        ones = torch.ones(1, *x.shape[1:3], 1)
        mean, share = (F.avg_pool2d(self.padded(each, 0), self.taps, self.window.stride) for each in (x, ones))
        return (mean / share if any(self.window.pad) else mean).permute(0, 2, 3, 1)


@dataclass(frozen=True)
class Axis:
    """How one axis is pooled."""

    size: int
    taps: int
    stride: int
    pad: int
    dilation: int
    ceil_mode: bool

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        room = self.size + 2 * self.pad - self.reach
        if not self.ceil_mode:
            return room // self.stride + 1
        count = math.ceil(room / self.stride) + 1
        starts_in_padding = (count - 1) * self.stride >= self.size + self.pad
        return count - 1 if starts_in_padding else count

    @property
    def after(self) -> int:
        return max((self.count - 1) * self.stride + self.reach - self.pad - self.size, 0)

    @property
    def tiles(self) -> bool:
        """Whether the windows lie side by side, wholly inside."""
        return self.dilation == 1 and not self.pad and not self.after and (self.count == 1 or self.taps == self.stride)

    @property
    def reads(self) -> list[range]:
        starts = (n * self.stride - self.pad for n in range(self.count))
        return [range(start, start + self.reach, self.dilation) for start in starts]

    @property
    def windows(self) -> list[list[int]]:
        """The reads that miss the padding."""
        inside = [[at for at in reads if 0 <= at < self.size] for reads in self.reads]
        if not all(inside):
            raise Refusal("one of its windows lies wholly in the padding")
        return inside

    def without_idle_taps(self) -> "Axis":
        """A lone window needs no padding, and no taps that would read it."""
        return (
            Axis(self.size, min(self.size, self.taps - self.pad), self.size, 0, 1, False) if self.count == 1 else self
        )


def _axes(x: Tensor, rank: int, ceil_mode: bool, *arguments: int | Sequence[int]) -> list[Axis]:
    lists = [[each] if isinstance(each, int) else list(each) for each in arguments]
    taps, stride, pad, dilation = (each * rank if len(each) == 1 else each for each in lists)
    return [Axis(*each, ceil_mode) for each in zip(x.shape[-rank:], taps, stride or taps, pad, dilation, strict=True)]


def _pooled(x: Tensor, axes: list[Axis], pool: Callable[[Tensor, Shape, Window], Tensor], reduce: Any) -> Tensor:
    """`pool` takes a channels-last picture; `reduce` is the same operation over whole axes."""
    lead = x.shape[: -len(axes)]
    if all(axis.tiles for axis in axes) and (len(axes) == 3 or any(axis.taps > MAX_STRIDE for axis in axes)):
        for dim, axis in enumerate(axes, start=len(lead)):
            x = slice_(x, dim, 0, axis.count * axis.taps)
        blocks = x.reshape(*lead, *(size for axis in axes for size in (axis.count, axis.taps)))
        inside = list(range(len(lead) + 1, blocks.dim(), 2))
        if reduce is torch.amax:
            return functools.reduce(lambda x, dim: torch.amax(x, dim), reversed(inside), blocks)
        return torch.mean(blocks, inside)
    if len(axes) == 3:
        planes = _pooled(x.flatten(-4, -3), axes[1:], pool, reduce)
        columns = planes.reshape(*lead, axes[0].size, -1)
        result = _pooled(columns, [axes[0], Axis(columns.shape[-1], 1, 1, 0, 1, False)], pool, reduce)
    else:
        down, across = axes if len(axes) == 2 else (Axis(1, 1, 1, 0, 1, False), axes[0])
        picture = x.reshape(-1, lead[-1], down.size, across.size).permute(0, 2, 3, 1)
        window = Window((down.stride, across.stride), (down.pad, down.after, across.pad, across.after))
        result = pool(picture, (down.taps, across.taps), window).permute(0, 3, 1, 2)
    return result.reshape(*lead, *(axis.count for axis in axes))


def _max_pool(
    rank: int, x: Tensor, taps: Shape, stride: Shape = (), pad: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    axes = _axes(x, rank, ceil_mode, taps, stride, pad, dilation)
    if all(axis.dilation == 1 for axis in axes):
        return _pooled(x, axes, lambda x, taps, window: MaxPool(taps, window)(x), torch.amax)
    for dim, axis in enumerate(axes, start=x.dim() - rank):
        # A tap in the padding reads another tap of its window again, which changes no maximum.
        inside = axis.windows
        reads = (
            [at if at in valid else valid[0] for at, valid in zip(column, inside, strict=True)]
            for column in zip(*axis.reads, strict=True)
        )
        x = functools.reduce(torch.maximum, (take(x, dim, indices) for indices in reads))
    return x


def _avg_pool(
    rank: int,
    x: Tensor,
    taps: Shape,
    stride: Shape = (),
    pad: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    axes = _axes(x, rank, ceil_mode, taps, stride, pad, 1)
    padded = any(axis.pad or axis.after for axis in axes)
    counts_padding = count_include_pad and any(axis.pad for axis in axes)
    if not (divisor_override or counts_padding or (padded and max(axis.taps for axis in axes) > MAX_PADDED_AVERAGE)):
        return _pooled(x, axes, lambda x, taps, window: AvgPool(taps, window)(x), torch.mean)
    if rank < 3 and (divisor_override or (counts_padding and all(axis.after <= axis.pad for axis in axes))):

        def total(x: Tensor, taps: Shape, window: Window) -> Tensor:
            weight = torch.full((x.shape[3], *taps, 1), 1 / math.prod(taps))
            return Conv(weight, torch.zeros(x.shape[3]), None, window, x.shape[3])(x)

        # Some hosts' float convolution goes wrong on a padded picture that is one pixel wide.
        read = [axis.without_idle_taps() for axis in axes]
        share = math.prod(axis.taps for axis in read) / (divisor_override or math.prod(axis.taps for axis in axes))
        mean = _pooled(x, read, total, torch.mean)
        return mean if share == 1 else mean * share
    for dim, axis in enumerate(axes, start=-rank):
        starts, at = torch.arange(axis.count)[:, None] * axis.stride - axis.pad, torch.arange(axis.size)
        inside = ((at >= starts) & (at < starts + axis.taps)).float()
        counted = (starts + axis.taps).clamp(max=axis.size + axis.pad) - starts
        x = along(
            x, dim, inside if divisor_override else inside / (counted if count_include_pad else inside.sum(1, True))
        )
    return x / divisor_override if divisor_override else x


def _spans(whole: int, size: int) -> list[tuple[int, int]]:
    return [(n * whole // size, -(-(n + 1) * whole // size)) for n in range(size)]


def _adaptive(x: Tensor, sizes: Sequence[int], *, largest: bool) -> Tensor:
    rank, wholes = len(sizes), x.shape[-len(sizes) :]
    if all(whole % size == 0 for whole, size in zip(wholes, sizes, strict=True)):
        if set(sizes) == {1}:
            return (torch.amax if largest else torch.mean)(x, list(range(-rank, 0)), keepdim=True)
        taps = tuple(whole // size for whole, size in zip(wholes, sizes, strict=True))
        result: Tensor = (_max_pool if largest else _avg_pool)(rank, x, taps)
        return result
    for dim, whole, size in zip(range(-rank, 0), wholes, sizes, strict=True):
        spans = _spans(whole, size)
        if largest:
            offsets = range(max(stop - start for start, stop in spans))
            x = functools.reduce(torch.maximum, (take(x, dim, [min(a + n, b - 1) for a, b in spans]) for n in offsets))
        elif whole != size:
            x = along(x, dim, torch.tensor([[(a <= at < b) / (b - a) for at in range(whole)] for a, b in spans]))
    return x


def _indices(x: Tensor, windows: Sequence[Sequence[Sequence[int]]]) -> Tensor:
    """Where each maximum lies, from each axis's list of windows. Nearly always unused, and then dropped."""
    rank, places = len(windows), torch.zeros(1, 1, dtype=torch.int64)
    for size, own in zip(x.shape[-rank:], windows, strict=True):
        longest = max(map(len, own))  # reading a window's last place again changes nothing
        reads = torch.tensor([[*window, *[window[-1]] * (longest - len(window))] for window in own])
        places = (places[:, None, :, None] * size + reads[:, None]).flatten(2).flatten(0, 1)
    with on_cpu(_NO_INDICES):
        taps = x.flatten(-rank).index_select(-1, places.flatten()).unflatten(-1, places.shape).argmax(-1)
        found = places.flatten().index_select(0, (taps + torch.arange(0, places.numel(), places.shape[1])).flatten())
        return found.reshape(*x.shape[:-rank], *map(len, windows))


def _max_pool_axes(
    rank: int, x: Tensor, taps: Shape, stride: Shape = (), pad: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> list[Axis]:
    return _axes(x, rank, ceil_mode, taps, stride, pad, dilation)


@converts("max_unpool2d max_unpool3d", "on the NPU with the indices of a max pool whose windows lie side by side")
def max_unpool(values: Tensor, indices: Tensor, size: Sequence[int], *_: Any) -> Any:
    """Each value goes where its window's maximum was. Finding that again needs neither indices nor a scatter."""
    source = _before_reshapes(indices)
    if source not in active().pooled_from:
        return NotImplemented
    x, maximum, axes = active().pooled_from[source]
    lead, planes = x.shape[: -len(axes)], values.shape[: -len(size)]
    if math.prod(lead) != math.prod(planes):
        return NotImplemented
    # In 8 bits, values that are close would tie, and the wrong one would often win.
    taps = _taps(wide(x), axes)
    parts, rest = [], values.reshape(maximum.shape)
    for tap in taps[:-1]:  # of equal values, the first is the maximum
        is_maximum = tap >= maximum
        parts.append(torch.where(is_maximum, rest, 0))
        rest = torch.where(is_maximum, 0, rest)
    spread = _interleaved([*parts, rest], axes)
    if tuple(size) == spread.shape[len(lead) :] and spread.shape[len(lead) + 1 :] == x.shape[len(lead) + 1 :]:
        return spread.reshape(*planes, *size)
    # An index counts along the flattened plane of the pool's operand, whatever size is asked for here.
    for dim, axis in enumerate(axes, start=len(lead)):
        spread = F.pad(spread, (0, 0) * (x.dim() - 1 - dim) + (0, axis.size - spread.shape[dim]))
    if tuple(size) != spread.shape[len(lead) :]:
        flat = spread.flatten(len(lead))
        spread = F.pad(flat, (0, math.prod(size) - flat.shape[-1]))
    return spread.reshape(*planes, *size)


def _before_reshapes(x: Tensor) -> Node:
    node = node_of(x)
    while isinstance(node.op, Reshape):
        (node,) = node.inputs
    return node


def _taps(x: Tensor, axes: Sequence[Axis]) -> list[Tensor]:
    """For each place in a window, in the order of rows, the elements that lie there."""
    taps = [x]
    for dim, axis in enumerate(axes, start=-len(axes)):
        end = axis.count * axis.taps
        taps = [slice_(tap, dim, start, end, axis.taps) for tap in taps for start in range(axis.taps)]
    return taps


def _interleaved(taps: list[Tensor], axes: Sequence[Axis]) -> Tensor:
    """The opposite of `_taps`."""
    for behind, axis in enumerate(reversed(axes)):
        dim = taps[0].dim() - 1 - behind
        groups = [taps[first : first + axis.taps] for first in range(0, len(taps), axis.taps)]
        taps = [torch.stack(group, dim + 1).flatten(dim, dim + 1) for group in groups]
    return taps[0]


def _register_pools(rank: int) -> None:
    @converts(f"max_pool{rank}d")
    def max_pool(*args: Any) -> Any:
        return _max_pool(rank, *args)

    @converts(f"avg_pool{rank}d")
    def avg_pool(*args: Any) -> Any:
        return _avg_pool(rank, *args)

    @converts(f"adaptive_avg_pool{rank}d _adaptive_avg_pool{rank}d" if rank > 1 else "adaptive_avg_pool1d")
    def adaptive_avg_pool(x: Tensor, sizes: Sequence[int]) -> Tensor:
        return _adaptive(x, sizes, largest=False)

    if rank == 1:
        declare("adaptive_max_pool1d max_pool1d_with_indices", __name__, "the indices on the CPU")
        return

    @converts(f"adaptive_max_pool{rank}d", "the indices on the CPU")
    def adaptive_max_pool(x: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
        windows = [[range(*span) for span in _spans(*each)] for each in zip(x.shape[-rank:], sizes, strict=True)]
        return _adaptive(x, sizes, largest=True), _indices(x, windows)

    @converts(f"max_pool{rank}d_with_indices", "the indices on the CPU")
    def max_pool_with_indices(*args: Any) -> Any:
        values = _max_pool(rank, *args)
        if values is NotImplemented:
            return values
        func, x, axes = getattr(aten, f"max_pool{rank}d_with_indices").default, args[0], _max_pool_axes(rank, *args)
        if kernel_for(func):
            indices = portable(func, args, {}, _NO_INDICES)[1]
        else:
            indices = _indices(x, [axis.windows for axis in axes])
        if all(axis.tiles for axis in axes) and math.prod(axis.taps for axis in axes) <= _MOST_UNPOOLED_TAPS:
            active().pooled_from[_before_reshapes(indices)] = x, values, axes
        return values, indices


for _rank in (1, 2, 3):
    _register_pools(_rank)

"""How each primitive treats the axis of time: which frames it reads, and how it computes only some of its own."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from armc.ir.graph import Node, Op, constant
from armc.ops.arithmetic import Affine
from armc.ops.convolution import Conv, ConvTranspose, Linear
from armc.ops.fourier import Fourier, Frames
from armc.ops.indexing import Gather
from armc.ops.matmul import MatMul
from armc.ops.movement import Concat, Expand, OnAxis, Pad, Slice
from armc.ops.pooling import Pool
from armc.ops.reductions import Reduction
from armc.ops.resizing import Nearest
from armc.ops.transposes import Permute
from armc.ops.views import Reshape
from armc.ops.whole_recurrent import Recurrent
from armc.streaming.frames import Piece, joined, resized, sliced
from armc.targets import Target

# Each tap is a copy of its own, and below this an NPU is quicker at one copy of all the frames between them.
_LEAST_DILATION_ON_AN_NPU = 32


@dataclass(frozen=True)
class Reach:
    """Frame `j` of a result reads the operand's frames from `(j * down + first) / up` to `(j * down + last) / up`."""

    first: int = 0
    last: int = 0
    down: int = 1
    up: int = 1

    def of(self, frames: range) -> range:
        start = -(-(frames[0] * self.down + self.first) // self.up)
        return range(start, (frames[-1] * self.down + self.last) // self.up + 1)

    def first_from(self, start: int) -> int:
        """The first frame that reads nothing before the operand's frame `start`."""
        return ((start - 1) * self.up - self.first) // self.down + 1

    def stop_before(self, stop: int) -> int:
        """The first frame that reads the operand's frame `stop`, or a later one."""
        return (stop * self.up - 1 - self.last) // self.down + 1


class Want(NamedTuple):
    """Some frames of an operand, in this order. With no axis, all of it."""

    node: Node
    axis: int | None = None
    frames: Sequence[int] = ()


@dataclass(frozen=True)
class Rule:
    """`has_ends` is true within a window. On a recording, frames before the first are zeros, and there is no last."""

    node: Node
    axis: int  # of time in the result
    along: Mapping[Node, int]  # the operands that run along time, each with its axis
    reach: Reach = Reach()

    @property
    def pads_with_zeros(self) -> bool:
        return True

    def wants(self, runs: Sequence[range], *, has_ends: bool) -> list[Want]:
        """What it takes to compute these frames."""
        raise NotImplementedError

    def compute(self, runs: Sequence[range], operands: Sequence[Node], *, has_ends: bool) -> Piece:
        """`operands` are what `wants` asked for."""
        raise NotImplementedError

    @property
    def _source(self) -> tuple[Node, int]:
        ((source, axis),) = self.along.items()
        return source, axis

    def _within(self, frames: Sequence[int], *, has_ends: bool) -> list[int]:
        source, axis = self._source
        return [frame for frame in frames if not has_ends or 0 <= frame < source.shape[axis]]


@dataclass(frozen=True)
class FrameByFrame(Rule):
    repeats: range | None = None  # on a recording: the frames of its constants that go round and round

    @property
    def own_constants(self) -> list[Tensor]:
        """Those of the operator itself that vary along time."""
        op = self.node.op
        return [op.scale, op.offset] if isinstance(op, Affine) and op.axis == self.axis else []

    def wants(self, runs: Sequence[range], *, has_ends: bool) -> list[Want]:
        frames = list(itertools.chain(*runs))
        return [Want(x, self.along[x], frames) if x in self.along else Want(x) for x in self.node.inputs]

    def compute(self, runs: Sequence[range], operands: Sequence[Node], *, has_ends: bool) -> Piece:
        frames = list(itertools.chain(*runs))
        return Piece(self.op_for(frames).on(*operands), self.axis, frames)

    def op_for(self, frames: Sequence[Any]) -> Op:
        op = self.node.op
        if isinstance(op, (Reshape, Expand)):
            return replace(op, shape=resized(op.shape, self.axis, len(frames)))
        if self.own_constants:
            chosen = torch.tensor(self.repeated(frames))
            return Affine(*(each.index_select(self.axis, chosen) for each in self.own_constants))
        return op

    def repeated(self, frames: Sequence[int]) -> list[int]:
        """The frames of a constant that stand for these."""
        if not self.repeats:
            return list(frames)
        return [self.repeats[(frame - self.repeats.start) % len(self.repeats)] for frame in frames]


@dataclass(frozen=True)
class Picking(Rule):
    """A slice or a padding."""

    def _read(self, runs: Sequence[range]) -> list[int]:
        return [frame * self.reach.down + self.reach.first for frame in itertools.chain(*runs)]

    def wants(self, runs: Sequence[range], *, has_ends: bool) -> list[Want]:
        inside = self._within(self._read(runs), has_ends=has_ends)
        return [Want(*self._source, inside)] if inside else []

    def compute(self, runs: Sequence[range], operands: Sequence[Node], *, has_ends: bool) -> Piece:
        frames = list(itertools.chain(*runs))
        if not operands:
            zeros = torch.zeros(resized(self.node.shape, self.axis, len(frames)), dtype=self.node.dtype)
            return Piece(constant(zeros), self.axis, frames)
        (tensor,) = operands
        missing = len(frames) - tensor.shape[self.axis]
        if missing:
            before = sum(frame < 0 for frame in self._read(runs))
            tensor = Pad(self.axis, before, missing - before).on(tensor)
        return Piece(tensor, self.axis, frames)


@dataclass(frozen=True)
class Joining(Rule):
    """A concatenation along time: one long part, and short ones that pad its ends."""

    @property
    def pads_with_zeros(self) -> bool:
        before = self.node.inputs[: self.node.inputs.index(self._source[0])]
        return all(part.is_constant and not part.example.any() for part in before)

    def wants(self, runs: Sequence[range], *, has_ends: bool) -> list[Want]:
        frames = list(itertools.chain(*runs))
        if not has_ends:
            return [Want(*self._source, [frame + self.reach.first for frame in frames])]
        wants, start = [], 0
        for part in self.node.inputs:
            own = [frame - start for frame in frames if 0 <= frame - start < part.shape[self.axis]]
            if own:
                wants.append(Want(part, self.axis, own))
            start += part.shape[self.axis]
        return wants

    def compute(self, runs: Sequence[range], operands: Sequence[Node], *, has_ends: bool) -> Piece:
        return Piece(joined(operands, self.axis), self.axis, list(itertools.chain(*runs)))


@dataclass(frozen=True)
class Sliding(Rule):
    """A convolution, a pool, or a cut into frames.

    Two runs are computed at once, from their operands laid end to end, so that the weights are stored and read once.
    The results that straddle the seam are junk.
    """

    @property
    def pads_with_zeros(self) -> bool:
        return not isinstance(self.node.op, Pool)

    def _packed(self, runs: Sequence[range]) -> tuple[list[int], list[int | None]]:
        """The operand's frames, and the result's."""
        read: list[int] = []
        made: list[int | None] = []
        for run in runs:
            while len(read) % self.reach.down:
                read.append(read[-1] + 1)
            made += itertools.repeat(None, len(read) // self.reach.down - len(made))
            made += run
            read += self.reach.of(run)
        return read, made

    def wants(self, runs: Sequence[range], *, has_ends: bool) -> list[Want]:
        return [Want(*self._source, self._within(self._packed(runs)[0], has_ends=has_ends))]

    def compute(self, runs: Sequence[range], operands: Sequence[Node], *, has_ends: bool) -> Piece:
        read, made = self._packed(runs)
        op = self.node.op
        if isinstance(op, Reshape):
            op = Reshape(resized(op.shape, self.axis, len(made)))
        elif isinstance(op, (Conv, Pool)):
            before = sum(frame < 0 for frame in read) if has_ends else 0
            op = _with_padding(op, self.axis, before, len(read) - before - operands[0].shape[self.axis])
        return Piece(op.on(*operands), self.axis, made)


@dataclass(frozen=True)
class Dilated(Sliding):
    """A convolution whose taps lie further apart than the new frames reach. It reads only the frames at its taps."""

    dilation: int = 1

    def _taps(self, runs: Sequence[range], *, has_ends: bool) -> list[int] | None:
        read = self.reach.of(runs[0])
        if len(runs) > 1 or len(runs[0]) >= self.dilation or len(self._within(read, has_ends=has_ends)) < len(read):
            return None
        return [start + frame for start in read[:: self.dilation] for frame in range(len(runs[0]))]

    def wants(self, runs: Sequence[range], *, has_ends: bool) -> list[Want]:
        taps = self._taps(runs, has_ends=has_ends)
        return [Want(*self._source, taps)] if taps else super().wants(runs, has_ends=has_ends)

    def compute(self, runs: Sequence[range], operands: Sequence[Node], *, has_ends: bool) -> Piece:
        if not self._taps(runs, has_ends=has_ends):
            return super().compute(runs, operands, has_ends=has_ends)
        op: Any = _with_padding(self.node.op, self.axis, 0, 0)
        window = replace(op.window, dilation=resized(op.window.dilation, self.axis - 1, len(runs[0])))
        return Piece(replace(op, window=window).on(*operands), self.axis, runs[0])


@dataclass(frozen=True)
class Spreading(Rule):
    """It makes several frames of each: a transposed convolution, an upsampling, or frames laid end to end."""

    def wants(self, runs: Sequence[range], *, has_ends: bool) -> list[Want]:
        return [Want(*self._source, self._within(self.reach.of(run), has_ends=has_ends)) for run in runs]

    def compute(self, runs: Sequence[range], operands: Sequence[Node], *, has_ends: bool) -> Piece:
        parts = []
        for run, want, x in zip(runs, self.wants(runs, has_ends=has_ends), operands, strict=True):
            op, up = self.node.op, self.reach.up
            skipped = run.start + self.reach.last - want.frames[0] * up
            if isinstance(op, ConvTranspose):
                uncropped = (len(want.frames) - 1) * up + op.weight.shape[self.axis]
                parts.append(_with_padding(op, self.axis, skipped, uncropped - skipped - len(run)).on(x))
                continue
            if isinstance(op, Reshape):
                op = Reshape(resized(op.shape, self.axis, len(want.frames) * up))
            parts.append(sliced(op.on(x), self.axis, range(skipped, skipped + len(run))))
        return Piece(joined(parts, self.axis), self.axis, list(itertools.chain(*runs)))


@dataclass(frozen=True)
class Recurring(Rule):
    """A recurrent layer on a recording. The builder computes it, since it has state of its own."""

    def wants(self, runs: Sequence[range], *, has_ends: bool) -> list[Want]:
        return [Want(*self._source, runs[0])]


def _with_padding(op: Any, axis: int, before: int, after: int) -> Op:
    pad = (before, after, *op.window.pad[2:]) if axis == 1 else (*op.window.pad[:2], before, after)
    changed: Op = replace(op, window=replace(op.window, pad=pad))
    return changed


def rule_for(node: Node, axes: Mapping[Node, int], target: Target) -> Rule | None:
    """`axes` gives the axis of time of the operands that have one. None: the node works across time, or may."""
    op = node.op
    source, axis = next(iter(axes.items()))
    if op.pointwise:
        return _broadcasting(node, axis + node.rank - source.rank, axes)
    if isinstance(op, OnAxis) and op.axis != axis:
        return _frame_by_frame(node, axis, dict.fromkeys(node.inputs, axis), axes)
    if isinstance(op, Concat):
        return _joining(node, axis, axes)
    if isinstance(op, MatMul):
        return _product(node, op, axes)
    if isinstance(op, Gather):
        is_lookup = axes == {node.inputs[1]: 1}
        return FrameByFrame(node, 1, axes) if is_lookup else None
    if isinstance(op, Recurrent):
        return _recurrent(node, op, axes)
    rule = _of_one_operand(node, source, axis)
    if isinstance(rule, Sliding) and isinstance(op, Conv) and op.window.stride[axis - 1] == 1:
        dilation = op.window.dilation[axis - 1]
        if dilation >= (_LEAST_DILATION_ON_AN_NPU if target.npu else 2):
            return Dilated(node, axis, rule.along, rule.reach, dilation)
    return rule


def _of_one_operand(node: Node, source: Node, axis: int) -> Rule | None:
    op, along, is_last = node.op, {source: axis}, axis == source.rank - 1
    if isinstance(op, Permute):
        return FrameByFrame(node, op.perm.index(axis), along)
    if isinstance(op, Reshape):
        return _reshaping(node, source, axis)
    if isinstance(op, Slice):
        return Picking(node, axis, along, Reach(op.start, op.start, down=op.step))
    if isinstance(op, Pad):
        return Picking(node, axis, along, Reach(-op.before, -op.before))
    if isinstance(op, Frames) and is_last:
        return Sliding(node, axis, along, Reach(0, op.size - 1, down=op.hop))
    if isinstance(op, (Linear, Fourier, Frames)):
        return None if is_last else FrameByFrame(node, axis, along)
    if isinstance(op, Expand) or (isinstance(op, Reduction) and axis not in op.axes):
        return FrameByFrame(node, axis, along)
    if isinstance(op, (Conv, Pool, Nearest)) and not is_last:
        return FrameByFrame(node, axis, along) if axis == 0 else _on_a_picture(node, op, along, axis)
    return None


def _on_a_picture(node: Node, op: Conv | Pool | Nearest, along: Mapping[Node, int], axis: int) -> Rule | None:
    if isinstance(op, Nearest):
        return Spreading(node, axis, along, Reach(1 - op.factor, 0, up=op.factor))
    taps = op.taps[axis - 1] if isinstance(op, Pool) else op.weight.shape[axis]
    stride, span = op.window.stride[axis - 1], op.window.reach(axis - 1, taps)
    before, after = op.window.pad[2 * axis - 2 : 2 * axis]
    if isinstance(op, ConvTranspose):
        if taps < stride or min(before, after) < 0:
            return None  # some of its frames read nothing
        return Spreading(node, axis, along, Reach(before - taps + 1, before, up=stride))
    if max(before, after) >= span:
        return None  # likewise
    return Sliding(node, axis, along, Reach(-before, span - 1 - before, down=stride))


def _reshaping(node: Node, source: Node, axis: int) -> Rule | None:
    """Time survives where an axis of the result begins at the same place in memory."""
    outer, length = math.prod(source.shape[:axis]), source.shape[axis]
    for place, size in enumerate(node.shape):
        if size == 1 or math.prod(node.shape[:place]) != outer:
            continue
        if size == length:
            return FrameByFrame(node, place, {source: axis})
        if size % length == 0:
            return Spreading(node, place, {source: axis}, Reach(1 - size // length, 0, up=size // length))
        if length % size == 0:
            return Sliding(node, place, {source: axis}, Reach(0, length // size - 1, down=length // size))
    return None


def _frame_by_frame(node: Node, axis: int, along: Mapping[Node, int], axes: Mapping[Node, int]) -> Rule | None:
    """Unless some operand has its time on another axis than `along` needs."""
    agrees = all(along.get(operand) == own for operand, own in axes.items())
    return FrameByFrame(node, axis, along) if agrees else None


def _broadcasting(node: Node, axis: int, axes: Mapping[Node, int]) -> Rule | None:
    places = {x: axis + x.rank - node.rank for x in node.inputs}
    return _frame_by_frame(node, axis, {x: at for x, at in places.items() if at >= 0 and x.shape[at] > 1}, axes)


def _joining(node: Node, axis: int, axes: Mapping[Node, int]) -> Rule | None:
    longest = max(node.inputs, key=lambda part: part.shape[axis])
    if axes.get(longest) != axis or 2 * longest.shape[axis] <= node.shape[axis]:
        return None
    before = sum(part.shape[axis] for part in node.inputs[: node.inputs.index(longest)])
    return Joining(node, axis, {longest: axis}, Reach(-before, -before))


def _product(node: Node, op: MatMul, axes: Mapping[Node, int]) -> Rule | None:
    (left, right), rows, columns = node.inputs, node.rank - 2, node.rank - 1
    axis = next(iter(axes.values()))
    if axis < rows:
        return _frame_by_frame(node, axis, {left: axis, right: axis}, axes)
    if left is right:
        return None
    if left in axes:
        return _frame_by_frame(node, rows, {left: rows}, axes)
    return _frame_by_frame(node, columns, {right: rows if op.is_by_rows else columns}, axes)


def _recurrent(node: Node, op: Recurrent, axes: Mapping[Node, int]) -> Rule | None:
    sequence, *state = node.inputs
    batch = 1 - op.layer.time_axis
    if axes.get(sequence) == batch:  # it runs along another axis, such as frequency, in each frame
        return _frame_by_frame(node, 1 if op.result else batch, {sequence: batch, **dict.fromkeys(state, 1)}, axes)
    is_forward = axes == {sequence: op.layer.time_axis} and not op.layer.is_bidirectional
    if is_forward and not op.result and all(part.is_constant for part in state):
        return Recurring(node, op.layer.time_axis, axes)
    return None

"""Follows the axis of time through a graph, and finds which frames of each tensor an earlier call has computed.

A graph can be read in two ways.

Within a window, frames are numbered as in the model's own tensors. A frame is steady if it depends neither on the
window's padding nor on its place in the window. Frame `j + step` of this call is then frame `j` of the next.

On a recording, frames are numbered from the first new frame of this call's input. Every frame is steady, and the
steady ones of a timeline run from the first that is exact to the last that this call's input is enough for.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction

import torch
from torch import Tensor

from armc.core.dag import Graph
from armc.facts.streams import StreamedInput
from armc.ir.graph import Node
from armc.ops.movement import Expand
from armc.streaming.rules import FrameByFrame, Picking, Recurring, Rule, rule_for
from armc.targets import Target

ACROSS_TIME = "it works across time"
RESTARTS = "its state starts anew with each window"
BY_PLACE = "it depends on a frame's place in the window"
OTHER_INPUT = "it reads an input that is not streamed"
FOLLOWS = "it follows a layer that is computed again"
PADDING = "frames near the window's ends depend on its padding"


@dataclass(frozen=True)
class Timeline:
    axis: int
    step: Fraction  # new frames in a call
    steady: range
    starts_on_zeros: bool = False  # on a recording: zeros stand in for some other padding before its start
    why_unsteady: str = PADDING  # within a window: why the other frames are computed again


@dataclass
class Timelines:
    has_ends: bool  # within a window
    of: dict[Node, Timeline] = field(default_factory=dict)
    rules: dict[Node, Rule] = field(default_factory=dict)
    reasons: dict[Node, str] = field(default_factory=dict)  # why a node that the stream reaches has no timeline

    def is_reached(self, node: Node) -> bool:
        return node in self.of or node in self.reasons


def follow_time(
    graph: Graph[Node], inputs: Mapping[Node, StreamedInput], target: Target, *, has_ends: bool
) -> Timelines:
    """The axes of `inputs` are the graph's."""
    found = Timelines(has_ends)
    for node, streamed in inputs.items():
        steady = range(streamed.window if has_ends else streamed.step)
        found.of[node] = Timeline(streamed.axis, Fraction(streamed.step), steady)
    for node in graph.nodes():
        if any(map(found.is_reached, node.inputs)):
            reason = _follow(node, found, target)
            if reason:
                found.reasons[node] = reason
    return found


def _follow(node: Node, found: Timelines, target: Target) -> str | None:
    """Gives the node its rule and its timeline, or else the reason why it has none."""
    axes = {x: found.of[x].axis for x in node.inputs if x in found.of}
    rule = rule_for(node, axes, target) if axes else None
    if not rule:
        return ACROSS_TIME if axes else FOLLOWS
    if node.shape[rule.axis] == 1:
        if isinstance(rule, Picking):  # such as the last frame, for which the others need not be computed
            found.rules[node] = rule
        return ACROSS_TIME
    if isinstance(rule, Recurring) and found.has_ends:
        return RESTARTS
    operands = [found.of[x] for x in rule.along if x in found.of]
    if len({each.step for each in operands}) > 1:
        return ACROSS_TIME
    timeline = Timeline(
        rule.axis,
        operands[0].step * rule.reach.up / rule.reach.down,
        range(max(each.steady.start for each in operands), min(each.steady.stop for each in operands)),
        any(each.starts_on_zeros for each in operands),
        PADDING if all(each.why_unsteady == PADDING for each in operands) else FOLLOWS,
    )
    reads_other_input = any(not x.is_constant and not found.is_reached(x) for x in node.inputs)
    timeline = _in_window(rule, timeline) if found.has_ends else _on_recording(rule, timeline, reads_other_input)
    if isinstance(rule, FrameByFrame):
        repeating = _repeating_frames(rule, found, timeline.step)
        obstacle = None
        if any(x in found.reasons for x in node.inputs):
            obstacle = FOLLOWS
        elif reads_other_input and found.has_ends:
            obstacle = OTHER_INPUT
        elif repeating is not None and 2 * len(repeating) <= node.shape[rule.axis]:
            obstacle = BY_PLACE
        if obstacle and not found.has_ends:
            return obstacle
        if obstacle:  # no frame can be kept, but those that nothing reads need still not be computed
            timeline = replace(timeline, steady=range(0), why_unsteady=obstacle)
        elif repeating is not None:
            rule, timeline = _with_repeating_constants(rule, timeline, repeating, has_ends=found.has_ends)
    elif reads_other_input and found.has_ends:
        return OTHER_INPUT
    found.of[node], found.rules[node] = timeline, rule
    return None


def _with_repeating_constants(
    rule: FrameByFrame, timeline: Timeline, repeating: range, *, has_ends: bool
) -> tuple[FrameByFrame, Timeline]:
    start = max(timeline.steady.start, repeating.start)
    if has_ends:
        return rule, replace(timeline, steady=range(start, min(timeline.steady.stop, repeating.stop)))
    starts_on_zeros = timeline.starts_on_zeros or repeating.start > 0
    timeline = replace(timeline, steady=range(start, timeline.steady.stop), starts_on_zeros=starts_on_zeros)
    return replace(rule, repeats=repeating[: max(int(timeline.step), 1)]), timeline


def _in_window(rule: Rule, operands: Timeline) -> Timeline:
    start, stop = rule.reach.first_from(operands.steady.start), rule.reach.stop_before(operands.steady.stop)
    return replace(operands, steady=range(max(start, 0), min(stop, rule.node.shape[rule.axis])))


def _on_recording(rule: Rule, operands: Timeline, reads_other_input: bool) -> Timeline:
    is_padded = rule.reach.of(range(1)).start < 0
    is_stand_in = is_padded and not rule.pads_with_zeros
    start = max(rule.reach.first_from(operands.steady.start), 0) if operands.steady.start or is_stand_in else 0
    stop = rule.reach.stop_before(operands.steady.stop)
    if isinstance(rule, Recurring) or reads_other_input:
        # Frames that come from padding alone could be known before the first call, but these need to be computed.
        stop = min(stop, int(operands.step))
    return replace(operands, steady=range(start, stop), starts_on_zeros=operands.starts_on_zeros or is_stand_in)


def _repeating_frames(rule: FrameByFrame, found: Timelines, step: Fraction) -> range | None:
    """If it has constants that vary along time: the frames in which they repeat with each step, as an envelope does."""
    tensors = [(tensor, rule.axis) for tensor in rule.own_constants]
    for operand, axis in rule.along.items():
        if operand in found.of:
            continue
        is_uniform = isinstance(operand.op, Expand) and operand.inputs[0].shape[axis] == 1
        if not operand.is_constant and not is_uniform:
            return range(0)
        tensors.append((operand.example, axis))
    if not tensors:
        return None
    rows = torch.cat([tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1).double() for tensor, axis in tensors], 1)
    return _periodic_part(rows, max(int(step), 1))


def _periodic_part(rows: Tensor, period: int) -> range:
    """Around the middle row, and at least two periods long."""
    if bool((rows == rows[:1]).all()):
        return range(len(rows))
    repeats = torch.isclose(rows[period:], rows[:-period], rtol=1e-5, atol=0).all(1).tolist()
    start = stop = len(repeats) // 2
    while stop < len(repeats) and repeats[stop]:
        stop += 1
    while start > 0 and repeats[start - 1]:
        start -= 1
    return range(start, stop + period) if stop - start >= period else range(0)

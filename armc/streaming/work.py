"""Which of the frames that a node is asked for are computed in each call, and which are kept from earlier calls."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

from armc.ir.graph import Node
from armc.ops.transposes import Permute
from armc.ops.views import Reshape
from armc.streaming.rules import FrameByFrame, Recurring, Rule
from armc.streaming.timelines import Timelines

# A layer that would compute more of the frames than this computes them all, and keeps none.
_WORTH_KEEPING = 0.75


@dataclass(frozen=True)
class Work:
    computed: list[range]  # one run of frames, or two
    kept: range = range(0)  # the frames that come from state

    @property
    def count(self) -> int:
        return sum(map(len, self.computed))


def divide_work(node: Node, asked: set[int], timelines: Timelines) -> Work:
    timeline, rule = timelines.of.get(node), timelines.rules.get(node)
    if not timeline:
        return Work([range(1)])  # it is computed whole, or picks one frame
    span, step = _span(asked), int(timeline.step)
    if not rule:  # an input
        new = timeline.steady[-step:]
        return Work([new], range(span.start, new.start))
    if _is_thin_view(node, rule):
        return Work(_around_widest_gap(asked) if timelines.has_ends else [span])
    if timelines.has_ends:
        return _in_window(asked, timeline.steady, step)
    if len(span) < step and not isinstance(rule, Recurring):
        return Work([span])
    new = range(span.stop - step, span.stop)
    return Work([new], range(span.start, new.start))


def _span(frames: Collection[int]) -> range:
    return range(min(frames), max(frames) + 1) if frames else range(0)


def _is_thin_view(node: Node, rule: Rule) -> bool:
    """A tensor of one channel is slow to copy on an NPU, so its frames are kept as they were before this view."""
    return isinstance(rule, FrameByFrame) and isinstance(node.op, (Permute, Reshape)) and node.shape[-1] == 1


def _around_widest_gap(frames: Collection[int]) -> list[range]:
    whole = _span(frames)
    if len(whole) == len(frames):
        return [whole]
    before, after = max(itertools.pairwise(sorted(frames)), key=lambda pair: pair[1] - pair[0])
    return [range(whole.start, before + 1), range(after, whole.stop)]


def _in_window(asked: set[int], steady: range, step: int) -> Work:
    """The frames near the window's start are one run, and the newest with those near its end are the other."""
    repeated = _span([frame for frame in asked if frame in steady])
    early = _span([frame for frame in asked if frame < steady.start])
    late = _span([*repeated[-step:], *(frame for frame in asked if frame >= steady.stop)])
    if not steady or len(early) + len(late) > _WORTH_KEEPING * len(_span(asked)):
        return Work([_span(asked)])
    return Work([run for run in (early, late) if run], kept=repeated[:-step])

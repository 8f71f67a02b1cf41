"""What a call costs along its longest and its shortest path, when a method has jumps."""

from collections.abc import Callable, Sequence

from armc.facts.report import Branch
from armc.pte.flat import Damaged
from armc.schedule import Jump, Schedule


class Paths:
    def __init__(self, schedule: Schedule, branches: Sequence[Branch]) -> None:
        self.steps, self.spans = schedule.steps, schedule.branches
        if branches and len(branches) != len(self.spans):
            raise Damaged("its record describes other branches than it has")
        self.iterations = {
            span.start - 1: branch.most_trips or 1 for span, branch in zip(self.spans, branches, strict=False)
        }

    def most(self, costs: Sequence[int], span: range | None = None) -> int:
        """Of the whole method, with each loop at its most iterations, or of one pass through a span."""
        return self._along(costs, range(len(costs)) if span is None else span, max)

    def least(self, costs: Sequence[int]) -> int:
        return self._along(costs, range(len(costs)), min)

    def _along(self, costs: Sequence[int], span: range, pick: Callable[[int, int], int]) -> int:
        rest: dict[int, int] = {}  # from each step on
        for at in reversed(span):
            step, after = self.steps[at], rest.get(at + 1, 0)
            if not isinstance(step, Jump) or step.destination <= at:
                rest[at] = costs[at] + after
            elif step.condition is False:
                rest[at] = rest.get(step.destination, 0)
            else:
                skipping = rest.get(step.destination, 0)
                rest[at] = pick(skipping + (after - skipping) * self.iterations.get(at, 1), skipping)
        return rest.get(span.start, 0)

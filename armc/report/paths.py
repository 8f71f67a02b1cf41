"""What a call costs along its longest and its shortest path, when a method has jumps."""

from collections.abc import Callable, Sequence

from armc.pte.flat import Damaged
from armc.pte.program import Method
from armc.report.model import Branch


class Paths:
    def __init__(self, method: Method, branches: Sequence[Branch]) -> None:
        self.instructions, self.spans = method.instructions, method.arms
        if branches and len(branches) != len(self.spans):
            raise Damaged("its record describes other branches than it has")
        self.trips = {span.start - 1: each.most_trips or 1 for span, each in zip(self.spans, branches, strict=False)}

    def most(self, costs: Sequence[int], span: range | None = None) -> int:
        """Of the whole method, with each loop at its most trips, or of one pass through a span."""
        return self._along(costs, range(len(costs)) if span is None else span, max)

    def least(self, costs: Sequence[int]) -> int:
        return self._along(costs, range(len(costs)), min)

    def _along(self, costs: Sequence[int], span: range, pick: Callable[[int, int], int]) -> int:
        rest: dict[int, int] = {}  # from each instruction on
        for at in reversed(span):
            each, after = self.instructions[at], rest.get(at + 1, 0)
            if each.destination is None or each.destination <= at:
                rest[at] = costs[at] + after
            elif each.args[0] is False:
                rest[at] = rest.get(each.destination, 0)
            else:
                skipping = rest.get(each.destination, 0)
                rest[at] = pick(skipping + (after - skipping) * self.trips.get(at, 1), skipping)
        return rest.get(span.start, 0)

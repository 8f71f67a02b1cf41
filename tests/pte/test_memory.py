"""The planner of arenas."""

import itertools

from armc.kernels import Portable
from armc.pte import arenas
from armc.schedule import Schedule, Tensor


def test_gaps_that_the_largest_first_would_leave_are_closed():
    """A residual block, and a padded copy of its result. Largest first takes 64 KiB."""
    x, a, b, total, padded, both = (Tensor("int8", (size,)) for size in (*[16384] * 4, 16896, 17424))
    calls = [x, a], [a, b], [x, b, total], [total, padded], [padded, both]
    method = Schedule("forward", [x], [both], [Portable("kernel", call) for call in calls])
    arenas.plan(method)
    assert method.arenas[1] < 51_000
    for call in calls:
        spans = sorted((each.storage.offset, each.storage.offset + each.nbytes) for each in call)
        assert all(left[1] <= right[0] for left, right in itertools.pairwise(spans))

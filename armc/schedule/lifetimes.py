"""When each buffer of a schedule is needed."""

from collections.abc import Mapping
from typing import NamedTuple

from armc.schedule.steps import Jump, Schedule
from armc.schedule.tensors import Storage, aligned, tensors_in

BEFORE_THE_CALL = -1  # when the caller fills the inputs


class Lifetime(NamedTuple):
    first: int  # the step that needs it first
    last: int
    size: int


def lifetimes(schedule: Schedule) -> dict[Storage, Lifetime]:
    """Of all but the constants. State lives from before the call until after it."""
    after_the_call = len(schedule.steps)
    uses = [(BEFORE_THE_CALL, tensors_in([*schedule.state, *schedule.inputs]))]
    uses += [(at, step.tensors) for at, step in enumerate(schedule.steps)]
    uses.append((after_the_call, tensors_in([*schedule.outputs, *schedule.state])))
    lives: dict[Storage, Lifetime] = {}
    for time, tensors in uses:
        for tensor in tensors:
            if not tensor.is_constant:
                so_far = lives.get(tensor.storage, Lifetime(time, time, 0))
                lives[tensor.storage] = Lifetime(so_far.first, time, max(so_far.size, aligned(tensor.nbytes)))
    for time, step in enumerate(schedule.steps):
        if isinstance(step, Jump) and step.destination <= time:
            # What a loop reads from before it, its next iteration reads again.
            for storage, life in lives.items():
                if life.first < step.destination <= life.last < time:
                    lives[storage] = life._replace(last=time)
    return lives


def bytes_in_use(schedule: Schedule, offsets: Mapping[Storage, int] | None = None) -> list[int]:
    """While each step runs. With `offsets`, only those buffers count, and bytes that two of them share count once."""
    spans: list[list[tuple[int, int]]] = [[] for _ in schedule.steps]
    for storage, life in lifetimes(schedule).items():
        if offsets is None or storage in offsets:
            for at in range(max(life.first, 0), min(life.last + 1, len(spans))):
                spans[at].append((offsets[storage] if offsets else 0, life.size))
    if offsets is None:
        return [sum(size for _, size in each) for each in spans]
    return [_covered(each) for each in spans]


def _covered(spans: list[tuple[int, int]]) -> int:
    total = reached = 0
    for start, size in sorted(spans):
        total += max(start + size - max(start, reached), 0)
        reached = max(reached, start + size)
    return total

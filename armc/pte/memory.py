"""Plans tensors into arenas."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from armc.pte.program import ALIGNMENT, SHARED_ARENA, Method, Storage, aligned

_MOST_TRIES, _EFFORT = 30, 4_000_000  # a try takes time by the square of the number of tensors


class _Life(NamedTuple):
    first: int  # the instruction that needs it first
    last: int
    size: int


def plan_program(methods: Sequence[Method]) -> None:
    """With several methods, each state has one place for them all, in an arena of its own."""
    offsets: dict[str, int] = {}
    size = 0
    for tensor in (tensor for method in methods for tensor in method.state if len(methods) > 1):
        if tensor.name in offsets:
            tensor.storage.data = None  # or a runtime that loads this method late would wipe what the others wrote
        else:
            offsets[tensor.name], size = size, size + aligned(tensor.nbytes)
        tensor.storage.arena, tensor.storage.offset = SHARED_ARENA, offsets[tensor.name]
    for method in methods:
        plan(method)
        method.arenas += [size] * bool(offsets)


def _lives(method: Method) -> dict[Storage, _Life]:
    """State lives for ever."""
    end, kept = len(method.instructions), {tensor.storage for tensor in method.state}
    uses = [(-1, method.inputs), *enumerate(each.tensors for each in method.instructions), (end, method.outputs)]
    lives: dict[Storage, _Life] = {}
    for time, tensors in [(-1, method.state), *uses]:
        for tensor in tensors:
            if tensor.storage.arena not in (None, SHARED_ARENA):
                first, _, size = lives.get(tensor.storage, (time, time, 0))
                last = end if tensor.storage in kept else time
                lives[tensor.storage] = _Life(first, last, max(size, aligned(tensor.nbytes)))
    for time, each in enumerate(method.instructions):
        if (top := each.destination) is not None and top <= time:  # the next trip of a loop reads it again
            lives |= {key: _Life(a, max(b, time), size) for key, (a, b, size) in lives.items() if a < top <= b}
    return lives


def plan(method: Method) -> None:
    """Largest first. While that leaves gaps at the peak, it begins again with the tensors that stuck out."""
    lives = _lives(method)
    order = sorted(lives, key=lambda storage: -lives[storage].size)
    least, plans = _peak(lives), []
    for _ in range(min(_MOST_TRIES, 1 + _EFFORT // (1 + len(lives) ** 2))):
        ends = _first_fit(sorted(order, key=lambda storage: storage.data is None), lives)
        plans.append((max(ends.values(), default=ALIGNMENT), ends))
        if plans[-1][0] <= max(least, ALIGNMENT):
            break
        order.sort(key=lambda storage: ends[storage] <= least)
    size, ends = min(plans, key=lambda each: each[0])
    for storage, end in ends.items():
        storage.offset = end - lives[storage].size
    method.arenas = [0, size]


def _peak(lives: Mapping[Storage, _Life]) -> int:
    """No arena can be smaller."""
    changes = sorted(each for x in lives.values() for each in ((x.first, x.size), (x.last + 1, -x.size)))
    return max(itertools.accumulate(change for _, change in changes), default=0)


def _first_fit(order: Sequence[Storage], lives: Mapping[Storage, _Life]) -> dict[Storage, int]:
    """Where each one ends, if it takes the lowest offset that is free for its whole life."""
    placed: list[tuple[int, int, int, int]] = []
    for first, last, size in map(lives.__getitem__, order):
        offset = 0
        for start, stop, _, _ in sorted(each for each in placed if each[2] <= last and first <= each[3]):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        placed.append((offset, offset + size, first, last))
    return {storage: stop for storage, (_, stop, _, _) in zip(order, placed, strict=True)}

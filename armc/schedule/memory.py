"""The memory planner. Each writer says by its blocks what its form allows: `pte/arenas.py`, `c_writer/layout.py`."""

import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

_MOST_RETRIES, _RETRY_EFFORT = 30, 4_000_000  # the effort is shared out by the square of the number of blocks
_MOST_MOVES, _MOVE_EFFORT = 400, 40_000  # and this one by their number


@dataclass(eq=False)
class Block:
    size: int
    first: int  # the first moment at which its bytes matter, and the last
    last: int
    # It may overlap each of these, if it starts at least so many bytes before it.
    leads: dict["Block", int] = field(default_factory=dict)
    apart_from: list["Block"] = field(default_factory=list)  # although their lives do not meet
    wished_offsets: list[int] = field(default_factory=list)  # each saves a copy

    def distance_below(self, other: "Block") -> int:
        return min(self.leads.get(other, self.size), self.size)


Offsets = dict[Block, int]


def extent(offsets: Offsets) -> int:
    return max((offset + block.size for block, offset in offsets.items()), default=0)


def place(blocks: Sequence[Block], fixed: Mapping[Block, int]) -> Offsets:
    """The offsets of the blocks and of the fixed ones. Each try is a first fit, in some order of the blocks."""
    planner = _Planner(blocks, fixed)
    by_size = sorted(blocks, key=lambda block: -block.size)
    plans = []
    if any(block.wished_offsets for block in blocks):
        plans.append(planner.first_fit(sorted(by_size, key=lambda block: not block.wished_offsets)))
    plans += planner.retried(by_size)
    if any(block.leads for block in blocks):
        # An output starts before the input that it overwrites, so a chain of layers stacks up from its end.
        plans.append(planner.first_fit(sorted(blocks, key=lambda block: -block.first)))
        plans.append(planner.improved(min(plans, key=extent)))
    return min(plans, key=extent)


class _Planner:
    def __init__(self, blocks: Sequence[Block], fixed: Mapping[Block, int]) -> None:
        self.fixed = fixed
        self.blocks = sorted([*fixed, *blocks], key=lambda block: block.first)
        self.rivals: dict[Block, list[Block]] = {block: [] for block in self.blocks}
        alive: list[Block] = []
        for block in self.blocks:
            alive = [other for other in alive if other.last >= block.first]
            for other in (*alive, *block.apart_from):
                self.rivals[block].append(other)
                self.rivals[other].append(block)
            alive.append(block)

    def first_fit(self, order: Sequence[Block]) -> Offsets:
        offsets = dict(self.fixed)
        for block in order:
            # The block cannot start strictly between the two ends of any of these.
            taken = sorted(
                (offsets[rival] - block.distance_below(rival), offsets[rival] + rival.distance_below(block))
                for rival in self.rivals[block]
                if rival in offsets
            )
            offsets[block] = _first_free(taken, block.wished_offsets)
        return offsets

    def retried(self, order: list[Block]) -> list[Offsets]:
        """While an order leaves gaps at the peak, it begins again with the blocks that stuck out."""
        peak, plans = self._peak(), []
        for _ in range(min(_MOST_RETRIES, 1 + _RETRY_EFFORT // (1 + len(self.blocks) ** 2))):
            offsets = self.first_fit(order)
            plans.append(offsets)
            if extent(offsets) <= peak:
                break
            order = sorted(order, key=lambda block: offsets[block] + block.size <= peak)
        return plans

    def _peak(self) -> int:
        """No plan without overlaps is smaller."""
        changes = [(block.first, block.size) for block in self.blocks]
        changes += [(block.last + 1, -block.size) for block in self.blocks]
        return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)

    def improved(self, offsets: Offsets) -> Offsets:
        """A local search. A move takes a block of the tallest stack, and places it before a block that it rests on."""
        chance, best = random.Random(0), offsets
        for _ in range(min(_MOST_MOVES, _MOVE_EFFORT // len(self.blocks), 10 * len(self.blocks))):
            stack = self._tallest_stack(offsets, chance)
            if len(stack) < 2:
                break
            upper, lower = (stack[at] for at in sorted(chance.sample(range(len(stack)), 2)))
            order = sorted((block for block in offsets if block not in self.fixed), key=offsets.__getitem__)
            if chance.random() < 0.5:
                order.remove(upper)
                order.insert(order.index(lower), upper)
            else:
                order.remove(lower)
                order.insert(order.index(upper) + 1, lower)
            moved = self.first_fit(order)
            if extent(moved) <= extent(offsets):
                offsets = moved
                best = min(best, moved, key=extent)
        return best

    def _tallest_stack(self, offsets: Offsets, chance: random.Random) -> list[Block]:
        """From the top down, each block rests on the next."""
        top = extent(offsets)
        candidates = [block for block, offset in offsets.items() if offset + block.size == top]
        stack: list[Block] = []
        while candidates:
            block = chance.choice(candidates)
            if block in self.fixed or block in stack:
                break
            stack.append(block)
            candidates = [
                rival for rival in self.rivals[block] if offsets[rival] + rival.distance_below(block) == offsets[block]
            ]
        return stack


def _first_free(taken: Sequence[tuple[int, int]], wished: Sequence[int]) -> int:
    for offset in wished:
        if not any(low < offset < high for low, high in taken):
            return offset
    offset = 0
    for low, high in taken:
        if offset <= low:
            break
        offset = max(offset, high)
    return offset

"""Gives each buffer its address in a .pte. ExecuTorch's kernels and delegates allow no two buffers to overlap."""

from collections.abc import Sequence

from armc.schedule import ALIGNMENT, SHARED_ARENA, Schedule, aligned
from armc.schedule.lifetimes import lifetimes
from armc.schedule.memory import Block, extent, place


def plan_program(schedules: Sequence[Schedule]) -> None:
    shared_bytes = _share_state(schedules) if len(schedules) > 1 else None
    for schedule in schedules:
        plan(schedule)
        if shared_bytes is not None:
            schedule.arenas.append(shared_bytes)


def _share_state(schedules: Sequence[Schedule]) -> int | None:
    """Each state gets one place for all the methods, in an arena of its own. Gives its size, if there is any state."""
    offsets: dict[str, int] = {}
    size = 0
    for schedule in schedules:
        for tensor in schedule.state:
            if tensor.name in offsets:
                tensor.storage.data = None  # or a runtime that loads this method late would wipe what the others wrote
            else:
                offsets[tensor.name] = size
                size += aligned(tensor.nbytes)
            tensor.storage.arena, tensor.storage.offset = SHARED_ARENA, offsets[tensor.name]
    return size if offsets else None


def plan(schedule: Schedule) -> None:
    blocks = {
        storage: Block(life.size, life.first, life.last)
        for storage, life in lifetimes(schedule).items()
        if storage.arena not in (None, SHARED_ARENA)
    }
    state = [block for storage, block in blocks.items() if storage.data is not None]
    fixed: dict[Block, int] = {}
    for block in sorted(state, key=lambda block: -block.size):
        fixed[block] = extent(fixed)
    offsets = place([block for block in blocks.values() if block not in fixed], fixed)
    for storage, block in blocks.items():
        storage.offset = offsets[block]
    schedule.arenas = [0, extent(offsets) if offsets else ALIGNMENT]

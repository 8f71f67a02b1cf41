"""A .pte computes each new state apart, and then copies it. The C computes it in the state's own bytes, where it can.

So a ring buffer's write touches one row, and a shift is one move within the state.
"""

from armc.c_writer.fusion import Folded
from armc.kernels import Call
from armc.schedule import DelegateCall, Jump, Schedule, Storage, Tensor


def update_in_place(schedule: Schedule) -> dict[Storage, Storage]:
    """Takes the needless copies out of the steps. Gives the state in which each of some buffers then lies."""
    homes: dict[Storage, Storage] = {}
    states = {tensor.storage for tensor in schedule.state if tensor.storage.arena is not None}
    for at, step in enumerate(schedule.steps):
        if isinstance(step, Call) and step.kernel == "aten::copy_" and len(step.reads) == 2:
            state, update = step.reads
            is_alike = (state.dtype, state.size, state.dim_order) == (update.dtype, update.size, update.dim_order)
            if state.storage in states and is_alike and _move_into(schedule, state, update, at, homes):
                schedule.steps[at] = Folded()
    return homes


def _move_into(schedule: Schedule, state: Tensor, value: Tensor, until: int, homes: dict[Storage, Storage]) -> bool:
    """Puts a value at the start of the state, and with it the operands that it is made from in place."""
    steps, storage = schedule.steps, value.storage
    writers = [at for at, step in enumerate(steps) if any(x.storage is storage for x in step.writes)]
    is_edge = any(x.storage is storage for x in (*schedule.inputs, *schedule.outputs, *schedule.state))
    if len(writers) != 1 or is_edge or storage in homes or value.nbytes > state.nbytes:
        return False
    (written,), later = writers, steps[writers[0] + 1 : until]
    writer = steps[written]
    # A job or a loop that fails must leave the state as it was, and a branch may not run at all.
    if not isinstance(writer, Call) or any(isinstance(step, (DelegateCall, Jump)) for step in later):
        return False
    if any(written in branch for branch in schedule.branches):
        return False
    if any(x.storage is state.storage for step in later for x in step.tensors):
        return False
    overwritten = [
        overlap.upper if overlap.lower.storage is storage else overlap.lower
        for overlap in writer.overlaps()
        if overlap.lead == 0 and storage in (overlap.lower.storage, overlap.upper.storage)
    ]

    def is_overwritten_safely(operand: Storage) -> bool:
        return sum(x.storage is operand for x in writer.reads) == sum(x.storage is operand for x in overwritten)

    if not is_overwritten_safely(state.storage):
        return False
    homes[storage] = state.storage
    if not any(x.storage is state.storage for x in writer.reads):
        for operand in overwritten[:1]:
            is_read_later = any(x.storage is operand.storage for step in steps[written + 1 :] for x in step.reads)
            if not is_read_later and is_overwritten_safely(operand.storage):
                _move_into(schedule, state, operand, written, homes)
    return True

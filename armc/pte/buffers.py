"""Finds the buffers of a method that was read from a file, which keeps only each tensor's address."""

from collections.abc import Callable

from armc.schedule import Jump, Schedule, Storage, Tensor
from armc.schedule.tensors import tensors_in

Address = tuple[int, int]  # the arena, and the offset in it


def join_buffers(schedule: Schedule, spend: Callable[[int], None]) -> None:
    """A tensor that is read gets the same storage as each write of its address that can reach it.

    `spend` is told of the work, which a file must not make endless.
    """
    # The caller comes first, to write the inputs, and last, to read the outputs.
    reads = [[], *(step.reads for step in schedule.steps), tensors_in(schedule.outputs)]
    writes = [tensors_in(schedule.inputs), *(step.writes for step in schedule.steps), []]
    predecessors = _predecessors(schedule)
    states = {_address(tensor): tensor.storage for tensor in reversed(schedule.state)}
    groups = _Groups()
    reader_past: dict[tuple[Address, int], Tensor] = {}  # for each moment, a later reader of the address
    for moment, tensors in enumerate(reads):
        for tensor in tensors:
            address = _address(tensor)
            if address is None or address in states:
                continue
            pending = list(predecessors[moment])
            while pending:
                earlier = pending.pop()
                spend(1)
                if (address, earlier) in reader_past:
                    groups.join(tensor.storage, reader_past[address, earlier].storage)
                    continue
                reader_past[address, earlier] = tensor
                written = [each for each in writes[earlier] if _address(each) == address]
                for each in written:
                    groups.join(tensor.storage, each.storage)
                if not written:
                    pending += predecessors[earlier]
    for tensor in schedule.tensors:
        address = _address(tensor)
        if address is not None:
            tensor.storage = states.get(address) or groups.root(tensor.storage)


def _address(tensor: Tensor) -> Address | None:
    if tensor.storage.arena is None or not tensor.nbytes:
        return None
    return tensor.storage.arena, tensor.storage.offset


def _predecessors(schedule: Schedule) -> list[list[int]]:
    """By moment: a step's is one more than its place."""
    predecessors: list[list[int]] = [[], [0], *([] for _ in schedule.steps)]
    for moment, step in enumerate(schedule.steps, 1):
        if isinstance(step, Jump):
            predecessors[step.destination + 1].append(moment)
        if not (isinstance(step, Jump) and step.condition is False):
            predecessors[moment + 1].append(moment)
    return predecessors


class _Groups:
    """Disjoint sets."""

    def __init__(self) -> None:
        self.parents: dict[Storage, Storage] = {}

    def root(self, storage: Storage) -> Storage:
        while storage in self.parents:
            storage = self.parents[storage]
        return storage

    def join(self, one: Storage, other: Storage) -> None:
        one, other = self.root(one), self.root(other)
        if one is not other:
            self.parents[one] = other

"""Which tensors of a method are the same bytes, and when those bytes matter. A .pte shows only their addresses."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from armc.pte.program import Tensor, aligned

# A life is a set of bits, three for each step: the NPU's inputs are copied in, it runs, its outputs are copied out.
BEFORE, DURING, AFTER, THROUGHOUT = 0b001, 0b010, 0b100, 0b111


@dataclass
class Step:
    """What one instruction does to memory. The first step writes a method's inputs, and the last reads its outputs."""

    reads: list[Tensor]
    writes: list[Tensor]
    scratch: int = 0  # the NPU's
    ports: list[int] = field(default_factory=list)  # where in that scratch each of `reads` and `writes` has to be
    is_conversion: bool = False  # works in place, provided that the narrower tensor starts no later than the wider
    successors: list[int] | None = None  # if not just the next step


@dataclass(eq=False)
class Buffer:
    """Tensors that keep their distances from each other."""

    tensors: list[Tensor]
    life: int = 0

    @property
    def start(self) -> int:
        return min(tensor.storage.offset for tensor in self.tensors)

    @property
    def size(self) -> int:
        return aligned(max(map(_end, self.tensors)) - self.start)


def ticks(step: int, phases: int) -> int:
    return phases << 3 * step


def _end(tensor: Tensor) -> int:
    return tensor.storage.offset + tensor.nbytes


def overlap(a: Tensor, b: Tensor) -> bool:
    in_one_arena = a.storage.arena is not None and a.storage.arena == b.storage.arena
    return a is b or (in_one_arena and a.storage.offset < _end(b) and b.storage.offset < _end(a))


def covers(a: Tensor, b: Tensor) -> bool:
    return overlap(a, b) and a.storage.offset <= b.storage.offset and _end(b) <= _end(a)


def buffers_of(steps: Sequence[Step], tensors: Sequence[Tensor]) -> dict[Tensor, Buffer]:
    """From each read, walks back along every path until it meets a write of all its bytes."""
    buffers = {tensor: Buffer([tensor]) for tensor in tensors}
    predecessors: list[list[int]] = [[] for _ in steps]
    for at, step in enumerate(steps[:-1]):
        for successor in step.successors or [at + 1]:
            predecessors[successor].append(at)

    def join(kept: Buffer, other: Buffer) -> None:
        if kept is not other:
            kept.tensors += other.tensors
            kept.life |= other.life
            buffers.update(dict.fromkeys(other.tensors, kept))

    walked: dict[Tensor, set[int]] = {tensor: set() for tensor in tensors}
    for at, step in enumerate(steps):
        for tensor in filter(buffers.__contains__, step.writes):
            buffers[tensor].life |= ticks(at, AFTER if step.ports else THROUGHOUT)
        for tensor in filter(buffers.__contains__, step.reads):
            buffers[tensor].life |= ticks(at, BEFORE if step.ports else THROUGHOUT)
            pending = list(predecessors[at])
            while pending:
                if (earlier := pending.pop()) in walked[tensor]:
                    continue
                walked[tensor].add(earlier)
                sources = [each for each in steps[earlier].writes if each in buffers and overlap(each, tensor)]
                for source in sources:
                    join(buffers[tensor], buffers[source])
                if not any(covers(source, tensor) for source in sources):
                    buffers[tensor].life |= ticks(earlier, THROUGHOUT)
                    pending += predecessors[earlier]
    return buffers

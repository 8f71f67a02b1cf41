"""The state in which a stream keeps a tensor's past frames."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from armc.ir.graph import Input, Node, constant
from armc.ops.indexing import Gather, Scatter
from armc.ops.views import reshaped
from armc.streaming.frames import Piece, resized, sliced
from armc.targets import Target

# A core shifts about seven bytes in an instruction, so below this a ring saves little more than its indices cost.
_LEAST_VALUES_SPARED = 4096


@dataclass
class StreamState:
    """What the calls hand on."""

    names: set[str]  # that are taken
    reads: list[Node] = field(default_factory=list)
    writes: dict[Node, Node] = field(default_factory=dict)

    def new(self, stem: str, initial: Tensor) -> Node:
        numbered = (f"{stem}_{number}" for number in itertools.count(2))
        name = next(name for name in itertools.chain([stem], numbered) if name not in self.names)
        self.names.add(name)
        self.reads.append(Node(Input(name), (), initial.contiguous().clone()))
        return self.reads[-1]


def ring_pays(target: Target, frame_size: int, kept: int, read: int, step: int) -> bool:
    """A core writes a ring in place. An NPU's scatter copies all that it leaves unchanged, so it gains nothing."""
    return bool(target.core) and (kept - 2 * (read + step)) * frame_size >= _LEAST_VALUES_SPARED


class Ring:
    """Frames stay in the row that they were written to, and a second state holds the rows that this call uses."""

    def __init__(self, state: StreamState, name: str, initial: Piece, read: Sequence[int], step: int) -> None:
        """`initial` holds all the kept frames, as a constant. `read` are those that each call needs."""
        self.state, self.step = state, step
        shape, axis, count = initial.tensor.shape, initial.axis, len(initial.frames)
        rows = initial.tensor.example.reshape(math.prod(shape[:axis]), count, -1)
        self.buffer = state.new(f"{name}.ring", rows)
        # The oldest frames come first: the new ones take their rows.
        places = [*range(step), *map(list(initial.frames).index, read)]
        self.rows = state.new(f"{name}.rows", torch.tensor([places], dtype=torch.int32))
        following = constant((torch.arange(count, dtype=torch.int32).reshape(1, -1, 1) + step) % count)
        state.writes[self.rows] = reshaped(Gather().on(following, self.rows), self.rows.shape)
        frames = Gather().on(self.buffer, sliced(self.rows, 1, range(step, len(places))))
        self.piece = Piece(reshaped(frames, resized(shape, axis, len(read))), axis, read)

    def write(self, newest: Node) -> list[Node]:
        """Gives the new values of both states."""
        updates = reshaped(newest, resized(self.buffer.shape, 1, self.step))
        self.state.writes[self.buffer] = Scatter().on(self.buffer, sliced(self.rows, 1, range(self.step)), updates)
        return [self.state.writes[self.buffer], self.state.writes[self.rows]]

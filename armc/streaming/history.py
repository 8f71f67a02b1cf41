"""The state in which a stream keeps a tensor's past frames."""

import itertools
from dataclasses import dataclass, field

from torch import Tensor

from armc.ir.graph import Input, Node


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

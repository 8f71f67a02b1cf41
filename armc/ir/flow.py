"""Branches and loops. They lie in the one flat graph, marked off by gates, which no rewrite looks through.

A tensor gets into an arm by `Enter`, and out of it by `Merge`. Whatever reads a tensor of an arm is in that arm.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from armc.core.dag import Graph, Origin, ordered
from armc.ir.graph import Node, Op, Scaling
from armc.tosa.dialect import Shape


@dataclass(frozen=True, eq=False)
class Fork:
    """One torch.cond or torch.while_loop of the model. A loop's body is its true arm, and it has no other."""

    origin: Origin
    is_loop: bool
    inside: Arm | None


@dataclass(frozen=True)
class Arm:
    fork: Fork
    when: bool

    @property
    def name(self) -> str:
        return "loop" if self.fork.is_loop else str(self.when).lower()

    def __str__(self) -> str:
        part = "the body" if self.fork.is_loop else f"the {self.name} branch"
        return f"{part} of {self.fork.origin}"

    @property
    def depth(self) -> int:
        return 1 + (self.fork.inside.depth if self.fork.inside else 0)


@dataclass(frozen=True, eq=False)
class Opening(Op):
    """A gate whose result is in the arm."""

    arm: Arm
    is_gate = True


@dataclass(frozen=True, eq=False)
class Enter(Opening):
    scaling, moves_data, is_view = Scaling.PICK, True, True

    def evaluate(self, x: Tensor) -> Tensor:
        return x

    def permuted(self, perm: Shape) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Variable(Opening):
    """One of the values that a loop carries from trip to trip. Like an input, it has no operand."""

    number: int


@dataclass(frozen=True, eq=False)
class Trip(Opening):
    """The number of the trip, from 1. Calibration counts by it, and the program does not compute it."""


@dataclass(frozen=True, eq=False)
class Closing(Op):
    """A gate that reads the arms' results, and whose first operand says whether the true arm runs."""

    fork: Fork
    is_gate = True


@dataclass(frozen=True, eq=False)
class Merge(Closing):
    """Its condition has the rank of its other operands. For a loop, those are a variable's last and first values."""

    scaling = Scaling.JOIN

    def evaluate(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
        return torch.where(condition, if_true, if_false)

    def carried(self, node: Node) -> Sequence[Node]:
        return node.inputs[1:]

    def permuted(self, perm: Shape) -> Self | None:
        return None if self.fork.is_loop else self


@dataclass(frozen=True, eq=False)
class Loop(Closing):
    """Reads the condition before any trip and after each, the `Trip`, and each variable's first and next value."""

    def evaluate(self, condition: Tensor, *_: Tensor) -> Tensor:
        return condition.clone()


@dataclass(eq=False)
class Block:
    steps: list[Node | Flow] = field(default_factory=list)  # in an order in which they can run
    results: list[Node] = field(default_factory=list)

    def flows(self) -> Iterator[Flow]:
        """Each before those inside it."""
        for flow in (step for step in self.steps if isinstance(step, Flow)):
            yield flow
            yield from (inner for block in flow.arms.values() for inner in block.flows())

    def branches(self) -> Iterator[tuple[Arm, Block]]:
        """In the order of the program's jumps: each before those inside it."""
        for flow in (step for step in self.steps if isinstance(step, Flow)):
            for branch, block in flow.arms.items():
                yield branch, block
                yield from block.branches()


@dataclass(eq=False)
class Flow:
    """A fork as one step of the block around it."""

    fork: Fork
    arms: dict[Arm, Block] = field(default_factory=dict)
    openings: list[Node] = field(default_factory=list)
    closings: list[Node] = field(default_factory=list)  # a loop's `Loop` is the first
    inputs: list[Node] = field(default_factory=list)  # what it reads of the block around it

    @property
    def condition(self) -> Node:
        return self.closings[0].inputs[0]

    @property
    def again(self) -> Node:
        return self.closings[0].inputs[1]

    @property
    def trip(self) -> Node:
        return self.closings[0].inputs[2]

    @property
    def merges(self) -> list[Node]:
        return self.closings[self.fork.is_loop :]

    @property
    def variables(self) -> dict[Node, tuple[Node, Node]]:
        """Each with its first and its next value."""
        values = self.closings[0].inputs[3:]
        return {
            node: (values[2 * node.op.number], values[2 * node.op.number + 1])
            for node in self.openings
            if isinstance(node.op, Variable)
        }


def structure(graph: Graph[Node]) -> Block:
    """Constants are no steps, and nor are the inputs and variables, which are given."""
    nodes = graph.nodes()
    if not any(node.op.is_gate for node in nodes):
        return Block([node for node in nodes if node.inputs], graph.outputs)
    arm_of: dict[Node, Arm | None] = {}
    flows: dict[Fork, Flow] = {}
    blocks = defaultdict[Arm | None, Block](Block, {None: Block([], graph.outputs)})

    def flow_of(fork: Fork) -> Flow:
        if fork not in flows:
            arms = [Arm(fork, when) for when in (True, False)[: 2 - fork.is_loop]]
            flows[fork] = Flow(fork, {arm: blocks[arm] for arm in arms})
            blocks[fork.inside].steps.append(flows[fork])
        return flows[fork]

    for node in nodes:
        if isinstance(node.op, Opening):
            arm_of[node], flow = node.op.arm, flow_of(node.op.arm.fork)
            flow.openings.append(node)
            flow.inputs += node.inputs
        elif isinstance(node.op, Closing):
            arm_of[node], flow = node.op.fork.inside, flow_of(node.op.fork)
            flow.closings.append(node)
            for x in (x for x in node.inputs if not x.is_constant and x not in flow.closings):
                (blocks[arm_of[x]].results if arm_of[x] in flow.arms else flow.inputs).append(x)
        else:
            arm_of[node] = max(filter(None, (arm_of[x] for x in node.inputs)), key=lambda arm: arm.depth, default=None)
            blocks[arm_of[node]].steps += [node] * bool(node.inputs)
    for block in blocks.values():
        block.steps = _sorted(block.steps)
    return blocks[None]


def _sorted(steps: Sequence[Node | Flow]) -> list[Node | Flow]:
    maker = {node: step for step in steps for node in made_by(step)}
    return ordered(steps, inputs_of=lambda step: [maker[x] for x in step.inputs if x in maker])


def made_by(step: Node | Flow) -> Sequence[Node]:
    return step.closings if isinstance(step, Flow) else [step]

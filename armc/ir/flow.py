"""Branches and loops. They lie in the one flat graph, between boundary nodes that no rewrite looks through.

A tensor gets into a branch by `Enter`, and out of it by `Merge`. Whatever reads a branch's tensor is in that branch.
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
    """One torch.cond or torch.while_loop of the model. A loop's body is its true branch, and it has no other."""

    origin: Origin
    is_loop: bool
    inside: Branch | None


@dataclass(frozen=True)
class Branch:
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
    """A boundary whose result is in the branch."""

    branch: Branch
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
    """One of the values that a loop carries from iteration to iteration. Like an input, it has no operand."""

    number: int


@dataclass(frozen=True, eq=False)
class Iteration(Opening):
    """The number of the iteration, from 1. Calibration counts by it, and the program does not compute it."""


@dataclass(frozen=True, eq=False)
class Closing(Op):
    """A boundary that reads the branches' results, and whose first operand says whether the true branch runs."""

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
    """Reads the condition before the loop and after its body, the `Iteration`, and each variable's first and next."""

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
            yield from (inner for block in flow.branches.values() for inner in block.flows())

    def branches(self) -> Iterator[tuple[Branch, Block]]:
        """In the order of the program's jumps: each before those inside it."""
        for flow in (step for step in self.steps if isinstance(step, Flow)):
            for branch, block in flow.branches.items():
                yield branch, block
                yield from block.branches()


@dataclass(eq=False)
class Flow:
    """A fork as one step of the block around it."""

    fork: Fork
    branches: dict[Branch, Block] = field(default_factory=dict)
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
    def iteration(self) -> Node:
        return self.closings[0].inputs[2]

    @property
    def merges(self) -> list[Node]:
        return self.closings[1:] if self.fork.is_loop else self.closings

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
    branch_of: dict[Node, Branch | None] = {}
    flows: dict[Fork, Flow] = {}
    blocks = defaultdict[Branch | None, Block](Block, {None: Block([], graph.outputs)})

    def flow_of(fork: Fork) -> Flow:
        if fork not in flows:
            branches = [Branch(fork, True)] if fork.is_loop else [Branch(fork, True), Branch(fork, False)]
            flows[fork] = Flow(fork, {branch: blocks[branch] for branch in branches})
            blocks[fork.inside].steps.append(flows[fork])
        return flows[fork]

    for node in nodes:
        if isinstance(node.op, Opening):
            branch_of[node], flow = node.op.branch, flow_of(node.op.branch.fork)
            flow.openings.append(node)
            flow.inputs += node.inputs
        elif isinstance(node.op, Closing):
            branch_of[node], flow = node.op.fork.inside, flow_of(node.op.fork)
            flow.closings.append(node)
            for x in (x for x in node.inputs if not x.is_constant and x not in flow.closings):
                if branch_of[x] in flow.branches:
                    blocks[branch_of[x]].results.append(x)
                else:
                    flow.inputs.append(x)
        else:
            around = filter(None, (branch_of[x] for x in node.inputs))
            branch_of[node] = max(around, key=lambda branch: branch.depth, default=None)
            if node.inputs:
                blocks[branch_of[node]].steps.append(node)
    for block in blocks.values():
        block.steps = _sorted(block.steps)
    return blocks[None]


def _sorted(steps: Sequence[Node | Flow]) -> list[Node | Flow]:
    maker = {node: step for step in steps for node in made_by(step)}
    return ordered(steps, inputs_of=lambda step: [maker[x] for x in step.inputs if x in maker])


def made_by(step: Node | Flow) -> Sequence[Node]:
    return step.closings if isinstance(step, Flow) else [step]

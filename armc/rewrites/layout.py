"""Layout: transposes are put off for as long as the operators after them can work in the layout they find.

Each node is held as a view: a stored tensor, and the permutation that is still owed. Convolutions ask for
channels-last and leave it so, which makes the transposes between them cancel.
"""

import itertools
from dataclasses import dataclass

from armc.core.dag import Graph, Origin
from armc.ir.graph import Node, Shape
from armc.ops.transposes import Permute, inverse, is_reshape, transposed
from armc.ops.views import Reshape, reshaped


@dataclass(frozen=True)
class _View:
    stored: Node
    perm: Shape  # the node is stored.permute(perm)
    origins: tuple[Origin, ...] = ()


def _identity(rank: int) -> Shape:
    return tuple(range(rank))


def settle_layout(graph: Graph[Node]) -> None:
    layout = _Layout()
    for node in graph.nodes():
        layout.views[node] = layout.visit(node)
    graph.outputs = [layout.store(node, _identity(node.rank)) for node in graph.outputs]
    graph.link()


class _Layout:
    def __init__(self) -> None:
        self.views: dict[Node, _View] = {}
        self.copies: dict[tuple[Node, Shape], Node] = {}

    def move(self, node: Node, perm: Shape) -> tuple[Node, Shape]:
        """The transposition that would store `node` so that `perm` is owed."""
        view = self.views[node]
        return view.stored, tuple(view.perm[axis] for axis in inverse(perm))

    def cost(self, node: Node, perm: Shape) -> int:
        stored, move = key = self.move(node, perm)
        return 0 if stored.is_constant or key in self.copies or is_reshape(stored.shape, move) else stored.size

    def store(self, node: Node, perm: Shape) -> Node:
        key = self.move(node, perm)
        if key not in self.copies:
            self.copies[key] = copy = transposed(*key)
            if copy.inputs and not copy.origins:
                copy.inherit(
                    (*self.views[node].origins, *node.origins, *(o for user in node.users for o in user.origins[:1]))
                )
        return self.copies[key]

    def visit(self, node: Node) -> _View:
        if not node.inputs:
            return _View(node, _identity(node.rank))
        first = self.views[node.inputs[0]]
        if isinstance(node.op, Permute):
            first.stored.succeed(node)
            return _View(
                first.stored, tuple(first.perm[axis] for axis in node.op.perm), (*first.origins, *node.origins)[-4:]
            )
        if isinstance(node.op, Reshape):
            owed = _through_reshape(node.inputs[0].shape, first.perm, node.shape)
            if owed:
                stored = reshaped(first.stored, [node.shape[axis] for axis in inverse(owed)])
                return _View(self.like(node, stored), owed, first.origins)
        perm = self.choose(node)
        if perm is None:
            inputs = [self.store(x, _identity(x.rank)) for x in node.inputs]
            return _View(self.like(node, Node(node.op, inputs, node.example)), _identity(node.rank))
        op, inputs = node.op.permuted(perm), [self.store(x, perm) for x in node.inputs]
        assert op
        return _View(self.like(node, Node(op, inputs, node.example.permute(inverse(perm)))), perm, first.origins)

    def choose(self, node: Node) -> Shape | None:
        """The layout that moves the fewest elements. A tie goes to the largest operand that owes a permutation."""
        operands = sorted((x for x in node.inputs if not x.is_constant), key=lambda x: -x.size)
        owed = [self.views[x].perm for x in operands if self.views[x].perm != _identity(x.rank)]
        if not owed or any(x.rank != node.rank for x in node.inputs):
            return None
        choices = [perm for perm in dict.fromkeys([*owed, _identity(node.rank)]) if node.op.permuted(perm)]
        return min(choices, key=lambda perm: sum(self.cost(x, perm) for x in set(operands)), default=None)

    @staticmethod
    def like(old: Node, new: Node) -> Node:
        new.succeed(old)
        if new.inputs:
            new.inherit(old.origins)
        return new


def _through_reshape(old: Shape, perm: Shape, new: Shape) -> Shape | None:
    """The permutation that is owed after a reshape, if the axes that it merges lie in order in memory."""
    sources = [axis for axis, size in enumerate(old) if size > 1]
    results = [axis for axis, size in enumerate(new) if size > 1]
    stored = sorted(sources, key=perm.__getitem__)
    if stored == sources:
        return _identity(len(new))
    groups: list[tuple[int, list[int]]] = []
    while sources:
        merged, made = [sources.pop(0)], [results.pop(0)]
        taken, given = old[merged[0]], new[made[0]]
        while taken != given:
            if taken < given:
                merged.append(sources.pop(0))
                taken *= old[merged[-1]]
            else:
                made.append(results.pop(0))
                given *= new[made[-1]]
        places = [stored.index(axis) for axis in merged]
        if any(after != before + 1 for before, after in itertools.pairwise(places)):
            return None
        groups.append((places[0], made))
    order = [axis for _, made in sorted(groups) for axis in made]
    # An axis of size 1 goes just before the axis that follows it, but never behind the channels.
    for axis in reversed([axis for axis, size in enumerate(new) if size == 1]):
        leads = all(size == 1 for size in new[:axis])
        order.insert(0 if leads else order.index(axis + 1) if axis + 1 < len(new) else len(order) - 1, axis)
    return inverse(order)

"""State is stored in the layout in which it is read or computed, so that no call transposes it there and back."""

import math
from collections import defaultdict
from collections.abc import Mapping

from armc.core.dag import ordered
from armc.ir.graph import Node, Shape
from armc.ir.module import Module
from armc.ops.movement import Concat, Slice
from armc.ops.transposes import Permute, inverse, is_reshape, permuted
from armc.rewrites.simplify import simplify
from armc.targets import Target


def lay_out_state(module: Module, target: Target, *, quantized: bool) -> None:
    """Before `simplify`. Each order of axes that a state meets is tried, and kept if it saves slow copies."""
    candidates = defaultdict[Shape, list[str]](list)
    for name, uses in module.state_nodes.items():
        met = [order for read, write in uses for order in (*_orders_asked_of(read), *_orders_given_to(write))]
        for order in dict.fromkeys(met):
            if not is_reshape(uses[0][0].shape, order):
                candidates[order].append(name)
    if not candidates:
        return

    def values_moved_singly(orders: Mapping[str, Shape]) -> int:
        trial = module.copy()
        _store(trial, orders)
        for method in trial.methods:
            simplify(method, target, quantized=quantized)
        return sum(node.size for node in trial.nodes() if _moves_single_values(node))

    best: dict[str, Shape] = {}
    least = values_moved_singly(best)
    for order, names in candidates.items():
        orders = best | dict.fromkeys(names, order)
        cost = values_moved_singly(orders)
        if cost < least:
            best, least = orders, cost
    _store(module, best)


def _orders_asked_of(read: Node) -> list[Shape]:
    """The transposes that it reaches through operators that work in any layout."""
    orders, seen, stack = [], {read}, [read]
    while stack:
        for user in stack.pop().users:
            if user in seen or user.rank != read.rank:
                continue
            seen.add(user)
            if isinstance(user.op, Permute):
                orders.append(user.op.perm)
            elif _works_in_any_layout(user):
                stack.append(user)
    return orders


def _orders_given_to(write: Node) -> list[Shape]:
    """The layouts that its new values were computed in."""
    steps = ordered([write], inputs_of=lambda node: node.inputs if _works_in_any_layout(node) else ())
    return [inverse(node.op.perm) for node in steps if isinstance(node.op, Permute) and node.rank == write.rank]


def _moves_single_values(node: Node) -> bool:
    """A transpose does, and so does a shift along the innermost axis. Whole rows are copied many times faster."""
    if isinstance(node.op, (Slice, Concat)):
        axis = node.op.axis
        return math.prod(node.shape[axis + 1 :]) == 1 < math.prod(node.shape[:axis])
    return isinstance(node.op, Permute)


def _works_in_any_layout(node: Node) -> bool:
    return node.rank > 1 and node.op.permuted((*range(1, node.rank), 0)) is not None


def _store(module: Module, orders: Mapping[str, Shape]) -> None:
    for method in module.methods:
        graph = method.graph
        for place, state in enumerate(method.states):
            if state.name not in orders:
                continue
            order = orders[state.name]
            state.initial, state.axes = state.initial.permute(order).contiguous(), order
            read_at, write_at = len(method.inputs) + place, len(method.outputs) + place
            old = graph.inputs[read_at]
            new = Node(old.op, (), state.initial)
            graph.outputs[write_at] = permuted(graph.outputs[write_at], order)
            graph.link()
            graph.replace(old, permuted(new, inverse(order)))
            graph.inputs[read_at] = new
            graph.link()

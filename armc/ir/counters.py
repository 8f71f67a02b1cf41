"""Counters: the states and loop variables whose values follow from constants and from themselves, not from the data."""

from collections.abc import Collection

import torch

from armc.ir.flow import structure
from armc.ir.graph import Node
from armc.ir.module import Module


def feedback(module: Module) -> dict[Node, list[Node]]:
    """For each read of a state, and each variable of a loop: the nodes whose values it can take."""
    sources = {}
    for uses in module.state_nodes.values():
        for read, _ in uses:
            sources[read] = [write for _, write in uses]
    for method in module.methods:
        for flow in structure(method.graph).flows():
            for variable, first_and_next in flow.variables.items():
                sources[variable] = list(first_and_next)
    return sources


def counting_nodes(module: Module) -> set[Node]:
    """The counters, and what is computed from them alone. The data may still choose when they step or start anew."""
    sources, nodes = feedback(module), module.nodes()
    counters = set(sources)
    while counters:
        free = _free_of_data(nodes, counters)
        fed_by_data = {counter for counter in counters if not free.issuperset(sources[counter])}
        if not fed_by_data:
            return _downstream(nodes, counters) & free
        counters -= fed_by_data
    return set()


def _free_of_data(nodes: list[Node], counters: Collection[Node]) -> set[Node]:
    free = set(counters)
    for node in nodes:
        operands = node.op.carried(node) or node.inputs
        if node.is_constant or node.dtype == torch.bool or (operands and free.issuperset(operands)):
            free.add(node)
    return free


def _downstream(nodes: list[Node], counters: Collection[Node]) -> set[Node]:
    """Not through a comparison: its result is a choice, and no count."""
    reached = set(counters)
    for node in nodes:
        if node.dtype != torch.bool and not reached.isdisjoint(node.inputs):
            reached.add(node)
    return reached

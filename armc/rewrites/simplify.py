"""Simplify: rewrites that keep the float result and leave the target less to do."""

from collections.abc import Hashable

from armc.core.dag import Graph, Rule
from armc.ir.graph import Node
from armc.ir.module import Network
from armc.ops.normalization import normalize_after_product
from armc.rewrites import folding, movement, tables
from armc.rewrites.layout import settle_layout
from armc.targets import Target


def simplify(network: Network, target: Target, *, quantized: bool) -> None:
    graph = network.graph
    rules: list[Rule[Node]] = [*movement.RULES, *folding.RULES]
    merge_duplicates(graph)
    settle_layout(graph)
    graph.rewrite(rules)
    if quantized:
        rules.append(tables.one_table_for_a_chain)
    settle_layout(graph)
    graph.rewrite(rules)
    if not target.core:
        graph.rewrite([normalize_after_product] if quantized else [])
        graph.rewrite([expand_composite])
        graph.rewrite(rules)
    merge_duplicates(graph)


def expand_composite(node: Node) -> Node | None:
    return node.op.expand(node)


def merge_duplicates(graph: Graph[Node]) -> None:
    """The same operator on the same operands is computed once."""

    def identity(node: Node) -> Hashable:
        if not node.is_constant:
            return node
        return (node.dtype, node.shape, node.example.numpy().tobytes() if node.size <= 4096 else id(node.example))

    seen: dict[Hashable, Node] = {}
    for node in graph.nodes():
        if node.inputs:
            twin = seen.setdefault((node.op, *map(identity, node.inputs)), node)
            if twin is not node:
                graph.replace(node, twin)

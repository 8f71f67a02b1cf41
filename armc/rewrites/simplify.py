"""Simplify: rewrites that keep the float result and leave the target less to do."""

from collections.abc import Hashable

from armc.core.dag import Graph, Rule
from armc.ir.graph import Node
from armc.ir.module import Method
from armc.ops.logic import extreme_for_a_choice
from armc.ops.matmul import product_by_rows
from armc.ops.normalization import normalize_after_product
from armc.rewrites import folding, movement, reversed_channels, spectra, tables
from armc.rewrites.coarse_weights import note_coarse_weights
from armc.rewrites.large_constants import large_constant_as_scale_or_offset
from armc.rewrites.layout import settle_layout
from armc.targets import Target

# Rules that only tidy the graph up are not worth the user's attention.
_REPORTED: dict[Rule[Node], str] = {
    folding.scale_and_offset_into_the_layer_before: "scale and offset into the layer before",
    folding.scale_and_offset_into_the_layer_after: "scale and offset into the layer after",
    folding.factor_into_the_scales: "factor into the scales",
    folding.padding_into_the_convolution: "padding into the convolution",
    folding.transpose_into_the_weights: "transpose into the weights",
    folding.packed_layer_split: "packed layer split",
    folding.sum_without_padded_channels: "sum without padded channels",
    folding.weighted_sum_as_a_layer: "weighted sum as a layer",
    note_coarse_weights: "rounded or clustered weights kept",
    movement.skip_broadcast_copy: "skip broadcast copy",
    normalize_after_product: "normalize after product",
    tables.one_table_for_a_chain: "one table for a chain",
}


def simplify(method: Method, target: Target, *, quantized: bool) -> None:
    graph = method.graph
    rules: list[Rule[Node]] = [*movement.RULES, *folding.RULES, *reversed_channels.RULES]
    merge_duplicates(graph)
    graph.rewrite([large_constant_as_scale_or_offset])
    if quantized:
        graph.rewrite([note_coarse_weights])
    settle_layout(graph)
    graph.rewrite(rules)
    if quantized:
        rules += [extreme_for_a_choice, tables.one_table_for_a_chain]
    if target.npu:
        graph.rewrite([product_by_rows, folding.sum_without_padded_channels])
    settle_layout(graph)
    graph.rewrite(rules)
    if not target.core:
        if quantized:
            graph.rewrite([normalize_after_product])
        graph.rewrite([expand_composite])
        graph.rewrite(rules)
    elif quantized:
        graph.rewrite([*spectra.RULES, *rules])
    merge_duplicates(graph)
    method.rewrites += [_REPORTED[rule] for rule in graph.rewrites if rule in _REPORTED]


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

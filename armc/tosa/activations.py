"""Moves activations next to the operator that can apply them for free."""

from armc.dag import Graph
from armc.tosa.build import reshape
from armc.tosa.dialect import Node


def hoist_activations(graph: Graph[Node]) -> None:
    graph.rewrite([activation_before_reshape])


def activation_before_reshape(node: Node) -> Node | None:
    """table(reshape(x))   becomes   reshape(table(x)), since Vela fuses an activation only at the same shape"""
    if node.op not in ("TABLE", "CLAMP") or node.dtype == "int32":
        return None
    view, *rest = node.inputs
    if view.op != "RESHAPE" or not view.is_private or not view.inputs[0].is_private:
        return None
    return reshape(Node(node.op, [view.inputs[0], *rest], node.quant, **node.attrs), node.shape)

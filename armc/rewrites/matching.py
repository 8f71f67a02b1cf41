"""The pattern with which most rules begin."""

from armc.ir.graph import Node, Op

Kinds = type[Op] | tuple[type[Op], ...]


def operand_if(node: Node, outer: Kinds, inner: Kinds) -> Node | None:
    """The first operand, if the node is outer(inner(...))."""
    if isinstance(node.op, outer) and isinstance(node.inputs[0].op, inner):
        return node.inputs[0]
    return None

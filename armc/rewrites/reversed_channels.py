"""Channels in reverse order, as from a BGR camera, cost nothing once they reach a convolution."""

from dataclasses import replace

from armc.ir.graph import Node
from armc.ops.arithmetic import Affine
from armc.ops.convolution import Conv
from armc.ops.movement import Pad, Reverse


def _before_reversal(node: Node) -> Node | None:
    """If the node's operand is a reversal of channels that nothing else reads."""
    operand = node.inputs[0]
    if isinstance(operand.op, Reverse) and operand.op.axis == operand.rank - 1 and operand.is_private:
        return operand.inputs[0]
    return None


def reversal_into_the_weights(node: Node) -> Node | None:
    """conv(reverse(x), w)   becomes   conv(x, reverse(w))"""
    if type(node.op) is not Conv or node.op.groups != 1:
        return None
    x = _before_reversal(node)
    return replace(node.op, weight=node.op.weight.flip(-1)).on(x) if x else None


def reversal_towards_the_layer_after(node: Node) -> Node | None:
    """f(reverse(x))   becomes   reverse(f(x)), for a normalisation or padding"""
    op, channels = node.op, node.rank - 1
    if isinstance(op, Affine):
        op = Affine(op.scale.flip(-1), op.offset.flip(-1)) if op.axis == channels else op
    elif not isinstance(op, Pad) or op.axis == channels:
        return None
    x = _before_reversal(node)
    return Reverse(channels).on(op.on(x)) if x else None


RULES = (reversal_into_the_weights, reversal_towards_the_layer_after)

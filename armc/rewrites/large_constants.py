"""A large constant is either a mask's stand-in for minus infinity, or a number such as a pressure in pascals.

Tracing cannot tell which, and leaves it an operand of its own, where the quantizer looks for masks. Its use tells.
"""

import torch

from armc.core.dag import ordered
from armc.ir.graph import Node
from armc.ops.arithmetic import MASKED, Add, Affine, Mul, Sub
from armc.ops.tables import Table


def large_constant_as_scale_or_offset(node: Node) -> Node | None:
    """x + c   becomes   one scale and offset, which can fold into a layer, unless c is a mask. Likewise x * c."""
    found = _as_affine(node)
    if found is None or _is_mask(node, *found):
        return None
    op, x = found
    return op.on(x)


def _as_affine(node: Node) -> tuple[Affine, Node] | None:
    if not isinstance(node.op, (Add, Sub, Mul)) or not node.is_float:
        return None
    x, fixed = sorted(node.inputs, key=lambda each: each.is_constant)
    values = fixed.example
    if not fixed.is_constant or x.shape != node.shape or not values.isfinite().all() or values.abs().max() < -MASKED:
        return None
    if isinstance(node.op, Mul):
        op = Affine.of(values * node.op.factor, torch.zeros_like(values))
    elif isinstance(node.op, Add):
        op = Affine.of(torch.ones_like(values), values)
    else:  # tracing turns x - c into an addition, so this is c - x
        op = Affine.of(-torch.ones_like(values), values)
    return (op, x) if op else None


def _is_mask(node: Node, op: Affine, x: Node) -> bool:
    if isinstance(node.op, Mul):  # as in scores + (1 - keep) * -1e9
        sums = [each for each in _downstream(node) if isinstance(each.op, (Add, Sub)) and not _as_affine(each)]
        return _is_ranked(node) or any(map(_is_saturated, sums))
    if op.axis is None:  # it moves all values alike, unless it ends keep * 1e9 - 1e9
        return isinstance(x.op, Mul) and _as_affine(x) is not None
    leaves_the_rest = not op.offset[op.offset > MASKED].any()
    return _is_ranked(node) or (leaves_the_rest and _is_saturated(node))


def _downstream(node: Node) -> list[Node]:
    """It and what is computed from it element by element."""
    return ordered([node], inputs_of=lambda x: [user for user in x.users if user.op.pointwise or user.op.moves_data])


def _is_ranked(node: Node) -> bool:
    return any(user.op.ignores_lowest or user.op.is_maximum for x in _downstream(node) for user in x.users)


def _is_saturated(node: Node) -> bool:
    return _is_ranked(node) or any(x.op.limits or isinstance(x.op, Table) for x in _downstream(node))

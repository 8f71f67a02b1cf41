"""Attention masks. Minus infinity fits no integer, but a softmax cannot tell it from any value far enough down."""

import numpy as np

from armc.core.errors import Refusal
from armc.ir.graph import Node
from armc.ops.arithmetic import MASKED, Mul, Sub
from armc.ops.tables import Table, sample
from armc.quantization.draft import Draft

# This far under the lowest real score, an exponential is zero even in 16 bits.
_MARGIN = 16


def _depth(largest_real_value: float) -> float:
    return 2 * largest_real_value + _MARGIN


def is_softmax_shift(node: Node) -> bool:
    return isinstance(node.op, Sub) and node.inputs[1].op.is_maximum and node.inputs[1].inputs[0] is node.inputs[0]


def _absorbs(draft: Draft, user: Node) -> bool:
    """Whether a reader gives the same result if masked values saturate."""
    if user.op.is_maximum:
        return draft.seen[user].low > MASKED / 2 or (not user.exits and all(map(is_softmax_shift, user.users)))
    seen = draft.seen[user.inputs[0]]
    if user.op.limits:
        return user.op.limits[0] > -_depth(seen.unmasked)
    if isinstance(user.op, Table):
        far, near = sample(user.op.function, np.array([max(seen.low, -1e30), -_depth(seen.unmasked)]))
        return bool(seen.low <= MASKED and abs(far - near) < 1e-6)
    return user.op.ignores_lowest or (is_softmax_shift(user) and user.bounds is not None)


def saturate_masks(draft: Draft) -> set[Node]:
    """Give each tensor on the way from a mask to a softmax or a maximum a fixed, wide range. Returns them all."""
    nodes, holders = draft.nodes, set()
    for node in nodes:
        seen = draft.seen[node]
        if not node.is_float or not seen.is_gapped or seen.has_nan:
            continue
        if not node.inputs:
            is_factor = node.is_constant and node.size == 1 and all(isinstance(user.op, Mul) for user in node.users)
            if seen.low <= MASKED or (is_factor and seen.high >= -MASKED):
                holders.add(node)
        elif not _absorbs(draft, node) and any(x in holders and node.op.mask_gain(node, x) for x in node.inputs):
            holders.add(node)

    depths: dict[Node, float] = {}
    for node in reversed(nodes):
        if node not in holders or node.exits or not node.users:
            continue
        own = _depth(draft.seen[node].unmasked if node.inputs or node.size > 1 else 0)
        needs = [
            own if _absorbs(draft, user) else depths.get(user, 0) * (user.op.mask_gain(user, node) or 0)
            for user in node.users
        ]
        if all(needs):
            depths[node] = max(own, *needs)
    draft.hard.masks.update(depths)
    draft.hard.wide.update(depths)
    draft.hard.bounds.update({node: (-depth, depth) for node, depth in depths.items()})
    inner = {user for node in depths for user in node.users if user.op.is_maximum or is_softmax_shift(user)}
    for node in nodes:
        if node.is_float and node.inputs and node not in depths and node not in inner:
            _refuse_if_swamped(draft, node)
    return {*depths, *inner}


def _refuse_if_swamped(draft: Draft, node: Node) -> None:
    """A mask that has to be kept leaves no steps for the real values, and the overall error does not show that."""
    seen = draft.seen[node]
    if seen.is_finite and seen.is_gapped and seen.low <= MASKED and 0 < seen.unmasked * 16 < -seen.low:
        reason = f"it meets a mask of {seen.low:.3g} beside values up to {seen.unmasked:.3g}, and no scale holds both"
        draft.hard.refuse((node, *node.users), Refusal(reason, "mask with a smaller number, or in the firmware"))

"""A factor for each channel passes through the state in which a stream keeps a layer's past results."""

from collections.abc import Sequence

from armc.ir.graph import Node
from armc.ir.interfaces import commutes_with_channel_scales
from armc.ops.indexing import Gather, Scatter
from armc.ops.movement import Concat
from armc.ops.prequantized import Requantize
from armc.ops.views import Reshape
from armc.quantization.draft import Draft


def readers_beyond_state(draft: Draft, steps: Sequence[Node]) -> list[Node]:
    """The layers that read the last of `steps`, now or in a later call, if they can all undo such factors.

    `steps` are a layer and what follows it alone. With no state on the way, the list is empty.
    """
    channels, module = steps[0].shape[-1], draft.module
    state_of = {write: name for name, uses in module.state_nodes.items() for _, write in uses}
    scaled, states, readers = set(steps), set[str](), dict[Node, None]()
    stack = [steps[-1]]
    while stack:
        node = stack.pop()
        later = list(node.users)
        if node in state_of:
            states.add(state_of[node])
            later += [read for read, _ in module.state_nodes[state_of[node]]]
        for user in (user for user in later if user not in scaled):
            if user.op.has_free_weights and user.op.coarse_steps is None and node.shape[-1] == channels:
                readers[user] = None
            elif not user.inputs or _passes_factors(user, channels):
                scaled.add(user)
                stack.append(user)
            else:
                return []
    starts_at_zero = not any(module.states[name].initial.any() for name in states)
    is_closed = all(write in scaled for write, name in state_of.items() if name in states)
    for node in scaled:
        is_closed &= node is steps[0] or scaled.issuperset(node.op.carried(node))
        is_closed &= node.exits == int(node in state_of) and node not in draft.hard.bounds
    ties = {node.tie for node in scaled if node.tie}
    is_closed &= all(node in scaled for node in draft.nodes if node.tie in ties)
    return list(readers) if states and starts_at_zero and is_closed else []


def _passes_factors(node: Node, channels: int) -> bool:
    """A ring's rows hold whole frames, so its last axis runs through the channels several times."""
    op = node.op
    if isinstance(op, Reshape):
        return node.shape[-1] % channels == 0 if node.rank else False
    if isinstance(op, Concat):
        return op.axis != node.rank - 1
    if isinstance(op, (Gather, Scatter)) or op == Requantize():
        return True
    return commutes_with_channel_scales(node) and not op.limits

"""Float inputs that stay in float at first: readings too far from zero for 16 bits, and numbers that are cast."""

from collections.abc import Iterator

from armc.core.errors import Refusal
from armc.ir.graph import Node, Scaling
from armc.ops.casts import Cast
from armc.quantization.draft import Draft

# An input's rounding error, in steps of the first layer's result, past which it is most of the model's error.
_TOLERATED_STEPS = 8
_GAIN_OF_16_BITS = 64  # less what having no zero point and leaving headroom take


def protect_inputs(draft: Draft) -> None:
    inputs = (node for method in draft.module.methods for node in method.graph.inputs[: len(method.inputs)])
    for source in (node for node in inputs if node.is_float and node not in draft.hard.stored_as):
        tolerated = _TOLERATED_STEPS if draft.target.core else _TOLERATED_STEPS * _GAIN_OF_16_BITS
        for reader in _first_layers(source):
            if reader.op.pointwise and _error_in_steps(draft, source, reader) > tolerated:
                reason = "its input's features are too far from zero, or too unlike in range, to share one scale"
                _keep_in_float(draft, reader, Refusal(reason, "normalise them in the firmware"))
    for node in draft.nodes:
        if isinstance(node.op, Cast) and node.inputs[0].is_float and node.inputs[0] not in draft.hard.whole:
            reason = "it truncates an input to integers, and a quantized 3 may be 2.98"
            _keep_in_float(draft, node, Refusal(reason, "pass integers in, or call round() first"))


def _first_layers(node: Node) -> Iterator[Node]:
    for user in node.users:
        if user.op.gains is not None:
            yield user
        elif user.op.scaling is Scaling.PICK and user.op.moves_data:
            yield from _first_layers(user)


def _error_in_steps(draft: Draft, source: Node, reader: Node) -> float:
    before, after = draft.seen[source], draft.seen[reader]
    if not (before.is_finite and after.is_finite and after.high > after.low) or source in draft.hard.bounds:
        return 0
    spans = [max(seen.high, 0) - min(seen.low, 0) for seen in (before, after)]
    return float(reader.op.gains.square().mean().sqrt()) * spans[0] / spans[1]


def _keep_in_float(draft: Draft, last: Node, refusal: Refusal) -> None:
    """With the elementwise steps that lead to it."""
    stack, refused = [last], draft.hard.refusals
    while stack:
        node = stack.pop()
        refused.setdefault(node, refusal)
        stack += [x for x in node.inputs if x.is_float and x not in refused and (x.op.pointwise or x.op.moves_data)]

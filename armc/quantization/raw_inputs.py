"""Float inputs that 8 bits would ruin before the model has begun: readings far from zero, and numbers that it casts."""

from collections.abc import Collection, Iterator

from armc.core.dag import Graph
from armc.core.errors import Refusal
from armc.ir.graph import Node, Scaling
from armc.ops.arithmetic import Affine
from armc.ops.casts import Cast
from armc.ops.convolution import Conv
from armc.targets import Target

# An input's rounding error, in steps of the first layer's result, past which it is most of the model's error.
_TOLERATED_STEPS = 8
_GAIN_OF_16_BITS = 64  # less what having no zero point and leaving headroom take


def protect_inputs(graph: Graph[Node], inputs: Collection[Node], target: Target) -> None:
    """After calibration. `inputs` are those that the caller hands over in float."""
    for source in inputs:
        for reader in _first_layers(source):
            steps = _error_in_steps(source, reader)
            if isinstance(reader.op, Affine) and steps > _TOLERATED_STEPS * (1 if target.core else _GAIN_OF_16_BITS):
                reason = "its input's features are too far from zero, or too unlike in range, to share one grid"
                _keep_in_float(reader, Refusal(reason, "normalise them in the firmware"))
            elif steps > _TOLERATED_STEPS:
                source.wide = True
    for node in graph.nodes():
        if isinstance(node.op, Cast) and (source := node.inputs[0]).is_float and not source.is_whole:
            reason = "it truncates an input to integers, and a quantized 3 may be 2.98"
            _keep_in_float(node, Refusal(reason, "pass integers in, or call round() first"))


def _first_layers(node: Node) -> Iterator[Node]:
    for user in node.users:
        if isinstance(user.op, (Affine, Conv)):
            yield user
        elif user.op.scaling is Scaling.PICK and user.op.moves_data:
            yield from _first_layers(user)


def _error_in_steps(source: Node, reader: Node) -> float:
    before, after = source.statistics, reader.statistics
    if not (before and after and before.is_finite and after.is_finite and after.high > after.low) or source.bounds:
        return 0
    gains = reader.op.scale.flatten() if isinstance(reader.op, Affine) else reader.op.weight.flatten(1).norm(dim=1)
    spans = [max(seen.high, 0) - min(seen.low, 0) for seen in (before, after)]
    return float(gains.square().mean().sqrt()) * spans[0] / spans[1]


def _keep_in_float(last: Node, refusal: Refusal) -> None:
    """With the elementwise steps that lead to it."""
    stack = [last]
    while stack:
        node = stack.pop()
        node.refusal = node.refusal or refusal
        stack += [x for x in node.inputs if x.is_float and not x.refusal and (x.op.pointwise or x.op.moves_data)]

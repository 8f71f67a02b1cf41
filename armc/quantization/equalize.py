"""Weight equalization: a quiet channel is made louder in one layer and quieter again in the next.

It then uses more of its tensor's codes, at no cost in cycles. The second layer's weights get coarser in return,
so the strength is chosen by the noise that both would add.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from armc.core.dag import Graph
from armc.ir.graph import Node
from armc.ops.arithmetic import Clamp
from armc.ops.convolution import Conv
from armc.ops.movement import Pad, Slice
from armc.ops.pooling import Pool
from armc.ops.reductions import Reduction
from armc.ops.resizing import Bilinear, Nearest
from armc.ops.views import Reshape

# A channel stays this far under the tensor's range, since a few samples show its own range only roughly.
_MARGIN = 2.0
_MAX_FACTOR = 256.0
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_MIN_GAIN = 1.25
_MIN_VALUES = 64  # of each channel, in calibration


@dataclass(frozen=True)
class Link:
    """A layer, the steps after it that commute with scaling a channel, and the layers that read the last of them."""

    steps: list[Node]

    @property
    def readers(self) -> list[Node]:
        return list(dict.fromkeys(self.steps[-1].users))


def _is_free_layer(node: Node) -> bool:
    return isinstance(node.op, Conv) and node.op.scales is None


def _commutes(node: Node) -> bool:
    op = node.op
    if isinstance(op, Clamp):  # an upper bound too: scaled channels stay under the range, which stays under it
        return op.low in (0, -math.inf) and op.high > 0
    if isinstance(op, (Pad, Slice)):
        return op.axis != node.rank - 1
    if isinstance(op, Reduction):
        return node.rank - 1 not in op.axes
    return isinstance(op, (Pool, Nearest, Bilinear)) or (
        isinstance(op, Reshape) and node.shape[-1:] == node.inputs[0].shape[-1:]
    )


def find_links(graph: Graph[Node]) -> list[Link]:
    links = []
    for node in filter(_is_free_layer, graph.nodes()):
        steps = [node]
        while steps[-1].is_private and _commutes(steps[-1].users[0]):
            steps.append(steps[-1].users[0])
        is_plain = not any(step.has_hints or step.tie or step.exits for step in steps)
        if is_plain and all(map(_is_free_layer, steps[-1].users)):
            links.append(Link(steps))
    return links


def measured_step(link: Link) -> Node:
    """The first tensor that is stored: the layer's result, after any clamp that is fused into it."""
    return link.steps[1] if len(link.steps) > 1 and isinstance(link.steps[1].op, Clamp) else link.steps[0]


def equalize(link: Link) -> bool:
    """Whether it changed the weights."""
    producer, seen = link.steps[0], measured_step(link).statistics
    if not seen or not seen.is_finite or not seen.channels or seen.channels.count < _MIN_VALUES:
        return False
    channels, (low, high) = seen.channels, seen.range
    ceiling = min([high, *(step.op.high for step in link.steps if isinstance(step.op, Clamp))])
    if ceiling <= 0 or ceiling == low:
        return False
    below = torch.where(channels.low < 0, low / channels.low, math.inf)
    room = (torch.minimum(ceiling / channels.high.clamp(min=0), below) / _MARGIN).nan_to_num(1, 1).clamp(1, _MAX_FACTOR)
    step = (high - min(low, 0)) / 255

    def noises(factors: Tensor) -> tuple[float, float]:
        """What the readers' results get from rounding this tensor, and from rounding their own weights."""
        of_tensor = of_weights = 0.0
        for layer in (reader.op for reader in link.readers):
            weight = layer.weight / layer.per_input(factors)
            of_tensor += float(weight.square().sum()) * step**2
            loudness = layer.per_input(channels.variance * factors**2).sum((1, 2, 3)) * math.prod(weight.shape[1:3])
            of_weights += float(((weight.abs().amax((1, 2, 3)) / 127) ** 2 * loudness).sum())
        return of_tensor, of_weights

    if float(room.log().mean()) < 0.1:
        return False
    plain = noises(torch.ones_like(room))
    best, factors = min(
        ((noises(room**strength), room**strength) for strength in _STRENGTHS), key=lambda pair: sum(pair[0])
    )
    if sum(best) * _MIN_GAIN > sum(plain):
        return False
    producer.op = producer.op.then_affine(factors)
    for reader in link.readers:
        reader.op = reader.op.after_scale(1 / factors)
        reader.blamed_on = producer if best[1] > 2 * plain[1] else None
    return True

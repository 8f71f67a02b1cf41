"""Weight equalization: a quiet channel is made louder in one layer and quieter again in the next.

It then uses more of its tensor's range, at no cost in cycles. The second layer's weights get coarser in return,
so the strength is chosen by the noise that both would add.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from armc.ir.graph import Node
from armc.ir.interfaces import commutes_with_channel_scales, keeps_channels_apart
from armc.ir.module import Module
from armc.ops.convolution import Conv
from armc.quantization.draft import Draft
from armc.quantization.kept_frames import readers_beyond_state
from armc.quantization.observers import Observations, Observer

# A channel stays this far under the tensor's range, since a few samples show its own range only roughly.
_MARGIN = 2.0
_QUIET = 4  # times under the deviation of the input's largest feature
_DEVIATIONS = 2  # that a channel reaches, before the margin
_MAX_FACTOR = 256.0
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_MIN_GAIN = 1.25
_MIN_VALUES = 64  # of each channel, in calibration


@dataclass(frozen=True)
class Link:
    """A layer, the steps after it that commute with scaling a channel, and the layers that read the last of them."""

    steps: list[Node]
    readers: list[Node]


def find_links(draft: Draft) -> list[Link]:
    links = []
    for node in (node for node in draft.nodes if node.op.has_free_weights):
        steps = [node]
        while steps[-1].is_private and commutes_with_channel_scales(steps[-1].users[0]):
            steps.append(steps[-1].users[0])
        is_plain = not any(draft.has_hints(step) or step.tie or step.exits for step in steps)
        readers = [reader.op for reader in steps[-1].users]
        if is_plain and all(reader.has_free_weights and reader.coarse_steps is None for reader in readers):
            links.append(Link(steps, list(dict.fromkeys(steps[-1].users))))
        elif draft.module.methods[0].stream:  # state that the model itself has keeps its values
            later_readers = readers_beyond_state(draft, steps)
            if later_readers:
                links.append(Link(steps, later_readers))
    return links


def measured_step(link: Link) -> Node:
    """The first tensor that is stored: the layer's result, after any clamp that is fused into it."""
    return link.steps[1] if len(link.steps) > 1 and link.steps[1].op.limits else link.steps[0]


def equalized(module: Module, links: Sequence[Link], seen: Observations) -> tuple[Module, dict[str, str]]:
    """A new module if any link gains; and for each layer whose weights get much coarser, the layer to blame."""
    layers: dict[Node, Conv] = {}
    changed, coarsened_by = set[str](), dict[str, str]()
    dormant = _dormant_variances(module, seen)
    for link in links:
        readers = [layers.get(reader, reader.op) for reader in link.readers]
        found = _factors(link, readers, seen[measured_step(link)], dormant.get(link.steps[0]))
        if found:
            producer, (factors, is_costly) = link.steps[0], found
            changed.add(producer.name)
            layers[producer] = layers.get(producer, producer.op).then_affine(factors)
            for reader, layer in zip(link.readers, readers, strict=True):
                layers[reader] = layer.after_scale(1 / factors)
                if is_costly:
                    coarsened_by[reader.name] = producer.name
    if not changed:
        return module, {}
    module = module.copy(lambda node, inputs: node.twin(inputs, layers.get(node)))
    for method in module.methods:
        method.rewrites[:0] = ["weight equalization" for node in method.graph.nodes() if node.name in changed]
    return module.freeze(), coarsened_by


def first_operands(module: Module) -> set[Node]:
    """What the first layers read: the inputs, perhaps moved."""
    return {node.inputs[0] for node in module.nodes() if node.op.has_free_weights and not node.inputs[0].unmoved.inputs}


def _dormant_variances(module: Module, seen: Observations) -> dict[Node, Tensor]:
    """For each channel: how much more it would vary if the input's quiet features grew as large as its others.

    The input's own scale allows that, so equalization must leave room for it.
    """
    dormant: dict[Node, Tensor] = {}
    for node in first_operands(module):
        channels = seen[node].channels
        if channels and seen[node].is_finite:
            largest = channels.variance.max()
            dormant[node] = largest * (channels.variance * _QUIET**2 < largest)
    for node in module.nodes():
        sources = [dormant[x] for x in node.inputs if x in dormant]
        if not sources or node in dormant:
            continue
        if node.op.has_free_weights:
            dormant[node] = (node.op.weight.square() * node.op.per_input(sources[0])).sum((1, 2, 3))
        elif keeps_channels_apart(node):
            dormant[node] = sources[0]
    return dormant


def _factors(link: Link, readers: Sequence[Conv], seen: Observer, dormant: Tensor | None) -> tuple[Tensor, bool] | None:
    """For each channel, if they pay; and whether they more than double the noise of the readers' weights."""
    if not seen.is_finite or not seen.channels or seen.channels.count < _MIN_VALUES:
        return None
    channels, (low, high) = seen.channels, seen.range
    ceiling = min([high, *(step.op.limits[1] for step in link.steps if step.op.limits)])
    if ceiling <= 0 or ceiling == low:
        return None
    extra = _DEVIATIONS * dormant.sqrt() if dormant is not None else torch.zeros(())
    lowest = channels.low - extra if low < 0 else channels.low
    below = torch.where(lowest < 0, low / lowest, math.inf)
    above = ceiling / (channels.high.clamp(min=0) + extra)
    margin = _MARGIN * channels.doubt
    room = (torch.minimum(above, below) / margin).nan_to_num(1, 1).clamp(1, _MAX_FACTOR)
    step = (high - min(low, 0)) / 255

    def noises(factors: Tensor) -> tuple[float, float]:
        """What the readers' results get from rounding this tensor, and from rounding their own weights."""
        of_tensor = of_weights = 0.0
        for layer in readers:
            weight = layer.weight / layer.per_input(factors)
            of_tensor += float(weight.square().sum()) * step**2
            loudness = layer.per_input(channels.variance * factors**2).sum((1, 2, 3)) * math.prod(weight.shape[1:3])
            of_weights += float(((weight.abs().amax((1, 2, 3)) / 127) ** 2 * loudness).sum())
        return of_tensor, of_weights

    if float(room.log().mean()) < 0.1:
        return None
    plain = noises(torch.ones_like(room))
    best, factors = min(
        ((noises(room**strength), room**strength) for strength in _STRENGTHS), key=lambda pair: sum(pair[0])
    )
    return None if sum(best) * _MIN_GAIN > sum(plain) else (factors, best[1] > 2 * plain[1])

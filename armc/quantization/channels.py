"""Surgery that takes channels out of a layer, and out of everything between it and the layers that read them."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from armc.ir.graph import Node
from armc.ir.interfaces import keeps_channels_apart
from armc.ir.module import Module
from armc.quantization.calibration import Calibration


@dataclass(frozen=True)
class ChannelLink:
    """An ungrouped layer, the steps after it that keep its channels apart, and the ungrouped layers that read them."""

    steps: tuple[Node, ...]  # from the layer on

    @property
    def name(self) -> str:
        return self.steps[0].name

    @property
    def width(self) -> int:
        return self.steps[0].shape[-1]

    @property
    def readers(self) -> list[Node]:
        return self.steps[-1].users


# By a link's name: the indices of the channels that stay, and for each of its channels a value as the readers see it.
Kept = Mapping[str, Tensor]
StandIns = Mapping[str, Tensor]


def mixes_channels(node: Node) -> bool:
    return node.op.has_free_weights and node.op.groups == 1


def channel_links(module: Module) -> list[ChannelLink]:
    """In the order in which they run."""
    links = []
    for layer in filter(mixes_channels, module.nodes()):
        steps = [layer]
        while steps[-1].is_private and keeps_channels_apart(steps[-1].users[0]):
            steps.append(steps[-1].users[0])
        if all(map(mixes_channels, steps[-1].users)) and not any(step.exits or step.tie for step in steps):
            links.append(ChannelLink(tuple(steps)))
    return links


def with_channels(module: Module, kept: Kept, stand_ins: StandIns) -> Module:
    """A new module, with the same names. The stand-ins of the channels that go are folded into the readers' biases."""
    ops: dict[Node, Any] = {}
    channels: dict[Node, Tensor] = {}
    for link in (link for link in channel_links(module) if link.name in kept):
        for step in link.steps:
            ops[step], channels[step] = ops.get(step, step.op).with_channels(kept[link.name]), kept[link.name]
        for reader in link.readers:
            ops[reader] = reader.op.with_inputs(kept[link.name], stand_ins[link.name])

    def remake(node: Node, inputs: list[Node]) -> Node:
        twin = node.twin(inputs, ops.get(node))
        twin.example = node.example[..., channels[node]] if node in channels else node.example
        return twin

    return module.copy(remake).freeze()


def narrowed(calibration: Calibration, kept: Kept) -> Calibration:
    """Each channel that goes is replaced by its mean. No sample runs again, so each tensor keeps its range."""
    links = [link for link in channel_links(calibration.module) if link.name in kept]
    seen = {node.name: observer for node, observer in calibration.seen.items()}
    means = {}
    for link in links:
        last = seen[link.steps[-1].name].channels
        if last:
            means[link.name] = last.mean
        for step in link.steps:
            channels = seen[step.name].channels
            if channels:
                seen[step.name] = copy.copy(seen[step.name])
                seen[step.name].channels = channels.only(kept[link.name])
    module = with_channels(calibration.module, kept, means)
    return replace(calibration, module=module, seen={node: seen[node.name] for node in module.nodes()})

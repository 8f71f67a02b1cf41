"""Finds the channels that provably do nothing: dead, constant or unread, whatever the quantized tensors hold.

The proof is interval arithmetic from the ends of each tensor's range. Being small in calibration proves nothing.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from armc.ir.graph import Node
from armc.options import Options
from armc.quantization.calibration import Calibration
from armc.quantization.channels import ChannelLink, Kept, channel_links, narrowed
from armc.quantization.planning import Plan, plan
from armc.quantization.weights import applications

# All that a layer no longer reads moves none of its results by more than this share of a step.
TOLERANCE = 1 / 8
# The NPU and CMSIS-NN work on blocks of channels, and an odd count is no faster.
_BLOCK = 8

Ranges = dict[Node, tuple[Tensor, Tensor]]


def without_idle_channels(calibration: Calibration, options: Options) -> tuple[Calibration, Plan]:
    planned = plan(calibration, options)
    kept = working_channels(calibration, planned)
    if not kept:
        return calibration, planned
    calibration = with_only(calibration, kept)
    return calibration, plan(calibration, options)


def with_only(calibration: Calibration, working: Kept) -> Calibration:
    calibration = narrowed(calibration, working)
    for method in calibration.module.methods:
        method.rewrites += ["idle channels removed" for node in method.graph.nodes() if node.name in working]
    return calibration


def working_channels(calibration: Calibration, planned: Plan) -> Kept:
    links = [link for link in channel_links(planned.module) if link.width > _BLOCK and _is_quantized(link, planned)]
    ranges = _ranges(links, planned)
    kept: dict[str, Tensor] = {}
    repeated: Collection[Node] | None = None
    for link in reversed(links):  # what only an idle channel reads is idle too
        channels = calibration.seen[link.steps[-1]].channels
        assert channels
        effects = torch.cat(
            [
                _effects(reader, *ranges[link.steps[-1]], channels.mean)[kept.get(reader.name, slice(None))]
                / planned.tensors[reader].qparams.scale
                for reader in link.readers
            ]
        ).nan_to_num(torch.inf)
        order = effects.amax(0).argsort(stable=True)
        idle = int((effects[:, order].cumsum(1).amax(0) <= TOLERANCE).sum())
        count = max(link.width - idle + (idle - link.width) % _BLOCK, _BLOCK)
        if count < link.width:
            # A layer that is applied many times is stored once, which it no longer is if one application changes.
            repeated = _repeated(planned) if repeated is None else repeated
            if not any(node in repeated for node in (*link.steps, *link.readers)):
                kept[link.name] = order[-count:].sort().values
    return kept


def _is_quantized(link: ChannelLink, planned: Plan) -> bool:
    tensors = [planned.tensors[node] for node in (*link.steps[0].inputs, *link.steps, *link.readers)]
    return all(each.qparams.is_narrow and not (each.refusal or each.is_mask or each.is_whole) for each in tensors)


def _repeated(planned: Plan) -> set[Node]:
    return {node for alike in applications(list(planned.layers)) if len(alike) > 1 for node in alike}


def _ranges(links: list[ChannelLink], planned: Plan) -> Ranges:
    ranges: Ranges = {}
    for link in links:
        (source,) = link.steps[0].inputs
        low, high = ranges.get(source) or (
            torch.full(source.shape[-1:], end) for end in planned.tensors[source].qparams.bounds
        )
        for step in link.steps:
            ends = step.op.channel_ranges(step, low, high)
            low, high = (end.clamp(*planned.tensors[step].qparams.bounds) for end in ends)
            ranges[step] = low, high
    return ranges


def _effects(reader: Node, low: Tensor, high: Tensor, stand_ins: Tensor) -> Tensor:
    """For each of a layer's outputs and inputs: the most that the output moves if the stand-in replaces the input."""
    if reader.op.reads_padding:
        low, high = low.clamp(max=0), high.clamp(min=0)
    gains: Tensor = reader.op.weight.abs().sum((1, 2))
    return gains * torch.maximum(high - stand_ins, stand_ins - low)

"""Rounds each layer's weights, and takes the mean of the rounding error out of its bias."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

import torch

from armc.core.qparams import QParams
from armc.ir.graph import Node
from armc.ops.convolution import Conv, ConvTranspose, Linear
from armc.ops.kernels import weight_scales
from armc.quantization.draft import Draft
from armc.quantization.observers import Observer

# CMSIS-NN's linear kernel has one scale. Past this spread between channels, a 1x1 convolution is used instead.
_MAX_SPREAD_FOR_ONE_SCALE = 2.0


def rounded_layers(
    draft: Draft, qparams: Mapping[Node, QParams], asked_steps: Mapping[str, torch.Tensor]
) -> dict[Node, Conv]:
    layers = {}
    for alike in applications([node for node in draft.nodes if isinstance(node.op, Conv)]):
        mean_input = _mean_input([draft.seen[node.inputs[0]] for node in alike])
        if not draft.powers.isdisjoint(alike):  # a loud frame's error would swamp a quiet frame
            mean_input = None
        for node in alike:
            if node.op.scales is not None:
                layers[node] = node.op
            elif node in draft.hard.whole:
                layers[node] = replace(node.op, scales=torch.ones(len(node.op.weight)))
            else:
                steps = finest_steps(node.op, qparams[node.inputs[0]], prefer_one_scale=bool(draft.target.core))
                layers[node] = _rounded(node, torch.maximum(steps, asked_steps.get(node.name, steps)), mean_input)
    return layers


def applications(nodes: list[Node]) -> list[list[Node]]:
    """A layer that is applied many times is rounded alike each time, so that it is stored once."""
    uses = defaultdict[Hashable, list[Node]](list)
    for node in nodes:
        digest = hashlib.sha1(node.op.weight.contiguous().numpy()).digest()
        uses[digest, node.op.weight.shape, node.op.bias.numpy().tobytes(), node.inputs[0].shape[-1]].append(node)
    return list(uses.values())


def finest_steps(layer: Conv, x: QParams, *, prefer_one_scale: bool) -> torch.Tensor:
    steps = torch.from_numpy(weight_scales(layer.weight.numpy(), layer.bias.numpy(), x)).float()
    if layer.coarse_steps is not None:
        return torch.maximum(steps, layer.coarse_steps)
    if prefer_one_scale and isinstance(layer, Linear) and steps.max() <= _MAX_SPREAD_FOR_ONE_SCALE * steps.min():
        return steps.max().expand(len(steps))
    return steps


def _mean_input(observed: list[Observer]) -> torch.Tensor | None:
    channels = [seen.channels for seen in observed if seen.channels and seen.is_finite]
    return (
        torch.stack([each.sums for each in channels]).sum(0) / max(sum(each.count for each in channels), 1)
        if channels
        else None
    )


def _rounded(node: Node, scales: torch.Tensor, mean_input: torch.Tensor | None) -> Conv:
    layer: Conv = node.op
    steps = scales.reshape(-1, 1, 1, 1)
    weight = (layer.weight / steps).round_().mul_(steps)
    bias = layer.bias
    if mean_input is not None and not isinstance(layer, ConvTranspose):
        bias = bias - ((weight - layer.weight) * layer.per_input(mean_input) * _inside(node)).sum((1, 2, 3))
    return replace(layer, weight=weight, bias=bias, scales=scales)


def _inside(node: Node) -> torch.Tensor | float:
    """For each tap, the share of its reads that fall on the picture and not on the padding."""
    window, shares = node.op.window, []
    if not any(window.pad):
        return 1.0
    for axis in (0, 1):
        taps = torch.arange(node.op.weight.shape[1 + axis])[:, None] * window.dilation[axis]
        reads = taps + torch.arange(node.shape[1 + axis]) * window.stride[axis] - window.pad[2 * axis]
        shares.append(((reads >= 0) & (reads < node.inputs[0].shape[1 + axis])).float().mean(1))
    return torch.outer(*shares)[..., None]


def outlier_ratio(layer: Conv) -> float:
    """Of the largest weight to the largest in the other channels. A wide layer may have a few such channels."""
    sizes = layer.weight.abs().flatten(1)
    peaks = (sizes.amax(1) if len(sizes) > 1 else sizes[0]).sort(descending=True).values
    others = float(peaks[min(1 + len(peaks) // 32, len(peaks) - 1)])
    return float(peaks[0]) / others if others else 1.0

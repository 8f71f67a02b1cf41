"""Rounds each layer's weights, and takes the mean of the rounding error out of its bias."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace

import torch

from armc.ir.graph import Node
from armc.ops.convolution import Conv, ConvTranspose, Linear
from armc.ops.kernels import weight_scales

# CMSIS-NN's linear kernel has one scale. Past this spread between channels, a 1x1 convolution is used instead.
_MAX_SPREAD_FOR_ONE_SCALE = 2.0


def rounded_layers(nodes: Iterable[Node], *, prefer_one_scale: bool) -> dict[Node, Conv]:
    """A layer that is applied many times gets one correction for all of them, so that it is stored once."""
    uses = defaultdict[Hashable, list[Node]](list)
    for node in nodes:
        digest = hashlib.sha1(node.op.weight.contiguous().numpy()).digest()
        uses[digest, node.op.bias.numpy().tobytes(), node.inputs[0].shape[-1]].append(node)
    return {node: _rounded(node, _mean_input(alike), prefer_one_scale) for alike in uses.values() for node in alike}


def _mean_input(nodes: list[Node]) -> torch.Tensor | None:
    observed = (node.inputs[0].statistics for node in nodes)
    channels = [seen.channels for seen in observed if seen and seen.channels and seen.is_finite]
    return (
        torch.stack([each.sums for each in channels]).sum(0) / max(sum(each.count for each in channels), 1)
        if channels
        else None
    )


def _rounded(node: Node, mean_input: torch.Tensor | None, prefer_one_scale: bool) -> Conv:
    layer, source = node.op, node.inputs[0]
    assert isinstance(layer, Conv)
    if layer.scales is not None:
        return layer
    if node.is_whole:
        return replace(layer, scales=torch.ones(len(layer.weight)))
    scales = torch.from_numpy(weight_scales(layer.weight.numpy(), layer.bias.numpy(), source.qparams)).float()
    if prefer_one_scale and isinstance(layer, Linear) and scales.max() <= _MAX_SPREAD_FOR_ONE_SCALE * scales.min():
        scales = scales.max().expand(len(scales))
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

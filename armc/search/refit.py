"""A plan's layers, fitted one after the other so that the quantized network gives what the float one does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from armc.ir.graph import Node
from armc.ops.convolution import Conv
from armc.quantization.planning import Plan
from armc.quantization.simulator import Simulator
from armc.quantization.weights import finest_steps
from armc.search.aims import Aim, grouped
from armc.search.compensation import Factored, Moments, two_of_four
from armc.search.fitting_set import FittingSet
from armc.targets import Target


@dataclass(frozen=True)
class LayerWish:
    """What one layer is to become."""

    aim: Aim
    channels: Tensor  # the float layer's that it still has
    steps: Tensor  # for each of them; a finer one than int8 allows is passed over
    is_sparse: bool

    @staticmethod
    def finest(aim: Aim) -> "LayerWish":
        width = aim.layer.shape[-1]
        return LayerWish(aim, torch.arange(width), torch.zeros(width), is_sparse=False)


def refitted(plan: Plan, wishes: Mapping[str, LayerWish], fitting: FittingSet, target: Target) -> Plan:
    layers, by_name = dict(plan.layers), {node.name: node for node in plan.layers}
    simulator = Simulator(plan, target, layers=layers)
    pending = dict(wishes)

    def step(node: Node, operands: list[Tensor]) -> Tensor:
        wish = pending.pop(node.name, None)
        if wish and not plan.tensors[node].refusal:
            layer, uses = node.op, [by_name[each.name] for each in wish.aim.nodes]
            if wish.aim.is_plain:
                patches = layer.patches(simulator.operands(node, operands)[0], wish.aim.rows)
                moments = Moments.of(patches, wish.aim.effective_rows)
                factored = Factored(moments)
                layer = _least_squares(layer, patches, wish.aim.results[:, wish.channels], moments, factored)
            else:
                moments, factored = wish.aim.moments, Factored(wish.aim.moments)
            scales = (plan.tensors[use.inputs[0]].qparams for use in uses)
            finest = torch.stack([finest_steps(layer, x, prefer_one_scale=bool(target.core)) for x in scales]).amax(0)
            layer = rounded(layer, finest, wish, moments, factored)
            layers.update(
                {use: replace(use.op, weight=layer.weight, bias=layer.bias, scales=layer.scales) for use in uses}
            )
        return simulator(node, operands)

    fitting.run(plan.module, step)
    return replace(plan, layers=layers)


def _least_squares(layer: Conv, patches: Tensor, results: Tensor, moments: Moments, factored: Factored) -> Conv:
    """The damping keeps the weights near what they were, where the rows say little."""
    weight, wanted = grouped(layer.weight, layer.groups), results.T.unflatten(0, (layer.groups, -1))
    misses = wanted - weight @ patches.mT
    weight = weight + factored.solved((misses - misses.mean(2, keepdim=True)) @ patches / patches.shape[1])
    bias = wanted.mean(2) - (weight * moments.mean).sum(2)
    return replace(layer, weight=weight.reshape(layer.weight.shape), bias=bias.flatten())


def rounded(layer: Conv, finest: Tensor, wish: LayerWish, moments: Moments, factored: Factored) -> Conv:
    weight, steps = grouped(layer.weight, layer.groups), torch.maximum(finest, wish.steps)
    wanted, kept = two_of_four(weight, moments) if wish.is_sparse else (weight, None)
    steps = torch.maximum(steps, wanted.abs().amax(2).flatten() / 127)
    result = factored.rounded(wanted, grouped(steps, layer.groups), kept, is_coarse=bool((wish.steps > finest).any()))
    bias = layer.bias - ((result - weight) * moments.mean).sum(2).flatten()
    return replace(layer, weight=result.reshape(layer.weight.shape), bias=bias, scales=steps)

"""Compensated rounding at the finest steps: each weight makes up for the errors of those before it."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from armc.data.samples import Samples
from armc.ir.graph import Node
from armc.ops.convolution import Conv
from armc.quantization.planning import Plan
from armc.search.aims import Aim, find_aims
from armc.search.compensation import Factored
from armc.search.fitting_set import FittingSet
from armc.search.refit import LayerWish, rounded

_ROWS_OF_A_LAYER = 4096
REMAINING_NOISE = 0.3  # of that of rounding each weight to the nearest, in a typical trained network


class CompensatedRounding:
    """It goes by what each layer reads in the float model, so one serves all the plans of a module."""

    def __init__(self, aims: Mapping[str, Aim]) -> None:
        self._aims = aims
        self._rounded: dict[tuple[str, bytes], Conv] = {}

    def __call__(self, plan: Plan) -> Plan:
        layers = dict(plan.layers)
        for aim in (aim for aim in self._aims.values() if may_change(aim, plan)):
            layer = self._layer(aim, plan)
            for node in aim.nodes:
                layers[node] = replace(node.op, weight=layer.weight, bias=layer.bias, scales=layer.scales)
        return replace(plan, layers=layers)

    def _layer(self, aim: Aim, plan: Plan) -> Conv:
        steps = torch.stack([torch.as_tensor(plan.layers[node].scales) for node in aim.nodes]).amax(0)
        key = aim.layer.name, steps.numpy().tobytes()
        if key not in self._rounded:
            self._rounded[key] = rounded(aim.layer.op, steps, LayerWish.finest(aim), aim.moments, Factored(aim.moments))
        return self._rounded[key]


def brief_aims(plan: Plan, samples: Samples) -> tuple[dict[str, Aim], FittingSet]:
    """From fewer rows than --minimize takes, since a default build must be quick."""
    fitting = FittingSet(plan.module, samples, is_brief=True)
    return find_aims(plan, fitting, _ROWS_OF_A_LAYER), fitting


def may_be_rounded_anew(node: Node, plan: Plan) -> bool:
    """Not the weights that the user made coarse, nor a filter bank's on a 32-bit power, which must stay positive."""
    return node.op.coarse_steps is None and plan.tensors[node.inputs[0]].qparams.is_narrow


def may_change(aim: Aim, plan: Plan) -> bool:
    return all(may_be_rounded_anew(node, plan) for node in aim.nodes)

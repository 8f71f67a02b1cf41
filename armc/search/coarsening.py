"""Weights no finer than the outputs can show. Vela compresses coarser ones better, which saves flash and waits for it.

Doubling a channel's step saves a bit of each of its weights, and makes their noise four times as large. For the most
bits, every weight therefore ends up with about the same share of the noise. Vela's encoder strays from that by half a
bit, as it switches between its codes, so it is asked about each layer. No weight is fitted to the samples.
"""

import bisect
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from ethosu import mlw_codec
from torch import Tensor

from armc.ir.graph import Node
from armc.quantization.noise import Shares
from armc.quantization.planning import Plan
from armc.quantization.weights import applications
from armc.search.rounding import may_be_rounded_anew

_COARSEST = 8  # times the finest step, however little the samples show of a layer
_STEPS_AN_OCTAVE = 4  # so that the last bits of a sum change no step
_LEVELS = [2.0 ** (exponent / _STEPS_AN_OCTAVE) for exponent in range(-240, 0)]  # of a weight's or a byte's noise
_NEARBY = [0, *(2.0 ** (exponent / 2) for exponent in range(-3, 6))]  # times the common level. Zero changes nothing.
_MOST_ENCODED = 4096  # of a layer's weights


@dataclass(frozen=True)
class _Choice:
    steps: Tensor
    added_noise: float
    stored_bytes: float


@dataclass(frozen=True)
class _Layer:
    uses: list[Node]
    steps: Tensor  # the finest, for each channel
    noises: Tensor  # that each channel's weights cause with those steps
    weights_of_a_channel: int

    def factors(self, level: float) -> Tensor:
        wanted = (level * self.weights_of_a_channel / self.noises).sqrt().clamp(1, _COARSEST)
        return 2 ** ((wanted.log2() * _STEPS_AN_OCTAVE).floor() / _STEPS_AN_OCTAVE)

    def added_noise(self, level: float) -> float:
        return float((self.noises * (self.factors(level).square() - 1)).sum())

    @functools.cached_property
    def _sample(self) -> tuple[Tensor, Tensor]:
        """An even spread of its weights, and the channel of each."""
        weights = self.uses[0].op.weight.flatten()
        places = torch.linspace(0, len(weights) - 1, min(len(weights), _MOST_ENCODED), dtype=torch.float64).long()
        return weights[places], places // self.weights_of_a_channel

    def choice(self, level: float) -> _Choice:
        weights, channels = self._sample
        steps = (self.steps * self.factors(level)).float()
        codes = (weights / steps[channels]).round().clamp(-127, 127)
        stored_bytes = len(mlw_codec.encode(codes.int().tolist())) * self.uses[0].op.weight.numel() / len(weights)
        return _Choice(steps, self.added_noise(level), stored_bytes)


@dataclass(frozen=True)
class Coarsening:
    steps: dict[str, Tensor]  # for `Overrides.weight_steps`
    saved_bytes: float


def weight_count(plan: Plan) -> int:
    """Of those that may be coarser."""
    free = [node for node in plan.layers if _may_be_coarser(node, plan)]
    return sum(uses[0].op.weight.numel() for uses in applications(free))


def _may_be_coarser(node: Node, plan: Plan) -> bool:
    tensor = plan.tensors[node]
    return node.op.has_free_weights and not tensor.refusal and not tensor.is_whole and may_be_rounded_anew(node, plan)


def coarsening(plan: Plan, shares: Shares, spare_noise: float) -> Coarsening:
    """The steps that save most, for this much more noise on the outputs."""
    layers = _layers(plan, shares)
    level = _highest_within(spare_noise, lambda level: sum(layer.added_noise(level) for layer in layers))
    menus = [[layer.choice(level * times) for times in _NEARBY] for layer in layers]

    def best_at(noise_for_a_byte: float) -> list[_Choice]:
        return [min(menu, key=lambda each: each.added_noise + noise_for_a_byte * each.stored_bytes) for menu in menus]

    chosen = best_at(_highest_within(spare_noise, lambda price: sum(each.added_noise for each in best_at(price))))
    steps = {node.name: choice.steps for layer, choice in zip(layers, chosen, strict=True) for node in layer.uses}
    saved = sum(menu[0].stored_bytes - choice.stored_bytes for menu, choice in zip(menus, chosen, strict=True))
    return Coarsening(steps, saved)


def _highest_within(spare_noise: float, noise_at: Callable[[float], float]) -> float:
    return _LEVELS[max(bisect.bisect_left(_LEVELS, spare_noise, key=noise_at) - 1, 0)]


def _layers(plan: Plan, shares: Shares) -> list[_Layer]:
    layers = []
    for uses in applications(list(plan.layers)):
        if not all(_may_be_coarser(node, plan) and node.name in shares.weights for node in uses):
            continue
        steps = torch.stack([torch.as_tensor(plan.layers[node].scales) for node in uses]).amax(0).double()
        noises = torch.stack([shares.weights[node.name] for node in uses]).sum(0).double()
        # A channel that these samples leave idle may work on others, so none counts for less than its layer's mean.
        mean_sensitivity = float(noises.sum() / steps.square().sum())
        if 0 < mean_sensitivity < math.inf:
            noises = torch.maximum(noises, mean_sensitivity * steps.square())
            layers.append(_Layer(uses, steps, noises, uses[0].op.weight[0].numel()))
    return layers

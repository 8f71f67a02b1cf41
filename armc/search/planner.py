"""From a recipe to a quantization plan, on the samples that are set aside for fitting."""

import functools
import itertools
from collections.abc import Container
from dataclasses import replace

import torch
from torch import Tensor

from armc.core.errors import ArmcError, Refusal, did_you_mean
from armc.data.samples import Samples
from armc.ir.graph import Node
from armc.ir.module import Module
from armc.options import Options
from armc.quantization.calibration import Calibration, calibrate
from armc.quantization.channel_groups import find_chains, in_groups, ranges_of
from armc.quantization.channels import ChannelLink, channel_links, narrowed
from armc.quantization.draft import Overrides
from armc.quantization.idle_channels import with_only, working_channels
from armc.quantization.noise import NoiseMeter, Shares
from armc.quantization.planning import Plan, plan
from armc.search import worth
from armc.search.aims import Aim, find_aims
from armc.search.fitting_set import FittingSet
from armc.search.grouping import worthwhile_groups
from armc.search.recipe import LayerRecipe, Recipe
from armc.search.refit import LayerWish, refitted
from armc.search.rounding import CompensatedRounding
from armc.search.sensitivity import Sensitivity, sensitivities

_ON_CPU = Refusal("the limit on accuracy is out of reach with it quantized", "lower the limit")
_KEPT_PLANS = 3


class Planner:
    def __init__(
        self,
        module: Module,
        samples: Samples,
        options: Options,
        unjudged: Container[str] = (),
        groups: dict[str, list[int]] | None = None,
    ) -> None:
        """The weights of `unjudged` layers stay as they are. `groups` are by default those that pay."""
        self.unjudged = unjudged
        self.samples, self.options, self.target = samples, options, options.resolved_target
        try:
            whole = calibrate(module, samples, options)
        except ArmcError as error:
            raise ArmcError(f"{error}. --minimize and --plan calibrate on half of the samples.") from error
        self._working = working_channels(whole, plan(whole, options))
        self.calibration = with_only(whole, self._working)
        self.untraded = plan(self.calibration, options)
        self.groups = self._worthwhile_groups() if groups is None else self._checked(groups)
        if self.groups:
            self.calibration = in_groups(self.calibration, self.groups, samples)
            self.untraded = plan(self.calibration, options)
        self.module = self.calibration.module
        self.nodes = {node.name: node for node in self.module.nodes()}
        self._plans: dict[str, Plan] = {}

    def _worthwhile_groups(self) -> dict[str, list[int]]:
        if not find_chains(self.calibration.module) or self.meter.total(self.untraded).most < worth.SOUND:
            return {}
        shares = self.meter.shares(self.untraded)
        return worthwhile_groups(self.calibration, self.untraded, shares, len(self.samples), self.options)

    def _checked(self, groups: dict[str, list[int]]) -> dict[str, list[int]]:
        chains = {chain.name: chain for chain in find_chains(self.calibration.module)}
        for name, cuts in groups.items():
            if name not in chains or ranges_of(chains[name], self.calibration) is None:
                raise ArmcError(f"{self.options.plan}: {name} cannot run in groups.{did_you_mean(name, chains)}")
            width = chains[name].table.shape[-1]
            if not cuts or any(start >= stop for start, stop in itertools.pairwise((0, *cuts, width))):
                raise ArmcError(f"{self.options.plan}: the cuts of {name} must rise from 1 to {width - 1} at the most")
        return groups

    @functools.cached_property
    def meter(self) -> NoiseMeter:
        return NoiseMeter(self.calibration.module, self.samples, self.target)

    @functools.cached_property
    def shares(self) -> Shares:
        return self.meter.shares(self.untraded)

    @functools.cached_property
    def fitting(self) -> FittingSet:
        return FittingSet(self.module, self.samples)

    @functools.cached_property
    def aims(self) -> dict[str, Aim]:
        found = find_aims(self.untraded, self.fitting)
        return {name: aim for name, aim in found.items() if name not in self.unjudged}

    @functools.cached_property
    def sensitivities(self) -> dict[str, Sensitivity]:
        return sensitivities(self.module, self.aims, self.fitting)

    @functools.cached_property
    def links(self) -> dict[str, ChannelLink]:
        """Those that can lose channels: all their layers are fitted by least squares."""

        def is_fitted(node: Node) -> bool:
            return node.name in self.aims and self.aims[node.name].is_plain

        return {
            link.name: link
            for link in channel_links(self.module)
            if all(is_fitted(node) for node in (*link.steps, *link.readers) if node.op.has_free_weights)
        }

    def channels_of(self, name: str) -> Tensor:
        """The number that each channel of a layer has in the user's model."""
        return self._working.get(name, torch.arange(self.nodes[name].shape[-1]))

    def can_be_sparse(self, name: str) -> bool:
        layer = self.aims[name].layer.op
        return (
            bool(self.target.npu and self.target.npu.has_sparsity)
            and layer.groups == 1
            and layer.weight.shape[3] % 4 == 0
        )

    def __call__(self, recipe: Recipe) -> Plan:
        key = recipe.numerics
        if key not in self._plans:
            self._plans = dict(list(self._plans.items())[1 - _KEPT_PLANS :])
            self._plans[key] = self._plan(recipe)
        return self._plans[key]

    def _plan(self, recipe: Recipe) -> Plan:
        kept = {
            name: torch.isin(self.channels_of(name), torch.tensor(layer.removed), invert=True).nonzero()[:, 0]
            for name, layer in recipe.layers.items()
            if layer.removed
        }
        calibration: Calibration = narrowed(self.calibration, kept) if kept else self.calibration
        bits = dict.fromkeys(recipe.int16, 16) | dict.fromkeys(recipe.int8, 8)
        planned = plan(calibration, self.options, Overrides(bits, on_cpu=dict.fromkeys(recipe.cpu, _ON_CPU)))
        if not recipe.fitted and not recipe.layers:
            return CompensatedRounding(self.aims)(planned) if recipe.compensated else planned
        channels = {step.name: kept[name] for name in kept for step in self.links[name].steps}
        wishes = {}
        for name, aim in self.aims.items():
            layer, own = recipe.layers.get(name, LayerRecipe()), torch.arange(aim.layer.shape[-1])
            steps, own = torch.zeros(len(own)), channels.get(name, own)
            if layer.step:
                steps = self.sensitivities[name].to_step ** -0.5
                steps *= layer.step / steps.median()
            wishes[name] = LayerWish(aim, own, steps[own], layer.sparse)
        return refitted(planned, wishes, self.fitting, self.target)

    def check(self, recipe: Recipe, path: object) -> None:
        """A file may have been edited."""
        named = [*recipe.int16, *recipe.int8, *recipe.cpu, *recipe.layers]
        if recipe.bands:
            named.append(recipe.bands.until)
        for name in named:
            if name not in self.nodes:
                raise ArmcError(f"{path}: {name} is not in the model.{did_you_mean(name, self.nodes)}")
        for name, layer in recipe.layers.items():
            fault = self._fault_of(name, layer)
            if fault:
                raise ArmcError(f"{path}: {name} {fault}")

    def feasible_part(self, recipe: Recipe) -> Recipe:
        """Of an earlier armc's plan, which saw other samples and so may name idle channels or unjudged layers."""
        layers = {}
        for name, layer in recipe.layers.items():
            if name in self.aims and (not layer.step or name in self.sensitivities):
                working = self.channels_of(name).tolist() if name in self.links else []
                layers[name] = replace(layer, removed=[each for each in layer.removed if each in working])
            elif name not in self.nodes:
                layers[name] = layer  # for `check` to refuse
        return replace(recipe, layers=layers)

    def _fault_of(self, name: str, layer: LayerRecipe) -> str | None:
        if name not in self.aims or (layer.step and name not in self.sensitivities):
            return "is no layer whose weights can be fitted"
        if not 0 <= layer.step < 1e6:
            return f"cannot have the step {layer.step}"
        if layer.sparse and not self.can_be_sparse(name):
            return "cannot be sparse: that takes a U85, no groups, and input channels in fours"
        channels = self.channels_of(name).tolist()
        if layer.removed and (name not in self.links or set(layer.removed) >= set(channels)):
            return "cannot lose these channels"
        strays = [each for each in layer.removed if each not in channels]
        return f"has no working channel {strays[0]}" if strays else None

"""Builds of one model, from the cheapest to the most accurate. Each is simulated and priced when it is needed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from armc.backends.builds import Build
from armc.data.samples import Samples
from armc.quantization.calibration import Calibration
from armc.quantization.channel_groups import in_groups
from armc.quantization.draft import Overrides
from armc.quantization.noise import Noise, NoiseMeter, Shares
from armc.quantization.planning import Plan, plan
from armc.quantization.recomputing import with_copies
from armc.search import estimates, worth
from armc.search.building import Builder
from armc.search.grouping import worthwhile_groups
from armc.search.recipe import Recipe
from armc.search.rounding import CompensatedRounding, brief_aims
from armc.search.skips import worthwhile_copies
from armc.search.trials import figures_of
from armc.search.widening import estimated_cost, rungs_of, widenings
from armc.targets.cost import Cost

_SCRATCH_GOAL = 1.02  # times the plain build's. Vela then runs wider tensors a few rows at a time, where it can.
_FEWEST_SAMPLES = 8  # that can show how a layer's inputs go together


@dataclass(eq=False)
class Candidate:
    calibration: Calibration
    plan: Plan
    recipe: Recipe
    builder: Builder = field(repr=False)
    measure: Callable[[Plan], Noise] = field(repr=False)
    rung: int = -1  # the plain plan lies below the ladder
    is_coarser: bool = False  # some weights have larger steps than 8 bits allow

    @functools.cached_property
    def measured(self) -> Noise:
        return self.measure(self.plan)

    @property
    def noise(self) -> float:
        return self.measured.mean

    @functools.cached_property
    def built(self) -> Build:
        """For its costs alone, and whatever the limit on SRAM."""
        return self.builder.fastest(self.builder.applied(self.plan, self.recipe), self.recipe, checked=False)

    @property
    def is_built(self) -> bool:
        return "built" in vars(self)

    @functools.cached_property
    def cost(self) -> Cost:
        """On a Cortex-M, instructions stand for cycles. Where neither is known, an estimate does."""
        target = self.builder.options.resolved_target
        if target.npu:
            return self.built.cost
        if target.core:
            return self.cost_on_a_core(as_firmware=True)  # so that both forms of a program compute the same
        cycles = 0.0
        for node in self.plan.module.nodes():
            is_wide = any(self.plan.tensors[x].qparams.dtype == "int16" for x in node.inputs)
            cycles += estimates.cycles(node, target, reads_16_bits=is_wide)
        return Cost(round(cycles), round(estimates.Memory(self.plan).first_peak), 0)

    def cost_on_a_core(self, *, as_firmware: bool) -> Cost:
        """A .pte runs 16-bit layers in float, so it grows far more than the C does."""
        report = self.builder.report_of(self.built)
        figures = figures_of(self.built, report, as_firmware and report.firmware is not None)
        instructions = sum(method.cpu_instructions or 0 for method in report.methods)
        return Cost(instructions, figures.sram_bytes or 0, figures.flash_bytes)


class Ladder:
    """Its first rung has compensated rounding and the groups of channels that pay. Each further one widens more."""

    def __init__(self, plain: Candidate, shares: Shares, meter: NoiseMeter, samples: Samples) -> None:
        self.plain, self.samples, self.options = plain, samples, plain.builder.options
        self.calibration, self.narrow = plain.calibration, plain.plan
        self.estimate = estimated_cost(plain.plan, self.options)
        self._candidates: dict[int, Candidate] = {}
        self.groups = {}
        if plain.measured.most >= worth.SOUND:
            self.groups = worthwhile_groups(self.calibration, self.narrow, shares, len(samples), self.options)
        if self.groups:
            self.calibration = in_groups(self.calibration, self.groups, samples)
            self.narrow = plan(self.calibration, self.options)
        copies = worthwhile_copies(self.narrow, shares, self.options) if plain.measured.most >= worth.SOUND else []
        if copies:
            self.calibration = with_copies(self.calibration, copies)
            self.narrow = plan(self.calibration, self.options)
        if self.narrow is not plain.plan:
            shares = meter.shares(self.narrow)
        self.shares = shares
        self.widenings = widenings(self.calibration, self.narrow, shares, self.options)
        self.rungs = rungs_of(self.widenings, shares)

    @functools.cached_property
    def _rounding(self) -> CompensatedRounding | None:
        if len(self.samples) < _FEWEST_SAMPLES:
            return None
        aims, _ = brief_aims(self.narrow, self.samples)
        return CompensatedRounding(aims)

    def compensated(self, planned: Plan) -> Plan:
        return self._rounding(planned) if self._rounding else planned

    def __len__(self) -> int:
        return len(self.rungs)

    def __getitem__(self, number: int) -> Candidate:
        if number not in self._candidates:
            names = [name for each in self.widenings[: self.rungs[number].count] for name in each.names]
            planned = self.narrow
            if names:
                planned = plan(self.calibration, self.options, Overrides(dict.fromkeys(names, 16)))
            planned = self.compensated(planned)
            recipe = Recipe(int16=names, groups=self.groups, compensated=bool(self._rounding))
            if self.options.vela:
                recipe.scratch_goal = round(self.plain.cost.scratch * _SCRATCH_GOAL)
            self._candidates[number] = replace(
                self.plain, calibration=self.calibration, plan=planned, recipe=recipe, rung=number
            )
        return self._candidates[number]

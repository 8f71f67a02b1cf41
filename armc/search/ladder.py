"""Builds of one model, from the cheapest to the most accurate. Each is simulated and priced when it is needed."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from armc.backends.builds import Build
from armc.data.samples import Samples
from armc.quantization.calibration import Calibration
from armc.quantization.channel_groups import in_groups
from armc.quantization.draft import Overrides
from armc.quantization.noise import Noise, NoiseMeter
from armc.quantization.planning import Plan, plan
from armc.search import estimates, worth
from armc.search.building import Builder
from armc.search.grouping import worthwhile_groups
from armc.search.recipe import Recipe
from armc.search.rounding import REMAINING_NOISE, CompensatedRounding
from armc.search.widening import Widening, estimated_cost, widenings
from armc.targets.cost import Cost

_FIRST_PRICE, _STEP = 0.005, 1.6  # of the first rung, and from each to the next
_SCRATCH_GOAL = 1.02  # times the plain build's. Vela then runs wider tensors a few rows at a time, where it can.
_FEWEST_SAMPLES = 8  # that can show each channel's range, and how a layer's inputs go together


@dataclass
class Candidate:
    calibration: Calibration
    plan: Plan
    recipe: Recipe
    builder: Builder = field(repr=False)
    measure: Callable[[Plan], Noise] = field(repr=False)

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

    @functools.cached_property
    def cost(self) -> Cost:
        """On a Cortex-M, instructions stand for cycles. Where neither is known, an estimate does."""
        target = self.builder.options.resolved_target
        if target.npu:
            return self.built.cost
        if target.core:
            report = self.builder.report_of(self.built)
            instructions = sum(method.cpu_instructions or 0 for method in report.methods)
            return Cost(instructions, report.memory.sram_bytes or 0, report.program_bytes - (report.record_bytes or 0))
        cycles = 0.0
        for node in self.plan.module.nodes():
            is_wide = any(self.plan.tensors[x].qparams.dtype == "int16" for x in node.inputs)
            cycles += estimates.cycles(node, target, reads_16_bits=is_wide)
        return Cost(round(cycles), round(estimates.Memory(self.plan).first_peak), 0)


@dataclass(frozen=True)
class Rung:
    count: int  # of the widenings that it takes
    noise: float  # as the gradients foresee it
    price: float


class Ladder:
    """Its first rung has compensated rounding and the groups of channels that pay. Each further one widens more."""

    def __init__(self, plain: Candidate, meter: NoiseMeter, samples: Samples, *, may_group: bool) -> None:
        self.plain, self.samples, self.options = plain, samples, plain.builder.options
        self.calibration, self.narrow = plain.calibration, plain.plan
        self.groups: dict[str, list[int]] = {}
        self._candidates: dict[int, Candidate] = {}
        self.estimate = estimated_cost(plain.plan, self.options)
        self._rank(meter)
        if may_group and len(samples) >= _FEWEST_SAMPLES:
            worth_of_noise = worth.worth_of_less_noise(self.rungs[self.likeliest()].noise)
            self.groups = worthwhile_groups(self.calibration, self.shares, worth_of_noise, self.estimate, self.options)
        if self.groups:
            self.calibration = in_groups(self.calibration, self.groups, samples)
            self.narrow = plan(self.calibration, self.options)
            self._rank(meter)

    def _rank(self, meter: NoiseMeter) -> None:
        self.shares = meter.shares(self.narrow)
        self.widenings = widenings(self.calibration, self.narrow, self.shares, self.options)
        self.rungs = _rungs(self.widenings, self.shares.of_tensors + REMAINING_NOISE * self.shares.of_weights)

    @functools.cached_property
    def _rounding(self) -> CompensatedRounding | None:
        return CompensatedRounding(self.narrow, self.samples) if len(self.samples) >= _FEWEST_SAMPLES else None

    def __len__(self) -> int:
        return len(self.rungs)

    def likeliest(self, highest_price: float = float("inf")) -> int:
        """The number of the rung that the estimates favour."""
        allowed = [number for number, rung in enumerate(self.rungs) if rung.price <= highest_price]
        return min(allowed, key=lambda number: worth.harm(self.rungs[number].noise) + self.rungs[number].price)

    def __getitem__(self, number: int) -> Candidate:
        if number not in self._candidates:
            names = [name for each in self.widenings[: self.rungs[number].count] for name in each.names]
            planned = (
                plan(self.calibration, self.options, Overrides(dict.fromkeys(names, 16))) if names else self.narrow
            )
            if self._rounding:
                planned = self._rounding(planned)
            recipe = Recipe(int16=names, groups=self.groups, compensated=bool(self._rounding))
            if self.options.vela:
                recipe.scratch_goal = round(self.plain.cost.scratch * _SCRATCH_GOAL)
            self._candidates[number] = replace(self.plain, calibration=self.calibration, plan=planned, recipe=recipe)
        return self._candidates[number]


def _rungs(ranked: list[Widening], noise: float) -> list[Rung]:
    """A rung ends where the next widening would take its price past the next step."""
    rungs, limit = [Rung(0, noise, 0.0)], _FIRST_PRICE
    prices = list(itertools.accumulate(each.price for each in ranked))
    for count, (widening, price) in enumerate(zip(ranked, prices, strict=True), start=1):
        noise -= widening.noise
        if count == len(ranked) or prices[count] > limit:
            rungs.append(Rung(count, noise, price))
            limit = max(limit, price) * _STEP
    return rungs

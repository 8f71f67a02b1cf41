"""Recipes that were tried: their accuracy on the simulator, and for some of them what Vela says that they cost."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

from armc.backends.builds import Build
from armc.facts.report import Gate, Report
from armc.facts.trades import Figures
from armc.quantization.planning import Plan
from armc.search.accuracy_limits import Verdict
from armc.search.building import Builder
from armc.search.planner import Planner
from armc.search.recipe import Recipe

GatesOf = Callable[[Report], list[Gate]]

# The figures that each gate is about. The others are limits on accuracy, or nothing that a trade can mend.
BUDGETS = {
    "--max-flash": ("flash",),
    "--max-cycles": ("cycles",),
    "--max-sram": ("sram",),
    "--max-dram": ("flash", "sram"),
    "--max-growth": ("flash", "cycles", "sram"),
}
RECORD_RESERVE = 1024  # for the accuracy and the trades, which a trial's record does not have yet


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    verdict: Verdict
    report: Report
    figures: Figures
    missed: list[Gate]

    @property
    def excess(self) -> float:
        """How far the build is from meeting all its budgets."""
        return max((gate.value / gate.limit if gate.value and gate.limit else 1e9 for gate in self.missed), default=0)

    @property
    def undelegated(self) -> int:
        return sum(len(method.undelegated_operators or ()) for method in self.report.methods)


def measure(builder: Builder, plan: Plan, recipe: Recipe) -> tuple[Report, Figures]:
    built = builder(builder.applied(plan, recipe), recipe, checked=False)[0]
    report = builder.report_of(built)
    return report, figures_of(built, report, builder.options.as_firmware)


def figures_of(built: Build, report: Report, as_firmware: bool) -> Figures:
    memory = report.memory_for(as_firmware)
    in_c = sum(use.bytes or 0 for use in memory.uses if use.name in ("constants", "code"))
    stored = in_c if as_firmware else report.program_bytes - (report.record_bytes or 0)
    return Figures(stored, built.cost.cycles if built.vela else None, memory.sram_bytes)


class Trials:
    def __init__(
        self,
        planner: Planner,
        builder: Builder,
        verdict_on: Callable[[Plan, bool], Verdict],
        gates_of: GatesOf,
        show: Callable[[int, Verdict, Figures | None], None],
    ) -> None:
        """`verdict_on` is also told whether the search had a hand in the plan, which then needs a wider margin."""
        self.planner, self.builder, self.verdict_on = planner, builder, verdict_on
        self.gates_of, self.show = gates_of, show
        self._verdicts: dict[str, Verdict] = {}
        self.built: list[Trial] = []
        self._handicap_db = 0.0

    def judge(self, recipe: Recipe) -> Verdict:
        key = recipe.numerics
        if key not in self._verdicts:
            verdict = self.verdict_on(self.planner(recipe), key != Recipe().numerics)
            self._verdicts[key] = replace(verdict, slack_db=verdict.slack_db - self._handicap_db)
            self.show(len(self._verdicts), self._verdicts[key], None)
        return self._verdicts[key]

    def distrust(self, decibels: float) -> None:
        """Execution has shown that the simulator is too hopeful by so much."""
        self._handicap_db += decibels
        self._verdicts = {key: replace(x, slack_db=x.slack_db - decibels) for key, x in self._verdicts.items()}
        self.built = [replace(trial, verdict=self.judge(trial.recipe)) for trial in self.built]

    def build(self, recipe: Recipe) -> Trial:
        for known in self.built:
            if known.recipe == recipe:
                return known
        verdict, (report, figures) = self.judge(recipe), measure(self.builder, self.planner(recipe), recipe)
        missed = [gate for gate in self.gates_of(with_whole_record(report)) if not gate.passed and gate.flag in BUDGETS]
        self.built.append(Trial(recipe, verdict, report, figures, missed))
        self.show(len(self.built), verdict, figures)
        return self.built[-1]


def with_whole_record(report: Report) -> Report:
    report = copy.deepcopy(report)
    total = f"{report.memory.uses[0].memory}_bytes"
    if report.record_bytes and total in vars(report.memory):
        setattr(report.memory, total, getattr(report.memory, total) + RECORD_RESERVE)
    return report

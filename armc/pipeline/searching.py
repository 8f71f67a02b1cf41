"""--minimize and --plan: which samples fit and which judge, the search or the file, and what the report is told."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from armc.backends.builds import Build
from armc.data.samples import Samples
from armc.data.sampling import spread
from armc.facts.report import Report
from armc.facts.trades import UNITS, Figures, Search, Traded, TriedBuild
from armc.frontend.model import Model
from armc.ir.module import Module
from armc.pipeline.traded import traded
from armc.pte import reader, writer
from armc.quantization.planning import Plan
from armc.quantization.simulator import Outputs, Simulator
from armc.report.gates import Gates
from armc.search import plan_file
from armc.search.accuracy_limits import AccuracyLimits, Verdict
from armc.search.building import Builder
from armc.search.fitting_set import halves
from armc.search.minimize import Minimizer
from armc.search.planner import Planner
from armc.search.recipe import Recipe
from armc.search.trials import GatesOf, Trial, Trials, figures_of, measure
from armc.verification import verify

_MOST_JUDGED, _MOST_ATTEMPTS = 1024, 4


class Searching:
    def __init__(self, module: Module, samples: Samples, builder: Builder) -> None:
        self.module, self.builder, self.options = module, builder, builder.options
        parts = halves(module, samples)
        self.fitted_on, self.judged_on = parts.fitted, self._few_enough(parts.judged)
        self._scenes = parts.scenes
        self.recipe = Recipe()
        self.summary: Search | None = None
        self._untraded: tuple[Report, Figures] | None = None
        self.rebuilt: list[str] = []  # the modules that the plan's armc built in another way
        if self.options.plan:
            saved = plan_file.read(Path(self.options.plan), module, self.options.resolved_target.name)
            self.planner = Planner(module, self.fitted_on, self.options, parts.unjudged, saved.recipe.groups)
            self.recipe = self.planner.feasible_part(saved.recipe) if saved.is_older else saved.recipe
            self.rebuilt = saved.rebuilt
            self.planner.check(self.recipe, self.options.plan)
        else:
            self.planner = Planner(module, self.fitted_on, self.options, parts.unjudged)

    def traded(self, built: Build) -> Traded:
        before, after = (
            self._untraded or measure(self.builder, self.planner.untraded, Recipe()),
            self.builder.report_of(built),
        )
        plans = self.planner.untraded, self.planner(self.recipe)
        figures = before[1], figures_of(built, after, self.options.as_firmware)
        return traded(self.recipe, (plans[0], before[0]), (plans[1], after), figures)

    @property
    def as_text(self) -> str:
        recipe = replace(self.recipe, groups=self.planner.groups)
        return plan_file.as_text(recipe, self.module, self.options.resolved_target.name)

    def minimize(self, figure: str, model: Model, gates: Gates, gates_of: GatesOf) -> None:
        limits = self._limits(model, gates)
        trials = self._trials(limits, gates_of)
        for attempt in range(_MOST_ATTEMPTS):
            minimizer = Minimizer(trials, figure, may_use_cpu=not gates.require_full_delegation, is_brief=attempt > 0)
            chosen = minimizer.run()
            if not chosen.verdict.holds or attempt == _MOST_ATTEMPTS - 1:
                break
            outputs = self._as_executed(chosen.recipe, self._simulated(self.planner(chosen.recipe), limits[0]))
            verdict = limits[0](outputs, is_trial=False)
            if verdict.holds:
                break
            trials.distrust(chosen.verdict.slack_db - verdict.slack_db)
        shortfalls = minimizer.shortfalls(chosen)
        self.recipe, self._untraded = chosen.recipe, (minimizer.untraded.report, minimizer.untraded.figures)
        tried = [
            TriedBuild(x.figures, x.verdict.snr_db, x.verdict.agreement, x.verdict.holds, not x.missed, x is chosen)
            for x in trials.built
        ]
        self.summary = Search(figure, len(self.fitted_on), len(self.judged_on), tried, shortfalls)
        if self._scenes:
            model.remarks.warn(
                f"--minimize left the weights as they are, since the calibration samples are near copies of only "
                f"{self._scenes}, which cannot show what other inputs need: give more varied ones."
            )
        if not chosen.verdict.holds:
            model.remarks.warn(
                f"--minimize found no build that is sure to keep the limits on accuracy, going by "
                f"{len(self.judged_on)} samples. This is the most accurate one: lower the limits, or give more "
                "calibration samples."
            )

    def meet_budgets(self, model: Model, gates: Gates, gates_of: GatesOf) -> Trial:
        """Trades no more than the budgets need. `gates` must have a limit on accuracy."""
        trials = self._trials(self._limits(model, gates), gates_of)
        minimizer = Minimizer(trials, "flash", may_use_cpu=False)
        chosen = minimizer.most_accurate_within_budgets()
        self.recipe, self._untraded = chosen.recipe, (minimizer.untraded.report, minimizer.untraded.figures)
        return chosen

    def _limits(self, model: Model, gates: Gates) -> list[AccuracyLimits]:
        limits = [AccuracyLimits(gates, model, self.module, self.judged_on)]
        if self.module.states:  # a few sequences may all be easy ones, so those that were fitted on can object too
            limits.append(AccuracyLimits(gates, model, self.module, self._few_enough(self.fitted_on)))
        return limits

    def _trials(self, limits: list[AccuracyLimits], gates_of: GatesOf) -> Trials:
        def verdict_on(plan: Plan, is_trial: bool) -> Verdict:
            verdicts = (judge(self._simulated(plan, judge), is_trial=is_trial) for judge in limits)
            return min(verdicts, key=lambda each: each.slack_db)

        return Trials(self.planner, self.builder, verdict_on, gates_of, self._show)

    def _simulated(self, plan: Plan, judge: AccuracyLimits) -> Outputs:
        return judge.batches.run(plan.module, Simulator(plan, self.options.resolved_target))

    def _few_enough(self, samples: Samples) -> Samples:
        has_state = bool(self.module.states)
        return spread(samples, _MOST_JUDGED, has_state=has_state, warm_up=self.module.warm_up_calls)

    def _as_executed(self, recipe: Recipe, simulated: Outputs) -> Outputs:
        """The finalist's own results take the place of the simulator's, for as many samples as there is time for."""
        built = self.builder(self.builder.applied(self.planner(recipe), recipe), recipe)[0]
        written, tosa = reader.read(writer.write(built.packaged(self.options))), [x.tosa.data for x in built.regions]
        samples = self.judged_on.select(range(min(len(self.judged_on), verify.affordable_samples(self.module))))
        rows = defaultdict[tuple[str, int], list[Tensor]](list)
        for name, outputs in verify.executed(written, tosa, built.module, samples):
            for number, output in enumerate(outputs):
                rows[name, number].append(output)
        real = {key: torch.stack(each) for key, each in rows.items()}
        return simulated | {key: torch.cat([x, simulated[key][len(x) :]]) for key, x in real.items()}

    def _show(self, number: int, verdict: Verdict, figures: Figures | None) -> None:
        accuracy = str(verdict) if verdict.holds else f"{verdict}, under the limit and its margin"
        if figures is None:
            self.options.trial(f"trial {number}: {accuracy}")
        else:
            figure = self.options.minimize or "flash"
            self.options.trial(f"build {number}: {figures.of(figure):,} {UNITS[figure]} at {accuracy}")

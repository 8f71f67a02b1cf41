"""--minimize and --plan: which samples fit and which judge, the search or the file, and what the report is told."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from armc.backends.builds import Build
from armc.data.samples import Samples
from armc.data.sampling import spread
from armc.frontend.model import Model
from armc.ir.module import Module
from armc.pipeline import verify
from armc.pipeline.traded import traded
from armc.pte import reader, writer
from armc.quantization.planning import Plan
from armc.quantization.simulator import Outputs, Simulator
from armc.report.gates import Gates
from armc.report.model import Gate, Report
from armc.report.trades import UNITS, Figures, Search, Traded, TriedBuild
from armc.search import recipe as recipes
from armc.search.accuracy_limits import AccuracyLimits, Verdict
from armc.search.building import Builder
from armc.search.fitting_set import halves
from armc.search.minimize import Minimizer
from armc.search.planner import Planner
from armc.search.recipe import Recipe
from armc.search.trials import Trials, figures_of, measure

_MOST_JUDGED, _MOST_ATTEMPTS = 1024, 4


class Searching:
    def __init__(self, module: Module, samples: Samples, builder: Builder) -> None:
        self.module, self.builder, self.options = module, builder, builder.options
        parts = halves(module, samples)
        self.fitted_on, self.judged_on = parts.fitted, self._few_enough(parts.judged)
        self.recipe = Recipe()
        self.summary: Search | None = None
        self._untraded: tuple[Report, Figures] | None = None
        if self.options.plan:  # first, since another model's plan is refused at once
            self.recipe = recipes.read(Path(self.options.plan), module, self.options.resolved_target.name)
        self.planner = Planner(module, self.fitted_on, self.options, parts.unjudged)
        self.planner.check(self.recipe, self.options.plan)

    def traded(self, built: Build) -> Traded:
        before, after = (
            self._untraded or measure(self.builder, self.planner.untraded, Recipe()),
            self.builder.report_of(built),
        )
        plans = self.planner.untraded, self.planner(self.recipe)
        figures = before[1], figures_of(built, after, self.options.as_firmware)
        return traded(self.recipe, (plans[0], before[0]), (plans[1], after), figures)

    @property
    def plan_file(self) -> str:
        return recipes.as_text(self.recipe, self.module, self.options.resolved_target.name)

    def minimize(self, figure: str, model: Model, gates: Gates, gates_of: Callable[[Report], list[Gate]]) -> None:
        limits = [AccuracyLimits(gates, model, self.module, self.judged_on)]
        if self.module.states:  # a few sequences may all be easy ones, so those that were fitted on can object too
            limits.append(AccuracyLimits(gates, model, self.module, self._few_enough(self.fitted_on)))

        def simulated(plan: Plan, judge: AccuracyLimits) -> Outputs:
            return judge.batches.run(plan.module, Simulator(plan, self.options.resolved_target))

        def verdict_on(plan: Plan) -> Verdict:
            return min((judge(simulated(plan, judge)) for judge in limits), key=lambda each: each.slack_db)

        trials = Trials(self.planner, self.builder, verdict_on, gates_of, self._show)
        for attempt in range(_MOST_ATTEMPTS):
            minimizer = Minimizer(trials, figure, may_use_cpu=not gates.require_full_delegation, is_brief=attempt > 0)
            if not (chosen := minimizer.run()).verdict.holds or attempt == _MOST_ATTEMPTS - 1:
                break
            outputs = self._as_executed(chosen.recipe, simulated(self.planner(chosen.recipe), limits[0]))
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
        if not chosen.verdict.holds:
            model.remarks.warn(
                f"--minimize found no build that is sure to keep the floor, going by {len(self.judged_on)} samples. "
                "This is the most accurate one: lower the floor, or give more calibration samples."
            )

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
        accuracy = str(verdict) + ", under the floor and its margin" * (not verdict.holds)
        cost = figures and (figure := self.options.minimize) and f"{figures.of(figure):,} {UNITS[figure]}"
        self.options.trial(f"build {number}: {cost} at {accuracy}" if cost else f"trial {number}: {accuracy}")

"""The search of --minimize: up to the floor if int8 misses it, and then down as far as the floor allows."""

import math
from collections.abc import Mapping
from dataclasses import replace

from armc.options import parse_size
from armc.report import words
from armc.search import bands
from armc.search.reaching import reach_floor
from armc.search.recipe import Recipe
from armc.search.savings import Savings
from armc.search.trades import Trades
from armc.search.trials import BUDGETS, Trial, Trials

_NEAR_DB = 0.35  # above the floor
_MOST_STEPS = 6
_LONGEST_STEP = 8.0  # as a factor on the noise
_STEP_BEYOND, _MISSES_BEYOND, _MOST_BEYOND = 1.5, 3, 8
_CAUTIONS = (1.0, 4.0, 0.25, math.inf)
_PRODUCTS_OF_A_LARGE_FIT = 5e10
_BUDGET_WEIGHTS = (1.0, 8.0)
_STEPS_BELOW_FLOOR, _REFINEMENTS = 6, 2


class Minimizer:
    def __init__(self, trials: Trials, figure: str, *, may_use_cpu: bool, is_brief: bool = False) -> None:
        self.is_brief = is_brief
        self.trials, self.figure, self.trades = trials, figure, Trades(trials.planner)
        self.options, self.module = trials.planner.options, trials.planner.module
        self.untraded = trials.build(Recipe())
        found = reach_floor(trials.planner, trials.judge, self._savings({figure: 1}), may_use_cpu=may_use_cpu)
        limit = None if self.options.max_sram is None else parse_size(self.options.max_sram)
        self.start = trials.build(replace(found, sram_limit=0 if figure == "sram" and self.options.vela else limit))
        self._noise: float | None = None  # what the last descent could spend

    @property
    def best(self) -> Trial:
        """Within the floor; then within the budgets, or nearest to them; then least; then most accurate."""
        usable = [x for x in self.trials.built if x.verdict.holds and x.undelegated <= self.start.undelegated]
        return min(usable or [self.start], key=lambda x: (x.excess, x.figures.of(self.figure), -x.verdict.snr_db))

    def run(self) -> Trial:
        if not self.start.verdict.holds:
            return self.start
        self._explore({self.figure: 1})
        for weight in _BUDGET_WEIGHTS:
            if pressing := {figure for gate in self.best.missed for figure in BUDGETS[gate.flag]} - {self.figure}:
                self._explore({self.figure: 1} | dict.fromkeys(pressing, weight))
        return self.best

    def _savings(self, weights: Mapping[str, float]) -> Savings:
        before = {figure: self.untraded.figures.of(figure) for figure in weights}
        worth = {figure: weight / before[figure] for figure, weight in weights.items() if before[figure]}
        return Savings(self.options, worth, max(node.size for node in self.module.nodes() if not node.is_constant))

    def _explore(self, weights: Mapping[str, float]) -> None:
        savings, start = self._savings(weights), self.start.recipe
        if "flash" in weights and self.options.vela and self.options.vela.npu.has_fast_decoder:
            start = replace(start, fast_decoder=False)
        if "sram" in weights and self.options.vela:
            start = self._best_of([start, *(replace(start, bands=each) for each in bands.candidates(self.module))])
        products = sum(x.op.products(x) for x in self.module.nodes()) * self.trials.planner.fitting.count
        tried, ends = [], []
        for caution in _CAUTIONS[: 1 if self.is_brief else 2 if products > _PRODUCTS_OF_A_LARGE_FIT else None]:
            # Where no byte of a weight counts, caution changes nothing.
            if (first := self.trades.recipe(start, savings, self._first_noise(), caution)) not in tried:
                tried.append(first)
                ends.append((self.trials.build(self._descend(start, savings, caution)), self._first_noise(), caution))
        self._look_beyond(start, savings, *min(ends, key=lambda end: end[0].figures.of(self.figure))[1:])
        best = self.best.recipe
        self.trials.build(replace(best, plain_forms=True))
        if "cycles" in weights and self.options.vela and self.options.vela.npu.has_fast_decoder:
            self.trials.build(replace(self.best.recipe, fast_decoder=True))
        if self.figure == "sram" and "cycles" in weights:
            least, most = self.best.figures.of("sram"), self.untraded.figures.of("sram")
            for quarters in (1, 2, 3, 4):
                self.trials.build(replace(best, bands=None, sram_limit=least + (most - least) * quarters // 4))

    def _best_of(self, recipes: list[Recipe]) -> Recipe:
        built = [x for x in map(self.trials.build, recipes) if x.undelegated <= self.start.undelegated]
        return min(built, key=lambda x: (x.excess, x.figures.of(self.figure))).recipe if built else recipes[0]

    def _first_noise(self) -> float:
        verdict = self.start.verdict
        return self._noise or 10 ** (-verdict.snr_db / 10) * (10 ** (verdict.slack_db / 10) - 1) + 1e-12

    def _descend(self, start: Recipe, savings: Savings, caution: float) -> Recipe:
        """The most noise that keeps the floor. Noises add up, so each trial tells roughly how much more fits."""
        noise, best, low, high = self._first_noise(), start, 0.0, math.inf
        load_at_start = 10 ** (-self.start.verdict.slack_db / 10)
        for _ in range(_MOST_STEPS):
            recipe = self.trades.recipe(start, savings, noise, caution)
            verdict = self.trials.judge(recipe)
            if verdict.holds:
                best, low, self._noise = recipe, noise, noise
            else:
                high = noise
            if 0 <= verdict.slack_db < _NEAR_DB or high < 1.2 * low:
                break
            room = 10 ** (-_NEAR_DB / 20) - load_at_start
            factor = max(room, 0.01) / max(10 ** (-verdict.slack_db / 10) - load_at_start, 1e-6)
            noise *= min(max(factor, 1 / _LONGEST_STEP), _LONGEST_STEP)
            if low and high < math.inf:
                noise = min(max(noise, low**0.75 * high**0.25), low**0.25 * high**0.75)
        return best

    def _look_beyond(self, start: Recipe, savings: Savings, noise: float, caution: float) -> None:
        """On few samples, verdicts scatter by decibels, and one unlucky trial ends a descent early."""
        misses = 0
        for _ in range(0 if self.is_brief else _MOST_BEYOND):
            noise *= _STEP_BEYOND
            if self.trials.judge(recipe := self.trades.recipe(start, savings, noise, caution)).holds:
                misses = 0
                self.trials.build(recipe)
            elif (misses := misses + 1) == _MISSES_BEYOND:
                break

    def shortfalls(self, chosen: Trial) -> dict[str, str]:
        """For each budget that the chosen build misses: at what accuracy it would be met."""
        return {flag: self._shortfall(chosen, flag) for flag in dict.fromkeys(gate.flag for gate in chosen.missed)}

    def _shortfall(self, chosen: Trial, flag: str) -> str:
        savings = self._savings(dict.fromkeys(BUDGETS[flag], 1))
        start = replace(chosen.recipe, int16=[], cpu=[], layers={})

        def meets(trial: Trial) -> bool:
            return all(gate.flag != flag for gate in trial.missed)

        def at(noise: float) -> Trial:
            return self.trials.build(self.trades.recipe(start, savings, noise, 1))

        noise = max(self._first_noise(), 0.25**_STEPS_BELOW_FLOOR)
        for _ in range(_STEPS_BELOW_FLOOR):
            if meets(at(noise)):
                for step in range(_REFINEMENTS):
                    noise /= 2 ** (0.5**step) if meets(at(noise / 2 ** (0.5**step))) else 1
                break
            noise *= 4
        if not (meeting := list(filter(meets, self.trials.built))):
            lowest = min(trial.verdict.snr_db for trial in self.trials.built)
            return f"No build that armc tried meets it, down to {words.decibels(lowest)}"
        found = max(meeting, key=lambda trial: (not trial.missed, trial.verdict.slack_db))
        accuracy = found.verdict
        others = ", ".join(dict.fromkeys(gate.flag for gate in found.missed))
        return f"It would be met at {accuracy}" + f", by a build that misses {others}" * bool(others)

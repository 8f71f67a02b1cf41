"""The search of --minimize: up to the limits on accuracy if int8 misses them, and then down as far as they allow."""

import math
from collections.abc import Mapping
from dataclasses import replace

from armc.options import parse_size
from armc.report import words
from armc.search import row_tiles
from armc.search.reaching import reach_limits, with_fewer_bits
from armc.search.recipe import Recipe
from armc.search.savings import Savings
from armc.search.trades import Trades
from armc.search.trials import BUDGETS, Trial, Trials

_NEAR_DB = 0.35  # above the limit on accuracy
_MOST_STEPS = 6
_LONGEST_STEP = 8.0  # as a factor on the noise
_RANGE_OF_NOISE, _BISECTIONS = 2**16, 6
_CAUTIONS = (1.0, 4.0, 0.25, math.inf)
_PRODUCTS_OF_A_LARGE_FIT = 5e10
_BUDGET_WEIGHTS = (1.0, 8.0)
_STEPS_BELOW_LIMIT, _REFINEMENTS = 6, 2


class Minimizer:
    def __init__(self, trials: Trials, figure: str, *, may_use_cpu: bool, is_brief: bool = False) -> None:
        self.is_brief = is_brief
        self.trials, self.figure, self.trades = trials, figure, Trades(trials.planner)
        self.options, self.module = trials.planner.options, trials.planner.module
        self.untraded = trials.build(Recipe())
        found = reach_limits(trials.planner, trials.judge, may_use_cpu=may_use_cpu)
        limit = None if self.options.max_sram is None else parse_size(self.options.max_sram)
        found = replace(found, sram_limit=0 if figure == "sram" and self.options.vela else limit)
        self.start = trials.build(found)
        narrower = with_fewer_bits(trials.planner, trials.judge, found)
        if narrower != found and trials.build(narrower).figures.of(figure) < self.start.figures.of(figure):
            self.start = trials.build(narrower)
        self._noise: float | None = None  # what the last descent could spend

    @property
    def best(self) -> Trial:
        """Accurate enough; then within the budgets, or nearest to them; then least; then most accurate."""
        usable = [x for x in self.trials.built if x.verdict.holds and x.undelegated <= self.start.undelegated]
        return min(usable or [self.start], key=lambda x: (x.excess, x.figures.of(self.figure), -x.verdict.snr_db))

    def run(self) -> Trial:
        if not self.start.verdict.holds:
            return self.start
        self._explore({self.figure: 1})
        for weight in _BUDGET_WEIGHTS:
            pressing = {figure for gate in self.best.missed for figure in BUDGETS[gate.flag]} - {self.figure}
            if pressing:
                self._explore({self.figure: 1} | dict.fromkeys(sorted(pressing), weight))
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
            start = self._best_of([start, *(replace(start, bands=each) for each in row_tiles.candidates(self.module))])
        products = sum(x.op.products(x) for x in self.module.nodes()) * self.trials.planner.fitting.count
        cautions = _CAUTIONS[:2] if products > _PRODUCTS_OF_A_LARGE_FIT else _CAUTIONS
        tried = []
        for caution in cautions[:1] if self.is_brief else cautions:
            first = self.trades.recipe(start, savings, self._first_noise(), caution)
            if first not in tried:  # where no byte of a weight counts, caution changes nothing
                tried.append(first)
                self.trials.build(self._descend(start, savings, caution))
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
        """The most noise that keeps the limits. Noises add up, so each trial tells roughly how much more fits."""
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

    def most_accurate_within_budgets(self) -> Trial:
        """For a default build that misses a budget. If no build within the limits on accuracy fits, the nearest."""
        if not self.start.verdict.holds or not self.start.missed:
            return self.start
        figures = {figure for gate in self.start.missed for figure in BUDGETS[gate.flag]}
        if not self.options.vela:  # on a Cortex-M, fewer channels are all that saves anything
            figures.add("flash")
        savings, start = self._savings(dict.fromkeys(sorted(figures), 1)), self.start.recipe
        # Coarser weights alone come first: they depend less on the samples than removing channels does.
        caution = math.inf if self.options.vela and "sram" not in figures else 1
        coarsest = self.trials.build(self._descend(start, savings, caution))
        if coarsest.missed and caution > 1:
            caution = 1
            coarsest = self.trials.build(self._descend(start, savings, caution))
        if coarsest.missed:
            return coarsest
        enough, too_little = self._first_noise(), self._first_noise() / _RANGE_OF_NOISE
        for _ in range(_BISECTIONS):
            noise = math.sqrt(enough * too_little)
            if self.trials.build(self.trades.recipe(start, savings, noise, caution)).missed:
                too_little = noise
            else:
                enough = noise
        fitting = [x for x in self.trials.built if x.verdict.holds and not x.missed]
        return max(fitting, key=lambda trial: trial.verdict.snr_db)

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

        noise = max(self._first_noise(), 0.25**_STEPS_BELOW_LIMIT)
        for _ in range(_STEPS_BELOW_LIMIT):
            if meets(at(noise)):
                for step in range(_REFINEMENTS):
                    less = noise / 2 ** (0.5**step)
                    if meets(at(less)):
                        noise = less
                break
            noise *= 4
        meeting = list(filter(meets, self.trials.built))
        if not meeting:
            lowest = min(trial.verdict.snr_db for trial in self.trials.built)
            return f"No build that armc tried meets it, down to {words.decibels(lowest)}"
        found = max(meeting, key=lambda trial: (not trial.missed, trial.verdict.slack_db))
        sentence = f"It would be met at {found.verdict}"
        if found.missed:
            sentence += f", by a build that misses {', '.join(dict.fromkeys(gate.flag for gate in found.missed))}"
        return sentence

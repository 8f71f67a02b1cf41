"""A default build that misses a limit moves along the ladder: up for accuracy, and down for a budget.

A limit that the build meets changes nothing. Only calibration samples judge, so test samples never change the bytes.
"""

import bisect
import copy
import functools

from armc.core.errors import ArmcError
from armc.data.samples import Samples
from armc.data.sampling import spread
from armc.facts.report import Gate, Report
from armc.frontend.model import Model
from armc.quantization.simulator import Simulator
from armc.report.gates import Gates
from armc.search import worth
from armc.search.accuracy_limits import AccuracyLimits, Verdict
from armc.search.ladder import Candidate
from armc.search.precision import Precision
from armc.search.trials import GatesOf, with_whole_record

BUDGET_FLAGS = ("--max-sram", "--max-flash", "--max-dram", "--max-cycles")
_VALUES = 2**28  # of all the tensors of the samples that judge
_FEWEST_JUDGED, _MOST_JUDGED = 32, 1024


class Steering:
    def __init__(self, precision: Precision, model: Model, gates: Gates, gates_of: GatesOf) -> None:
        self.precision, self.model, self.gates, self.gates_of = precision, model, gates, gates_of
        self._limits = functools.cache(self._make_limits)
        self._verdict = functools.cache(self._judge)
        self._priced = functools.cache(self._price)

    def accurate_enough(self, default: Candidate) -> Candidate:
        """The cheapest candidate that keeps the limits on accuracy with a margin, or else the most accurate one."""
        if self._meets_limits(default):
            return default
        ladder = self.precision.ladder
        higher = range(default.rung + 1, len(ladder))
        first = bisect.bisect_left(higher, True, key=lambda number: self._keeps_margin(ladder[number]))
        if first < len(higher):
            return ladder[higher[first]]
        top = self.precision.fitted(ladder[higher[-1]]) if higher else default
        is_better = top.noise * worth.LEAST_GAIN < default.noise or self._meets_limits(top)
        return top if is_better else default

    def within_budgets(self, chosen: Candidate) -> Candidate:
        """The most accurate candidate that fits and is still sound. If none fits, the cheapest sound one."""
        if chosen.rung < 0 or not self._is_over(chosen, with_record=False):
            return chosen
        ladder = self.precision.ladder

        def candidate(number: int) -> Candidate:
            return ladder[number] if number >= 0 else self.precision.plain

        def is_sound(number: int) -> bool:
            tolerated = max(worth.POOR, chosen.noise * worth.LEAST_GAIN)
            return candidate(number).noise <= tolerated and self._meets_limits(candidate(number))

        lower = range(-1, chosen.rung)
        sound = lower[bisect.bisect_left(lower, True, key=is_sound) :]
        if not sound:
            return chosen
        fitting = sound[: bisect.bisect_left(sound, True, key=lambda number: self._is_over(candidate(number)))]
        return candidate(next((number for number in reversed(fitting) if is_sound(number)), sound[0]))

    def missed_budgets(self, candidate: Candidate, *, with_record: bool = False) -> list[Gate]:
        """`with_record` leaves room for what verification adds to the record. Without it, a miss is certain."""
        limits = (self.gates.max_sram, self.gates.max_flash, self.gates.max_dram, self.gates.max_cycles)
        if all(limit is None for limit in limits):
            return []
        report, _ = self._priced(candidate)
        gates = self.gates_of(with_whole_record(report) if with_record else copy.deepcopy(report))
        return [gate for gate in gates if gate.flag in BUDGET_FLAGS and not gate.passed and gate.value is not None]

    def _is_over(self, candidate: Candidate, *, with_record: bool = True) -> bool:
        if self.missed_budgets(candidate, with_record=with_record):
            return True
        has_limit = candidate.builder.options.max_sram is not None  # which may be a board's, and no gate's
        return has_limit and self._priced(candidate)[1]

    def _price(self, candidate: Candidate) -> tuple[Report, bool]:
        """Its report, and whether the limit on SRAM is out of its reach."""
        builder = candidate.builder
        built, is_over = builder.within_sram(candidate.built, candidate.recipe, checked=False)
        return builder.report_of(built), is_over

    def _meets_limits(self, candidate: Candidate) -> bool:
        verdict, gates = self._verdict(candidate), self.gates
        if verdict is None:
            return True
        if gates.min_snr is not None and verdict.snr_db < gates.min_snr:
            return False
        if gates.max_drop is not None and (verdict.drop or 0) > gates.max_drop:
            return False
        return (
            gates.min_agreement is None or verdict.agreement is None or 100 * verdict.agreement >= gates.min_agreement
        )

    def _keeps_margin(self, candidate: Candidate) -> bool:
        verdict = self._verdict(candidate)
        return verdict is None or verdict.holds

    def _judge(self, candidate: Candidate) -> Verdict | None:
        """None where the calibration samples cannot tell."""
        limits = self._limits(candidate.recipe.fitted) if self.gates.has_floor else None
        if not limits:
            return None
        simulator = Simulator(candidate.plan, self.precision.options.resolved_target)
        verdict = limits(limits.batches.run(candidate.plan.module, simulator), is_trial=False)
        self.precision.options.trial(f"{len(candidate.recipe.int16)} tensors in 16 bits: {verdict}")
        return verdict

    def _make_limits(self, is_fitted: bool) -> AccuracyLimits | None:
        module, halves = self.precision.module, self.precision.halves if is_fitted else None
        samples: Samples = halves.judged if halves else self.precision.samples
        values = max(sum(node.size for node in module.nodes() if not node.is_constant), 1)
        count = min(max(_VALUES // values, _FEWEST_JUDGED), _MOST_JUDGED)
        samples = spread(samples, count, has_state=bool(module.states), warm_up=module.warm_up_calls)
        try:
            return AccuracyLimits(self.gates, self.model, module, samples)
        except ArmcError:  # such as a Metric with test labels alone. The gate itself then judges.
            return None

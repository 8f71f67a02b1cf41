"""The build that a compile with no --minimize gets: the default one, or what the user's limits make of it."""

from dataclasses import dataclass, field, replace

from armc.core.errors import ArmcError
from armc.facts.accuracy import POOR_DB
from armc.facts.report import Gate, Report
from armc.frontend.model import Model
from armc.pipeline.searching import Searching
from armc.report.gates import Gates
from armc.search import worth
from armc.search.ladder import Candidate
from armc.search.precision import Precision
from armc.search.steering import BUDGET_FLAGS, Steering
from armc.search.trials import GatesOf

_MOST_GAIN_OF_TRADES = 5  # times less of any cost. A budget beyond that is not searched for.


@dataclass
class Outcome:
    best: Candidate
    is_steered: bool = False  # a limit made it another than the default
    searching: Searching | None = None  # whose recipe takes the place of `best`, if only trades meet the budgets
    possible_savings: dict[str, int] = field(default_factory=dict)  # for each missed budget, in the least sound build


def within_limits(precision: Precision, model: Model, gates: Gates, gates_of: GatesOf) -> Outcome:
    default = precision.best()
    steering = Steering(precision, model, gates, gates_of)
    accurate = steering.accurate_enough(default)
    cheaper = steering.within_budgets(accurate)
    still_missed = steering.missed_budgets(cheaper)
    if not still_missed:
        return Outcome(cheaper, is_steered=cheaper is not default)
    if _may_trade(precision, still_missed):
        searching, missed_with_trades = _traded(precision, model, gates, gates_of)
        if searching and not missed_with_trades:
            return Outcome(accurate, is_steered=True, searching=searching)
        still_missed += missed_with_trades
    savings = _savings(steering.missed_budgets(accurate), still_missed)
    return Outcome(accurate, is_steered=accurate is not default, possible_savings=savings)


def _may_trade(precision: Precision, missed: list[Gate]) -> bool:
    is_in_reach = all((gate.value or 0) <= _MOST_GAIN_OF_TRADES * (gate.limit or 0) for gate in missed)
    return is_in_reach and precision.options.verify and precision.halves is not None


def _traded(precision: Precision, model: Model, gates: Gates, gates_of: GatesOf) -> tuple[Searching | None, list[Gate]]:
    """The search of --minimize, as far as the budgets need it, and those that it misses. None if it ends unsound."""
    limits = gates if gates.has_floor else replace(gates, min_snr=POOR_DB)

    def budgets_of(report: Report) -> list[Gate]:
        return [gate for gate in gates_of(report) if gate.flag in BUDGET_FLAGS]

    try:
        searching = Searching(precision.module, precision.samples, precision.builder)
        trial = searching.meet_budgets(model, limits, budgets_of)
    except ArmcError:  # the samples cannot judge a trade
        return None, []
    is_sound = gates.has_floor or precision.meter.total(searching.planner(trial.recipe)).mean < worth.POOR
    return (searching, trial.missed) if trial.verdict.holds and is_sound else (None, [])


def _savings(missed: list[Gate], in_cheaper_builds: list[Gate]) -> dict[str, int]:
    savings = {}
    for gate in missed:
        values = [each.value or 0 for each in (gate, *in_cheaper_builds) if each.flag == gate.flag]
        savings[gate.flag] = round(values[0] - min(values))
    return savings

"""Chooses how a prepared model is quantized and built."""

from dataclasses import dataclass, field

from armc.backends.builds import Build
from armc.core.words import plural
from armc.data.folders import and_more
from armc.data.samples import Samples
from armc.diagnostics import diagnose, explain
from armc.diagnostics.growing_state import growing_state
from armc.facts.report import LayerError
from armc.facts.trades import Search, Traded, Widened
from armc.frontend import given_scales
from armc.ir.module import Module
from armc.options import Options
from armc.pipeline.assembling import price
from armc.pipeline.journal import Journal
from armc.pipeline.preparing import Prepared
from armc.pipeline.searching import Searching
from armc.pipeline.traded import widened
from armc.pipeline.within_limits import Outcome, within_limits
from armc.quantization.calibration import Calibration
from armc.quantization.observers import Observations
from armc.quantization.planning import Plan, float_plan
from armc.quantization.wild_samples import WildSamples
from armc.report.gates import Gates
from armc.search.building import Builder
from armc.search.ladder import Candidate
from armc.search.precision import Precision
from armc.search.recipe import Recipe
from armc.search.trials import GatesOf as GatesOf
from armc.verification import verify

_MOST_NAMED = 8


@dataclass
class Chosen:
    module: Module  # with its plan applied
    built: Build
    is_least_sram: bool  # --max-sram is out of reach, and no build that was tried is smaller
    ranges: tuple[Plan, Observations] | None = None  # what its tensors hold, and what calibration saw
    layer_errors: list[LayerError] = field(default_factory=list)
    widened: Widened | None = None
    unfitted: Samples | None = None  # if the weights were fitted: the calibration samples that were kept back
    is_steered: bool = False  # a limit made it another build than the default
    possible_savings: dict[str, int] = field(default_factory=dict)  # for each missed budget, in the least sound build
    traded: Traded | None = None
    search: Search | None = None
    plan_file: str | None = None


def choose(prepared: Prepared, options: Options, gates: Gates, gates_of: GatesOf, journal: Journal) -> Chosen:
    builder = Builder(options, lambda built: price(built, prepared, options))
    if not prepared.quantized:
        with journal.stage("quantize"):
            plan = float_plan(prepared.module, prepared.samples.calibration, options)
        return _built(plan, Recipe(), builder, prepared, journal)
    if options.follows_a_search:
        return _searched(prepared, builder, gates, gates_of, journal)
    return _measured(prepared, builder, gates, gates_of, journal)


def _measured(prepared: Prepared, builder: Builder, gates: Gates, gates_of: GatesOf, journal: Journal) -> Chosen:
    with journal.stage("quantize"):
        precision = Precision(prepared.module, prepared.samples.calibration, builder)
        if prepared.source.is_quantized:  # it was trained or tuned for the scales that it came with
            outcome = Outcome(precision.plain)
        else:
            outcome = within_limits(precision, prepared.source.model, gates, gates_of)
    if precision.left_out:
        journal.warnings.append(_left_out(precision.left_out, prepared))
    if outcome.searching:
        chosen = _from_search(prepared, outcome.searching, journal)
        chosen.unfitted, chosen.plan_file = outcome.searching.judged_on, None
    else:
        chosen = _from_candidate(prepared, precision, outcome.best, journal)
    chosen.is_steered, chosen.possible_savings = outcome.is_steered, outcome.possible_savings
    return chosen


def _from_candidate(prepared: Prepared, precision: Precision, best: Candidate, journal: Journal) -> Chosen:
    builder, options = precision.builder, precision.options
    with journal.stage("quantize"):
        journal.warnings += _range_warnings(prepared, best.calibration, best.plan)
    errors = _layer_errors(prepared, best.calibration, best.plan, options, journal)
    with journal.stage("lower"):  # first, since it builds the candidate
        changes = widened(precision.plain, best) if best.rung >= 0 or best.recipe.fitted else None
    chosen = _built(best.plan, best.recipe, builder, prepared, journal, best.built if best.is_built else None)
    chosen.layer_errors, chosen.ranges, chosen.widened = errors, (best.plan, best.calibration.seen), changes
    if best.is_coarser:
        for method in chosen.built.module.methods:
            method.rewrites.append("coarser weights")
    if best.recipe.fitted and precision.halves:
        chosen.unfitted = precision.halves.judged
    return chosen


def _left_out(wild: WildSamples, prepared: Prepared) -> str:
    files = prepared.samples.calibration.files
    names = [files[number] or str(number) for number in wild.numbers]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return (
        f"armc left out {plural(len(names), 'calibration sample')}: {', '.join(names[:_MOST_NAMED])}{more}. On them "
        f"{diagnose.where(wild.tensor, prepared.module)} reaches {wild.peak:,.5g}, and on all others at most "
        f"{wild.usual_peak:,.3g}. Inputs like them will be clipped: if they matter, use --int16."
    )


def _searched(prepared: Prepared, builder: Builder, gates: Gates, gates_of: GatesOf, journal: Journal) -> Chosen:
    options = builder.options
    with journal.stage("search" if options.minimize else "fit"):
        searching = Searching(prepared.module, prepared.samples.calibration, builder)
        if options.minimize:
            searching.minimize(options.minimize, prepared.source.model, gates, gates_of)
    if searching.rebuilt:
        prepared.source.model.remarks.note(
            f"{options.plan} is from an earlier armc, which built {searching.rebuilt[0]}"
            f"{and_more(len(searching.rebuilt) - 1)} in another way. Its decisions are carried over by module, and "
            "--minimize may find better ones."
        )
    return _from_search(prepared, searching, journal)


def _from_search(prepared: Prepared, searching: Searching, journal: Journal) -> Chosen:
    builder, options = searching.builder, searching.options
    calibration = searching.planner.calibration
    with journal.stage("quantize"):
        journal.warnings += _range_warnings(prepared, calibration, searching.planner.untraded)
        plan = searching.planner(searching.recipe)
    errors = _layer_errors(prepared, calibration, plan, options, journal)
    chosen = _built(plan, searching.recipe, builder, prepared, journal)
    chosen.layer_errors, chosen.ranges = errors, (searching.planner.untraded, calibration.seen)
    chosen.traded = searching.traded(chosen.built)
    chosen.search = searching.summary
    chosen.plan_file = searching.as_text
    return chosen


def _built(
    plan: Plan, recipe: Recipe, builder: Builder, prepared: Prepared, journal: Journal, trial: Build | None = None
) -> Chosen:
    """`trial` is the same build, not yet checked."""
    with journal.stage("lower"):
        module = trial.module if trial else builder.applied(plan, recipe)
        if prepared.quantized:
            given_scales.check_scales(module)
            journal.keep_graph("quantize", module.as_text)
        fastest = trial if trial and trial.passes_check() else builder.fastest(module, recipe)
        built, is_least_sram = builder.within_sram(fastest, recipe, checked=True)
        journal.keep_graph("place", lambda: module.as_text(built.refusals))
        journal.keep_delegates(built)
    return Chosen(module, built, is_least_sram)


def _sample_count(prepared: Prepared, options: Options) -> int:
    return min(options.verify_samples or verify.affordable_samples(prepared.module), len(prepared.samples.tests))


def _range_warnings(prepared: Prepared, calibration: Calibration, plan: Plan) -> list[str]:
    seen = calibration.seen
    return [*diagnose.mixed_ranges(plan, seen), *growing_state(plan, seen, prepared.samples.calibration)]


def clipped_tests(prepared: Prepared, chosen: Chosen, options: Options) -> list[str]:
    if not chosen.ranges or prepared.samples.source != "test":
        return []
    return list(diagnose.clipped_tests(*chosen.ranges, prepared.samples.tests, _sample_count(prepared, options)))


def _layer_errors(
    prepared: Prepared, calibration: Calibration, plan: Plan, options: Options, journal: Journal
) -> list[LayerError]:
    if not options.explain_error:
        return []
    with journal.stage("explain"):
        count = _sample_count(prepared, options)
        return explain.layer_errors(
            prepared.module, calibration, plan, prepared.samples.tests, count, options.resolved_target
        )

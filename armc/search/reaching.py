"""The bits that --minimize starts from: more where int8 misses the limits, and fewer where 16 are not needed."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from armc.quantization.draft import Overrides
from armc.quantization.planning import Plan, plan
from armc.quantization.simulator import Batches, Simulator, snr_db
from armc.search.accuracy_limits import Verdict
from armc.search.planner import Planner
from armc.search.recipe import Recipe
from armc.search.widening import widenings

_SAMPLES, _WITH_STATE = 8, 96
_SECOND_THOUGHTS = 8
_KEPT_SLACK_DB = 3  # fewer bits leave this much for the other trades

Judge = Callable[[Recipe], Verdict]


@dataclass(frozen=True)
class _Remedy:
    names: tuple[str, ...]
    price: float


def reach_limits(planner: Planner, judge: Judge, *, may_use_cpu: bool) -> Recipe:
    """With int16 for the fewest and cheapest tensors that it takes, and the CPU last. Or else the most accurate."""
    narrow = [Recipe(), Recipe(compensated=True), Recipe(fitted=True)]
    for recipe in narrow:
        if judge(recipe).holds:
            return recipe
    ranked = widenings(planner.calibration, planner.untraded, planner.shares, planner.options)
    remedies = [_Remedy(each.names, each.price) for each in ranked]
    wide = [replace(recipe, int16=_names(remedies)) for recipe in narrow[1:] if remedies]
    best = max([*narrow, *wide], key=lambda recipe: judge(recipe).slack_db)
    if judge(best).holds:
        return _fewest(remedies, lambda names: replace(best, int16=names), judge)
    fallbacks = _fallbacks(planner, planner(best)) if may_use_cpu else []
    if fallbacks and judge(replace(best, cpu=_names(fallbacks))).holds:
        return _fewest(fallbacks, lambda names: replace(best, cpu=names), judge)
    return best


def with_fewer_bits(planner: Planner, judge: Judge, start: Recipe) -> Recipe:
    """With int8 for the tensors that a rule gives 16 bits, as far as the limits can spare them."""
    if start.int16 or start.cpu or planner.options.int16 or judge(start).slack_db < _KEPT_SLACK_DB:
        return start
    widened = [node for node, tensor in planner.untraded.tensors.items() if tensor.qparams.dtype == "int16"]
    is_statistic = {node.name for node in widened if node.min_bits > 8 or node.is_constant}
    names = [node.name for node in widened if node.name not in is_statistic]
    if not names or planner.options.int16_layer:
        return start
    narrow = plan(planner.calibration, planner.options, Overrides(dict.fromkeys(names, 8)))
    ranked = widenings(planner.calibration, narrow, planner.meter.shares(narrow), planner.options)
    units = [each.names for each in reversed(ranked) if set(each.names) <= set(names)]  # the worst bargain first

    def recipe_of(count: int) -> Recipe:
        return replace(start, int8=[name for unit in units[:count] for name in unit])

    def is_too_noisy(count: int) -> bool:
        return judge(recipe_of(count)).slack_db < _KEPT_SLACK_DB

    return recipe_of(bisect.bisect_left(range(1, len(units) + 1), True, key=is_too_noisy))


def _names(remedies: Sequence[_Remedy]) -> list[str]:
    return [name for remedy in remedies for name in remedy.names]


def _fewest(ranked: Sequence[_Remedy], recipe_of: Callable[[list[str]], Recipe], judge: Judge) -> Recipe:
    """The best bargains first, until the limits hold. Then the dearest are left out where they still do."""

    def holds(chosen: Sequence[_Remedy]) -> bool:
        return judge(recipe_of(_names(chosen))).holds

    chosen = ranked[: bisect.bisect_left(range(len(ranked)), True, key=lambda count: holds(ranked[:count]))]
    for remedy in sorted(chosen[:-1], key=lambda each: -each.price)[:_SECOND_THOUGHTS]:
        others = [each for each in chosen if each is not remedy]
        if holds(others):
            chosen = others
    return recipe_of(_names(chosen))


def _fallbacks(planner: Planner, planned: Plan) -> list[_Remedy]:
    """Each operator that could run in float, by the noise that it adds alone for its work."""
    module = planned.module
    batches = Batches(module, planner.samples, _WITH_STATE if module.states else _SAMPLES)
    expected, bargains = batches.run(module), {}
    for node in module.nodes():
        if node.inputs and node.is_float and not planned.tensors[node].refusal:
            rounded = {node, *(x for x in node.inputs if x not in planned.layers)}
            layers = {node: planned.layers[node]} if node in planned.layers else {}
            actual = batches.run(module, Simulator(planned, planner.target, rounded, layers))
            remedy = _Remedy((node.name,), node.size + node.op.products(node))
            bargains[remedy] = 10 ** (-snr_db(expected, actual) / 10) / remedy.price
    return sorted(bargains, key=bargains.__getitem__, reverse=True)

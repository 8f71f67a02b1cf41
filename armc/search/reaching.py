"""Where int8 misses the floor: int16 for the fewest and cheapest tensors that reach it, and the CPU last."""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from armc.ir.graph import Node
from armc.quantization.draft import Draft, Overrides
from armc.quantization.planning import Plan
from armc.quantization.sharing import find_shared
from armc.quantization.simulator import Batches, Simulator, snr_db
from armc.search.accuracy_limits import Verdict
from armc.search.planner import Planner
from armc.search.recipe import Recipe
from armc.search.savings import Savings

_SAMPLES, _WITH_STATE = 8, 96
_SECOND_THOUGHTS = 8

Judge = Callable[[Recipe], Verdict]


@dataclass(frozen=True)
class _Remedy:
    name: str
    noise: float
    cost: float


def reach_floor(planner: Planner, judge: Judge, savings: Savings, *, may_use_cpu: bool) -> Recipe:
    """Or else the most accurate recipe."""
    plain, fitted = Recipe(), Recipe(fitted=True)
    if reaching := next((each for each in (plain, fitted) if judge(each).holds), None):
        return reaching
    tried = [plain, fitted]
    if planner.target.has_int16 and (remedies := _widenings(planner, savings)):
        tried += [replace(each, int16=[x.name for x in remedies]) for each in (plain, fitted)]
        if wide := next((each for each in tried[2:] if judge(each).holds), None):
            return _fewest(remedies, lambda names: Recipe(wide.fitted, int16=names), judge)
    start = max(tried, key=lambda each: judge(each).slack_db)
    remedies = _fallbacks(planner, planner(start)) if may_use_cpu else []
    if remedies and judge(replace(start, cpu=[each.name for each in remedies])).holds:
        return _fewest(remedies, lambda names: replace(start, cpu=names), judge)
    return start


def _fewest(remedies: Sequence[_Remedy], recipe_of: Callable[[list[str]], Recipe], judge: Judge) -> Recipe:
    """The best bargains first, until the floor holds. Then the dearest are left out where it still does."""

    def holds(chosen: Sequence[_Remedy]) -> bool:
        return judge(recipe_of([each.name for each in remedies if each in chosen])).holds

    ranked = sorted(remedies, key=lambda each: -each.noise / each.cost)
    chosen = ranked[: bisect.bisect_left(range(len(ranked)), True, key=lambda count: holds(ranked[:count]))]
    for remedy in sorted(chosen[:-1], key=lambda each: -each.cost)[:_SECOND_THOUGHTS]:
        if holds(others := [each for each in chosen if each is not remedy]):
            chosen = others
    return recipe_of([each.name for each in remedies if each in chosen])


def _noises(planner: Planner, plan: Plan, groups: Mapping[str, Sequence[Node]], *, weights: bool) -> dict[str, float]:
    """Of the outputs, if one group alone is quantized."""
    batches = Batches(plan.module, planner.samples, _WITH_STATE if plan.module.states else _SAMPLES)
    expected, noises = batches.run(plan.module), {}
    for name, nodes in groups.items():
        layers = {node: plan.layers[node] for node in nodes if weights and node in plan.layers}
        actual = batches.run(plan.module, Simulator(plan, planner.target, set(nodes), layers))
        noises[name] = 10 ** (-snr_db(expected, actual) / 10)
    return noises


def _widenings(planner: Planner, savings: Savings) -> list[_Remedy]:
    narrow = planner.untraded
    shared = find_shared(Draft(planner.module, planner.calibration.seen, planner.options, Overrides()))
    groups = {x.observed[0].name: x.members for x in shared.values() if not x.observed[0].is_constant}
    wide = planner(Recipe(int16=list(groups)))
    groups = {
        name: members
        for name, members in groups.items()
        if any(narrow.tensors[x].qparams.dtype != wide.tensors[x].qparams.dtype for x in members)
    }
    remedies = []
    for name, noise in _noises(planner, narrow, groups, weights=False).items():
        readers = {user: None for node in groups[name] for user in node.users}
        size = max(node.size for node in groups[name])
        cycles = sum(map(savings.cycles, readers)) + size / 16
        remedies.append(_Remedy(name, noise, cycles * (size if savings.worth.get("sram") else 1)))
    return remedies


def _fallbacks(planner: Planner, plan: Plan) -> list[_Remedy]:
    nodes = {x.name: x for x in plan.module.nodes() if x.inputs and x.is_float and not plan.tensors[x].refusal}
    groups = {name: [node, *(x for x in node.inputs if x not in plan.layers)] for name, node in nodes.items()}
    noises = _noises(planner, plan, groups, weights=True)
    return [_Remedy(name, noises[name], node.size + node.op.products(node)) for name, node in nodes.items()]

"""The tensors that could have 16 bits, in the order of the noise that this would remove for its price."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from armc.ir.graph import Node
from armc.ops.tables import Table
from armc.options import Options
from armc.quantization.calibration import Calibration
from armc.quantization.draft import Draft, Overrides
from armc.quantization.noise import Shares
from armc.quantization.planning import Plan
from armc.quantization.recomputing import is_copy
from armc.quantization.sharing import SharedQParams, find_shared, root
from armc.quantization.widths import can_be_wide
from armc.search import estimates, worth
from armc.search.rounding import REMAINING_NOISE
from armc.targets.cost import Cost

_FIRST_PRICE, _STEP = 0.005, 1.6  # of the first rung, and from each to the next
_TABLE_BYTES = 2048 - 256  # that a 16-bit table takes more than an 8-bit one


@dataclass(frozen=True)
class Widening:
    names: tuple[str, ...]  # of the tensors that get 16 bits together
    noise: float  # that it removes
    price: float  # once those before it are taken


@dataclass(frozen=True)
class Rung:
    """The first so many widenings."""

    count: int
    noise: float  # that the gradients foresee, with compensated rounding
    price: float


def rungs_of(ranked: Sequence[Widening], shares: Shares) -> list[Rung]:
    """From none to all. A rung ends where the next widening would take its price past the next step."""
    noise = shares.of_tensors + REMAINING_NOISE * shares.of_weights
    rungs, limit = [Rung(0, noise, 0.0)], _FIRST_PRICE
    prices = list(itertools.accumulate(each.price for each in ranked))
    for count, (widening, price) in enumerate(zip(ranked, prices, strict=True), start=1):
        noise -= widening.noise
        if count == len(ranked) or prices[count] > limit:
            rungs.append(Rung(count, noise, price))
            limit = max(limit, price) * _STEP
    return rungs


def likeliest(rungs: Sequence[Rung], highest_price: float = math.inf) -> int:
    """The number of the rung that the estimates favour."""
    allowed = [number for number, rung in enumerate(rungs) if rung.price <= highest_price]
    return min(allowed, key=lambda number: worth.harm(rungs[number].noise) + rungs[number].price)


def estimated_cost(plan: Plan, options: Options) -> Cost:
    nodes = plan.module.nodes()
    weights = sum(layer.weight.numel() for layer in plan.layers.values())
    return Cost(
        round(estimates.total_cycles(nodes, options.resolved_target)), round(estimates.Memory(plan).first_peak), weights
    )


def widenings(calibration: Calibration, narrow: Plan, shares: Shares, options: Options) -> list[Widening]:
    """The best bargain first. Those that no gradient reaches come last."""
    plain, memory = estimated_cost(narrow, options), estimates.Memory(narrow)
    units = _units(calibration, narrow, options)
    noises = [shares.of_rounding(nodes) for nodes in units]

    def price_now(number: int) -> float:
        nodes = units[number]
        cycles = estimates.cycles_to_widen(nodes, options.resolved_target)
        cycles += estimates.total_cycles(filter(is_copy, nodes), options.resolved_target)
        return worth.price(plain, options.resolved_target, cycles, memory.growth(nodes), _added_flash(nodes))

    # A price changes as others raise the peak of memory, so the best is priced again before it is taken.
    queue = [(-noise / price_now(number), number) for number, noise in enumerate(noises)]
    heapq.heapify(queue)
    found = []
    while queue:
        _, number = heapq.heappop(queue)
        price = price_now(number)
        entry = (-noises[number] / price, number)
        if queue and entry > queue[0]:
            heapq.heappush(queue, entry)
        else:
            memory.widen(units[number])
            found.append(Widening(tuple(node.name for node in units[number]), noises[number], price))
    return found


def _added_flash(nodes: Sequence[Node]) -> int:
    """Their constants grow with them, and one may be an embedding table that is most of the model."""
    constants = {x for node in nodes for x in node.inputs if x.is_constant and x.is_float}
    return sum(x.size for x in constants) + _TABLE_BYTES * sum(isinstance(node.op, Table) for node in nodes)


def _units(calibration: Calibration, narrow: Plan, options: Options) -> list[list[Node]]:
    """The tensors that get 16 bits together. Those that share a scale do."""
    draft = Draft(calibration.module, calibration.seen, options, Overrides())
    shared = find_shared(draft)
    leaders = {group: group for group in shared.values()}
    for node, group in shared.items():
        operand = _operand_of_the_same_width(node, group, narrow)
        if operand:
            old, new = leaders[group], leaders[shared[root(operand)]]
            leaders.update({each: new for each, leader in leaders.items() if leader is old})
    units = defaultdict[SharedQParams, list[Node]](list)
    for group, leader in leaders.items():
        is_free = not any(x in draft.hard.stored_as or x.op.given_qparams for x in group.observed)
        if is_free and can_be_wide(group, draft.target):
            for node in group.members:
                tensor = narrow.tensors[node]
                is_rounded = narrow.is_quantized(node) and not node.is_constant and not tensor.is_whole
                if is_rounded and tensor.qparams.dtype == "int8":
                    units[leader].append(node)
    return list(units.values())


def _operand_of_the_same_width(node: Node, group: SharedQParams, narrow: Plan) -> Node | None:
    if isinstance(node.op, Table) and node.inputs[0].is_private:
        return node.inputs[0]  # or the two could not be fused
    # A join that keeps its operands' steps shows no noise, but would round them again if they alone were wider.
    joined = [x for x in node.op.carried(node) if x in group.requantized and not x.is_constant]
    if joined and all(narrow.tensors[x].qparams == narrow.tensors[node].qparams for x in joined):
        return joined[0]
    return None

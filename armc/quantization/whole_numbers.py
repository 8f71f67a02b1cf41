"""Floats that hold whole numbers. Their scale must be exact, or a cast reads 2.98 for 3 and gives 2."""

import math
from collections.abc import Mapping

import numpy as np

from armc.core.dag import ordered
from armc.core.errors import Refusal
from armc.core.qparams import QParams
from armc.ir.counters import counting_nodes, feedback
from armc.ir.graph import Node, are_whole
from armc.ops.arithmetic import Add, Affine, Sub
from armc.ops.logic import Compare
from armc.ops.tables import Table, sample
from armc.quantization.draft import Draft

_PROBES = 101
_LARGEST_EXACT_FLOAT = 2**24  # anything larger is a mask, and no count
_LARGEST_INT16 = 2**15 - 1
_IN_FRACTIONS = Refusal(
    "it counts in fractions, which are exact only in float", "count in whole numbers, and multiply by the step"
)


def mark_whole_numbers(draft: Draft) -> None:
    """Where a cast or a comparison reads them, they get the bits that it takes, or stay in float."""
    hard, counting = draft.hard, counting_nodes(draft.module)
    counters = {node: sources for node, sources in feedback(draft.module).items() if node in counting and node.is_float}
    whole_counters = _find_whole_numbers(draft, counters, counting)
    for node in hard.whole:
        # An input keeps room for the fractions that calibration did not show.
        is_input = not (node.inputs or node.is_constant or node in counters)
        is_long = node.op.divides_whole and not whole_number_qparams(*draft.seen[node].range, "int8")
        if is_input or (is_long and hard.whole.issuperset(node.inputs)):
            hard.wide.add(node)
    read_exactly: set[Node] = set()
    for counter, sources in counters.items():
        cycle = _cycle(counter, sources, counting)
        tested = _tested_after(cycle, counting)
        if counter in whole_counters:
            read_exactly.update(cycle)
            _make_room_for_limits(draft, counter, [*cycle, *tested])
        elif tested or any(map(_accumulates, cycle)):
            # Ten rounded steps of 0.1 need not add up to 1, and no scale puts them where PyTorch's floats do.
            hard.refuse([*cycle, *tested], _IN_FRACTIONS)
    for node in (node for node in reversed(draft.nodes) if node in hard.whole and not node.is_constant):
        low, high = draft.seen[node].range
        peak = max(-low, high)
        if node in hard.bounds or peak > _LARGEST_EXACT_FLOAT:
            continue
        readers = [user for user in node.users if user in read_exactly or _tells_neighbours_apart(draft, user)]
        if node in counting:
            readers += [user for user in node.users if isinstance(user.op, Compare)]
        if not readers and node not in read_exactly:
            continue
        read_exactly.add(node)
        if whole_number_qparams(low, high, "int8"):
            continue
        hard.wide.add(node)
        fits = not draft.target.core and whole_number_qparams(low, high, "int16")
        # An int16 table is straight between its entries.
        if not fits or any(np.diff(_table_steps(draft, user)).any() for user in readers):
            refusal = Refusal(f"it needs whole numbers up to {peak:,.0f} exactly", "do this arithmetic in int32")
            hard.refuse((node, *readers), refusal)


def _find_whole_numbers(draft: Draft, counters: Mapping[Node, list[Node]], counting: set[Node]) -> set[Node]:
    """Fills `hard.whole`, and gives the counters in it. A counter is whole if, being so, it gets only whole numbers."""
    whole = draft.hard.whole
    assumed = {counter for counter in counters if draft.seen[counter].is_whole and draft.seen[counter].is_finite}
    while True:
        whole.clear()
        whole.update(assumed)
        for node in draft.nodes:
            if not node.is_float or node in counters or not draft.seen[node].is_finite:
                continue
            if _gives_whole_numbers(draft, node) or _is_whole_limit(draft, node, counting):
                whole.add(node)
        wrong = {counter for counter in assumed if not whole.issuperset(counters[counter])}
        if not wrong:
            return assumed
        assumed -= wrong


def _is_whole_limit(draft: Draft, node: Node, counting: set[Node]) -> bool:
    """An input that says how far to count."""
    if node.inputs or node.is_constant or not draft.seen[node].is_whole:
        return False
    tests = [reader for reader in node.readers if isinstance(reader.op, Compare)]
    return any(not counting.isdisjoint(test.inputs) for test in tests)


def _cycle(counter: Node, sources: list[Node], counting: set[Node]) -> list[Node]:
    """The counter, and the floats by which its next values are computed."""
    steps = ordered([counter, *sources], inputs_of=lambda node: [x for x in node.inputs if x in counting])
    return [node for node in steps if node.is_float]


def _tested_after(cycle: list[Node], counting: set[Node]) -> list[Node]:
    """The comparisons that depend on a counter, and the steps from it to them."""
    after = ordered(cycle, inputs_of=lambda node: node.users if node in counting else ())
    tests = [node for node in after if isinstance(node.op, Compare)]
    return ordered(tests, inputs_of=lambda node: [x for x in node.inputs if x in counting and x in after])


def _make_room_for_limits(draft: Draft, counter: Node, nodes: list[Node]) -> None:
    """A counter must reach what it is compared with, even if calibration ends long before."""
    tests = [node for node in nodes if isinstance(node.op, Compare)]
    limits = [float(end) for test in tests for x in test.inputs if x.is_constant for end in x.example.aminmax()]
    limits = [limit for limit in limits if abs(limit) <= _LARGEST_EXACT_FLOAT]
    usual = whole_number_qparams(*draft.seen[counter].range, "int8")
    if all(usual and usual.bounds[0] <= limit < usual.bounds[1] for limit in limits):
        return
    peak = max(map(abs, [*limits, *draft.seen[counter].range]))
    if draft.target.core or peak >= _LARGEST_INT16:
        draft.hard.refuse(nodes, Refusal(f"it counts up to {peak:,.0f} in a float", "count in an integer tensor"))
        return
    for node in draft.hard.whole.intersection(nodes):
        draft.hard.wide.add(node)
        draft.hard.bounds[node] = (-_LARGEST_INT16, _LARGEST_INT16)


def _accumulates(node: Node) -> bool:
    if isinstance(node.op, Affine):
        return bool((node.op.scale == 1).all())
    return isinstance(node.op, (Add, Sub))


def _table_steps(draft: Draft, node: Node) -> np.ndarray:
    """How a table of whole numbers changes from each operand to the next."""
    if not (isinstance(node.op, Table) and node in draft.hard.whole):
        return np.zeros(1)
    low, high = draft.seen[node.inputs[0]].range
    return np.diff(sample(node.op.function, np.arange(low, min(high, low + 2**16) + 2)))


def _tells_neighbours_apart(draft: Draft, node: Node) -> bool:
    steps = _table_steps(draft, node)
    jumps = np.abs(steps).max() > np.ptp(np.cumsum([0, *steps])) / 16  # as a remainder does
    return bool(jumps) or node.op.tells_neighbours_apart


def _gives_whole_numbers(draft: Draft, node: Node) -> bool:
    op = node.op
    if node.is_constant:
        return are_whole(node.example)
    if not node.inputs:
        return draft.seen[node].is_whole and draft.seen[node].high > draft.seen[node].low + 1 and _is_divided(node)
    if isinstance(op, Table):
        return are_whole(sample(op.function, _probes(draft, node.inputs[0])))
    operands = op.carried(node) or node.inputs
    return op.rounds or (all(x in draft.hard.whole for x in operands if x.is_float) and op.keeps_whole_numbers)


def _is_divided(node: Node, depth: int = 4) -> bool:
    """Whether a rounded quotient or a remainder follows from it element by element."""
    steps = [user for user in node.users if user.op.pointwise or user.op.moves_data]
    return any(step.op.divides_whole or (depth and _is_divided(step, depth - 1)) for step in steps)


def _probes(draft: Draft, source: Node) -> np.ndarray:
    low, high = draft.seen[source].range if draft.seen[source].is_finite else (0, 0)
    # Wider than what was seen, on which a smooth function may be flat, and at no round values.
    points = np.linspace(low - math.pi, high + math.e, _PROBES)
    near_zero = np.outer([-1, 1], np.geomspace(0.011, 110, 9)).ravel()  # where all of a sigmoid's slope may lie
    points = np.concatenate([points, near_zero.clip(low, high)])
    return np.sort(points.round() if source in draft.hard.whole else [*points, *np.linspace(low, high, _PROBES)])


def whole_number_qparams(low: float, high: float, dtype: str) -> QParams | None:
    """Parameters with which every whole number in range is exact, with room for more, if there are any."""
    low, high = min(low, 0), max(high, 1)
    if dtype == "int16":
        scale = 2.0 ** math.ceil(math.log2(2 * max(-low, high) / 32768))
        return QParams("int16", scale) if scale <= 1 else None
    spare = 255 - (high - low)
    return QParams("int8", 1, -128 - round(low) + round(spare * -low / (high - low))) if spare >= 0 else None

"""Each tensor's quantization parameters. They are shared only to save a rescale, or to keep state from drifting."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from armc.core.qparams import BOOL, FLOAT, INT8, INT16, INT32, QParams
from armc.ir.graph import Node, Scaling
from armc.ops.casts import Cast
from armc.ops.reductions import Sum
from armc.ops.tables import ZOOM, Table, sample
from armc.quantization.draft import Draft
from armc.quantization.observers import PCM_STEP, Observer
from armc.quantization.powers import power_qparams
from armc.quantization.ranges import Response, best_range, observed_range, sloping_part
from armc.quantization.sharing import SharedQParams, find_shared, root
from armc.quantization.whole_numbers import whole_number_qparams
from armc.quantization.widths import can_be_wide, is_summed_square

# One of sixteen bits buys room for samples that are louder than calibration's.
_INT16_HEADROOM, _TABLE_HEADROOM = 2.0, 1.5
_SPARE_HEADROOM = 8.0  # of an output that has 16 bits although 13 would do: a fault lies far beyond healthy samples
_WEAKEST_GATE = 0.25  # the share of its whole range that a sigmoid or its like must use, to get all of it
_QUIET_HEADROOM = 8.0  # of decibels, which quieter sound takes far below calibration's


def integer_qparams(dtype: torch.dtype, truth: QParams = BOOL) -> QParams:
    """Integers are stored exactly, and int64 as int32."""
    exact = {torch.bool: truth, torch.uint8: QParams("int8", 1, -128), torch.int8: INT8, torch.int16: INT16}
    return FLOAT if dtype.is_floating_point else exact.get(dtype, INT32)


def choose_qparams(draft: Draft) -> dict[Node, QParams]:
    hard, groups = draft.hard, find_shared(draft)
    chosen: dict[SharedQParams, QParams] = {}

    def qparams_of(node: Node) -> QParams:
        if not node.is_float:
            return integer_qparams(node.dtype, BOOL if draft.target.has_bool else INT8)
        return chosen[groups[root(node)]]

    for shared in dict.fromkeys(groups.values()):
        dtype = next((hard.stored_as[node] for node in shared.observed if node in hard.stored_as), None)
        chosen[shared] = _pinned(shared, dtype) or _calibrated(draft, shared, dtype or _width(draft, shared))
    for node, shared in groups.items():
        is_bounded = any(each in hard.bounds for each in shared.observed)
        if node in hard.refusals or node in hard.whole or is_bounded or _pinned(shared, None):
            continue
        # Calibration may see nothing but float noise, as in the mean of a normalised tensor. A scale for that
        # would overflow the rescale as soon as the operands are rounded.
        finest = node.op.resolution(*(qparams_of(x).scale for x in node.inputs)) / 4
        if finest > chosen[shared].scale:
            chosen[shared] = replace(chosen[shared], scale=float(np.float32(finest)))
        if node.op.scaling is Scaling.JOIN:
            joined = list(map(qparams_of, shared.requantized))
            chosen[shared] = _kept(draft, shared, chosen[shared], joined) or chosen[shared]
    qparams: dict[Node, QParams] = {}
    for node in draft.nodes:
        qparams[node] = own = qparams_of(node)
        if own.dtype == "int16" and node.inputs and node not in draft.powers:
            qparams[node] = (
                _finer_squares(draft, node, own, qparams[node.inputs[0]]) or _finer_sum(draft, node, own) or own
            )
    return qparams | power_qparams(draft, qparams)


def _finer_sum(draft: Draft, node: Node, own: QParams) -> QParams | None:
    """The variance of a quiet row may be a few of the steps that a loud one needs."""
    if not isinstance(node.op, Sum) or node in draft.hard.bounds or not is_summed_square(node.inputs[0]):
        return None
    is_coarse = _response([node]) and own.scale * 64 > draft.seen[node].range[0]
    return QParams("int32", own.scale / ZOOM**2) if is_coarse else None


def _finer_squares(draft: Draft, node: Node, own: QParams, x: QParams) -> QParams | None:
    """Beside one outlier, the other squares in a sum may be too small even for 16 bits."""
    if not is_summed_square(node):
        return None
    total = node.users[0]
    count = node.size // total.size
    if own.scale <= draft.seen[total].range[0] / total.op.factor / count / 4 or count > 2**14:
        return None
    # No sum of `count` of them overflows, and a power of two is what the U55 can fuse.
    spare_bits = (count - 1).bit_length() if x.dtype == "int16" else 0
    return QParams("int32", x.scale**2 * node.op.factor * 2**spare_bits)


def _pinned(shared: SharedQParams, dtype: str | None) -> QParams | None:
    """The parameters that the model came with."""
    readers = [user for node in shared.observed for user in node.users]
    readers += [user for node in readers if node.op.limits and node.is_private for user in node.users]
    pins = [x.op.given_qparams for x in (*shared.observed, *readers) if x.op.given_qparams]
    return next((pin for pin in pins if dtype in (None, pin.dtype)), None)


def _width(draft: Draft, shared: SharedQParams) -> str:
    if not can_be_wide(shared, draft.target):
        return "int8"
    if draft.target.core:  # where 16 bits take three times as long or more, no rule may spend them
        return "int8" if draft.asked_wide.isdisjoint(shared.members) else "int16"
    if not draft.asked_narrow.isdisjoint(shared.members):
        return "int8" if draft.hard.wide.isdisjoint(shared.members) else "int16"
    return "int16" if any(map(draft.is_wide, shared.members)) else "int8"


def _calibrated(draft: Draft, shared: SharedQParams, dtype: str) -> QParams:
    nodes = shared.observed
    bounds = [draft.hard.bounds[node] for node in nodes if node in draft.hard.bounds]
    if bounds:
        return QParams.covering(min(low for low, _ in bounds), max(high for _, high in bounds), dtype)
    observed = [draft.seen[node] for node in nodes if draft.seen[node].is_finite]
    if not observed:
        return QParams(dtype)
    low, high = observed_range(observed)
    if len(nodes) == 1 and isinstance(nodes[0].op, Cast):
        source = nodes[0].inputs[0].dtype
        if source == torch.bool:
            return QParams.covering(0, 1, dtype)
        if source in (torch.uint8, torch.int8) and dtype == "int8":
            return integer_qparams(source)
    if draft.hard.whole.issuperset(nodes) and (low or high):
        return whole_number_qparams(low, high, dtype) or QParams.covering(low, high, dtype)
    if dtype == "int16":
        return _in_16_bits(draft, shared, observed)
    limits = _limits(draft, nodes, low, high)
    response = _response(nodes)
    low, high = best_range(observed, limits, response, may_clip=not any(map(_needs_extremes, nodes)))
    high = max(high, min(high * observed[0].headroom, limits[1]))
    if response:
        low, high = sloping_part(response, low, high, 1.0)
    return QParams.covering(low, high)


def _in_16_bits(draft: Draft, shared: SharedQParams, observed: Sequence[Observer]) -> QParams:
    nodes, (low, high) = shared.observed, observed_range(observed)
    if all(each.is_pcm for each in observed):  # on its own steps, or a power of two finer, it is exact
        return QParams("int16", PCM_STEP * min(2.0 ** math.ceil(math.log2(max(-low, high) * _INT16_HEADROOM)), 1))
    if draft.features.issuperset(nodes):
        return QParams.covering(low * _QUIET_HEADROOM, high * _QUIET_HEADROOM, "int16")
    response, is_widened = _response(nodes), not draft.widened.isdisjoint(nodes)
    if response and is_widened:
        return _on_round_knots(*_reach_of_a_table(response, low, high, observed[0].headroom))
    if response:  # the table's 512 pieces are the limit here, and not the bits
        return QParams.covering(*sloping_part(response, low, high, _TABLE_HEADROOM), "int16")
    floor, ceiling = _limits(draft, nodes, low, high)
    if isinstance(nodes[0].op, Table) and max(-low, high) > _WEAKEST_GATE and -1 <= floor <= ceiling <= 1:
        return QParams.covering(-1, 1, "int16")  # so that like gates share one table, which takes 2 KiB
    is_spare = any(node in draft.distances or (node.exits and node in draft.widened) for node in shared.members)
    headroom = _SPARE_HEADROOM if is_spare else _INT16_HEADROOM
    return QParams.covering(max(low * headroom, floor), min(high * headroom, ceiling), "int16")


def _reach_of_a_table(response: Response, low: float, high: float, headroom: float) -> tuple[float, float]:
    """All of a gate's slope, if the samples use a fair part of it. Like gates then share one table."""
    start, stop = sloping_part(response, low, high, headroom)
    far = 2 * max(-low, high) / _WEAKEST_GATE
    first, last = sloping_part(response, -far, far, 1.0)
    is_gate = -far / 2 < first < 0 < last < far / 2
    # Beside a pole, the rest of a function looks flat too. So the range may only grow.
    return (min(first, start), max(last, stop)) if is_gate else (start, stop)


def _on_round_knots(low: float, high: float) -> QParams:
    """Activations bend at round numbers such as 3, which a table's straight pieces follow best if they end there."""
    reach = max(-low, high) or 1.0
    power = 2.0 ** math.ceil(math.log2(reach))
    return QParams("int16", (0.75 * power if reach <= 0.75 * power else power) / 32768)


def _kept(draft: Draft, shared: SharedQParams, own: QParams, joined: Sequence[QParams]) -> QParams | None:
    """Values that join from one other scale keep it, which spares them a second rounding."""
    if len(set(joined)) != 1:
        return None
    other, seen = joined[0], [draft.seen[x].range for x in (*shared.observed, *shared.requantized)]
    (low, high), (floor, ceiling) = seen[0], np.array([other.bounds, *seen[1:]]).T
    fits = floor.min() <= low and high <= ceiling.max()
    return other if fits and other.dtype == own.dtype and other.scale < 2 * own.scale else None


def _needs_extremes(node: Node) -> bool:
    """Whether the largest values are the ones that count: scores that are ranked, here or by the firmware."""
    is_scores = bool(node.exits) and node.size == max(node.shape, default=1)
    return is_scores or any(x.op.needs_extremes for x in node.readers)


def _limits(draft: Draft, nodes: Sequence[Node], low: float, high: float) -> tuple[float, float]:
    """What no sample can exceed."""
    lows, highs = zip(*(_limits_of(draft, node, low, high) for node in nodes), strict=True)
    return min(lows), max(highs)


def _limits_of(draft: Draft, node: Node, low: float, high: float) -> tuple[float, float]:
    while node.op.scaling is Scaling.PICK or (node.op.is_view and node.op.scaling is Scaling.JOIN):
        node = node.inputs[0]
    limits = node.op.limits
    if limits:
        return limits[0], limits[1]
    if isinstance(node.op, Table) and draft.seen[node.inputs[0]].is_finite:
        first, last = draft.seen[node.inputs[0]].range
        reachable = sample(node.op.function, np.linspace(min(first * 2, first / 2), max(last * 2, last / 2), 1025))
        return min(float(reachable.min()), low), max(float(reachable.max()), high)
    return (low, high) if node.is_constant else (-math.inf, math.inf)


def _response(nodes: Sequence[Node]) -> Response | None:
    """The one function that reads these tensors, if there is one."""
    if not all(node.is_private and isinstance(node.users[0].op, Table) for node in nodes):
        return None
    table, *others = (node.users[0].op for node in nodes)
    if any(other.name != table.name or not other.name for other in others):
        return None
    return lambda points: sample(table.function, points)

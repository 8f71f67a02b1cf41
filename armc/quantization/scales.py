"""Gives every tensor its grid. Tensors share one only where that saves a rescale or keeps state from drifting."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from armc.core.dag import Graph
from armc.core.qparams import BOOL, FLOAT, INT8, INT16, INT32, QParams
from armc.ir.graph import Node, Scaling
from armc.ops.arithmetic import Clamp
from armc.ops.casts import Cast
from armc.ops.matmul import MatMul
from armc.ops.normalization import Softmax
from armc.ops.portable import Portable
from armc.ops.prequantized import Requantize
from armc.ops.reductions import ArgMax, ReduceMinMax, Sum
from armc.ops.tables import ZOOM, Table, sample
from armc.quantization.ranges import Response, best_range, observed_range, sloping_part
from armc.quantization.sharing import Family, root
from armc.quantization.whole_numbers import whole_number_qparams
from armc.quantization.widths import is_summed_square
from armc.targets import Target

# One of sixteen bits buys room for samples that are louder than calibration's.
_INT16_HEADROOM, _TABLE_HEADROOM = 2.0, 1.5


def integer_qparams(dtype: torch.dtype, truth: QParams = BOOL) -> QParams:
    """Integers are stored exactly, and int64 as int32."""
    grids = {torch.bool: truth, torch.uint8: QParams("int8", 1, -128), torch.int8: INT8, torch.int16: INT16}
    return FLOAT if dtype.is_floating_point else grids.get(dtype, INT32)


def assign_grids(
    graph: Graph[Node], families: Mapping[Node, Family], target: Target, asked: Mapping[Node, str]
) -> None:
    """`asked` holds the widths that the user chose for inputs and outputs."""
    chosen: dict[Family, QParams] = {}

    def grid_of(node: Node) -> QParams:
        if not node.is_float:
            return integer_qparams(node.dtype, BOOL if target.has_bool else INT8)
        return chosen[families[root(node)]]

    for family in dict.fromkeys(families.values()):
        dtype = next((asked[end] for end in family.ends if end in asked), None)
        chosen[family] = _pinned(family, dtype) or _calibrated(family, dtype or _width(family, target))
    for node, family in families.items():
        if node.refusal or node.is_whole or _pinned(family, None) or any(end.bounds for end in family.ends):
            continue
        # Calibration may see nothing but float noise, as in the mean of a normalised tensor. A grid for that
        # would overflow the rescale as soon as the operands are rounded.
        if (finest := node.op.resolution(*(grid_of(x).scale for x in node.inputs)) / 4) > chosen[family].scale:
            chosen[family] = replace(chosen[family], scale=float(np.float32(finest)))
        if node.op.scaling is Scaling.JOIN:
            chosen[family] = _kept(family, chosen[family], list(map(grid_of, family.guests))) or chosen[family]
    for node in graph.nodes():
        node.qparams = grid_of(node)
        node.qparams = _finer_squares(node) or _finer_sum(node) or node.qparams


def _finer_sum(node: Node) -> QParams | None:
    """The variance of a quiet row may be a few of the steps that a loud one needs."""
    if not isinstance(node.op, Sum) or node.qparams.dtype != "int16" or node.bounds or not (sums := node.statistics):
        return None
    if not is_summed_square(node.inputs[0]) or not _response([node]) or node.qparams.scale * 64 <= sums.range[0]:
        return None
    return QParams("int32", node.qparams.scale / ZOOM**2)


def _finer_squares(node: Node) -> QParams | None:
    """Beside one outlier, the other squares in a sum may be too small even for 16 bits."""
    if not is_summed_square(node) or node.qparams.dtype != "int16" or not (sums := (total := node.users[0]).statistics):
        return None
    count = node.size // total.size
    if node.qparams.scale <= sums.range[0] / total.op.factor / count / 4 or count > 2**14:
        return None
    x = node.inputs[0].qparams
    # No sum of `count` of them overflows, and a power of two is what the U55 can fuse.
    spare_bits = (count - 1).bit_length() if x.dtype == "int16" else 0
    return QParams("int32", x.scale**2 * node.op.factor * 2**spare_bits)


def _pinned(family: Family, dtype: str | None) -> QParams | None:
    """The grid that the model came with."""
    readers = [user for end in family.ends for user in end.users]
    readers += [user for node in readers if isinstance(node.op, Clamp) and node.is_private for user in node.users]
    pins = [node.op.qparams for node in (*family.ends, *readers) if isinstance(node.op, Requantize) and node.op.qparams]
    return next((pin for pin in pins if dtype in (None, pin.dtype)), None)


def _readers(node: Node) -> list[Node]:
    """Seen through whatever only moves the tensor."""
    moved = (
        _readers(user) if user.op.scaling is Scaling.PICK and user.op.moves_data else [user] for user in node.users
    )
    return [reader for readers in moved for reader in readers]


def _width(family: Family, target: Target) -> str:
    readers = [reader for end in family.ends for reader in _readers(end)]
    only_multiplied = all(isinstance(x.op, MatMul) for x in readers) and not any(end.exits for end in family.ends)
    if target.core or (only_multiplied and not (target.has_int16 and target.has_int16_matmul)):
        return "int8"
    return "int16" if any(node.wide for node in family.members) else "int8"


def _calibrated(family: Family, dtype: str) -> QParams:
    ends = family.ends
    if bounds := [node.bounds for node in ends if node.bounds]:
        return QParams.covering(min(low for low, _ in bounds), max(high for _, high in bounds), dtype)
    observed = [node.statistics for node in ends if node.statistics and node.statistics.is_finite]
    if not observed:
        return QParams(dtype)
    low, high = observed_range(observed)
    if len(ends) == 1 and isinstance(ends[0].op, Cast):
        if (source := ends[0].inputs[0].dtype) == torch.bool:
            return QParams.covering(0, 1, dtype)
        if source in (torch.uint8, torch.int8) and dtype == "int8":
            return integer_qparams(source)
    if all(end.is_whole for end in ends) and (low or high):
        return whole_number_qparams(low, high, dtype) or QParams.covering(low, high, dtype)
    limits = _limits(ends, low, high)
    if dtype == "int16":
        if response := _response(ends):  # the table's 512 pieces are the limit here, and not the codes
            return QParams.covering(*sloping_part(response, low, high, _TABLE_HEADROOM), dtype)
        return QParams.covering(max(low * _INT16_HEADROOM, limits[0]), min(high * _INT16_HEADROOM, limits[1]), dtype)
    return QParams.covering(
        *best_range(observed, limits, _response(ends), may_clip=not any(map(_needs_extremes, ends)))
    )


def _kept(family: Family, own: QParams, guests: Sequence[QParams]) -> QParams | None:
    """Values that join from one other grid stay on it, which spares them a second rounding."""
    if len(set(guests)) != 1:
        return None
    grid, seen = guests[0], [x.statistics.range for x in (*family.ends, *family.guests) if x.statistics]
    (low, high), (floor, ceiling) = seen[0], np.array([grid.bounds, *seen[1:]]).T
    fits = floor.min() <= low and high <= ceiling.max()
    return grid if fits and grid.dtype == own.dtype and grid.scale < 2 * own.scale else None


def _needs_extremes(node: Node) -> bool:
    """Whether the largest values are the ones that count: scores that are ranked, here or by the firmware."""
    is_scores = bool(node.exits) and node.size == max(node.shape, default=1)
    return is_scores or any(isinstance(x.op, (ReduceMinMax, ArgMax, Softmax, Portable)) for x in _readers(node))


def _limits(ends: Sequence[Node], low: float, high: float) -> tuple[float, float]:
    """What no sample can exceed."""
    node = ends[0]
    while node.op.scaling is Scaling.PICK or isinstance(node.op, Requantize):
        node = node.inputs[0]
    if len(ends) > 1:
        return -math.inf, math.inf
    if isinstance(node.op, Clamp):
        return min(node.op.low, node.op.high), node.op.high
    if isinstance(node.op, Table) and (source := node.inputs[0].statistics) and source.is_finite:
        first, last = source.range
        reachable = sample(node.op.function, np.linspace(min(first * 2, first / 2), max(last * 2, last / 2), 1025))
        return min(float(reachable.min()), low), max(float(reachable.max()), high)
    return (low, high) if node.is_constant else (-math.inf, math.inf)


def _response(ends: Sequence[Node]) -> Response | None:
    """The one function that reads these tensors, if there is one."""
    if not all(end.is_private and isinstance(end.users[0].op, Table) for end in ends):
        return None
    table, *others = (end.users[0].op for end in ends)
    if any(other.name != table.name or other.name == "chain" for other in others):
        return None
    return lambda points: sample(table.function, points)

"""Gives every tensor its grid. Tensors share one only where that saves a rescale or keeps state from drifting."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
import torch

from armc.dag import Graph, ordered
from armc.ops.arithmetic import Cast, Clamp
from armc.ops.base import Node, Scaling
from armc.ops.matmul import MatMul
from armc.ops.prequantized import Regrid
from armc.ops.tables import Table, sample
from armc.quant import BOOL, FLOAT, INT8, INT16, INT32, Quant
from armc.quantization.ranges import Response, best_range, observed_range
from armc.targets import Target

# One of sixteen bits buys room for samples that are louder than calibration's.
_INT16_HEADROOM = 2.0


def integer_grid(dtype: torch.dtype, truth: Quant = BOOL) -> Quant:
    """Integers are stored exactly, and int64 as int32."""
    grids = {torch.bool: truth, torch.uint8: Quant("int8", 1, -128), torch.int8: INT8, torch.int16: INT16}
    return FLOAT if dtype.is_floating_point else grids.get(dtype, INT32)


def inherits(node: Node) -> bool:
    return node.op.scaling in (Scaling.PICK, Scaling.BLEND)


def _root(node: Node) -> Node:
    while inherits(node):
        node = node.inputs[0]
    return node


def heir(node: Node) -> Node | None:
    """The one reader whose grid a node can take at no loss: what saturates there would not get past it anyway."""
    if node.is_private and node.bounds is None and not getattr(node.op, "quant", None):
        user = node.users[0]
        if user.op.scaling in (Scaling.PICK, Scaling.JOIN) and node in user.op.carried(user):
            return user
    return None


class _Groups:
    """Sets of tensors that must share a grid."""

    def __init__(self) -> None:
        self.of: dict[Node, list[Node]] = {}

    def join(self, nodes: Iterable[Node]) -> None:
        members = list(dict.fromkeys(member for node in nodes for member in self.of.get(node, [node])))
        self.of.update(dict.fromkeys(members, members))


def _kept_values(read: Node, write: Node) -> list[Node]:
    """The tensors through which a state's old values reach its new ones."""
    reached = {read}
    for node in ordered([write]):
        if any(x in reached for x in node.op.carried(node)):
            reached.add(node)
    path, stack = {}, [write]
    while stack:
        if (node := stack.pop()) not in path:
            path[node] = None
            stack += [x for x in node.op.carried(node) if x in reached]
    return [read, *path]


def shared_groups(graph: Graph[Node], states: Sequence[tuple[Node, Node]]) -> dict[Node, list[Node]]:
    groups, ties = _Groups(), defaultdict[Hashable, list[Node]](list)
    for read, write in states:
        if read.is_float:
            source = _root(write.inputs[0])
            computed = [source] if source.inputs and not source.has_hints else []
            groups.join(map(_root, [*_kept_values(read, write), *computed]))
    for node in graph.nodes():
        if node.tie and not inherits(node) and not node.is_constant:
            ties[node.tie].append(node)
    for members in ties.values():
        groups.join(members)
    return groups.of


class Grids:
    def __init__(
        self, graph: Graph[Node], groups: Mapping[Node, list[Node]], target: Target, widths: Mapping[Node, str]
    ) -> None:
        self.graph, self.groups, self.target, self.widths = graph, groups, target, widths
        self.chosen: dict[Node, Quant] = {}

    def assign(self) -> None:
        for node in self.graph.nodes():
            if not node.is_float:
                node.quant = integer_grid(node.dtype, BOOL if self.target.has_bool else INT8)
            elif inherits(node):
                node.quant = node.inputs[0].quant
            else:
                node.quant = self._grid(node)

    def _grid(self, node: Node) -> Quant:
        chain = [node]
        while chain[-1] not in self.groups and chain[-1] not in self.widths and (user := heir(chain[-1])):
            chain.append(user)
        end = chain[-1]
        members = self.groups.get(end, [end])
        if members[0] not in self.chosen:
            self.chosen[members[0]] = self._choose(members, chain)
        return self.chosen[members[0]]

    def _choose(self, members: list[Node], chain: list[Node]) -> Quant:
        end = chain[-1]
        readers = [user for member in members for user in member.users]
        for node in (*members, *(user for user in readers if len(set(readers)) == 1)):
            if (
                isinstance(node.op, Regrid)
                and node.op.quant
                and self.widths.get(end, node.op.quant.dtype) == node.op.quant.dtype
            ):
                return node.op.quant
        dtype = self._width(members, chain)
        if bounds := [node.bounds for node in members if node.bounds]:
            return Quant.covering(min(low for low, _ in bounds), max(high for _, high in bounds), dtype)
        observed = [node.statistics for node in members if node.statistics and node.statistics.is_finite]
        if not observed:
            return Quant(dtype)
        low, high = observed_range(observed)
        if kept := self._kept_grid(members, chain, dtype, low, high):
            return kept
        if isinstance(end.op, Cast) and len(members) == 1:
            return _whole_number_grid(end, low, high, dtype)
        limits = _limits(end, low, high) if len(members) == 1 else (0 if low >= 0 else -math.inf, math.inf)
        if dtype == "int16":
            room = _INT16_HEADROOM if any(node.inputs or not node.is_constant for node in members) else 1
            return Quant.covering(max(low * room, limits[0]), min(high * room, limits[1]), dtype)
        return Quant.covering(*best_range(observed, limits, _response(members)))

    def _width(self, members: list[Node], chain: list[Node]) -> str:
        if asked := next((self.widths[node] for node in members if node in self.widths), None):
            return asked
        readers = [user for member in members for user in _readers(member)]
        feeds_matmul = readers and all(isinstance(user.op, MatMul) for user in readers) and not chain[-1].exits
        if self.target.core or (feeds_matmul and not (self.target.has_int16 and self.target.has_int16_matmul)):
            return "int8"
        return "int16" if any(node.wide for node in (*members, *chain)) else "int8"

    def _kept_grid(self, members: list[Node], chain: list[Node], dtype: str, low: float, high: float) -> Quant | None:
        """A join of tensors that are on one grid already stays on it, unless its own would be much finer."""
        node = chain[0]
        if len(members) > 1 or node.op.scaling is not Scaling.JOIN or any(isinstance(each.op, Clamp) for each in chain):
            return None
        grids = {
            x.quant
            for each in chain
            for x in each.op.carried(each)
            if x not in chain and not x.is_constant and not heir(x)
        }
        if len(grids) != 1 or (grid := grids.pop()).dtype != dtype:
            return None
        own = [
            x.statistics
            for each in chain
            for x in each.op.carried(each)
            if x not in chain and (x.is_constant or heir(x)) and x.statistics
        ]
        fits = all(grid.bounds[0] <= each.low and each.high <= grid.bounds[1] for each in own)
        return grid if fits and grid.scale < 1.5 * Quant.covering(low, high, dtype).scale else None


def _readers(node: Node) -> list[Node]:
    return [reader for user in node.users for reader in (_readers(user) if user.op.scaling is Scaling.PICK else [user])]


def _limits(node: Node, low: float, high: float) -> tuple[float, float]:
    """What no sample can exceed."""
    while node.op.scaling is Scaling.PICK:
        node = node.inputs[0]
    if isinstance(node.op, Clamp):
        return min(node.op.low, node.op.high), node.op.high
    if isinstance(node.op, Table) and (source := node.inputs[0].statistics) and source.is_finite:
        reachable = sample(
            node.op.function,
            np.linspace(min(source.low * 2, source.low / 2), max(source.high * 2, source.high / 2), 1025),
        )
        return min(float(reachable.min()), low), max(float(reachable.max()), high)
    return (low, high) if node.is_constant else (-math.inf, math.inf)


def _response(members: list[Node]) -> Response | None:
    tables = [member.users[0].op for member in members if member.is_private and isinstance(member.users[0].op, Table)]
    if len(tables) < len(members) or (len(members) > 1 and {table.name for table in tables} & {"chain"}):
        return None
    return (lambda points: sample(tables[0].function, points)) if len({table.name for table in tables}) == 1 else None


def _whole_number_grid(cast: Node, low: float, high: float, dtype: str) -> Quant:
    """A grid on which every whole number in range is exact."""
    source = cast.inputs[0]
    if source.dtype == torch.bool:
        return Quant.covering(0, 1, dtype)
    if source.dtype in (torch.uint8, torch.int8) and dtype == "int8":
        return source.quant
    low, high = min(low, 0), max(high, 1)
    if dtype == "int8" and high - low <= 127:
        steps = 255 // math.ceil(2 * (high - low))
        return Quant("int8", 1 / steps, -128 - round(2 * low * steps))
    if dtype == "int8":
        return Quant("int8", 1, -128 - round(low)) if high - low <= 255 else Quant.covering(low, high)
    return Quant("int16", 2.0 ** math.ceil(math.log2(_INT16_HEADROOM * max(-low, high) / 32767)))

"""Rough cycles and memory of a graph, by which candidates are ranked. What a build really costs is asked of Vela."""

from collections.abc import Collection, Iterable

import numpy as np

from armc.ir.graph import Node
from armc.ir.interfaces import on_rows
from armc.quantization.planning import Plan
from armc.targets import Target

# In multiply-accumulates, as measured with Vela: a depthwise product, and one value of any other operation.
_DEPTHWISE, _ELEMENTWISE = 13, 64
_ELEMENTWISE_ON_A_CORE = 12  # instructions, where a product takes about one
_START = 100  # cycles of any operation
# Weights a cycle, which set the time of a layer with few pixels: from a U55's flash, and else by its operand's width.
_FROM_SLOW_FLASH, _FOR_8_BITS, _FOR_16_BITS = 1.1, 14, 3.5
_SLOWDOWN_ON_A_CORE = 2  # times its own time, that an operator gains if it reads or writes 16 bits
_TYPICAL_MACS = 128  # for TOSA and VGF, where only the proportions count


def cycles(node: Node, target: Target, *, reads_16_bits: bool = False) -> float:
    if not node.inputs or node.op.is_view or _is_fused(node):
        return 0.0
    products = node.op.products(node)
    if target.core:  # which has no lanes to leave idle
        return products + _ELEMENTWISE_ON_A_CORE * node.size
    if getattr(node.op, "groups", 1) > 1:
        products *= _DEPTHWISE
    values = node.size if products else max(x.size for x in (node, *node.inputs) if not x.is_constant)
    computing = max(products, _ELEMENTWISE * values) / _macs(target)
    if reads_16_bits:
        computing = max(2 * products / _macs(target), 1.25 * computing) + _START / 2
    weights = node.op.weight.numel() if node.op.has_free_weights else 0
    pace = _FOR_16_BITS if reads_16_bits else _FOR_8_BITS
    if target.has_slow_flash:
        pace = _FROM_SLOW_FLASH
    return _START + max(computing, weights / pace)


def total_cycles(nodes: Iterable[Node], target: Target) -> float:
    return sum(cycles(node, target) for node in nodes)


def cycles_to_widen(nodes: Collection[Node], target: Target) -> float:
    """What it adds to write these tensors in 16 bits, and to read them."""
    if target.core:
        touched = {*nodes, *(user for node in nodes for user in node.users)}
        return 1 + _SLOWDOWN_ON_A_CORE * sum(sorted(cycles(node, target) for node in touched))
    added = 1 + max(node.size for node in nodes) * _ELEMENTWISE / 8 / _macs(target)
    for reader in dict.fromkeys(user for node in nodes for user in node.users if user not in nodes):
        added += cycles(reader, target, reads_16_bits=True) - cycles(reader, target)
        if reader.op.pointwise and not reader.op.is_view:  # its other operand must be converted
            added += cycles(reader, target)
    return added


def _macs(target: Target) -> int:
    return target.npu.macs * target.npu.cores if target.npu else _TYPICAL_MACS


def _is_fused(node: Node) -> bool:
    """Whether it is an activation that the operation before it applies."""
    return node.op.pointwise and len(node.inputs) == 1 and node.inputs[0].is_private and node.op.gains is None


class Memory:
    """The bytes that are in use at each step of a plan, as tensors are widened."""

    def __init__(self, plan: Plan) -> None:
        nodes = [node for node in plan.module.nodes() if not node.is_constant]
        places = {node: place for place, node in enumerate(nodes)}
        self._lives: dict[Node, slice] = {}
        self._used = np.zeros(len(nodes))
        for node in nodes:
            if node.is_private and (_is_fused(node.users[0]) or node.users[0].op.is_view):
                continue  # it is never stored under this name
            last = len(nodes) if node.exits else max((places[user] for user in node.users), default=places[node])
            self._lives[node] = slice(places[node], last + 1)
            self._used[self._lives[node]] += node.size * plan.tensors[node].qparams.storage.itemsize
        self.first_peak = float(self._used.max())

    def growth(self, nodes: Iterable[Node]) -> float:
        """By how many bytes the peak would rise."""
        return float(self._with_wider(nodes).max() - self._used.max())

    def widen(self, nodes: Iterable[Node]) -> None:
        self._used = self._with_wider(nodes)

    def _with_wider(self, nodes: Iterable[Node]) -> np.ndarray:
        used = self._used.copy()
        for node in nodes:
            if node in self._lives:
                # Between two windowed operators, Vela can hold a few rows of a tensor at a time.
                is_tiled = node.is_private and all(_is_windowed(x) for x in (node, node.users[0]))
                used[self._lives[node]] += node.size / 8 if is_tiled else node.size
        return used


def _is_windowed(node: Node) -> bool:
    return node.rank == 4 and bool(node.inputs) and on_rows(node, range(1)) is not None

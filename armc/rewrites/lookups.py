"""Under --int16 a large embedding stays in 8 bits, as other weights do, with a scale for each row."""

from dataclasses import dataclass

from armc.core.qparams import QParams
from armc.ir.graph import Node, constant
from armc.ir.module import Method
from armc.ops.arithmetic import Mul
from armc.ops.indexing import Gather

_LARGE = 2**18  # elements
_LEAST_DEPTH = 16


@dataclass(frozen=True)
class _GatherUnitRows(Gather):
    """Each row of its table reaches 1 or -1."""

    @property
    def given_qparams(self) -> QParams:
        return QParams("int8", 1 / 127)


def narrow_tables(method: Method) -> None:
    """table[i]   becomes   (table / peaks)[i] * peaks[i]"""
    graph = method.graph
    if any(node.op.given_qparams for node in graph.nodes()):  # the model's own scales come first
        return
    for node in filter(_reads_large_table, graph.nodes()):
        table, indices = node.inputs
        peaks = table.example.abs().amax(2, keepdim=True)
        rows = _GatherUnitRows().on(constant(table.example / peaks.clamp(min=1e-30)), indices)
        graph.replace(node, Mul().on(rows, Gather().on(constant(peaks), indices)))
        method.rewrites.append("embedding in 8 bits with a scale for each row")


def _reads_large_table(node: Node) -> bool:
    if not node.op.is_lookup or not node.is_float or not node.inputs[0].is_constant:
        return False
    table = node.inputs[0]
    return table.size >= _LARGE and table.shape[2] >= _LEAST_DEPTH and bool(table.example.isfinite().all())

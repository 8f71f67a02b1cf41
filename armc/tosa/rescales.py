"""The two passes that own the rescale arithmetic. Both give the forms that Vela fuses."""

import math
from dataclasses import replace

import numpy as np

from armc.core.dag import Graph
from armc.core.qparams import Quant
from armc.tosa.build import as_int16, relabel, requantize
from armc.tosa.dialect import Node, verify

COMPARISONS = ("EQUAL", "GREATER", "GREATER_EQUAL")
INT32_ONLY = ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "ABS", "REDUCE_SUM", *COMPARISONS)

# The U55 fuses an addition's rescales only if the larger factor is exactly this.
HEADROOM = {"int8": 2**19, "int16": 2**14}


def insert_rescales(graph: Graph[Node]) -> None:
    graph.rewrite([widen_to_int32])


def fuse_rescales(graph: Graph[Node]) -> None:
    graph.rewrite([merge_rescales, drop_idle_rescale])


def legalize(graph: Graph[Node]) -> None:
    insert_rescales(graph)
    fuse_rescales(graph)
    for node in graph.nodes():
        verify(node)


def widen_to_int32(node: Node) -> Node | None:
    """op(int8, int8) -> int8   becomes   rescale(op(rescale(int8), rescale(int8)))"""
    if node.op not in INT32_ONLY or _is_plain_arithmetic(node):
        return None
    operands = list(node.inputs)
    if node.op in ("MAXIMUM", "MINIMUM"):
        # Both keep order, so saturating first changes nothing, and the U55 fuses only factors of 1 here.
        operands = [requantize(x, node.quant) for x in operands]
    elif {x.dtype for x in operands} == {"int8", "int16"}:
        # The NPU's two operands have one width.
        operands = list(map(as_int16, operands))
    scales = [x.quant.scale for x in operands]
    if node.op == "MUL":
        units, result_unit = scales, math.prod(scales)
    else:
        result_unit = _common_unit(operands)
        units = [result_unit] * len(operands)
    # Each operand gets a rescale of its own: the U55 does not fuse one that is shared.
    wide = [_widened(x, unit) for x, unit in zip(operands, units, strict=True)]
    if node.op in COMPARISONS:
        return Node(node.op, wide, node.quant)
    result = Node(node.op, wide, Quant("int32", result_unit), **node.attrs)
    return requantize(result, node.quant)


def _is_plain_arithmetic(node: Node) -> bool:
    """Whether the operator on the codes as they are gives the codes of the result."""
    if any(x.quant.is_narrow for x in (node, *node.inputs)):
        return False
    scales = [x.quant.scale for x in node.inputs]
    scales = [math.prod(scales)] if node.op == "MUL" else scales
    return all(
        math.isclose(scale, scales[0] if node.op in COMPARISONS else node.quant.scale, rel_tol=1e-7) for scale in scales
    )


def _common_unit(operands: list[Node]) -> float:
    coarsest = max(operands, key=lambda x: x.quant.scale)
    if all(math.isclose(x.quant.scale, coarsest.quant.scale, rel_tol=1e-7) for x in operands):
        return coarsest.quant.scale
    return coarsest.quant.scale / HEADROOM.get(coarsest.dtype, 1)


def _widened(x: Node, unit: float) -> Node:
    quant, factor = Quant("int32", unit), x.quant.scale / unit
    factors = np.array([1 if math.isclose(factor, 1, rel_tol=1e-7) else factor], np.float64)
    return x if x.quant == quant else Node("RESCALE", [x], quant, factors=factors)


def merge_rescales(outer: Node) -> Node | None:
    """rescale(rescale(x, a), b)   becomes   rescale(x, a * b)"""
    if outer.op != "RESCALE" or not outer.quant.is_narrow:
        return None  # a rescale to int32 fuses into its reader, which needs the narrow tensor before it
    seen = outer.inputs[0]
    inner = seen.inputs[0] if seen.op == "RESHAPE" and seen.shape == seen.inputs[0].shape else seen
    if inner.op != "RESCALE" or not (inner.is_private and seen.is_private):
        return None
    source = inner.inputs[0]
    if source.op == "TABLE" or source.dtype == "uint8" or seen.quant.zero_point != inner.quant.zero_point:
        return None  # an int16 TABLE fuses with its own 2**-7 alone
    # The inner saturation may be a folded ReLU, so it goes only where the outer one saturates first.
    ends = np.outer(np.subtract(seen.quant.codes, seen.quant.zero_point), outer.attrs["factors"])
    low, high = np.subtract(outer.quant.codes, outer.quant.zero_point)
    if ends[0].max() > low + 0.5 or ends[1].min() < high - 0.5:
        return None
    return Node("RESCALE", [source], outer.quant, factors=inner.attrs["factors"] * outer.attrs["factors"])


def drop_idle_rescale(node: Node) -> Node | None:
    """rescale(x, 1)   becomes   x, if the type and the zero point stay"""
    if node.op != "RESCALE" or replace(node.inputs[0].quant, scale=node.quant.scale) != node.quant:
        return None
    if node.dtype == "int32" and not np.all(node.attrs["factors"] == 1):
        return None
    return relabel(node.inputs[0], node.quant) if np.allclose(node.attrs["factors"], 1, rtol=1e-7, atol=0) else None

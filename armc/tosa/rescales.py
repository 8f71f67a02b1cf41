"""The two passes that own the rescale arithmetic. Both give the forms that Vela fuses."""

import math
from dataclasses import replace

import numpy as np

from armc.core.dag import Graph
from armc.core.qparams import QParams
from armc.tosa.build import as_int16, relabel, requantize
from armc.tosa.dialect import Value, verify

COMPARISONS = ("EQUAL", "GREATER", "GREATER_EQUAL")
INT32_ONLY = ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "ABS", "REDUCE_SUM", *COMPARISONS)

# The U55 fuses an addition's rescales only if the larger factor is exactly this.
HEADROOM = {"int8": 2**19, "int16": 2**14}


def insert_rescales(graph: Graph[Value]) -> None:
    graph.rewrite([widen_to_int32])


def fuse_rescales(graph: Graph[Value]) -> None:
    graph.rewrite([merge_rescales, drop_idle_rescale])


def legalize(graph: Graph[Value]) -> None:
    insert_rescales(graph)
    fuse_rescales(graph)
    for node in graph.nodes():
        verify(node)


def widen_to_int32(node: Value) -> Value | None:
    """op(int8, int8) -> int8   becomes   rescale(op(rescale(int8), rescale(int8)))"""
    if node.op not in INT32_ONLY or _is_plain_arithmetic(node):
        return None
    operands = list(node.inputs)
    if node.op in ("MAXIMUM", "MINIMUM"):
        # Both keep order, so saturating first changes nothing, and the U55 fuses only factors of 1 here.
        operands = [requantize(x, node.qparams) for x in operands]
    elif {x.dtype for x in operands} == {"int8", "int16"}:
        # The NPU's two operands have one width.
        operands = list(map(as_int16, operands))
    scales = [x.qparams.scale for x in operands]
    if node.op == "MUL":
        units, result_unit = scales, math.prod(scales)
    else:
        result_unit = _common_unit(operands)
        units = [result_unit] * len(operands)
    # Each operand gets a rescale of its own: the U55 does not fuse one that is shared.
    wide = [_widened(x, unit) for x, unit in zip(operands, units, strict=True)]
    if node.op in COMPARISONS:
        return Value(node.op, wide, node.qparams)
    result = Value(node.op, wide, QParams("int32", result_unit), **node.attrs)
    return requantize(result, node.qparams)


def _is_plain_arithmetic(node: Value) -> bool:
    """Whether the operator on the codes as they are gives the codes of the result."""
    if any(x.qparams.is_narrow for x in (node, *node.inputs)):
        return False
    scales = [x.qparams.scale for x in node.inputs]
    scales = [math.prod(scales)] if node.op == "MUL" else scales
    return all(
        math.isclose(scale, scales[0] if node.op in COMPARISONS else node.qparams.scale, rel_tol=1e-7)
        for scale in scales
    )


def _common_unit(operands: list[Value]) -> float:
    coarsest = max(operands, key=lambda x: x.qparams.scale)
    if all(math.isclose(x.qparams.scale, coarsest.qparams.scale, rel_tol=1e-7) for x in operands):
        return coarsest.qparams.scale
    return coarsest.qparams.scale / HEADROOM.get(coarsest.dtype, 1)


def _widened(x: Value, unit: float) -> Value:
    qparams, factor = QParams("int32", unit), x.qparams.scale / unit
    factors = np.array([1 if math.isclose(factor, 1, rel_tol=1e-7) else factor], np.float64)
    return x if x.qparams == qparams else Value("RESCALE", [x], qparams, factors=factors)


def merge_rescales(outer: Value) -> Value | None:
    """rescale(rescale(x, a), b)   becomes   rescale(x, a * b)"""
    if outer.op != "RESCALE" or not outer.qparams.is_narrow:
        return None  # a rescale to int32 fuses into its reader, which needs the narrow tensor before it
    seen = outer.inputs[0]
    inner = seen.inputs[0] if seen.op == "RESHAPE" and seen.shape == seen.inputs[0].shape else seen
    if inner.op != "RESCALE" or not (inner.is_private and seen.is_private):
        return None
    source = inner.inputs[0]
    if (
        source.op == "TABLE"
        or "uint8" in (source.dtype, outer.dtype)
        or seen.qparams.zero_point != inner.qparams.zero_point
    ):
        return None  # an int16 TABLE fuses with its own 2**-7 alone
    # The inner saturation may be a folded ReLU, so it goes only where the outer one saturates first.
    ends = np.outer(np.subtract(seen.qparams.limits, seen.qparams.zero_point), outer.attrs["factors"])
    low, high = np.subtract(outer.qparams.limits, outer.qparams.zero_point)
    if ends[0].max() > low + 0.5 or ends[1].min() < high - 0.5:
        return None
    return Value("RESCALE", [source], outer.qparams, factors=inner.attrs["factors"] * outer.attrs["factors"])


def drop_idle_rescale(node: Value) -> Value | None:
    """rescale(x, 1)   becomes   x, if the type and the zero point stay"""
    if node.op != "RESCALE" or replace(node.inputs[0].qparams, scale=node.qparams.scale) != node.qparams:
        return None
    if node.dtype == "int32" and not np.all(node.attrs["factors"] == 1):
        return None
    return relabel(node.inputs[0], node.qparams) if np.allclose(node.attrs["factors"], 1, rtol=1e-7, atol=0) else None

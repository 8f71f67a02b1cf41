"""The exact values of a legal integer graph, many times sooner than TOSA's reference model gives them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from armc.core import windows
from armc.core.dag import Graph
from armc.tosa.dialect import Value, fixed_points

Values = np.ndarray  # always int64


class Unpredictable(Exception):
    """The inputs lead a graph to where TOSA leaves the result open."""


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise Unpredictable(fault)


def evaluate(graph: Graph[Value], inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    values = {
        port: np.asarray(x).astype(np.int64).reshape(port.shape) for port, x in zip(graph.inputs, inputs, strict=True)
    }
    nodes = graph.nodes()
    last_reader = {source: node for node in nodes for source in node.inputs}
    for node in nodes:
        if node.op == "CONST":
            values[node] = node.attrs["values"]  # weights are widened a row at a time, where they are used
        elif node.inputs:
            is_layer = node.op.endswith("CONV2D")
            operands = (values[x] if is_layer else values[x].astype(np.int64, copy=False) for x in node.inputs)
            values[node] = _RULES[node.op](node, *operands).astype(np.int64, copy=False)
        for source in set(node.inputs):
            if last_reader[source] is node and source not in graph.outputs:
                del values[source]
    return [values[node].astype(node.qparams.storage) for node in graph.outputs]


def _exact(node: Value, values: Values) -> Values:
    limit = 2**47 if node.dtype == "int48" else 2**31
    _require(-limit <= values.min() and values.max() < limit, f"{node.op} overflows {node.dtype}")
    return values


def _centred(node: Value, x: Values, operand: int = 0) -> Values:
    return x.astype(np.int64, copy=False) - node.inputs[operand].qparams.zero_point


def _rescale(node: Value, x: Values) -> Values:
    multipliers, shifts = map(np.array, fixed_points(node))
    x, half = _centred(node, x), 1 << shifts - 1
    if node.inputs[0].dtype != "int48" and max(-x.min(), x.max() + 1) > half.min():
        _require(np.all((-half <= x) & (x < half)), "RESCALE overflows int32")
    if node.attrs.get("rounds_twice"):
        half = half + np.where(x < 0, -(2**30), 2**30) * (shifts > 31)
    x *= multipliers
    x += half
    x >>= shifts
    x += node.qparams.zero_point
    return np.clip(_exact(node, x) if node.dtype == "int32" else x, *node.qparams.limits, out=x)


def _table(node: Value, x: Values, table: Values) -> Values:
    if node.dtype == "int8":
        return np.asarray(table[x + 128])
    index, fraction = np.divmod(x + 32768, 128)
    return np.asarray(128 * table[index] + np.diff(table)[index] * fraction)


def _convolution(node: Value, x: Values, weight: Values, bias: Values) -> Values:
    x, steps = windows.padded(_centred(node, x), node.attrs["pad"]), (node.attrs["stride"], node.attrs["dilation"])
    if node.op == "CONV2D":
        return _exact(node, windows.convolved(x, weight, *steps) + bias)
    x = x.repeat(weight.shape[3], 3) if weight.shape[3] > 1 else x
    return _exact(node, windows.convolved_by_channel(x, weight.reshape(*weight.shape[:2], -1), *steps) + bias)


def _transposed_convolution(node: Value, x: Values, weight: Values, bias: Values) -> Values:
    (down, across), (batch, height, width, depth) = node.attrs["stride"], x.shape
    spread = np.zeros((batch, (height - 1) * down + 1, (width - 1) * across + 1, depth), np.int64)
    spread[:, ::down, ::across] = _centred(node, x)
    pad = [weight.shape[1 + end // 2] - 1 + amount for end, amount in enumerate(node.attrs["pad"])]
    return _exact(node, windows.convolved(windows.padded(spread, pad), weight[:, ::-1, ::-1], (1, 1), (1, 1)) + bias)


def _pooled(node: Value, x: Values, how: np.ufunc, padding: int = 0) -> Values:
    return windows.pooled(
        windows.padded(x, node.attrs["pad"], padding), how, node.attrs["kernel"], node.attrs["stride"]
    )


def _average(node: Value, x: Values) -> Values:
    sums, counts = (_pooled(node, each, np.add) for each in (_centred(node, x), np.ones_like(x[..., :1])))
    bits = np.frexp(counts - 1)[1].astype(np.int64)
    multipliers, shifts = ((2**30 + 1) << bits) // counts, 30 + bits
    return np.asarray(
        np.clip((sums * multipliers + (1 << shifts - 1) >> shifts) + node.qparams.zero_point, *node.qparams.limits)
    )


def _resize(node: Value, x: Values) -> Values:
    for axis in (0, 1):
        ratio, is_nearest = node.attrs["scale"][2 * axis : 2 * axis + 2], node.attrs["mode"] == "NEAREST"
        x = windows.resized(x, 1 + axis, node.shape[1 + axis], ratio, node.attrs["offset"][axis], nearest=is_nearest)
    return x


def _rows(values: Values, indices: Values) -> tuple[Values, Values]:
    _require(indices.min() >= 0 and indices.max() < values.shape[1], "an index is out of range")
    return np.arange(len(values))[:, None], indices


def _scatter(node: Value, values: Values, indices: Values, updates: Values) -> Values:
    _require(np.diff(np.sort(indices)).all(), "SCATTER's indices repeat")
    values = values.copy()
    values[_rows(values, indices)] = updates
    return values


def _places(bits: Values) -> Values:
    _require(bits.min() >= 0 and bits.max() < 32, "a shift is out of range")
    return bits


def _quotient(node: Value, x: Values, y: Values) -> Values:
    _require(y.all(), "INTDIV divides by zero")
    return _exact(node, np.sign(x) * np.sign(y) * (np.abs(x) // np.abs(y)))


def _shifted_right(node: Value, x: Values, bits: Values) -> Values:
    return np.asarray(x + (1 << _places(bits) >> 1) * node.attrs.get("rounds", False) >> bits)


def _plain(function: Callable[..., Values], *, may_overflow: bool = False) -> Callable[..., Values]:
    return lambda node, *operands: _exact(node, function(*operands)) if may_overflow else function(*operands)


_RULES: dict[str, Callable[..., Values]] = {
    "ADD": _plain(np.add, may_overflow=True),
    "SUB": _plain(np.subtract, may_overflow=True),
    "MUL": _plain(np.multiply, may_overflow=True),
    "ABS": _plain(np.abs, may_overflow=True),
    "INTDIV": _quotient,
    "MAXIMUM": _plain(np.maximum),
    "MINIMUM": _plain(np.minimum),
    "EQUAL": _plain(np.equal),
    "GREATER": _plain(np.greater),
    "GREATER_EQUAL": _plain(np.greater_equal),
    **{
        f"{kind}_{name.upper()}": _plain(getattr(np, f"{kind.lower()}_{name}"))
        for kind, name in itertools.product(("LOGICAL", "BITWISE"), ("and", "or", "xor", "not"))
    },
    "LOGICAL_LEFT_SHIFT": _plain(lambda x, bits: (x << _places(bits)).astype(np.int32)),
    "ARITHMETIC_RIGHT_SHIFT": _shifted_right,
    "CLZ": _plain(lambda x: 32 - np.frexp(x & 0xFFFFFFFF)[1]),
    "SELECT": _plain(np.where),
    "IDENTITY": _plain(np.copy),
    "CLAMP": lambda node, x: np.clip(x, node.attrs["low"], node.attrs["high"]),
    "CAST": lambda node, x: x.astype(node.qparams.storage),
    "RESCALE": _rescale,
    "TABLE": _table,
    "RESHAPE": lambda node, x: x.reshape(node.shape),
    "TRANSPOSE": lambda node, x: x.transpose(node.attrs["perm"]),
    "REVERSE": lambda node, x: np.flip(x, node.attrs["axis"]),
    "TILE": lambda node, x: np.tile(x, node.attrs["multiples"]),
    "CONCAT": lambda node, *parts: np.concatenate(parts, node.attrs["axis"]),
    "PAD": lambda node, x: np.pad(x, node.attrs["padding"], constant_values=node.attrs["code"]),
    "SLICE": lambda node, x: x[tuple(slice(at, at + n) for at, n in zip(node.attrs["start"], node.shape, strict=True))],
    "REDUCE_SUM": lambda node, x: _exact(node, x.sum(node.attrs["axis"], keepdims=True)),
    "REDUCE_MAX": lambda node, x: x.max(node.attrs["axis"], keepdims=True),
    "REDUCE_MIN": lambda node, x: x.min(node.attrs["axis"], keepdims=True),
    "ARGMAX": lambda node, x: x.argmax(node.attrs["axis"]),
    "CONV2D": _convolution,
    "DEPTHWISE_CONV2D": _convolution,
    "TRANSPOSE_CONV2D": _transposed_convolution,
    "MAX_POOL2D": functools.partial(_pooled, how=np.maximum, padding=-(2**15)),
    "AVG_POOL2D": _average,
    "MATMUL": lambda node, x, y: _exact(node, windows.product(_centred(node, x), _centred(node, y, 1))),
    "RESIZE": _resize,
    "GATHER": lambda node, values, indices: values[_rows(values, indices)],
    "SCATTER": _scatter,
}

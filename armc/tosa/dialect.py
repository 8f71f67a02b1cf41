"""TOSA 1.0 operators as nodes: each has a shape rule, checked when it is built, and the types that it takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from armc.core.dag import Graph, Vertex
from armc.core.errors import Refusal, at_most
from armc.core.qparams import QParams, fixed_point

Shape = tuple[int, ...]
MAX_RANK, MAX_KERNEL = 6, 8192  # level 8k
_MAX_SHIFT = 62


class InvalidTosa(Exception):
    """A node breaks the specification. That is a fault in armc, never a reason to use the CPU."""


class Value(Vertex):
    """Zero points are no operands here: the serializer takes them from each value's `qparams`."""

    def __init__(self, op: str, inputs: Sequence[Value], qparams: QParams, **attrs: Any) -> None:
        super().__init__(inputs)
        self.op, self.qparams, self.attrs = op, qparams, attrs
        self.read_as: Shape | None = None  # the shape in which its first reader has taken it
        self.shape: Shape = tuple(map(int, OPERATORS[op].shape(*(x.shape for x in inputs), **attrs)))
        require(bool(self.shape) and min(self.shape) > 0, f"{op} gives the empty shape {self.shape}")

    @property
    def dtype(self) -> str:
        return self.qparams.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class Operator:
    shape: Callable[..., Sequence[int]]
    types: frozenset[tuple[str, str]]  # (type of the data operand, type of the result)


OPERATORS: dict[str, Operator] = {}
ANY = "bool int8 int16 int32 float32"
ACCUMULATING = "int8>int32 int16>int48 float32"


def require(condition: bool, fault: str) -> None:
    if not condition:
        raise InvalidTosa(fault)


def operators(**types: str) -> Callable[[Callable[..., Sequence[int]]], None]:
    """Register operators under one shape rule. "int8>int32" takes int8 to int32; "int8" keeps the type."""

    def register(shape: Callable[..., Sequence[int]]) -> None:
        for name, text in types.items():
            pairs = frozenset((pair.split(">")[0], pair.split(">")[-1]) for pair in text.split())
            OPERATORS[name] = Operator(shape, pairs)

    return register


def _every_pair(sources: str, results: str) -> str:
    return " ".join(f"{source}>{result}" for source in sources.split() for result in results.split())


@operators(INPUT=f"{ANY} uint8")
def _input(*, shape: Shape) -> Shape:
    return shape


@operators(CONST=f"{ANY} int48")
def _const(*, values: np.ndarray) -> Shape:
    return values.shape


@operators(
    **dict.fromkeys(("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "ABS"), "int32 float32"),
    **dict.fromkeys(("EQUAL", "GREATER", "GREATER_EQUAL"), "int32>bool float32>bool"),
    **dict.fromkeys(("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_XOR", "LOGICAL_NOT"), "bool"),
    **dict.fromkeys(("BITWISE_AND", "BITWISE_OR", "BITWISE_XOR", "BITWISE_NOT"), "int8 int16 int32"),
    **dict.fromkeys(("LOGICAL_LEFT_SHIFT", "ARITHMETIC_RIGHT_SHIFT", "INTDIV", "CLZ"), "int32"),
    **dict.fromkeys(("EXP", "LOG", "TANH", "SIGMOID", "ERF", "SIN", "COS", "RSQRT", "RECIPROCAL"), "float32"),
    **dict.fromkeys(("FLOOR", "CEIL", "POW"), "float32"),
    CLAMP="int8 int16 float32",
    CAST=_every_pair("bool float32", "int8 int16 int32") + " " + _every_pair("int8 int16 int32", ANY),
    SELECT=ANY,
    IDENTITY=ANY,
)
def _elementwise(*shapes: Shape, **_: Any) -> Shape:
    require(len({len(shape) for shape in shapes}) == 1, f"operands differ in rank: {shapes}")
    require(all(len(set(sizes) - {1}) <= 1 for sizes in zip(*shapes, strict=True)), f"{shapes} do not broadcast")
    return np.broadcast_shapes(*shapes)


@operators(RESCALE=_every_pair("int8 int16 int32 int48", "int8 int16 int32") + " uint8>int8 uint8>int16 int8>uint8")
def _rescale(x: Shape, *, factors: np.ndarray, rounds_twice: bool = False) -> Shape:
    require(len(factors) in (1, x[-1]), f"RESCALE has {len(factors)} factors for {x[-1]} channels")
    require(bool(np.all(np.isfinite(factors) & (factors >= 0))), "RESCALE factors must be finite and not negative")
    if factors.max() >= 2**28:
        raise Refusal(f"its result is on a scale {factors.max():.1e} times finer than its operands")
    return x


def fixed_points(rescale: Value) -> tuple[list[int], list[int]]:
    """The multipliers and right shifts that stand for a RESCALE's factors."""
    bits = 15 if rescale.inputs[0].dtype == "int48" else 31
    pairs = [fixed_point(factor, bits) for factor in rescale.attrs["factors"].tolist()]
    multipliers = [multiplier >> max(shift - _MAX_SHIFT, 0) for multiplier, shift in pairs]
    return multipliers, [min(shift, _MAX_SHIFT) for _, shift in pairs]


@operators(TABLE="int8 int16>int32")
def _table(x: Shape, table: Shape, *, reads: range | None = None) -> Shape:
    """`reads` are the entries that its operand can reach, where that is known."""
    require(table in ((256,), (513,)), f"TABLE has {table} entries, not 256 or 513")
    return x


@operators(TRANSPOSE=ANY)
def _transpose(x: Shape, *, perm: Shape) -> Sequence[int]:
    require(sorted(perm) == list(range(len(x))), f"TRANSPOSE by {perm} is no permutation of {len(x)} axes")
    return [x[axis] for axis in perm]


@operators(RESHAPE=f"{ANY} uint8")
def _reshape(x: Shape, *, shape: Shape) -> Shape:
    require(math.prod(x) == math.prod(shape), f"RESHAPE from {x} to {shape}")
    return shape


@operators(SLICE=ANY)
def _slice(x: Shape, *, start: Shape, size: Shape) -> Shape:
    inside = all(0 <= at <= whole - part for at, part, whole in zip(start, size, x, strict=True))
    require(inside, f"SLICE of {size} at {start} leaves {x}")
    return size


@operators(PAD=ANY)
def _pad(x: Shape, *, padding: Sequence[tuple[int, int]], code: float) -> Sequence[int]:
    require(min(map(min, padding)) >= 0, f"PAD by {padding} is negative")
    return [size + sum(ends) for size, ends in zip(x, padding, strict=True)]


@operators(CONCAT=ANY)
def _concat(*shapes: Shape, axis: int) -> Shape:
    require(len({with_size(shape, axis, 0) for shape in shapes}) == 1, f"CONCAT of {shapes} on axis {axis}")
    return with_size(shapes[0], axis, sum(shape[axis] for shape in shapes))


@operators(TILE=ANY)
def _tile(x: Shape, *, multiples: Shape) -> Sequence[int]:
    return [size * times for size, times in zip(x, multiples, strict=True)]


@operators(REVERSE=ANY)
def _reverse(x: Shape, *, axis: int) -> Shape:
    return with_size(x, axis, x[axis])


@operators(REDUCE_SUM="int32 float32", REDUCE_MAX="int8 int16 int32 float32", REDUCE_MIN="int8 int16 int32 float32")
def _reduce(x: Shape, *, axis: int) -> Shape:
    return with_size(x, axis, 1)


@operators(ARGMAX="int8>int32 int16>int32 float32>int32")
def _argmax(x: Shape, *, axis: int) -> Shape:
    return x[:axis] + x[axis + 1 :]


def _windows(x: Shape, kernel: Shape, stride: Shape, pad: Shape, dilation: Shape = (1, 1)) -> Shape:
    require(len(x) == 4 and min(pad) >= 0, f"a window operator takes NHWC and no negative padding: {x}, {pad}")
    sizes = []
    for axis in (0, 1):
        reach = (kernel[axis] - 1) * dilation[axis] + 1
        at_most("kernel size or stride", max(reach, stride[axis]), MAX_KERNEL)
        steps, rest = divmod(x[1 + axis] + pad[2 * axis] + pad[2 * axis + 1] - reach, stride[axis])
        require(rest == 0, f"stride {stride} does not divide {x} padded by {pad}, less the kernel {kernel}")
        sizes.append(steps + 1)
    return (x[0], *sizes)


@operators(CONV2D=ACCUMULATING)
def _conv2d(x: Shape, weight: Shape, bias: Shape, *, stride: Shape, pad: Shape, dilation: Shape) -> Shape:
    require(weight[3] == x[3] and bias == weight[:1], f"CONV2D of {x} by {weight} with bias {bias}")
    return (*_windows(x, weight[1:3], stride, pad, dilation), weight[0])


@operators(DEPTHWISE_CONV2D=ACCUMULATING)
def _depthwise(x: Shape, weight: Shape, bias: Shape, *, stride: Shape, pad: Shape, dilation: Shape) -> Shape:
    require(weight[2] == x[3] and bias == (x[3] * weight[3],), f"DEPTHWISE_CONV2D of {x} by {weight}")
    return (*_windows(x, weight[:2], stride, pad, dilation), bias[0])


@operators(TRANSPOSE_CONV2D=ACCUMULATING)
def _transpose_conv2d(x: Shape, weight: Shape, bias: Shape, *, stride: Shape, pad: Shape) -> Shape:
    require(weight[3] == x[3] and bias == weight[:1], f"TRANSPOSE_CONV2D of {x} by {weight}")
    require(all(pad[end] > -weight[1 + end // 2] for end in range(4)), f"TRANSPOSE_CONV2D crops {pad}, a whole kernel")
    height, width = ((x[1 + i] - 1) * stride[i] + weight[1 + i] + pad[2 * i] + pad[2 * i + 1] for i in (0, 1))
    return x[0], height, width, weight[0]


@operators(MAX_POOL2D="int8 int16 float32", AVG_POOL2D="int8 int16 float32")
def _pool(x: Shape, *, kernel: Shape, stride: Shape, pad: Shape) -> Shape:
    require(all(pad[end] < kernel[end // 2] for end in range(4)), f"padding {pad} is as large as kernel {kernel}")
    return (*_windows(x, kernel, stride, pad), x[3])


@operators(MATMUL=ACCUMULATING)
def _matmul(a: Shape, b: Shape) -> Shape:
    require(len(a) == len(b) == 3 and (a[0], a[2]) == b[:2], f"MATMUL of {a} by {b}")
    return a[0], a[1], b[2]


@operators(RESIZE="int8 int16 int8>int32 int16>int48 float32")
def _resize(x: Shape, *, mode: str, scale: Shape, offset: Shape, border: Shape) -> Shape:
    sizes = []
    for axis in (0, 1):
        up, down = scale[2 * axis : 2 * axis + 2]
        steps, rest = divmod((x[1 + axis] - 1) * up - offset[axis] + border[axis], down)
        require(rest == 0 and -16 * up <= border[axis] < up, f"RESIZE of {x} by {scale}, {offset}, {border}")
        sizes.append(steps + 1)
    return (x[0], *sizes, x[3])


@operators(GATHER="int8 int16 int32 float32")
def _gather(values: Shape, indices: Shape) -> Shape:
    require(len(values) == 3 and indices[:-1] == values[:1], f"GATHER from {values} at {indices}")
    return (*indices, values[2])


@operators(SCATTER="int8 int16 int32 float32")
def _scatter(values: Shape, indices: Shape, updates: Shape) -> Shape:
    require(len(values) == 3 and updates == (*indices, values[2]), f"SCATTER of {updates} at {indices} in {values}")
    return values


def with_size(shape: Sequence[int], axis: int, size: int) -> Shape:
    require(0 <= axis < len(shape), f"{shape} has no axis {axis}")
    return (*shape[:axis], size, *shape[axis + 1 :])


_ONE_DATA_OPERAND = ("CONV2D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D", "GATHER", "SCATTER")


def verify(node: Value) -> None:
    """Hold one node to the specification's types and to its level."""
    data = node.inputs[1:] if node.op == "SELECT" else node.inputs[:1] if node.op in _ONE_DATA_OPERAND else node.inputs
    dtypes = {x.dtype for x in data or [node]}
    require(len(dtypes) == 1, f"{node.op} mixes the types {sorted(dtypes)}")
    pair = (dtypes.pop(), node.dtype)
    require(pair in OPERATORS[node.op].types, f"{node.op} does not take {pair[0]} to {pair[1]}")
    require(node.dtype in ("int8", "uint8") or not node.qparams.zero_point, f"{node.dtype} has a zero point")
    at_most("tensor rank", node.rank, MAX_RANK)
    if node.op == "TABLE":
        table = node.inputs[1].attrs["values"].astype(np.int64)
        require(len(table) == (256 if pair[0] == "int8" else 513), f"an {pair[0]} TABLE has {len(table)} entries")
        require(int(np.abs(np.diff(table)).max()) < 2**15, "a TABLE's slope overflows int16")
    if node.op == "PAD":
        # Vela 5.2 folds such a PAD into a convolution after it and loses the zero point.
        require(node.attrs["code"] != 0 or not node.qparams.zero_point, "PAD with code 0 on a tensor with a zero point")


def as_text(graph: Graph[Value]) -> str:
    numbers = {node: number for number, node in enumerate(graph.nodes())}
    lines = []
    for node, number in numbers.items():
        operands = [f"%{numbers[x]}" for x in node.inputs]
        operands += [f"{key}={value}" for key, value in node.attrs.items() if not isinstance(value, np.ndarray)]
        lines.append(f"%{number} = {node.op}({', '.join(operands)}): {list(node.shape)} {node.qparams}")
    return "\n".join([*lines, "return " + ", ".join(f"%{numbers[x]}" for x in graph.outputs), ""])

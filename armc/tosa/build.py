"""Building blocks for lowerings. Each leaves out the nodes that would do nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from armc.quant import Quant
from armc.tosa.dialect import Node, Shape, with_size


def placeholder(shape: Sequence[int], quant: Quant) -> Node:
    return Node("INPUT", (), quant, shape=tuple(shape) or (1,))


def raw_constant(codes: npt.ArrayLike, quant: Quant) -> Node:
    return Node("CONST", (), quant, values=np.atleast_1d(np.asarray(codes, quant.storage)))


def constant(real: npt.ArrayLike, quant: Quant) -> Node:
    return raw_constant(quant.encode(real), quant)


def scalar(real: float, like: Node) -> Node:
    return constant(np.full((1,) * like.rank, real), like.quant)


def reshape(x: Node, shape: Sequence[int], quant: Quant | None = None) -> Node:
    rest = -math.prod(shape)
    shape, quant = tuple(x.size // rest if size == -1 else size for size in shape) or (1,), quant or x.quant
    if x.op == "RESHAPE":
        x = x.inputs[0]
    if (shape, quant) == (x.shape, x.quant):
        return x
    if x.op == "CONST":
        return raw_constant(x.attrs["values"].reshape(shape), quant)
    return Node("RESHAPE", [x], quant, shape=shape)


def relabel(x: Node, quant: Quant) -> Node:
    """The same codes with another meaning. Nothing is emitted for it."""
    return reshape(x, x.shape, quant)


def scaled(x: Node, factor: float) -> Node:
    """x * factor, which is free for integers while the factor is positive."""
    if factor == 1:
        return x
    if x.quant.is_float:
        return Node("MUL", [x, scalar(factor, x)], x.quant)
    return relabel(x, replace(x.quant, scale=x.quant.scale * factor))


def rescale(x: Node, factors: npt.ArrayLike, quant: Quant) -> Node:
    array = np.atleast_1d(np.asarray(factors, np.float64))
    return Node("RESCALE", [x], quant, factors=array[:1] if np.all(array == array[0]) else array)


def requantize(x: Node, quant: Quant) -> Node:
    """The same real values on another grid."""
    if x.quant == quant:
        return x
    if x.op == "CONST":
        return constant(x.quant.decode(x.attrs["values"]), quant)
    if x.dtype == "bool" or quant.is_float:
        through = x if x.dtype != "bool" else Node("CAST", [x], Quant("int8"))
        return Node("CAST", [through], quant) if quant.is_float else requantize(through, quant)
    return rescale(x, x.quant.scale / quant.scale, quant)


def around(shape: Shape, axis: int) -> tuple[int, int, int]:
    """The sizes before, on and after an axis."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def narrow(x: Node, axis: int, start: int, length: int) -> Node:
    shape = with_size(x.shape, axis, length)
    if length == x.shape[axis]:
        return x
    if x.op == "CONST":
        return raw_constant(x.attrs["values"].take(range(start, start + length), axis), x.quant)
    if x.rank > 4:
        return reshape(narrow(reshape(x, around(x.shape, axis)), 1, start, length), shape)
    source, starts = x, list(with_size((0,) * x.rank, axis, start))
    if x.op == "SLICE":
        source, starts = x.inputs[0], np.add(starts, x.attrs["start"]).tolist()
    return Node("SLICE", [source], x.quant, start=tuple(starts), size=shape)


def concat(parts: Sequence[Node], axis: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    if len(parts) > 64:  # level 8k's limit on a tensor list
        return concat([concat(parts[at : at + 64], axis) for at in range(0, len(parts), 64)], axis)
    if parts[0].rank > 4:
        joined = concat([reshape(part, around(part.shape, axis)) for part in parts], 1)
        return reshape(joined, with_size(parts[0].shape, axis, joined.shape[1]))
    return Node("CONCAT", parts, parts[0].quant, axis=axis)


def pad(x: Node, axis: int, before: int, after: int, real: float = 0.0) -> Node:
    """Pad one axis with a real value. Negative amounts crop."""
    size = x.shape[axis]
    x = narrow(x, axis, max(-before, 0), size + min(before, 0) + min(after, 0))
    before, after = max(before, 0), max(after, 0)
    if not before and not after:
        return x
    code = x.quant.encode(real).item()
    if code == 0 and x.quant.zero_point:  # see the verifier of PAD
        ends = [raw_constant(np.zeros(with_size(x.shape, axis, n)), x.quant) if n else None for n in (before, after)]
        return concat([part for part in (ends[0], x, ends[1]) if part], axis)
    if x.rank > 4:
        padded = pad(reshape(x, around(x.shape, axis)), 1, before, after, real)
        return reshape(padded, with_size(x.shape, axis, padded.shape[1]))
    padding = tuple((before, after) if each == axis else (0, 0) for each in range(x.rank))
    return Node("PAD", [x], x.quant, padding=padding, code=code)


def every_nth(x: Node, axis: int, start: int, count: int, step: int) -> Node:
    """A strided slice: fold the axis into rows of `step`, and keep one column."""
    if step == 1 or count == 1:
        return narrow(x, axis, start, count)
    outer, size, inner = around(x.shape, axis)
    first = max(min(start, size - count * step), start - step + 1, 0)
    rows = pad(x, axis, -first, first + count * step - size)
    column = narrow(reshape(rows, (outer, count, step * inner)), 2, (start - first) * inner, inner)
    return reshape(column, with_size(x.shape, axis, count))


def merge_axes(shape: Sequence[int], perm: Sequence[int]) -> tuple[Shape, Shape]:
    """The same transposition at its lowest rank: axes of size 1 dropped, axes that stay neighbours merged."""
    kept = [axis for axis in range(len(shape)) if shape[axis] > 1]
    runs: list[list[int]] = []
    for place in (kept.index(axis) for axis in perm if shape[axis] > 1):
        if runs and runs[-1][-1] + 1 == place:
            runs[-1].append(place)
        else:
            runs.append([place])
    sources = sorted(runs)
    return tuple(math.prod(shape[kept[at]] for at in run) for run in sources), tuple(map(sources.index, runs))


def transpose(x: Node, perm: Sequence[int]) -> Node:
    if x.op == "CONST":
        return raw_constant(x.attrs["values"].transpose(perm), x.quant)
    result = [x.shape[axis] for axis in perm]
    shape, perm = merge_axes(x.shape, perm)
    if len(perm) > 1:
        x = Node("TRANSPOSE", [reshape(x, shape)], x.quant, perm=perm)
    return reshape(x, result)


def elementwise(op: str, operands: Sequence[Node], quant: Quant, **attrs: object) -> Node:
    """The real-valued operation, on operands of any scale. `insert_rescales` makes it legal."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    if len(shape) <= 4:
        return Node(op, operands, quant, **attrs)
    # The NPU has four axes, so neighbours that broadcast alike become one.
    groups: list[tuple[list[bool], list[int]]] = []
    for axis in (axis for axis, size in enumerate(shape) if size > 1):
        pattern = [x.shape[axis] > 1 for x in operands]
        if not groups or groups[-1][0] != pattern:
            groups.append((pattern, []))
        groups[-1][1].append(axis)
    merged = [reshape(x, [math.prod(x.shape[axis] for axis in axes) for _, axes in groups]) for x in operands]
    return reshape(Node(op, merged, quant, **attrs), shape)


def lookup(x: Node, codes: npt.ArrayLike, quant: Quant) -> Node:
    """A TABLE: 256 entries for int8; for int16, 513 that are interpolated."""
    table = raw_constant(codes, Quant(x.dtype))
    if x.dtype == "int8":
        return Node("TABLE", [x, table], quant)
    return rescale(Node("TABLE", [x, table], Quant("int32", quant.scale / 128)), 2**-7, quant)

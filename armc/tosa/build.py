"""Building blocks for lowerings. Each leaves out the nodes that would do nothing.

Vela copies a tensor that is reshaped for one reader and not for another. So each block works on its operand in
the shape that its producer gave it where it can, and otherwise on four axes, as convolutions do.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from armc.core.qparams import QParams
from armc.tosa.dialect import Shape, Value, with_size

_BRICK = 16  # between two operations, the NPU stores each pixel's channels in multiples of this


def placeholder(shape: Sequence[int], qparams: QParams) -> Value:
    return Value("INPUT", (), qparams, shape=tuple(shape) or (1,))


def raw_constant(codes: npt.ArrayLike, qparams: QParams) -> Value:
    return Value("CONST", (), qparams, values=np.atleast_1d(np.asarray(codes, qparams.storage)))


def constant(real: npt.ArrayLike, qparams: QParams) -> Value:
    return raw_constant(qparams.encode(real), qparams)


def scalar(real: float, like: Value) -> Value:
    return constant(np.full((1,) * like.rank, real), like.qparams)


def viewed(x: Value) -> Value:
    """The node that produces a tensor's bytes."""
    return viewed(x.inputs[0]) if x.op == "RESHAPE" else x


def reshape(x: Value, shape: Sequence[int], qparams: QParams | None = None) -> Value:
    rest = -math.prod(shape)
    shape, qparams = tuple(x.size // rest if size == -1 else size for size in shape) or (1,), qparams or x.qparams
    x = viewed(x)
    if (shape, qparams) == (x.shape, x.qparams):
        return x
    if x.op == "CONST":
        return raw_constant(x.attrs["values"].reshape(shape), qparams)
    return Value("RESHAPE", [x], qparams, shape=shape)


def four_axes(shape: Sequence[int]) -> Shape:
    """Less its axes of size 1, and filled up in front."""
    long = [size for size in shape if size > 1]
    return (1,) * (4 - len(long)) + tuple(long)


def as_produced(x: Value) -> Value:
    return reshape(x, viewed(x).shape)


def settled_shape(x: Value) -> Shape:
    """The one in which a further reader gets a tensor with no copy."""
    return viewed(x).read_as or viewed(x).shape


def as_rows(x: Value, depth: int) -> Value:
    """Any one picture whose pixels are `depth` long."""
    own, rows = settled_shape(x), x.size // depth
    if len(own) == 4 and (own[0], own[3]) == (1, depth) and (own[2] > 1 or rows == 1):
        return reshape(x, own)
    height = 1 if rows <= 4096 else largest_factor(rows, math.isqrt(rows))
    return reshape(x, (1, height, -1, depth))


def largest_factor(number: int, limit: int) -> int:
    return next(factor for factor in range(min(number, limit), 0, -1) if number % factor == 0)


def around(shape: Shape, axis: int) -> tuple[int, int, int]:
    """The sizes before, on and after an axis."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _is_usable(shape: Shape) -> bool:
    return len(shape) in (3, 4)  # three only after a MATMUL or a GATHER


def on_axis(x: Value, axis: int) -> tuple[Value, int]:
    """The tensor in the shape to work on, and the place there of the given axis."""
    wanted = around(x.shape, axis)
    for shape in filter(_is_usable, (settled_shape(x), four_axes(x.shape))):
        for at in reversed(range(len(shape))):
            if around(shape, at) == wanted:
                return reshape(x, shape), at
    return (reshape(x, (1, 1, *wanted[:2])), 3) if wanted[2] == 1 else (reshape(x, (1, *wanted)), 2)


def unsigned_source(x: Value) -> Value | None:
    """The uint8 input of which this is the int8 form, if it is one."""
    signed = viewed(x)
    return (
        signed.inputs[0] if signed.op == "RESCALE" and (signed.inputs[0].dtype, x.dtype) == ("uint8", "int8") else None
    )


def relabel(x: Value, qparams: QParams) -> Value:
    """The same codes with another meaning. Nothing is emitted for it."""
    return reshape(x, x.shape, qparams)


def unary(op: str, x: Value, qparams: QParams, *constants: Value, **attrs: object) -> Value:
    """At the producer's shape, since Vela fuses an activation only there."""
    return reshape(Value(op, [as_produced(x), *constants], qparams, **attrs), x.shape)


def scaled(x: Value, factor: float) -> Value:
    """x * factor, which is free for integers while the factor is positive."""
    if factor == 1:
        return x
    if x.qparams.is_float:
        return elementwise("MUL", [x, scalar(factor, x)], x.qparams)
    return relabel(x, replace(x.qparams, scale=x.qparams.scale * factor))


def rescale(x: Value, factors: npt.ArrayLike, qparams: QParams, **attrs: bool) -> Value:
    array = np.atleast_1d(np.asarray(factors, np.float64))
    if np.all(array == array[0]):
        return unary("RESCALE", x, qparams, factors=array[:1], **attrs)
    return Value("RESCALE", [x], qparams, factors=array, **attrs)


def requantize(x: Value, qparams: QParams) -> Value:
    """The same real values with other qparams."""
    if x.qparams == qparams:
        return x
    if x.op == "CONST":
        return constant(x.qparams.decode(x.attrs["values"]), qparams)
    if x.dtype == "bool":
        return requantize(unary("CAST", x, QParams("int8")), qparams)
    if qparams.is_float:
        return unary("CAST", requantize(x, QParams("int32")) if x.qparams.zero_point else x, qparams)
    return (
        unary("CAST", x, qparams) if qparams.dtype == "bool" else rescale(x, x.qparams.scale / qparams.scale, qparams)
    )


def as_int16(x: Value) -> Value:
    """Exactly: each int8 code becomes a multiple of 128."""
    return requantize(x, QParams("int16", x.qparams.scale / 128)) if x.dtype == "int8" else x


def narrow(x: Value, axis: int, start: int, length: int) -> Value:
    shape = with_size(x.shape, axis, length)
    if length == x.shape[axis]:
        return x
    if x.op == "CONST":
        return raw_constant(x.attrs["values"].take(range(start, start + length), axis), x.qparams)
    source, axis = on_axis(x, axis)
    starts, size = with_size((0,) * source.rank, axis, start), with_size(source.shape, axis, length)
    if source.op == "SLICE":
        source, starts = source.inputs[0], tuple(np.add(starts, source.attrs["start"]).tolist())
    return reshape(Value("SLICE", [source], x.qparams, start=starts, size=size), shape)


def concat(parts: Sequence[Value], axis: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    if len(parts) > 64:  # level 8k's limit on a tensor list
        return concat([concat(parts[at : at + 64], axis) for at in range(0, len(parts), 64)], axis)
    largest, at = on_axis(max(parts, key=lambda part: part.size), axis)
    alike = [reshape(part, with_size(largest.shape, at, part.shape[axis])) for part in parts]
    joined = Value("CONCAT", alike, largest.qparams, axis=at)
    return reshape(joined, with_size(parts[0].shape, axis, joined.shape[at]))


def pad(x: Value, axis: int, before: int, after: int) -> Value:
    """Pad one axis with the real value zero. Negative amounts crop."""
    x = narrow(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    before, after = max(before, 0), max(after, 0)
    if not before and not after:
        return x
    source, at = on_axis(x, axis)
    padding = tuple((before, after) if each == at else (0, 0) for each in range(source.rank))
    padded = Value("PAD", [source], x.qparams, padding=padding, code=x.qparams.zero_point)
    return reshape(padded, with_size(x.shape, axis, padded.shape[at]))


def every_nth(x: Value, axis: int, start: int, count: int, step: int) -> Value:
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


def split_axes(shape: Shape, perm: Shape, finer: Shape) -> Shape | None:
    """The permutation of `finer` that moves the bytes as `perm` does, if `finer` only splits the axes of `shape`."""
    ends = [math.prod(shape[: axis + 1]) for axis in range(len(shape))]
    own = [math.prod(finer[: axis + 1]) for axis in range(len(finer))]
    if not set(ends) <= set(own):
        return None
    places = [-1 if end == 1 else perm.index(next(at for at, last in enumerate(ends) if end <= last)) for end in own]
    return tuple(sorted(range(len(finer)), key=places.__getitem__))


def transpose(x: Value, perm: Sequence[int]) -> Value:
    if x.op == "CONST":
        return raw_constant(x.attrs["values"].transpose(perm), x.qparams)
    result = [x.shape[axis] for axis in perm]
    shape, merged = merge_axes(x.shape, perm)
    if len(merged) > 1:
        x = Value(
            "TRANSPOSE", [reshape(x, four_axes(shape))], x.qparams, perm=split_axes(shape, merged, four_axes(shape))
        )
    return reshape(x, result)


def _is_thin(shape: Shape) -> bool:
    """Whether bricks would store it with mostly filler, and enough of that to matter."""
    return shape[-1] <= _BRICK // 4 and math.prod(shape[:-1]) >= 16 * _BRICK


def _deepened(shape: Shape) -> Shape:
    """With its last axes merged until they fill a brick."""
    first = max(axis for axis in range(len(shape)) if math.prod(shape[axis:]) >= _BRICK)
    return four_axes((*shape[:first], math.prod(shape[first:])))


def elementwise(op: str, operands: Sequence[Value], qparams: QParams, **attrs: object) -> Value:
    """The real-valued operation, on operands of any scale. `insert_rescales` makes it legal."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    # Neighbouring axes that all operands broadcast alike may be merged and split at will.
    sizes: list[int] = []
    patterns: list[list[bool]] = []
    for axis in (axis for axis, size in enumerate(shape) if size > 1):
        pattern = [x.shape[axis] > 1 for x in operands]
        if not patterns or patterns[-1] != pattern:
            patterns.append(pattern)
            sizes.append(1)
        sizes[-1] *= shape[axis]
    ends = [math.prod(sizes[: at + 1]) for at in range(len(sizes))]
    whole = [viewed(x) for x in operands if x.op != "CONST" and x.size == math.prod(shape)]
    settled = [*(x.read_as for x in whole if x.read_as), *(x.shape for x in whole)]
    choices = [each for each in (*settled, four_axes(shape)) if _is_usable(each)]
    for choice in (*choices, four_axes(sizes)):
        own = [math.prod(choice[: axis + 1]) for axis in range(len(choice))]
        if set(ends) <= set(own):
            break
    would_be_copied = any(x.read_as or x.op == "SLICE" for x in whole)
    if _is_thin(choice) and sizes[-1] >= _BRICK and not would_be_copied:
        choice = _deepened(choice)
        own = [math.prod(choice[: axis + 1]) for axis in range(len(choice))]
    groups = [next((at for at, last in enumerate(ends) if end <= last), None) for end in own]
    shapes = [
        [n if at is not None and patterns[at][k] else 1 for n, at in zip(choice, groups, strict=True)]
        for k in range(len(operands))
    ]
    return reshape(Value(op, list(map(reshape, operands, shapes)), qparams, **attrs), shape)


def times_one(x: Value, factor: float, qparams: QParams) -> Value:
    """A rescale, or a copy, that Vela runs as an elementwise operation and does not fold away."""
    one = raw_constant(np.ones((1,) * x.rank), QParams(x.dtype, factor * qparams.scale / x.qparams.scale))
    return elementwise("MUL", [x, one], qparams)


def copied(x: Value) -> Value:
    """The same values in memory of their own."""
    if x.dtype == "bool":
        return elementwise("LOGICAL_AND", [x, scalar(True, x)], x.qparams)
    return times_one(x, 1, x.qparams)


def copied_as(x: Value, shape: Shape) -> Value:
    """A copy that is written in this shape, whichever its producer has."""
    one = raw_constant(np.ones((1,) * len(shape)), QParams(x.dtype))
    return Value("MUL", [reshape(x, shape), one], x.qparams)


def reduce(op: str, x: Value, axis: int, qparams: QParams) -> Value:
    source, at = on_axis(x, axis)
    return reshape(Value(op, [source], qparams, axis=at), with_size(x.shape, axis, 1))


def lookup(x: Value, codes: npt.ArrayLike, qparams: QParams, reads: range | None = None) -> Value:
    """A TABLE: 256 entries for int8; for int16, 513 that are interpolated."""
    table = raw_constant(codes, QParams(x.dtype))
    if x.dtype == "int8":
        return unary("TABLE", x, qparams, table)
    return rescale(unary("TABLE", x, QParams("int32", qparams.scale / 128), table, reads=reads), 2**-7, qparams)

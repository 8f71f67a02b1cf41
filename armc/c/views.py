"""Tensors seen through strides, and the loops that copy one such view to another."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from armc import codegen
from armc.c.code import Code, Inexpressible, cast
from armc.c.syntax import c_type
from armc.codegen import Cost
from armc.schedule import SCALAR_TYPES, Tensor

Loops = list[tuple[int, list[int]]]  # the length of each, and every view's stride in it
# What GCC makes of these loops at -O2, in instructions.
_ELEMENT, _LOOKUP, _LOOP, _LIBRARY_CALL = 2, 6, 3, 25
_SHORTEST_GENERATED_COPY = 5  # bytes. The compiler moves fewer with a load and a store
_LINE_BYTES = 20
_CASTABLE = ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")


@dataclass(frozen=True)
class View:
    tensor: Tensor
    axes: tuple[tuple[int, int], ...]  # the length of each, and its stride in bytes
    offset: int = 0

    @staticmethod
    def of(tensor: Tensor, shape: Sequence[int] | None = None) -> "View":
        """With `shape`, the same elements in rows of other lengths."""
        if shape is not None and (tensor.dim_order or math.prod(shape) != math.prod(tensor.shape)):
            raise Inexpressible("it reshapes a tensor that is not row-major")
        shape = tensor.shape if shape is None else shape
        strides, stride = {}, SCALAR_TYPES[tensor.dtype][1]
        for axis in reversed(tensor.dim_order or range(len(shape))):
            strides[axis], stride = stride, stride * shape[axis]
        return View(tensor, tuple((length, strides[axis]) for axis, length in enumerate(shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(length for length, _ in self.axes)

    def with_axes(self, axis: int, *axes: tuple[int, int], skipped: int = 0) -> "View":
        """One axis gives way to any number of others, and the view starts `skipped` places along it."""
        axis = range(len(self.axes))[axis]
        offset = self.offset + skipped * self.axes[axis][1]
        return View(self.tensor, (*self.axes[:axis], *axes, *self.axes[axis + 1 :]), offset)

    def sliced(self, axis: int, places: slice) -> "View":
        length, stride = self.axes[axis]
        kept = range(length)[places]
        return self.with_axes(axis, (len(kept), stride * kept.step), skipped=kept.start)

    def selected(self, axis: int, index: int) -> "View":
        return self.with_axes(axis, skipped=range(self.shape[axis])[index])

    def permuted(self, order: Sequence[int]) -> "View":
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reversed(self, axes: Sequence[int] | None = None) -> "View":
        view = self
        for axis in range(len(self.axes)) if axes is None else axes:
            view = view.sliced(axis, slice(None, None, -1))
        return view

    def broadcast(self, shape: Sequence[int]) -> "View":
        own = ((1, 0),) * (len(shape) - len(self.axes)) + self.axes
        pairs = list(zip(own, shape, strict=True))
        if any(length not in (1, wanted) for (length, _), wanted in pairs):
            raise ValueError(f"{self.shape} does not broadcast to {tuple(shape)}")
        return replace(self, axes=tuple((wanted, stride if length > 1 else 0) for (length, stride), wanted in pairs))


def constant_view(values: npt.ArrayLike, dtype: str) -> View:
    return View.of(Tensor.constant(np.asarray(values).astype(dtype)))


@dataclass(frozen=True)
class Lookup:
    """An axis along which a tensor of indices picks the place."""

    indices: View
    length: int
    stride: int
    wraps: bool = False  # a negative index counts from the end


def assign(
    c: Code,
    target: View,
    source: View,
    *,
    gathers: Sequence[Lookup] = (),
    scatters: Sequence[Lookup] = (),
    adds: bool = False,
) -> None:
    """target = source, or target += source, element by element, with a cast if their types differ."""
    if 0 in target.shape:
        return
    lookups, dtypes = [*gathers, *scatters], (target.tensor.dtype, source.tensor.dtype)
    views = [each.broadcast(target.shape) for each in (target, source, *(lookup.indices for lookup in lookups))]
    loops, run = _loops(views), SCALAR_TYPES[dtypes[0]][1]
    if dtypes[0] == dtypes[1] and not adds and loops and loops[-1][1] == [run, run, *[0] * len(lookups)]:
        run *= loops.pop()[0]
    places, body = _places(c, views, loops), []
    for n, lookup in enumerate(lookups):
        dtype = lookup.indices.tensor.dtype
        if dtype not in ("int32", "int64"):
            raise Inexpressible(f"its indices are {dtype}")
        body.append(f"{c_type(dtype)} at{n} = {c.load(dtype, places[2 + n])};")
        if lookup.wraps:
            body.append(f"at{n} += at{n} < 0 ? {lookup.length} : 0;")
        body += [f"if (at{n} < 0 || at{n} >= {lookup.length})", f"    return {c.error('INDEX')};"]
        places[1 if n < len(gathers) else 0] += _term(f"(int32_t)at{n}", lookup.stride)
    each_run = Cost.of_c(_ELEMENT + _LOOKUP * len(lookups))
    if adds:
        total = f"{c.load(dtypes[0], places[0])} {'|' if dtypes[0] == 'bool' else '+'} {c.load(dtypes[1], places[1])}"
        body.append(c.store(dtypes[0], places[0], f"({c_type(dtypes[0])})({total})"))
    elif dtypes[0] != dtypes[1]:
        body.append(_cast(c, places[:2], dtypes))
    elif loops or lookups or places[0] != places[1]:
        distances = [target.offset, source.offset, *(lookup.stride for lookup in lookups)]
        distances += [stride for _, strides in loops for stride in strides[:2]]
        statement, cost = _move(c, target, source, places, run, math.gcd(4, *distances) == 4)
        body.append(statement)
        each_run = cost + Cost.of_c(_LOOKUP * len(lookups))
    else:
        return
    turns = [math.prod(length for length, _ in loops[: depth + 1]) for depth in range(len(loops))]
    c.spend(each_run * max(turns, default=1) + Cost.of_c(_LOOP) * (sum(turns) + sum(turns[:-1])))
    _nest(c, loops, body, declares=bool(lookups))


def _move(c: Code, target: View, source: View, places: list[str], run: int, is_aligned: bool) -> tuple[str, Cost]:
    """The statement that moves a run of bytes, and its cost. A small C library's functions go byte by byte."""
    mover = _mover(c, target, source)
    if run < _SHORTEST_GENERATED_COPY:
        return f"{mover}({places[0]}, {places[1]}, {run});", Cost.of_c(_ELEMENT)
    if c.family is None or (mover == "memmove" and _start(c, target) > _start(c, source)):
        return f"{mover}({places[0]}, {places[1]}, {run});", Cost.of_c(_LIBRARY_CALL + run)
    kernel = codegen.generate(codegen.layers.Copy(run, is_aligned), c.family)  # it copies forwards
    return f"{c.define(kernel)}({cast('const int8_t', places[1])}, {cast('int8_t', places[0])});", kernel.cost


def for_each(
    c: Code, views: Sequence[View], statements: Callable[[list[str]], list[str]], each: Cost | None = None
) -> None:
    """`statements` takes the address of an element in each view. They all have one shape. `each` is their cost."""
    if 0 not in views[0].shape:
        loops = _loops(views)
        if each:
            c.spend((each + Cost.of_c(_LOOP)) * math.prod(views[0].shape))
        else:
            c.cost = None
        _nest(c, loops, statements(_places(c, views, loops)), declares=True)


def _places(c: Code, views: Sequence[View], loops: Loops) -> list[str]:
    return [
        c.address(view.tensor, view.offset) + "".join(_term(f"i{n}", each[at]) for n, (_, each) in enumerate(loops))
        for at, view in enumerate(views)
    ]


def _nest(c: Code, loops: Loops, body: list[str], *, declares: bool = False) -> None:
    heads = [f"for (int32_t i{n} = 0; i{n} < {length}; i{n}++) {{" for n, (length, _) in enumerate(loops)]
    code_bytes = _LINE_BYTES * (len(body) + len(loops))
    if declares and not heads:
        heads = ["{"]
    for head in reversed(heads):
        body = [head, *(f"    {line}" for line in body), "}"]
    c.add(*body, code_bytes=code_bytes)


def _loops(views: Sequence[View]) -> Loops:
    """Axes that follow on in all the views become one."""
    loops: Loops = []
    for axes in zip(*(view.axes for view in views), strict=True):
        length, strides = axes[0][0], [stride for _, stride in axes]
        if length > 1:
            follows_on = loops and loops[-1][1] == [stride * length for stride in strides]
            loops.append((length * loops.pop()[0] if follows_on else length, strides))
    return loops


def _term(counter: str, stride: int) -> str:
    scaled = counter if abs(stride) == 1 else f"{abs(stride)} * {counter}"
    return f" {'+' if stride > 0 else '-'} {scaled}" if stride else ""


def _start(c: Code, view: View) -> int:
    """Within its array."""
    _, offset = c.layout.place(view.tensor) or ("", 0)
    return offset + view.offset


def _mover(c: Code, target: View, source: View) -> str:
    written, read = c.layout.place(target.tensor), c.layout.place(source.tensor)
    if written is None or read is None or written[0] != read[0]:
        return "memcpy"
    apart = written[1] + target.tensor.nbytes <= read[1] or read[1] + source.tensor.nbytes <= written[1]
    return "memcpy" if apart else "memmove"


def _cast(c: Code, places: Sequence[str], dtypes: Sequence[str]) -> str:
    if not set(dtypes) <= set(_CASTABLE):
        raise Inexpressible(f"C99 cannot cast {dtypes[1]} to {dtypes[0]}")
    value = c.load(dtypes[1], places[1])
    if dtypes[0] == "bool":
        value += " != 0"
    elif dtypes[1].startswith("float") and dtypes[0] in ("uint8", "int8", "int16"):
        value = f"({c_type(dtypes[0])})(int32_t){value}"  # which wraps around, as PyTorch's does
    else:
        value = f"({c_type(dtypes[0])}){value}"
    return c.store(dtypes[0], places[0], value)

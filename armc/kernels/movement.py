"""The kernels that move data in a pattern that strides describe."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from armc.c.code import Code, Inexpressible
from armc.c.views import View, assign, constant_view
from armc.kernels.call import Kernel
from armc.kernels.loops import Loops, copy_loop, loop, memcpy_loop, nest, size, vector_loop
from armc.kernels.portable import portable
from armc.schedule import SCALAR_TYPES, Tensor


@dataclass(eq=False)
class Transpose(Kernel):
    """Of int8 with up to four axes."""

    NAME = "cortex_m::transpose.out"

    x: Tensor
    order: list[int]
    out: Tensor

    def loops(self, family: str) -> Loops:
        x = self.x
        if self.order == [1, 0] or (family == "MVE" and self.order == [0, 1, 3, 2]):
            rows, columns = x.shape[-2:]
            inner = nest(loop(columns), vector_loop(rows, 8)) if family == "MVE" else nest(loop(rows), loop(columns))
            return "matrix transpose", nest(loop(size(x, 0, -2)), inner)
        return "transpose", [1, *(size(x, 0, stop) for stop in (-3, -2, -1, None))]

    def reference(self, read: Callable[[Tensor], np.ndarray]) -> list[np.ndarray] | None:
        return None if self.x.dim_order or self.out.dim_order else [read(self.x).transpose(self.order)]

    def write_c(self, c: Code) -> None:
        _permute(c, self.x, self.order, self.out)


@dataclass(eq=False)
class Pad(Kernel):
    """Of int8. The amounts are for four axes, of which a tensor with fewer has the last."""

    NAME = "cortex_m::pad.out"

    x: Tensor
    before: list[int]
    after: list[int]
    value: int
    out: Tensor

    def loops(self, family: str) -> Loops:
        kept, added = size(self.x, 1), size(self.out, 1) - size(self.x, 1)
        return "pad", nest(loop(size(self.x, 0, 1)), [*copy_loop(family, kept), added, kept if added % 4 else 0])

    def reference(self, read: Callable[[Tensor], np.ndarray]) -> list[np.ndarray] | None:
        amounts = list(zip(self.before, self.after, strict=True))[-len(self.x.shape) :]
        return None if self.x.dim_order else [np.pad(read(self.x), amounts, constant_values=self.value)]

    def write_c(self, c: Code) -> None:
        if self.x.dim_order:
            raise Inexpressible("its input is not row-major")
        amounts = []
        for back in range(1, len(self.x.shape) + 1):
            amounts += [self.before[-back], self.after[-back]]
        _pad(c, self.x, amounts, self.value, self.out)


def _copy_loops(x: Tensor, *_: Any) -> Loops:
    return "copy", loop(x.nbytes, 64, 4)


@portable("aten::copy_", loops=_copy_loops)
def _copy_in_place(c: Code, target: Tensor, source: Tensor, _: bool) -> None:
    assign(c, View.of(target), View.of(source))


@portable("aten::copy.out")
def _copy_over(c: Code, _: Tensor, source: Tensor, _is_blocking: bool, out: Tensor) -> None:
    assign(c, View.of(out), View.of(source))


@portable("aten::fill.Scalar_out", "aten::fill.Tensor_out", "aten::full.out", "aten::full_like.out")
def _fill(c: Code, _: Any, value: Tensor | float, *rest: Any) -> None:
    out = rest[-1]
    assign(c, View.of(out), View.of(value) if isinstance(value, Tensor) else constant_view(value, out.dtype))


def _expand_loops(x: Tensor, *rest: Any) -> Loops:
    row, rank = x.nbytes // size(x, 0, -1), len(x.shape)
    copies = nest([rest[-1].nbytes // row], [rank, *memcpy_loop(row)])
    return "expand", [*nest(loop(size(x, 0, -1)), loop(rank)), *copies]


@portable("dim_order_ops::_clone_dim_order.out", loops=_copy_loops)
@portable("aten::expand_copy.out", loops=_expand_loops)
@portable("dim_order_ops::_to_dim_order_copy.out", "aten::_to_copy.out", "aten::clone.out", "aten::alias_copy.out")
def _copy(c: Code, x: Tensor, *rest: Any) -> None:
    assign(c, View.of(rest[-1]), View.of(x))


@portable(
    "aten::view_copy.out", "aten::unsqueeze_copy.out", "aten::squeeze_copy.dim_out", "aten::squeeze_copy.dims_out"
)
def _reshape(c: Code, x: Tensor, _: Any, out: Tensor) -> None:
    assign(c, View.of(out), View.of(x, out.shape))


def _slice_loops(x: Tensor, axis: int, _start: Any, _stop: Any, step: int, out: Tensor) -> Loops:
    rows = size(out, 0, axis) * (out.shape[axis] if step > 1 else 1)
    return "slice", [*loop(len(x.shape)), *nest([rows], memcpy_loop(out.nbytes // rows))]


@portable("aten::slice_copy.Tensor_out", loops=_slice_loops, is_in_place=True)
def _slice(c: Code, x: Tensor, axis: int, start: int | None, stop: int | None, step: int, out: Tensor) -> None:
    assign(c, View.of(out), View.of(x).sliced(axis, slice(start, stop, step)))


@portable("aten::select_copy.int_out")
def _select(c: Code, x: Tensor, axis: int, index: int, out: Tensor) -> None:
    assign(c, View.of(out), View.of(x).selected(axis, index))


@portable("aten::narrow_copy.out")
def _narrow(c: Code, x: Tensor, axis: int, start: int, length: int, out: Tensor) -> None:
    assign(c, View.of(out), View.of(x).sliced(axis, slice(start, None)).sliced(axis, slice(length)))


@portable("aten::slice_scatter.out", is_in_place=True)
def _slice_scatter(c: Code, x: Tensor, part: Tensor, axis: int, *rest: Any) -> None:
    *places, out = rest
    assign(c, View.of(out), View.of(x))
    assign(c, View.of(out).sliced(axis, slice(*places)), View.of(part))


@portable("aten::select_scatter.out", is_in_place=True)
def _select_scatter(c: Code, x: Tensor, part: Tensor, axis: int, index: int, out: Tensor) -> None:
    assign(c, View.of(out), View.of(x))
    assign(c, View.of(out).selected(axis, index), View.of(part))


@portable("aten::split_with_sizes_copy.out", "aten::split_copy.Tensor_out")
def _split(c: Code, x: Tensor, _: Any, axis: int, parts: list[Tensor]) -> None:
    at = 0
    for part in parts:
        assign(c, View.of(part), View.of(x).sliced(axis, slice(at, at + part.shape[axis])))
        at += part.shape[axis]


@portable("aten::unbind_copy.int_out")
def _unbind(c: Code, x: Tensor, axis: int, parts: list[Tensor]) -> None:
    for index, part in enumerate(parts):
        _select(c, x, axis, index, part)


@portable("aten::stack.out")
def _stack(c: Code, parts: list[Tensor], axis: int, out: Tensor) -> None:
    for index, part in enumerate(parts):
        assign(c, View.of(out).selected(axis, index), View.of(part))


@portable("aten::as_strided_copy.out")
def _as_strided(c: Code, x: Tensor, shape: list[int], strides: list[int], first: int | None, out: Tensor) -> None:
    if x.dim_order:
        raise Inexpressible("its input is not row-major")
    width = SCALAR_TYPES[x.dtype][1]
    axes = tuple((length, stride * width) for length, stride in zip(shape, strides, strict=True))
    assign(c, View.of(out), View(x, axes, (first or 0) * width))


@portable("aten::unfold_copy.out")
def _unfold(c: Code, x: Tensor, axis: int, length: int, step: int, out: Tensor) -> None:
    starts = View.of(x).sliced(axis, slice(0, x.shape[axis] - length + 1, step))
    assign(c, View.of(out), replace(starts, axes=(*starts.axes, (length, View.of(x).axes[axis][1]))))


@portable("aten::diagonal_copy.out")
def _diagonal(c: Code, x: Tensor, offset: int, rows: int, columns: int, out: Tensor) -> None:
    view = View.of(x).sliced(rows, slice(max(-offset, 0), None)).sliced(columns, slice(max(offset, 0), None))
    others = [each for axis, each in enumerate(view.axes) if axis not in (rows % len(x.shape), columns % len(x.shape))]
    assign(c, View.of(out), replace(view, axes=(*others, (out.shape[-1], view.axes[rows][1] + view.axes[columns][1]))))


def _shuffled(deep: Tensor, wide: Tensor, factor: int) -> tuple[View, View]:
    """The two sides of a pixel shuffle, with their elements in one order."""
    height, width = deep.shape[-2:]
    planes = math.prod(wide.shape[:-2])
    by_depth = View.of(deep, (planes, factor, factor, height, width)).permuted((0, 3, 1, 4, 2))
    return by_depth, View.of(wide, by_depth.shape)


@portable("aten::pixel_shuffle.out")
def _pixel_shuffle(c: Code, x: Tensor, factor: int, out: Tensor) -> None:
    source, target = _shuffled(x, out, factor)
    assign(c, target, source)


@portable("aten::pixel_unshuffle.out")
def _pixel_unshuffle(c: Code, x: Tensor, factor: int, out: Tensor) -> None:
    assign(c, *_shuffled(out, x, factor))


@portable("aten::transpose_copy.int_out")
def _transpose(c: Code, x: Tensor, first: int, second: int, out: Tensor) -> None:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    _permute(c, x, order, out)


@portable("aten::t_copy.out")
def _matrix_transpose(c: Code, x: Tensor, out: Tensor) -> None:
    _transpose(c, x, 0, -1, out)


def _permute_loops(x: Tensor, *_: Any) -> Loops:
    return "permute", nest(loop(x.size), loop(len(x.shape)))


@portable("aten::permute_copy.out", loops=_permute_loops)
def _permute(c: Code, x: Tensor, order: list[int], out: Tensor) -> None:
    assign(c, View.of(out), View.of(x).permuted(order))


@portable("aten::flip.out")
def _flip(c: Code, x: Tensor, axes: list[int], out: Tensor) -> None:
    assign(c, View.of(out), View.of(x).reversed(axes))


@portable("aten::repeat.out")
def _repeat(c: Code, x: Tensor, repeats: list[int], out: Tensor) -> None:
    target, source = View.of(out), View.of(x, (1,) * (len(repeats) - len(x.shape)) + x.shape)
    for axis in reversed(range(len(repeats))):
        length, stride = source.shape[axis], target.axes[axis][1]
        target = target.with_axes(axis, (repeats[axis], length * stride), (length, stride))
        source = source.with_axes(axis, (1, 0), source.axes[axis])
    assign(c, target, source)


def _appends(parts: list[Tensor], axis: int, out: Tensor) -> bool:
    """Then the first part is one run of bytes at the start of the result."""
    return out.around(axis)[0] == 1 and parts[0].dtype == out.dtype


def _cat_loops(parts: list[Tensor], axis: int, out: Tensor) -> Loops:
    rows = size(out, 0, axis)
    copies = [sum(turns) for turns in zip(*(memcpy_loop(part.nbytes // rows) for part in parts), strict=True)]
    return "cat", [1, len(parts), len(parts) * len(out.shape), *nest([rows], copies)]


@portable("aten::cat.out", loops=_cat_loops, is_in_place=_appends)
def _cat(c: Code, parts: list[Tensor], axis: int, out: Tensor) -> None:
    at = 0
    for part in (part for part in parts if part.nbytes):
        assign(c, View.of(out).sliced(axis, slice(at, at + part.shape[axis])), View.of(part))
        at += part.shape[axis]


@portable("aten::constant_pad_nd.out")
def _pad(c: Code, x: Tensor, amounts: list[int], value: float, out: Tensor) -> None:
    filler = constant_view(value, out.dtype)
    target, source = View.of(out), View.of(x)
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        first, stop = max(before, 0), out.shape[-back] - max(after, 0)
        for border in (slice(first), slice(stop, None)):
            assign(c, target.sliced(-back, border), filler)
        target = target.sliced(-back, slice(first, stop))
        source = source.sliced(-back, slice(max(-before, 0), x.shape[-back] + min(after, 0)))
    assign(c, target, source)

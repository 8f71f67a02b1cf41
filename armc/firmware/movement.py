"""The portable kernels that move data in a pattern that strides describe."""

import math
from dataclasses import replace
from typing import Any

from armc.firmware.code import Code, Inexpressible, kernel
from armc.firmware.views import View, assign, constant_view
from armc.pte.program import SCALAR_TYPES, Tensor


@kernel("aten::copy_", operands=slice(1, 2))
def _copy_in_place(c: Code, target: Tensor, source: Tensor, _: bool) -> None:
    assign(c, View.of(target), View.of(source))


@kernel("dim_order_ops::_to_dim_order_copy.out", "dim_order_ops::_clone_dim_order.out")
@kernel("aten::_to_copy.out", "aten::clone.out", "aten::alias_copy.out", "aten::expand_copy.out")
def _copy(c: Code, x: Tensor, *rest: Any) -> None:
    assign(c, View.of(rest[-1]), View.of(x))


@kernel("aten::view_copy.out", "aten::unsqueeze_copy.out", "aten::squeeze_copy.dim_out", "aten::squeeze_copy.dims_out")
def _reshape(c: Code, x: Tensor, _: Any, out: Tensor) -> None:
    assign(c, View.of(out), View.of(x, out.shape))


@kernel("aten::slice_copy.Tensor_out")
def _slice(c: Code, x: Tensor, axis: int, start: int | None, stop: int | None, step: int, out: Tensor) -> None:
    assign(c, View.of(out), View.of(x).sliced(axis, slice(start, stop, step)))


@kernel("aten::select_copy.int_out")
def _select(c: Code, x: Tensor, axis: int, index: int, out: Tensor) -> None:
    assign(c, View.of(out), View.of(x).selected(axis, index))


@kernel("aten::narrow_copy.out")
def _narrow(c: Code, x: Tensor, axis: int, start: int, length: int, out: Tensor) -> None:
    assign(c, View.of(out), View.of(x).sliced(axis, slice(start, None)).sliced(axis, slice(length)))


@kernel("aten::slice_scatter.out")
def _slice_scatter(c: Code, x: Tensor, part: Tensor, axis: int, *rest: Any) -> None:
    *places, out = rest
    assign(c, View.of(out), View.of(x))
    assign(c, View.of(out).sliced(axis, slice(*places)), View.of(part))


@kernel("aten::select_scatter.out")
def _select_scatter(c: Code, x: Tensor, part: Tensor, axis: int, index: int, out: Tensor) -> None:
    assign(c, View.of(out), View.of(x))
    assign(c, View.of(out).selected(axis, index), View.of(part))


@kernel("aten::split_with_sizes_copy.out", "aten::split_copy.Tensor_out")
def _split(c: Code, x: Tensor, _: Any, axis: int, parts: list[Tensor]) -> None:
    at = 0
    for part in parts:
        assign(c, View.of(part), View.of(x).sliced(axis, slice(at, at := at + part.shape[axis])))


@kernel("aten::unbind_copy.int_out")
def _unbind(c: Code, x: Tensor, axis: int, parts: list[Tensor]) -> None:
    for index, part in enumerate(parts):
        _select(c, x, axis, index, part)


@kernel("aten::stack.out")
def _stack(c: Code, parts: list[Tensor], axis: int, out: Tensor) -> None:
    for index, part in enumerate(parts):
        assign(c, View.of(out).selected(axis, index), View.of(part))


@kernel("aten::as_strided_copy.out")
def _as_strided(c: Code, x: Tensor, shape: list[int], strides: list[int], first: int | None, out: Tensor) -> None:
    if x.dim_order:
        raise Inexpressible("its input is not row-major")
    size = SCALAR_TYPES[x.dtype][1]
    axes = tuple((length, stride * size) for length, stride in zip(shape, strides, strict=True))
    assign(c, View.of(out), View(x, axes, (first or 0) * size))


@kernel("aten::unfold_copy.out")
def _unfold(c: Code, x: Tensor, axis: int, length: int, step: int, out: Tensor) -> None:
    starts = View.of(x).sliced(axis, slice(0, x.shape[axis] - length + 1, step))
    assign(c, View.of(out), replace(starts, axes=(*starts.axes, (length, View.of(x).axes[axis][1]))))


@kernel("aten::diagonal_copy.out")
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


@kernel("aten::pixel_shuffle.out")
def _pixel_shuffle(c: Code, x: Tensor, factor: int, out: Tensor) -> None:
    source, target = _shuffled(x, out, factor)
    assign(c, target, source)


@kernel("aten::pixel_unshuffle.out")
def _pixel_unshuffle(c: Code, x: Tensor, factor: int, out: Tensor) -> None:
    assign(c, *_shuffled(out, x, factor))


@kernel("aten::transpose_copy.int_out")
def _transpose(c: Code, x: Tensor, first: int, second: int, out: Tensor) -> None:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    _permute(c, x, order, out)


@kernel("aten::t_copy.out")
def _matrix_transpose(c: Code, x: Tensor, out: Tensor) -> None:
    _transpose(c, x, 0, -1, out)


@kernel("aten::permute_copy.out")
def _permute(c: Code, x: Tensor, order: list[int], out: Tensor) -> None:
    assign(c, View.of(out), View.of(x).permuted(order))


@kernel("aten::flip.out")
def _flip(c: Code, x: Tensor, axes: list[int], out: Tensor) -> None:
    assign(c, View.of(out), View.of(x).reversed(axes))


@kernel("aten::repeat.out")
def _repeat(c: Code, x: Tensor, repeats: list[int], out: Tensor) -> None:
    target, source = View.of(out), View.of(x, (1,) * (len(repeats) - len(x.shape)) + x.shape)
    for axis in reversed(range(len(repeats))):
        length, stride = source.shape[axis], target.axes[axis][1]
        target = target.with_axes(axis, (repeats[axis], length * stride), (length, stride))
        source = source.with_axes(axis, (1, 0), source.axes[axis])
    assign(c, target, source)


@kernel("aten::cat.out")
def _cat(c: Code, parts: list[Tensor], axis: int, out: Tensor) -> None:
    at = 0
    for part in (part for part in parts if part.nbytes):
        assign(c, View.of(out).sliced(axis, slice(at, at := at + part.shape[axis])), View.of(part))


@kernel("aten::constant_pad_nd.out")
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

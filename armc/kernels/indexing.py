"""The portable kernels that move data to or from places that indices pick."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from armc.c.arrays import operand
from armc.c.code import Code
from armc.c.views import Lookup, View, assign, constant_view, for_each
from armc.kernels.portable import portable
from armc.schedule import Tensor


def _indexed(x: Tensor, indices: Sequence[Tensor | None], *, wraps: bool) -> tuple[View, list[Lookup]]:
    """x[indices] by NumPy's rules, as a view that stands still along the axes that the lookups walk."""
    view, used = View.of(x), {axis: index for axis, index in enumerate(indices) if index is not None}
    shape = np.broadcast_shapes(*(index.shape for index in used.values()))
    first = min(used) if max(used) - min(used) < len(used) else 0
    others = [each for axis, each in enumerate(view.axes) if axis not in used]
    behind = (1,) * len(others[first:])
    lookups = [Lookup(View.of(index, index.shape + behind), *view.axes[axis], wraps) for axis, index in used.items()]
    return replace(view, axes=(*others[:first], *((length, 0) for length in shape), *others[first:])), lookups


@portable("aten::index_select.out")
def _index_select(c: Code, x: Tensor, axis: int, indices: Tensor, out: Tensor) -> None:
    source, lookups = _indexed(x, [*[None] * (axis % len(x.shape)), indices], wraps=False)
    assign(c, View.of(out, source.shape), source, gathers=lookups)


@portable("aten::embedding.out")
def _embedding(c: Code, table: Tensor, indices: Tensor, *rest: Any) -> None:
    _index_select(c, table, 0, indices, rest[-1])


@portable("aten::index.Tensor_out")
def _index(c: Code, x: Tensor, indices: list[Tensor | None], out: Tensor) -> None:
    source, lookups = _indexed(x, indices, wraps=True)
    assign(c, View.of(out), source, gathers=lookups)


@portable("aten::index_put.out", is_in_place=True)
def _index_put(c: Code, x: Tensor, indices: list[Tensor | None], values: Tensor, adds: bool, out: Tensor) -> None:
    assign(c, View.of(out), View.of(x))
    target, lookups = _indexed(out, indices, wraps=True)
    assign(c, target, View.of(values), scatters=lookups, adds=adds)


def _along(x: Tensor, axis: int, indices: Tensor) -> tuple[View, list[Lookup]]:
    """As much of x as `indices` spans, standing still along `axis`."""
    view = _corner(x, indices.shape)
    return view.with_axes(axis, (indices.shape[axis], 0)), [Lookup(View.of(indices), *View.of(x).axes[axis])]


def _corner(x: Tensor, shape: Sequence[int]) -> View:
    view = View.of(x)
    for axis, length in enumerate(shape):
        view = view.sliced(axis, slice(length))
    return view


@portable("aten::gather.out")
def _gather(c: Code, x: Tensor, axis: int, indices: Tensor, _: bool, out: Tensor) -> None:
    source, lookups = _along(x, axis, indices)
    assign(c, View.of(out), source, gathers=lookups)


@portable("aten::scatter.src_out", is_in_place=True)
def _scatter(c: Code, x: Tensor, axis: int, indices: Tensor, values: Tensor, out: Tensor, adds: bool = False) -> None:
    assign(c, View.of(out), View.of(x))
    target, lookups = _along(out, axis, indices)
    assign(c, target, _corner(values, indices.shape), scatters=lookups, adds=adds)


portable("aten::scatter_add.out", is_in_place=True)(functools.partial(_scatter, adds=True))


@portable("aten::masked_scatter.out")
def _masked_scatter(c: Code, x: Tensor, mask: Tensor, values: Tensor, out: Tensor) -> None:
    assign(c, View.of(out), View.of(x))
    supply = operand(c, "values", values, [values.size])
    c.declare("int32_t taken = 0;")

    def statements(addresses: list[str]) -> list[str]:
        return [
            f"if (*({addresses[1]}) && taken == {values.size})",
            f"    return {c.error('INDEX')};",
            f"if (*({addresses[1]}))",
            f"    {c.store(out.dtype, addresses[0], supply['taken++'])}",
        ]

    for_each(c, [View.of(out), View.of(mask).broadcast(out.shape)], statements)


@portable("aten::scatter.value_out", is_in_place=True)
def _scatter_value(c: Code, x: Tensor, axis: int, indices: Tensor, value: float, out: Tensor) -> None:
    assign(c, View.of(out), View.of(x))
    target, lookups = _along(out, axis, indices)
    assign(c, target, constant_view(value, out.dtype), scatters=lookups)


def _remap(c: Code, x: Tensor, sources: Mapping[int, np.ndarray], out: Tensor) -> None:
    """`sources` holds, for some axes, the place in x of each place in the result."""
    view, lookups = View.of(x), []
    for axis, places in sources.items():
        behind = (1,) * len(x.shape[axis:][1:])
        lookups.append(Lookup(constant_view(places.reshape(-1, *behind), "int32"), *view.axes[axis]))
        view = view.with_axes(axis, (len(places), 0))
    assign(c, View.of(out), view, gathers=lookups)


def _pad(c: Code, x: Tensor, amounts: list[int], out: Tensor, mode: Any) -> None:
    sources = {}
    for back, pair in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        padded = np.pad(np.arange(x.shape[-back]), np.maximum(pair, 0), mode)
        sources[-back] = padded[max(-pair[0], 0) :][: out.shape[-back]]
    _remap(c, x, sources, out)


@portable(*(f"aten::reflection_pad{rank}d.out" for rank in (1, 2, 3)))
def _reflection_pad(c: Code, x: Tensor, amounts: list[int], out: Tensor) -> None:
    _pad(c, x, amounts, out, "reflect")


@portable(*(f"aten::replication_pad{rank}d.out" for rank in (1, 2, 3)))
def _replication_pad(c: Code, x: Tensor, amounts: list[int], out: Tensor) -> None:
    _pad(c, x, amounts, out, "edge")


@portable("aten::roll.out")
def _roll(c: Code, x: Tensor, shifts: list[int], axes: list[int], out: Tensor) -> None:
    if not axes:
        x, out, axes = x.view((x.size,)), out.view((out.size,)), [0]
    sources: dict[int, np.ndarray] = {}
    for axis, shift in zip((axis % len(x.shape) for axis in axes), shifts, strict=True):
        sources[axis] = np.roll(sources.get(axis, np.arange(x.shape[axis])), shift)
    _remap(c, x, sources, out)


@portable("aten::upsample_nearest2d.vec_out")
def _nearest(c: Code, x: Tensor, _: Any, factors: list[float] | None, out: Tensor) -> None:
    sources = {}
    for axis in (-2, -1):
        step = np.float32(1 / factors[axis] if factors else x.shape[axis] / out.shape[axis])
        sources[axis] = np.minimum(np.arange(out.shape[axis], dtype=np.float32) * step, x.shape[axis] - 1)
    _remap(c, x, sources, out)

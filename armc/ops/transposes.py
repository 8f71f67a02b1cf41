"""Permutations of axes, and the forms in which the NPU does them cheaply."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from armc.ir.graph import Lowering, Node, Op, Scaling, Shape, node_of, tensor_of
from armc.ops.kernels import ConvParams, convolve
from armc.ops.picking import LONGEST_ROW, picked
from armc.ops.registry import converts, declare
from armc.ops.views import reshaped
from armc.tosa import build
from armc.tosa.autotuner import Form
from armc.tosa.build import largest_factor
from armc.tosa.dialect import Value


@dataclass(frozen=True)
class Permute(Op):
    perm: Shape
    scaling, moves_data = Scaling.PICK, True

    def evaluate(self, x: Tensor) -> Tensor:
        return x.permute(self.perm)

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        return transpose(ctx, x, self.perm)


def inverse(perm: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def is_reshape(shape: Sequence[int], perm: Sequence[int]) -> bool:
    return len(build.merge_axes(shape, perm)[1]) <= 1


def permuted(x: Node, perm: Sequence[int]) -> Node:
    return x if list(perm) == sorted(perm) else Permute(tuple(perm)).on(x)


def transposed(x: Node, perm: Sequence[int]) -> Node:
    """As `permuted`, but a reshape where no byte moves."""
    return reshaped(x, [x.shape[axis] for axis in perm]) if is_reshape(x.shape, perm) else permuted(x, perm)


def transpose(ctx: Lowering, x: Value, perm: Sequence[int]) -> Value:
    shape, merged = build.merge_axes(x.shape, perm)
    if len(merged) <= 1 or x.op == "CONST":
        return build.transpose(x, perm)
    forms: dict[str, Form] = {"transpose": lambda x: build.transpose(x, merged)}
    own = build.viewed(x).shape
    finer = build.split_axes(shape, merged, own)
    if finer and len(own) in (3, 4) and own != build.four_axes(shape):
        forms["transpose of the axes as they are"] = lambda x: Value(
            "TRANSPOSE", [build.as_produced(x)], x.qparams, perm=finer
        )
    if _is_written_transposed(ctx, x, shape, merged):
        swapped = Value("TRANSPOSE", [build.as_produced(x)], x.qparams, perm=(0, 1, 3, 2))
        return build.reshape(swapped, [x.shape[axis] for axis in perm])
    if merged in ((1, 0), (0, 2, 1), (1, 0, 2), (0, 2, 1, 3)):
        first = int(merged[0] == 0)
        forms |= _swap_forms(math.prod(shape[:first]), shape[first], shape[first + 1], math.prod(shape[first + 2 :]), x)
        if merged[-1] != len(merged) - 1 and ctx.target.npu and ctx.target.npu.has_chaining and x.qparams.is_narrow:
            forms["transpose as part of a copy"] = _within_copy
    else:
        forms["transpose in steps"] = lambda x: _in_steps(ctx, x, merged)
        if ctx.target.npu and x.qparams.is_narrow:
            forms |= _reordering_forms(ctx, shape, merged)
    result = ctx.choose(forms, build.reshape(x, shape))
    return build.reshape(result, [x.shape[axis] for axis in perm])


def _is_written_transposed(ctx: Lowering, x: Value, shape: Shape, merged: Shape) -> bool:
    """The U85 swaps the last two axes of a layer's result for nothing, which a trial of the swap alone cannot show."""
    source = build.viewed(x)
    is_swap = merged in ((1, 0), (0, 2, 1)) and source.rank == 4 and source.shape[-2:] == shape[-2:]
    is_fused = source.op == "RESCALE" and source.inputs[0].op == "CONV2D" and source not in ctx.choose.shared
    return is_swap and is_fused and min(shape[-2:]) >= 32 and bool(ctx.target.npu and ctx.target.npu.has_chaining)


def _within_copy(x: Value) -> Value:
    """Of the last two axes. The U85 can write an elementwise result so, which is faster than its own transpose."""
    copy = build.copied_as(x, (1,) * (4 - x.rank) + x.shape)
    return Value("TRANSPOSE", [copy], x.qparams, perm=(0, 1, 3, 2))


def _in_steps(ctx: Lowering, x: Value, perm: Shape) -> Value:
    """Bring the first misplaced axis forward, which is one swap, and go on with the rest."""
    place = next(at for at, axis in enumerate(perm) if axis != at)
    step = [*range(place), perm[place], *(axis for axis in range(place, x.rank) if axis != perm[place])]
    return transpose(ctx, transpose(ctx, x, step), [step.index(axis) for axis in perm])


def _reordering_forms(ctx: Lowering, shape: Shape, perm: Shape) -> dict[str, Form]:
    """As for a pixel shuffle: a convolution puts the last few axes in order, which leaves a simpler transpose."""

    def before(x: Value, order: Sequence[int]) -> Value:
        return transpose(ctx, _last_axes_reordered(x, order), [order.index(axis) for axis in perm])

    def after(x: Value, order: Sequence[int]) -> Value:
        return _last_axes_reordered(transpose(ctx, x, order), [order.index(axis) for axis in perm])

    def is_simpler(shape: Sequence[int], rest: Sequence[int]) -> bool:
        return len(build.merge_axes(shape, rest)[1]) < len(perm)

    forms: dict[str, Form] = {}
    for first in range(max(len(perm) - 3, 1), len(perm) - 1):
        order = [*range(first), *(axis for axis in perm if axis >= first)]
        rest = [order.index(axis) for axis in perm]
        if math.prod(shape[first:]) <= LONGEST_ROW and is_simpler([shape[axis] for axis in order], rest):
            forms[f"channels reordered before a transpose, {first}"] = functools.partial(before, order=order)
        order = [*perm[:first], *sorted(perm[first:])]
        if math.prod(shape[axis] for axis in perm[first:]) <= LONGEST_ROW and is_simpler(shape, order):
            forms[f"channels reordered after a transpose, {first}"] = functools.partial(after, order=order)
    return forms


def _last_axes_reordered(x: Value, perm: Sequence[int]) -> Value:
    first = next(place for place, axis in enumerate(perm) if axis != place)
    row = np.arange(math.prod(x.shape[first:])).reshape(x.shape[first:])
    picks = row.transpose([axis - first for axis in perm[first:]])
    return build.reshape(picked(x, row.size, picks), [x.shape[axis] for axis in perm])


def _swap_forms(outer: int, rows: int, columns: int, inner: int, x: Value) -> dict[str, Form]:
    """Ways from [outer, rows, columns, inner] to [outer, columns, rows, inner]."""

    def by_rows(x: Value) -> Value:
        x = build.reshape(x, (outer, rows, columns, inner))
        return build.concat(
            [build.reshape(build.narrow(x, 1, n, 1), (outer, 1, columns, inner)) for n in range(rows)], 3
        )

    def by_columns(x: Value) -> Value:
        x = build.reshape(x, (1, outer, rows, columns * inner))
        return build.concat([build.narrow(x, 3, n * inner, inner) for n in range(columns)], 2)

    def by_convolution(x: Value, block: int) -> Value:
        # A kernel as high as the few rows reads one block from each, and its ones interleave them.
        depth = block * inner
        weight = np.eye(rows * depth).reshape(rows, block, inner, rows, 1, depth).transpose(1, 0, 2, 3, 4, 5)
        kernel = ConvParams.exact(weight.reshape(-1, rows, 1, depth), 1.0, x.qparams)
        return convolve(build.reshape(x, (outer, rows, columns // block, depth)), kernel)

    def in_tiles(x: Value, tile: int) -> Value:
        split = build.reshape(x, (rows, columns // tile, tile))
        return Value("TRANSPOSE", [split], x.qparams, perm=(1, 2, 0))

    forms: dict[str, Form] = {}
    if rows <= 8:
        forms["transpose by slices"] = by_rows
    if columns <= 8:
        forms["transpose by columns"] = by_columns
    if rows <= 16 and outer <= 8 and x.qparams.is_narrow:
        for block in (n for n in (1, 2, 4, 8, 16) if columns % n == 0 and 4 <= n * inner <= 32):
            forms[f"transpose by convolution, {block} at a time"] = functools.partial(by_convolution, block=block)
    tile = largest_factor(columns, math.isqrt(columns))
    if outer == inner == 1 and columns > 64 and tile > 1:
        forms["transpose in tiles"] = functools.partial(in_tiles, tile=tile)
    return forms


@converts("permute permute_copy")
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return tensor_of(permuted(node_of(x), [dim % x.dim() for dim in dims]))


@converts("transpose transpose_copy t t_copy")
def swap_axes(x: Tensor, first: int = 0, second: int = -1) -> Any:
    dims = list(range(x.dim()))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return x.permute(dims)


@converts("pixel_shuffle")
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    blocks = x.reshape(math.prod(batch), channels // factor**2, factor, factor, height, width)
    return blocks.permute(0, 1, 4, 2, 5, 3).reshape(*batch, channels // factor**2, height * factor, width * factor)


@converts("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    blocks = x.reshape(math.prod(batch), channels, height // factor, factor, width // factor, factor)
    return blocks.permute(0, 1, 3, 5, 2, 4).reshape(*batch, channels * factor**2, height // factor, width // factor)


@converts("channel_shuffle native_channel_shuffle")
def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return torch.unflatten(x, 1, (groups, -1)).transpose(1, 2).reshape(x.shape)


declare("movedim moveaxis swapaxes swapdims numpy_T mT", __name__)

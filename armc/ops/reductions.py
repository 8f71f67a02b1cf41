"""Sums, extremes and what is built from them. The primitives keep their reduced axes, with size 1."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from armc.core.errors import Refusal
from armc.core.qparams import INT8, INT16, INT32, QParams
from armc.ir.graph import Lowering, Node, Op, Scaling, Shape, wide
from armc.ir.interfaces import ChannelWise, Windowed
from armc.ops.casts import as_bits
from armc.ops.convolution import along, multiplicand
from armc.ops.kernels import ConvParams, convolve
from armc.ops.movement import OnAxis
from armc.ops.registry import converts, declare
from armc.ops.transposes import transpose
from armc.tosa import build
from armc.tosa.autotuner import Form
from armc.tosa.build import largest_factor
from armc.tosa.dialect import Value
from armc.tosa.limits import U55_KERNEL

Dims = int | Sequence[int] | None
MAX_HEIGHT, MAX_AREA = U55_KERNEL
_LONGEST_CUMSUM = 1024  # that is one product with a triangle of ones
_KEY_FACTOR = 127  # the largest weight


@dataclass(frozen=True)
class Reduction(ChannelWise, Windowed):
    axes: Shape

    def permuted(self, perm: Shape) -> Self:
        return replace(self, axes=tuple(sorted(perm[axis] for axis in self.axes)))

    def gathering(self, shape: Shape) -> tuple[list[int], int, int]:
        """The permutation that makes the reduced axes neighbours, and then their size and the size behind them."""
        between = [axis for axis in range(self.axes[0], self.axes[-1]) if axis not in self.axes]
        order = [*range(self.axes[0]), *between, *self.axes, *range(self.axes[-1] + 1, len(shape))]
        return order, math.prod(shape[axis] for axis in self.axes), math.prod(shape[self.axes[-1] + 1 :])

    def commutes_with_channel_scales(self, node: Node) -> bool:
        return node.rank - 1 not in self.axes

    def on_rows(self, node: Node, rows: range) -> tuple[Op, range] | None:
        return None if 1 in self.axes else (self, rows)

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        order, count, inner = self.gathering(x.shape)
        rows = build.reshape(transpose(ctx, x, order), (-1, count, inner))
        return build.reshape(self.reduce(ctx, rows, node.qparams), node.shape)

    def reduce(self, ctx: Lowering, x: Value, out: QParams) -> Value:
        """The middle axis of three."""
        raise NotImplementedError


@dataclass(frozen=True)
class Sum(Reduction):
    factor: float = 1.0

    def evaluate(self, x: Tensor) -> Tensor:
        total = x.sum(self.axes, keepdim=True)
        return total if self.factor == 1 else total * self.factor

    def resolution(self, *steps: float) -> float:
        return steps[0] * self.factor

    def channel_ranges(self, node: Node, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        gain = node.inputs[0].size // node.size * self.factor
        return low * gain, high * gain

    def reduce(self, ctx: Lowering, x: Value, out: QParams) -> Value:
        x = build.scaled(x, self.factor)
        # A power's sum might overflow on its terms' scale.
        is_power = x.dtype == out.dtype == "int32" and x.qparams.scale < out.scale
        return _sum(ctx, build.requantize(x, out) if is_power else x, out)

    @property
    def keeps_whole_numbers(self) -> bool:
        return float(self.factor).is_integer()


def _plane(x: Value) -> tuple[int, int]:
    """The reduced axis as height and width: as its producer had them, or else near a square."""
    outer, count, inner = x.shape
    own = build.viewed(x).shape
    height = (
        own[1] if len(own) == 4 and (own[0], own[3]) == (outer, inner) else largest_factor(count, math.isqrt(count))
    )
    return height, count // height


def _sum(ctx: Lowering, x: Value, out: QParams) -> Value:
    """Sums are exact, and partial sums have 16 bits."""
    outer, count, inner = x.shape
    if not x.qparams.is_narrow or out.dtype == "int32":
        return build.reduce("REDUCE_SUM", x, 1, out)
    height, width = _plane(x)

    def partial(count: int) -> QParams:
        if x.dtype == "int8" and count * 255 < 2**15:
            return QParams("int16", x.qparams.scale)  # which holds each such sum exactly
        return QParams.covering(count * x.qparams.bounds[0], count * x.qparams.bounds[1], "int16")

    def in_parts(x: Value) -> Value:
        factor = largest_factor(count, 512)
        part = factor if factor >= 64 else 256
        pieces = build.reshape(build.pad(x, 1, 0, -count % part), (-1, part, inner))
        return _sum(ctx, build.reshape(_sum(ctx, pieces, partial(part)), (outer, -1, inner)), out)

    def last_axis(x: Value) -> Value:
        return build.reduce("REDUCE_SUM", transpose(ctx, x, (0, 2, 1)), 2, out)

    def dense(x: Value, together: int) -> Value:
        weight = np.kron(np.eye(together), np.tile(np.eye(inner), count))
        return convolve(build.as_rows(x, together * count * inner), ConvParams.exact(weight[:, None, None], 1.0, out))

    def window(x: Value, taps: Shape, out: QParams) -> Value:
        return convolve(x, ConvParams.exact(np.ones((inner, *taps, 1)), 1.0, out, groups=inner))

    def in_two_steps(x: Value, first: Shape) -> Value:
        lines = window(build.reshape(x, (outer, height, width, inner)), first, partial(math.prod(first)))
        return (
            _sum(ctx, build.reshape(lines, (outer, -1, inner)), out)
            if lines.size > 64 * inner
            else window(lines, lines.shape[1:3], out)
        )

    forms: dict[str, Form] = {"sum": last_axis if count <= MAX_AREA else in_parts}
    if ctx.target.npu and inner <= 8 and inner * count <= MAX_AREA:
        for together in sorted({1, largest_factor(outer, 8 // inner) if count <= 256 else 1}):
            forms[f"sum as a convolution, {together}"] = functools.partial(dense, together=together)
    if ctx.target.npu and inner > 1 and count <= MAX_AREA:
        forms["sum as a depthwise convolution"] = lambda x: window(build.reshape(x, (1, *x.shape)), (1, count), out)
    if ctx.target.npu and inner > 1 and outer <= 8 and height > 1 and 1 < width <= MAX_AREA:
        if height <= MAX_HEIGHT and count <= MAX_AREA:
            picture = (outer, height, width, inner)
            forms["sum as a depthwise convolution, whole"] = lambda x: window(
                build.reshape(x, picture), (height, width), out
            )
        for first in [(1, width), (height, 1)] if height <= MAX_HEIGHT else [(1, width)]:
            forms[f"sum in two steps, {first}"] = functools.partial(in_two_steps, first=first)
    return ctx.choose(forms, x)


@dataclass(frozen=True)
class ReduceMinMax(Reduction):
    largest: bool
    scaling = Scaling.PICK
    needs_extremes = True

    def evaluate(self, x: Tensor) -> Tensor:
        return (x.amax if self.largest else x.amin)(self.axes, keepdim=True)

    def reduce(self, ctx: Lowering, x: Value, out: QParams) -> Value:
        if x.dtype == "bool":
            return build.requantize(self.reduce(ctx, as_bits(x), out), out)
        (outer, count, inner), own = x.shape, build.viewed(x).shape

        def along(x: Value, axis: int = 1) -> Value:
            return build.reduce("REDUCE_MAX" if self.largest else "REDUCE_MIN", x, axis, x.qparams)

        def rows_last(x: Value) -> Value:
            return along(build.reshape(transpose(ctx, x, (1, 0, 2)), (1, x.shape[1], -1)))

        def in_two_steps(x: Value, depth: int) -> Value:
            return rows_last(build.reshape(along(build.reshape(x, (outer, -1, depth))), (outer, depth, 1)))

        def by_halves(x: Value, left: int = 1) -> Value:
            while x.shape[1] > left:
                size = x.shape[1]  # the halves overlap if it is odd
                halves = [build.narrow(x, 1, start, size - size // 2) for start in (0, size // 2)]
                x = build.elementwise("MAXIMUM" if self.largest else "MINIMUM", halves, x.qparams)
            return x

        forms: dict[str, Form] = {"extreme": along}
        if x.dtype == "int32":  # which the U55 cannot reduce
            return ctx.choose(forms | {"extreme by halves": by_halves}, x)
        if inner < 8 and outer > 1:
            forms["extreme after a transpose"] = rows_last
        if inner == 1 < outer and count >= 32:
            for left in sorted({16, 32} - {count}):
                forms[f"extreme by halves and then after a transpose, {left}"] = functools.partial(
                    lambda x, left: rows_last(by_halves(x, left)), left=left
                )
        if inner == 1 and len(own) > 2 and own[-1] == count and 1 < own[-2] < outer:
            forms["extreme after a transpose, by planes"] = lambda x: along(
                Value(
                    "TRANSPOSE",
                    [build.as_produced(x)],
                    x.qparams,
                    perm=(*range(len(own) - 2), len(own) - 1, len(own) - 2),
                ),
                len(own) - 2,
            )
        if inner == 1:
            for depth in sorted({largest_factor(count, limit) for limit in (8, 16)} - {1, count}):
                forms[f"extreme in two steps, {depth}"] = functools.partial(in_two_steps, depth=depth)
        elif _plane(x)[0] > 1:
            plane = _plane(x)
            forms["extreme in two steps"] = lambda x: along(along(build.reshape(x, (outer, *plane, inner))), 2)
        return ctx.choose(forms, x)

    @property
    def is_maximum(self) -> bool:
        return self.largest


@dataclass(frozen=True)
class ArgMax(OnAxis, Windowed):
    needs_extremes = ignores_lowest = True

    def evaluate(self, x: Tensor) -> Tensor:
        return x.argmax(self.axis, keepdim=True)

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        if x.dtype == "int32":
            raise Refusal("TOSA's ARGMAX does not take int32", "convert its operand to float")
        outer, count, inner = build.around(x.shape, self.axis)
        x = multiplicand(x, node.inputs[0], ctx.target.has_int16)
        rows = transpose(ctx, build.reshape(x, (outer, count, inner)), (0, 2, 1))
        forms: dict[str, Form] = {"argmax": lambda x: Value("ARGMAX", [x], INT32, axis=3)}
        if ctx.target.npu and count < 2**15:
            forms["argmax from the maximum"] = functools.partial(_argmax_by_ranks, ctx)
        if ctx.target.npu and count <= _KEY_FACTOR and x.dtype == "int8":
            forms["argmax from the largest key"] = functools.partial(_argmax_by_keys, ctx)
        return build.reshape(ctx.choose(forms, build.reshape(rows, (1, 1, outer * inner, count))), node.shape)

    def on_rows(self, node: Node, rows: range) -> tuple[Op, range] | None:
        return None if self.axis == 1 else (self, rows)


def _largest(ctx: Lowering, x: Value) -> Value:
    return ReduceMinMax((1,), largest=True).reduce(ctx, x, x.qparams)


def _argmax_by_ranks(ctx: Lowering, x: Value) -> Value:
    """Mark the maxima, weigh each mark by its distance from the end, and take the largest."""
    count = x.shape[-1]
    top = _largest(ctx, build.reshape(x, (-1, count, 1)))
    operands = [build.reshape(x, (-1, count)), build.reshape(top, (-1, 1))]
    gap = build.elementwise("SUB", operands, QParams("int8", x.qparams.scale))
    marks = build.lookup(gap, np.arange(-128, 128) == 0, INT8)
    ranks = build.elementwise("MUL", [marks, build.constant(np.arange(count, 0, -1)[None], INT16)], INT16)
    first = build.requantize(_largest(ctx, build.reshape(ranks, (-1, count, 1))), INT32)
    return Value("SUB", [build.scalar(count, first), first], INT32)


def _argmax_by_keys(ctx: Lowering, x: Value) -> Value:
    """A key of 16 bits holds a value in its high part, and its place in its low one."""
    count, middle = x.shape[-1], _KEY_FACTOR // 2
    places = middle - np.arange(count)  # the first of equal values gets the largest key
    codes = build.relabel(x, QParams("int8", 1, x.qparams.zero_point))
    kernel = ConvParams(np.full((count, 1, 1, 1), _KEY_FACTOR), np.ones(count), places, INT16, groups=count)
    key = _largest(ctx, build.reshape(convolve(build.as_rows(codes, count), kernel), (-1, count, 1)))
    value = build.times_one(key, 1 / _KEY_FACTOR, INT16)
    high_part = build.elementwise("MUL", [value, build.scalar(_KEY_FACTOR, value)], INT16)
    low_part = build.elementwise("SUB", [key, high_part], INT16)
    return build.elementwise("SUB", [build.scalar(middle, low_part), low_part], INT32)


def _axes(x: Tensor, dims: Dims) -> Shape:
    dims = [dims] if isinstance(dims, int) else dims or range(x.dim())
    return tuple(sorted(dim % x.dim() for dim in dims)) if x.dim() else ()


def _reduced(x: Tensor, dims: Dims, keepdim: bool, make: Any) -> Tensor:
    axes = _axes(x, dims)
    long = tuple(axis for axis in axes if x.shape[axis] > 1)
    result: Tensor = make(long)(x) if long else x.clone()
    return result if keepdim else result.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


@converts("sum")
def sum_(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    return _reduced(x, dim, keepdim, Sum).to(x.dtype)


@converts("mean")
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return _reduced(x.float(), dim, keepdim, lambda axes: Sum(axes, 1 / math.prod(x.shape[axis] for axis in axes)))


@converts("amax")
def amax(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduced(x, dim, keepdim, functools.partial(ReduceMinMax, largest=True))


@converts("amin")
def amin(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduced(x, dim, keepdim, functools.partial(ReduceMinMax, largest=False))


@converts("any")
def any_(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    result = x.bool() if dim in ([], ()) else amax(x.bool(), dim, keepdim)
    return result.to(torch.uint8) if x.dtype == torch.uint8 else result


@converts("all")
def all_(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    result = x.bool() if dim in ([], ()) else amin(x.bool(), dim, keepdim)
    return result.to(torch.uint8) if x.dtype == torch.uint8 else result


@converts("argmax", "of floats; values less than one quantization step apart may tie")
def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None or not x.dim():
        return argmax(x.flatten(), 0).reshape([1] * x.dim() if keepdim else [])
    indices = ArgMax(dim % x.dim())(x) if x.shape[dim] > 1 else torch.zeros(x.shape, dtype=torch.int64)
    return indices if keepdim else indices.squeeze(dim)


@converts("argmin", "as argmax")
def argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return argmax(-x, dim, keepdim) if x.is_floating_point() else NotImplemented


@converts("max")
def max_(x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return torch.maximum(x, dim)
    return (
        amax(x)
        if dim is None
        else (amax(x, dim, keepdim), (x.int() if x.dtype == torch.bool else x).argmax(dim, keepdim))
    )


@converts("min")
def min_(x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return torch.minimum(x, dim)
    return (
        amin(x)
        if dim is None
        else (amin(x, dim, keepdim), (x.int() if x.dtype == torch.bool else x).argmin(dim, keepdim))
    )


@converts("var")
def variance(x: Tensor, *args: Any, correction: float | None = None, keepdim: bool = False) -> Any:
    if any(isinstance(each, bool) for each in args) or len(args) > 1:
        return NotImplemented  # an older overload, which PyTorch turns into this one
    axes = _axes(x, args[0] if args else None)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    centred = wide(x - x.mean(axes, keepdim=True))
    return (centred * centred).sum(axes, keepdim) / max(count, 0)


@converts("std")
def deviation(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = variance(x, *args, **kwargs)
    return result if result is NotImplemented else result.sqrt()


@converts("linalg_vector_norm")
def vector_norm(x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    if math.isinf(order):
        return (amax if order > 0 else amin)(x.abs(), dim, keepdim)
    if order in (0, 1):
        return sum_(x.abs() if order else (x != 0).float(), dim, keepdim)
    return sum_(x * x if order == 2 else wide(x.abs() ** order), dim, keepdim) ** (1 / order)


@converts("cumsum")
def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    count = x.shape[dim] if x.dim() else 1
    if x.is_floating_point() and count > _LONGEST_CUMSUM:
        # Sums within blocks, and then for each block the total of those before it.
        block = math.isqrt(count)
        blocks = F.pad(x.movedim(dim, -1), (0, -count % block)).unflatten(-1, (-1, block))
        totals = wide(blocks.sum(-1))
        earlier = wide(along(totals, -1, torch.ones(totals.shape[-1], totals.shape[-1]).tril(-1)))
        return (cumsum(blocks, -1) + earlier[..., None]).flatten(-2)[..., :count].movedim(-1, dim)
    if x.is_floating_point() and count > 1:
        return along(x, dim, torch.ones(count, count).tril())
    for step in (2**power for power in range((count - 1).bit_length())):
        x = x + F.pad(x, (0, 0) * (x.dim() - 1 - dim % x.dim()) + (step, -step))
    return x.clone()


def _register_with_mean(name: str, spread: Callable[..., Any]) -> None:
    @converts(name)
    def with_mean(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = spread(x, *args, **kwargs)
        if result is NotImplemented:
            return result
        return result, mean(x, args[0] if args else None, kwargs.get("keepdim", False))


_register_with_mean("var_mean", variance)
_register_with_mean("std_mean", deviation)
declare("aminmax norm cosine_similarity", __name__)

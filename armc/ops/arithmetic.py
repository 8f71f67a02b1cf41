"""Elementwise arithmetic, clamps and casts."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from armc.core.errors import Refusal
from armc.core.qparams import INT32, QParams
from armc.ir.graph import Lowering, Node, Op, Scaling, Shape, Traced, are_whole, wide
from armc.ir.interfaces import ChannelWise, Windowed
from armc.ops.kernels import convolve, rounded
from armc.ops.registry import converts, declare
from armc.ops.tables import Table, tabulate
from armc.ops.tracing import active
from armc.ops.transposes import inverse, transpose
from armc.tosa import build
from armc.tosa.autotuner import Form
from armc.tosa.build import largest_factor
from armc.tosa.dialect import Value
from armc.tosa.integers import apply, wrapped

Operand = Tensor | float
NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16)
_WORTH_A_COPY = 128  # elements


@dataclass(frozen=True)
class Binary(Op):
    tosa: ClassVar[str]
    function: ClassVar[Callable[[Tensor, Tensor], Tensor]]
    pointwise = True

    def evaluate(self, x: Tensor, y: Tensor) -> Tensor:
        return type(self).function(x, y)

    def lower(self, ctx: Lowering, node: Node, x: Value, y: Value) -> Value:
        if node.dtype in NARROW_INTEGERS and self.scaling is Scaling.OWN:
            return wrapped(apply(self.tosa, *(build.requantize(each, INT32) for each in (x, y))), node.qparams)
        return _with_constant(ctx, self.tosa, [x, y], node.qparams)


def _with_constant(ctx: Lowering, op: str, operands: list[Value], out: QParams) -> Value:
    """The NPU reads flash slowly in short rows, and again for each broadcast. A copy in long rows may be cheaper."""
    fixed = next((x for x in operands if x.op == "CONST" and x.qparams.is_narrow and x.size >= _WORTH_A_COPY), None)
    others = [x for x in operands if x.op != "CONST"]
    if not fixed or not others or not ctx.target.npu:
        return build.elementwise(op, operands, out)

    def form(other: Value, depth: int = 0) -> Value:
        copy = build.times_one(build.reshape(fixed, (1, 1, -1, depth)), 1, fixed.qparams) if depth else fixed
        return build.elementwise(op, [build.reshape(copy, x.shape) if x is fixed else other for x in operands], out)

    # Vela's price for the shortest rows swings fortyfold with their neighbours, so a trial alone cannot clear them.
    is_risky = ctx.target.has_slow_flash and build.viewed(others[0]).shape[-1] < 16 and fixed.size % 16 == 0
    forms: dict[str, Form] = {} if is_risky else {"constant read in place": form}
    for depth in sorted({math.gcd(fixed.size, 16), largest_factor(fixed.size, 128)}):
        forms[f"constant copied to SRAM, {depth}"] = functools.partial(form, depth=depth)
    return ctx.choose(forms, *others)


class _Additive(Binary):
    keeps_whole_numbers = True

    def resolution(self, *steps: float) -> float:
        return max(steps) / 256

    def lower(self, ctx: Lowering, node: Node, x: Value, y: Value) -> Value:
        if node.is_float and node.qparams.dtype == "int32":  # on the terms' own scale, the sum might overflow
            x, y = (build.requantize(each, node.qparams) for each in (x, y))
        return super().lower(ctx, node, x, y)


class Add(_Additive):
    tosa, function = "ADD", torch.add

    def mask_gain(self, node: Node, operand: Node) -> float | None:
        return 2


class Sub(_Additive):
    tosa, function = "SUB", torch.sub

    def mask_gain(self, node: Node, operand: Node) -> float | None:
        return None if operand is node.inputs[1] else 2


class Maximum(Binary):
    tosa, function, scaling = "MAXIMUM", torch.maximum, Scaling.JOIN


class Minimum(Binary):
    tosa, function, scaling = "MINIMUM", torch.minimum, Scaling.JOIN


@dataclass(frozen=True)
class Mul(Binary):
    factor: float = 1.0  # positive, so that it goes into the scales for free
    tosa = "MUL"

    def evaluate(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y if self.factor == 1 else x * y * self.factor

    def resolution(self, *steps: float) -> float:
        return math.prod(steps) * self.factor

    @property
    def keeps_whole_numbers(self) -> bool:
        return are_whole(self.factor)

    def mask_gain(self, node: Node, operand: Node) -> float | None:
        return 1 / self.factor if operand.is_constant else None

    def lower(self, ctx: Lowering, node: Node, x: Value, y: Value) -> Value:
        return super().lower(ctx, node, build.scaled(x, self.factor), y)


def is_square(node: Node) -> bool:
    return isinstance(node.op, Mul) and node.inputs[0] is node.inputs[1]


class Div(Binary):
    function = torch.div

    def expand(self, node: Node) -> Node:
        x, y = node.inputs
        return Mul().on(x, Table(torch.reciprocal, "reciprocal").on(y).hinted(min_bits=16))


class Pow(Binary):
    tosa, function = "POW", torch.pow


@dataclass(frozen=True, eq=False)
class Affine(ChannelWise, Windowed):
    """x * scale + offset, for constants of x's rank that vary along one axis at most."""

    scale: Tensor
    offset: Tensor
    pointwise = True

    @staticmethod
    def of(scale: Tensor, offset: Tensor) -> "Affine | None":
        scale, offset = torch.broadcast_tensors(scale, offset)
        return Affine(scale, offset) if sum(size > 1 for size in scale.shape) <= 1 else None

    @property
    def axis(self) -> int | None:
        return next((axis for axis, size in enumerate(self.scale.shape) if size > 1), None)

    @property
    def is_on_channels(self) -> bool:
        return self.axis in (None, self.scale.dim() - 1)

    @property
    def stretch(self) -> float:
        """How many times wider than its result's, in the finest channel's units, its operand's range would be."""
        sizes = self.scale.abs().clamp(min=1e-12)
        return float(((1 + self.offset.abs() / 4) / sizes).max() * sizes.max())

    def evaluate(self, x: Tensor) -> Tensor:
        scale, offset = (each.reshape(()) if self.axis is None else each for each in (self.scale, self.offset))
        x = x if bool((scale == 1).all()) else x * scale
        return x + offset if bool(offset.any()) else x

    def resolution(self, *steps: float) -> float:
        return steps[0] * float(self.scale.abs().max()) / 256

    def permuted(self, perm: Shape) -> Self:
        return (
            self if self.axis is None else replace(self, **{k: v.permute(inverse(perm)) for k, v in vars(self).items()})
        )

    @property
    def keeps_whole_numbers(self) -> bool:
        return are_whole(self.scale, self.offset)

    @property
    def gains(self) -> Tensor:
        return self.scale.flatten()

    def keeps_channels_apart(self, node: Node) -> bool:
        return self.is_on_channels

    def with_channels(self, kept: Tensor) -> Self:
        return self if self.axis is None else replace(self, scale=self.scale[..., kept], offset=self.offset[..., kept])

    def channel_ranges(self, node: Node, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        ends = torch.stack([low, high]) * self.scale.flatten() + self.offset.flatten()
        return ends.amin(0), ends.amax(0)

    def on_rows(self, node: Node, rows: range) -> tuple[Op, range] | None:
        return None if self.axis == 1 else (self, rows)

    def mask_gain(self, node: Node, operand: Node) -> float | None:
        least = float(self.scale.min())
        return 2 / min(least, 1) if least > 0 else None

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        if x.qparams.is_float:
            return self._by_elements(x, node.qparams)
        if self.axis is None:
            if self.scale.item() > 0 and not self.offset.item():
                return build.requantize(build.scaled(x, self.scale.item()), node.qparams)
            if x.dtype == node.qparams.dtype == "int8":
                return tabulate(ctx, x, self.evaluate, node.qparams, node.inputs[0])
            return self._by_elements(x, node.qparams)
        outer, channels, inner = build.around(x.shape, self.axis)
        forms: dict[str, Form] = {}
        if x.dtype == "int16" and not ctx.target.has_int16:
            return self._by_elements(x, node.qparams)
        if inner > 1:
            forms["scale and offset by elements"] = lambda x: self._by_elements(x, node.qparams)

            def channels_last(x: Value) -> Value:
                moved = transpose(ctx, build.reshape(x, (outer, channels, inner)), (0, 2, 1))
                return transpose(ctx, self._depthwise(moved, node.qparams, 1), (0, 2, 1))

            forms["scale and offset as a depthwise convolution"] = channels_last
        else:
            for fold in sorted({1, largest_factor(outer, max(48 // channels, 1))}):
                name = f"scale and offset on several pixels at a time, {fold}"
                forms[name] = functools.partial(self._depthwise, out=node.qparams, fold=fold)
            if ctx.target.npu:
                forms["scale and offset by elements"] = lambda x: self._by_elements(x, node.qparams)
        return build.reshape(ctx.choose(forms, x), x.shape)

    def _depthwise(self, x: Value, out: QParams, fold: int) -> Value:
        scale, offset = (np.tile(each.flatten().numpy(), fold) for each in (self.scale, self.offset))
        kernel = replace(rounded(scale.reshape(-1, 1, 1, 1), offset, x.qparams, out), groups=len(scale))
        return build.reshape(convolve(build.as_rows(x, len(scale)), kernel), x.shape)

    def _by_elements(self, x: Value, out: QParams) -> Value:
        def operand(values: Tensor, like: Value) -> Value:
            array = values.numpy().reshape(values.shape if self.axis is not None else (1,) * x.rank)
            return build.constant(
                array, like.qparams if out.is_float else QParams.covering(array.min(), array.max(), "int16")
            )

        has_offset = bool(self.offset.any())
        if not bool((self.scale == 1).all()):
            reach = max(map(abs, out.bounds)) + float(self.offset.abs().max()) if out.is_narrow else 0
            product = QParams.covering(-reach, reach, "int16") if has_offset and reach else out
            x = build.elementwise("MUL", [x, operand(self.scale, x)], product)
        return build.elementwise("ADD", [x, operand(self.offset, x)], out) if has_offset else build.requantize(x, out)


@dataclass(frozen=True, eq=False)
class Divided(Affine):
    """x / divisor. Its scale is only near the divisor's reciprocal, so tables and the CPU divide."""

    divisor: Tensor

    def evaluate(self, x: Tensor) -> Tensor:
        return x / (self.divisor.reshape(()) if self.axis is None else self.divisor)


@dataclass(frozen=True)
class Clamp(ChannelWise):
    """Its producer takes over its scale and zero point, so that saturation usually does the work."""

    low: float = -math.inf
    high: float = math.inf
    scaling, pointwise = Scaling.JOIN, True

    def evaluate(self, x: Tensor) -> Tensor:
        return x.relu() if (self.low, self.high) == (0, math.inf) else x.clamp(self.low, self.high)

    @property
    def keeps_whole_numbers(self) -> bool:
        return are_whole(self.low, self.high)

    @property
    def limits(self) -> tuple[float, float]:
        return min(self.low, self.high), self.high

    def commutes_with_channel_scales(self, node: Node) -> bool:
        """An upper bound too: scaled channels stay under the range, which stays under it."""
        return self.low in (0, -math.inf) and self.high > 0

    def keeps_channels_apart(self, node: Node) -> bool:
        return True

    def channel_ranges(self, node: Node, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return self.evaluate(low), self.evaluate(high)

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        x = build.requantize(x, node.qparams)
        low, high = (x.qparams.encode(end).item() for end in (self.low, self.high))
        if x.qparams.is_narrow and (low, high) == x.qparams.limits:
            return x
        if x.dtype == "int16" and not ctx.target.has_int16:
            raised = build.elementwise("MAXIMUM", [x, build.scalar(self.low, x)], x.qparams)
            return build.elementwise("MINIMUM", [raised, build.scalar(self.high, x)], x.qparams)
        return build.unary("CLAMP", x, x.qparams, low=low, high=high)


def aligned(*operands: Operand, dtype: torch.dtype) -> list[Tensor]:
    """Tensors of one type and one rank."""
    tensors = [
        x.to(dtype)
        if isinstance(x, Tensor)
        else torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None).to(dtype)
        for x in operands
    ]
    rank = max(x.dim() for x in tensors)
    return [x.reshape((1,) * (rank - x.dim()) + tuple(x.shape)) for x in tensors]


def result_type(x: Operand, y: Operand) -> torch.dtype:
    plain: Any = [
        torch.zeros([1] * each.dim(), dtype=each.dtype) if isinstance(each, Tensor) else each for each in (x, y)
    ]
    dtype = torch.result_type(*plain)
    return torch.float32 if dtype.is_floating_point else dtype


def promoted(x: Operand, y: Operand) -> list[Tensor]:
    return aligned(x, y, dtype=result_type(x, y))


# Below this, a constant may be a mask that stands in for minus infinity. `rewrites/large_constants.py` decides.
MASKED = -1e4


def affine(x: Tensor, scale: Operand = 1.0, offset: Operand = 0.0) -> Tensor | None:
    """x * scale + offset as one primitive, if the operands allow it."""
    if (
        not isinstance(x, Traced)
        or not x.is_floating_point()
        or isinstance(scale, Traced)
        or isinstance(offset, Traced)
    ):
        return None
    same_rank, *constants = aligned(x, scale, offset, dtype=torch.float32)
    constants = [
        each.flatten()[0].reshape([1] * each.dim()) if each.unique().numel() == 1 and _fits(each, same_rank) else each
        for each in constants
    ]
    op = Affine.of(*constants) if all(_fits(each, same_rank) for each in constants) else None
    if op is None or not all(bool(each.isfinite().all()) for each in constants) or float(op.offset.min()) <= MASKED:
        return None
    return None if op.axis is None and abs(op.scale.item()) >= -MASKED else op(same_rank)


def _fits(fixed: Tensor, x: Tensor) -> bool:
    return all(size in (1, whole) for size, whole in zip(fixed.shape, x.shape, strict=True))


@converts("add")
def add(x: Tensor, other: Operand, alpha: float = 1) -> Tensor:
    x, y = promoted(x, other)
    if x.dtype == torch.bool:
        return x | y
    y = y if alpha == 1 else y * alpha
    shifted = affine(x, offset=y) if isinstance(x, Traced) else affine(y, offset=x)
    return Add()(x, y) if shifted is None else shifted


@converts("sub")
def sub(x: Operand, other: Operand, alpha: float = 1) -> Tensor:
    x, y = promoted(x, other)
    y = y if alpha == 1 else y * alpha
    if not isinstance(y, Traced) and y.is_floating_point():
        return x + -y
    mirrored = affine(y, -1.0, x)
    return Sub()(x, y) if mirrored is None else mirrored


@converts("rsub")
def rsub(x: Tensor, other: Operand, alpha: float = 1) -> Tensor:
    return sub(other, x, alpha)


@converts("neg")
def neg(x: Tensor) -> Tensor:
    return sub(0, x)


@converts("mul")
def mul(x: Tensor, other: Operand) -> Tensor:
    x, y = promoted(x, other)
    if x.dtype == torch.bool:
        return x & y
    scaled = affine(x, y) if isinstance(x, Traced) else affine(y, x)
    return Mul()(x, y) if scaled is None else scaled


@converts("pow", "a computed exponent needs a base that is not negative")
def power(base: Operand, exponent: Operand) -> Any:
    x, y = promoted(base, exponent)
    fixed = y.item() if not isinstance(y, Traced) and y.numel() == 1 else None
    if fixed == 2 or (fixed in (1, 3, 4) and not (x.is_floating_point() and active().quantized)):
        return functools.reduce(torch.mul, [x] * int(fixed))
    if not x.is_floating_point() or (
        active().quantized and (fixed is not None or (x.numel() == 1 and not isinstance(x, Traced)))
    ):
        return NotImplemented
    if fixed is not None and fixed == int(fixed):
        magnitude = Pow()(x.abs(), y)
        return magnitude * x.sign() if fixed % 2 else magnitude
    if bool(((x.node.example if isinstance(x, Traced) else x) < 0).any()):
        raise Refusal("its base is negative and its exponent is no whole constant")
    if not active().quantized:
        return Pow()(x, y)
    return torch.exp(wide(y * wide(torch.log(x.clamp(min=1e-6)))))


@converts("square")
def square(x: Tensor) -> Tensor:
    return x.pow(2)


@converts("hypot")
def hypot(x: Tensor, y: Tensor) -> Tensor:
    return (x * x + y * y).sqrt()


@converts("logaddexp")
def logaddexp(x: Tensor, y: Tensor) -> Tensor:
    return torch.maximum(x, y) + (-(x - y).abs()).exp().log1p()


@converts("abs")
def absolute(x: Tensor) -> Any:
    if x.is_floating_point():
        return NotImplemented
    return torch.maximum(x, -x) if x.dtype.is_signed else x.clone()


@converts("maximum fmax")
def maximum(x: Tensor, other: Operand) -> Tensor:
    return _extreme(x, other, Maximum(), lambda bound: Clamp(low=bound))


@converts("minimum fmin")
def minimum(x: Tensor, other: Operand) -> Tensor:
    return _extreme(x, other, Minimum(), lambda bound: Clamp(high=bound))


def _extreme(x: Tensor, other: Operand, op: Binary, clamp: Callable[[float], Clamp]) -> Tensor:
    x, y = sorted(promoted(x, other), key=lambda each: not isinstance(each, Traced))
    if x.dtype == torch.bool:
        return x | y if isinstance(op, Maximum) else x & y
    return clamp(y.item())(x) if x.is_floating_point() and not isinstance(y, Traced) and y.numel() == 1 else op(x, y)


@converts("clamp clamp_min")
def clamp(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@converts("clamp_max")
def clamp_max(x: Tensor, high: Operand) -> Tensor:
    return minimum(x, high)


@converts("hardtanh")
def hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return clamp(x, low, high).to(x.dtype)


@converts("relu")
def relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


@converts("relu6")
def relu6(x: Tensor) -> Tensor:
    return hardtanh(x, 0, 6)


@converts("_prelu_kernel")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    if isinstance(slope, Traced):
        return x.relu() + slope * x.clamp(max=0)
    if bool((slope <= 1).all()):
        return torch.maximum(x, slope * x)
    # A slope over 1 makes it a minimum, which is a maximum between two negations. Those fold into the layers beside it.
    sign = torch.where(slope > 1, -1.0, 1.0)
    mirrored = sign * x
    return sign * torch.maximum(mirrored, slope * mirrored)


declare("clip prelu glu lerp addcmul addcdiv true_divide", __name__)

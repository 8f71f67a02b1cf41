"""Quotients and remainders. A product with a reciprocal makes 41 / 41 0.99999994, so what is rounded is divided."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from armc.core.errors import Refusal
from armc.core.qparams import INT32, QParams
from armc.ir.graph import Lowering, Node, Op, Scaling, Traced, node_of, tensor_of, wide
from armc.ops.arithmetic import Affine, Binary, Clamp, Div, Divided, Operand, affine, promoted
from armc.ops.registry import converts
from armc.ops.tables import Table, tabulate
from armc.ops.tracing import active
from armc.tosa import build
from armc.tosa.dialect import Value
from armc.tosa.integers import apply, clamped, floor_by_constant, long_division

_OPERAND_BITS = 28
_HEADROOM = 4  # times the largest quotient that calibration's ranges allow


@dataclass(frozen=True)
class FloorDivide(Op):
    """Of integers, by a positive constant."""

    divisor: int
    pointwise = True

    def evaluate(self, x: Tensor) -> Tensor:
        return torch.div(x, self.divisor, rounding_mode="floor")

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        return build.requantize(floor_by_constant(build.requantize(x, INT32), self.divisor), node.qparams)


class TruncDivide(Binary):
    """Of integers."""

    def evaluate(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.div(x, y, rounding_mode="trunc")

    def lower(self, ctx: Lowering, node: Node, x: Value, y: Value) -> Value:
        if not ctx.target.has_gather:
            raise Refusal(f"{ctx.target.name} divides integers only by a positive constant")
        quotient = build.elementwise("INTDIV", [build.requantize(each, INT32) for each in (x, y)], INT32)
        return build.requantize(quotient, node.qparams)


class TrueDivide(Binary):
    """Of floats, for a cast that the CPU does."""

    function = torch.div

    def lower(self, ctx: Lowering, node: Node, x: Value, y: Value) -> Value:
        raise Refusal("its quotient is truncated, and TOSA can only multiply by a reciprocal", "divide with //")


@dataclass(frozen=True)
class WholeDivision(Op):
    """Of floats. It divides their quantized values as integers, so it adds no error of its own."""

    function: Callable[[Tensor, Tensor], Tensor]
    rounds_down: bool  # or else towards zero
    gives_remainder: bool = False
    pointwise, divides_whole, keeps_whole_numbers, tells_neighbours_apart = True, True, True, True

    @property
    def rounds(self) -> bool:
        return not self.gives_remainder

    def evaluate(self, x: Tensor, y: Tensor) -> Tensor:
        return self.function(x, y)

    def lower(self, ctx: Lowering, node: Node, x: Value, y: Value) -> Value:
        dividend, divisor = node.inputs
        if divisor.is_constant and divisor.size == 1 and x.dtype == node.qparams.dtype == "int8":
            return tabulate(ctx, x, lambda x: self.function(x, divisor.example.reshape(())), node.qparams, dividend)
        peaks = [max(map(abs, each.qparams.bounds)) for each in (x, y)]
        unit = QParams("int32", 2.0 ** (math.ceil(math.log2(max(peaks))) - _OPERAND_BITS))
        low, high = divisor.plan.seen or (0, 0)
        bits = math.ceil(math.log2(peaks[0] / max(low / _HEADROOM, -high / _HEADROOM, y.qparams.scale) + 2))
        x, y = _in_units(dividend, x, unit), _in_units(divisor, y, unit)
        quotient, remainder = self._divide(ctx, x, y, min(bits, _OPERAND_BITS))
        return build.requantize(build.relabel(remainder, unit) if self.gives_remainder else quotient, node.qparams)

    def _divide(self, ctx: Lowering, x: Value, y: Value, bits: int) -> tuple[Value, Value]:
        x_sign, y_sign = clamped(x, -1, 1), clamped(y, -1, 1)
        x_size, y_size = apply("MUL", x, x_sign), apply("MAXIMUM", apply("MUL", y, y_sign), 1)
        if y_size.op == "CONST" and y_size.size == 1:
            quotient = floor_by_constant(x_size, y_size.attrs["values"].item())
            remainder = apply("SUB", x_size, apply("MUL", quotient, y_size))
        elif ctx.target.has_gather:
            quotient = apply("INTDIV", x_size, y_size)
            remainder = apply("SUB", x_size, apply("MUL", quotient, y_size))
        else:
            quotient, remainder = long_division(x_size, y_size, bits)
        quotient, remainder = apply("MUL", quotient, apply("MUL", x_sign, y_sign)), apply("MUL", remainder, x_sign)
        if not self.rounds_down:
            return quotient, remainder
        too_high = clamped(apply("MUL", remainder, y_sign), -1, 0)
        return apply("ADD", quotient, too_high), apply("SUB", remainder, apply("MUL", too_high, y))


def _in_units(source: Node, x: Value, unit: QParams) -> Value:
    if source.is_constant:
        return build.constant(source.example.numpy(), unit)
    if source.plan.is_whole and source.inputs and x.dtype == "int16":  # which may be a fraction of a step off
        x = build.requantize(x, QParams("int16"))
    return build.requantize(x, unit)


_FLOOR = WholeDivision(lambda x, y: torch.div(x, y, rounding_mode="floor"), rounds_down=True)
_FLOOR_AFTER = WholeDivision(lambda x, y: (x / y).floor(), rounds_down=True)  # 1 // 0.1 is 9, and 1 / 0.1 is 10
_TRUNC = WholeDivision(lambda x, y: (x / y).trunc(), rounds_down=False)


def _whole_division(op: WholeDivision, x: Tensor, y: Tensor) -> Tensor:
    if not active().quantized:
        # The nearest whole number is right or one off, and what it leaves over tells which.
        nearest = (x * y.reciprocal() + 0.5).floor()
        left = (x - nearest * y).sign() * y.sign()
        floor = nearest - (left < 0).float()
        quotient = floor if op.rounds_down else floor + ((floor < 0) & (left != 0)).float()
        return x - quotient * y if op.gives_remainder else quotient
    if isinstance(y, Traced) or y.numel() > 1:
        # An operand that is half a step off may change the result by a whole divisor.
        return op(*(wide(each) for each in (x, y)))
    return Table(lambda x: op.function(x, y.reshape(())))(x) if active().target.core else op(x, y)


@converts("div", lambda target: "" if target.has_gather else "integers only by a positive constant, rounding down")
def div(x: Tensor, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    x, y = promoted(x, other)
    if not rounding_mode:
        return _quotient(x.float(), y.float())
    if x.is_floating_point():
        return _whole_division(_FLOOR if rounding_mode == "floor" else _TRUNC, x, y)
    if rounding_mode == "floor" and not isinstance(y, Traced) and y.numel() == 1 and y.item() > 0:
        return FloorDivide(int(y.item()))(x)
    quotient = TruncDivide()(x, y)
    if rounding_mode == "trunc":
        return quotient
    return quotient - ((x - quotient * y != 0) & ((x < 0) ^ (y < 0))).to(x.dtype)


def _quotient(x: Tensor, y: Tensor) -> Tensor:
    product = None if isinstance(y, Traced) else affine(x, y.reciprocal())
    if product is None:
        return Div()(x, y)
    factor = node_of(product).op
    return Divided(factor.scale, factor.offset, y if factor.axis is not None else y[(slice(1),) * y.dim()])(x)


@converts("floor_divide")
def floor_divide(x: Tensor, other: Operand) -> Tensor:
    return div(x, other, rounding_mode="floor")


def _register_remainder(name: str, rounding_mode: str) -> None:
    op = WholeDivision(getattr(torch, name), rounds_down=rounding_mode == "floor", gives_remainder=True)

    @converts(name, lambda target: "" if target.has_gather else "of integers, as div")
    def remainder(x: Operand, other: Operand) -> Tensor:
        x, y = promoted(x, other)
        return _whole_division(op, x, y) if x.is_floating_point() else x - div(x, y, rounding_mode=rounding_mode) * y


_register_remainder("remainder", "floor")
_register_remainder("fmod", "trunc")


def redivided(x: Tensor, divide: Callable[[Tensor, Tensor], Tensor], *, past_offsets: bool = False) -> Tensor | None:
    """If `x` is a quotient, or comes from one by steps that commute with rounding: the same, with `divide` for it."""
    node = node_of(x)
    op, operands = node.op, list(map(tensor_of, node.inputs))
    if isinstance(op, (Div, Divided)):
        return divide(*operands, *[op.divisor] if isinstance(op, Divided) else [])
    commutes = op.moves_data and op.scaling is Scaling.PICK
    if isinstance(op, Clamp):
        commutes = all(math.isinf(end) or end == round(end) for end in (op.low, op.high))
    if isinstance(op, Affine) and past_offsets:
        commutes = bool(((op.scale == 1) & (op.offset == op.offset.round())).all())
    inner = redivided(operands[0], divide, past_offsets=past_offsets) if commutes else None
    return None if inner is None else op(inner)


def _register_rounding(name: str, divide: Callable[[Tensor, Tensor], Tensor], *, past_offsets: bool) -> None:
    @converts(name)
    def rounding(x: Tensor) -> Any:
        result = redivided(x, divide, past_offsets=past_offsets)
        return NotImplemented if result is None else result


_register_rounding("floor", lambda x, y: _whole_division(_FLOOR_AFTER, x, y), past_offsets=True)
_register_rounding("ceil", lambda x, y: -_whole_division(_FLOOR_AFTER, x, -y), past_offsets=True)
_register_rounding("trunc", lambda x, y: _whole_division(_TRUNC, x, y), past_offsets=False)

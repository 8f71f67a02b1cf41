"""Comparisons, logic and selection. A target with no booleans does them with int8 zeros and ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from armc.core.errors import Refusal
from armc.core.qparams import BOOL, INT8, INT32, QParams
from armc.ir.graph import Lowering, Node, Op, Scaling
from armc.ops.arithmetic import NARROW_INTEGERS, Maximum, Minimum, Operand, aligned, promoted, result_type
from armc.ops.casts import as_bits
from armc.ops.registry import converts
from armc.targets import Target
from armc.tosa import build
from armc.tosa.dialect import Value
from armc.tosa.integers import apply, wrapped

_INT8_VALUES = np.arange(-128, 128)
_RELATIONS: dict[str, Any] = {"GREATER": torch.gt, "GREATER_EQUAL": torch.ge, "EQUAL": torch.eq}


@dataclass(frozen=True)
class Compare(Op):
    relation: str
    pointwise = True

    def evaluate(self, x: Tensor, y: Tensor) -> Tensor:
        result: Tensor = _RELATIONS[self.relation](x, y)
        return result

    @property
    def tells_neighbours_apart(self) -> bool:
        return self.relation == "EQUAL"

    def lower(self, ctx: Lowering, node: Node, x: Value, y: Value) -> Value:
        for side, (fixed, other) in enumerate(((node.inputs[0], y), (node.inputs[1], x))):
            if fixed.is_constant and other.qparams.is_narrow:
                # Against a constant, codes compare exactly: no rounding of the threshold may flip an answer.
                codes = build.requantize(build.relabel(other, QParams(other.dtype)), INT32)
                is_whole = node.inputs[1 - side].plan.is_whole
                threshold = build.raw_constant(self._threshold(fixed, other.qparams, side, is_whole=is_whole), INT32)
                x, y = (codes, threshold) if side else (threshold, codes)
        return compare(ctx, self.relation, x, y)

    def _threshold(self, fixed: Node, qparams: QParams, side: int, *, is_whole: bool) -> np.ndarray:
        exact = np.clip(fixed.example.double().numpy() / qparams.scale + qparams.zero_point, -(2**16), 2**16)
        exact = np.where(np.abs(exact - np.rint(exact)) < 1e-3, np.rint(exact), exact)
        if self.relation == "EQUAL":  # a whole number equals no fraction, though a float may have been rounded to one
            return np.where(is_whole & (exact != np.rint(exact)), 2**16, np.rint(exact))
        return np.asarray(np.floor(exact) if (self.relation == "GREATER") == bool(side) else np.ceil(exact))


def compare(ctx: Lowering, relation: str, x: Value, y: Value) -> Value:
    if ctx.target.has_bool:
        return build.elementwise(relation, [x, y], BOOL)
    # Saturation keeps the sign of the difference, and a table turns the sign into the answer.
    unit = max(x.qparams.scale, y.qparams.scale) / (1 if x.qparams.scale == y.qparams.scale else 256)
    difference = build.elementwise("SUB", [x, y], QParams("int8", unit))
    return build.lookup(difference, _RELATIONS[relation](torch.from_numpy(_INT8_VALUES), 0).numpy(), INT8)


@dataclass(frozen=True)
class Logic(Op):
    """Logical on booleans, and bitwise on integers."""

    name: str
    pointwise = True

    def evaluate(self, *operands: Tensor) -> Tensor:
        result: Tensor = getattr(torch, f"bitwise_{self.name}")(*operands)
        return result

    def lower(self, ctx: Lowering, node: Node, *operands: Value) -> Value:
        if node.dtype == torch.bool and ctx.target.has_bool:
            return build.elementwise(f"LOGICAL_{self.name.upper()}", operands, BOOL)
        if node.dtype == torch.bool:
            ones = operands[0] if self.name == "not" else build.elementwise("ADD", operands, INT8)
            counts = {"not": [0], "and": [2], "or": [1, 2], "xor": [1]}[self.name]
            return build.lookup(ones, np.isin(_INT8_VALUES, counts), INT8)
        wide = [build.requantize(x, INT32) for x in operands]
        if self.name == "not":
            result = apply("SUB", 255 if node.dtype == torch.uint8 else -1, *wide)
        elif ctx.target.has_bool:
            result = apply(f"BITWISE_{self.name.upper()}", *wide)
        else:
            raise Refusal(f"{ctx.target.name} has no bitwise operators for integers", "use booleans, or an Ethos-U85")
        return build.requantize(result, node.qparams)


@dataclass(frozen=True)
class Shift(Op):
    is_left: bool
    pointwise = True

    def evaluate(self, x: Tensor, bits: Tensor) -> Tensor:
        return (torch.bitwise_left_shift if self.is_left else torch.bitwise_right_shift)(x, bits)

    def lower(self, ctx: Lowering, node: Node, x: Value, bits: Value) -> Value:
        x, bits = (build.requantize(each, INT32) for each in (x, bits))
        op = "LOGICAL_LEFT_SHIFT" if self.is_left else "ARITHMETIC_RIGHT_SHIFT"
        if node.dtype not in NARROW_INTEGERS:
            low, high = node.inputs[1].plan.seen or (0, 0)
            if low < 0 or high > 31:
                raise Refusal(f"it shifts by {low:g} to {high:g} bits, and TOSA allows 0 to 31")
            return apply(op, x, bits)
        # To PyTorch, a shift by a negative amount is one by the whole width.
        width = 8 * node.dtype.itemsize
        result = apply(op, x, apply("MINIMUM", apply("MAXIMUM", bits, apply("MUL", bits, -width)), width))
        return wrapped(result, node.qparams) if self.is_left else build.requantize(result, node.qparams)


@dataclass(frozen=True)
class Select(Op):
    scaling, pointwise = Scaling.JOIN, True

    def evaluate(self, mask: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return torch.where(mask, x, y)

    def carried(self, node: Node) -> Sequence[Node]:
        return node.inputs[1:]

    def lower(self, ctx: Lowering, node: Node, mask: Value, x: Value, y: Value) -> Value:
        return select(ctx, mask, build.requantize(x, node.qparams), build.requantize(y, node.qparams))


def extreme_for_a_choice(node: Node) -> Node | None:
    """where(x > y, x, y)   becomes   maximum(x, y), which is one operation in the place of six"""
    if not isinstance(node.op, Select) or not isinstance(node.inputs[0].op, Compare):
        return None
    test = node.inputs[0]
    if test.op.relation == "EQUAL" or set(test.inputs) != set(node.inputs[1:]):
        return None
    return (Maximum() if test.inputs[0] is node.inputs[1] else Minimum()).on(*node.inputs[1:])


def select(ctx: Lowering, mask: Value, x: Value, y: Value) -> Value:
    """Exact on every target: one of the two products is always zero."""
    qparams = x.qparams
    if ctx.target.has_bool:
        return build.elementwise("SELECT", [mask, x, y], qparams)
    mask, shape = as_bits(mask), np.broadcast_shapes(mask.shape, x.shape, y.shape)
    others = (
        build.constant(1 - mask.attrs["values"], INT8)
        if mask.op == "CONST"
        else build.lookup(mask, _INT8_VALUES == 0, INT8)
    )
    products = []
    for weights, values in ((mask, x), (others, y)):
        if weights.op == values.op == "CONST":
            products.append(build.constant(weights.attrs["values"] * qparams.decode(values.attrs["values"]), qparams))
        else:
            products.append(
                build.elementwise("MUL", [values, build.requantize(weights, QParams(qparams.dtype))], qparams)
            )
    for kept, dropped in ((products[0], y), (products[1], x)):
        if dropped.op == "CONST" and not qparams.decode(dropped.attrs["values"]).any() and kept.shape == shape:
            return kept
    return build.elementwise("ADD", products, qparams)


def _register_comparison(name: str, relation: str, *, swap: bool = False, negate: bool = False) -> None:
    @converts(name)
    def comparison(x: Tensor, other: Operand) -> Tensor:
        x, y = promoted(x, other)
        if x.dtype == torch.bool:
            x, y = x.int(), y.int()
        result = Compare(relation)(y, x) if swap else Compare(relation)(x, y)
        return ~result if negate else result


_register_comparison("gt", "GREATER")
_register_comparison("ge", "GREATER_EQUAL")
_register_comparison("lt", "GREATER", swap=True)
_register_comparison("le", "GREATER_EQUAL", swap=True)
_register_comparison("eq", "EQUAL")
_register_comparison("ne", "EQUAL", negate=True)


def _bitwise_limits(target: Target) -> str:
    return "" if target.has_bool else "of booleans only"


def _bitwise(name: str, x: Operand, other: Operand | None = None) -> Tensor:
    return Logic(name)(*(promoted(x, other) if other is not None else aligned(x, dtype=result_type(x, x))))


def _logical(name: str, *operands: Tensor) -> Tensor:
    return Logic(name)(*aligned(*operands, dtype=torch.bool))


def _register_logic(name: str) -> None:
    @converts(f"logical_{name}")
    def logical(*operands: Tensor) -> Tensor:
        return _logical(name, *operands)

    @converts(f"bitwise_{name}", "" if name == "not" else _bitwise_limits)
    def bitwise(*operands: Operand) -> Tensor:
        return _bitwise(name, *operands)


for _name in ("and", "or", "xor", "not"):
    _register_logic(_name)


@converts("bitwise_left_shift __lshift__", "int32 and int64 by 0 to 31 bits")
def left_shift(x: Operand, other: Operand) -> Tensor:
    return Shift(is_left=True)(*promoted(x, other))


@converts("bitwise_right_shift __rshift__", "int32 and int64 by 0 to 31 bits")
def right_shift(x: Operand, other: Operand) -> Tensor:
    return Shift(is_left=False)(*promoted(x, other))


@converts("where")
def where(mask: Tensor, *branches: Operand) -> Any:
    if not branches:
        return NotImplemented
    x, y = promoted(*branches)
    rank = max(mask.dim(), x.dim())
    mask, x, y = (each.reshape((1,) * (rank - each.dim()) + tuple(each.shape)) for each in (mask.bool(), x, y))
    return Select()(mask, x, y)


@converts("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Any:
    return where(mask, *aligned(value, x, dtype=x.dtype))


def _register_triangle(name: str) -> None:
    @converts(name)
    def triangle(x: Tensor, diagonal: int = 0) -> Tensor:
        return x.masked_fill(~getattr(torch.ones(x.shape[-2:], dtype=torch.bool), name)(diagonal), 0)


_register_triangle("tril")
_register_triangle("triu")

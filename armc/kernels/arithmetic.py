"""The little arithmetic around a model's layers: an output's scales and offsets, conditions, and a loop's counter."""

import functools
import math

from armc.c.code import Code, Inexpressible
from armc.c.syntax import c_type
from armc.c.views import View, for_each
from armc.kernels.portable import portable
from armc.schedule import Tensor

_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float32")
_ON_ONE_VALUE = {
    "aten::gt.Tensor_out": "{} > {}",
    "aten::ge.Tensor_out": "{} >= {}",
    "aten::eq.Tensor_out": "{} == {}",
    "aten::bitwise_and.Tensor_out": "{} & {}",
    "aten::bitwise_or.Tensor_out": "{} | {}",
    "aten::bitwise_xor.Tensor_out": "{} ^ {}",
}


def _compute(c: Code, formula: str, out: Tensor, *operands: Tensor) -> None:
    """Backwards, as a conversion that works in place has to. Volatile reads keep a product from fusing with a sum."""
    if odd := [x.dtype for x in (out, *operands) if x.dtype not in _TYPES]:
        raise Inexpressible(f"it works on {odd[0]}")

    def statement(places: list[str]) -> str:
        pairs = zip(operands, places[1:], strict=True)
        value = formula.format(*(f"*(const volatile {c.aliasing(x.dtype)} *)({at})" for x, at in pairs))
        kind = "_Bool" if out.dtype == "bool" else c_type(out.dtype)
        return f"*({c.aliasing(out.dtype)} *)({places[0]}) = ({kind})({value});"

    for_each(c, [View.of(x).broadcast(out.shape).reversed() for x in (out, *operands)], statement)


def _on_one_value(formula: str, c: Code, *tensors: Tensor) -> None:
    *operands, out = tensors
    if math.prod(out.shape) > 1:
        raise Inexpressible("C does that only for a single value, such as a branch's condition")
    _compute(c, formula, out, *operands)


for _name, _formula in _ON_ONE_VALUE.items():
    portable(_name)(functools.partial(_on_one_value, _formula))


@portable("aten::bitwise_not.out")
def _not(c: Code, x: Tensor, out: Tensor) -> None:
    _on_one_value("!{}" if x.dtype == "bool" else "~{}", c, x, out)


@portable("aten::mul.out", is_elementwise=True)
def _multiply(c: Code, x: Tensor, y: Tensor, out: Tensor) -> None:
    _scale_or_shift(c, "{} * {}", x, y, out)


@portable("aten::add.out", is_elementwise=True)
def _add(c: Code, x: Tensor, y: Tensor, alpha: float, out: Tensor) -> None:
    if alpha != 1:
        raise Inexpressible("it scales an operand")
    _scale_or_shift(c, "{} + {}", x, y, out)


@portable("aten::sub.out")
def _subtract(c: Code, x: Tensor, y: Tensor, alpha: float, out: Tensor) -> None:
    if alpha != 1:
        raise Inexpressible("it scales an operand")
    _on_one_value("{} - {}", c, x, y, out)


def _scale_or_shift(c: Code, formula: str, x: Tensor, y: Tensor, out: Tensor) -> None:
    if x.dtype == "float32" and y.storage.arena is None:
        _compute(c, formula, out, x, y)
    else:
        _on_one_value(formula, c, x, y, out)

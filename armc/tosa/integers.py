"""Exact arithmetic on int32 values, from the few operators that every target has."""

import numpy as np

from armc.core.qparams import INT16, INT32, QParams
from armc.tosa import build
from armc.tosa.dialect import Value

LARGEST_POWER = 2**30  # of a sum of squares
_OCTAVE = 2**10
_FOLDED = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "MAXIMUM": np.maximum, "MINIMUM": np.minimum}


def apply(op: str, *operands: Value | int, **attrs: bool) -> Value:
    """On the stored integers, whatever their scale."""
    rank = next(x.rank for x in operands if isinstance(x, Value))
    values = [
        build.relabel(x, INT32) if isinstance(x, Value) else build.raw_constant(np.full((1,) * rank, x), INT32)
        for x in operands
    ]
    if op in _FOLDED and all(x.op == "CONST" for x in values):
        return build.raw_constant(_FOLDED[op](*(x.attrs["values"] for x in values)), INT32)
    return build.elementwise(op, values, INT32, **attrs)


def clamped(x: Value, low: int, high: int) -> Value:
    return apply("MINIMUM", apply("MAXIMUM", x, low), high)


def wrapped(x: Value, qparams: QParams) -> Value:
    """The low bits alone, as PyTorch's int8, uint8 and int16 keep them."""
    x = apply("ADD", x, qparams.zero_point) if qparams.zero_point else x
    return build.relabel(build.unary("CAST", x, QParams(qparams.dtype)), qparams)


def floor_by_constant(x: Value, divisor: int) -> Value:
    """floor(x / d) = round((2x - d + 1) / 2d), and that is never a tie."""
    return build.rescale(apply("SUB", apply("ADD", x, x), divisor - 1), 0.5 / divisor, INT32)


def as_small_float(x: Value) -> Value:
    """An int16 code for a value that is not negative: its exponent, and 10 bits after its leading one."""
    shift = apply("SUB", apply("CLZ", x), 1)
    mantissa = apply("ARITHMETIC_RIGHT_SHIFT", apply("LOGICAL_LEFT_SHIFT", x, shift), 20, rounds=True)
    return build.rescale(apply("SUB", mantissa, apply("MUL", shift, _OCTAVE)), 1, INT16)


def small_float_values(codes: np.ndarray) -> np.ndarray:
    """What each code stands for."""
    exponent, fraction = np.divmod(codes, _OCTAVE)
    return np.where(exponent < -29, 0, (1 + fraction / _OCTAVE) * 2.0 ** (exponent + 29))


def long_division(x: Value, divisor: Value, bits: int) -> tuple[Value, Value]:
    """The quotient, which saturates at `bits` bits, and the remainder. Both operands lie in 0 to 2**28."""
    misses = None
    for bit in reversed(range(bits)):
        part = apply("MUL", apply("MINIMUM", divisor, 2 ** (29 - bit)), 2**bit) if bit else divisor
        rest = apply("SUB", x, part)
        missed = clamped(rest, -1, 0)
        x = apply("SUB", rest, apply("MUL", missed, part))
        misses = missed if misses is None else apply("ADD", apply("MUL", misses, 2), missed)
    assert misses
    return apply("ADD", misses, 2**bits - 1), apply("MINIMUM", x, divisor)

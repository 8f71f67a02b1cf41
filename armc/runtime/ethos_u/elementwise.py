"""Elementwise operations, with their broadcasts and the scales of their operands."""

from collections.abc import Callable

import numpy as np

from armc.runtime.ethos_u import feature_maps, output
from armc.runtime.ethos_u.feature_maps import Source
from armc.runtime.ethos_u.memory import Memory
from armc.runtime.ethos_u.output import Scale, plain_scale
from armc.runtime.ethos_u.stream import Operation, StreamFault, signed

_UNARY = ("ABS", "NOT", "CLZ")


def _comparison(relation: np.ufunc) -> Callable[..., np.ndarray]:
    return lambda a, b: -relation(a, b).astype(np.int64)  # true has every bit set


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if not b.all():
        raise StreamFault("it divides by zero")
    return np.asarray(np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b)))


def _places(b: np.ndarray) -> np.ndarray:
    if b.min() < 0 or b.max() > 63:
        raise StreamFault(f"it shifts by {b.min()} to {b.max()} bits")
    return b


_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": _quotient,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "ABS": np.abs,
    "CLZ": lambda a: 32 - np.frexp(a & 0xFFFFFFFF)[1].astype(np.int64),
    "SHL": lambda a, b: (a << _places(b)).astype(np.int32).astype(np.int64),
    "LSR": lambda a, b: (a & 0xFFFFFFFF) >> _places(b),
    "EQ": _comparison(np.equal),
    "NE": _comparison(np.not_equal),
    "GE": _comparison(np.greater_equal),
    "GT": _comparison(np.greater),
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "NOT": np.invert,
    "AND_NOT": lambda a, b: a & ~b,
}


def elementwise(op: Operation) -> output.Step:
    mode, shape = op.one_of("OP_ELEMENTWISE.mode", ("SHR", *_FUNCTIONS)), feature_maps.output_shape(op)
    sources = [_operand(op, name) for name in operand_names(op)]
    if op["IFM2_BROADCAST.is_swapped"]:
        sources.reverse()
    scales, last = _operand_scales(op, mode), _result_scale(op, mode)

    def results(memory: Memory) -> np.ndarray:
        a, *b = (scale(source(memory)) for source, scale in zip(sources, scales, strict=False))
        if mode == "SHR":  # it rounds as the output's scale would
            return np.broadcast_to(Scale(1, _places(*b), last.rounding)(a + 0 * b[0]), shape)
        values = _FUNCTIONS[mode](a, *b)
        return np.broadcast_to(last(values) if op["OFM_PRECISION.has_global_scale"] else values, shape)

    return output.stored(op, results)


def _result_scale(op: Operation, mode: str) -> Scale:
    scale = output.output_scale(op)
    if mode == "MUL" and feature_maps.dtype_of(op, "IFM") == np.int32:  # a product of 64 bits can only be shifted
        return plain_scale(1, op["OFM_SCALE.shift"], scale.rounding)
    return scale


def operand_names(op: Operation) -> tuple[str, ...]:
    return ("IFM",) if op["OP_ELEMENTWISE.mode"] in _UNARY else ("IFM", "IFM2")


def operand_shape(op: Operation, name: str) -> tuple[int, ...]:
    repeated = op[f"{name}_BROADCAST.axes"]
    return tuple(1 if repeated >> axis & 1 else size for axis, size in enumerate(feature_maps.output_shape(op)))


def _operand(op: Operation, name: str) -> Source:
    dtype = feature_maps.dtype_of(op, name)
    if op[f"{name}_BROADCAST.is_scalar"]:
        wide, narrow = signed(op["OP_SCALAR.value"], 32), feature_maps.narrow_number(op["IFM2_SCALAR"], dtype)
        value = np.full((1, 1, 1), (wide if op.hardware.is_u85 else narrow) - feature_maps.zero_point_of(op, name))
        return lambda memory: value
    return feature_maps.source(op, name, operand_shape(op, name))


def _operand_scales(op: Operation, mode: str) -> list[Scale]:
    if op.hardware.is_u85:
        return [output.scale_of(op, f"{name}_SCALE", f"{name}_PRECISION") for name in ("IFM", "IFM2")]
    if mode not in ("ADD", "SUB"):
        return [plain_scale()] * 2
    which = op["IFM_PRECISION.scaled_operand"]
    if which == "BOTH":
        return [plain_scale(op[f"{name}_SCALE.multiplier"] & 0xFFFF) for name in ("OPA", "OPB")]
    # The other operand moves left by an amount that no register gives.
    headroom = plain_scale(2 ** (14 if op["IFM_PRECISION.log2_bytes"] else 19))
    scale = output.scale_of(op, "OPA_SCALE", "IFM_PRECISION")
    return [scale, headroom] if which == "A" else [headroom, scale]

"""What every operation does last: add a bias, scale, add the zero point, clamp, look up, store."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from armc.runtime.ethos_u import feature_maps
from armc.runtime.ethos_u.memory import INTERNAL, Memory, Span
from armc.runtime.ethos_u.stream import Operation, StreamFault, unimplemented

Step = Callable[[Memory], None]
Number = np.ndarray | int

_TABLE_BYTES, _SLOT_BYTES, _RECORD_BYTES = 2048, 256, 10
_ACCUMULATORS = "accumulators"
_INT8, _INT16, _INT32, _UINT8 = map(np.dtype, ("int8", "int16", "int32", "uint8"))
_U85_TABLES = {
    "U8_U8": (_UINT8, _UINT8),
    "S8_S8": (_INT8, _INT8),
    "S8_S32": (_INT8, _INT32),
    "S16_S16": (_INT16, _INT16),
    "S16_S32": (_INT16, _INT32),
}
# Vela uses these two for TensorFlow Lite's int16 layers, such as an LSTM's, and never for armc's graphs. The NPU's own
# table is not published, so they are the true functions, rounded: the one part of this interpreter that is not exact.
_BUILT_IN: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "TANH": np.tanh,
    "SIGMOID": lambda x: (1 + np.tanh(x / 2)) / 2,
}
_ONE_BEFORE_BUILT_IN, _ONE_AFTER_BUILT_IN = 0x3000, 0x8000
_ACTIVATIONS = ("NONE", *_BUILT_IN, *_U85_TABLES, *(f"TABLE_{slot}" for slot in range(8)))


class Scale:
    """`first_rounding` is how many bits under bit 30 a double rounding has its first half."""

    def __init__(
        self, multiplier: Number = 1, shift: Number = 0, rounding: str = "HALF_UP", first_rounding: int = 0
    ) -> None:
        self.multiplier, self.shift, self.rounding = multiplier, shift, rounding
        half = 1 << np.minimum(shift, 62) >> 1
        first = np.where(shift > 31 - first_rounding, 2**30 >> first_rounding, 0) if rounding == "DOUBLE" else 0
        # What is added before the bits are dropped: to positive values, and to negative ones.
        nudges = {"HALF_UP": (half, half), "DOUBLE": (half + first, half - first), "FLOOR": (0, 0)}
        nudges["TO_ZERO"] = (0, 2 * half - (half > 0))
        if rounding not in nudges:
            raise unimplemented(f"the rounding {rounding}")
        self._up, self._down = nudges[rounding]
        self._is_lopsided = bool(np.any(self._up != self._down))
        self._is_idle = bool(np.all((multiplier == 1) & (shift == 0)))
        self._largest = (2**63 - 2**61) // max(int(np.max(multiplier)), 1)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if self._is_idle:
            return values
        if max(-values.min(), values.max()) > self._largest:
            raise unimplemented("products of over 63 bits")
        product = values * self.multiplier
        product += np.where(values < 0, self._down, self._up) if self._is_lopsided else self._up
        product >>= self.shift
        return product


plain_scale = functools.lru_cache(1024)(Scale)


def scale_of(op: Operation, register: str, precision: str) -> Scale:
    """The U85 keeps the rounding with the scale, and the others with the precision."""
    rounding = op[f"{register if op.hardware.is_u85 else precision}.rounding"]
    first = op[f"{register}.first_rounding"] if op.hardware.is_u85 else 0
    return plain_scale(op[f"{register}.multiplier"], op[f"{register}.shift"], rounding, first)


def output_scale(op: Operation) -> Scale:
    return scale_of(op, "OFM_SCALE", "OFM_PRECISION")


def scaled(op: Operation, sums: feature_maps.Source) -> Step:
    """The whole step, for an operation with one scale or with a bias and a scale for each channel."""
    scale, sums = output_scale(op), _accumulated(op, sums)
    if op["ACC_FORMAT.end"] == "KEPT":
        return lambda memory: memory.chain.update({_ACCUMULATORS: sums(memory)})
    if op["OFM_PRECISION.has_global_scale"]:
        return stored(op, lambda memory: scale(sums(memory)))

    def by_channel(memory: Memory) -> np.ndarray:
        bias, multiplier, shift = _records(op, memory)
        return Scale(multiplier, shift, scale.rounding)(sums(memory) + bias)

    return stored(op, by_channel)


def _accumulated(op: Operation, sums: feature_maps.Source) -> feature_maps.Source:
    """The U85 may start from a second input, or from what the last operation kept."""
    start, shape = op["ACC_FORMAT.start"], feature_maps.output_shape(op)
    if start not in ("IFM2", "KEPT"):
        return sums
    first = (
        feature_maps.source(op, "IFM2", shape) if start == "IFM2" else lambda memory: memory.held(_ACCUMULATORS, shape)
    )
    return lambda memory: first(memory) + sums(memory)


def _records(op: Operation, memory: Memory) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each channel's bias, multiplier and shift. The two cores of a U65 take turns."""
    (depth,), is_u85 = op.sizes("OFM_DEPTH"), op.hardware.is_u85
    streams, records = 1 if is_u85 else op.hardware.weight_streams, np.empty((depth, _RECORD_BYTES), np.int64)
    for stream in range(min(streams, depth)):
        own = records[stream::streams]
        if own.size > op[f"SCALE{stream}_LENGTH"]:
            raise StreamFault(f"it has {len(own)} channels, and fewer scales")
        own[...] = memory.read(Span(op["SCALE_REGION"], op[f"SCALE{stream}_BASE"], own.shape, (_RECORD_BYTES, 1)))
    bias_bytes, shift_at = (6 if op["ACC_FORMAT.is_wide"] else 4, 8) if is_u85 else (5, 9)
    bias, multiplier = (
        part @ 256 ** np.arange(part.shape[1]) for part in (records[:, :bias_bytes], records[:, bias_bytes:shift_at])
    )
    unused = 64 - 8 * bias_bytes
    return bias << unused >> unused, multiplier, records[:, shift_at] & 0x3F


def stored(op: Operation, results: feature_maps.Source) -> Step:
    """The whole step, for results that are scaled already."""
    dtype, zero_point = feature_maps.dtype_of(op, "OFM"), feature_maps.zero_point_of(op, "OFM")
    table, store = table_of(op), feature_maps.sink(op)
    built_in = _BUILT_IN.get(op["ACTIVATION.function"])
    if built_in and dtype != _INT16:
        raise unimplemented(f"the NPU's own tanh or sigmoid in {dtype}")
    low, high = (feature_maps.narrow_number(op[f"ACTIVATION_{end}"], dtype) for end in ("MIN", "MAX"))
    if op.hardware.is_u85:
        clamps = not op["ACTIVATION.wraps"]
    else:
        clamps = op.one_of("ACTIVATION.range", ("OUTPUT", "INT8", "INT16")) != "OUTPUT" or dtype.itemsize < 4
        if not clamps:
            zero_point = 0  # it is added in the stage that clamps, which plain int32 results skip

    def step(memory: Memory) -> None:
        values = results(memory) + zero_point if zero_point else results(memory)
        if built_in:
            values = np.rint(built_in(values / _ONE_BEFORE_BUILT_IN) * _ONE_AFTER_BUILT_IN).astype(np.int64)
        if clamps:
            values = np.minimum(np.maximum(values, low), high)
        elif not op.hardware.is_u85 and not -(2**31) <= values.min() <= values.max() < 2**31:
            raise unimplemented("results that overflow int32")
        if op.hardware.shares_table_memory and not table:
            memory.forget(INTERNAL)
        store(memory, table.look_up(memory, values) if table else values)

    return step


class LookupTable(NamedTuple):
    takes: np.dtype
    gives: np.dtype
    entries: Span  # for 16 bits, a row of bases and a row of slopes

    def look_up(self, memory: Memory, values: np.ndarray) -> np.ndarray:
        index = values.astype(self.takes).astype(np.int32) - np.iinfo(self.takes).min
        if self.takes.itemsize == 1:
            return np.asarray(memory.read(self.entries)[index])
        base, slope = memory.read(self.entries).astype(np.int32)
        fine = 128 * base[index >> 7] + slope[index >> 7] * (index & 127)
        return np.asarray(fine if self.gives == _INT32 else (fine + 64) >> 7)


def table_of(op: Operation) -> LookupTable | None:
    function = op.one_of("ACTIVATION.function", _ACTIVATIONS)
    if function == "NONE" or function in _BUILT_IN:
        return None
    if op.hardware.is_u85:
        takes, gives = _U85_TABLES[function]
        table_bytes = 256 * gives.itemsize if takes.itemsize == 1 else _TABLE_BYTES
        offset = op["ACTIVATION.table"] * table_bytes
    else:
        takes = gives = feature_maps.dtype_of(op, "OFM")
        offset = int(function.removeprefix("TABLE_")) * _SLOT_BYTES
        if gives.itemsize >= 4:
            if op["ACTIVATION.range"] != "INT8":
                raise unimplemented("a table from 16 bits to 32")
            takes = _INT8
    start = op.hardware.internal_bytes - _TABLE_BYTES + offset
    if takes.itemsize == 1:
        return LookupTable(takes, gives, Span(INTERNAL, start, (256,), (gives.itemsize,), gives))
    return LookupTable(takes, gives, Span(INTERNAL, start, (2, 512), (2, 4), _INT16))

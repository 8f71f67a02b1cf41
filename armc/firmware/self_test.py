"""The cases that a board checks itself with, as the arrays and checksums that the C holds."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from armc.c.code import Code
from armc.firmware.interface import Entry, Pointer
from armc.kernels.conversions import Dequantize, PortableDequantize
from armc.schedule import Schedule, Tensor

# A layer in float may round a value the other way than the host does, and a later layer may widen that.
_TOLERATED_STEPS = 2


@dataclass(frozen=True)
class Case:
    """A call, and what the host got. The cases run in order from the initial state. All arrays are flat, as stored."""

    method: str
    patterns: list[np.ndarray]  # each is repeated until it fills its input
    outputs: list[np.ndarray]


@dataclass(frozen=True)
class Expected:
    pointer: Pointer
    checksum: int  # the CRC-32 of its bytes
    array: str | None  # the name of its values, if the core need not give the very same bytes
    tolerance: float


@dataclass(frozen=True)
class Call:
    entry: Entry
    inputs: list[tuple[Pointer, str]]  # with the name of the pattern's array
    outputs: list[Expected]


@dataclass(frozen=True)
class SelfTest:
    calls: list[Call]
    arrays: dict[bytes, str]
    checksum: int  # the CRC-32 of the constants, one after another


def self_test(c: Code, entries: Sequence[Entry], cases: Sequence[Case]) -> SelfTest:
    arrays: dict[bytes, str] = {}

    def array_of(values: np.ndarray) -> str:
        return arrays.setdefault(values.tobytes(), f"vector_{len(arrays)}")

    by_method = {entry.function.method.name: entry for entry in entries}
    calls = []
    for case in cases:
        call = Call(by_method[case.method], [], [])
        for pointer, pattern in zip(call.entry.inputs, case.patterns, strict=True):
            if pattern.size:
                call.inputs.append((pointer, array_of(pattern)))
        for index, (pointer, values) in enumerate(zip(call.entry.outputs, case.outputs, strict=True)):
            if values.size:
                array = None if c.is_exact else array_of(values)
                results = [other.outputs[index] for other in cases if other.method == case.method]
                step = _step_of(pointer.tensor, call.entry.function.method, results)
                call.outputs.append(Expected(pointer, zlib.crc32(values.tobytes()), array, _TOLERATED_STEPS * step))
        calls.append(call)
    return SelfTest(calls, arrays, zlib.crc32(b"".join(c.constants)))


def _step_of(output: Tensor, method: Schedule, results: Sequence[np.ndarray]) -> float:
    """Between two neighbouring values of an output. For one that was never quantized, as if it had 8 bits."""
    if not output.dtype.startswith("float"):
        return 1.0
    for step in method.steps:
        if isinstance(step, (Dequantize, PortableDequantize)) and step.out.storage is output.storage:
            return 1.01 * step.scale  # the products with the scale are rounded too
    values = np.concatenate(results)
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)) / 128

"""The cases that a board checks itself with, as the arrays and checksums that the C holds."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from armc.c.code import Code
from armc.firmware.interface import Entry, Pointer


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
        for pointer, values in zip(call.entry.outputs, case.outputs, strict=True):
            if values.size:
                array = None if c.is_exact else array_of(values)
                call.outputs.append(Expected(pointer, zlib.crc32(values.tobytes()), array, _tolerance(values)))
        calls.append(call)
    return SelfTest(calls, arrays, zlib.crc32(b"".join(c.constants)))


def _tolerance(values: np.ndarray) -> float:
    """Two steps of int8: of the codes themselves, or of the range that the values span, or that a softmax does."""
    if values.dtype.kind != "f":
        return 2.0
    return float(np.float32(2 / 255 * max(float(np.ptp(values)), 1.0)))

"""The cases that a board checks itself with."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from armc.firmware.code import Code
from armc.firmware.conversions import as_float32
from armc.firmware.interface import Entry, Pointer
from armc.pte.bundle import TestVectors

# Further cases are left out once the vectors take this much flash, unless they are needed to reach every method.
_AMPLE_BYTES = 16 * 1024


@dataclass
class Case:
    entry: Entry
    inputs: list[tuple[Pointer, str]]  # with the name of the array
    outputs: list[tuple[Pointer, str]]


@dataclass
class SelfTest:
    cases: list[Case]
    arrays: dict[bytes, str]
    checksum: int  # the CRC-32 of the constants, one after another
    tolerance: float  # 0 asks for the very same bytes


def self_test(c: Code, entries: Sequence[Entry], vectors: TestVectors) -> SelfTest:
    arrays: dict[bytes, str] = {}

    def named(pointers: Sequence[Pointer], values: Sequence[np.ndarray]) -> list[tuple[Pointer, str]]:
        pairs = ((pointer, value) for pointer, value in zip(pointers, values, strict=True) if value.size)
        return [(pointer, arrays.setdefault(value.tobytes(), f"vector_{len(arrays)}")) for pointer, value in pairs]

    by_name, methods = {entry.function.method.name: entry for entry in entries}, vectors.methods
    needed = set(map(methods.index, methods))
    if c.layout.state:  # each call builds on those before, and only a second one shows that the state was kept
        needed = set(range(max(1, *needed) + 1))
    cases: list[Case] = []
    is_full = False
    for at, (inputs, outputs) in enumerate(vectors.cases):
        is_full |= sum(map(len, arrays)) + sum(x.nbytes for x in (*inputs, *outputs)) > _AMPLE_BYTES
        if at in needed or not is_full:
            entry = by_name[methods[at]]
            cases.append(Case(entry, named(entry.inputs, inputs), named(entry.outputs, outputs)))
    return SelfTest(
        cases, arrays, zlib.crc32(b"".join(c.constants)), 0 if c.is_exact else as_float32(vectors.tolerance)
    )

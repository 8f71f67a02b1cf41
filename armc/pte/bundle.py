"""ExecuTorch's BundledProgram: a .pte with test vectors, by which a board checks itself."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from armc.pte import flat
from armc.pte.flat import Blob, Number, Numbers
from armc.schedule import SCALAR_TYPES

_SCHEMA_VERSION = 2


@dataclass(frozen=True)
class TestVectors:
    cases: list[tuple[list[np.ndarray], list[np.ndarray]]]  # inputs and outputs, in order from the initial state
    tolerance: float  # absolute
    methods: list[str] = field(default_factory=list)  # of each case. Those of one method follow each other


def bundled(program: bytes, vectors: TestVectors) -> bytes:
    def value(array: np.ndarray) -> tuple[Any, ...]:
        dtype, order = Number("b", SCALAR_TYPES[array.dtype.name][0]), Numbers("B", range(array.ndim))
        return Number("B", 1), (dtype, Numbers("i", array.shape), Blob(array.tobytes()), order)

    suites: dict[str, list[tuple[Any, ...]]] = {}
    for method, (inputs, outputs) in zip(vectors.methods, vectors.cases, strict=True):
        suites.setdefault(method, []).append((list(map(value, inputs)), list(map(value, outputs))))
    return flat.build((Number("I", _SCHEMA_VERSION), list(suites.items()), Blob(program, 32)), b"BP08", len(program))

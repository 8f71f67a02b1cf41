"""What a `_vela.tflite` holds, and the constants of its format."""

import math
from dataclasses import dataclass, field

from armc.schedule import SCALAR_TYPES

IDENTIFIER = b"TFL3"
CUSTOM_OPERATOR, OPERATOR_NAME = 32, "ethos-u"
# The schema's TensorType.
TYPES = {"float32": 0, "int32": 2, "uint8": 3, "int64": 4, "bool": 6, "int16": 7, "int8": 9}
# Names of metadata. The first is the runtime's, and alone puts the inputs and outputs where the NPU looks for them.
OFFSETS = "OfflineMemoryAllocation"
RECORD = "armc_record"
FIRST_VALUES = "armc_state/"  # before the name of an input that is state


@dataclass(frozen=True)
class Edge:
    """An input or an output."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int | None  # in the scratch. None for an input that nothing reads
    scale: float | None = None
    zero_point: int | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * SCALAR_TYPES[self.dtype][1]


@dataclass(frozen=True)
class State:
    """What one call leaves in `written`, the next has to find in `read`."""

    read: Edge
    written: Edge | None  # None if no call changes it
    first_values: bytes


@dataclass(frozen=True)
class Job:
    commands: bytes
    weights: bytes
    scratch_bytes: int
    fast_scratch_bytes: int
    inputs: list[Edge]
    outputs: list[Edge]
    state: list[State] = field(default_factory=list)
    record: bytes | None = None


def is_tflite(data: bytes) -> bool:
    return data[4:8] == IDENTIFIER


def next_name(state: str) -> str:
    """Of the output that holds a state's new values."""
    return f"{state}:next"

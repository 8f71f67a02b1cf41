"""Tensors, and the buffers that hold them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

# ExecuTorch's ScalarType: the code and the bytes of each.
SCALAR_TYPES = {
    "uint8": (0, 1), "int8": (1, 1), "int16": (2, 2), "int32": (3, 4), "int64": (4, 8), "float16": (5, 2),
    "float32": (6, 4), "float64": (7, 8), "bool": (11, 1), "qint8": (12, 1), "quint8": (13, 1), "qint32": (14, 4),
    "bfloat16": (15, 2), "bits16": (22, 2), "uint16": (27, 2), "uint32": (28, 4), "uint64": (29, 8),
}  # fmt: skip
DTYPES = {code: name for name, (code, _) in SCALAR_TYPES.items()}
ALIGNMENT = 16
WORKING_ARENA = 1  # ExecuTorch reserves arena 0
SHARED_ARENA = 2  # where ExecuTorch keeps the state of a program with several methods


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


@dataclass(eq=False)
class Storage:
    """A buffer that one or more tensors view. With no arena it is a constant; in one, `data` is its initial value.

    `arena` and `offset` are its address in the .pte. The C has a layout of its own.
    """

    data: bytes | memoryview | None = None
    arena: int | None = None
    offset: int = 0


@dataclass(eq=False)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    storage: Storage = field(default_factory=lambda: Storage(arena=WORKING_ARENA))
    name: str = ""
    dim_order: tuple[int, ...] | None = None  # None is row-major

    @staticmethod
    def constant(array: np.ndarray) -> "Tensor":
        return Tensor(array.dtype.name, tuple(array.shape), Storage(array.tobytes()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * SCALAR_TYPES[self.dtype][1]

    @property
    def is_constant(self) -> bool:
        return self.storage.arena is None and self.storage.data is not None

    @property
    def values(self) -> np.ndarray:
        """Of a constant that is row-major."""
        if not self.is_constant or self.dim_order:
            raise ValueError("a tensor that has to be a row-major constant is not")
        return np.frombuffer(self.storage.data or b"", self.dtype, self.size).reshape(self.shape)

    def around(self, axis: int) -> tuple[int, int, int]:
        """The number of elements before an axis, along it and behind it."""
        shape = self.shape or (1,)
        axis %= len(shape)
        return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])

    def view(self, shape: tuple[int, ...]) -> "Tensor":
        return self if shape == self.shape else Tensor(self.dtype, shape, self.storage)


class OptionalTensors(list[Tensor | None]):
    pass


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """Those among a call's arguments, and in its lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list):
            found += [each for each in value if isinstance(each, Tensor)]
    return found

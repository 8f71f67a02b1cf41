"""What a .pte holds."""

import math
from dataclasses import dataclass, field
from typing import Any

# ExecuTorch's ScalarType: the code and the bytes of each.
SCALAR_TYPES = {
    "uint8": (0, 1), "int8": (1, 1), "int16": (2, 2), "int32": (3, 4), "int64": (4, 8), "float16": (5, 2),
    "float32": (6, 4), "float64": (7, 8), "bool": (11, 1), "qint8": (12, 1), "quint8": (13, 1), "qint32": (14, 4),
    "bfloat16": (15, 2), "bits16": (22, 2), "uint16": (27, 2), "uint32": (28, 4), "uint64": (29, 8),
}  # fmt: skip
DTYPES = {code: name for name, (code, _) in SCALAR_TYPES.items()}
VALUE_KINDS = (
    None, "Null", "Int", "Bool", "Double", "Tensor", "String",
    "IntList", "DoubleList", "BoolList", "TensorList", "OptionalTensorList",
)  # fmt: skip
ALIGNMENT = 16
SHARED_ARENA = 2  # where ExecuTorch keeps the state of a program with several methods
MAX_TRIPS = 10_000  # of the loops in one call, after which the host takes them for endless
MAX_FILE_BYTES = 2**31 - 1  # what a flatbuffer can address


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


@dataclass(eq=False)
class Storage:
    """Bytes that one or more tensors view. With no arena it is a constant; in one, `data` is its initial value."""

    data: bytes | memoryview | None = None
    arena: int | None = None
    offset: int = 0


@dataclass(eq=False)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    storage: Storage = field(default_factory=lambda: Storage(arena=1))
    name: str = ""
    dim_order: tuple[int, ...] | None = None  # None is row-major

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * SCALAR_TYPES[self.dtype][1]

    def view(self, shape: tuple[int, ...]) -> "Tensor":
        return self if shape == self.shape else Tensor(self.dtype, shape, self.storage)


class OptionalTensors(list[Tensor | None]):
    pass


@dataclass(eq=False)
class Delegate:
    backend: str
    blob: bytes | memoryview
    specs: dict[str, bytes]


@dataclass
class Instruction:
    """A kernel such as `aten::add.out`, a delegate or a jump. ExecuTorch's moves and frees are none of them."""

    kernel: str | None
    args: list[Any]
    delegate: Delegate | None = None
    destination: int | None = None  # it goes there if its one argument, a bool or a tensor of one, is false

    @property
    def tensors(self) -> list[Tensor]:
        flat = (each for arg in self.args for each in (arg if isinstance(arg, list) else [arg]))
        return [each for each in flat if isinstance(each, Tensor)]


@dataclass
class Method:
    name: str
    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    arenas: list[int] = field(default_factory=lambda: [0])  # the first is reserved
    state: list[Tensor] = field(default_factory=list)

    @property
    def tensors(self) -> list[Tensor]:
        edges = Instruction(None, [*self.inputs, *self.outputs, *self.state])
        return list(dict.fromkeys(tensor for each in (edges, *self.instructions) for tensor in each.tensors))

    @property
    def delegates(self) -> list[Delegate]:
        return [each.delegate for each in self.instructions if each.delegate]

    @property
    def arms(self) -> list[range]:
        """What lies between each forward jump and its destination: a branch, or a loop's body."""
        jumps = ((at, each.destination or 0) for at, each in enumerate(self.instructions))
        return [range(at + 1, to) for at, to in jumps if to > at]

    @property
    def is_constant(self) -> bool:
        return not self.inputs and not self.instructions

"""Prints schedules in the format of ExecuTorch's `program.fbs`.

`executorch.exir` would take longer to import than the rest of a small compile takes, and would trace twice more.
"""

import itertools
import json
import struct
from collections.abc import Sequence
from typing import Any

from armc.core.errors import ArmcError
from armc.kernels import Call
from armc.pte import blank_state, flat
from armc.pte.flat import Blob, Number, Numbers
from armc.pte.format import MAX_FILE_BYTES, VALUE_KINDS, Instruction
from armc.pte.roles import with_roles
from armc.pte.two_forms import as_sized, as_stored
from armc.schedule import SCALAR_TYPES, Delegate, DelegateCall, Jump, Schedule, Step, Storage, Tensor, aligned
from armc.schedule.tensors import OptionalTensors

_SEGMENT_ALIGNMENT = 128
_HEADER = struct.Struct("<4sIQQQ")


class _Segment:
    """Tensor data. The first offset is reserved: index 0 means that a tensor has none."""

    def __init__(self) -> None:
        self.data, self.offsets = bytearray(), [0]
        self.known: dict[bytes, int] = {}

    def add(self, data: bytes) -> int:
        if data not in self.known:
            self.data += bytes(aligned(len(self.data)) - len(self.data))
            self.known[data] = len(self.offsets)
            self.offsets.append(len(self.data))
            self.data += data
        return self.known[data]


def _contents(methods: Sequence[Schedule]) -> tuple[tuple[Any, ...], bytes]:
    """The flatbuffer's root, and the tensors' data that follows it."""
    constants, mutable = _Segment(), _Segment()
    delegates = list(dict.fromkeys(delegate for method in methods for delegate in method.delegates))
    plans = [_Plan(constants, mutable, delegates).table(method) for method in methods]
    size = sum(len(each.blob) for each in delegates)
    if size + len(constants.data) + len(mutable.data) > MAX_FILE_BYTES - 2**24:
        raise ArmcError("the program would be over 2 GiB, the most that a .pte can hold")
    second = aligned(len(constants.data), _SEGMENT_ALIGNMENT)
    segments, data = [(0, len(constants.data))], constants.data
    if mutable.data:
        segments.append((second, len(mutable.data)))
        data = data.ljust(second, b"\0") + mutable.data
    program: tuple[Any, ...] = (
        Number("I", 0),
        plans,
        [],
        [(Blob(each.blob),) for each in delegates],
        [(Number("Q", offset), Number("Q", length)) for offset, length in segments],
        (Number("I", 0), Numbers("Q", constants.offsets)),
        [(Number("I", 1), Numbers("Q", mutable.offsets))] if mutable.data else None,
    )
    return program, bytes(data)


def size_of(methods: Sequence[Schedule]) -> int:
    """The length of what `write` would give."""
    program, data = _contents(with_roles(as_sized(methods, size_of)))
    body = flat.size_of(program)
    return aligned(body + _HEADER.size, _SEGMENT_ALIGNMENT) + len(data) if data else body


def write(methods: Sequence[Schedule]) -> bytes:
    program, data = _contents(with_roles(as_stored(methods, write)))
    body = flat.build(program, b"ET12", sum(len(each.blob) for method in methods for each in method.delegates))
    if not data:
        return body
    # The extended header goes after the identifier, and moves everything behind it by a multiple of 16.
    length = len(body) + _HEADER.size
    base = aligned(length, _SEGMENT_ALIGNMENT)
    root = struct.pack("<I", struct.unpack_from("<I", body)[0] + _HEADER.size)
    header = _HEADER.pack(b"eh00", _HEADER.size, length, base, len(data))
    return b"".join((root, body[4:8], header, body[8:], bytes(base - length), data))


def _tree(children: list[Any], kind: str | None = "builtins.tuple", context: str | None = "null") -> dict[str, Any]:
    return {"type": kind, "context": context, "children_spec": children}


def _as_text(tree: dict[str, Any]) -> str:
    return json.dumps([1, tree], separators=(",", ":"))


class _Plan:
    def __init__(self, constants: _Segment, mutable: _Segment, blobs: list[Delegate]) -> None:
        self.constants, self.mutable, self.blobs = constants, mutable, blobs
        self.values: list[tuple[Any, ...]] = []
        self.known: dict[Any, int] = {}
        self.initialised: set[Storage] = set()

    def table(self, method: Schedule) -> tuple[Any, ...]:
        pieces = {state: blank_state.pieces_of(state) for state in method.state}
        self.initialised.update(state.storage for state in method.state if pieces[state])
        for tensor in (*method.state, *itertools.chain(*pieces.values())):
            self.index(tensor)
        inputs, outputs = (Numbers("i", list(map(self.index, side))) for side in (method.inputs, method.outputs))
        kernels = list(dict.fromkeys(step.kernel for step in method.steps if isinstance(step, Call)))
        delegates = method.delegates
        instructions = [self.instruction(step, kernels, delegates) for step in method.steps]
        leaf = _tree([], None, None)
        takes = _tree([_tree([leaf] * len(method.inputs)), _tree([], "builtins.dict", "[]")])
        gives = leaf if len(method.outputs) == 1 else _tree([leaf] * len(method.outputs))
        return (
            method.name,
            ("", "") if method.is_constant else (_as_text(takes), _as_text(gives)),
            self.values,
            inputs,
            outputs,
            [(inputs, outputs, instructions)],
            [kernel.partition(".")[::2] for kernel in kernels],
            [self.delegate(each) for each in delegates],
            Numbers("q", method.arenas),
        )

    def instruction(self, step: Step, kernels: list[str], delegates: list[Delegate]) -> tuple[Any, ...]:
        if isinstance(step, Jump):
            jump = Number("i", self.index(step.condition)), Number("i", step.destination)
            return Number("B", Instruction.JUMP), jump
        if isinstance(step, DelegateCall):
            kind, callee, args = Instruction.DELEGATE, delegates.index(step.delegate), step.tensors
        else:
            assert isinstance(step, Call)
            kind, callee, args = Instruction.KERNEL, kernels.index(step.kernel), step.args
        return Number("B", kind), (Number("i", callee), Numbers("i", list(map(self.index, args))))

    def delegate(self, delegate: Delegate) -> tuple[Any, ...]:
        specs = [(key, Blob(value, 1)) for key, value in delegate.specs.items()]
        return delegate.backend, (Number("b", 0), Number("I", self.blobs.index(delegate))), specs

    def index(self, value: Any) -> int:
        key: object = (repr(value),)
        if isinstance(value, (Tensor, list)):
            key = id(value)
        if key not in self.known:
            kind, fields = self.encode(value)
            self.known[key] = len(self.values)
            self.values.append((Number("B", VALUE_KINDS.index(kind)), fields))
        return self.known[key]

    def encode(self, value: Any) -> tuple[str, tuple[Any, ...]]:
        match value:
            case None:
                return "Null", ()
            case bool():
                return "Bool", (Number("B", value),)
            case int():
                return "Int", (Number("q", value),)
            case float():
                return "Double", (Number("d", value),)
            case str():
                return "String", (value,)
            case Tensor():
                return "Tensor", self.tensor(value)
            case OptionalTensors():
                return "OptionalTensorList", (Numbers("i", [-1 if x is None else self.index(x) for x in value]),)
            case [Tensor(), *_]:
                return "TensorList", (Numbers("i", list(map(self.index, value))),)
            case [bool(), *_]:
                return "BoolList", (Numbers("B", value),)
            case [float(), *_]:
                return "DoubleList", (Numbers("d", value),)
        return "IntList", (Numbers("q", list(map(self.index, value))),)

    def tensor(self, tensor: Tensor) -> tuple[Any, ...]:
        storage, data = tensor.storage, 0
        if storage.data is not None and storage not in self.initialised:
            data = (self.constants if storage.arena is None else self.mutable).add(bytes(storage.data))
            if storage.arena is not None:
                self.initialised.add(storage)
        high, low = divmod(storage.offset, 2**32)
        return (
            Number("b", SCALAR_TYPES[tensor.dtype][0]),
            None,
            Numbers("i", tensor.shape),
            Numbers("B", tensor.dim_order or range(len(tensor.shape))),
            None,
            Number("I", data),
            None if storage.arena is None else (Number("I", storage.arena), Number("I", low), Number("I", high)),
            None,
            None,
            (None, tensor.name) if tensor.name else None,
        )

"""The importer: from any ExecuTorch program, whoever wrote it, to its schedules. It trusts nothing in the file."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from armc.core.errors import ArmcError
from armc.kernels import Call, call_of
from armc.pte import blank_state, ethos_u
from armc.pte.buffers import join_buffers
from armc.pte.flat import Buffer, Damaged, Table
from armc.pte.format import MAX_FILE_BYTES, VALUE_KINDS, Instruction
from armc.pte.roles import restore_roles
from armc.pte.two_forms import with_c_form_first
from armc.schedule import DTYPES, Delegate, DelegateCall, Jump, Schedule, Step, Storage, Tensor
from armc.schedule.tensors import OptionalTensors, tensors_in

T = TypeVar("T")
MAX_READS = 4_000_000  # about 100,000 values
_FOREIGN = {b"TFL3": "a TensorFlow Lite model", b"TOSA": "a TOSA file", b"FT01": "an ExecuTorch data file"}


def load(path: str | os.PathLike[str]) -> bytes:
    try:
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode):
            raise ArmcError(f"{path} is not a file")
        if status.st_size > MAX_FILE_BYTES:
            raise ArmcError(f"{path} is over 2 GiB, the most that armc reads")
        with open(path, "rb") as file:
            start = file.read(8)
        if start[4:] != b"TFL3":  # armc.tflite reads that
            _check_identifier(start, str(path))
        return Path(path).read_bytes()
    except OSError as error:
        raise ArmcError(f"cannot read {path}: {error.strerror}") from error


def _check_identifier(data: bytes, name: str) -> None:
    if data[4:8] not in (b"ET12", b"BP08"):
        kind = "a zip archive, such as a .pt2" if data[:2] == b"PK" else _FOREIGN.get(data[4:8]) if data else "empty"
        raise ArmcError(
            f"{name} is not an ExecuTorch program: " + (f"it is {kind}" if kind else "it lacks the ET12 mark")
        )


def unbundled(data: bytes, name: str = "the program") -> bytes:
    """The .pte inside a BundledProgram."""
    if data[4:8] != b"BP08":
        return data
    try:
        buffer = Buffer(memoryview(data), MAX_READS)
        return bytes(Table(buffer, buffer.follow(0)).blob(2))
    except Damaged as fault:
        raise ArmcError(f"{name} is damaged or truncated: {fault}") from fault


def read(data: bytes, name: str = "the program") -> list[Schedule]:
    _check_identifier(data, name)
    try:
        return with_c_form_first(_schedules(data), _schedules)
    except Damaged as fault:
        raise ArmcError(f"{name} is damaged or truncated: {fault}") from fault


def _schedules(data: bytes) -> list[Schedule]:
    schedules = _Program(memoryview(data)).methods()
    restore_roles(schedules)
    return schedules


def _at(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise Damaged(f"it names {what} {index}, and has {len(items)}")
    return items[index]


def _state(planned: Sequence[Tensor], steps: Sequence[Step]) -> list[Tensor]:
    """A method may only read a state, and a state need have neither a name nor an initial value."""
    written = (x for step in steps if isinstance(step, Call) and step.kernel == "aten::copy_" for x in step.tensors[:1])
    return list(dict.fromkeys([*(x for x in planned if x.name or x.storage.data is not None), *written]))


def _delegate_call(delegate: Delegate, tensors: list[Tensor]) -> DelegateCall:
    """The file lists its inputs and then its outputs. Only an Ethos-U's blob is asked where they part."""
    if delegate.backend != "EthosUBackend":
        return DelegateCall(delegate, [], tensors)
    count = len(ethos_u.ports(ethos_u.unpack(delegate.blob), "inputs"))
    return DelegateCall(delegate, tensors[:count], tensors[count:])


class _Program:
    def __init__(self, data: memoryview) -> None:
        self.buffer = buffer = Buffer(data, min(MAX_READS, 64 * len(data)))
        base = 0
        if bytes(data[8:12]) == b"eh00":
            length, base = buffer.unpack("Q", 16, 2)
            buffer.span(0, length)
        self.root = root = Table(buffer, buffer.follow(0))
        spans = [(each.number(0, "Q"), each.number(1, "Q")) for each in root.tables(4)]
        self.segments = [buffer.span(base + offset, size) if size else data[:0] for offset, size in spans]
        self.inline = [each.blob(0) for each in root.tables(3)]
        self.constants = [each.blob(0) for each in root.tables(2)] or self.pieces(root.optional(5))
        self.mutable = [self.pieces(each) for each in root.tables(6)]

    def pieces(self, table: Table | None) -> list[memoryview]:
        offsets = table.numbers(1, "Q") if table else ()
        if not table or not offsets or not self.segments:
            return []
        segment = _at(self.segments, table.number(0, "I"), "segment")
        return [segment[offset:] for offset in offsets]

    def methods(self) -> list[Schedule]:
        plans = self.root.tables(1)
        if not plans:
            raise Damaged("it has no method")
        return [self.method(plan) for plan in plans]

    def method(self, plan: Table) -> Schedule:
        arenas = list(plan.numbers(8, "q"))
        if any(not 0 <= size < 2**40 for size in arenas):
            raise Damaged("an arena has an impossible size")
        entries = [(_at(VALUE_KINDS, each.number(0, "B"), "value kind"), each.table(1)) for each in plan.tables(2)]
        plain = [self.value(kind, table, arenas) for kind, table in entries]
        values = [self.resolve(kind, value, plain) for (kind, _), value in zip(entries, plain, strict=True)]

        def pick(table: Table, slot: int) -> list[Any]:
            picked = [_at(values, index, "value") for index in table.numbers(slot, "i")]
            self.buffer.spend(sum(len(each) for each in picked if isinstance(each, list)))
            return picked

        kernels = [".".join(filter(None, (each.text(0), each.text(1)))) for each in plan.tables(6)]
        delegates = [self.delegate(each) for each in plan.tables(7)]
        steps: list[Step] = []
        for each in (each for chain in plan.tables(5) for each in chain.tables(2)):
            kind, call = each.number(0, "B"), each.table(1)
            if kind == Instruction.KERNEL:
                steps.append(call_of(_at(kernels, call.number(0, "i"), "kernel"), pick(call, 1)))
            elif kind == Instruction.DELEGATE:
                steps.append(_delegate_call(_at(delegates, call.number(0, "i"), "delegate"), tensors_in(pick(call, 1))))
            elif kind == Instruction.JUMP:
                steps.append(Jump(_at(values, call.number(0, "i"), "value"), call.number(1, "i")))
            elif kind in (Instruction.MOVE, Instruction.FREE):
                steps.append(Step())  # armc neither runs these nor writes them as C
            else:
                raise Damaged(f"it has an instruction of the unknown kind {kind}")
        if any(isinstance(step, Jump) and not 0 <= step.destination <= len(steps) for step in steps):
            raise Damaged("it jumps to an instruction that it does not have")
        planned = [x for x in plain if isinstance(x, Tensor) and x.storage.arena is not None]
        state = _state(blank_state.joined(planned, self.buffer.spend), steps)
        schedule = Schedule(plan.text(0), pick(plan, 3), pick(plan, 4), steps, arenas, state)
        join_buffers(schedule, self.buffer.spend)
        return schedule

    def delegate(self, table: Table) -> Delegate:
        place = table.table(1)
        blob = _at(self.segments if place.number(0, "b") else self.inline, place.number(1, "I"), "delegate blob")
        self.buffer.spend(len(blob) // 1024)
        return Delegate(table.text(0), blob, {spec.text(0): spec.text(1).encode() for spec in table.tables(2)})

    def value(self, kind: str | None, table: Table, arenas: list[int]) -> Any:
        match kind:
            case "Tensor":
                return self.tensor(table, arenas)
            case "Int" | "Double":
                return table.number(0, "q") if kind == "Int" else float(table.number(0, "d"))
            case "Bool":
                return bool(table.number(0, "B"))
            case "String":
                return table.text(0)
            case "IntList" | "DoubleList" | "BoolList" | "TensorList" | "OptionalTensorList":
                return list(table.numbers(0, {"I": "q", "D": "d", "B": "?"}.get(kind[0], "i")))
        return None

    @staticmethod
    def resolve(kind: str | None, value: Any, plain: list[Any]) -> Any:
        if kind == "OptionalTensorList":
            return OptionalTensors(None if index == -1 else _at(plain, index, "value") for index in value)
        return [_at(plain, index, "value") for index in value] if kind in ("IntList", "TensorList") else value

    def tensor(self, table: Table, arenas: list[int]) -> Tensor:
        code, shape, order = table.number(0, "b"), table.numbers(2, "i"), table.numbers(3, "B")
        if code not in DTYPES or len(shape) > 16 or min(shape, default=0) < 0 or sorted(order) != [*range(len(shape))]:
            raise Damaged("a tensor has an impossible type, shape or layout")
        place, extra, index = table.optional(6), table.optional(9), table.number(5, "I")
        tensor = Tensor(DTYPES[code], shape, Storage(), extra.text(1) if extra else "")
        tensor.dim_order = None if list(order) == sorted(order) else order
        if tensor.nbytes >= 2**40:
            raise Damaged("a tensor has an impossible size")
        if place:
            tensor.storage = Storage(None, place.number(0, "I"), place.number(1, "I") + (place.number(2, "I") << 32))
            if tensor.storage.offset + tensor.nbytes > _at(arenas, place.number(0, "I"), "arena"):
                raise Damaged("a tensor lies outside its arena")
        if index and not (extra and extra.number(2, "b")):
            pieces = _at(self.mutable, extra.number(0, "Q") if extra else 0, "segment") if place else self.constants
            tensor.storage.data = _at(pieces, index, "constant")[: tensor.nbytes]
            if len(tensor.storage.data) < tensor.nbytes:
                raise Damaged("a tensor's data is cut short")
        return tensor

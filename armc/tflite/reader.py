"""Reads any `_vela.tflite` that is all on the NPU, whoever wrote it. It trusts nothing in the file."""

import math
import struct
from collections.abc import Sequence
from typing import TypeVar

from armc.core.errors import ArmcError
from armc.pte.flat import Buffer, Damaged, Table
from armc.tflite.job import (
    CUSTOM_OPERATOR,
    FIRST_VALUES,
    OFFSETS,
    OPERATOR_NAME,
    RECORD,
    TYPES,
    Edge,
    Job,
    State,
    next_name,
)

T = TypeVar("T")
_MOST_READS = 1_000_000
_MOST_AXES = 8
_DTYPES = {code: name for name, code in TYPES.items()}
_FIXED_OPERANDS = 4  # the commands, the weights, the scratch and the fast scratch


def read(data: bytes, name: str) -> Job:
    try:
        return _File(data, name).job()
    except Damaged as fault:
        raise ArmcError(f"{name} is damaged or truncated: {fault}") from fault


def _at(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise Damaged(f"it names {what} {index}, and has {len(items)}")
    return items[index]


class _File:
    """The numbers are those of the fields in the schema's tables."""

    def __init__(self, data: bytes, name: str) -> None:
        self.name, self.file = name, Buffer(memoryview(data), _MOST_READS)
        model = Table(self.file, self.file.follow(0))
        self.codes, subgraphs, self.buffers = model.tables(1), model.tables(2), model.tables(4)
        self.subgraph = _at(subgraphs, 0, "subgraph")
        self.operator = self._only_operator(subgraphs)
        self.tensors = self.subgraph.tables(0)
        self.metadata = {entry.text(0): entry.number(1, "I") for entry in model.tables(6)}
        self.offsets = self._offsets()

    def _only_operator(self, subgraphs: Sequence[Table]) -> Table:
        operators = [operator for subgraph in subgraphs for operator in subgraph.tables(3)]
        names = [_operator_name(_at(self.codes, each.number(0, "I"), "operator code")) for each in operators]
        on_cpu = ", ".join(dict.fromkeys(name for name in names if name != OPERATOR_NAME))
        if OPERATOR_NAME not in names:
            raise ArmcError(f"{self.name} has nothing that is compiled for an Ethos-U: give it to `armc compile`")
        if on_cpu:
            raise ArmcError(
                f"{self.name} leaves {on_cpu} on the CPU, and armc reads only a _vela.tflite that is all on the NPU. "
                "Give `armc compile` the model from before Vela."
            )
        if len(operators) > 1 or not self.subgraph.tables(3):
            raise ArmcError(f"{self.name} has several jobs for the NPU, and armc reads a _vela.tflite with one")
        return operators[0]

    def _offsets(self) -> Sequence[int]:
        """After a version, the number of subgraphs and that of tensors."""
        stored = self._metadata(OFFSETS)
        if stored is None:
            raise Damaged(f"it lacks the metadata {OFFSETS}, which says where its inputs and outputs lie")
        words = struct.unpack_from(f"<{len(stored) // 4}i", stored)
        if len(words) < 3 or not len(self.tensors) <= words[2] <= len(words) - 3:
            raise Damaged(f"its {OFFSETS} is for another number of tensors")
        return words[3:]

    def _metadata(self, name: str) -> bytes | None:
        return self._buffer(self.metadata[name]) if name in self.metadata else None

    def _buffer(self, index: int) -> bytes:
        buffer = _at(self.buffers, index, "buffer")
        if buffer.number(1, "Q") > 1:  # its bytes follow the flatbuffer
            return bytes(self.file.span(buffer.number(1, "Q"), buffer.number(2, "Q")))
        return bytes(buffer.blob(0))

    def _tensor(self, index: int) -> Table:
        return _at(self.tensors, index, "tensor")

    def _has_offset(self, index: int) -> bool:
        return _at(self.offsets, index, "tensor") >= 0

    def _shape(self, index: int) -> tuple[int, ...]:
        shape = self._tensor(index).numbers(0, "i")
        if len(shape) > _MOST_AXES or min(shape, default=0) < 0:
            raise Damaged("a tensor has an impossible shape")
        return shape

    def job(self) -> Job:
        operands, results = self.operator.numbers(1, "i"), self.operator.numbers(2, "i")
        if len(operands) < _FIXED_OPERANDS:
            raise Damaged("its operator lacks the commands, the weights or the scratch")
        commands, weights = (self._buffer(self._tensor(index).number(2, "I")) for index in operands[:2])
        scratch, fast_scratch = (math.prod(self._shape(index)) for index in operands[2:_FIXED_OPERANDS])
        if max(scratch, fast_scratch) >= 2**31:
            raise Damaged("its scratch is over 2 GiB")
        if fast_scratch == scratch and (
            operands[2] == operands[3] or not _has_dedicated_sram(self._tensor(operands[3]))
        ):
            fast_scratch = 0

        def edge(index: int, *, is_used: bool = True) -> Edge:
            return self._edge(index, operands[2], is_used=is_used)

        inputs = [
            edge(index, is_used=self._has_offset(index) and index in operands)
            for index in self.subgraph.numbers(1, "i")
        ]
        if not set(self.subgraph.numbers(2, "i")) <= set(results):
            raise ArmcError(f"{self.name} has an output that does not come from the NPU, which armc does not read")
        outputs = [edge(index) for index in self.subgraph.numbers(2, "i")]
        state = self._take_named_state(inputs, outputs)
        variables = [edge(index) for index in (*operands, *results) if self._tensor(index).number(5, "B")]
        state += [_variable(each) for each in {each.offset: each for each in variables}.values()]
        return Job(commands, weights, scratch, fast_scratch, inputs, outputs, state, self._metadata(RECORD))

    def _edge(self, index: int, scratch: int, *, is_used: bool) -> Edge:
        tensor = self._tensor(index)
        name, dtype = tensor.text(3), _DTYPES.get(tensor.number(1, "b"))
        if dtype is None:
            raise ArmcError(f"{self.name}: the tensor {name} has a type that no Ethos-U takes")
        if is_used and not self._has_offset(index):
            raise ArmcError(f"{self.name} keeps {name} outside its scratch, as with Vela's --separate-io-regions")
        offset = self.offsets[index] - max(self.offsets[scratch], 0) if is_used else None
        quantization = tensor.optional(4)
        scales = quantization.numbers(2, "f") if quantization else ()
        if not quantization or len(scales) != 1 or not 0 < scales[0] < math.inf:
            edge = Edge(name, dtype, self._shape(index), offset)
        else:
            edge = Edge(name, dtype, self._shape(index), offset, scales[0], sum(quantization.numbers(3, "q")[:1]))
        if offset is not None and not 0 <= offset <= math.prod(self._shape(scratch)) - edge.nbytes:
            raise Damaged(f"the tensor {name} lies outside the scratch")
        if edge.nbytes >= 2**31:
            raise Damaged(f"the tensor {name} is over 2 GiB")
        return edge

    def _take_named_state(self, inputs: list[Edge], outputs: list[Edge]) -> list[State]:
        """Removes from both lists those that armc wrote for a state."""
        state = []
        for read in list(inputs):
            first_values = self._metadata(FIRST_VALUES + read.name)
            if first_values is None:
                continue
            written = next((each for each in outputs if each.name == next_name(read.name)), None)
            if len(first_values) != read.nbytes or (written and written.nbytes != read.nbytes):
                raise Damaged(f"the sizes of its state {read.name} do not agree")
            inputs.remove(read)
            if written:
                outputs.remove(written)
            state.append(State(read, written, first_values))
        return state


def _operator_name(code: Table) -> str:
    from ethosu.vela.tflite.BuiltinOperator import BuiltinOperator

    number = max(code.number(0, "b"), code.number(3, "i"))
    if number == CUSTOM_OPERATOR:
        return code.text(1)
    return next((name for name, value in vars(BuiltinOperator).items() if value == number), f"operator {number}")


def _has_dedicated_sram(fast_scratch: Table) -> bool:
    """With none, Vela 3 still wrote a second tensor of the scratch's size, under a name with a prefix."""
    return fast_scratch.text(3) == "scratch_fast"


def _variable(edge: Edge) -> State:
    """The runtime keeps it in place, and starts it at a real zero if it is int8, and otherwise at zero bytes."""
    first_byte = (edge.zero_point or 0) % 256 if edge.dtype == "int8" else 0
    return State(edge, edge, bytes([first_byte]) * edge.nbytes)

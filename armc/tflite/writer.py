"""Writes a job in the layout that Vela gives its own files. Tuples are the schema's tables, with fields in order."""

import struct
from typing import Any

from armc.pte import flat
from armc.pte.flat import Blob, Number, Numbers
from armc.tflite.job import CUSTOM_OPERATOR, FIRST_VALUES, IDENTIFIER, OFFSETS, OPERATOR_NAME, RECORD, TYPES, Edge, Job

_SCHEMA_VERSION = 3
_CUSTOM_OPTIONS = bytes([1, 4, 1])  # the integer 1 as a FlexBuffer. The kernel refuses any other
_PLANNED_BY_RUNTIME = -1


def write(job: Job) -> bytes:
    return flat.build(_model(job), IDENTIFIER, len(job.commands) + len(job.weights))


def size_of(job: Job) -> int:
    """The length of what `write` would give."""
    return flat.size_of(_model(job))


def _model(job: Job) -> tuple[Any, ...]:
    """The state follows the model's own inputs, and its new values follow the outputs."""
    buffers = [b"", job.commands, job.weights]
    tensors = [
        _bytes_tensor("ethos_u_command_stream", len(job.commands), buffer=1),
        _bytes_tensor("read_only", len(job.weights), buffer=2),
        _bytes_tensor("scratch", job.scratch_bytes),
    ]
    offsets = [_PLANNED_BY_RUNTIME, _PLANNED_BY_RUNTIME, 0]
    if job.fast_scratch_bytes:
        tensors.append(_bytes_tensor("scratch_fast", job.fast_scratch_bytes))
        offsets.append(0)
    operands = [0, 1, 2, len(tensors) - 1]

    def added(edge: Edge) -> int:
        tensors.append(_edge_tensor(edge))
        offsets.append(_PLANNED_BY_RUNTIME if edge.offset is None else edge.offset)
        return len(tensors) - 1

    inputs = [added(edge) for edge in (*job.inputs, *(state.read for state in job.state))]
    outputs = [added(edge) for edge in (*job.outputs, *(state.written for state in job.state)) if edge]
    operands += [index for index in inputs if offsets[index] != _PLANNED_BY_RUNTIME]

    metadata = {OFFSETS: struct.pack(f"<{3 + len(offsets)}i", 0, 1, len(offsets), *offsets)}
    metadata |= {FIRST_VALUES + state.read.name: state.first_values for state in job.state}
    if job.record:
        metadata[RECORD] = job.record
    entries = [(name, Number("I", len(buffers) + at)) for at, name in enumerate(metadata)]
    buffers += metadata.values()

    code = (Number("b", CUSTOM_OPERATOR), OPERATOR_NAME, None, Number("i", CUSTOM_OPERATOR))
    operator = (None, Numbers("i", operands), Numbers("i", outputs), None, None, Blob(_CUSTOM_OPTIONS, 4))
    subgraph = (tensors, Numbers("i", inputs), Numbers("i", outputs), [operator], "main")
    stored = [(Blob(data),) if data else () for data in buffers]
    return (Number("I", _SCHEMA_VERSION), [code], [subgraph], "Vela Optimised", stored, None, entries)


def _bytes_tensor(name: str, size: int, buffer: int = 0) -> tuple[Any, ...]:
    return Numbers("i", [size]), Number("b", TYPES["uint8"]), Number("I", buffer), name


def _edge_tensor(edge: Edge) -> tuple[Any, ...]:
    quantization = None
    if edge.scale is not None:
        quantization = (None, None, Numbers("f", [edge.scale]), Numbers("q", [edge.zero_point or 0]))
    return Numbers("i", edge.shape), Number("b", TYPES[edge.dtype]), None, edge.name, quantization

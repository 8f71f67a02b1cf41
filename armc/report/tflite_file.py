"""A program with its record as a `_vela.tflite`, and what is different in the report on such a file."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from armc.core.errors import ArmcError
from armc.facts import record
from armc.facts.inputs import FileReading
from armc.facts.report import Facts, Memory, MemoryUse, Port, Report, System
from armc.pte.flat import Damaged
from armc.schedule import Schedule
from armc.tflite import reader
from armc.tflite.job import FIRST_VALUES, Edge, Job, State
from armc.tflite.schedules import NoSuchForm, job_of, schedules_of


def job_in(methods: Sequence[Schedule], known: record.Record, *, strip: bool) -> Job:
    """Raises NoSuchForm, with the layer at fault."""
    _refuse_by_the_models_terms(known.methods)
    facts = known.methods[0]
    ports = (*facts.inputs, *facts.outputs, *facts.state)
    edges = [Edge(port.name, port.dtype, tuple(port.shape), None, port.scale, port.zero_point) for port in ports]
    fast_scratch = max((each.fast_scratch_bytes or 0 for each in facts.delegates), default=0)
    job = job_of(methods[0], edges, fast_scratch)
    return job if strip else replace(job, record=record.encode(_record_of(job, known)))


def _refuse_by_the_models_terms(methods: Sequence[Facts]) -> None:
    facts = methods[0]
    if len(methods) > 1:
        raise NoSuchForm(f"it has the methods {', '.join(each.name for each in methods)}. Compile one at a time")
    for layer in facts.undelegated_operators or []:
        where = ", ".join(filter(None, (layer.module, layer.source)))
        advice = f". To mend that, {layer.advice}" if layer.advice else ""
        raise NoSuchForm(f"{layer.operator} ({where}) runs on the CPU, since {layer.reason}{advice}")
    for branch in facts.branches:
        where = ", ".join(filter(None, (branch.module, branch.source)))
        raise NoSuchForm(f"the CPU runs the {'loop' if branch.name == 'loop' else 'branch'} at {where}")
    for port in (*facts.inputs, *facts.outputs, *facts.state):
        if port.dtype.startswith("float"):
            raise NoSuchForm(f"{port.name} is {port.dtype}, which the CPU would have to convert")


def _record_of(job: Job, known: record.Record) -> record.Record:
    """The .pte's record, less what it says of that file's own steps."""
    known = copy.deepcopy(known)
    facts, schedule = known.methods[0], schedules_of(job)[0]
    blob = schedule.delegates[0].blob
    facts.delegates[0].bytes, facts.delegates[0].sha256 = len(blob), hashlib.sha256(blob).hexdigest()
    facts.weights_sha256 = record.hash_of_weights(schedule)
    for layer in facts.layers:
        layer.steps = []
    for port, edge in zip((*facts.inputs, *facts.outputs), (*job.inputs, *job.outputs), strict=True):
        port.dtype = edge.dtype
    for port, state in zip(facts.state, job.state, strict=True):
        port.dtype = state.read.dtype
    return known


def schedules_in(data: bytes, name: str) -> list[Schedule]:
    job = reader.read(data, name)
    if not job.record:
        return schedules_of(job)
    try:
        method = record.decode(job.record).methods[0].name
    except (Damaged, IndexError) as fault:
        raise ArmcError(f"{name} is damaged or truncated: {fault}") from fault
    return [*schedules_of(job, method), Schedule.constant(record.METHOD, job.record)]


def memory_of(job: Job, size: int, system: System | None) -> Memory:
    """The inputs and outputs lie in the scratch. With no record, the weights are taken to be where they mostly are."""
    weights, working = ("dram", "dram") if job.fast_scratch_bytes else ("flash", "sram")
    if system:
        weights, working = system.weight_memory, system.scratch_memory
    uses = [
        MemoryUse("program", size, weights),
        MemoryUse("scratch", job.scratch_bytes, working),
        MemoryUse("state", sum(state.read.nbytes for state in job.state if _is_copied(state)), working),
        MemoryUse("fast_scratch", job.fast_scratch_bytes, "sram"),
    ]
    uses = [use for use in uses if use.bytes]
    totals = (sum(use.bytes or 0 for use in uses if use.memory == kind) for kind in ("flash", "sram", "dram"))
    return Memory(uses, *totals)


def _is_copied(state: State) -> bool:
    """By the firmware, unlike a variable tensor, which stays in place."""
    return state.written != state.read


def adapt(report: Report, data: bytes, name: str) -> None:
    """Takes out of the report on a file's schedule what only ExecuTorch's runtime would need."""
    job, method = reader.read(data, name), report.main
    report.memory = report.tflite = method.memory = memory_of(job, len(data), report.system)
    method.delegates[0].fast_scratch_bytes = job.fast_scratch_bytes
    method.arena_bytes, method.kernels, method.edge_operators = [], [], {}
    method.cpu_copy_bytes = sum(2 * state.read.nbytes for state in job.state if _is_copied(state))
    for port in method.inputs:
        port.files = port.files or _pixels_as_codes(port)
    report.notes += notes_on(job)


def _pixels_as_codes(port: Port) -> FileReading | None:
    """With no record to say otherwise, a picture is fed as SDKs feed it: from the lowest code to the highest."""
    if port.scale is None or port.dtype not in ("int8", "uint8"):
        return None
    zero_pixel = (port.zero_point or 0) - np.iinfo(port.dtype).min
    return FileReading(pixel_mean=[zero_pixel / 255], pixel_std=[1 / (255 * port.scale)])


def notes_on(job: Job) -> Iterator[str]:
    """What firmware has to do for each state."""
    outputs = [*job.outputs, *(state.written for state in job.state if state.written)]
    for index, state in enumerate(job.state, len(job.inputs)):
        if not _is_copied(state):
            continue
        values = np.frombuffer(state.first_values, state.read.dtype)
        first = f"the metadata {FIRST_VALUES}{state.read.name}"
        if len(set(values.tolist())) == 1:
            first = f"{int(values[0])} in each element"
        note = f"in the .tflite, fill input {index} with the state {state.read.name} for each call: at first {first}"
        if state.written:
            note += f", and then output {outputs.index(state.written)}, saved before any input is filled"
        yield note

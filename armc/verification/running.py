"""Executes a .pte on the host: for `armc.load`, and for `armc run`, on samples from files."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from armc import native
from armc.backends.delegates import is_converted_from
from armc.core.errors import ArmcError, UsageError, did_you_mean
from armc.core.formats import Format
from armc.core.remarks import Remarks
from armc.data.reader import Reader
from armc.data.samples import Sample
from armc.data.slots import Slot, checked, describe
from armc.facts.inputs import FileReading
from armc.facts.report import MethodReport, Port, Report
from armc.pte import reader
from armc.report.reading import report_of, schedules_in
from armc.runtime.delegates import runner_for
from armc.runtime.machine import load_methods
from armc.schedule import Delegate, Tensor

_NHWC = (0, 2, 3, 1)


class LoadedProgram:
    """A program that runs on the host as it would on a board, with state that lasts from call to call."""

    def __init__(self, data: bytes, name: str, tosa: Sequence[bytes] | Path | None = None) -> None:
        """A VGF delegate runs as its TOSA graph: `tosa` holds those, or is a folder of them."""
        data = reader.unbundled(data, name)
        self.name, self.report = name, report_of(data, name)
        self._facts = {each.name: each for each in self.report.methods}
        self._methods = {each.name: each for each in schedules_in(data, name) if each.name in self._facts}
        find_tosa = functools.partial(_find_tosa, report=self.report, source=tosa)
        self._runner_of = functools.cache(lambda delegate: runner_for(delegate, find_tosa))
        with native.helpers():
            self.reset()

    def reset(self) -> None:
        """Give the state its initial values again."""
        self._executors = load_methods(list(self._methods.values()), self._runner_of)

    def run(self, method: str, *inputs: Any) -> list[torch.Tensor]:
        """Call a method, such as "forward", on tensors or arrays of the types and shapes that the report gives."""
        slots, tensors = self.slots(method), [torch.as_tensor(each).detach() for each in inputs]
        if [x.shape for x in tensors] != [slot.shape for slot in slots]:
            given = ", ".join(describe(x.shape, x.dtype) for x in tensors) or "nothing"
            raise ArmcError(f"{method} takes {', '.join(map(str, slots)) or 'nothing'}, and was given {given}")
        with native.helpers():
            return self._executors[method]([checked(*pair, "the call") for pair in zip(tensors, slots, strict=True)])

    def facts(self, method: str) -> MethodReport:
        return self._facts[method]

    def slots(self, method: str) -> list[Slot]:
        if method not in self._methods:
            known = did_you_mean(method, list(self._methods)) or f" It has: {', '.join(self._methods)}"
            raise UsageError(f"{self.name} has no method {method!r}.{known}")
        inputs, outputs = self._methods[method].inputs, self._methods[method].outputs
        if not all(isinstance(each, Tensor) and hasattr(torch, each.dtype) for each in (*inputs, *outputs)):
            raise ArmcError(f"{self.name} takes or gives something other than plain tensors, which armc does not run")
        return [_slot(port, tensor) for port, tensor in zip(self._facts[method].inputs, inputs, strict=True)]


def run_file(
    path: Path, methods: Sequence[str], inputs: Sequence[Path], intermediates: Path | None, remarks: Remarks
) -> dict[str, np.ndarray]:
    """Each output by name. Several samples run in order with the state carried along, and their outputs are stacked."""
    results: dict[str, list[torch.Tensor]] = {}
    with native.helpers():
        program = LoadedProgram(reader.load(path), str(path), intermediates)
        if not methods and len(program.report.methods) > 1:
            remarks.note(f"ran {program.report.main.name}, the first method: choose with --method")
        methods = methods or [program.report.main.name]
        slots = list(map(program.slots, methods))
        for method, own, files in zip(methods, slots, _shared_out(inputs, slots, path), strict=True):
            prefix = f"{method}." if len(set(methods)) > 1 else ""
            for starts_anew, sample in _calls(program.facts(method), own, files, remarks):
                if starts_anew and len(methods) == 1:
                    program.reset()
                for port, result in zip(program.facts(method).outputs, program.run(method, *sample), strict=True):
                    results.setdefault(prefix + port.name, []).append(result)
    return {name: (torch.stack(each) if len(each) > 1 else each[0]).numpy() for name, each in results.items()}


def _shared_out(files: Sequence[Path], methods: Sequence[Sequence[Slot]], path: Path) -> list[list[Path]]:
    """Each method takes its files in turn: one for each input, or one for them all."""
    counts = [len(slots) for slots in methods]
    if len(files) != sum(counts) and not any(file.suffix == ".npy" for file in files):
        counts = [min(count, 1) for count in counts]
    if len(files) != sum(counts):
        wanted = ", ".join(str(slot) for slots in methods for slot in slots)
        raise UsageError(f"{path} needs one --input for each of: {wanted or 'nothing'}")
    supply = iter(files)
    return [[next(supply) for _ in range(count)] for count in counts]


def _calls(
    method: MethodReport, slots: Sequence[Slot], files: Sequence[Path], remarks: Remarks
) -> Iterator[tuple[bool, Sample]]:
    """Each with whether it begins another recording, from the initial state, as it does for `compile`."""
    if not slots:
        yield False, []
        return
    time_axes = _time_axes(method)
    slots = [replace(slot, time_axis=time_axes.get(slot.name)) for slot in slots]
    with contextlib.ExitStack() as stack:
        columns = []
        for group, file in zip([[slot] for slot in slots] if len(files) == len(slots) else [slots], files, strict=True):
            source = Reader(group, remarks)
            columns.append(stack.enter_context(contextlib.closing(source.read([(file, str(file))]))))
            source.say_what_was_done()
        if len({len(column) for column in columns}) > 1:
            counts = ", ".join(str(len(column)) for column in columns)
            raise ArmcError(f"the inputs hold different numbers of samples: {counts}")
        for at, parts in enumerate(zip(*columns, strict=True)):
            steps = _steps([x for part in parts for x in part], slots)
            is_recording = at in columns[0].starts or len(steps) > 1
            for number, step in enumerate(steps):
                yield is_recording and at > 0 and number == 0, step


def _time_axes(method: MethodReport) -> dict[str, int]:
    """Of the streamed inputs, in the program's layout."""
    layouts = {port.name: port.layout for port in method.inputs}
    streamed = method.stream.inputs if method.stream else []
    return {each.name: _NHWC.index(each.axis) if layouts[each.name] else each.axis for each in streamed}


def _steps(sample: Sample, slots: Sequence[Slot]) -> list[Sample]:
    """The calls that a stream makes of a recording. A rest that fills no call is dropped."""
    pieces = {
        at: x.split(slot.shape[slot.time_axis], slot.time_axis)[: x.shape[slot.time_axis] // slot.shape[slot.time_axis]]
        for at, (x, slot) in enumerate(zip(sample, slots, strict=True))
        if slot.time_axis is not None
    }
    count = min(map(len, pieces.values()), default=1)
    if not count:
        raise ArmcError(f"a recording is shorter than one call, which takes {', '.join(map(str, slots))}")
    return [[pieces[at][step] if at in pieces else x for at, x in enumerate(sample)] for step in range(count)]


def _slot(port: Port, tensor: Tensor) -> Slot:
    files = port.files or FileReading()
    format = Format(pixels=port.pixels, rate=files.rate, hop=files.hop)
    if port.scale:
        format = replace(format, dtype=tensor.dtype, scale=port.scale, zero_point=port.zero_point)
    if port.mean or port.std:  # then it takes pixels in 0..1
        format = replace(format, std=(1.0,))
    dtype = getattr(torch, tensor.dtype)
    return Slot(port.name, tensor.shape, dtype, format, is_mask=True, takes_reals=bool(port.scale), files=files)


def _find_tosa(delegate: Delegate, report: Report, source: Sequence[bytes] | Path | None) -> bytes:
    """The very graph that the delegate was compiled from: another would give results that the program does not."""
    if delegate.backend != "VgfBackend":
        raise ArmcError(f"the program has a {delegate.backend} delegate, which armc does not run")
    if source is None:
        raise UsageError("a VGF delegate runs as its TOSA graph: compile and run with the same --intermediates DIR")
    own = hashlib.sha256(delegate.blob).hexdigest()
    wanted = {each.tosa_sha256 for method in report.methods for each in method.delegates if each.sha256 == own}
    for tosa in map(Path.read_bytes, sorted(source.rglob("*.tosa"))) if isinstance(source, Path) else source:
        if hashlib.sha256(tosa).hexdigest() in wanted if wanted else is_converted_from(delegate, tosa):
            return tosa
    raise ArmcError(
        f"{source} holds no .tosa file that this program was compiled from: compile again with --intermediates"
    )

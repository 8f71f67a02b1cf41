"""`armc run`: executes a .pte on the host, on samples from files."""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from armc import native
from armc.backends.delegates import is_converted_from
from armc.core.errors import ArmcError, UsageError
from armc.core.remarks import Remarks
from armc.data.reader import Reader
from armc.data.samples import Samples
from armc.data.slots import Slot
from armc.options import Format
from armc.pte import reader
from armc.pte.program import Delegate, Tensor
from armc.report.model import Port, Report
from armc.report.reading import report_of
from armc.runtime.delegates import runner_for
from armc.runtime.executor import Executor


def run_file(path: Path, inputs: Sequence[Path], intermediates: Path | None, remarks: Remarks) -> dict[str, np.ndarray]:
    """Each output by name. Several samples run in order with the state carried along, and their outputs are stacked."""
    data = reader.unbundled(reader.load(path), str(path))
    report, method = report_of(data, str(path)), reader.read(data, str(path))[0]
    ports = report.main.inputs
    if not all(isinstance(each, Tensor) and hasattr(torch, each.dtype) for each in (*method.inputs, *method.outputs)):
        raise ArmcError(f"{path} takes or gives something other than plain tensors, which armc does not run")
    slots = [_slot(port, tensor) for port, tensor in zip(ports, method.inputs, strict=True)]
    if len(inputs) != len(slots) and not (len(inputs) == 1 < len(slots) and inputs[0].suffix != ".npy"):
        raise UsageError(f"{path} needs one --input for each of: {', '.join(map(str, slots)) or 'nothing'}")
    with native.helpers(), contextlib.ExitStack() as stack:
        groups = [[slot] for slot in slots] if len(inputs) == len(slots) else [slots]
        columns: list[Samples] = []
        for group, file in zip(groups, inputs, strict=True):
            source = Reader(group, remarks)
            columns.append(stack.enter_context(contextlib.closing(source.read([(file, str(file))]))))
            source.say_what_was_done()
        if len({len(column) for column in columns}) > 1:
            raise ArmcError(
                f"the inputs hold different numbers of samples: {', '.join(str(len(each)) for each in columns)}"
            )
        find_tosa = functools.partial(_find_tosa, report=report, folder=intermediates)
        executor = Executor(method, lambda delegate: runner_for(delegate, find_tosa))
        calls = [
            executor([x for part in parts for x in part]) for parts in (zip(*columns, strict=True) if columns else [()])
        ]
    outputs = (torch.stack(each) if len(calls) > 1 else each[0] for each in zip(*calls, strict=True))
    return {port.name: output.numpy() for port, output in zip(report.main.outputs, outputs, strict=True)}


def _slot(port: Port, tensor: Tensor) -> Slot:
    grid = Format(tensor.dtype, scale=port.scale, zero_point=port.zero_point) if port.scale else Format()
    if port.mean or port.std:  # then it takes pixels in 0..1
        grid = replace(grid, std=(1.0,))
    return Slot(port.name, tensor.shape, getattr(torch, tensor.dtype), grid, is_mask=True, takes_reals=bool(port.scale))


def _find_tosa(delegate: Delegate, report: Report, folder: Path | None) -> bytes:
    """The very graph that the delegate was compiled from: another would give results that the program does not."""
    if delegate.backend != "VgfBackend":
        raise ArmcError(f"the program has a {delegate.backend} delegate, which armc does not run")
    if folder is None:
        raise UsageError("a VGF delegate runs as its TOSA graph: compile and run with the same --intermediates DIR")
    own = hashlib.sha256(delegate.blob).hexdigest()
    wanted = {each.tosa_sha256 for each in report.main.delegates if each.sha256 == own}
    for tosa in (path.read_bytes() for path in sorted(folder.rglob("*.tosa"))):
        if hashlib.sha256(tosa).hexdigest() in wanted if wanted else is_converted_from(delegate, tosa):
            return tosa
    raise ArmcError(
        f"{folder} holds no .tosa file that this program was compiled from: compile again with --intermediates"
    )

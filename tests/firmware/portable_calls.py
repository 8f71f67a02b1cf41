"""Makes one program of many ATen calls, and runs it as C."""

from typing import NamedTuple

import torch

from armc.backends.emitter import Emitter, constant, dtype_name
from armc.firmware.project import files_of
from armc.firmware.translation import translate
from armc.pte import arenas, reader, writer
from armc.report.reading import report_of
from armc.runtime.executor import Executor
from armc.schedule import Tensor
from tests.firmware.toolchains import Host


class Outcome(NamedTuple):
    kernels: set
    is_exact: bool
    results: list  # for each output: the call, and the array from PyTorch, from the C and from armc's host


def in_c(calls, folder, *flags, builds=True):
    """A call is a function, its arguments, and perhaps a dict of those that have names."""
    emitter, inputs, expected = Emitter(), [], []
    schedule = emitter.method

    def operand(x):
        if isinstance(x, list):
            return list(map(operand, x))
        if not isinstance(x, torch.Tensor):
            return x
        if len(schedule.steps) % 7 == 3:
            return constant(x.contiguous())
        inputs.append(x.contiguous())
        schedule.inputs.append(Tensor(dtype_name(x.dtype), tuple(x.shape)))
        return schedule.inputs[-1]

    for func, *args in calls:
        kwargs = args.pop() if isinstance(args[-1], dict) else {}
        results = func(*args, **kwargs)
        results = [results] if isinstance(results, torch.Tensor) else results
        outputs = [Tensor(dtype_name(x.dtype), tuple(x.shape)) for x in results]
        emitter.portable(func, operand(args), kwargs, outputs)
        schedule.outputs += [x for x in outputs if x.size]
        expected += [((func, *args, kwargs), x.numpy()) for x in results if x.numel()]
    kernels = {step.kernel for step in schedule.steps}
    if not builds:
        return Outcome(kernels, False, [])
    arenas.plan(schedule)
    data = writer.write([schedule])
    report = report_of(data)
    for path, text in files_of(data, report, folder, "model", None, list, print).items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text)
    actual = Host(folder / "model.c", data, *flags)(inputs)
    on_host = [x.numpy() for x in Executor(reader.read(data)[0], None)(inputs)]
    results = [(*known, *found) for known, *found in zip(expected, actual, on_host, strict=True)]
    return Outcome(kernels, translate(data, report, "model").code.is_exact, results)

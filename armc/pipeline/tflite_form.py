"""Writes the file of --tflite, and holds its own bytes to the results that verification got."""

from collections.abc import Callable

import numpy as np
import torch

from armc.core.errors import InternalError
from armc.facts.report import Port
from armc.options import Options
from armc.pipeline.assembling import Assembled
from armc.pte.bundle import TestVectors
from armc.report import tflite_file
from armc.tflite import writer
from armc.verification.running import LoadedProgram


def written_and_verified(
    assembled: Assembled, vectors: TestVectors, options: Options, note: Callable[[str], None]
) -> bytes:
    job = tflite_file.job_in(assembled.methods, assembled.record, strip=options.strip)
    data = writer.write(job)
    program = LoadedProgram(data, "the .tflite")
    method = program.report.main
    for number, (inputs, expected) in enumerate(vectors.cases):
        stored = [torch.from_numpy(x.astype(port.dtype)) for x, port in zip(inputs, method.inputs, strict=True)]
        for port, found, wanted in zip(method.outputs, program.run(method.name, *stored), expected, strict=True):
            if not np.array_equal(found.numpy(), wanted):
                raise InternalError("tflite", f"in call {number}, the file's {port.name} differs from the .pte's")
    for sentence in tflite_file.notes_on(job):
        note(sentence)
    for port in filter(_is_planar_picture, assembled.record.methods[0].inputs):
        note(f"{port.name} has its channels first, and most SDKs' examples fill them last: for that, add --nhwc-io")
    return data


def _is_planar_picture(port: Port) -> bool:
    return len(port.shape) == 4 and not port.layout and port.shape[1] == 3 < port.shape[3]

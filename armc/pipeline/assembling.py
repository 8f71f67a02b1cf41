"""From a build to its schedules and its record, and from those to a .pte and to the report."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

from armc.backends.builds import Build
from armc.core.version import VERSION
from armc.diagnostics import repeats
from armc.facts import record
from armc.facts.report import Report
from armc.options import Options
from armc.pipeline.describe import describe
from armc.pipeline.preparing import Prepared
from armc.pte import reader, writer
from armc.report import board_fit, tflite_file
from armc.report.reading import report_on, system_of
from armc.schedule import Schedule
from armc.tflite import writer as tflite_writer
from armc.tflite.schedules import NoSuchForm


@dataclass(frozen=True)
class Assembled:
    methods: Sequence[Schedule]
    record: record.Record  # later stages add what they find, until the program is finished


def assemble(built: Build, prepared: Prepared, options: Options) -> Assembled:
    methods = built.packaged(options)
    facts = [
        describe(source, placement, schedule, options)
        for source, placement, schedule in zip(built.module.methods, built.placements, methods, strict=False)
    ]
    repeated = repeats.repeated_weights(built.placements, prepared.weights)
    for method_facts, method, repeated_weights in zip(facts, methods, repeated, strict=False):
        method_facts.repeated_weights = repeated_weights
        method_facts.weights_sha256 = record.hash_of_weights(method)
    known = record.Record(
        version=record.VERSION,
        target=options.resolved_target.name,
        precision=_precision(prepared, options),
        core_family=_core_family(built, options),
        system=system_of(built.vela) if built.vela else None,
        versions={
            "armc": VERSION,
            "vela": metadata.version("ethos-u-vela"),
            "executorch": metadata.version("executorch"),
        },
        methods=facts,
        warnings=[],
        board=board_fit.described(options.setup) if options.setup else None,
    )
    return Assembled(methods, known)


def finish(assembled: Assembled, options: Options) -> tuple[bytes, Report]:
    """The report is on the bytes that ship."""
    data = writer.write(_with_record(assembled, options))
    return data, _report(reader.read(data), len(data), assembled.record, options)


def price(built: Build, prepared: Prepared, options: Options) -> Report:
    """The report of a build that is neither written nor verified, for its cycles and its memory."""
    assembled = assemble(built, prepared, options)
    methods = _with_record(assembled, options)
    return _report(methods, writer.size_of(methods), assembled.record, options)


def _with_record(assembled: Assembled, options: Options) -> list[Schedule]:
    methods = list(assembled.methods)
    if not options.strip:
        methods.append(Schedule.constant(record.METHOD, record.encode(assembled.record)))
    return methods


def _report(methods: Sequence[Schedule], size: int, known: record.Record, options: Options) -> Report:
    report = report_on(methods, size, known)
    if options.as_tflite:
        with contextlib.suppress(NoSuchForm):  # a search may try such a build, and the driver refuses it if it wins
            job = tflite_file.job_in(methods, known, strip=options.strip)
            report.tflite = tflite_file.memory_of(job, tflite_writer.size_of(job), known.system)
    return report


def _precision(prepared: Prepared, options: Options) -> str:
    if not prepared.quantized:
        return "float32"
    return "int16" if options.int16 else "int8"


def _core_family(built: Build, options: Options) -> str | None:
    """Only a program with Cortex-M kernels is tied to a family of cores."""
    has_kernels = options.resolved_target.core or any(placement.on_kernels for placement in built.placements)
    return options.core.family if options.core and has_kernels else None

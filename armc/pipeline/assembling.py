"""From a build to the bytes of its .pte, with the record inside, and to the report on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

from armc.backends.builds import Build
from armc.backends.package import constant_method
from armc.core.version import VERSION
from armc.firmware.translation import footprint
from armc.options import Options
from armc.pipeline import repeats
from armc.pipeline.describe import describe
from armc.pipeline.preparing import Prepared
from armc.pte import writer
from armc.pte.program import Method
from armc.report import record
from armc.report.model import Report
from armc.report.reading import report_of, system_of


@dataclass(frozen=True)
class Assembled:
    methods: Sequence[Method]
    record: record.Record  # later stages add what they find, until the program is finished


def assemble(built: Build, prepared: Prepared, options: Options) -> Assembled:
    methods = built.packaged(options)
    facts = [describe(*pair, options) for pair in zip(built.module.methods, built.placements, strict=True)]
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
    )
    return Assembled(methods, known)


def finish(assembled: Assembled, options: Options) -> tuple[bytes, Report]:
    methods = list(assembled.methods)
    if not options.strip:
        methods.append(constant_method(record.METHOD, record.encode(assembled.record)))
    data = writer.write(methods)
    report = report_of(data, known=assembled.record)
    report.firmware = footprint(data, report)
    return data, report


def price(built: Build, prepared: Prepared, options: Options) -> Report:
    """The report of a build that is not verified, for its cycles and its memory."""
    _, report = finish(assemble(built, prepared, options), options)
    return report


def _precision(prepared: Prepared, options: Options) -> str:
    if not prepared.quantized:
        return "float32"
    return "int16" if options.int16 else "int8"


def _core_family(built: Build, options: Options) -> str | None:
    """Only a program with Cortex-M kernels is tied to a family of cores."""
    has_kernels = options.resolved_target.core or any(placement.on_cmsis for placement in built.placements)
    return options.core.family if options.core and has_kernels else None

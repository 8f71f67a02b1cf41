"""Chains the stages."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from armc import files, native
from armc.backends.delegates import find_converter
from armc.errors import ArmcError, InternalError, first_line
from armc.loading import samples as loading
from armc.loading.model import Model, user_code
from armc.loading.samples import Samples, Slot
from armc.options import Options
from armc.pipeline import checks, diagnose, edges, verify
from armc.pipeline.decompose import decompose
from armc.pipeline.describe import describe
from armc.pipeline.export import export
from armc.pipeline.fit import fit_sram
from armc.pipeline.network import Network
from armc.pipeline.package import constant_method, package
from armc.pipeline.place import Placement, lowering_for, place
from armc.pipeline.quantize import keep_float, quantize
from armc.pipeline.simplify import simplify
from armc.pte import reader, writer
from armc.pte.program import Method
from armc.report import record
from armc.report.model import Facts, Report
from armc.report.reading import report_of, system_of
from armc.tosa import dialect
from armc.version import VERSION

MAX_KEPT_CASES = 4


@dataclass
class Result:
    data: bytes
    report: Report
    tosa: list[bytes]
    cases: list[verify.Case]


@dataclass
class _Run:
    options: Options
    warnings: list[str] = field(default_factory=list)
    dumps: dict[str, bytes] = field(default_factory=dict)

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.options.progress(name)
        try:
            yield
        except (ArmcError, OSError, MemoryError):
            raise
        except Exception as error:
            raise InternalError(name, f"{type(error).__name__}: {first_line(error)}") from error

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def dump(self, name: str, network: Network) -> None:
        if self.options.intermediates:
            self.dumps[f"{len(self.dumps)}-{name}.txt"] = network.as_text().encode()


def compile_model(model: Model, options: Options, note: Any = lambda message: None) -> Result:
    """`note` hears of things that concern this run and not the program, and so stay out of its record."""
    if options.machine.backend == "VgfBackend":
        find_converter()
    run = _Run(options)
    with native.helpers(), contextlib.ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # a DataLoader that shuffles then does so the same way each time
        try:
            return _compile(model, run, stack, note)
        finally:
            _write_intermediates(options, run.dumps)


def _compile(model: Model, run: _Run, stack: contextlib.ExitStack, note: Any) -> Result:
    options, target = run.options, run.options.machine
    with run.stage("export"):
        exported = export(model)
        if options.intermediates:
            run.dumps["0-export.txt"] = str(exported.program.graph).encode()
    if not exported.is_quantized:
        options.require_quantization()
    quantized = options.quantized or (exported.is_quantized and target.has_int)
    with run.stage("decompose"):
        network = decompose(exported, options, quantized=quantized, warn=run.warn)
        slots = edges.shape_edges(network, options, quantized=quantized)
        run.dump("decompose", network)
    with run.stage("samples"):
        examples = [leaf for leaf in exported.leaves if isinstance(leaf, Tensor)]
        calibration, tests, source = _samples(model, slots, examples, stack, note)
        if source == "example" or model.calibration is model.calibration_sequences is None:
            if quantized and not exported.is_quantized:
                made_up = "" if model.has_real_examples else ", which are random numbers"
                run.warn(f"calibrated on the example inputs alone{made_up}: give real samples with --calibration")
    with run.stage("simplify"):
        simplify(network, target, quantized=quantized)
        run.dump("simplify", network)
        checks.float_results_are_kept(exported, network, calibration)
    with run.stage("quantize"):
        layers = quantize(network, calibration, options) if quantized else {}
        if not quantized:
            keep_float(network, calibration)
        count = min(options.verify_samples or verify.affordable_samples(network), len(tests))
        for warning in diagnose.range_warnings(network, tests if source == "test" and options.verify else None, count):
            run.warn(warning)
    layer_errors = []
    if options.explain_error and quantized:
        with run.stage("explain"):
            layer_errors = diagnose.layer_errors(network, layers, tests, count, target)
    with run.stage("lower"):
        for node, rounded in layers.items():
            node.op = rounded
        if quantized:
            edges.store_codes(network, fold_state=options.fold_quantize)
        placement = place(network.graph, options, lowering_for(options))
    with run.stage("package"):
        methods = [package(network, placement, options), *_parameter_methods(network)]
        facts = describe(network, placement, options)
        vela = options.vela
        if options.max_sram is not None and vela:
            vela, placement = fit_sram(
                network, placement, options, lambda: len(_finish(methods, facts, run, vela, quantized)[0])
            )
            methods[0], facts = package(network, placement, options), describe(network, placement, options)
        facts.layer_errors = layer_errors
        run.dump("place", network)
        _dump_regions(placement, run)
    cases: list[verify.Case] = []
    tosa = {
        each.sha256 or "": region.tosa.data for each, region in zip(facts.delegates, placement.regions, strict=True)
    }
    if options.verify:
        with run.stage("verify"):
            results = verify.run_program(reader.read(writer.write(methods))[0], tosa, network, tests, count)
            facts.accuracy = verify.verify(
                results,
                exported,
                network,
                tests,
                source,
                lambda case: len(cases) < MAX_KEPT_CASES and cases.append(case),
            )
            for warning in diagnose.accuracy_warnings(facts.accuracy, target, explained=options.explain_error):
                run.warn(warning)
    data, report = _finish(methods, facts, run, vela, quantized)
    return Result(data, report, [region.tosa.data for region in placement.regions], cases)


def _samples(
    model: Model, slots: list[Slot], examples: list[Tensor], stack: contextlib.ExitStack, note: Any
) -> tuple[Samples, Samples, str]:
    """For calibration, for verification, and what the latter are."""

    def gather(sequences: Any) -> Samples:
        return stack.enter_context(contextlib.closing(loading.gather(slots, sequences, note, model.folder)))

    def sequences() -> Iterator[tuple[Any, str]]:
        if model.calibration is not None:
            yield model.calibration, "CalibrationInputs"
        with user_code("CalibrationSequences raised", model.folder):
            given = model.calibration_sequences
            for index, sequence in enumerate(() if given is None else given() if callable(given) else given):
                yield sequence, f"CalibrationSequences[{index}]"

    has_calibration = model.calibration is not None or model.calibration_sequences is not None
    calibration = gather(sequences() if has_calibration else [([tuple(examples)], "ModelInputs")])
    if not len(calibration):
        raise ArmcError("CalibrationSequences holds no samples")
    if model.tests is not None:
        return calibration, gather([(model.tests, "TestInputs")]), "test"
    return calibration, calibration, "calibration" if has_calibration else "example"


def _parameter_methods(network: Network) -> list[Method]:
    """Firmware can ask the program for these, stripped or not."""
    sides: dict[str, Any] = {"input": network.inputs, "output": network.outputs, "state": network.states}
    return [
        constant_method(f"{side}{index}_{name}", value)
        for side, ports in sides.items()
        for index, port in enumerate(ports)
        if port.quant
        for name, value in (("scale", port.quant.scale), ("zp", port.quant.zero_point))
    ]


def _finish(methods: list[Method], facts: Facts, run: _Run, vela: Any, quantized: bool) -> tuple[bytes, Report]:
    options = run.options
    uses_cmsis = any(layer.runs_on == "cmsis-nn" for layer in facts.layers)
    known = record.Record(
        record.VERSION,
        options.machine.name,
        "float32" if not quantized else "int16" if options.int16 else "int8",
        options.core.family if options.core and (uses_cmsis or options.machine.core) else None,
        system_of(vela) if vela else None,
        {"armc": VERSION, "vela": metadata.version("ethos-u-vela"), "executorch": metadata.version("executorch")},
        [facts],
        list(run.warnings),
    )
    data = writer.write(methods if options.strip else [*methods, constant_method(record.METHOD, record.encode(known))])
    return data, report_of(data, known=known)


def _dump_regions(placement: Placement, run: _Run) -> None:
    for index, region in enumerate(placement.regions if run.options.intermediates else ()):
        run.dumps[f"delegate-{index}.tosa"] = region.tosa.data
        run.dumps[f"delegate-{index}.txt"] = dialect.as_text(region.graph).encode()
        if region.compiled and (vela := region.compiled.vela):
            run.dumps[f"delegate-{index}.vela.bin"] = bytes(region.compiled.delegate.blob)
            rows = vela.tables.get("perf", [])
            lines = [",".join(row) for row in (*rows[:1], *(row.values() for row in rows))]
            run.dumps[f"delegate-{index}.vela.csv"] = "\n".join([*lines, ""]).encode()


def _write_intermediates(options: Options, dumps: dict[str, bytes]) -> None:
    if not options.intermediates:
        return
    folder = Path(options.intermediates)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if "delegate-0.tosa" in dumps:
            for stale in folder.glob("delegate-[0-9]*.*"):
                stale.unlink(missing_ok=True)
    except OSError as error:
        raise ArmcError(f"cannot write to {folder}: {error.strerror}") from error
    files.write_whole({folder / name: data for name, data in dumps.items()})

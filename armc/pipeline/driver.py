"""Chains the stages."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from armc import native
from armc.backends.builds import Build
from armc.backends.delegates import find_converter
from armc.backends.package import constant_method
from armc.core import files
from armc.core.errors import ArmcError, InternalError, first_line
from armc.core.version import VERSION
from armc.data.slots import Slot
from armc.firmware.translation import footprint
from armc.frontend import edges, grids
from armc.frontend.decompose import decompose
from armc.frontend.export import Exported, export
from armc.frontend.model import Model
from armc.frontend.sample_sets import SampleSets, read_sample_sets
from armc.ir.module import Module
from armc.options import Options
from armc.pipeline import advice, checks, diagnose, explain, limits, repeats, verify
from armc.pipeline.describe import describe
from armc.pipeline.growing_state import growing_state
from armc.pipeline.hidden_state import refuse_hidden_state
from armc.pipeline.searching import Searching
from armc.pte import reader, writer
from armc.pte.bundle import TestVectors
from armc.pte.program import Method
from armc.quantization.calibration import calibrate
from armc.quantization.idle_channels import without_idle_channels
from armc.quantization.planning import Plan, float_plan
from armc.report import record
from armc.report.gates import Gates
from armc.report.model import Facts, Gate, LayerError, Report
from armc.report.reading import report_of, system_of
from armc.report.trades import Traded
from armc.rewrites.lookups import narrow_tables
from armc.rewrites.simplify import simplify
from armc.search.building import Builder
from armc.search.recipe import Recipe
from armc.tosa import dialect

_PRODUCTS_FOR_TWO_THREADS = 100_000_000
_SAMPLES_OF_A_FIT = 100


class Result(NamedTuple):
    data: bytes
    report: Report
    tosa: list[bytes]
    test_vectors: TestVectors
    plan: str | None


def compile_model(model: Model, options: Options, gates: Gates, gates_of: Callable[[Report], list[Gate]]) -> Result:
    """The gates only steer a search: the caller applies them to the result."""
    if options.resolved_target.backend == "VgfBackend":
        find_converter()
    with native.helpers(), contextlib.ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # a DataLoader that shuffles then does so the same way each time
        # Float sums depend on the number of threads, so the model sets it and not the machine.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        run = _Run(options, stack)
        stack.callback(run.write_intermediates)
        exported, module, samples = run.in_float(model)
        is_searching = bool(options.minimize or options.plan)
        products = sum(node.op.products(node) for node in module.nodes())
        if products * (_SAMPLES_OF_A_FIT if is_searching else 1) > _PRODUCTS_FOR_TWO_THREADS:
            torch.set_num_threads(2)
        if is_searching:
            run.search(model, module, samples, gates, gates_of)
        result = run.program(exported, run.planned(module, samples), samples)
        if is_searching and options.verify and not gates.has_floor:  # outside the record, which no gate may change
            result.report.warnings += advice.poor_outputs(result.report, options)
        return result


class _Run:
    def __init__(self, options: Options, stack: contextlib.ExitStack, *, is_trial: bool = False) -> None:
        self.options, self.stack, self.is_trial = options, stack, is_trial
        self.quantized, self.sample_count = options.quantized, 0
        self.warnings: list[str] = []
        self.layer_errors: list[LayerError] = []
        self.weights: repeats.Fingerprints = {}
        self.dumps: dict[str, bytes] = {}
        self.builder = Builder(options, self.report_of)
        self.searching: Searching | None = None
        self.traded: Traded | None = None

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.options.progress(name)
        try:
            yield
        except (ArmcError, OSError, MemoryError):
            raise
        except Exception as error:
            raise InternalError(name, f"{type(error).__name__}: {first_line(error)}") from error

    def in_float(self, model: Model) -> tuple[Exported, Module, SampleSets]:
        with self.stage("export"):
            exported = export(model)
            self.dump("export", exported.as_text)
        module, slots = self.decomposed(exported)
        with self.stage("samples"):
            samples = read_sample_sets(model, slots, self.stack)
            refuse_hidden_state(exported, module, samples.calibration, verify.affordable_samples(module))
            self.warnings += diagnose.fixed_axes(model)
            self.warnings += diagnose.repeated_indices(module, [samples.calibration, samples.tests])
            if self.quantized and not exported.is_quantized:
                self.warnings += diagnose.sample_warnings(model, module, samples)
        return exported, self.simplified(exported, module, samples), samples

    def decomposed(self, exported: Exported) -> tuple[Module, dict[str, list[Slot]]]:
        options = self.options
        if exported.is_quantized:
            self.quantized = options.resolved_target.has_int
        else:
            options.require_quantization()
        with self.stage("decompose"):
            module = decompose(exported, options, quantized=self.quantized, warn=self.warnings.append)
            slots = edges.shape_edges(module, options, quantized=self.quantized)
            self.dump("decompose", module.as_text)
        return module, slots

    def simplified(self, exported: Exported, module: Module, samples: SampleSets) -> Module:
        options = self.options
        with self.stage("simplify"):
            for method in module.methods:
                simplify(method, options.resolved_target, quantized=self.quantized)
                if self.quantized:
                    edges.mark_stored_tensors(method, samples.calibration)
                    grids.pin_grids(method, samples.calibration, int16=options.int16)
                    if options.int16 and options.resolved_target.has_gather:
                        narrow_tables(method)
            self.dump("simplify", module.freeze().as_text)
            self.weights = repeats.fingerprints(module)
            checks.float_results_are_kept(exported, module, samples.calibration)
        self.sample_count = min(options.verify_samples or verify.affordable_samples(module), len(samples.tests))
        return module

    def search(
        self, model: Model, module: Module, samples: SampleSets, gates: Gates, gates_of: Callable[[Report], list[Gate]]
    ) -> None:
        with self.stage("search" if self.options.minimize else "fit"):
            self.searching = Searching(module, samples.calibration, self.builder)
            if self.options.minimize:
                self.searching.minimize(self.options.minimize, model, gates, gates_of)

    def planned(self, module: Module, samples: SampleSets) -> Plan:
        options = self.options
        with self.stage("quantize"):
            if not self.quantized:
                return float_plan(module, samples.calibration, options)
            if searching := self.searching:
                calibration, planned = searching.planner.calibration, searching.planner.untraded
            else:
                calibration, planned = without_idle_channels(calibrate(module, samples.calibration, options), options)
            if not self.is_trial:
                unseen = samples.tests if samples.source == "test" and options.verify else None
                self.warnings += diagnose.range_warnings(planned, calibration.seen, unseen, self.sample_count)
                self.warnings += growing_state(planned, calibration.seen, samples.calibration)
            planned = searching.planner(searching.recipe) if searching else planned
        if options.explain_error:
            with self.stage("explain"):
                self.layer_errors = explain.layer_errors(
                    module, calibration, planned, samples.tests, self.sample_count, options.resolved_target
                )
        return planned

    def program(self, exported: Exported, planned: Plan, samples: SampleSets) -> Result:
        options, searching, vectors = self.options, self.searching, TestVectors([], 0)
        with self.stage("lower"):
            recipe = searching.recipe if searching else Recipe()
            module = self.builder.applied(planned, recipe)
            if self.quantized:
                grids.check_grids(module)
                self.dump("quantize", module.as_text)
            built, is_least = self.builder(module, recipe)
            self.traded = searching.traded(built) if searching else None
            self.dump("place", lambda: module.as_text(built.refusals))
            self.dump_regions(built)
        with self.stage("package"):
            methods, facts = built.packaged(options), self.facts(built)
            for each, method in zip(facts, methods, strict=False):
                each.is_least_sram, each.weights_sha256 = is_least, record.hash_of_weights(method)
            if options.verify and not self.is_trial:
                for each, setting in zip(facts, limits.best_settings(built, options, self.report_with), strict=True):
                    each.best_setting = setting
        tosa = [region.tosa.data for region in built.regions]
        if options.verify:
            with self.stage("verify"):
                written = reader.read(writer.write(methods))
                found, vectors = verify.verify(
                    written, tosa, exported, module, samples, options.verify_samples, options.counter
                )
                for each, accuracy in zip(facts, found, strict=True):
                    each.accuracy = accuracy
        data, report = self.finish(built, methods, facts)
        if options.verify and not self.is_trial:
            if self.quantized and not searching and (options.explain_error or not report.is_sound):
                with self.stage("advise"):
                    tried = advice.try_remedies(report, options, lambda other: self.trial(exported, samples, other))
                for known, shown, remedies in zip(facts, report.methods, tried, strict=True):
                    known.advice = shown.advice = remedies
            faults = [
                *(() if searching else advice.poor_outputs(report, options)),
                *advice.faulty_parts(report, options),
            ]
            if faults or options.explain_error:
                self.warnings += faults
                data, report = self.finish(built, methods, facts)
        report.search = searching.summary if searching else None
        return Result(data, report, tosa, vectors, searching.plan_file if searching else None)

    def trial(self, exported: Exported, samples: SampleSets, options: Options) -> Report:
        """What the user would get from these options."""
        quiet = replace(
            options, explain_error=False, intermediates=None, progress=Options.progress, counter=Options.counter
        )
        run = _Run(quiet, self.stack, is_trial=True)
        module = run.simplified(exported, run.decomposed(exported)[0], samples)
        return run.program(exported, run.planned(module, samples), samples).report

    def facts(self, built: Build) -> list[Facts]:
        facts = [describe(*pair, self.options) for pair in zip(built.module.methods, built.placements, strict=True)]
        for each, repeated in zip(facts, repeats.repeated_weights(built.placements, self.weights), strict=True):
            each.repeated_weights = repeated
        facts[0].layer_errors = self.layer_errors
        return facts

    def report_of(self, built: Build) -> Report:
        return self.finish(built, built.packaged(self.options), self.facts(built))[1]

    def report_with(self, built: Build, options: Options) -> Report:
        return _Run(options, self.stack, is_trial=True).report_of(built)

    def finish(self, built: Build, methods: Sequence[Method], facts: list[Facts]) -> tuple[bytes, Report]:
        options = self.options
        known = record.Record(
            record.VERSION,
            options.resolved_target.name,
            "float32" if not self.quantized else "int16" if options.int16 else "int8",
            options.core.family
            if options.core and (options.resolved_target.core or any(each.on_cmsis for each in built.placements))
            else None,
            system_of(built.vela) if built.vela else None,
            {"armc": VERSION, "vela": metadata.version("ethos-u-vela"), "executorch": metadata.version("executorch")},
            facts,
            list(dict.fromkeys(self.warnings)),
            self.traded,
        )
        data = writer.write(
            methods if options.strip else [*methods, constant_method(record.METHOD, record.encode(known))]
        )
        report = report_of(data, known=known)
        report.firmware = footprint(data, report)
        return data, report

    def dump(self, stage: str, text: Callable[[], str]) -> None:
        if self.options.intermediates:
            self.dumps[f"{len(self.dumps)}-{stage}.txt"] = text().encode()

    def dump_regions(self, built: Build) -> None:
        for index, region in enumerate(built.regions if self.options.intermediates else ()):
            self.dumps[f"delegate-{index}.tosa"] = region.tosa.data
            self.dumps[f"delegate-{index}.txt"] = dialect.as_text(region.graph).encode()
            if region.compiled and (vela := region.compiled.vela):
                rows: list[Any] = vela.tables.get("perf", [])
                table = "".join(",".join(row) + "\n" for row in (*rows[:1], *(row.values() for row in rows)))
                self.dumps[f"delegate-{index}.vela.bin"] = bytes(region.compiled.delegate.blob)
                self.dumps[f"delegate-{index}.vela.csv"] = table.encode()

    def write_intermediates(self) -> None:
        """After a failure too: that is when they are wanted most."""
        if not self.options.intermediates:
            return
        folder = Path(self.options.intermediates)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if any(name.endswith("-place.txt") for name in self.dumps):
                for stale in folder.glob("delegate-[0-9]*.*"):
                    stale.unlink(missing_ok=True)
        except OSError as error:
            raise ArmcError(f"cannot write to {folder}: {error.strerror}") from error
        files.write_whole({folder / name: data for name, data in self.dumps.items()})

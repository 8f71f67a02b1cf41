"""Chains the stages."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from armc import native
from armc.backends.delegates import find_converter
from armc.backends.package import constant_method, package, parameter_methods
from armc.backends.place import Placement, lowering_for, place
from armc.core import files
from armc.core.errors import ArmcError, InternalError, first_line
from armc.core.version import VERSION
from armc.frontend import edges
from armc.frontend.decompose import decompose
from armc.frontend.export import Exported, export
from armc.frontend.model import Model
from armc.frontend.sample_sets import SampleSets, read_sample_sets
from armc.ir.module import Network
from armc.options import Options
from armc.pipeline import checks, diagnose, verify
from armc.pipeline.describe import describe
from armc.pte import reader, writer
from armc.pte.bundle import TestVectors
from armc.pte.program import Method
from armc.quantization.planning import keep_float, quantize
from armc.report import record
from armc.report.model import Facts, LayerError, Report
from armc.report.reading import report_of, system_of
from armc.rewrites.simplify import simplify
from armc.search.fit import Schedule, fit_sram
from armc.tosa import dialect

_PRODUCTS_FOR_TWO_THREADS = 100_000_000


class Result(NamedTuple):
    data: bytes
    report: Report
    tosa: list[bytes]
    test_vectors: TestVectors


def compile_model(model: Model, options: Options, note: Callable[[str], None] = lambda message: None) -> Result:
    """`note` hears of what concerns this run and not the program, and so stays out of its record."""
    if options.resolved_target.backend == "VgfBackend":
        find_converter()
    with native.helpers(), contextlib.ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # a DataLoader that shuffles then does so the same way each time
        # Float sums depend on the number of threads, so the model sets it and not the machine.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        run = _Run(options, stack, note)
        stack.callback(run.write_intermediates)
        exported, network, samples = run.in_float(model)
        if sum(map(verify.products, network.graph.nodes())) > _PRODUCTS_FOR_TWO_THREADS:
            torch.set_num_threads(2)
        layer_errors = run.quantized_graph(network, samples)
        return run.program(exported, network, samples, layer_errors)


class _Run:
    def __init__(self, options: Options, stack: contextlib.ExitStack, note: Callable[[str], None]) -> None:
        self.options, self.stack, self.note = options, stack, note
        self.quantized, self.sample_count = options.quantized, 0
        self.warnings: list[str] = []
        self.dumps: dict[str, bytes] = {}

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self.options.progress(name)
        try:
            yield
        except (ArmcError, OSError, MemoryError):
            raise
        except Exception as error:
            raise InternalError(name, f"{type(error).__name__}: {first_line(error)}") from error

    def in_float(self, model: Model) -> tuple[Exported, Network, SampleSets]:
        options = self.options
        with self.stage("export"):
            exported = export(model)
            self.dump("export", lambda: str(exported.program.graph))
        if exported.is_quantized:
            self.quantized = options.resolved_target.has_int
        else:
            options.require_quantization()
        with self.stage("decompose"):
            network = decompose(exported, options, quantized=self.quantized, warn=self.warnings.append)
            slots = edges.shape_edges(network, options, quantized=self.quantized)
            self.dump("decompose", network.as_text)
        with self.stage("samples"):
            samples = read_sample_sets(model, slots, self.stack, self.note)
        if self.quantized and samples.has_examples_only and not exported.is_quantized:
            made_up = "" if model.has_real_examples else ", which are made up"
            self.warnings.append(
                f"calibrated on the example inputs alone{made_up}: give real samples with --calibration"
            )
        with self.stage("simplify"):
            simplify(network, options.resolved_target, quantized=self.quantized)
            self.dump("simplify", network.as_text)
            checks.float_results_are_kept(exported, network, samples.calibration)
        self.sample_count = min(options.verify_samples or verify.affordable_samples(network), len(samples.tests))
        return exported, network, samples

    def quantized_graph(self, network: Network, samples: SampleSets) -> list[LayerError]:
        options, layer_errors = self.options, []
        with self.stage("quantize"):
            if not self.quantized:
                keep_float(network, samples.calibration)
                return []
            layers = quantize(network, samples.calibration, options)
            unseen = samples.tests if samples.source == "test" and options.verify else None
            self.warnings += diagnose.range_warnings(network, unseen, self.sample_count)
        if options.explain_error:
            with self.stage("explain"):
                layer_errors = diagnose.layer_errors(
                    network, layers, samples.tests, self.sample_count, options.resolved_target
                )
        for node, rounded in layers.items():
            node.op = rounded
        edges.store_codes(network, fold_state=options.fold_quantize)
        self.dump("quantize", network.as_text)
        return layer_errors

    def program(
        self, exported: Exported, network: Network, samples: SampleSets, layer_errors: list[LayerError]
    ) -> Result:
        options, vectors = self.options, TestVectors([], 0)

        def packaged(schedule: Schedule) -> tuple[list[Method], Facts]:
            facts = describe(network, schedule.placement, options)
            facts.layer_errors, facts.is_least_sram = layer_errors, schedule.is_least
            return [package(network, schedule.placement, options), *parameter_methods(network)], facts

        with self.stage("lower"):
            schedule = Schedule(place(network.graph, options, lowering_for(options)), options.vela)
            if options.max_sram is not None and options.vela:
                schedule = fit_sram(
                    network.graph, schedule, options, lambda each: self.finish(*packaged(each), each)[1]
                )
            self.dump("place", network.as_text)
            self.dump_regions(schedule.placement)
        with self.stage("package"):
            methods, facts = packaged(schedule)
        tosa = [region.tosa.data for region in schedule.placement.regions]
        if options.verify:
            with self.stage("verify"):
                written = reader.read(writer.write(methods))[0]
                facts.accuracy, vectors = verify.verify(
                    written, tosa, exported, network, samples, options.verify_samples
                )
                self.warnings += diagnose.accuracy_warnings(facts.accuracy, options)
        return Result(*self.finish(methods, facts, schedule), tosa, vectors)

    def finish(self, methods: Sequence[Method], facts: Facts, schedule: Schedule) -> tuple[bytes, Report]:
        options = self.options
        known = record.Record(
            record.VERSION,
            options.resolved_target.name,
            "float32" if not self.quantized else "int16" if options.int16 else "int8",
            options.core.family
            if options.core and (options.resolved_target.core or schedule.placement.on_cmsis)
            else None,
            system_of(schedule.vela) if schedule.vela else None,
            {"armc": VERSION, "vela": metadata.version("ethos-u-vela"), "executorch": metadata.version("executorch")},
            [facts],
            list(dict.fromkeys(self.warnings)),
        )
        data = writer.write(
            methods if options.strip else [*methods, constant_method(record.METHOD, record.encode(known))]
        )
        return data, report_of(data, known=known)

    def dump(self, stage: str, text: Callable[[], str]) -> None:
        if self.options.intermediates:
            self.dumps[f"{len(self.dumps)}-{stage}.txt"] = text().encode()

    def dump_regions(self, placement: Placement) -> None:
        for index, region in enumerate(placement.regions if self.options.intermediates else ()):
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

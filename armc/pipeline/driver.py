"""The order of the stages. Each is a plain function, which a search or a trial of other flags can call again."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from armc import native
from armc.backends.delegates import find_converter
from armc.diagnostics import advice, limits
from armc.facts.report import Gate, Report
from armc.frontend.model import Model
from armc.frontend.sample_sets import SampleSets
from armc.options import Options
from armc.pipeline import tflite_form
from armc.pipeline.assembling import Assembled, assemble, finish, price
from armc.pipeline.choosing import Chosen, GatesOf, choose, clipped_tests
from armc.pipeline.journal import Journal
from armc.pipeline.next_steps import next_steps
from armc.pipeline.placing import choose_with_place
from armc.pipeline.preparing import Prepared, prepare, prepare_again
from armc.pipeline.sample_facts import name_worst_samples, record_sample_facts
from armc.pte import reader, writer
from armc.pte.bundle import TestVectors
from armc.report import tflite_file
from armc.report.gates import Gates
from armc.search.fitting_set import with_unfitted_tests
from armc.verification import branches, verify


class Result(NamedTuple):
    data: bytes
    report: Report
    tosa: list[bytes]
    test_vectors: TestVectors
    plan: str | None
    tflite: bytes | None


def compile_model(model: Model, options: Options, gates: Gates, gates_of: GatesOf) -> Result:
    """The gates only steer the choice of a build: the caller applies them to the result."""
    if options.resolved_target.backend == "VgfBackend":
        find_converter()
    journal = Journal(options)
    with native.helpers(), _reproducible_torch(), contextlib.ExitStack() as cleanup:
        cleanup.callback(journal.write_intermediates, model.remarks.note)
        prepared = prepare(model, options, journal, cleanup)
        chosen, options = choose_with_place(prepared, options, gates, gates_of, journal)
        compile_with = _trials_of(prepared)
        assembled = _package(prepared, chosen, options, journal)
        if options.as_tflite:
            tflite_file.job_in(assembled.methods, assembled.record, strip=True)  # to refuse it before the long stages
        test_vectors, tflite = TestVectors([], 0), None
        if options.verify:
            _find_best_settings(prepared, chosen, assembled, options, journal)
            test_vectors = _verify(prepared, chosen, assembled, options, journal)
            _advise(prepared, chosen, assembled, options, lambda other: compile_with(other, gates), journal)
        assembled.record.warnings = list(dict.fromkeys(journal.warnings))
        data, report = finish(assembled, options)
        if options.as_tflite:
            tflite = tflite_form.written_and_verified(assembled, test_vectors, options, model.remarks.note)
        if replace(gates, strict=False) != Gates():
            with journal.stage("package"):
                judged = copy.deepcopy(report)
                gates_of(judged)
                report.next_steps = next_steps(judged, chosen, options, gates, compile_with)
    report.search = chosen.search
    name_worst_samples(report, prepared)
    if options.follows_a_search and options.verify and not gates.has_floor:
        report.warnings += advice.poor_outputs(report, options)  # outside the record, which no gate may change
    return Result(data, report, _tosa_of(chosen), test_vectors, chosen.plan_file, tflite)


@contextlib.contextmanager
def _reproducible_torch() -> Iterator[None]:
    """Float sums depend on the number of threads, and the order of a DataLoader that shuffles on the seed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            yield
    finally:
        torch.set_num_threads(threads)


def _tosa_of(chosen: Chosen) -> list[bytes]:
    return [region.tosa.data for region in chosen.built.regions]


def _package(prepared: Prepared, chosen: Chosen, options: Options, journal: Journal) -> Assembled:
    with journal.stage("package"):
        assembled = assemble(chosen.built, prepared, options)
    record_sample_facts(assembled.record.methods, prepared)
    assembled.record.traded = chosen.traded
    assembled.record.methods[0].layer_errors = chosen.layer_errors
    assembled.record.methods[0].widened = chosen.widened
    for facts in assembled.record.methods:
        facts.is_least_sram = chosen.is_least_sram
    return assembled


def _find_best_settings(
    prepared: Prepared, chosen: Chosen, assembled: Assembled, options: Options, journal: Journal
) -> None:
    with journal.stage("settings"):
        settings = limits.best_settings(chosen.built, options, lambda built, other: price(built, prepared, other))
    for facts, setting in zip(assembled.record.methods, settings, strict=True):
        facts.best_setting = setting


def _verify(
    prepared: Prepared, chosen: Chosen, assembled: Assembled, options: Options, journal: Journal
) -> TestVectors:
    with journal.stage("verify"):
        written = reader.read(writer.write(assembled.methods))  # so that it judges the bytes that ship
        accuracies, test_vectors = verify.verify(
            written,
            _tosa_of(chosen),
            prepared.source,
            chosen.module,
            _samples_to_verify(prepared, chosen, options),
            options.verify_samples,
            options.counter,
            float_module=prepared.module,
        )
    for facts, accuracy in zip(assembled.record.methods, accuracies, strict=True):
        facts.accuracy = accuracy
    return test_vectors


def _samples_to_verify(prepared: Prepared, chosen: Chosen, options: Options) -> SampleSets:
    """Calibration samples that the weights were fitted on would flatter the program."""
    samples, remarks = prepared.samples, prepared.source.model.remarks
    if options.follows_a_search:
        return with_unfitted_tests(prepared.module, samples, remarks)
    if chosen.unfitted and samples.source != "test":
        remarks.note(
            f"verified on the {len(chosen.unfitted):,} calibration samples that the weights were not fitted on"
        )
        return replace(samples, tests=chosen.unfitted)
    return samples


def _advise(
    prepared: Prepared,
    chosen: Chosen,
    assembled: Assembled,
    options: Options,
    compile_with: Callable[[Options], Report],
    journal: Journal,
) -> None:
    """Warns of what verification found, with the flags that were tried for it."""
    _, report = finish(assembled, options)
    outputs = [output for method in report.methods if method.accuracy for output in method.accuracy.outputs]
    if not all(output.keeps_score for output in outputs):  # labels outrank decibels
        with journal.stage("verify"):
            journal.warnings += clipped_tests(prepared, chosen, options)
    if prepared.quantized and not options.follows_a_search and (options.explain_error or not report.is_sound):
        with journal.stage("advise"):
            tried = advice.try_remedies(report, options, compile_with)
        for facts, method, remedies in zip(assembled.record.methods, report.methods, tried, strict=True):
            facts.advice = method.advice = remedies
    if not options.follows_a_search:
        journal.warnings += advice.poor_outputs(report, options)
    journal.warnings += advice.faulty_parts(report, options)
    for method in report.methods:
        journal.warnings += branches.path_warnings(method)


def _trials_of(prepared: Prepared) -> advice.CompileWith:
    """A warning and a failed gate may both ask for the same trial."""
    reports: dict[str, Report] = {}

    def compile_with(options: Options, gates: Gates) -> Report:
        key = repr((options, gates))
        if key not in reports:
            reports[key] = _trial(prepared, options, gates)
        return reports[key]

    return compile_with


def _trial(prepared: Prepared, options: Options, gates: Gates) -> Report:
    """What the user would get from these options, with the gates applied."""

    def gates_of(report: Report) -> list[Gate]:
        gates.apply(report)
        return report.gates

    options = replace(
        options, explain_error=False, intermediates=None, progress=Options.progress, counter=Options.counter
    )
    journal = Journal(options)
    prepared = prepare_again(prepared, options, journal)
    chosen = choose(prepared, options, gates, gates_of, journal)
    assembled = _package(prepared, chosen, options, journal)
    _verify(prepared, chosen, assembled, options, journal)
    _, report = finish(assembled, options)
    gates.apply(report)
    return report

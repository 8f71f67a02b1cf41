"""What the samples tell of the program: how files are read for its inputs, and the names of its classes."""

from collections.abc import Sequence
from dataclasses import replace

from armc.data.tasks import TopOne
from armc.facts.inputs import FileReading
from armc.facts.report import Facts, Report
from armc.frontend.scorer import scorer_for
from armc.pipeline.preparing import Prepared


def record_sample_facts(methods: Sequence[Facts], prepared: Prepared) -> None:
    samples, module = prepared.samples, prepared.module
    without_metric = replace(prepared.source.model, metric=None)
    for facts, method in zip(methods, module.methods, strict=True):
        for port in facts.inputs:
            reading = samples.readings.get((method.name, port.name))
            port.files = None if reading == FileReading() else reading
        for named in (each for each in (samples.tests, samples.calibration) if each.classes):
            task = scorer_for(without_metric, module, method, named, are_tests=False).task
            if isinstance(task, TopOne) and task.classes == len(task.names):
                facts.outputs[task.output].classes = list(task.names)
                break


def name_worst_samples(report: Report, prepared: Prepared) -> None:
    """Once the program is written, since the user's paths must stay out of it."""
    for method in report.methods:
        for sample in method.accuracy.worst_samples if method.accuracy else ():
            sample.file = prepared.samples.tests.files[sample.number]

"""Turns the float model's outputs and the program's into the report's figures and verdicts."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from armc.data.parts import RUINED_DB, Parts
from armc.data.scores import decibels
from armc.data.tasks import Outcome, TopOne
from armc.facts.accuracy import POOR_DB, Accuracy, OutputAccuracy, TaskScore, WorstSample
from armc.frontend.model import Model
from armc.frontend.sample_sets import SampleSets
from armc.frontend.scorer import scorer_for
from armc.ir.module import Method, Module
from armc.verification.chosen_rows import find_chosen_rows

_WORST_SAMPLES = 5
_MANY_LABELS = 100  # fewer can all be easy ones, so they do not vouch for an output that is ruined by its decibels


class Judge:
    """Of one method. It takes one sample at a time, so memory does not grow with their number."""

    def __init__(self, model: Model, module: Module, method: Method, samples: SampleSets) -> None:
        self.model, self.ports, self.samples = model, method.outputs, samples
        self.own_tests = samples.tests.of(method.name)
        self.available = len(self.own_tests.past(module.warm_up_calls))
        self.scorer = scorer_for(model, module, method, samples.tests, are_tests=samples.source == "test")
        self.parts = [Parts(axis) for axis in self.scorer.class_axes]
        self.chosen_rows = find_chosen_rows(method)
        self.numbers: list[int] = []
        self.branches_taken: list[Sequence[bool]] = []
        self.of_float_model: list[Any] = []  # what the task keeps of each sample
        self.of_program: list[Any] = []

    def add(self, expected: list[Tensor], actual: list[Tensor], number: int, label: Any) -> None:
        expected = [port.in_model_layout(x) for port, x in zip(self.ports, expected, strict=True)]
        actual = [port.in_model_layout(x) for port, x in zip(self.ports, actual, strict=True)]
        self.numbers.append(number)
        if self.scorer.task and self.ports:
            self.of_float_model.append(self.scorer.task.keep(list(expected), label))
            self.of_program.append(self.scorer.task.keep(list(actual), label))
        for rows in self.chosen_rows:
            rows.align(expected, actual)
        for parts, wanted, found in zip(self.parts, expected, actual, strict=True):
            parts.add(wanted, found)

    def accuracy(self, astray_by_branch: list[int]) -> Accuracy:
        outputs = [self._output(index) for index in range(len(self.ports))]
        by_branch = [sum(taken) for taken in zip(*self.branches_taken, strict=True)]
        accuracy = Accuracy(len(self.numbers), self.available, self.samples.source, outputs, None, by_branch)
        accuracy.samples_astray_by_branch = astray_by_branch
        if not self.ports:
            return accuracy
        task = self.scorer.task
        if task:
            scored = task.outputs_read(self.of_float_model)
            outcome = task.compare(self.of_float_model, self.of_program)
            accuracy.task = outcome.score
            for index in scored:
                _let_labels_decide(outputs[index], outcome)
        self._remark_on_labels(accuracy.task)
        accuracy.worst_samples = self._worst_samples()
        return accuracy

    def _output(self, index: int) -> OutputAccuracy:
        parts = self.parts[index]
        found = OutputAccuracy(self.ports[index].name, parts.snr_db, parts.largest, parts.agreement)
        found.class_axis, found.holds_integers = parts.class_axis, not parts.is_float
        found.centred_snr_db, found.median_sample_snr_db = parts.centred_snr_db, parts.median_sample_snr_db
        if parts.worst_sample:
            found.worst_sample_snr_db, place = parts.worst_sample
            found.worst_sample = self.numbers[place]
        if parts.worst_channel:
            found.worst_channel_snr_db, found.worst_channel = parts.worst_channel
        rows = next((each for each in self.chosen_rows if index in each.axes), None)
        if rows:
            found.top1_agreement = found.class_axis = None
            found.rows_in_common = rows.common / rows.rows
        elif parts.snr_db >= POOR_DB:
            found.ruined = parts.ruin(self.numbers)
        return found

    def _remark_on_labels(self, score: TaskScore | None) -> None:
        model, are_tests = self.model, self.samples.source == "test"
        are_named = (model.test_labels if are_tests else model.calibration_labels) is not None
        for warning in self.scorer.warnings:
            model.remarks.warn(warning)
        if score and score.is_at_chance:
            # The subfolders of calibration samples need not be classes.
            say = model.remarks.note if self.own_tests.classes and not are_tests else model.remarks.warn
            shown = f"{score.float_model:.1%}" if score.metric == "top-1" else f"{score.float_model:.4g}"
            say(
                f"the float model is no better than chance, with a {score.metric} of {shown}. Are its "
                "weights loaded, the labels in the samples' order, and the samples scaled as in training?"
            )
        elif not score and model.metric:
            model.remarks.warn(f"Metric is not used: {self.scorer.why_no_task}")
        elif not score and any(label is not None for label in self.own_tests.labels):
            say = model.remarks.warn if are_named else model.remarks.note
            say(f"there is no top-1: {self.scorer.why_no_task}. For another score, define Metric(outputs, labels).")

    def _worst_samples(self) -> list[WorstSample]:
        """Those that only the program gets wrong come first, and then those with the most error."""
        samples, task = [], self.scorer.task
        for at, number in enumerate(self.numbers):
            ratios = [decibels(*parts.samples[at]) for parts in self.parts if parts.samples[at][0]]
            if not ratios:
                continue
            sample = WorstSample(number, min(ratios))
            if isinstance(task, TopOne) and self.of_program[at].total() == 1:
                ((label, by_float_model),), ((_, by_program),) = self.of_float_model[at], self.of_program[at]
                sample.label, sample.float_model, sample.program = map(
                    task.name_of, (label, by_float_model, by_program)
                )
            samples.append(sample)
        return sorted(samples, key=lambda each: (not each.is_lost, each.snr_db))[:_WORST_SAMPLES]


def _let_labels_decide(output: OutputAccuracy, outcome: Outcome) -> None:
    if outcome.is_kept and outcome.labels < _MANY_LABELS and output.snr_db < RUINED_DB:
        return
    output.keeps_score = outcome.is_kept
    if outcome.is_kept:
        output.ruined = None

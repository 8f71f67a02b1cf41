"""Scores of a model's outputs against labels: top-1, or the user's own Metric."""

import contextlib
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from armc.core.errors import ArmcError
from armc.core.sources import user_code
from armc.data.scores import Outputs
from armc.data.slots import describe
from armc.facts.accuracy import ClassScore, TaskScore

_IGNORED = -100  # the label that torch's losses pass over
_SHUFFLES = 5
_MOST_LEFT_OUT = 64  # samples. Among more, no single one decides a Metric's verdict
_FEWEST_LABELS = 16  # that can vouch for a program, or show that a Metric is at chance
_MOST_CLASSES = 100  # that the report lists, since its record takes flash
# Shares of the float model's lead over chance. Between the two, the labels leave the verdict to the decibels.
_HARMLESS_LOSS, _HARMFUL_LOSS = 0.03, 0.1

Answers = Counter[tuple[int, int]]  # how often each label got each class


class Unscorable(Exception):
    """The labels are not classes of any output."""


@dataclass(frozen=True)
class Outcome:
    score: TaskScore
    is_kept: bool | None  # whether the program does the float model's job, if the labels can tell
    labels: int


class Task:
    """A score where higher is better, as a share of 1."""

    def keep(self, outputs: Outputs, label: Any) -> Any:
        """As much of one sample as the score needs."""
        raise NotImplementedError

    def total(self, kept: Sequence[Any]) -> float:
        raise NotImplementedError

    def outputs_read(self, kept: Sequence[Any]) -> set[int]:
        """Those that the score depends on."""
        raise NotImplementedError

    def compare(self, of_float_model: Sequence[Any], of_program: Sequence[Any]) -> Outcome:
        raise NotImplementedError


def _is_kept(score: TaskScore, labels: int, luck: float = 0, least_step: float = 0) -> bool | None:
    """`luck` is the drop that other samples might not show, and `least_step` that of one wrong answer."""
    if score.chance is None or score.is_at_chance or score.float_model <= score.chance:
        return None
    lead, drop = score.float_model - score.chance, score.float_model - score.program
    if score.metric == "Metric":  # one such as an overlap is high by chance alone, and falls a little in any build
        lead = max(lead, score.float_model)
    if drop > max(_HARMFUL_LOSS * lead, luck):
        return False
    if labels >= _FEWEST_LABELS and drop <= max(_HARMLESS_LOSS * lead, least_step):
        return True
    return None


@dataclass(frozen=True)
class TopOne(Task):
    output: int
    axis: int | None  # None if the output has one value for each label
    classes: int | None  # None if the output is the class itself
    threshold: float | None = None  # over which that one value means class 1
    names: Sequence[str] = ()

    @staticmethod
    def fitting(
        examples: Outputs, axes: Sequence[Sequence[int]], labels: Sequence[Any], more: Callable[[], Iterable[Outputs]]
    ) -> "TopOne":
        """For the first output of which the labels can be classes, along one of its `axes`. Raises Unscorable.

        `more` gives the outputs for some other samples.
        """
        if not all(isinstance(each, Tensor) and each.numel() for each in labels):
            raise Unscorable("the labels are not numbers")
        if any(each.is_floating_point() and not torch.equal(each, each.round()) for each in labels):
            raise Unscorable("the labels are not whole numbers")
        if all(bool((each == _IGNORED).all()) for each in labels):
            raise Unscorable(f"every label is {_IGNORED}, which is left out")
        low = min(int(each.masked_fill(each == _IGNORED, 0).min()) for each in labels)
        high, count = max(int(each.max()) for each in labels), max(each.numel() for each in labels)
        reason = f"no output has classes for labels of the shape and type {describe(labels[0].shape, labels[0].dtype)}"
        for index, output in enumerate(examples):
            if not output.is_floating_point() and output.numel() == count:
                return TopOne(index, None, None)
            for axis in axes[index]:
                classes = output.shape[axis]
                rows = output.numel() // classes
                is_short_batch = len(labels) == 1 and axis > 0 and count < rows == len(output)
                if rows == count or is_short_batch:
                    if low >= 0 and high < classes:
                        return TopOne(index, axis, classes)
                    reason = f"the labels run from {low} to {high}, and the classes from 0 to {classes - 1}"
        for index, output in enumerate(examples):
            if output.numel() == count and low >= 0 and high <= 1:
                threshold = _threshold(torch.stack([outputs[index] for outputs in more()]))
                if threshold is not None:
                    return TopOne(index, None, 2, threshold)
        raise Unscorable(reason)

    def keep(self, outputs: Outputs, label: Tensor) -> Answers:
        output, label = outputs[self.output], label.flatten().long()
        if self.axis is not None:
            output = output.argmax(self.axis)
        elif self.threshold is not None:
            output = output > self.threshold
        pairs = torch.stack([label, output.flatten()[: len(label)].long()], 1)[label != _IGNORED]
        return Counter(map(tuple, pairs.tolist()))

    def total(self, kept: Sequence[Answers]) -> float:
        return sum(map(_right, kept)) / max(sum(answers.total() for answers in kept), 1)

    def outputs_read(self, kept: Sequence[Answers]) -> set[int]:
        return {self.output}

    def compare(self, of_float_model: Sequence[Answers], of_program: Sequence[Answers]) -> Outcome:
        before, after = _summed(of_float_model), _summed(of_program)
        score = TaskScore("top-1", self.total(of_float_model), self.total(of_program))
        if not before:
            return Outcome(score, None, 0)
        score.chance, error = self._chance(before)
        lead = score.float_model - score.chance
        # A few samples prove little, so a model that is clearly right on them gets the benefit of the doubt.
        score.is_at_chance = score.float_model < 1 and lead <= min(3 * error, (1 - score.chance) / 4) + 1e-9
        score.classes = self._class_scores(before, after)
        changes = [_right(old) - _right(new) for old, new in zip(of_float_model, of_program, strict=True)]
        labels = before.total()
        luck = 2 * math.hypot(*changes) / labels
        return Outcome(score, _is_kept(score, labels, luck, least_step=1.001 / labels), labels)

    def _chance(self, answers: Answers) -> tuple[float, float]:
        """The top-1 of these answers with the labels shuffled, and its standard error, as for Cohen's kappa."""
        count = answers.total()
        labels, picks = defaultdict[int, float](float), defaultdict[int, float](float)
        for (label, pick), times in answers.items():
            labels[label] += times / count
            picks[pick] += times / count
        if len(labels) == 1:  # shuffling changes nothing, so chance is a guess
            chance = 1 / (self.classes or max(len(picks), 2))
            return chance, math.sqrt(chance * (1 - chance) / count)
        chance = sum(share * picks[label] for label, share in labels.items())
        overlap = sum(share * picks[label] * (share + picks[label]) for label, share in labels.items())
        return chance, math.sqrt(max(chance + chance**2 - overlap, 0) / count)

    def name_of(self, number: int) -> str:
        return self.names[number] if 0 <= number < len(self.names) else str(number)

    def _class_scores(self, before: Answers, after: Answers) -> list[ClassScore]:
        labels = sorted({label for label, _ in after})
        if len(labels) > _MOST_CLASSES:
            return []
        scores = {
            label: ClassScore(self.name_of(label), 0, before[label, label], after[label, label]) for label in labels
        }
        for (label, pick), times in sorted(after.items()):
            scores[label].samples += times
            if pick != label:
                scores[label].taken_for[self.name_of(pick)] = times
        return list(scores.values())


def _right(answers: Answers) -> int:
    return sum(times for (label, pick), times in answers.items() if label == pick)


def _summed(kept: Sequence[Answers]) -> Answers:
    total = Answers()
    for answers in kept:
        total.update(answers)
    return total


def _threshold(values: Tensor) -> float | None:
    """Of a probability or a logit. Values that all lie on one side of it are rather a score of some other kind."""
    low, high = float(values.min()), float(values.max())
    threshold = 0.5 if low >= 0 and high <= 1 else 0.0
    return threshold if low < threshold < high else None


Kept = tuple[Outputs, Any]


def _finely_rounded(output: Tensor) -> Tensor:
    """To about 70 dB."""
    step = float(output.std(correction=0)) / 1024 if output.is_floating_point() else 0
    return (output / step).round() * step if 0 < step < math.inf else output


@dataclass(frozen=True)
class OwnMetric(Task):
    """The user's function of all the outputs and all the labels, each joined along the batch axis."""

    function: Callable[[Any, Any], Any]
    output_names: Sequence[str]
    folder: Path | None = None

    def keep(self, outputs: Outputs, label: Any) -> Kept:
        return outputs, label

    def total(self, kept: Sequence[Kept]) -> float:
        calls, given = zip(*kept, strict=True)
        columns = [torch.cat(list(map(torch.atleast_1d, column))) for column in zip(*calls, strict=True)]
        labels = _joined(given, len(columns[0]) // len(calls))
        if isinstance(labels, Tensor) and len(given) < len(labels) < len(columns[0]):  # the last batch was filled up
            columns = [column[: len(labels)] for column in columns]
        outputs: Any = dict(zip(self.output_names, columns, strict=True))
        if all(name == f"output_{at}" for at, name in enumerate(outputs)):
            outputs = columns[0] if len(columns) == 1 else tuple(columns)
        with user_code("Metric raised", self.folder):
            result = self.function(outputs, labels)
        try:
            score = float(result)
        except (TypeError, ValueError, RuntimeError):
            score = math.nan
        if not math.isfinite(score):
            raise ArmcError(f"Metric must give one finite number for all the samples, and gave {str(result)[:60]}")
        return score

    def _shuffled(self, kept: Sequence[Kept], moved: Iterable[int], seed: int) -> float | None:
        """The score if some of each sample's outputs were another sample's."""
        order, moved = np.random.default_rng(seed).permutation(len(kept)), set(moved)
        mixed = []
        for (own, label), other in zip(kept, order, strict=True):
            mixed.append(([kept[other][0][at] if at in moved else x for at, x in enumerate(own)], label))
        try:
            return self.total(mixed)
        except ArmcError:  # a Metric need not make sense of such pairs
            return None

    def outputs_read(self, kept: Sequence[Kept]) -> set[int]:
        if len(self.output_names) == 1:
            return {0}
        score = self.total(kept)
        return {at for at in range(len(self.output_names)) if self._shuffled(kept, [at], 0) != score}

    def compare(self, of_float_model: Sequence[Kept], of_program: Sequence[Kept]) -> Outcome:
        tries = (self._shuffled(of_float_model, range(len(self.output_names)), seed) for seed in range(_SHUFFLES))
        by_chance = [each for each in tries if each is not None]
        score = TaskScore("Metric", self.total(of_float_model), self.total(of_program))
        labels = len(of_program)
        # One that the shuffles do not move may be no function of the labels at all.
        if any(not math.isclose(each, score.float_model, rel_tol=1e-5) for each in by_chance):
            score.chance = statistics.mean(by_chance)
            lead = score.float_model - score.chance
            score.is_at_chance = labels >= _FEWEST_LABELS and lead <= 2 * statistics.pstdev(by_chance)
        is_kept = _is_kept(score, labels)
        if not is_kept and score.chance is not None and 1 < labels <= _MOST_LEFT_OUT:
            of_one_sample = score.drop / 100 - self._least_drop_without_one(of_float_model, of_program)
            is_kept = _is_kept(replace(score, program=score.program + of_one_sample), labels)
        if is_kept is False and self._wants_exact_outputs(of_float_model, score):
            is_kept = None
        return Outcome(score, is_kept, labels)

    def _wants_exact_outputs(self, of_float_model: Sequence[Kept], score: TaskScore) -> bool:
        """Such as decibels against the float model's own answers: no integer build would keep that score."""
        rounded = [(list(map(_finely_rounded, outputs)), label) for outputs, label in of_float_model]
        return _is_kept(replace(score, program=self.total(rounded)), len(rounded)) is False

    def _least_drop_without_one(self, before: Sequence[Kept], after: Sequence[Kept]) -> float:
        """One sample at a threshold of the Metric's own tips over in any build, and among few it weighs much."""
        drops = [self.total(before) - self.total(after)]
        for at in range(len(before)):
            with contextlib.suppress(ArmcError):  # such as an area under a curve, left with one class
                drops.append(
                    self.total([*before[:at], *before[at + 1 :]]) - self.total([*after[:at], *after[at + 1 :]])
                )
        return min(drops)


def _joined(labels: Sequence[Any], batch: int) -> Tensor | list[Any]:
    if not all(isinstance(each, Tensor) for each in labels):
        return list(labels)
    is_batched = labels[0].shape[:1] == (batch,) and all(each.dim() and len(each) <= batch for each in labels)
    rows = labels if is_batched else [each[None] for each in labels]
    return torch.cat(list(rows)) if len({each.shape[1:] for each in rows}) == 1 else list(labels)

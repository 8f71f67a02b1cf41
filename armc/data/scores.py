"""Scores of a model's outputs: against labels, and against the outputs of another model.

`Outputs` are those of one call, in the model's own layout. Each function reads its iterables once.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from armc.core.errors import ArmcError
from armc.core.sources import user_code
from armc.data.slots import describe

Outputs = Sequence[Tensor]
EXACT_DB = 200.0
_IGNORED = -100  # the label that torch's losses pass over


def decibels(signal: float, noise: float) -> float:
    ratio = 10 * math.log10(max(signal, 1e-30) / noise) if noise else EXACT_DB
    return round(min(max(ratio, -EXACT_DB), EXACT_DB), 2)


def class_axis(shape: Sequence[int]) -> int | None:
    """Maps have their classes after the batch, and anything else last."""
    longer = [axis for axis, size in enumerate(shape) if size > 1 and (axis or len(shape) == 1)]
    return None if not longer else 1 if len(shape) > 3 and 1 in longer else longer[-1]


class Error:
    """Of one output, over any number of samples."""

    def __init__(self, axis: int | None = None) -> None:
        self.axis = axis  # of the classes, if the shape alone would mislead
        self.signal = self.noise = self.largest = 0.0
        self.rows = self.agreeing = 0

    def add(self, expected: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the signal and the error, both finite."""
        axis = class_axis(expected.shape) if self.axis is None else self.axis
        if not expected.is_floating_point() or axis is not None:
            picks = [x.argmax(axis) if expected.is_floating_point() else x for x in (expected, actual)]
            self.rows += picks[0].numel()
            self.agreeing += int((picks[0] == picks[1]).sum())
        expected, actual = expected.detach().double(), actual.double()
        same = (expected == actual) | (expected.isnan() & actual.isnan())
        signal, error = expected.nan_to_num(0, 0, 0), (expected - actual).masked_fill(same, 0)
        error = error.nan_to_num(1e30, 1e30, 1e30).abs()
        self.signal += float(signal.square().sum())
        self.noise += float(error.square().sum())
        self.largest = max(self.largest, float(error.max()) if error.numel() else 0)
        return signal, error

    @property
    def snr_db(self) -> float:
        return decibels(self.signal, self.noise)

    @property
    def agreement(self) -> float | None:
        return self.agreeing / self.rows if self.rows else None


def errors(expected: Iterable[Outputs], actual: Iterable[Outputs]) -> list[Error]:
    found: list[Error] = []
    for wanted, given in zip(expected, actual, strict=True):
        found = found or [Error() for _ in wanted]
        for error, *pair in zip(found, wanted, given, strict=True):
            error.add(*pair)
    return found


def snr_db(expected: Iterable[Outputs], actual: Iterable[Outputs]) -> float:
    """Of the worst output, pooled over the samples."""
    return min((error.snr_db for error in errors(expected, actual)), default=EXACT_DB)


def agreement(expected: Iterable[Outputs], actual: Iterable[Outputs]) -> float | None:
    """How often both pick the same class, for the output where that is rarest."""
    shares = (error.agreement for error in errors(expected, actual))
    return min((share for share in shares if share is not None), default=None)


class Unscorable(Exception):
    """The labels are not classes of any output."""


class Task:
    """A score where higher is better, as a share of 1."""

    name: str

    def keep(self, outputs: Outputs, label: Any) -> Any:
        """As much of one sample as the score needs."""
        raise NotImplementedError

    def total(self, kept: Sequence[Any]) -> float:
        raise NotImplementedError

    def score(self, outputs: Iterable[Outputs], labels: Iterable[Any]) -> float:
        return self.total([self.keep(*pair) for pair in zip(outputs, labels, strict=True)])


@dataclass(frozen=True)
class TopOne(Task):
    output: int
    axis: int | None  # None if the output is the class itself
    name: str = "top-1"

    @staticmethod
    def fitting(examples: Outputs, labels: Sequence[Any]) -> "TopOne":
        """For the first output of which the labels can be classes."""
        if not all(isinstance(each, Tensor) and each.numel() for each in labels):
            raise Unscorable("the labels are not numbers")
        if any(each.is_floating_point() and not torch.equal(each, each.round()) for each in labels):
            raise Unscorable("the labels are not whole numbers")
        low = min(int(each.masked_fill(each == _IGNORED, 0).min()) for each in labels)
        high, count = max(int(each.max()) for each in labels), max(each.numel() for each in labels)
        reason = f"no output has classes for labels of {describe(labels[0].shape, labels[0].dtype)}"
        for index, output in enumerate(examples):
            shape, first = output.shape, class_axis(output.shape)
            if not output.is_floating_point():
                if output.numel() == count:
                    return TopOne(index, None)
                continue
            for axis in [] if first is None else [first, *range(1, len(shape))]:
                rows = output.numel() // shape[axis]
                is_short_batch = len(labels) == 1 and axis > 0 and count < rows == shape[0]
                if shape[axis] > 1 and (rows == count or is_short_batch):
                    if low >= 0 and high < shape[axis]:
                        return TopOne(index, axis)
                    reason = f"the labels run from {low} to {high}, and the classes from 0 to {shape[axis] - 1}"
        raise Unscorable(reason)

    def keep(self, outputs: Outputs, label: Tensor) -> tuple[int, int]:
        output, label = outputs[self.output], label.flatten()
        picks = (output if self.axis is None else output.argmax(self.axis)).flatten()[: len(label)]
        return int((picks == label).sum()), int((label != _IGNORED).sum())

    def total(self, kept: Sequence[tuple[int, int]]) -> float:
        return sum(right for right, _ in kept) / max(sum(count for _, count in kept), 1)


@dataclass(frozen=True)
class OwnMetric(Task):
    """The user's function of all the outputs and all the labels, each joined along the batch axis."""

    function: Callable[[Any, Any], Any]
    output_names: Sequence[str]
    folder: Path | None = None
    name: str = "Metric"

    def keep(self, outputs: Outputs, label: Any) -> tuple[Outputs, Any]:
        return outputs, label

    def total(self, kept: Sequence[tuple[Outputs, Any]]) -> float:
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
            if math.isfinite(score := float(result)):
                return score
        except (TypeError, ValueError, RuntimeError):
            pass
        raise ArmcError(f"Metric must give one finite number for all the samples, and gave {str(result)[:60]}")


def _joined(labels: Sequence[Any], batch: int) -> Tensor | list[Any]:
    if not all(isinstance(each, Tensor) for each in labels):
        return list(labels)
    is_batched = labels[0].shape[:1] == (batch,) and all(each.dim() and len(each) <= batch for each in labels)
    rows = labels if is_batched else [each[None] for each in labels]
    return torch.cat(list(rows)) if len({each.shape[1:] for each in rows}) == 1 else list(labels)

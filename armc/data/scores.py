"""The error of one model's output against another's."""

import math
from collections.abc import Sequence

from torch import Tensor

Outputs = Sequence[Tensor]  # of one call, in the model's own layout
EXACT_DB = 200.0


def decibels(signal: float, noise: float) -> float:
    ratio = 10 * math.log10(max(signal, 1e-30) / noise) if noise else EXACT_DB
    return round(min(max(ratio, -EXACT_DB), EXACT_DB), 2)


def class_axis(shape: Sequence[int]) -> int | None:
    """The likeliest, going by the shape alone: maps have their classes after the batch, and anything else last."""
    longer = [axis for axis, size in enumerate(shape) if size > 1 and (axis or len(shape) == 1)]
    if not longer:
        return None
    return 1 if len(shape) > 3 and 1 in longer else longer[-1]


def signal_and_error(expected: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
    """Both are finite. An infinity or NaN that both tensors have is no error."""
    expected, actual = expected.detach().double(), actual.double()
    same = (expected == actual) | (expected.isnan() & actual.isnan())
    error = (expected - actual).masked_fill(same, 0)
    return expected.nan_to_num(0, 0, 0), error.nan_to_num(1e30, 1e30, 1e30).abs()


class Error:
    """Of one output, over any number of samples."""

    def __init__(self, class_axis: int | None = None) -> None:
        self.class_axis = class_axis
        self.signal = self.noise = self.largest = 0.0
        self.rows = self.agreeing = 0

    def add(self, expected: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the signal and the error."""
        if not expected.is_floating_point():
            self._count(expected == actual)
        elif self.class_axis is not None:
            self._count(expected.argmax(self.class_axis) == actual.argmax(self.class_axis))
        signal, error = signal_and_error(expected, actual)
        self.signal += float(signal.square().sum())
        self.noise += float(error.square().sum())
        self.largest = max(self.largest, float(error.max()) if error.numel() else 0)
        return signal, error

    def _count(self, agrees: Tensor) -> None:
        self.rows += agrees.numel()
        self.agreeing += int(agrees.sum())

    @property
    def snr_db(self) -> float:
        return decibels(self.signal, self.noise)

    @property
    def agreement(self) -> float | None:
        return self.agreeing / self.rows if self.rows else None

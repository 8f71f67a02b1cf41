"""Weights lie in flash in the order in which a tile reads them. One description serves NumPy and the C twin."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Digit:
    """One level of the reading order: it counts `axis // unit % count`."""

    axis: str
    unit: int
    count: int


class WeightOrder:
    def __init__(self, *digits: Digit) -> None:
        """The slowest digit comes first."""
        self._digits = digits

    def _length(self, axis: str) -> int:
        return math.prod(digit.count for digit in self._digits if digit.axis == axis)

    def arranged(self, weights: np.ndarray, *axes: str) -> np.ndarray:
        """`axes` names those of `weights`. Zeros fill what the digits count beyond them."""
        padding = [(0, self._length(axis) - size) for axis, size in zip(axes, weights.shape, strict=True)]
        plain = sorted(
            range(len(self._digits)), key=lambda at: (axes.index(self._digits[at].axis), -self._digits[at].unit)
        )
        split = np.pad(weights, padding).reshape([self._digits[at].count for at in plain])
        return split.transpose(np.argsort(plain)).reshape(-1)

    def index(self) -> str:
        """In C, where variables have the names of the axes."""
        terms: list[str] = []
        stride = 1
        for digit in reversed(self._digits):
            term = digit.axis
            if digit.unit > 1:
                term += f" / {digit.unit}"
            if digit.unit * digit.count < self._length(digit.axis):
                term += f" % {digit.count}"
            if stride > 1:
                term += f" * {stride}"
            if digit.count > 1:
                terms.insert(0, term)
            stride *= digit.count
        return " + ".join(terms) or "0"

"""Fourier transforms and spectrograms as a Cortex-M computes them: each in one kernel, by an FFT.

`rewrites/spectra.py` makes these from `Fourier` and what follows it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from armc.core.errors import AtTheEdge, Refusal
from armc.ir.graph import Op
from armc.ops.fourier import Fourier


class InBlockFloatingPoint(AtTheEdge):
    """The kernel scales each frame by itself, so the plan has nothing to choose for it. It is no fallback."""


@dataclass(frozen=True, eq=False)
class OnFrames(Op):
    transform: Fourier
    hop: int | None  # from one frame of the last axis to the next. None if that axis is one frame

    def refusal(self) -> Refusal | None:
        return InBlockFloatingPoint("it scales each frame by itself")

    def bins_of(self, x: Tensor) -> Tensor:
        return self.transform.evaluate(x.unfold(-1, len(self.transform.window), self.hop) if self.hop else x)


@dataclass(frozen=True, eq=False)
class FastTransform(OnFrames):
    def evaluate(self, x: Tensor) -> Tensor:
        return self.bins_of(x)


@dataclass(frozen=True, eq=False)
class Spectrogram(OnFrames):
    """logarithm(filters @ abs(bins) ** 2), or without the square. Each step but the first may be left out."""

    bins: range
    is_magnitude: bool = False
    filters: Tensor | None = None  # [bands, bins], none of them negative
    logarithm: Callable[[Tensor], Tensor] | None = None  # or any function that is like one for large values

    def evaluate(self, x: Tensor) -> Tensor:
        both, count = self.bins_of(x), self.transform.count
        real, imag = (both[..., first + self.bins.start : first + self.bins.stop] for first in (0, count))
        result = real * real + imag * imag
        if self.is_magnitude:
            result = result.sqrt()
        if self.filters is not None:
            result = F.linear(result, self.filters)
        return self.logarithm(result) if self.logarithm else result

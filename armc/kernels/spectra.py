"""Fourier transforms and spectrograms, by an FFT in fixed point. ExecuTorch has no such kernels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from armc import codegen
from armc.c.code import Code
from armc.codegen import spectra, spectrum_reference
from armc.codegen import spectrum_layers as layers
from armc.codegen.families import FAMILIES
from armc.kernels.call import Kernel
from armc.schedule import Tensor


@dataclass(eq=False)
class _OnFrames(Kernel):
    """A frame starts every `hop` samples of x's last axis. `armc.codegen.spectrum_layers` explains the rest."""

    x: Tensor
    hop: int
    window: Tensor
    points: int
    is_complex: bool
    gain: float
    scratch: Tensor

    @property
    def framing(self) -> layers.Framing:
        length, window = self.x.shape[-1], self.window.values
        return layers.Framing(
            self.x.size // length, length, self.hop, window, self.points, self.x.dtype, self.is_complex
        )

    def generated(self, family: str) -> codegen.Kernel:
        raise NotImplementedError

    def prepare(self, family: str) -> None:
        self.scratch = Tensor("int8", (self.generated(family).scratch_bytes,))

    def instructions(self, family: str) -> int:
        return round(self.generated(family).cost.instructions)

    def write_c(self, c: Code) -> None:
        kernel = self.generated(c.family or "DSP")  # the family changes only its cost
        results = (c.pointer("int8_t", tensor) for tensor in (self.out, self.scratch))
        c.call_generated(kernel, c.pointer("const int8_t", self.x), *results)
        c.spend(kernel.cost)


@dataclass(eq=False)
class Transform(_OnFrames):
    NAME = "armc::fourier_transform.out"

    is_inverse: bool
    has_imaginary_parts: bool
    out: Tensor

    def generated(self, family: str) -> codegen.Kernel:
        return spectra.transform(self._layer, FAMILIES[family])

    def reference(self, read: Callable[[Tensor], np.ndarray]) -> list[np.ndarray]:
        return [spectrum_reference.transform(self._layer, read(self.x))]

    @property
    def _layer(self) -> layers.Transform:
        bins = self.out.shape[-1] // 2 if self.has_imaginary_parts else self.out.shape[-1]
        return layers.Transform(self.framing, bins, self.is_inverse, self.has_imaginary_parts, self.gain)


@dataclass(eq=False)
class Spectrogram(_OnFrames):
    NAME = "armc::spectrogram.out"

    is_magnitude: bool
    bands: Tensor
    weights: Tensor
    knots: Tensor | None  # of its logarithm, if it has one
    first_octave: float
    knot_scale: float
    out: Tensor

    def generated(self, family: str) -> codegen.Kernel:
        return spectra.spectrogram(self._layer, FAMILIES[family])

    def reference(self, read: Callable[[Tensor], np.ndarray]) -> list[np.ndarray]:
        return [spectrum_reference.spectrogram(self._layer, read(self.x))]

    @property
    def _layer(self) -> layers.Spectrogram:
        levels = None
        if self.knots is not None:
            levels = layers.Levels(self.knots.values, self.first_octave, self.out.dtype, self.knot_scale)
        bands, weights = self.bands.values.astype(np.int64), self.weights.values
        return layers.Spectrogram(self.framing, self.is_magnitude, bands, weights, self.gain, levels)

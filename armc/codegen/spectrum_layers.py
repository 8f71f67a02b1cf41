"""Fourier transforms and spectrograms in fixed point, as the generator is asked for them.

Each frame is windowed and shifted to fill 32 bits, less those that the sums will need. Its exponent goes along with it,
so quiet sound is as exact as loud.
"""

import math
from dataclasses import dataclass

import numpy as np

WINDOW_ONE = 2**15 - 1
SUM_BITS = 29  # that no bin of a transform exceeds
DROPPED_BITS = 7  # of a bin before it is squared, so that a filter's sum fits 64 bits
ROOT_BITS = 8  # after the point, of a magnitude
COS_72, COS_144, SIN_72, SIN_144 = 10126, -26510, 31164, 19261  # times 2**15
KNOTS_PER_OCTAVE, LEVEL_FRACTION_BITS = 4, 6

# Functions of a mantissa from 1 to 4, at each sixteenth. Straight lines between these are within 0.02% of them.
_MANTISSAS = np.arange(16, 65) / 16
LOGARITHMS = np.rint(np.log2(_MANTISSAS) * 2**16).astype(np.int64)
ROOTS = np.rint(np.sqrt(_MANTISSAS) * 2**18).astype(np.int64)


@dataclass(frozen=True, eq=False)
class Framing:
    """The input has `signals` rows of `length` samples, and a frame starts every `hop` of them.

    A complex frame has its real parts and then its imaginary ones.
    """

    signals: int
    length: int
    hop: int
    window: np.ndarray  # int16. Zeros follow it, up to `points`
    points: int
    dtype: str  # "int16" or "float32"
    is_complex: bool = False

    @property
    def span(self) -> int:
        return len(self.window) * (2 if self.is_complex else 1)

    @property
    def frames(self) -> int:
        """Of each signal."""
        return (self.length - self.span) // self.hop + 1

    @property
    def sample_bits(self) -> int:
        return SUM_BITS - (self.points - 1).bit_length()

    @property
    def twiddles(self) -> np.ndarray:
        """Minus the cosine and minus the sine of each angle, since int16 holds -1 exactly and +1 does not."""
        angles = 2 * np.pi * np.arange(self.points) / self.points
        turns = np.stack([np.cos(angles), np.sin(angles)], 1)
        return np.asarray(np.rint(-turns * 2**15).clip(max=2**15 - 1), np.int64)


@dataclass(frozen=True, eq=False)
class Transform:
    """For each frame, the first `bins` of its transform as float32: the real parts, and then any imaginary ones."""

    framing: Framing
    bins: int
    is_inverse: bool
    has_imaginary_parts: bool
    gain: float  # the real value of one step of the input times one of the window


@dataclass(frozen=True, eq=False)
class Levels:
    """A function like a logarithm, at even steps of the logarithm of its operand. The first knot serves zero too."""

    knots: np.ndarray  # under 2**21 in size. A code is a knot's value with LEVEL_FRACTION_BITS taken off
    first_octave: float  # the logarithm of the operand at the first knot
    dtype: str  # "int8", "int16" or "float32"
    scale: float = 1.0  # of a knot, for float32


@dataclass(frozen=True, eq=False)
class Spectrogram:
    """For each frame, sums of the powers or magnitudes of its bins: as float32, or else through `levels`."""

    framing: Framing
    is_magnitude: bool
    bands: np.ndarray  # for each, its first bin and its number of bins
    weights: np.ndarray  # uint16, band after band
    gain: float  # the real value of a weight of 1 on a bin that is one step of the input times one of the window
    levels: Levels | None = None

    @property
    def bins(self) -> int:
        return max(int(self.bands.sum(1).max()), 1)

    @property
    def degree(self) -> int:
        return 1 if self.is_magnitude else 2

    @property
    def unit(self) -> float:
        """The real value of a sum of 1, in a frame whose exponent is 0."""
        return self.gain * 2.0 ** (DROPPED_BITS - ROOT_BITS if self.is_magnitude else 2 * DROPPED_BITS)

    @property
    def level_offset(self) -> int:
        """From the logarithm of a sum to the place among the knots, in 65,536ths of an octave."""
        assert self.levels
        return round((math.log2(self.unit) - self.levels.first_octave) * 2**16)


def is_packed(layer: Transform | Spectrogram) -> bool:
    """Whether pairs of real samples pass as complex ones through a transform of half the size."""
    framing = layer.framing
    is_inverse = isinstance(layer, Transform) and layer.is_inverse
    return not (framing.is_complex or is_inverse or framing.points % 2) and layer.bins <= framing.points // 2 + 1


def radices(size: int) -> list[int]:
    found = []
    for radix in (4, 2, *range(3, size + 1, 2)):
        while size % radix == 0:
            found.append(radix)
            size //= radix
    return found

"""The one rule by which accuracy is weighed against cycles, SRAM and flash.

Everything is counted in shares of the plain int8 build's time. Each decibel is worth 4.5% more time. That halves at
32 dB, and is next to nothing at 45. Curing a poor output is worth 35% on top.
"""

import math

from armc.targets import Target
from armc.targets.cost import Cost

_WORTH_OF_A_DECIBEL = 0.045
_WORTH_OF_A_CURE, _DECIBELS_OF_A_CURE = 0.35, 5  # a cure is paid for evenly over the last decibels under `POOR`
_TOLERABLE = 10 ** (-32 / 10)
_SCRATCH_WEIGHT, _FLASH_WEIGHT = 0.3, 0.25
# On a Cortex-M, 16 bits take three to six times as long. At the full price, a poor output would stay poor.
_WEIGHT_OF_INSTRUCTIONS = 0.28
# Added to the build's own figures, since nobody misses a few cycles or bytes of a model that is tiny anyway.
_SMALL = Cost(cycles=50_000, scratch=16_384, flash=65_536)
_LEAST_SRAM_BESIDE_FLASH = 1 / 16  # on a board that holds megabytes of weights, nobody counts kilobytes of scratch

FINE = 10 ** (-30 / 10)  # with less noise than this, nothing is tried
SOUND = 10 ** (-22 / 10)  # with less than this, a model may only get what is nearly free
POOR = 10 ** (-20 / 10)
RUINED = 10 ** (-10 / 10)
_NEARLY_FREE_SHARE = 0.02
_NEARLY_FREE = Cost(cycles=3_000, scratch=1_024, flash=4_096)
_UNSEEN_GROWTH = 0.1  # of the noise, which is 0.4 dB
_UNSEEN = 10 ** (-41 / 10)  # which leaves room for other samples to stay over 40 dB
LEAST_GAIN = 10 ** (1 / 10)  # a smaller one may be luck


def harm(noise: float) -> float:
    return _WORTH_OF_A_DECIBEL * 10 * math.log10(1 + max(noise, 0) / _TOLERABLE)


def measured_harm(noise: float) -> float:
    """`harm`, and more if the output is poor. Not for a forecast, which is too rough to tell that."""
    missing_decibels = 10 * math.log10(max(noise / POOR, 1))
    return harm(noise) + _WORTH_OF_A_CURE * min(missing_decibels / _DECIBELS_OF_A_CURE, 1)


def worth_of_less_noise(noise: float) -> float:
    """The slope of `harm`."""
    return _WORTH_OF_A_DECIBEL * 10 / math.log(10) / (_TOLERABLE + max(noise, 0))


def spare_noise(usual: float, most: float, level: float) -> float:
    """How much more noise nobody would notice. `level` is `NoiseMeter.level`."""
    return max(_UNSEEN_GROWTH * usual, min(_UNSEEN * level, FINE) - most)


def price(plain: Cost, target: Target, cycles: float = 0, scratch: float = 0, flash: float = 0) -> float:
    """Of so many more cycles and bytes than the plain build takes."""
    return (
        (_WEIGHT_OF_INSTRUCTIONS if target.core else 1) * cycles / (plain.cycles + _SMALL.cycles)
        + _SCRATCH_WEIGHT * scratch / max(plain.scratch + _SMALL.scratch, _LEAST_SRAM_BESIDE_FLASH * plain.flash)
        + _FLASH_WEIGHT * flash / (plain.flash + _SMALL.flash)
    )


def price_of(cost: Cost, plain: Cost, target: Target) -> float:
    """On an NPU, each further step is dearer: a build that has grown by half no longer suits the user's board."""
    growth = price(plain, target, *(max(new - old, 0) for new, old in zip(cost, plain, strict=True)))
    return growth if target.core else growth * (1 + growth)


def is_nearly_free(cost: Cost, plain: Cost) -> bool:
    figures = zip(cost, plain, _NEARLY_FREE, strict=True)
    return all(new - old <= max(old * _NEARLY_FREE_SHARE, free) for new, old, free in figures)


def nearly_free_price(plain: Cost, target: Target) -> float:
    return price(plain, target, max(plain.cycles * _NEARLY_FREE_SHARE, _NEARLY_FREE.cycles))


def decibels(noise: float) -> float:
    return round(-10 * math.log10(max(noise, 1e-20)), 1)

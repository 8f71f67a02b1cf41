"""The text of --input-format and --output-format, such as `uint8,nhwc,mean=0.5,std=0.25`."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from armc.core.errors import UsageError, did_you_mean
from armc.core.qparams import SMALLEST_SCALE, QParams

_LARGEST_SCALE = 1e30
_INPUTS_ONLY = ("pixels", "mean", "std", "rate", "columns", "label", "hop")


@dataclass(frozen=True)
class Format:
    """The bytes that firmware exchanges for one input or output, and how files of samples are read for it."""

    dtype: str | None = None
    nhwc: bool | None = None
    pixels: str | None = None  # "bgr" or "rgb565"
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    scale: float | None = None
    zero_point: int | None = None
    rate: int | None = None  # in Hz. Sound files are resampled to it.
    columns: tuple[str, ...] | None = None  # of a CSV file, one for each channel
    label: str | None = None  # the column of labels
    hop: int | None = None  # rows from the start of one window to the next
    classes: int | str | None = None  # the axis of an output that holds classes, or "none"

    @property
    def qparams(self) -> QParams | None:
        return QParams(self.dtype, self.scale, self.zero_point or 0) if self.dtype and self.scale else None

    @property
    def normalises(self) -> bool:
        return self.mean is not None or self.std is not None

    @staticmethod
    def parse(text: str) -> "Format":
        found: dict[str, Any] = {}
        for part in text.lower().split(","):
            name, value = _parse_part(part.strip(), text)
            if found.setdefault(name, value) != value:
                raise UsageError(f"the format {text!r} contradicts itself")
        if "scale" in found:
            found.setdefault("dtype", "int8")
        parsed = Format(**found)
        parsed._check_scale_and_zero_point(text)
        return parsed

    def check_for_input(self) -> None:
        if self.pixels == "rgb565" and (self.dtype not in (None, "uint8") or self.scale or self.nhwc is False):
            raise UsageError("rgb565 is two bytes for each pixel, so it takes no other type, scale or layout")
        if self.classes is not None:
            raise UsageError("classes belongs in --output-format, not in --input-format")

    def check_for_output(self) -> None:
        for name in _INPUTS_ONLY:
            if getattr(self, name) is not None:
                raise UsageError(f"{self.pixels or name} belongs in --input-format, not in --output-format")

    def _check_scale_and_zero_point(self, text: str) -> None:
        qparams = self.qparams
        if not qparams:
            if self.zero_point is not None:
                raise UsageError(f"the format {text!r} has a zero point, and so needs scale= too")
        elif qparams.is_float:
            raise UsageError(f"the format {text!r} has a scale, and so needs int8, uint8 or int16")
        elif qparams.dtype == "int16" and qparams.zero_point:
            raise UsageError(f"the format {text!r} has a zero point, and int16 takes none")
        elif not qparams.limits[0] <= qparams.zero_point <= qparams.limits[1]:
            raise UsageError(f"the zero point of the format {text!r} does not fit {qparams.dtype}")


def _parse_part(part: str, whole: str) -> tuple[str, object]:
    """A field of `Format` and its value."""
    if part in _WORDS:
        return _WORDS[part]
    name, equals, text = (each.strip() for each in part.partition("="))
    field = name.replace("-", "_")
    if field in _SETTINGS:
        return field, _SETTINGS[field](field, text)
    hint = did_you_mean(name + equals, [*_WORDS, *(f"{each}=" for each in _SETTINGS)])
    example = " A format reads uint8,nhwc,mean=0.485:0.456:0.406,std=0.25."
    raise UsageError(f"unknown part {part!r} in the format {whole!r}.{hint or example}")


def _scale(name: str, text: str) -> float:
    """It may be a fraction, such as 1/255."""
    with contextlib.suppress(ValueError, ZeroDivisionError):
        numerator, slash, denominator = text.partition("/")
        scale = float(numerator) / float(denominator) if slash else float(numerator)
        if SMALLEST_SCALE <= scale <= _LARGEST_SCALE:
            return float(np.float32(scale))
    raise UsageError(f"{name}={text} must be a number from {SMALLEST_SCALE:g} to {_LARGEST_SCALE:g}")


def _whole_number(low: int, high: int) -> Callable[[str, str], int]:
    def parse(name: str, text: str) -> int:
        with contextlib.suppress(ValueError):
            if float(text).is_integer() and low <= float(text) <= high:
                return int(float(text))
        raise UsageError(f"{name}={text} must be a whole number from {low} to {high}")

    return parse


def _numbers(name: str, text: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.split(":")))
    except ValueError:
        raise UsageError(f"{name}={text} is not numbers joined by colons, such as {name}=0.5:0.5:0.5") from None
    if not all(map(math.isfinite, numbers)):
        raise UsageError(f"{name}={text} must be finite")
    return numbers


def _mean(name: str, text: str) -> tuple[float, ...]:
    means = _numbers(name, text)
    if max(map(abs, means)) > 1:
        raise UsageError(f"mean={text} is over 1: mean and std are of pixels scaled to 0..1, so divide both by 255")
    return means


def _std(name: str, text: str) -> tuple[float, ...]:
    deviations = _numbers(name, text)
    if min(deviations) <= 0:
        raise UsageError(f"std={text} must be more than zero")
    return deviations


def _column(name: str, text: str) -> str:
    if not text.strip():
        raise UsageError(f"{name}= lacks the name of a column")
    return text.strip()


def _columns(name: str, text: str) -> tuple[str, ...]:
    return tuple(_column(name, each) for each in text.split(":"))


def _class_axis(name: str, text: str) -> int | str:
    return text if text == "none" else _whole_number(-8, 7)(name, text)


_WORDS: dict[str, tuple[str, object]] = {
    "uint8": ("dtype", "uint8"),
    "int8": ("dtype", "int8"),
    "int16": ("dtype", "int16"),
    "float32": ("dtype", "float32"),
    "nhwc": ("nhwc", True),
    "nchw": ("nhwc", False),
    "bgr": ("pixels", "bgr"),
    "rgb565": ("pixels", "rgb565"),
}
_SETTINGS: dict[str, Callable[[str, str], object]] = {
    "mean": _mean,
    "std": _std,
    "scale": _scale,
    "zero_point": _whole_number(-128, 255),
    "rate": _whole_number(1, 400_000),
    "columns": _columns,
    "label": _column,
    "hop": _whole_number(1, 2**28),
    "classes": _class_axis,
}

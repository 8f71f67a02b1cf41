"""Samples that fit the model's inputs, and would still mislead calibration."""

import math
import statistics
from collections.abc import Iterator

import torch

from armc.core.errors import ArmcError
from armc.data import pixels
from armc.data.folders import and_more
from armc.data.samples import Samples
from armc.data.slots import Slot

_WILD = 16  # times the peak of the other samples, which are left with four of their eight bits


def _extremes(samples: Samples) -> list[list[tuple[float, float]]]:
    """For each input, the least and the greatest finite value of each sample."""
    ends = [[x.double().nan_to_num(0, 0, 0).aminmax() for x in sample] for sample in samples]
    return [[(float(low), float(high)) for low, high in column] for column in zip(*ends, strict=True)]


def check_pixel_range(samples: Samples, kind: str) -> Iterator[str]:
    """Against the example input. It may be a mere stand-in, and then a mismatch is only a warning."""
    for index, slot in enumerate(samples.slots):
        if not slot.dtype.is_floating_point or not pixels.is_picture(slot.shape):
            continue
        wanted = pixels.range_of_example(slot)
        if not wanted or slot.example is None:
            continue
        lows, highs = zip(*(map(float, sample[index].aminmax()) for sample in samples), strict=True)
        low, high = min(lows), max(highs)
        if wanted == pixels.BYTES and float(slot.example.max()) > 127 and max(-low, high) < 3:
            remedy = "Drop mean and std from --input-format, since the model scales its pixels itself"
            remedy = remedy if slot.format.normalises else "Multiply them by 255, or give them as uint8 or as pictures"
            raise ArmcError(f"{_mismatch(slot, kind, low, high)}.\n{remedy}.")
        if wanted != pixels.BYTES and low >= 0 and 127 < high < 256:
            remedy = f"Scale them to {pixels.name_of(wanted)}, or give them as uint8 or as pictures."
            if pixels.range_of_real_picture(slot):
                raise ArmcError(f"{_mismatch(slot, kind, low, high)}.\n{remedy}")
            yield f"{_mismatch(slot, kind, low, high)}. {remedy}"


def _mismatch(slot: Slot, kind: str, low: float, high: float) -> str:
    assert slot.example is not None
    example = f"{slot.example.min():.3g} to {slot.example.max():.3g}"
    return f"the {kind} samples of {slot.name} span {low:.3g} to {high:.3g}, and the example input {example}"


def calibration_warnings(samples: Samples) -> Iterator[str]:
    if not samples.slots:
        return
    first = samples[0]
    if len(samples) == 1:
        is_long_recording = any(
            x.numel() >= 2 * math.prod(slot.shape) for x, slot in zip(first, samples.slots, strict=True)
        )
        if not is_long_recording:
            yield "calibrated on one sample alone, so larger ones will be clipped: a few dozen are enough"
        return
    if all(all(map(torch.equal, first, sample)) for sample in samples):
        is_constant = all(x.min() == x.max() for x in first)
        cause = (
            "are the files blank or silent?" if is_constant and samples.files[0] else "is one array reused for each?"
        )
        yield f"all {len(samples):,} calibration samples are equal: {cause}"
        return
    for slot, ends in zip(samples.slots, _extremes(samples), strict=True):
        wild = _wild_sample(slot, ends) if slot.dtype.is_floating_point and not slot.is_mask else None
        if wild:
            yield wild


def _wild_sample(slot: Slot, ends: list[tuple[float, float]]) -> str | None:
    """Speech among silence is loud by degrees. A marker for missing data stands apart from all the rest."""
    peaks = sorted(((max(-low, high), at) for at, (low, high) in enumerate(ends)), reverse=True)
    if len(peaks) < 4 or not statistics.median(peak for peak, _ in peaks):
        return None
    for count in range(1, max(len(peaks) // 10, 1) + 1):
        if peaks[count - 1][0] > _WILD * peaks[count][0]:
            at, others = peaks[0][1], and_more(count - 1)
            return (
                f"calibration sample {at}{others} is wild: its {slot.name} reaches {max(ends[at], key=abs):.6g}, where "
                f"the others stay within {peaks[count][0]:.3g}. It coarsens every scale: mend it or leave it out."
            )
    return None

"""The range on which a model takes its pixels: 0..1, 0..255 or normalised."""

from dataclasses import replace

import torch
from torch import Tensor

from armc.core.formats import Format
from armc.data.slots import Slot

UNIT, BYTES = Format(), Format(std=(1 / 255,))
_USUAL = {
    UNIT: "0..1",
    BYTES: "0..255",
    Format(mean=(0.5,), std=(0.5,)): "-1..1",
    Format(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)): "ImageNet's normalisation",
}
BRIGHT = 16  # no normalised pixel comes near it, and no picture in 0..255 stays under it


def is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) in (3, 4) and bool({shape[-3], shape[-1]} & {1, 3, 4}) and sorted(shape)[-2] > 1


def is_blank(slot: Slot) -> bool:
    """Whether the example says nothing of the range."""
    return slot.example is None or bool(slot.example.min() == slot.example.max())


def range_of_real_picture(slot: Slot) -> Format | None:
    """The usual range in which each value of the example is a whole pixel."""
    if slot.example is None or len(slot.example.unique()) < 4:
        return None
    for usual in _USUAL:
        guess = replace(slot, format=usual)
        if guess.channel_axis >= 0:
            pixels = 255 * (slot.example * guess.per_channel(usual.std, 1) + guess.per_channel(usual.mean, 0))
            if (pixels - pixels.round().clamp(0, 255)).abs().max() < 0.01:
                return usual
    return None


def range_of_example(slot: Slot) -> Format | None:
    if slot.example is None or is_blank(slot):
        return None
    usual = range_of_real_picture(slot)
    if usual:
        return usual
    low, high = map(float, torch.aminmax(slot.example))
    if low >= 0 and high <= 1:
        return UNIT
    return BYTES if low >= 0 and BRIGHT < high < 256 else None


def has_large_range(format: Format) -> bool:
    """Whether its scale is for bytes or 16-bit sound, and not for values near 1."""
    return bool(format.qparams and format.qparams.bounds[1] > BRIGHT)


def known_range(slot: Slot) -> tuple[Format, str] | None:
    """With the words for where it comes from."""
    if slot.files and slot.files.pixel_mean and slot.files.pixel_std:
        recorded = Format(mean=tuple(slot.files.pixel_mean), std=tuple(slot.files.pixel_std))
        same = (usual for usual in _USUAL if (usual.mean or (0,), usual.std or (1,)) == (recorded.mean, recorded.std))
        return next(same, recorded), " as in compiling"
    if slot.format.normalises:
        return Format(mean=slot.format.mean, std=slot.format.std), ""
    if has_large_range(slot.format):
        return BYTES, " like the format's scale"
    found = range_of_real_picture(slot)
    if found:
        return found, " like the example input"
    found = range_of_example(slot)
    if found:
        return found, " like the example input, which is no real picture. Was the model trained on that range?"
    return (UNIT, "") if slot.format.dtype == "uint8" else None


def name_of(pixel_range: Format) -> str:
    return _USUAL.get(pixel_range, "the format's normalisation")


def scaled(pixels: Tensor, slot: Slot, pixel_range: Format) -> Tensor:
    return pixels.float() if pixel_range == BYTES else replace(slot, format=pixel_range).normalised(pixels / 255)


def remedy(slot: Slot) -> str:
    return (
        f"Say how to scale them: compile with --input-format {slot.name}=uint8,mean=...,std=... for normalised pixels, "
        "or with a real picture as the example input."
    )

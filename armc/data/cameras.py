"""Pixels as cameras give them: with blue first, or packed into 16 bits as RGB565 with the low byte first."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from armc.data.slots import ARRAYS, Misfit, Slot

BGR, RGB565 = "bgr", "rgb565"
_LEVELS = torch.tensor([31.0, 63.0, 31.0])  # the largest red, green and blue of RGB565
_STRAY_SHARE, _STRAY_MARGIN = 0.01, 0.05  # resizing may overshoot a pixel's range a little, and here and there


def colour_axis(shape: tuple[int, ...]) -> int | None:
    """Of a picture with three channels, counted from the end."""
    if len(shape) not in (3, 4):
        return None
    return next((axis for axis in (-3, -1) if shape[axis] == 3), None)


def packed(pixels: Tensor) -> Tensor:
    """From red, green and blue in 0..1 along the last axis, to two bytes along it."""
    red, green, blue = (pixels.clamp(0, 1) * _LEVELS).round().int().unbind(-1)
    word = red << 11 | green << 5 | blue
    return torch.stack([word & 0xFF, word >> 8], -1).to(torch.uint8)


def unpacked(pairs: Tensor) -> Tensor:
    word = pairs[..., 0].int() | pairs[..., 1].int() << 8
    return torch.stack([word >> 11, word >> 5 & 63, word & 31], -1) / _LEVELS


def from_camera(array: Any, slot: Slot) -> Any:
    """An array of integers is the camera's own bytes. Gives it as the slot takes it, and any other array as it is."""
    if not slot.format.pixels or not isinstance(array, ARRAYS) or "float" in str(array.dtype):
        return array
    values = np.asarray(array[...])
    if slot.format.pixels == RGB565 and values.dtype.itemsize == 2:
        values = np.stack([values & 0xFF, values >> 8 & 0xFF], -1).astype(np.uint8)
    if slot.files:  # it is a compiled program's, which takes the camera's bytes
        return values
    if slot.format.pixels == RGB565 and values.shape[-1:] == (2,):
        pixels = unpacked(torch.from_numpy(values)).movedim(-1, colour_axis(slot.shape) or -1)
        return slot.normalised(pixels if pixels.dim() <= 4 else pixels.flatten(0, -4))
    axis = -1 if values.shape[-1:] == (3,) else -3
    return np.flip(values, axis) if slot.format.pixels == BGR and values.ndim >= 3 else values


def as_the_camera_sees(sample: Tensor, slot: Slot, where: str) -> Tensor:
    """One of the model's inputs, with only the colours that RGB565 has. The float model is judged on these too."""
    axis = colour_axis(slot.shape) or -1
    pixels = sample * slot.per_channel(slot.format.std, 1) + slot.per_channel(slot.format.mean, 0)
    if ((pixels - 0.5).abs() > 0.5 + _STRAY_MARGIN).float().mean() > _STRAY_SHARE:
        raise Misfit(
            f"{where} spans {sample.min():.3g} to {sample.max():.3g}, which no RGB565 pixel gives for {slot.name}.\n"
            "Add the model's mean and std to the format. For pixels in 0..255, that is std=0.00392157."
        )
    return slot.normalised(unpacked(packed(pixels.movedim(axis, -1))).movedim(-1, axis)).contiguous()


def in_rgb(slot: Slot) -> Slot:
    """A compiled program's input as it would be with red, green and blue, for reading a picture."""
    shape = (*slot.shape[:-1], 3) if slot.format.pixels == RGB565 else slot.shape
    return replace(slot, shape=shape, format=replace(slot.format, pixels=None))


def to_camera(pixels: Tensor, pixel_format: str) -> Tensor:
    """RGB565 takes pixels in 0..1, and gives each byte as a share of 255, as any uint8 picture is held."""
    axis = colour_axis(pixels.shape) or -1
    return packed(pixels.movedim(axis, -1)) / 255 if pixel_format == RGB565 else pixels.flip(axis)

"""Pictures and sound, as arrays in the shape of an input."""

import math
from pathlib import Path

import numpy as np

from armc.core.errors import ArmcError, first_line
from armc.data.slots import Misfit, Slot

PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif", ".jfif")
SOUNDS = (".wav", ".flac", ".ogg", ".mp3", ".aif", ".aiff", ".opus")
MAX_SOUND_VALUES = 2**28
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_OTHERWISE = "Define Preprocess(path) in the model file to turn a file into the model's input."


def picture_axes(slot: Slot, where: str) -> tuple[int, int, int, bool]:
    """Channels, height, width, and whether the channels come last."""
    shape = slot.shape
    if len(shape) in (3, 4):
        if shape[-3] in _MODES and not (shape[-3] == 1 < shape[-1] <= 4 and len(shape) == 3) and min(shape[-2:]) > 1:
            return shape[-3], shape[-2], shape[-1], False
        if shape[-1] in _MODES and min(shape[-3:-1]) > 1:
            return shape[-1], shape[-3], shape[-2], True
    raise Misfit(f"{where} is a picture, and the model takes {slot}.\n{_OTHERWISE}")


def read_picture(path: Path, slot: Slot, where: str) -> np.ndarray:
    """Bytes, with the slot's last three axes."""
    from PIL import Image, ImageOps

    channels, height, width, is_last = picture_axes(slot, where)
    try:
        with Image.open(path) as stored:
            picture = ImageOps.exif_transpose(stored)
            if picture.mode.startswith("I"):  # 16 bits, which convert() would clip
                picture = Image.fromarray((np.asarray(picture) / 257).round().clip(0, 255).astype(np.uint8))
            picture = picture.convert(_MODES[channels]).resize((width, height), Image.Resampling.BILINEAR)
    except Image.UnidentifiedImageError as error:
        raise ArmcError(f"cannot read {where}: it is damaged, or no picture") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ArmcError(f"cannot read {where}: {first_line(error)}") from error
    pixels = np.asarray(picture).reshape(height, width, channels)
    return pixels if is_last else pixels.transpose(2, 0, 1)


def read_sound(path: Path, slot: Slot, where: str) -> tuple[np.ndarray, int]:
    """Mono in -1..1, cut into inputs that are stacked on a new axis, and the file's own rate."""
    import soundfile

    length = math.prod(slot.shape)
    if length not in slot.shape:
        raise Misfit(f"{where} is sound, and the model takes {slot}, which is no stretch of mono sound.\n{_OTHERWISE}")
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            rate, wanted = file.samplerate, slot.format.rate or file.samplerate
            if file.frames * max(file.channels, wanted / rate) > MAX_SOUND_VALUES:
                raise ArmcError(f"{where} holds over {MAX_SOUND_VALUES:,} values: cut it into shorter files")
            sound = file.read(dtype="float32", always_2d=True).mean(1)
    except OSError as error:
        raise ArmcError(f"cannot read {where}: {error.strerror}") from error
    except soundfile.LibsndfileError as error:
        raise ArmcError(f"cannot read {where}: {error.error_string}") from error
    if not len(sound):
        raise ArmcError(f"{where} holds no sound")
    if wanted != rate:
        from scipy.signal import resample_poly

        sound = resample_poly(sound, wanted, rate)
    sound = np.pad(sound, (0, max(length - len(sound), 0)))
    return sound[: len(sound) // length * length].reshape(-1, *slot.shape), rate

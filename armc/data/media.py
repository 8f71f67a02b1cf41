"""Pictures and sound, as arrays."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from armc.core.errors import ArmcError, first_line
from armc.core.remarks import Remarks
from armc.data.slots import Misfit, Slot

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif", ".jfif")
SOUNDS = (".wav", ".flac", ".ogg", ".mp3", ".aif", ".aiff", ".opus")
MAX_SOUND_VALUES = 2**28
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_OTHERWISE = "Define Preprocess(path) in the model file to turn a file into the model's input."
_SILENT = 1e-4  # of the power of the strongest channel
_OVERSHOOT = 2  # a lossy codec or a hot mix passes 1 by a little


def picture_axes(slot: Slot, where: str) -> tuple[int, int, int, bool]:
    """Channels, height, width, and whether the channels come last."""
    shape = slot.shape
    if len(shape) in (3, 4):
        is_one_row_of_pixels = len(shape) == 3 and shape[0] == 1 and 1 < shape[2] <= 4
        if shape[-3] in _MODES and not is_one_row_of_pixels and min(shape[-2:]) > 1:
            return shape[-3], shape[-2], shape[-1], False
        if shape[-1] in _MODES and min(shape[-3:-1]) > 1:
            return shape[-1], shape[-3], shape[-2], True
    raise Misfit(f"{where} is a picture, and the model takes {slot}.\n{_OTHERWISE}")


def read_picture(
    path: Path, slot: Slot, where: str, remarks: Remarks | None = None, deep_peaks: dict[str, int] | None = None
) -> np.ndarray:
    """Bytes, with the slot's last three axes. `deep_peaks` gets the largest value of a 16-bit picture."""
    from PIL import Image, ImageOps

    channels, height, width, is_last = picture_axes(slot, where)
    try:
        with Image.open(path) as stored:
            is_deep = _has_16_bits(stored)
            picture = ImageOps.exif_transpose(stored)
            if is_deep and deep_peaks is not None:
                deep_peaks[where] = _peak_in_16_bits(picture)
            if picture.mode.startswith(("I", "F")):  # which convert() would clip
                picture = Image.fromarray(_as_bytes(np.asarray(picture), is_deep, where))
            if channels != 4 and picture.has_transparency_data:
                picture = _on_white(picture.convert("RGBA"), remarks or Remarks())
            picture = picture.convert(_MODES[channels]).resize((width, height), Image.Resampling.BILINEAR)
    except Image.UnidentifiedImageError as error:
        raise ArmcError(f"cannot read {where}: it is damaged, or no picture") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ArmcError(f"cannot read {where}: {first_line(error)}") from error
    pixels = np.asarray(picture).reshape(height, width, channels)
    return pixels if is_last else pixels.transpose(2, 0, 1)


def _has_16_bits(stored: "Picture") -> bool:
    """Pillow keeps 16 bits of grey alone. Of colour it keeps the high bytes, and only its decoder's mode tells."""
    is_deep_colour = stored.format != "BMP" and ";16" in str(getattr(stored, "tile", ""))
    return stored.mode.startswith("I;16") or (stored.mode == "I" and stored.format == "PPM") or is_deep_colour


def _peak_in_16_bits(picture: "Picture") -> int:
    if picture.mode.startswith("I"):
        return int(np.asarray(picture).max())
    return 257 * int(np.asarray(picture.convert("RGB")).max())


def _as_bytes(values: np.ndarray, is_deep: bool, where: str) -> np.ndarray:
    """Floats and 32-bit integers have no set range, so only the two that leave no doubt are taken."""
    low, high = values.min(), values.max()
    if low >= 0 and is_deep:
        values = values / 257
    elif low >= 0 and high <= 1 and values.dtype.kind == "f":
        values = values * 255
    elif not (low >= 0 and high <= 255 and np.array_equal(values, values.round())):
        raise ArmcError(
            f"{where} holds {values.dtype} from {low:g} to {high:g}, and nothing says which value is white.\n"
            f"Save it with 8 or 16 bits. Or: {_OTHERWISE}"
        )
    return values.round().astype(np.uint8)


def _on_white(picture: "Picture", remarks: Remarks) -> "Picture":
    from PIL import Image

    if np.asarray(picture.getchannel("A")).min() < 255:
        remarks.note("laid pictures with transparent parts on white")
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)


def read_sound(path: Path, slot: Slot, where: str, remarks: Remarks) -> tuple[np.ndarray, int]:
    """Mono in -1..1, at the rate of the slot's format, and the file's own rate."""
    import soundfile

    if math.prod(slot.shape[1:] or slot.shape) not in slot.shape:
        raise Misfit(f"{where} is sound, and the model takes {slot}, which is no stretch of mono sound.\n{_OTHERWISE}")
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            rate, wanted = file.samplerate, round(slot.format.rate or file.samplerate)
            if file.frames * max(file.channels, wanted / rate) > MAX_SOUND_VALUES:
                raise ArmcError(f"{where} holds over {MAX_SOUND_VALUES:,} values: cut it into shorter files")
            channels = file.read(dtype="float32", always_2d=True)
    except OSError as error:
        raise ArmcError(f"cannot read {where}: {error.strerror}") from error
    except soundfile.LibsndfileError as error:
        raise ArmcError(f"cannot read {where}: {error.error_string}") from error
    if not len(channels):
        raise ArmcError(f"{where} holds no sound, or its header says so: was the recording stopped before it closed?")
    sound = _mono(_within_one(channels, where, remarks), remarks)
    if wanted != rate:
        from scipy.signal import resample_poly

        sound = resample_poly(sound, wanted, rate)
    return sound, rate


def _within_one(sound: np.ndarray, where: str, remarks: Remarks) -> np.ndarray:
    """A file of floats is not scaled as it is read, and some hold 16-bit values."""
    peak = float(np.abs(sound).max())
    if not peak > _OVERSHOOT:
        return sound
    if peak > 32768:
        raise ArmcError(f"{where} holds floats up to {peak:g}, where sound lies in -1..1: scale it")
    if np.array_equal(sound, sound.round()):
        remarks.note("took sound files of floats that hold whole numbers for 16-bit values")
    else:
        remarks.warn("sound files of floats go far beyond -1..1: took them for 16-bit values")
    return sound / 32768


def _mono(channels: np.ndarray, remarks: Remarks) -> np.ndarray:
    powers = channels.var(0)
    live = channels[:, powers >= _SILENT * powers.max()] if np.isfinite(powers).all() else channels
    if live.shape[1] < channels.shape[1]:
        remarks.note("left silent channels out of the mix to mono")
    mix: np.ndarray = live.mean(1)
    # Even channels that have nothing in common keep 1 / N of their power.
    if mix.var() < live.var(0).mean() / live.shape[1] / 2:
        remarks.note("took the first channel of sound whose channels cancel each other")
        return live[:, 0]
    return mix

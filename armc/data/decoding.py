"""From a picture, a sound, a table or an array to the values of an input. `compile` and `run` both read through it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from armc.core.errors import ArmcError
from armc.core.formats import Format
from armc.core.qparams import QParams
from armc.core.remarks import Remarks
from armc.core.words import plural
from armc.data import cameras, labels, media, pixels, recordings
from armc.data.folders import listed
from armc.data.slots import Misfit, Slot, checked, type_name
from armc.data.tables import Table, read_table
from armc.facts.inputs import FileReading

_CLIPPED = 0.1  # of the values of one sample
_PCM = 32768
_MOST_NAMES = 64  # of columns that the record keeps, since it takes flash
_NARROW_INTEGERS = ("uint8", "int8", "int16", "uint16")


class Decoder:
    def __init__(self, remarks: Remarks) -> None:
        self.remarks = remarks
        self._done: Counter[tuple[str, str]] = Counter()  # the kinds of files, and what was done to them
        self._readings = defaultdict[str, FileReading](FileReading)  # by input: what its files have settled so far
        self._pixel_ranges: dict[str, tuple[Format, str] | None] = {}
        self._rates: dict[int, str] = {}  # the first sound file at each
        self._deep_peaks: dict[str, int] = {}  # of each 16-bit picture

    def did(self, noun: str, how: str) -> None:
        self._done[noun, how] += 1

    def say_what_was_done(self) -> None:
        for (noun, how), count in self._done.items():
            self.remarks.note(f"read {plural(count, noun)}{how}")

    def reading(self, slot: Slot) -> FileReading:
        """What `run` must know to read files as this decoder does, for the program's own form of the input."""
        found = replace(self._readings[slot.name], hop=slot.format.hop)
        found.rate = slot.format.rate or found.rate
        found.columns = list(slot.format.columns or found.columns or ()) or None
        may_be_sound = max(slot.shape, default=1) == np.prod(slot.shape) > 1
        if may_be_sound and self._is_pcm(slot):
            found.full_scale = _PCM
        has_pixels = slot.name in self._pixel_ranges or pixels.is_picture(slot.shape)
        known = self._pixel_range(slot) if has_pixels and slot.dtype.is_floating_point else None
        if known:
            pixel_range = pixels.UNIT if slot.format.normalises else known[0]  # which the program normalises itself
            found.pixel_mean, found.pixel_std = list(pixel_range.mean or [0.0]), list(pixel_range.std or [1.0])
        return found

    def _pixel_range(self, slot: Slot) -> tuple[Format, str] | None:
        if slot.name not in self._pixel_ranges:
            self._pixel_ranges[slot.name] = pixels.known_range(slot)
        return self._pixel_ranges[slot.name]

    def picture(self, path: Path, slot: Slot, where: str) -> Tensor:
        if slot.format.pixels and slot.files:  # a compiled program takes what the camera would make of it
            return cameras.to_camera(self.picture(path, cameras.in_rgb(slot), where), slot.format.pixels)
        picture = torch.tensor(media.read_picture(path, slot, where, self.remarks, self._deep_peaks))
        channels, height, width, _ = media.picture_axes(slot, where)
        how = f": upright, {'grey' if channels == 1 else 'RGBA'[:channels]}, resized to {height}x{width}"
        if not slot.holds_reals:
            self.did("picture", how)
            return picture
        known = self._pixel_range(slot)
        if not known and not pixels.is_blank(slot):
            raise Misfit(f"the example for {slot} does not show the range of its pixels.\n{pixels.remedy(slot)}")
        if not known:
            self.remarks.warn(f"nothing shows the range of the pixels of {slot.name}: took 0..1. {pixels.remedy(slot)}")
        pixel_range, why = known or (pixels.UNIT, "")
        self.did("picture", f"{how}, scaled to {pixels.name_of(pixel_range)}{why}")
        return pixels.scaled(picture, slot, pixel_range).reshape(picture.shape)

    def check_depth(self) -> None:
        """After a whole set of samples, since any one picture may just be dark."""
        peaks, self._deep_peaks = self._deep_peaks, {}
        if peaks and 0 < max(peaks.values()) < 2**12:
            raise ArmcError(
                f"no 16-bit picture ({listed(list(peaks))}) has a value over {max(peaks.values()):,}, so they would "
                "come out black. If they hold 10 or 12 bits, scale them to 8 or 16, or define Preprocess(path) in the "
                "model file."
            )

    def sound(self, path: Path, slot: Slot, where: str) -> np.ndarray:
        sound, rate = media.read_sound(path, slot, where, self.remarks)
        self._rates.setdefault(rate, where)
        if len(self._rates) > 1 and not slot.format.rate:
            rates = " and ".join(f"{name} at {each} Hz" for each, name in self._rates.items())
            raise ArmcError(f"the sound has mixed rates: {rates}.\nName one: --input-format {slot.name}=rate=16000")
        reading, is_pcm = self._readings[slot.name], self._is_pcm(slot)
        reading.rate, reading.full_scale = slot.format.rate or rate, _PCM if is_pcm else 1
        if is_pcm:
            sound = (sound * _PCM).round().clip(-_PCM, _PCM - 1)
        how = f": mono at {reading.rate} Hz, as {'16-bit values' if is_pcm else '-1..1'}"
        window = recordings.windowing(slot, 1)
        assert window
        column = np.pad(sound, (0, max(window.rows - len(sound), 0)))[:, None]
        if slot.time_axis is not None:
            self.did("sound file", how)
            return window.whole(column, slot)
        self.did("sound file", f"{how}, each a sequence of inputs of {window.rows:,} values")
        return window.windows(column, slot.format.hop)

    def _is_pcm(self, slot: Slot) -> bool:
        if slot.files and slot.files.full_scale:
            return slot.files.full_scale == _PCM
        if not slot.holds_reals or pixels.has_large_range(slot.format):
            return True
        return slot.example is not None and float(slot.example.float().abs().max()) > pixels.BRIGHT

    def table(self, path: Path, slots: Sequence[Slot], where: str) -> Iterator[tuple[list[np.ndarray], Any]]:
        """The arrays for each input with their labels: of all the windows, or of each recording of a stream."""
        table = read_table(path, where, self.remarks)
        label_column = recordings.label_column(table, labels.column_and_classes(slots)[0])
        is_for_run = slots[0].files is not None  # which scores nothing, and so keeps a recording whole
        words = [] if label_column is None or is_for_run else table.words(label_column)
        values, windows = [], []
        for slot in slots:
            columns = self._columns(table, slot, label_column, is_alone=len(slots) == 1)
            window = recordings.windowing(slot, len(columns), may_flatten=True)
            if not window:
                raise Misfit(f"{plural(len(columns), 'column')} of {where} do not fit the model's input {slot}")
            if len(table.rows) < window.rows:
                raise Misfit(f"{where} has {plural(len(table.rows), 'row')}, and {slot} takes {window.rows:,}")
            values.append(table.numbers(columns))
            windows.append(window)
            self.did("table", _how_read(table, columns, slot, window.rows, label_column))
        parts = list(zip(slots, windows, values, strict=True))
        if slots[0].time_axis is None:
            arrays = [window.windows(rows, slot.format.hop) for slot, window, rows in parts]
            of_windows = recordings.labels_of_windows(words, windows[0].rows, slots[0].format.hop)
            yield arrays, labels.from_text(of_windows)
            return
        for stretch in recordings.stretches(words, windows[0].rows):
            arrays = [window.whole(rows[stretch], slot) for slot, window, rows in parts]
            yield arrays, labels.from_text(recordings.labels_of_windows(words[stretch], len(words[stretch]) or 1, None))

    def _columns(self, table: Table, slot: Slot, label_column: int | None, *, is_alone: bool) -> list[int]:
        """The first table with a header settles them, so that later ones may have theirs in any order."""
        reading = self._readings[slot.name]
        settled = slot.files.columns if slot.files else reading.columns
        if slot.format.columns:
            return list(map(table.find, slot.format.columns))
        if settled and (table.header or all(map(str.isdecimal, settled))):
            return list(map(table.find, settled))
        if not is_alone:
            raise Misfit(
                f"the model takes several inputs, so name the columns of {table.where} for each: "
                f"--input-format {slot.name}=columns=A:B:C"
            )
        columns = recordings.channel_columns(table, slot, label_column)
        names = [table.names[at] for at in columns]
        if table.header and len(set(names)) == len(names) <= _MOST_NAMES:
            reading.columns = names
        return columns

    def values(self, tensor: Tensor, slot: Slot, where: str) -> Tensor:
        """Narrow integers are the input's own codes, or else pixels."""
        kind, qparams = type_name(tensor.dtype), slot.format.qparams
        if slot.holds_reals and kind in _NARROW_INTEGERS and tensor.dtype != slot.dtype:
            tensor = self._from_integers(tensor, slot, where)
        if slot.takes_reals and qparams and tensor.is_floating_point():
            return self._codes(checked(tensor, replace(slot, dtype=torch.float64), where), slot, qparams)
        tensor = checked(tensor, slot, where)
        if slot.format.pixels == cameras.RGB565 and not slot.files:
            return cameras.as_the_camera_sees(tensor, slot, where)
        return tensor

    def _from_integers(self, tensor: Tensor, slot: Slot, where: str) -> Tensor:
        kind, qparams = type_name(tensor.dtype), slot.format.qparams
        holds = f"{where} holds {kind}, and the model takes {slot}"
        if qparams and qparams.dtype == kind:
            return slot.normalised(torch.as_tensor(qparams.decode(tensor.numpy())))
        if kind != "uint8":
            scale = f"--input-format {slot.name}={kind.removeprefix('u')},scale=..."
            raise Misfit(f"{holds}.\nSuch integers could be on any scale: save floats, or compile with {scale}")
        known = self._pixel_range(slot)
        if not known:
            raise Misfit(f"{holds}.\nAre these pixels? {pixels.remedy(slot)}")
        self.did("uint8 sample", f" as pixels, scaled to {pixels.name_of(known[0])}{known[1]}")
        return pixels.scaled(tensor, slot, known[0])

    def _codes(self, reals: Tensor, slot: Slot, qparams: QParams) -> Tensor:
        low, high = qparams.bounds
        share = float(((reals < low - qparams.scale) | (reals > high + qparams.scale)).double().mean())
        if share > _CLIPPED and torch.equal(reals, reals.round().clamp(*qparams.limits)):
            self.did("float sample", f" as codes of {slot.name}: they hold whole numbers beyond its range")
            return reals.to(slot.dtype)
        if share > _CLIPPED:
            self.remarks.warn(f"float samples are clipped: {slot.name} holds {low:.4g} to {high:.4g}")
        self.did("float sample", f", quantized for {slot.name} as {qparams}")
        return torch.from_numpy(qparams.encode(reals.numpy()))


def _how_read(table: Table, columns: Sequence[int], slot: Slot, rows: int, label_column: int | None) -> str:
    names = [table.names[at] for at in columns]
    how = f": the columns {', '.join(names) if len(names) <= 12 else listed(names)} as {slot.name}"
    if slot.time_axis is None and rows > 1:
        how += f", in windows of {rows:,} rows, one every {slot.format.hop or rows:,}"
    return how if label_column is None else f"{how}, with labels from {table.names[label_column]}"

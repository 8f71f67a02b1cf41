"""Reads samples and their labels from wherever the user keeps them, and checks them against the model's inputs."""

import contextlib
import functools
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from armc.core.errors import ArmcError
from armc.core.qparams import QParams
from armc.core.remarks import Remarks
from armc.core.sources import user_code
from armc.core.torch_private import pytree
from armc.data import labels, media, pixels
from armc.data.arrays import SUFFIXES, opened
from armc.data.folders import class_names, listed, sample_files, unzipped
from armc.data.samples import Sample, Samples
from armc.data.slots import ARRAYS, Misfit, Slot, checked, describe, fits, is_labels, split, type_name
from armc.options import Format
from armc.report.words import plural

PATHS = (str, os.PathLike)
_CLIPPED = 0.1  # of the values of one sample
_LABEL_KEYS = ("label", "labels", "target", "targets", "y")


class Item(NamedTuple):
    sample: Sample
    label: Any
    rows: int  # of the user's that it holds, which a last batch has fewer of
    starts_sequence: bool = False


class File(NamedTuple):
    path: Path
    shown: str
    label: Any = None


class Reader:
    def __init__(
        self,
        slots: Sequence[Slot],
        remarks: Remarks,
        folder: Path | None = None,
        preprocess: Callable[[Path], Any] | None = None,
    ) -> None:
        self.all_slots, self.slots = slots, [slot for slot in slots if not slot.is_state]
        self.remarks, self.folder, self.preprocess = remarks, folder, preprocess
        self._rates: dict[int, str] = {}  # the first sound file at each
        self._classes: list[str] = []
        self._done: Counter[tuple[str, str]] = Counter()  # the kinds of files, and what was done to them
        self._pixel_range = functools.cache(self._find_pixel_range)

    def read(self, sequences: Iterable[tuple[Any, str]], named_labels: tuple[Any, str] = (None, "")) -> Samples:
        """Each source comes with the name that the user knows it by."""
        samples, row_counts, self._classes = self._empty(), [], []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(samples.close)
            for source, name in sequences:
                samples.starts.add(first := len(samples))
                for item in self._source(source, name):
                    samples.starts |= {len(samples)} if item.starts_sequence else set()
                    samples.append(item.sample, item.label)
                    row_counts.append(item.rows)
                if len(samples) == first:
                    raise ArmcError(f"{source if isinstance(source, PATHS) else name} holds no samples")
            samples.classes, (given, name) = self._classes, named_labels
            if given is not None:
                with user_code(f"{name} raised", self.folder):
                    labels.attach(samples, given() if callable(given) else given, name, row_counts)
            on_failure.pop_all()
        return samples

    def _empty(self) -> Samples:
        return Samples(self.slots)

    def call(self, inputs: Any, name: str) -> Iterator[Item]:
        """What stands beside a method's name: its inputs, or a file of them."""
        return self._path(Path(inputs)) if isinstance(inputs, PATHS) else self._item(inputs, name)

    def say_what_was_done(self) -> None:
        for (noun, how), count in self._done.items():
            self.remarks.note(f"read {plural(count, noun)}{how}")

    def _source(self, source: Any, name: str) -> Iterator[Item]:
        with contextlib.nullcontext() if isinstance(source, PATHS) else user_code(f"{name} raised", self.folder):
            source = source() if callable(source) else source
            if isinstance(source, PATHS):
                yield from self._path(Path(source))
            elif isinstance(source, (*ARRAYS, Mapping)) or self._is_one_item(source):
                yield from self._item(source, name)
            else:
                for are_files, group in itertools.groupby(enumerate(source), lambda pair: bool(_as_file(pair[1]))):
                    if are_files:
                        yield from self._files(filter(None, (_as_file(item) for _, item in group)))
                    else:
                        yield from (each for at, item in group for each in self._item(item, f"{name}[{at}]"))

    def _is_one_item(self, source: Any) -> bool:
        """A tuple of arrays is the inputs of one call, or inputs with labels. A list is many samples."""
        if not isinstance(source, (tuple, list)) or not source or not all(isinstance(x, ARRAYS) for x in source):
            return False
        return len(self.slots) > 1 or is_labels(source[-1]) > is_labels(source[0])

    def _path(self, path: Path) -> Iterator[Item]:
        if not path.is_dir() and path.suffix.lower() != ".zip":
            if not path.exists():
                raise ArmcError(f"cannot read {path}: No such file or directory")
            yield from self._files([File(path, str(path))])
            return
        with contextlib.nullcontext(path) if path.is_dir() else unzipped(path) as folder:
            names = sample_files(folder, path, self.remarks, any_kind=bool(self.preprocess))
            classes = class_names(folder)
            self._classes = self._classes or classes
            numbers = {name: torch.tensor(number) for number, name in enumerate(classes) if classes == self._classes}
            files = (File(folder / name, str(path / name), numbers.get(name.parts[0])) for name in names)
            yield from self._files(files, in_folder=True)

    def _files(self, files: Iterable[File], *, in_folder: bool = False) -> Iterator[Item]:
        """Files that hold one row each, as pictures do, are gathered into the batches that the model takes."""
        waiting: list[tuple[File, Any]] = []

        def batch() -> Iterator[Item]:
            given = [file.label for file, _ in waiting]
            together = torch.stack(given) if all(isinstance(each, Tensor) for each in given) else None
            yield from self._cut([np.stack([row for _, row in waiting])], together, waiting[0][0].shown)
            waiting.clear()

        for file in files:
            with self._content(file) as content:
                if self._is_row_of_batch(content):
                    waiting.append((file, np.asarray(content[...]).reshape(self.slots[0].shape[1:])))
                    yield from batch() if len(waiting) == self.slots[0].shape[0] else ()
                elif in_folder and is_labels(content) and not fits(content, self.slots[0]):
                    holds = describe(content.shape, content.dtype)
                    self.remarks.warn(f"passed over {file.shown}: it holds {holds}, like labels")
                else:
                    is_sequence = file.path.suffix.lower() not in (*SUFFIXES, *media.PICTURES)
                    is_flat = not isinstance(content, (list, tuple, Iterator))
                    items = self._item(content, file.shown) if is_flat else self._source(content, file.shown)
                    for at, (sample, label, rows, _) in enumerate(items):
                        yield Item(sample, file.label if label is None else label, rows, is_sequence and not at)
        yield from batch() if waiting else ()

    def _is_row_of_batch(self, content: Any) -> bool:
        if len(self.slots) != 1 or len(shape := self.slots[0].shape) < 2 or shape[0] == 1:
            return False
        return isinstance(content, ARRAYS) and tuple(content.shape) == shape[1:]

    def _content(self, file: File) -> contextlib.AbstractContextManager[Any]:
        suffix = file.path.suffix.lower()
        if suffix in SUFFIXES:
            if self.preprocess:
                self._done["array file", " without Preprocess, which is for other kinds of files"] += 1
            return opened(file.path, file.shown)
        if self.preprocess:
            self._done["file", " with Preprocess"] += 1
            with user_code(f"Preprocess raised on {file.shown}", self.folder):
                content = self.preprocess(file.path)
            if not isinstance(content, (*ARRAYS, Mapping, list, tuple, Iterator)):
                raise ArmcError(f"Preprocess gave a {type(content).__name__} for {file.shown}, and not tensors")
            return contextlib.nullcontext(content)
        if suffix not in (*media.PICTURES, *media.SOUNDS):
            raise ArmcError(f"{file.shown} is not a .npy, .npz, .pt or .zip file, a picture or sound")
        if len(self.slots) != 1:
            raise Misfit(
                f"{file.shown} is one input, and the model takes {len(self.slots)}.\n"
                "Define Preprocess(path) in the model file to give them all."
            )
        return contextlib.nullcontext((self._picture if suffix in media.PICTURES else self._sound)(file, self.slots[0]))

    def _picture(self, file: File, slot: Slot) -> Tensor:
        picture = torch.tensor(media.read_picture(file.path, slot, file.shown))
        channels, height, width, _ = media.picture_axes(slot, file.shown)
        how = f": upright, {'grey' if channels == 1 else 'RGBA'[:channels]}, resized to {height}x{width}"
        if not slot.dtype.is_floating_point and not slot.takes_reals:
            self._done["picture", how] += 1
            return picture
        pixel_range, why = self._pixel_range(slot, True)
        self._done["picture", f"{how}, scaled to {pixels.name_of(pixel_range)}{why}"] += 1
        return pixels.scaled(picture, slot, pixel_range).reshape(picture.shape)

    def _find_pixel_range(self, slot: Slot, may_assume: bool) -> tuple[Format, str]:
        if slot.format.normalises:
            return Format(mean=slot.format.mean, std=slot.format.std), ""
        if (grid := slot.format.grid) and grid.bounds[1] > pixels.BRIGHT:
            return pixels.BYTES, " like the format's grid"
        if found := pixels.range_of_example(slot):
            return found, " like the example input"
        if slot.format.dtype == "uint8":
            return pixels.UNIT, ""
        if not may_assume or not pixels.is_blank(slot):
            raise Misfit(f"the example for {slot} does not show the range of its pixels.\n{pixels.remedy(slot)}")
        self.remarks.warn(f"nothing shows the range of the pixels of {slot.name}: took 0..1. {pixels.remedy(slot)}")
        return pixels.UNIT, ""

    def _sound(self, file: File, slot: Slot) -> np.ndarray:
        sound, rate = media.read_sound(file.path, slot, file.shown)
        self._rates.setdefault(rate, file.shown)
        if len(self._rates) > 1 and not slot.format.rate:
            rates = " and ".join(f"{name} at {each} Hz" for each, name in self._rates.items())
            raise ArmcError(f"the sound has mixed rates: {rates}.\nName one: --input-format {slot.name}=rate=16000")
        is_pcm = not (slot.dtype.is_floating_point or slot.takes_reals)
        is_pcm |= slot.example is not None and float(slot.example.float().abs().max()) > pixels.BRIGHT
        how = f"mono at {slot.format.rate or rate} Hz, as {'16-bit values' if is_pcm else '-1..1'}"
        self._done["sound file", f": {how}, each a sequence of inputs of {sound[0].size:,} values"] += 1
        return (sound * 32768).round().clip(-32768, 32767) if is_pcm else sound

    def _item(self, item: Any, where: str) -> Iterator[Item]:
        """One item may hold several samples, and labels beside them."""
        is_pair = isinstance(item, (tuple, list)) and len(item) == 2
        if isinstance(item, (tuple, list)) and item and isinstance(item[0], Mapping) and self._names_all(item[0]):
            yield from self._cut([item[0][slot.name] for slot in self.slots], item[1] if is_pair else None, where)
        elif isinstance(item, Mapping):
            yield from self._named(item, where)
        else:
            given = _arrays(item)
            before = len(_arrays(item[:-1])) if isinstance(item, (tuple, list)) and len(item) > 1 else None
            # With every input given, the last is one of them, even if it could be left out as state.
            has_label = before in (len(self.slots), len(self.all_slots)) and not before < len(given) == len(
                self.all_slots
            )
            yield from self._cut(self._without_state(given), item[-1] if has_label else None, where)

    def _without_state(self, given: list[Any]) -> list[Any]:
        if len(given) < len(self.all_slots):
            return given
        return [array for array, slot in zip(given, self.all_slots, strict=False) if not slot.is_state]

    def _names_all(self, item: Mapping[Any, Any]) -> bool:
        return all(slot.name in item for slot in self.slots)

    def _named(self, item: Mapping[Any, Any], where: str) -> Iterator[Item]:
        names = [slot.name for slot in self.all_slots]
        rest = {key: value for key, value in item.items() if key not in names}
        label_key = next((key for key in rest if str(key).lower() in _LABEL_KEYS and not self._fits(rest[key])), None)
        label = rest.pop(label_key, None)
        arrays = {key: value for key, value in rest.items() if isinstance(value, ARRAYS)}
        if self._names_all(item):
            unused = [key for key, value in arrays.items() if self._fits(value) and str(key) not in _LABEL_KEYS]
            yield from self._cut([item[slot.name] for slot in self.slots], label, where)
        elif len(self.slots) == 1 and arrays:
            fitting = [key for key, value in arrays.items() if self._fits(value)] or list(arrays)
            unused = [key for key in arrays if key not in fitting]
            if label is None and len(unused) == len(fitting) == 1 and is_labels(arrays[unused[0]]):
                label = arrays[unused.pop()]
            for key in fitting:
                yield from self._cut([arrays[key]], label if len(fitting) == 1 else None, f"{where}[{key!r}]")
        elif any(name in item for name in names):
            missing = [slot.name for slot in self.slots if slot.name not in item]
            raise Misfit(
                f"{where} has the keys {', '.join(map(str, item))}, and none for the input {listed(missing)}.\n"
                f"Name its arrays as the model names its inputs: {', '.join(slot.name for slot in self.slots)}"
            )
        else:
            unused = []
            if len({slot.shape for slot in self.slots}) < len(self.slots) and "arr_0" not in item and arrays:
                order = ", ".join(f"{key} as {slot.name}" for key, slot in zip(arrays, self.slots, strict=False))
                self.remarks.warn(f"the keys of {where.partition('[')[0]} name no input, so armc took {order}")
            yield from self._cut(self._without_state(_arrays(rest)), label, where)
        if unused := [key for key in unused if len(arrays[key].shape) > 1]:
            self.remarks.warn(f"passed over the arrays {listed(unused)} in {where.partition('[')[0]}")

    def _fits(self, value: Any) -> bool:
        return isinstance(value, ARRAYS) and not is_labels(value) and any(fits(value, slot) for slot in self.slots)

    def _cut(self, arrays: Sequence[Any], label: Any, where: str) -> Iterator[Item]:
        if len(arrays) < len(self.slots):
            wanted = ", ".join(map(str, self.slots))
            raise Misfit(f"{where} holds {len(arrays)} tensors, and the model takes {len(self.slots)}: {wanted}")
        label = labels.as_label(label)
        if not self.slots:
            yield Item([], label, 1)
        columns = [split(array, slot, where) for array, slot in zip(arrays, self.slots, strict=False)]
        for index, parts in enumerate(itertools.zip_longest(*columns)):
            if any(part is None for part in parts):
                raise Misfit(f"{where} holds more samples for one input than for another")
            rows = parts[0][1]
            total = len(arrays[0]) if rows else 0
            at = f"{where}, sample {index}," if rows and rows.stop - rows.start < total else where
            sample = [self._values(tensor, slot, at) for (tensor, _), slot in zip(parts, self.slots, strict=True)]
            count = rows.stop - rows.start if rows else (*self.slots[0].shape, 1)[0]
            yield Item(sample, labels.rows_of(label, rows, total), count)

    def _values(self, tensor: Tensor, slot: Slot, where: str) -> Tensor:
        kind, grid = type_name(tensor.dtype), slot.format.grid
        if slot.dtype.is_floating_point and kind in ("uint8", "int8", "int16", "uint16"):
            holds = f"{where} holds {kind}, and the model takes {slot}"
            if grid and grid.dtype == kind:
                tensor = slot.normalised(torch.as_tensor(grid.decode(tensor.numpy())))
            elif kind != "uint8":
                scale = f"--input-format {slot.name}={kind.removeprefix('u')},scale=..."
                raise Misfit(f"{holds}.\nSuch integers could be on any scale: save floats, or pass {scale}")
            else:
                try:
                    pixel_range, why = self._pixel_range(slot, False)
                except Misfit:
                    raise Misfit(f"{holds}.\nAre these pixels? {pixels.remedy(slot)}") from None
                self._done["uint8 sample", f" as pixels, scaled to {pixels.name_of(pixel_range)}{why}"] += 1
                tensor = pixels.scaled(tensor, slot, pixel_range)
        elif slot.takes_reals and grid and tensor.is_floating_point():
            return self._codes(checked(tensor, replace(slot, dtype=torch.float64), where), slot, grid)
        return checked(tensor, slot, where)

    def _codes(self, reals: Tensor, slot: Slot, grid: QParams) -> Tensor:
        low, high = grid.bounds
        share = float(((reals < low - grid.scale) | (reals > high + grid.scale)).double().mean())
        if share > _CLIPPED and torch.equal(reals, reals.round().clamp(*grid.limits)):
            self._done["float sample", f" as codes of {slot.name}: they hold whole numbers beyond its range"] += 1
            return reals.to(slot.dtype)
        if share > _CLIPPED:
            self.remarks.warn(f"float samples are clipped: {slot.name} holds {low:.4g} to {high:.4g}")
        self._done["float sample", f", quantized for {slot.name} as {grid}"] += 1
        return torch.from_numpy(grid.encode(reals.numpy()))


def _arrays(item: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(item) if isinstance(leaf, ARRAYS)]


def _as_file(item: Any) -> File | None:
    """A path, or a pair of a path and its label."""
    path, label = item if isinstance(item, (tuple, list)) and len(item) == 2 else (item, None)
    return File(Path(path), str(path), labels.as_label(label)) if isinstance(path, PATHS) else None

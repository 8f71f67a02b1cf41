"""Reads samples and their labels from wherever the user keeps them, and checks them against the model's inputs."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from armc.core.errors import ArmcError
from armc.core.remarks import Remarks
from armc.core.sources import user_code
from armc.core.torch_private import pytree
from armc.data import cameras, labels, media, recordings
from armc.data.arrays import SUFFIXES, opened
from armc.data.decoding import Decoder
from armc.data.folders import and_more, listed, sample_files, unzipped, with_classes
from armc.data.samples import Sample, Samples
from armc.data.slots import ARRAYS, Misfit, Slot, describe, fits, is_labels, is_transposed, split
from armc.data.tables import TABLES
from armc.facts.inputs import FileReading

PATHS = (str, os.PathLike)
_LABEL_KEYS = ("label", "labels", "target", "targets", "y")


class Item(NamedTuple):
    sample: Sample
    label: Any
    rows: int  # of the user's that it holds, which a last batch has fewer of
    starts_sequence: bool = False
    file: str | None = None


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
        self.decoder = Decoder(remarks)
        self._classes: list[str] = []

    def read(self, sequences: Iterable[tuple[Any, str]], named_labels: tuple[Any, str] = (None, "")) -> Samples:
        """Each source comes with the name that the user knows it by."""
        samples, row_counts, self._classes = self._empty(), [], []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(samples.close)
            for source, name in sequences:
                first = len(samples)
                samples.starts.add(first)
                for item in self._source(source, name):
                    if item.starts_sequence:
                        samples.starts.add(len(samples))
                    samples.append(item.sample, item.label, item.file)
                    row_counts.append(item.rows)
                if len(samples) == first:
                    raise ArmcError(f"{source if isinstance(source, PATHS) else name} holds no samples")
            self._check_all()
            samples.classes, (given, name) = self._classes, named_labels
            if given is not None:
                with user_code(f"{name} raised", self.folder):
                    labels.attach(samples, given() if callable(given) else given, name, row_counts)
            on_failure.pop_all()
        return samples

    def _check_all(self) -> None:
        self.decoder.check_depth()

    def _empty(self) -> Samples:
        return Samples(self.slots)

    def call(self, inputs: Any, name: str) -> Iterator[Item]:
        """What stands beside a method's name: its inputs, or a file of them."""
        return self._path(Path(inputs)) if isinstance(inputs, PATHS) else self._item(inputs, name)

    def say_what_was_done(self) -> None:
        self.decoder.say_what_was_done()

    def readings(self) -> dict[str, FileReading]:
        """For each input, how its files are read."""
        return {
            slot.name: replace(self.decoder.reading(slot), by_preprocess=bool(self.preprocess)) for slot in self.slots
        }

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
        return len(self.slots) > 1 or (is_labels(source[-1]) and not is_labels(source[0]))

    def _path(self, path: Path) -> Iterator[Item]:
        if not path.is_dir() and path.suffix.lower() != ".zip":
            if not path.exists():
                raise ArmcError(f"cannot read {path}: No such file or directory")
            yield from self._files([File(path, str(path))])
            return
        with contextlib.nullcontext(path) if path.is_dir() else unzipped(path) as folder:
            names = sample_files(folder, path, self.remarks, any_kind=bool(self.preprocess))
            classes, class_of = with_classes(folder, names, path, self.remarks)
            self._classes = self._classes or classes
            numbers = {name: torch.tensor(number) for number, name in enumerate(classes) if classes == self._classes}
            files = (File(folder / name, str(path / name), numbers.get(own or "")) for name, own in class_of.items())
            yield from self._files(files, in_folder=True)

    def _files(self, files: Iterable[File], *, in_folder: bool = False) -> Iterator[Item]:
        """Files that hold one row each, as pictures do, are gathered into the batches that the model takes."""
        waiting: list[tuple[File, Any]] = []

        def batch() -> Iterator[Item]:
            given = [file.label for file, _ in waiting]
            together = torch.stack(given) if all(isinstance(each, Tensor) for each in given) else None
            first = waiting[0][0].shown
            for item in self._cut([np.stack([row for _, row in waiting])], together, first):
                yield item._replace(file=first + and_more(len(waiting) - 1))
            waiting.clear()

        for file in files:
            if file.path.suffix.lower() in TABLES and not self.preprocess:
                yield from self._table(file)
                continue
            with self._content(file) as content:
                if self._is_row_of_batch(content):
                    waiting.append((file, np.asarray(content[...]).reshape(self.slots[0].shape[1:])))
                    if len(waiting) == self.slots[0].shape[0]:
                        yield from batch()
                elif in_folder and is_labels(content) and not fits(content, self.slots[0]):
                    holds = describe(content.shape, content.dtype)
                    self.remarks.warn(f"passed over {file.shown}: it holds {holds}, like labels")
                elif isinstance(content, (list, tuple, Iterator)):
                    yield from _of_file(file, self._source(content, file.shown))
                else:
                    yield from _of_file(file, self._item(content, file.shown))
        if waiting:
            yield from batch()

    def _table(self, file: File) -> Iterator[Item]:
        self._refuse_without_preprocess(file)
        for arrays, label in self.decoder.table(file.path, self.slots, file.shown):
            yield from _of_file(file, self._cut(arrays, label, file.shown))

    def _refuse_without_preprocess(self, file: File) -> None:
        if any(slot.files and slot.files.by_preprocess for slot in self.slots):
            raise ArmcError(
                f"the program was compiled with Preprocess, which it does not hold, so armc cannot read {file.shown} "
                "the same way. Give what Preprocess returns, as a .npy file."
            )

    def _is_row_of_batch(self, content: Any) -> bool:
        shape = self.slots[0].shape if len(self.slots) == 1 else ()
        if len(shape) < 2 or shape[0] == 1:
            return False
        return isinstance(content, ARRAYS) and tuple(content.shape) == shape[1:]

    def _content(self, file: File) -> contextlib.AbstractContextManager[Any]:
        suffix = file.path.suffix.lower()
        if suffix in SUFFIXES:
            if self.preprocess:
                self.decoder.did("array file", " without Preprocess, which is for other kinds of files")
            return opened(file.path, file.shown)
        if self.preprocess:
            self.decoder.did("file", " with Preprocess")
            with user_code(f"Preprocess raised on {file.shown}", self.folder):
                content = self.preprocess(file.path)
            if not isinstance(content, (*ARRAYS, Mapping, list, tuple, Iterator)):
                raise ArmcError(f"Preprocess gave a {type(content).__name__} for {file.shown}, and not tensors")
            return contextlib.nullcontext(content)
        if suffix not in (*media.PICTURES, *media.SOUNDS):
            raise ArmcError(f"{file.shown} is not a .npy, .npz, .pt, .csv, .tsv or .zip file, a picture or sound")
        self._refuse_without_preprocess(file)
        if len(self.slots) != 1:
            raise Misfit(
                f"{file.shown} is one input, and the model takes {len(self.slots)}.\n"
                "Define Preprocess(path) in the model file to give them all."
            )
        decode = self.decoder.picture if suffix in media.PICTURES else self.decoder.sound
        return contextlib.nullcontext(decode(file.path, self.slots[0], file.shown))

    def _item(self, item: Any, where: str) -> Iterator[Item]:
        """One item may hold several samples, and labels beside them."""
        is_pair = isinstance(item, (tuple, list)) and len(item) == 2
        if isinstance(item, (tuple, list)) and item and isinstance(item[0], Mapping) and self._names_all(item[0]):
            yield from self._cut([item[0][slot.name] for slot in self.slots], item[1] if is_pair else None, where)
        elif isinstance(item, Mapping):
            yield from self._named(item, where)
        else:
            given = _arrays(item)
            has_label = self._ends_in_label(item, len(given))
            yield from self._cut(self._without_state(given), item[-1] if has_label else None, where)

    def _ends_in_label(self, item: Any, arrays: int) -> bool:
        if not isinstance(item, (tuple, list)) or len(item) < 2:
            return False
        before = len(_arrays(item[:-1]))
        if before < arrays == len(self.all_slots):
            return False  # with every input given, the last is one of them, even if it could be left out as state
        return before in (len(self.slots), len(self.all_slots))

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
        unused = [key for key in unused if len(arrays[key].shape) > 1]
        if unused:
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
        arrays = [cameras.from_camera(*pair) for pair in zip(arrays, self.slots, strict=False)]
        given, arrays = arrays, [self._in_shape(*pair) for pair in zip(arrays, self.slots, strict=False)]
        is_recording = bool(arrays) and arrays[0] is not given[0]
        if is_recording and isinstance(label, Tensor) and label.shape == (len(given[0]),):  # one for each instant
            hop, rows_of_window = self.slots[0].format.hop, arrays[0][0].size // given[0].shape[1]
            label = torch.tensor(recordings.labels_of_windows(label.tolist(), rows_of_window, hop))
        columns = [split(array, slot, where) for array, slot in zip(arrays, self.slots, strict=False)]
        for index, parts in enumerate(itertools.zip_longest(*columns)):
            if any(part is None for part in parts):
                raise Misfit(f"{where} holds more samples for one input than for another")
            rows = parts[0][1]
            total = len(arrays[0]) if rows else 0
            at = f"{where}, sample {index}," if rows and rows.stop - rows.start < total else where
            sample = [
                self.decoder.values(tensor, slot, at) for (tensor, _), slot in zip(parts, self.slots, strict=True)
            ]
            count = rows.stop - rows.start if rows else (*self.slots[0].shape, 1)[0]
            yield Item(sample, labels.rows_of(label, rows, total), count, is_recording and not index)

    def _in_shape(self, array: Any, slot: Slot) -> Any:
        """A long recording is cut into windows."""
        if not isinstance(array, ARRAYS):
            return array
        if is_transposed(array, slot):
            self.remarks.note(f"swapped the last two axes of arrays to fit {slot}")
        windows = None if fits(array, slot) else recordings.as_windows(array, slot)
        if windows is None:
            return array
        self.decoder.did("array", f" as a recording with time first, cut into windows for {slot}")
        return windows


def _of_file(file: File, items: Iterable[Item]) -> Iterator[Item]:
    is_sequence = file.path.suffix.lower() not in (*SUFFIXES, *media.PICTURES)
    for at, item in enumerate(items):
        label = file.label if item.label is None else item.label
        yield Item(item.sample, label, item.rows, item.starts_sequence or (is_sequence and not at), file.shown)


def _arrays(item: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(item) if isinstance(leaf, ARRAYS)]


def _as_file(item: Any) -> File | None:
    """A path, or a pair of a path and its label."""
    path, label = item if isinstance(item, (tuple, list)) and len(item) == 2 else (item, None)
    return File(Path(path), str(path), labels.as_label(label)) if isinstance(path, PATHS) else None

"""Samples from wherever the user keeps them, checked against the model's inputs and spooled to the disk."""

import itertools
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from armc.core.errors import ArmcError
from armc.data.arrays import StoredArray, data_files, opened
from armc.frontend.model import user_code
from armc.options import Format

Sample = list[Tensor]
ARRAYS = (Tensor, np.ndarray, StoredArray)


@dataclass(frozen=True)
class Slot:
    """One tensor input of the model."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    format: Format = Format()
    is_state: bool = False
    is_mask: bool = False  # its example holds minus infinity, so its samples may too

    def per_channel(self, values: Sequence[float] | None, default: float) -> Tensor:
        tensor = torch.tensor(values or (default,))
        return tensor.reshape([-1 if axis == self.channel_axis else 1 for axis in range(len(self.shape))])

    @property
    def channel_axis(self) -> int:
        counts = {len(values) for values in (self.format.mean, self.format.std) if values} - {1}
        candidates = [1, 0] if len(self.shape) == 3 else [min(1, len(self.shape) - 1)]
        return next((axis for axis in (*candidates, len(self.shape) - 1) if {self.shape[axis]} >= counts), -1)

    def normalised(self, pixels: Tensor) -> Tensor:
        return (pixels - self.per_channel(self.format.mean, 0)) / self.per_channel(self.format.std, 1)

    def __str__(self) -> str:
        return f"{self.name}: {describe(self.shape, self.dtype)}"


def describe(shape: Sequence[int], dtype: object) -> str:
    return f"{'x'.join(map(str, shape)) or 'a scalar'} {str(dtype).removeprefix('torch.')}"


class Misfit(ArmcError):
    pass


class Samples:
    """Can be read any number of times. Memory holds one sample, however many there are."""

    def __init__(self, slots: Sequence[Slot], note: Callable[[str], None], folder: Path | None) -> None:
        self.all_slots, self.slots = slots, [slot for slot in slots if not slot.is_state]
        self.note, self.folder = note, folder
        self.starts: set[int] = set()  # where a new sequence begins, from the initial state
        self._count = 0
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115

    def __len__(self) -> int:
        return self._count

    def close(self) -> None:
        self._spool.close()

    def __iter__(self) -> Iterator[Sample]:
        sizes = [math.prod(slot.shape) * slot.dtype.itemsize for slot in self.slots]
        for index in range(self._count):
            self._spool.seek(index * sum(sizes))
            raw = [torch.frombuffer(bytearray(self._spool.read(size)), dtype=torch.uint8) for size in sizes]
            yield [data.view(slot.dtype).reshape(slot.shape) for data, slot in zip(raw, self.slots, strict=True)]

    def add_sequence(self, source: Any, name: str) -> None:
        self.starts.add(first := self._count)
        for sample in self._read(source, name):
            try:
                self._spool.write(b"".join(tensor.contiguous().numpy().tobytes() for tensor in sample))
                self._spool.flush()
            except OSError as error:
                raise ArmcError(f"cannot keep the samples in {tempfile.gettempdir()}: {error.strerror}") from error
            self._count += 1
        if self._count == first:
            raise ArmcError(f"{source if isinstance(source, (str, os.PathLike)) else name} holds no samples")

    def _read(self, source: Any, name: str) -> Iterator[Sample]:
        if isinstance(source, (str, os.PathLike)):
            yield from self._read_path(Path(source))
            return
        with user_code(f"{name} raised", self.folder):
            source = source() if callable(source) else source
            if isinstance(source, (*ARRAYS, Mapping)) or self._is_one_sample(source):
                yield from self._split(source, name)
                return
            for index, item in enumerate(source):
                yield from self._split(item, f"{name}[{index}]")

    def _is_one_sample(self, source: Any) -> bool:
        """A tuple of arrays is the inputs of one call, or inputs with labels. A list is many samples."""
        if not isinstance(source, (tuple, list)) or not source or not all(isinstance(x, ARRAYS) for x in source):
            return False
        return len(self.slots) > 1 or _is_labels(source[-1]) > _is_labels(source[0])

    def _read_path(self, path: Path) -> Iterator[Sample]:
        in_folder = path.is_dir()
        for file in data_files(path, self.note) if in_folder else [path]:
            with opened(file) as content:
                if in_folder and _is_labels(content) and not _fits(content, self.slots[0]):
                    self.note(f"passed over {file}: it holds {describe(content.shape, content.dtype)}, like labels")
                else:
                    yield from (
                        self._read(content, str(file))
                        if isinstance(content, (list, tuple))
                        else self._split(content, str(file))
                    )

    def _split(self, item: Any, where: str) -> Iterator[Sample]:
        """One item may hold several samples, and labels beside them."""
        if isinstance(item, Mapping) and not all(slot.name in item for slot in self.slots):
            arrays = {key: value for key, value in item.items() if isinstance(value, ARRAYS)}
            if len(self.slots) == 1 and arrays:
                fitting = {key: value for key, value in arrays.items() if _fits(value, self.slots[0])}
                for key, value in (fitting or arrays).items():
                    yield from self._split(value, f"{where}[{key!r}]")
                return
        if (
            isinstance(item, (tuple, list))
            and item
            and isinstance(item[0], Mapping)
            and all(slot.name in item[0] for slot in self.slots)
        ):
            item = item[0]
        if isinstance(item, Mapping) and all(slot.name in item for slot in self.slots):
            given = [item[slot.name] for slot in self.slots]
        else:
            given = [
                leaf
                for leaf in pytree.tree_leaves(dict(item) if isinstance(item, Mapping) else item)
                if isinstance(leaf, ARRAYS)
            ]
            if len(given) >= len(self.all_slots):
                given = [array for array, slot in zip(given, self.all_slots, strict=False) if not slot.is_state]
        if len(given) < len(self.slots):
            wanted = ", ".join(map(str, self.slots))
            raise Misfit(f"{where} holds {len(given)} tensors, and the model takes {len(self.slots)}: {wanted}")
        columns = [_conformed(array, slot, where) for array, slot in zip(given, self.slots, strict=False)]
        for sample in itertools.zip_longest(*columns) if columns else [()]:
            if any(tensor is None for tensor in sample):
                raise Misfit(f"{where} holds more samples for one input than for another")
            yield list(sample)


def _is_labels(array: Any) -> bool:
    return isinstance(array, ARRAYS) and math.prod(array.shape[1:]) == 1 and "float" not in str(array.dtype)


def _fits(array: Any, slot: Slot) -> bool:
    return any(_step(tuple(array.shape), shape) is not None for shape in (slot.shape, _channels_last(slot.shape)))


def _channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0], *shape[2:], shape[1]) if len(shape) > 2 else shape


def _step(found: tuple[int, ...], wanted: tuple[int, ...]) -> int | None:
    """How many rows make one sample: 0 if the whole array is one, None if it does not fit."""
    if found == wanted or (1, *found) == wanted:
        return 0
    if found[1:] == wanted:
        return 1
    return wanted[0] if found and wanted and found[1:] == wanted[1:] else None


def _conformed(array: Any, slot: Slot, where: str) -> Iterator[Tensor]:
    array = array if isinstance(array, ARRAYS) else np.asarray(array)
    found, last = tuple(array.shape), _channels_last(slot.shape)
    holds = f"{where} holds {describe(found, array.dtype)}, and the model takes {slot}"
    kind = str(array.dtype).removeprefix("torch.")
    is_pixels = kind == "uint8" and slot.dtype.is_floating_point
    layouts = [slot.shape, last][:: -1 if is_pixels else 1] if slot.format.nhwc else [slot.shape]
    if len(slot.shape) > 2 and slot.shape[1] == 1:  # one channel may have no axis at all
        layouts += [last, (slot.shape[0], *slot.shape[2:])]
    shape, step = next(((each, n) for each in layouts if (n := _step(found, each)) is not None), (None, 0))
    if shape is None:
        if _step(found, last) is not None:
            fix = f"Transpose it, or pass --input-format {slot.name}=nhwc" if len(last) == 4 else "Transpose it"
            raise Misfit(f"{holds}.\nIt looks channels-last. {fix}.")
        raise Misfit(holds)
    if is_pixels and slot.format.dtype != "uint8" and not slot.format.normalises:
        raise Misfit(
            f"{holds}.\nIf these are pixels, say how to scale them: --input-format {slot.name}=uint8,mean=...,std=..."
        )
    if kind in ("int8", "int16", "uint16") and slot.dtype.is_floating_point:
        raise Misfit(f"{holds}.\nSuch integers could be on any scale: save the floats that the model is given.")
    for start in range(0, found[0], step) if step else [0]:
        tensor = _as_tensor(array[start : start + step] if step else array[...], holds)
        if step and len(tensor) < step:  # a last, short batch is filled up with its own rows
            tensor = tensor[torch.arange(step) % len(tensor)]
        tensor = tensor.reshape(shape)
        tensor = tensor.movedim(-1, 1) if shape is last and len(last) > 2 else tensor
        at = f"{where}, sample {start // step}," if step and found[0] > step else where
        yield _checked(
            slot.normalised(tensor.reshape(slot.shape) / 255) if is_pixels else tensor.reshape(slot.shape), slot, at
        )


def _as_tensor(array: Any, holds: str) -> Tensor:
    if isinstance(array, Tensor):
        tensor = array.detach().cpu()
    elif array.dtype.kind in "biuf":
        tensor = torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    else:
        raise Misfit(holds)
    if tensor.is_complex():
        raise Misfit(holds)
    return tensor


def _checked(tensor: Tensor, slot: Slot, where: str) -> Tensor:
    converted = tensor.to(slot.dtype)
    if not slot.dtype.is_floating_point:
        if not torch.equal(converted.to(tensor.dtype), tensor):
            raise Misfit(f"{where} holds values that do not fit the model's input {slot}")
    elif bool(converted.isnan().any()):
        raise ArmcError(f"{where} holds NaN for the input {slot.name}")
    elif bool((converted.isposinf() if slot.is_mask else converted.isinf()).any()):
        raise ArmcError(f"{where} holds an infinite value for the input {slot.name}")
    return converted


def gather(
    slots: Sequence[Slot], sequences: Iterable[tuple[Any, str]], note: Callable[[str], None], folder: Path | None
) -> Samples:
    samples = Samples(slots, note, folder)
    try:
        for source, name in sequences:
            samples.add_sequence(source, name)
    except BaseException:
        samples.close()
        raise
    return samples

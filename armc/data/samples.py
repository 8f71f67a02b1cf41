"""Samples of the model's inputs, spooled to the disk, with their labels."""

import copy
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from armc.core.errors import ArmcError
from armc.data.slots import Slot, describe

__all__ = ["Sample", "Samples", "Slot", "describe", "method_of"]

Sample = list[Tensor]


class MethodSample(list[Tensor]):
    """The inputs of the method that it names."""

    def __init__(self, method: str, tensors: Iterable[Tensor]) -> None:
        super().__init__(tensors)
        self.method = method


def method_of(sample: Sample) -> str | None:
    """None stands for a model's only method."""
    return sample.method if isinstance(sample, MethodSample) else None


class _Place(NamedTuple):
    offset: int
    method: str | None
    shapes: tuple[torch.Size, ...]  # a streamed input's recordings differ in length


class Samples:
    """Can be read any number of times. Memory holds one sample, however many there are."""

    def __init__(self, slots: Sequence[Slot], methods: Mapping[str, Sequence[Slot]] | None = None) -> None:
        """`slots` are those of a sample that names none of the `methods`."""
        self.slots, self._methods = slots, methods or {}
        self.starts: set[int] = set()  # where a new sequence begins, from the initial state
        self.labels: list[Any] = []  # one for each sample, and None for a sample that has none
        self.files: list[str | None] = []  # that each sample came from
        self.numbers: list[int] = []  # that each had when it was read, before any selection
        self.classes: list[str] = []  # the labels' names, if folders or words gave them
        self._places: list[_Place] = []
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self._spool.close()

    def append(self, sample: Sample, label: Any = None, file: str | None = None) -> None:
        try:
            self._places.append(_Place(self._spool.seek(0, 2), method_of(sample), tuple(x.shape for x in sample)))
            self._spool.write(b"".join(tensor.contiguous().numpy().tobytes() for tensor in sample))
            self._spool.flush()
        except OSError as error:
            raise ArmcError(f"cannot keep the samples in {tempfile.gettempdir()}: {error.strerror}") from error
        self.numbers.append(len(self.labels))
        self.labels.append(label)
        self.files.append(file)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Sample:
        offset, method, shapes = self._places[index]
        self._spool.seek(offset)
        slots = self._methods.get(method or "", self.slots)
        tensors = [self._read(shape, slot.dtype) for shape, slot in zip(shapes, slots, strict=True)]
        return MethodSample(method, tensors) if method else tensors

    def _read(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        raw = bytearray(self._spool.read(shape.numel() * dtype.itemsize))
        return torch.frombuffer(raw, dtype=torch.uint8).view(dtype).reshape(shape)

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    @property
    def is_labelled(self) -> bool:
        return all(label is not None for label in self.labels)

    @property
    def sequences(self) -> list[range]:
        return list(itertools.starmap(range, itertools.pairwise(sorted({0, *self.starts, len(self)}))))

    def past(self, warm_up: int) -> list[int]:
        """The places of all but the first so many samples of each sequence."""
        return [at for sequence in self.sequences for at in sequence[warm_up:]]

    @property
    def methods(self) -> list[str | None]:
        return [place.method for place in self._places]

    def numbers_of(self, method: str) -> list[int]:
        """Their places among these samples."""
        return [number for number, name in enumerate(self.methods) if name in (None, method)]

    def of(self, method: str) -> Self:
        """The samples of one method."""
        part = self.select(self.numbers_of(method))
        part.slots = self._methods.get(method, self.slots)
        return part

    def select(self, indices: Iterable[int]) -> Self:
        """Some of the samples, with their labels, from the same spool. Sequences stay apart."""
        part, indices = copy.copy(self), list(indices)
        part._places, part.labels = [self._places[at] for at in indices], [self.labels[at] for at in indices]
        part.files, part.numbers = [self.files[at] for at in indices], [self.numbers[at] for at in indices]
        sequence_of = [number for number, each in enumerate(self.sequences) for _ in each]
        part.starts = {n for n, at in enumerate(indices) if not n or sequence_of[at] != sequence_of[indices[n - 1]]}
        return part

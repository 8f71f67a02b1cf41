"""Samples of the model's inputs, spooled to the disk, with their labels."""

import copy
import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from armc.core.errors import ArmcError
from armc.data.slots import Slot, describe

__all__ = ["Sample", "Samples", "Slot", "describe"]

Sample = list[Tensor]


class Samples:
    """Can be read any number of times. Memory holds one sample, however many there are."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.starts: set[int] = set()  # where a new sequence begins, from the initial state
        self.labels: list[Any] = []  # one for each sample, and None for a sample that has none
        self.classes: list[str] = []  # the folders' names, if they gave the labels
        self._sizes = [math.prod(slot.shape) * slot.dtype.itemsize for slot in slots]
        self._places: list[int] = []
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self._spool.close()

    def append(self, sample: Sample, label: Any = None) -> None:
        try:
            self._places.append(self._spool.seek(0, 2))
            self._spool.write(b"".join(tensor.contiguous().numpy().tobytes() for tensor in sample))
            self._spool.flush()
        except OSError as error:
            raise ArmcError(f"cannot keep the samples in {tempfile.gettempdir()}: {error.strerror}") from error
        self.labels.append(label)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Sample:
        self._spool.seek(self._places[index])
        raw = [torch.frombuffer(bytearray(self._spool.read(size)), dtype=torch.uint8) for size in self._sizes]
        return [data.view(slot.dtype).reshape(slot.shape) for data, slot in zip(raw, self.slots, strict=True)]

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    @property
    def is_labelled(self) -> bool:
        return all(label is not None for label in self.labels)

    @property
    def sequences(self) -> list[range]:
        return list(itertools.starmap(range, itertools.pairwise(sorted({0, *self.starts, len(self)}))))

    def select(self, indices: Iterable[int]) -> Self:
        """Some of the samples, with their labels, from the same spool. Sequences stay apart."""
        part, indices = copy.copy(self), list(indices)
        part._places, part.labels = [self._places[at] for at in indices], [self.labels[at] for at in indices]
        sequence_of = [number for number, each in enumerate(self.sequences) for _ in each]
        part.starts = {n for n, at in enumerate(indices) if not n or sequence_of[at] != sequence_of[indices[n - 1]]}
        return part

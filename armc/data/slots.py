"""The model's inputs, and how an array of the user's becomes samples for one of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from armc.core.errors import ArmcError
from armc.core.formats import Format
from armc.data.arrays import StoredArray
from armc.facts.inputs import FileReading

ARRAYS = (Tensor, np.ndarray, StoredArray)


class Misfit(ArmcError):
    pass


@dataclass(frozen=True)
class Slot:
    """One tensor input of the model."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    format: Format = Format()
    is_state: bool = False
    is_mask: bool = False  # its example holds minus infinity, so its samples may too
    example: Tensor | None = field(default=None, compare=False)  # if the user gave one
    takes_reals: bool = False  # it holds codes, and float samples are rounded to its format's scale and zero point
    time_axis: int | None = None  # of a streamed input, along which a sample may have any length
    files: FileReading | None = field(default=None, compare=False)  # of a compiled program: how `compile` read them

    @property
    def holds_reals(self) -> bool:
        return self.dtype.is_floating_point or self.takes_reals

    def with_length(self, length: int) -> "Slot":
        shape = tuple(length if axis == self.time_axis else size for axis, size in enumerate(self.shape))
        return replace(self, shape=shape)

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
    return f"{'x'.join(map(str, shape)) or 'a scalar'} {type_name(dtype)}"


def type_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def is_labels(array: Any) -> bool:
    return isinstance(array, ARRAYS) and math.prod(array.shape[1:]) == 1 and "float" not in str(array.dtype)


def fits(array: Any, slot: Slot) -> bool:
    return any(_fits_as_it_is(tuple(array.shape), each) for each in _of_each_length(array, slot))


def _fits_as_it_is(found: tuple[int, ...], slot: Slot) -> bool:
    shapes = [slot.shape, _channels_last(slot.shape), *_without_channel(slot.shape)]
    return any(_step(found, shape) is not None for shape in shapes)


def _of_each_length(array: Any, slot: Slot) -> list[Slot]:
    """The slot, and for a streamed one, what it would be if any of the array's axes were time."""
    if slot.time_axis is None:
        return [slot]
    return [slot, *map(slot.with_length, sorted(array.shape, reverse=True))]


def _channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0], *shape[2:], shape[1]) if len(shape) > 2 else shape


def _without_channel(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """One channel may have no axis at all."""
    return [(shape[0], *shape[2:])] if len(shape) > 2 and shape[1] == 1 else []


def _step(found: tuple[int, ...], wanted: tuple[int, ...]) -> int | None:
    """How many rows make one sample: 0 if the whole array is one, None if it does not fit."""
    if found == wanted or (1, *found) == wanted:
        return 0
    if found[1:] == wanted:
        return 1
    return wanted[0] if found and wanted and found[1:] == wanted[1:] else None


def is_transposed(array: Any, slot: Slot) -> bool:
    """Whether it has time first where the input has its channels first, or the reverse."""
    if len(slot.shape) != 3 or 1 in slot.shape[1:] or not fits(array, slot):
        return False
    return all(_step(tuple(array.shape), each.shape) is None for each in _of_each_length(array, slot))


def _layouts(slot: Slot, dtype: str) -> list[tuple[tuple[int, ...], bool]]:
    """The shapes in which an array may hold a sample, the likeliest first, and whether each has its channels last."""
    own, last = (slot.shape, False), (_channels_last(slot.shape), len(slot.shape) > 2)
    if slot.format.nhwc and dtype == "uint8" and slot.dtype.is_floating_point:
        layouts = [last, own]  # a camera's bytes
    elif slot.format.nhwc or len(slot.shape) == 3 or _without_channel(slot.shape):
        layouts = [own, last]
    else:
        layouts = [own]
    return layouts + [(shape, False) for shape in _without_channel(slot.shape)]


def split(array: Any, slot: Slot, where: str) -> Iterator[tuple[Tensor, slice | None]]:
    """Tensors of the slot's shape and the array's type, each with the rows that it came from, unless from all."""
    array = array if isinstance(array, ARRAYS) else np.asarray(array)
    found = tuple(array.shape)
    holds = f"{where} holds {describe(found, array.dtype)}, and the model takes {slot}"
    slot = next((each for each in _of_each_length(array, slot) if _fits_as_it_is(found, each)), slot)
    last = _channels_last(slot.shape)
    for shape, has_channels_last in _layouts(slot, type_name(array.dtype)):  # noqa: B007
        step = _step(found, shape)
        if step is not None:
            break
    else:
        if _step(found, last) is not None:
            fix = f"Transpose it, or pass --input-format {slot.name}=nhwc" if len(last) == 4 else "Transpose it"
            raise Misfit(f"{holds}.\nIt looks channels-last. {fix}.")
        raise Misfit(holds)
    for start in range(0, found[0], step) if step else [0]:
        rows = slice(start, min(start + step, found[0])) if step else None
        tensor = _as_tensor(array[rows or ...], holds)
        if step and len(tensor) < step:  # a last, short batch is filled up with its own rows
            tensor = tensor[torch.arange(step) % len(tensor)]
        tensor = tensor.reshape(shape)
        yield (tensor.movedim(-1, 1) if has_channels_last else tensor).reshape(slot.shape), rows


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


def checked(tensor: Tensor, slot: Slot, where: str) -> Tensor:
    """In the slot's type."""
    converted = tensor.to(slot.dtype)
    if not slot.dtype.is_floating_point:
        if not torch.equal(converted.double(), tensor.double()):
            raise Misfit(f"{where} holds values that do not fit the model's input {slot}")
    elif bool(converted.isnan().any()):
        raise ArmcError(f"{where} holds NaN for the input {slot.name}")
    elif bool((converted.isposinf() if slot.is_mask else converted.isinf()).any()):
        raise ArmcError(f"{where} holds an infinite value for the input {slot.name}")
    return converted

"""From a recording, with a row for each instant and a column for each channel, to the windows that an input takes."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from armc.core.errors import ArmcError
from armc.data.slots import Misfit, Slot
from armc.data.tables import Table, plain_name

_LABEL_NAMES = ("label", "labels", "class", "activity", "target", "gesture")
_CLOCK_NAMES = ("t", "ts", "index", "idx", "date", "datetime", "seconds", "secondselapsed", "millis", "micros", "ms")
_FEWEST_TICKS = 8  # of a column that only rises, for it to be taken for a clock


@dataclass(frozen=True)
class Windowing:
    """How the rows of a recording lie in one row of an input's batch."""

    shape: tuple[int, ...]
    rows: int
    has_channels_first: bool

    def windows(self, recording: np.ndarray, hop: int | None) -> np.ndarray:
        """Stacked. A rest that fills no window is dropped."""
        views = np.lib.stride_tricks.sliding_window_view(recording, self.rows, axis=0)[:: hop or self.rows]
        return (views if self.has_channels_first else views.swapaxes(1, 2)).reshape(-1, *self.shape)

    def whole(self, recording: np.ndarray, slot: Slot) -> np.ndarray:
        """For a streamed input, which takes any length."""
        shape = [-1 if axis == slot.time_axis else size for axis, size in enumerate(slot.shape)]
        return (recording.T if self.has_channels_first else recording).reshape(shape)


def windowing(slot: Slot, channels: int, *, may_flatten: bool = False) -> Windowing | None:
    """None if so many channels do not fit the input. To flatten is to lay several rows end to end on one axis."""
    shape = slot.shape[1:] if len(slot.shape) > 1 else slot.shape
    size, axes = math.prod(shape), [axis for axis, length in enumerate(shape) if length > 1]
    if slot.time_axis is not None:
        time_axis = slot.time_axis - (len(slot.shape) - len(shape))
        if size != channels * shape[time_axis]:
            return None
        return Windowing(shape, shape[time_axis], any(axis < time_axis for axis in axes))
    if channels == size:
        return Windowing(shape, 1, False)
    if len(axes) == 1 and (channels == 1 or (may_flatten and size % channels == 0)):
        return Windowing(shape, size // channels, False)
    sizes = [shape[axis] for axis in axes]
    if len(axes) != 2 or channels not in sizes:
        return None
    if sizes[0] == sizes[1]:
        raise Misfit(
            f"either axis of {slot} could be time.\nGive arrays in that shape, or define Preprocess(path) in the "
            "model file."
        )
    return Windowing(shape, size // channels, channels == sizes[0])


def label_column(table: Table, named: str | None) -> int | None:
    if named:
        return table.find(named)
    return next((at for at, name in enumerate(table.names) if plain_name(name) in _LABEL_NAMES), None)


def channel_columns(table: Table, slot: Slot, labels: int | None) -> list[int]:
    """Where none are named: those of numbers, less the labels and whatever counts time."""
    numeric = [at for at in range(len(table.names)) if at != labels and table.holds_numbers(at)]
    measured = [at for at in numeric if not _is_named_as_clock(table, at)]
    for columns in (measured, [at for at in measured if not _only_rises(table, at)]):
        if columns and windowing(slot, len(columns)):
            return columns
    example = ":".join(table.names[at] for at in measured[:3]) or "A:B:C"
    raise Misfit(
        f"{table.where} has the columns {', '.join(table.names)}, and the model takes {slot}.\n"
        f"Name one column for each channel: --input-format {slot.name}=columns={example}"
    )


def _is_named_as_clock(table: Table, column: int) -> bool:
    if table.header is None:
        return False
    name = plain_name(table.header[column])
    if not name or name.startswith(("time", "unnamed")) or name.endswith(("time", "timestamp")):
        return True
    return name in _CLOCK_NAMES and _only_rises(table, column)  # T may as well be a temperature


def _only_rises(table: Table, column: int) -> bool:
    try:
        steps = np.diff(table.numbers([column])[:, 0])
    except ArmcError:  # which is raised again if the column is used
        return False
    return len(steps) >= min(_FEWEST_TICKS, len(table.rows) - 1) > 0 and bool((steps > 0).all())


def labels_of_windows(labels: Sequence[Any], rows: int, hop: int | None) -> list[Any]:
    """Each has the label of most of its rows."""
    starts = range(0, len(labels) - rows + 1, hop or rows)
    return [Counter(labels[start : start + rows]).most_common(1)[0][0] for start in starts]


def stretches(labels: Sequence[str], shortest: int) -> Iterator[slice]:
    """Of rows with one label. One that is too short is joined to the next, or at the end to the one before."""
    start = stop = 0
    for _, rows in itertools.groupby(labels):
        stop += len(list(rows))
        if stop - start >= shortest and len(labels) - stop >= shortest:
            yield slice(start, stop)
            start = stop
    yield slice(start, None)


def as_windows(array: Any, slot: Slot) -> np.ndarray | None:
    """Of an array that is one long recording with time first. Its channels are the input's shorter axis."""
    shape = tuple(array.shape)
    sizes = [size for size in slot.shape[1:] if size > 1]
    if len(shape) != 2 or not sizes or shape[1] != (min(sizes) if len(sizes) > 1 else 1):
        return None
    window = windowing(slot, shape[1])
    if not window or shape[0] < window.rows:
        return None
    return window.windows(np.asarray(array[...]), slot.format.hop)

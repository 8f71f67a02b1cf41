"""Labels, one for each sample. That of a sample which is a batch has a row for each of its rows."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from armc.core.errors import ArmcError
from armc.core.remarks import Remarks
from armc.data.arrays import StoredArray, opened
from armc.data.recordings import label_column
from armc.data.samples import Samples
from armc.data.slots import Slot
from armc.data.tables import TABLES, read_table


def as_label(value: Any) -> Any:
    """A tensor for numbers, and anything else as it is: a Metric may make sense of it."""
    value = value[...] if isinstance(value, StoredArray) else value
    if isinstance(value, Tensor):
        return value.detach().cpu().clone()
    if isinstance(value, (list, tuple)) and not all(isinstance(each, (int, float, np.number)) for each in value):
        return value
    if isinstance(value, (int, float, list, tuple, np.ndarray, np.generic)):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else np.int64))
    return value


def from_text(cells: Sequence[str]) -> Tensor | list[str] | None:
    """Numbers if they all are, and otherwise words."""
    try:
        numbers = torch.tensor([float(cell.replace(",", ".")) for cell in cells])
    except ValueError:
        return list(cells)
    if not cells:
        return None
    return numbers.long() if torch.equal(numbers, numbers.round()) else numbers


def column_and_classes(slots: Sequence[Slot]) -> tuple[str | None, list[str]]:
    """From a format's label=COLUMN, or label=COLUMN:FIRST:SECOND, which gives the classes in the model's order."""
    column, *classes = next((slot.format.label for slot in slots if slot.format.label), "").split(":")
    return column or None, classes


def words_in(samples: Samples) -> set[str]:
    """Empty unless each label is a word, or a batch of words."""
    rows = [label if isinstance(label, (list, tuple, np.ndarray)) else [label] for label in samples.labels]
    words = [word for row in rows for word in row]
    return set(map(str, words)) if all(isinstance(word, str) for word in words) else set()


def number_words(samples: Samples, classes: Sequence[str]) -> None:
    numbers = {name.casefold(): number for number, name in enumerate(classes)}
    spelled = {word.casefold(): word for word in sorted(words_in(samples))}
    unknown = sorted(word for folded, word in spelled.items() if folded not in numbers)
    if unknown:
        raise ArmcError(f"the label {unknown[0]!r} is none of the classes that label= lists: {', '.join(classes)}")
    samples.labels = [
        torch.tensor([numbers[word.casefold()] for word in np.atleast_1d(label)]) for label in samples.labels
    ]
    samples.classes = [spelled.get(name.casefold(), name) for name in classes]


def _in_text_file(path: Path, counts: Sequence[int]) -> Any:
    """One on each line, or a table's column of labels."""
    table = read_table(path, str(path), Remarks())
    if table.header is None and not table.holds_numbers(0) and len(table.rows) - 1 in counts:
        table = replace(table, header=table.rows[0].cells, rows=table.rows[1:])
    column = 0 if len(table.names) == 1 else label_column(table, None)
    if column is None:
        raise ArmcError(f"{path} has several columns, and none that is named label")
    if len(table.names) > 1 and any(Path(cell).suffix[1:].isalpha() for cell in table.rows[0].cells):
        raise ArmcError(
            f"{path} pairs labels with files, and armc takes labels in the samples' order. Give (path, label) pairs "
            "as the samples in the model file."
        )
    return from_text(table.words(column))


def rows_of(labels: Any, rows: slice | None, total: int) -> Any:
    """The label of a sample that is these rows of an array with `total` of them, and has `labels` beside it."""
    if rows is None or (isinstance(labels, Tensor) and not labels.dim()):
        return labels
    if isinstance(labels, (Tensor, np.ndarray, list, tuple)) and len(labels) == total:
        return labels[rows] if isinstance(labels, Tensor) or rows.stop - rows.start > 1 else labels[rows.start]
    return labels if (rows.start, rows.stop) == (0, total) else None


def attach(samples: Samples, source: Any, name: str, row_counts: Sequence[int]) -> None:
    """Labels that come apart from their samples: one for each, or one for each row that the samples were made of."""
    if isinstance(source, (str, os.PathLike)) and Path(source).suffix.lower() in (*TABLES, ".txt"):
        source = _in_text_file(Path(source), (len(samples), sum(row_counts)))
    elif isinstance(source, (str, os.PathLike)):
        with opened(Path(source)) as content:
            if isinstance(content, dict):
                raise ArmcError(f"{name} must be one array, and {source} holds named ones")
            source = as_label(content)
    given = [as_label(each) for each in source]
    if len(given) != len(samples) and given and all(isinstance(each, Tensor) for each in given):
        rows = [row for each in given for row in torch.atleast_1d(each)] if len(given) != sum(row_counts) else given
        if len(rows) == sum(row_counts) and len({row.shape for row in rows}) == 1:
            given = list(torch.stack(rows).split(list(row_counts)))
    if len(given) != len(samples):
        raise ArmcError(f"{name} holds {len(given):,} labels, and there are {len(samples):,} samples")
    samples.labels, samples.classes = given, []

"""Labels, one for each sample. That of a sample which is a batch has a row for each of its rows."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from armc.core.errors import ArmcError
from armc.data.arrays import StoredArray, opened
from armc.data.samples import Samples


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


def rows_of(labels: Any, rows: slice | None, total: int) -> Any:
    """The label of a sample that is these rows of an array with `total` of them, and has `labels` beside it."""
    if rows is None or (isinstance(labels, Tensor) and not labels.dim()):
        return labels
    if isinstance(labels, (Tensor, np.ndarray, list, tuple)) and len(labels) == total:
        return labels[rows] if isinstance(labels, Tensor) or rows.stop - rows.start > 1 else labels[rows.start]
    return labels if (rows.start, rows.stop) == (0, total) else None


def attach(samples: Samples, source: Any, name: str, row_counts: Sequence[int]) -> None:
    """Labels that come apart from their samples: one for each, or one for each row that the samples were made of."""
    if isinstance(source, (str, os.PathLike)):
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

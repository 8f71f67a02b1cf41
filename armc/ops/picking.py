"""Moving values within short rows by a convolution with ones. The NPU's copies take a whole step for each row."""

import functools

import numpy as np
import numpy.typing as npt

from armc.ir.graph import Lowering
from armc.ops.kernels import ConvParams, convolve
from armc.tosa import build
from armc.tosa.autotuner import Form
from armc.tosa.dialect import Value

LONGEST_ROW, _FEWEST_ROWS = 512, 16
_FULL_DEPTH = 32  # shorter rows are taken several at a time


def picked(x: Value, length: int, picks: npt.ArrayLike, rows_at_once: int = 1) -> Value:
    """For rows of this length. Each new row has the elements at `picks`, and zero where that is outside the row."""
    ones = np.kron(np.eye(rows_at_once), np.equal.outer(np.ravel(picks), np.arange(length)))
    return convolve(build.as_rows(x, rows_at_once * length), ConvParams.exact(ones[:, None, None], 1.0, x.qparams))


def picking_forms(ctx: Lowering, name: str, x: Value, length: int, picks: npt.ArrayLike) -> dict[str, Form]:
    """Those of `picked` that are worth a trial."""
    rows, longest = x.size // length, max(length, np.size(picks))
    if not ctx.target.npu or not x.qparams.is_narrow or longest > LONGEST_ROW or rows < _FEWEST_ROWS:
        return {}
    counts = sorted({1, build.largest_factor(rows, max(_FULL_DEPTH // longest, 1))})
    return {f"{name}, {n}": functools.partial(picked, length=length, picks=picks, rows_at_once=n) for n in counts}

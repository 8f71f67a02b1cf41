"""The CPU's kernels, in NumPy and C. A call of one is a step of a schedule."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

# Importing a family of kernels registers them.
from armc.kernels import (  # noqa: F401
    arithmetic,
    conversions,
    convolutions,
    elementwise,
    float_layers,
    indexing,
    movement,
    normalization,
    products,
    reductions,
    resampling,
    spectra,
    statistics,
    wide,
)
from armc.kernels.call import KERNELS, Call, Kernel
from armc.kernels.portable import Portable

__all__ = ["KERNELS", "Call", "Kernel", "Portable", "call_of", "calls_by_operator"]


def call_of(name: str, args: Sequence[Any]) -> Call:
    """From an instruction of a .pte. One whose arguments do not fit its kernel is opaque: it has no cost and no C."""
    if name in KERNELS and KERNELS[name].accepts(args):
        return KERNELS[name](*args[:-1])
    return Portable(name, list(args))


def calls_by_operator(calls: Iterable[Call]) -> dict[str, int]:
    return dict(Counter(call.operator for call in calls).most_common())

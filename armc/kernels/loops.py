"""Estimates the instructions of ExecuTorch's Cortex-M kernels: the turns of their loops, times the cost of a turn.

`python -m benchmarks.cortex_m` fits those costs to QEMU's counts.
"""

import functools
import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path

from armc.schedule import Tensor

COSTS_FILE = Path(__file__).with_name("loop_costs.json")
FITTED_CORES = {"MVE": "M55", "DSP": "M4", "scalar": "M0+"}

Turns = Sequence[int]
Loops = tuple[str, Turns]  # the name of a path through a kernel, and the turns of each of its loops


@functools.cache
def _costs() -> dict[str, dict[str, list[float]]]:
    return dict(json.loads(COSTS_FILE.read_text()))


def instructions_in(loops: Loops, family: str) -> int | None:
    path, turns = loops
    costs = _costs().get(family, {}).get(path)
    if costs is None:
        return None
    return round(sum(cost * count for cost, count in zip(costs, turns, strict=True)))


def loop(count: int, *unrolled: int) -> Turns:
    """Once for its start, and then the turns of each unrolled body and of the tail."""
    turns = [1]
    for width in unrolled:
        whole, count = divmod(count, width)
        turns.append(whole)
    return [*turns, count]


def vector_loop(count: int, lanes: int) -> Turns:
    return loop(-(-count // lanes))


def nest(*loops: Turns) -> Turns:
    return [math.prod(turns) for turns in itertools.product(*loops)]


def byte_loop(family: str, count: int) -> Turns:
    return vector_loop(count, 16) if family == "MVE" else loop(count, 4)


def memcpy_loop(count: int) -> Turns:
    """Rows of other lengths lose their alignment."""
    if count % 4:
        return [1, 0, 0, 0, count, 1]
    return [*loop(count, 64, 16, 4)[:-1], 0, 0]


def copy_loop(family: str, count: int) -> Turns:
    """CMSIS-NN has its own for Helium."""
    return vector_loop(count, 16) if family == "MVE" else memcpy_loop(count)


def size(x: Tensor, start: int = 0, stop: int | None = None) -> int:
    return math.prod(x.shape[start:stop])


def taps_inside(x: Tensor, out: Tensor, taps: Turns, stride: Turns, pad: Turns, dilation: Turns = (1, 1)) -> int:
    """Over all windows, those that read no padding."""
    total = x.shape[0]
    for axis in (0, 1):
        first_end, step = (taps[axis] - 1) * dilation[axis] + 1 - pad[axis], stride[axis]
        overhangs = pad[axis], first_end + (out.shape[1 + axis] - 1) * step - x.shape[1 + axis]
        outside = sum(max(each, 0) * (each + step) / (2 * step * dilation[axis]) for each in overhangs)
        total *= max(round(out.shape[1 + axis] * taps[axis] - outside), out.shape[1 + axis])
    return total

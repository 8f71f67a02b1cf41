"""Estimates the instructions of a Cortex-M kernel call: the turns of its loops, times what a turn of each takes.

`python -m benchmarks.cortex_m` fits those costs to QEMU's counts.
"""

import functools
import json
from pathlib import Path

from armc.pte.program import Instruction
from armc.report.kernel_loops import loops_of

COSTS_FILE = Path(__file__).with_name("loop_costs.json")
FITTED_CORES = {"MVE": "M55", "DSP": "M4", "scalar": "M0+"}


@functools.cache
def _costs() -> dict[str, dict[str, list[float]]]:
    return dict(json.loads(COSTS_FILE.read_text()))


def instructions_of(call: Instruction, family: str) -> int | None:
    """None for a kernel that has no estimate, such as a portable one in float."""
    try:
        path, turns = loops_of(call, family) or ("", [])
        return round(sum(cost * count for cost, count in zip(_costs()[family][path], turns, strict=True)))
    except (LookupError, ArithmeticError, AttributeError, TypeError, ValueError):  # a file may give it any arguments
        return None

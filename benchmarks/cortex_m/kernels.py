"""python -m benchmarks.cortex_m.kernels [COUNT]

Runs each kind of generated kernel on 500 random layers for each family, under QEMU, against the host's reference.
Images take turns among GCC and Clang and their levels. It also gives the error of the estimate of instructions, which
is made for GCC at -O2.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.codegen import random_layers, sweep
from tests.firmware.toolchains import LEVELS, TOOLCHAINS

LAYERS_IN_AN_IMAGE = 50  # the board has 512 kB for code
LEAST_MEASURED = 2000  # instructions, of which a tick of the clock is 2%


def wrong_seeds(kind: object, family: str, count: int, folder: Path) -> tuple[list[int], list[float]]:
    """And the estimates' errors."""
    builds = itertools.cycle(itertools.product(reversed(LEVELS), TOOLCHAINS))
    wrong, errors = [], []
    for first, (level, toolchain) in zip(range(0, count, LAYERS_IN_AN_IMAGE), builds, strict=False):
        seeds = range(first, min(first + LAYERS_IN_AN_IMAGE, count))
        cases = sweep.random_cases(kind, family, seeds)
        failed, counts = sweep.run(cases, folder, sweep.CORES[family], level, toolchain=toolchain)
        for seed, case, instructions in zip(seeds, cases, counts, strict=True):
            if any(case is each for each in failed):
                wrong.append(seed)
            if (toolchain, level) == ("gcc", "-O2") and instructions >= LEAST_MEASURED:
                errors.append(abs(case.kernel.cost.instructions / instructions - 1))
    return wrong, errors


def main(count: int = 500) -> int:
    total = 0
    with tempfile.TemporaryDirectory() as folder:
        for family, kind in itertools.product(sweep.CORES, random_layers.KINDS):
            wrong, errors = wrong_seeds(kind, family, count, Path(folder))
            line = f"{family:6} {kind.__name__:12} {count - len(wrong)} of {count} equal"
            if errors:
                line += f"; the estimate is off by {np.median(errors):.0%} in the median and {max(errors):.0%} at most"
            print(f"{line}; wrong seeds: {wrong}" if wrong else line, flush=True)
            total += len(wrong)
    return int(total > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

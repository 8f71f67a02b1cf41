"""python -m benchmarks.cortex_m.programs [COUNT]

Runs the self-tests of 100 random programs under QEMU, on an M55 and an M4, built by GCC and Clang at four levels.
"""

import itertools
import sys
import tempfile
from pathlib import Path

from tests.firmware import random_programs
from tests.firmware.toolchains import LEVELS, TOOLCHAINS

PROGRAMS_IN_AN_IMAGE = 10  # the board has 512 kB for code


def failures(core: str, seeds: range) -> list[str]:
    found = []
    with tempfile.TemporaryDirectory() as name:
        sources = [random_programs.write(seed, core, Path(name)) for seed in seeds]
        for toolchain, level in itertools.product(TOOLCHAINS, LEVELS):
            failed = random_programs.failures(sources, core, toolchain, level, Path(name))
            found += [f"{program} with {toolchain} {level}" for program in failed]
    return found


def main(count: int = 100) -> int:
    total = 0
    for first in range(0, count, PROGRAMS_IN_AN_IMAGE):
        seeds = range(first, min(first + PROGRAMS_IN_AN_IMAGE, count))
        for core in ("cortex-m55", "cortex-m4"):
            failed = failures(core, seeds)
            print(f"{core}, programs {seeds[0]} to {seeds[-1]}: {', '.join(failed) or 'all passed'}", flush=True)
            total += len(failed)
    return int(total > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

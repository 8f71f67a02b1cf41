"""python -m benchmarks.cortex_m IMAGES {sweep | fit | check PROGRAM.pte...}

sweep   compares the real kernels with their Python references
fit     writes the costs that the estimate of instructions rests on
check   compares that estimate with the count, for programs whose first kernel quantizes their input

IMAGES holds m0plus.elf, m4.elf and m55.elf: ExecuTorch's runtime with the cortex_m kernels, and the portable ones that
move int8 data. Through semihosting, each runs m.pte on the samples in in.bin, writes their outputs to out.bin, and
prints "ticks N" with SysTick's count for the second sample.
"""

import sys
from pathlib import Path

from benchmarks.cortex_m.board import MACHINES, Board
from benchmarks.cortex_m.fit import check, fit
from benchmarks.cortex_m.sweep import sweep


def boards(images: str) -> list[Board]:
    return [Board(Path(images, f"{name}.elf")) for name in MACHINES]


match sys.argv[1:]:
    case [images, "sweep"]:
        sys.exit(sum(map(sweep, boards(images))) > 0)
    case [images, "fit"]:
        fit(boards(images))
    case [images, "check", *programs] if programs:
        for program in programs:
            check(boards(images), Path(program))
    case _:
        sys.exit(__doc__)

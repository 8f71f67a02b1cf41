"""For --max-sram on a Cortex-M: the layers around the largest tensors run on a few rows at a time.

That takes more instructions, since the rows where tiles overlap are computed twice.
"""

from collections.abc import Callable
from typing import NamedTuple

from armc.backends.builds import Build, build
from armc.facts.report import Report
from armc.options import Options
from armc.search.recipe import RowTiles
from armc.search.row_tiles import candidates, in_row_tiles

_TILE_COUNTS = (2, 4, 8, 16)
_MOST_STAGES = 3


class _Attempt(NamedTuple):
    sram_bytes: int
    excess_bytes: int  # over the limit, added up over the layers: unlike the peak, it falls with each tiled stage
    instructions: int
    built: Build


def fit_by_tiles(
    fastest: Build, limit: int, options: Options, report_of: Callable[[Build], Report]
) -> tuple[Build, bool]:
    """The fastest build that fits, or else the smallest, and whether that is still over the limit."""

    def measured(built: Build) -> _Attempt:
        report = report_of(built)
        instructions = sum(method.cpu_instructions or 0 for method in report.methods)
        layers = [layer for method in report.methods for layer in method.layers]
        excess = sum(max((layer.sram_bytes_for(options.as_firmware) or 0) - limit, 0) for layer in layers)
        return _Attempt(report.memory_for(options.as_firmware).sram_bytes or 0, excess, instructions, built)

    best = smallest = measured(fastest)
    for _ in range(_MOST_STAGES):  # tiles for one stage may move the peak to a later one
        if best.sram_bytes <= limit:
            break
        module, attempts = best.built.module, [best]
        for end in dict.fromkeys(each.until for each in candidates(module)):
            height = next(node.shape[1] for node in module.nodes() if node.name == end)
            for count in (count for count in _TILE_COUNTS if count <= height):
                attempts.append(measured(build(in_row_tiles(module, RowTiles(end, count)), options, None)))
                if attempts[-1].sram_bytes <= limit:
                    break
        fitting = [attempt for attempt in attempts if attempt.sram_bytes <= limit]
        if fitting:
            return min(fitting, key=lambda attempt: attempt.instructions).built, False
        smallest = min(smallest, *attempts, key=lambda attempt: (attempt.sram_bytes, attempt.instructions))
        closest = min(attempts, key=lambda attempt: (attempt.excess_bytes, attempt.instructions))
        if closest is best:
            break
        best = closest
    return smallest.built, smallest.sram_bytes > limit

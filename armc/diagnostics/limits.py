"""What holds the NPU back: each operation's bound, and the one setting that would help most."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from armc.backends.builds import Build
from armc.core.errors import ArmcError, Refusal
from armc.facts.report import Report, Setting
from armc.options import Options
from armc.report import board_fit, words
from armc.targets import TARGETS
from armc.targets.vela import Vela, VelaResult

_WAITS = ("weight fetch", "memory")
_WAITING = 1.1  # an operation that takes this many times its computing waits for something
_LEAST_CYCLES, _LEAST_GAIN = 10_000, 0.1
_MOST_FLASH = 16 * 2**20  # Vela takes too long to compile more again


def bound_of(operation: Mapping[str, str], vela: Vela) -> str:
    """For a row of Vela's table of operations."""
    cycles, decoding, computing = (int(operation[key]) for key in ("op_cycles", "wd_cycles", "npu_cycles"))
    has_weights = any(kind in operation["operator"] for kind in ("Conv", "FullyConnected"))
    if not has_weights and operation["operator"] != "MatMul":
        return "elementwise"
    if max(cycles, decoding) <= _WAITING * computing:
        return _computing(operation, vela)
    waits_for_weights = vela.weight_memory != "sram" and int(operation.get("Sram_ac") or 0) < cycles
    return "weight fetch" if has_weights and (decoding > cycles or waits_for_weights) else "memory"


def _computing(operation: Mapping[str, str], vela: Vela) -> str:
    """Each output takes its time whatever the MACs do, so a layer with few products for each leaves most idle."""
    needed = vela.npu.cycles_for(int(operation["mac_count"]))
    is_mostly_idle = 2 * needed < int(operation["npu_cycles"])
    is_shallow = 2 * needed < int(operation.get("outputs", 0))
    return "outputs" if is_mostly_idle and is_shallow else "MACs"


def cycles_by_use(result: VelaResult) -> dict[str, int]:
    """Of an operation that waits, only the cycles beyond its computing count as waiting."""
    uses = Counter({"weight fetch": result.decoder_waits})
    for operation in result.tables.get("perf", []):
        bound, cycles = bound_of(operation, result.settings), int(operation["op_cycles"])
        if bound in _WAITS:
            computing = min(int(operation["npu_cycles"]), cycles)
            uses[_computing(operation, result.settings)] += computing
            cycles -= computing
        uses[bound] += cycles
    return dict((+uses).most_common())


def best_settings(
    built: Build, options: Options, report_of: Callable[[Build, Options], Report]
) -> list[Setting | None]:
    """For each method. Vela compiles the same graphs again, with each setting that the figures point to."""
    best: list[Setting | None] = [None] * len(built.placements)
    if not built.vela or built.cost.cycles < _LEAST_CYCLES or built.cost.flash > _MOST_FLASH:
        return best
    now = report_of(built, options)
    for flags, changes in _candidates(now, built.vela, options):
        with contextlib.suppress(ArmcError, Refusal):  # a vendor's file may have no such mode
            other = replace(options, **changes)
            assert other.vela
            tried = report_of(built.with_vela(other.vela, other), other)
            memory = tried.memory_for(options.as_firmware)
            if other.setup and not board_fit.fits(other.setup, memory, {}, as_firmware=options.as_firmware):
                continue
            for at, (before, after) in enumerate(zip(now.methods, tried.methods, strict=True)):
                known, cycles = best[at], after.corrected_npu_cycles or 0
                if cycles < (known.npu_cycles if known else (before.corrected_npu_cycles or 0) * (1 - _LEAST_GAIN)):
                    best[at] = Setting(flags, cycles, tried.memory.sram_bytes)
    return best


def _candidates(report: Report, vela: Vela, options: Options) -> Iterator[tuple[str, dict[str, Any]]]:
    uses = words.cycles_by_use(report.methods)
    may_move = vela.weight_memory != "sram" and sum(uses[use] for use in _WAITS) >= _LEAST_GAIN * uses.total()
    if may_move:
        yield "--memory-mode Sram_Only", {"memory_mode": "Sram_Only"}
    if options.optimise.capitalize() == "Size":
        yield "--optimise Performance", {"optimise": "Performance"}
    elif options.arena_cache_size is not None:
        yield "no --arena-cache-size", {"arena_cache_size": None}
    elif not may_move and not options.board:  # the chip is seldom free to choose, so this is the last resort
        size = (vela.npu.family, 2 * vela.npu.macs * vela.npu.cores)
        for each in TARGETS:
            if each.npu and (each.npu.family, each.npu.macs * each.npu.cores) == size:
                yield f"--target {each.name}", {"target": each.name}

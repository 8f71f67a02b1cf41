"""For --max-sram: the fastest schedule that fits, or else the smallest."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from armc import native
from armc.backends.lower import Region
from armc.backends.place import Placement, lowering_for, place
from armc.core.dag import Graph
from armc.core.errors import Refusal
from armc.ir.graph import Node
from armc.options import Options, parse_size
from armc.report.model import Report
from armc.targets.vela import Vela

# Vela takes the arena size as a goal that it may miss, so a few lower ones are tried too.
_SHARES = (1.0, 0.95, 0.8, 0.6)
# Where the program lies in SRAM, its record has yet to grow by the accuracy figures.
_RECORD_RESERVE = 512


@dataclass(frozen=True)
class Schedule:
    placement: Placement
    vela: Vela | None
    is_least: bool = False


def fit_sram(
    graph: Graph[Node], fastest: Schedule, options: Options, report_of: Callable[[Schedule], Report]
) -> Schedule:
    vela = fastest.vela
    assert vela and options.max_sram is not None
    limit = parse_size(options.max_sram) - _RECORD_RESERVE * (vela.weight_memory == "sram" and not options.strip)
    first = report_of(fastest).main
    if (first.memory.sram_bytes or 0) <= limit:
        return fastest
    room = limit - sum(
        use.bytes or 0 for use in first.memory.uses if use.memory == "sram" and "scratch" not in use.name
    )
    settings = [replace(vela, optimise="Performance", arena_cache_size=max(int(room * share), 0)) for share in _SHARES]
    settings += [replace(vela, optimise="Size")] * (not vela.has_fast_scratch)
    # Reshaped forms keep Vela from running layers in stripes, so the plain ones may fit where they do not.
    plain = lowering_for(options, optimize=False)
    placements = [fastest.placement]
    if any(region.rewrites for region in fastest.placement.regions):
        placements.append(place(graph, options, plain))

    def compiled(trial: Schedule) -> Schedule:
        steps = [replace(step) if isinstance(step, Region) else step for step in trial.placement.steps]
        try:
            for region in (step for step in steps if isinstance(step, Region)):
                region.compile(plain, trial.vela)
        except Refusal:
            return fastest
        return replace(trial, placement=replace(trial.placement, steps=steps))

    trials = [Schedule(placement, setting) for placement in placements for setting in dict.fromkeys(settings)]
    schedules = [fastest, *native.in_parallel(compiled, trials)]
    figures = [
        (method.memory.sram_bytes or 0, method.npu_cycles or 0)
        for method in (report_of(each).main for each in schedules)
    ]
    fitting = [
        at for _, _, at in sorted((cycles, sram, at) for at, (sram, cycles) in enumerate(figures) if sram <= limit)
    ]
    smallest = sorted(range(len(schedules)), key=figures.__getitem__)
    best = next(at for at in (*fitting, *smallest) if schedules[at] is fastest or _is_right(schedules[at]))
    return replace(schedules[best], is_least=best not in fitting)


def _is_right(schedule: Schedule) -> bool:
    try:
        for region in schedule.placement.regions:
            region.check()
    except Refusal:
        return False
    return True

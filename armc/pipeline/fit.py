"""For --max-sram: the fastest schedule that fits, or else the smallest."""

from collections.abc import Callable
from dataclasses import replace

from armc import native
from armc.errors import Refusal
from armc.options import Options, parse_size
from armc.pipeline.lower import Region
from armc.pipeline.network import Network
from armc.pipeline.package import package
from armc.pipeline.place import Placement, lowering_for, place
from armc.targets.vela import Vela

# Vela takes the arena size as a goal that it may miss, so a few lower ones are tried too.
_SHARES = (1.0, 0.9, 0.75, 0.5)
# The record grows by its accuracy figures and warnings after this.
_RECORD_RESERVE = 1024


def fit_sram(
    network: Network, placement: Placement, options: Options, program_bytes: Callable[[], int]
) -> tuple[Vela, Placement]:
    vela = options.vela
    assert vela and options.max_sram is not None
    room = parse_size(options.max_sram)
    room -= 0 if vela.has_fast_scratch else sum(package(network, placement, options).arenas)
    room -= program_bytes() + _RECORD_RESERVE if vela.weight_memory == "sram" else 0

    def figures(candidate: tuple[Vela, Placement]) -> tuple[int, int]:
        results = [each.compiled.vela for each in candidate[1].regions if each.compiled and each.compiled.vela]
        sram = max((each.fast_scratch if vela.has_fast_scratch else each.scratch for each in results), default=0)
        return sram, sum(each.cycles for each in results)

    candidates = [(vela, placement)]
    if figures(candidates[0])[0] <= room:
        return candidates[0]
    goals = [replace(vela, optimise="Performance", arena_cache_size=max(int(room * share), 0)) for share in _SHARES]
    settings = [*dict.fromkeys(goals), *[replace(vela, optimise="Size")] * (not vela.has_fast_scratch)]
    plain = lowering_for(options, thrifty=False)

    def scheduled(base: Placement, setting: Vela) -> tuple[Vela, Placement]:
        steps = [replace(step) if isinstance(step, Region) else step for step in base.steps]
        try:
            for step in steps:
                if isinstance(step, Region):
                    step.compile(plain, setting)
        except Refusal:
            return vela, base
        return setting, replace(base, steps=steps)

    # Reshaped forms keep Vela from running layers in stripes, so the plain ones may fit where they do not.
    bases = [placement]
    if any(region.rewrites for region in placement.regions):
        bases.append(place(network.graph, options, plain))
    candidates += native.in_parallel(
        lambda pair: scheduled(*pair), [(base, each) for base in bases for each in settings]
    )
    fitting = [each for each in candidates if figures(each)[0] <= room]
    return min(fitting, key=lambda each: figures(each)[::-1]) if fitting else min(candidates, key=figures)

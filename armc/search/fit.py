"""For --max-sram: the fastest schedule that fits, or else the smallest."""

from collections.abc import Callable
from dataclasses import replace

from armc import native
from armc.backends.builds import Build, build
from armc.core.errors import Refusal
from armc.facts.report import Memory, Report
from armc.options import Options, parse_size
from armc.targets.vela import Vela
from armc.tosa.autotuner import Costs
from armc.tosa.tuning import for_stripes

# Vela takes the arena size as a goal that it may miss, so a few lower ones are tried too.
_SHARES = (1.0, 0.95, 0.8, 0.6)
# Where the program lies in SRAM, its record has yet to grow by the accuracy figures.
_RECORD_RESERVE = 512


def fit_sram(
    fastest: Build, options: Options, costs: Costs | None, report_of: Callable[[Build], Report], *, checked: bool = True
) -> tuple[Build, bool]:
    """The build, and whether it is the least that armc can find and still over the limit."""
    vela = fastest.vela
    assert vela and options.max_sram is not None
    has_record = not (options.strip or options.as_firmware)
    limit = parse_size(options.max_sram) - _RECORD_RESERVE * (vela.weight_memory == "sram" and has_record)

    def measured(built: Build) -> tuple[Memory, int]:
        report = report_of(built)
        return report.memory_for(options.as_firmware), sum(method.npu_cycles or 0 for method in report.methods)

    first = measured(fastest)[0]
    if (first.sram_bytes or 0) <= limit:
        return fastest, False
    room = limit - sum(use.bytes or 0 for use in first.uses if use.memory == "sram" and "scratch" not in use.name)
    settings = [replace(vela, optimise="Performance", arena_cache_size=max(int(room * share), 0)) for share in _SHARES]
    if not vela.has_fast_scratch:
        settings.append(replace(vela, optimise="Size"))
    settings = [each for setting in settings for each in setting.with_and_without_chaining()]
    # Reshaped forms keep Vela from running layers in stripes, so the plain ones may fit where they do not.
    lowered, rivals = [fastest], {site: each for region in fastest.regions for site, each in region.rivals.items()}
    attempts = for_stripes(fastest.choices, rivals)
    changes = attempts[-1] if attempts else {}
    if changes:
        overrides = {**fastest.choices, **changes}
        lowered.append(build(fastest.module, options, costs, overrides, checked=checked))
    if any(region.rewrites for region in fastest.regions):
        lowered.append(build(fastest.module, options, costs, changes, optimize=False, checked=checked))

    def rescheduled(trial: tuple[Build, Vela]) -> Build:
        try:
            return trial[0].with_vela(trial[1], options)
        except Refusal:
            return fastest

    trials = [(each, setting) for each in lowered for setting in dict.fromkeys(settings)]
    builds = [fastest, *native.in_parallel(rescheduled, trials)]
    figures = [(memory.sram_bytes or 0, cycles) for memory, cycles in map(measured, builds)]
    fitting = [
        at for _, _, at in sorted((cycles, sram, at) for at, (sram, cycles) in enumerate(figures) if sram <= limit)
    ]
    smallest = sorted(range(len(builds)), key=figures.__getitem__)
    best = next(at for at in (*fitting, *smallest) if builds[at] is fastest or not checked or builds[at].passes_check())
    return builds[best], best not in fitting

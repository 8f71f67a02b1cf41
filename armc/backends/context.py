"""Prices the close calls of a region again, in the whole region.

A trial of one form cannot show what Vela fuses, copies or runs in stripes beside it. So the region is compiled again
with the forms that lost narrowly, the other order of a sum's operands, and a tighter arena. The trials are rationed
by the region's size and not by the clock, so that each machine gives the same bytes.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from armc.backends.lower import Refused, Region, lower
from armc.core.errors import Refusal
from armc.ir.graph import Lowering
from armc.targets.cost import Cost
from armc.targets.vela import Vela
from armc.tosa.autotuner import Choices, Rival, Site
from armc.tosa.tuning import for_stripes

# Trials are rationed by size and not by the clock, so that each machine gives the same bytes. A TOSA operator takes
# as long to compile as 256 bytes of weights do, and the ration is about half a second.
_RATION, _BYTES_FOR_AN_OPERATOR, _MOST_TRIALS = 2400, 256, 6
_NEGLIGIBLE = 0.005  # of a region's figure
_TIGHTER = (0.95, 0.99)  # of the scratch. Vela fills spare SRAM with weights, even where that gains nothing


def reconsidered(ctx: Lowering, vela: Vela, region: Region) -> Region:
    """The best that is found, not yet checked. It may be the region itself."""
    if not region.compiled or sum(not node.op.is_view for node in region.nodes) < 2:
        return region
    if (
        vela.arena_cache_size is not None
        and not vela.has_fast_scratch
        and _cost(region).scratch > vela.arena_cache_size
    ):
        return _within(ctx, vela, region, vela.arena_cache_size)
    if not ctx.choose.optimize:
        return region
    trials = min(
        _RATION // (len(region.tosa.operators) // 2 + _cost(region).flash // _BYTES_FOR_AN_OPERATOR), _MOST_TRIALS
    )
    best = region
    for changes in list(_close_calls(region))[:trials]:
        other = _rebuilt(ctx, vela, best, changes)
        if other and _cost(other).weighed() < _cost(best).weighed() * (1 - _NEGLIGIBLE):
            best = other
    return _tightened(ctx, vela, best) if trials and vela.is_free_with_sram else best


def _cost(region: Region) -> Cost:
    assert region.compiled and region.compiled.vela
    return region.compiled.vela.cost


def _close_calls(region: Region) -> Iterator[Choices]:
    """The most promising first. Like choices change together, as in the layers of a transformer."""
    sites = defaultdict[tuple[str, Rival], list[Site]](list)
    for site, rivals in region.rivals.items():
        for rival in rivals:
            sites[region.choices[site], rival].append(site)
    cycles = _cost(region).cycles
    stakes = {key: len(alike) * (key[1].stake or cycles * 4 * _NEGLIGIBLE) for key, alike in sites.items()}
    for key in sorted(stakes, key=stakes.__getitem__, reverse=True):
        if stakes[key] > cycles * 2 * _NEGLIGIBLE:
            yield dict.fromkeys(sites[key], key[1].name)


def _rebuilt(ctx: Lowering, vela: Vela, region: Region, changes: Choices) -> Region | None:
    before = ctx.choose.overrides
    changed = {site.owner for site in changes}  # whose later choices are made anew
    kept = {site: name for site, name in region.choices.items() if site.owner not in changed}
    ctx.choose.overrides = {**kept, **changes, **before}
    try:
        other = lower(ctx, region.nodes) if changes else replace(region)
        other.compile(ctx.target, vela)
    except (Refusal, Refused):
        return None
    finally:
        ctx.choose.overrides = before
    return other if other.compiled else None


def _tightened(ctx: Lowering, vela: Vela, region: Region) -> Region:
    """With less scratch, if that costs next to nothing."""
    old = _cost(region)
    for share in _TIGHTER:
        other = _rebuilt(ctx, replace(vela, arena_cache_size=int(old.scratch * share)), region, {})
        if not other or _cost(other).scratch > old.scratch * (1 - _NEGLIGIBLE):
            break
        if max(_cost(other).cycles / old.cycles, _cost(other).flash / old.flash) <= 1 + _NEGLIGIBLE:
            return other
    return region


def _within(ctx: Lowering, vela: Vela, region: Region, limit: int) -> Region:
    """The first that keeps to the limit, or else the smallest."""
    smallest = region
    for changes in ({}, *for_stripes(region.choices, region.rivals)):
        for settings in vela.with_and_without_chaining():
            other = _rebuilt(ctx, settings, region, changes) if changes or settings != vela else None
            if other and _cost(other).scratch <= limit:
                return other
            smallest = min(smallest, other or smallest, key=lambda each: _cost(each).scratch)
    return smallest

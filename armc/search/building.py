"""From a quantization plan to a build, with the forms and the schedule that a recipe asks for."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from armc.backends.builds import Build, build
from armc.backends.place import costs_for
from armc.core.errors import Refusal
from armc.facts.report import Report
from armc.ir.module import Module
from armc.options import Options, parse_size
from armc.quantization.applying import apply
from armc.quantization.planning import Plan
from armc.search.core_memory import fit_by_tiles
from armc.search.fit import fit_sram
from armc.search.recipe import Recipe, RowTiles
from armc.search.row_tiles import candidates, in_row_tiles
from armc.search.sideways import is_mostly_narrow, on_its_side
from armc.tosa.autotuner import MARGIN, Costs

_TILE_COUNTS = (2, 4, 8, 16, 32)
_WORTH_MORE_TILES = 0.9  # of the best figure so far


@dataclass
class Builder:
    options: Options
    report_of: Callable[[Build], Report]
    costs: Costs | None = field(init=False)

    def __post_init__(self) -> None:
        self.costs = costs_for(self.options)

    def applied(self, plan: Plan, recipe: Recipe) -> Module:
        module = apply(plan, fold_state=self.options.fold_quantize)
        return in_row_tiles(module, recipe.bands) if recipe.bands else module

    def __call__(self, module: Module, recipe: Recipe, *, checked: bool = True) -> tuple[Build, bool]:
        """And whether the limit on SRAM is out of reach. A build that is not `checked` serves for its costs alone."""
        return self.within_sram(self.fastest(module, recipe, checked=checked), recipe, checked=checked)

    def within_sram(self, built: Build, recipe: Recipe, *, checked: bool) -> tuple[Build, bool]:
        limits = [parse_size(each) for each in (self.options.max_sram, recipe.sram_limit) if each is not None]
        if limits and self.options.resolved_target.core:
            return fit_by_tiles(built, min(limits), self.options, self.report_of)
        if not limits or not built.vela:
            return built, False
        return self._within(built, min(limits), may_tile=not recipe.bands, checked=checked)

    def fastest(self, module: Module, recipe: Recipe, *, checked: bool = True) -> Build:
        """Whatever the limit on SRAM."""
        options = self.options
        built = build(module, options, self.costs, optimize=not recipe.plain_forms, checked=checked)
        if built.vela and not (built.refusals or recipe.plain_forms) and is_mostly_narrow(module):
            turned = build(on_its_side(module), options, self.costs, checked=checked)
            if not turned.refusals and turned.cost.weighed() < MARGIN * built.cost.weighed():
                built = turned
        if built.vela and built.vela.npu.has_fast_decoder and recipe.fast_decoder is not None:
            with contextlib.suppress(Refusal):
                other = built.with_vela(replace(built.vela, fast_decoder=recipe.fast_decoder), options)
                built = other if not checked or other.passes_check() else built
        if recipe.scratch_goal is not None and built.cost.scratch > recipe.scratch_goal:
            built = self._with_less_scratch(built, recipe.scratch_goal, checked=checked)
        return built

    def _with_less_scratch(self, built: Build, goal: int, *, checked: bool) -> Build:
        if not built.vela or not built.vela.is_free_with_sram:
            return built
        best = built
        for settings in replace(built.vela, arena_cache_size=goal).with_and_without_chaining():
            with contextlib.suppress(Refusal):
                other = replace(built.with_vela(settings, self.options), vela=built.vela)
                if other.cost.weighed() < best.cost.weighed() and (not checked or other.passes_check()):
                    best = other
            if best.cost.scratch <= goal:
                break
        return best

    def _within(self, fastest: Build, limit: int, *, may_tile: bool, checked: bool) -> tuple[Build, bool]:
        module, limited = fastest.module, replace(self.options, max_sram=limit)
        best, is_over = fit_sram(fastest, limited, self.costs, self.report_of, checked=checked)
        if not is_over or not may_tile:
            return best, is_over
        # Vela runs no reduction, transpose or resize in stripes. Tiles of rows can, at the price of more commands.
        for end in dict.fromkeys(each.until for each in candidates(module)):
            height = next(node.shape[1] for node in module.nodes() if node.name == end)
            for count in (count for count in _TILE_COUNTS if 2 * count <= height):
                tiled = build(in_row_tiles(module, RowTiles(end, count)), self.options, self.costs, checked=checked)
                attempt, is_still_over = fit_sram(tiled, limited, self.costs, self.report_of, checked=checked)
                if is_over:
                    is_better = not is_still_over or attempt.cost.scratch < _WORTH_MORE_TILES * best.cost.scratch
                else:  # smaller tiles may leave room for faster forms
                    is_better = not is_still_over and attempt.cost.cycles < _WORTH_MORE_TILES * best.cost.cycles
                if not is_better:
                    break
                best, is_over = attempt, is_still_over
            if not is_over:
                break
        return best, is_over

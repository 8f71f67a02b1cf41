"""From a quantization plan to a build, with the forms and the schedule that a recipe asks for."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from armc.backends.builds import Build, build
from armc.backends.place import costs_for
from armc.core.errors import Refusal
from armc.ir.module import Module
from armc.options import Options
from armc.quantization.applying import apply
from armc.quantization.planning import Plan
from armc.report.model import Report
from armc.search.bands import in_bands
from armc.search.fit import fit_sram
from armc.search.recipe import Recipe
from armc.tosa.autotuner import Costs


@dataclass
class Builder:
    options: Options
    report_of: Callable[[Build], Report]
    costs: Costs | None = field(init=False)

    def __post_init__(self) -> None:
        self.costs = costs_for(self.options)

    def applied(self, plan: Plan, recipe: Recipe) -> Module:
        module = apply(plan, fold_state=self.options.fold_quantize)
        return in_bands(module, recipe.bands) if recipe.bands else module

    def __call__(self, module: Module, recipe: Recipe, *, checked: bool = True) -> tuple[Build, bool]:
        """And whether the limit on SRAM is out of reach. A build that is not `checked` serves for its costs alone."""
        options = self.options
        built = build(module, options, self.costs, optimize=not recipe.plain_forms, checked=checked)
        if built.vela and built.vela.npu.has_fast_decoder and recipe.fast_decoder is not None:
            with contextlib.suppress(Refusal):
                other = built.with_vela(replace(built.vela, fast_decoder=recipe.fast_decoder), options)
                built = other if not checked or other.passes_check() else built
        limit = options.max_sram if recipe.sram_limit is None else recipe.sram_limit
        if limit is None or not built.vela:
            return built, False
        return fit_sram(built, replace(options, max_sram=limit), self.costs, self.report_of, checked=checked)

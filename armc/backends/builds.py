"""One way to build a module: a plan, each method's placement, and Vela's settings."""

from dataclasses import dataclass, replace

from armc.backends.lower import Region
from armc.backends.package import package, parameter_methods
from armc.backends.place import Placement, place
from armc.core.errors import Refusal
from armc.ir.graph import Node
from armc.ir.module import Module
from armc.options import Options
from armc.pte import program
from armc.targets.vela import Vela
from armc.tosa.autotuner import Choices, Costs


@dataclass(frozen=True)
class Build:
    module: Module  # with its plan applied
    placements: list[Placement]  # one for each method
    vela: Vela | None

    @property
    def regions(self) -> list[Region]:
        return [region for placement in self.placements for region in placement.regions]

    @property
    def choices(self) -> Choices:
        return {site: form for placement in self.placements for site, form in placement.choices.items()}

    @property
    def refusals(self) -> dict[Node, Refusal]:
        return {node: why for placement in self.placements for node, why in placement.refusals.items()}

    def with_vela(self, vela: Vela, options: Options) -> "Build":
        """The same TOSA graphs, scheduled anew and not yet checked. Raises Refusal."""
        placements = [
            replace(placement, steps=[replace(step) if isinstance(step, Region) else step for step in placement.steps])
            for placement in self.placements
        ]
        rescheduled = Build(self.module, placements, vela)
        for region in rescheduled.regions:
            region.compile(options.resolved_target, vela)
        return rescheduled

    def passes_check(self) -> bool:
        try:
            for region in self.regions:
                region.check()
        except Refusal:
            return False
        return True

    def packaged(self, options: Options) -> list[program.Method]:
        pairs = zip(self.module.methods, self.placements, strict=True)
        return [*(package(*pair, options) for pair in pairs), *parameter_methods(self.module.main)]


def build(
    module: Module, options: Options, costs: Costs | None, overrides: Choices | None = None, *, optimize: bool = True
) -> Build:
    placements = [place(method.graph, options, costs, overrides, optimize=optimize) for method in module.methods]
    return Build(module, placements, options.vela)

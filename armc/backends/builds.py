"""One way to build a module: a plan, each method's placement, and Vela's settings."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from armc.backends.lower import Region
from armc.backends.package import package
from armc.backends.place import Placement, place
from armc.core.errors import Refusal
from armc.ir.graph import Node
from armc.ir.module import Module
from armc.options import Options
from armc.schedule import Schedule
from armc.targets.cost import Cost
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

    @property
    def tosa(self) -> tuple[bytes, ...]:
        steps = (step for placement in self.placements for step in placement.steps)
        return tuple(step.tosa.data for step in steps if isinstance(step, Region))

    @property
    def cost(self) -> Cost:
        """Of one call of each of its Ethos-U delegates. They share their scratch."""
        costs = [region.compiled.vela.cost for region in self.regions if region.compiled and region.compiled.vela]
        cycles, scratch, flash = zip(Cost(0, 0, 0), *costs, strict=True)
        return Cost(sum(cycles), max(scratch), sum(flash))

    def with_regions(self, remake: Callable[[Region], Region]) -> "Build":
        placements = [
            replace(placement, steps=[remake(step) if isinstance(step, Region) else step for step in placement.steps])
            for placement in self.placements
        ]
        return replace(self, placements=placements)

    def with_vela(self, vela: Vela, options: Options) -> "Build":
        """The same TOSA graphs, scheduled anew and not yet checked. Raises Refusal."""

        def rescheduled(region: Region) -> Region:
            region = replace(region)
            region.compile(options.resolved_target, vela)
            return region

        return replace(self.with_regions(rescheduled), vela=vela)

    def passes_check(self) -> bool:
        try:
            for region in self.regions:
                region.check()
        except Refusal:
            return False
        return True

    def packaged(self, options: Options) -> list[Schedule]:
        return package(self.module, self.placements, options)


def build(
    module: Module,
    options: Options,
    costs: Costs | None,
    overrides: Choices | None = None,
    *,
    optimize: bool = True,
    checked: bool = True,
) -> Build:
    placements = [
        place(method.graph, options, costs, overrides, optimize=optimize, checked=checked) for method in module.methods
    ]
    return Build(module, placements, options.vela)

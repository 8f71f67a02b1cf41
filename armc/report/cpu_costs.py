"""What a method costs a Cortex-M, in all and by layer and branch."""

from collections.abc import Sequence

from armc.c.code import Layout
from armc.c_writer.statements import Body
from armc.facts.report import MethodReport
from armc.kernels import Call, calls_by_operator
from armc.report.paths import Paths
from armc.schedule import Schedule
from armc.schedule.lifetimes import bytes_in_use


def add_pte_costs(report: MethodReport, schedule: Schedule, family: str) -> None:
    """Of ExecuTorch's kernels. They are the method's own figures unless it has a form in C."""
    estimates = [step.instructions(family) if isinstance(step, Call) else 0 for step in schedule.steps]
    _add_instructions(report, schedule, estimates)
    report.pte_instructions = None if schedule.in_pte else report.cpu_instructions
    if not schedule.delegates:  # beside an NPU, a layer's memory is Vela's scratch, which the record holds
        in_use = bytes_in_use(schedule)
        for layer in report.layers:
            layer.sram_bytes = max((in_use[at] for at in layer.steps), default=None)


def add_c_costs(report: MethodReport, body: Body, layout: Layout) -> None:
    schedule = body.schedule
    _add_instructions(report, schedule, [round(cost.instructions) if cost else None for cost in body.costs])
    cycles = [round(cost.cycles) if cost else 0 for cost in body.costs]
    report.cpu_cycles = Paths(schedule, report.branches).most(cycles)
    in_use = bytes_in_use(schedule, layout.offsets)
    for layer in report.layers:
        layer.cpu_cycles = sum(cycles[at] for at in layer.steps) or None
        if layer.steps and not schedule.delegates:
            layer.c_sram_bytes = layout.state_bytes + max(in_use[at] for at in layer.steps)


def _add_instructions(report: MethodReport, schedule: Schedule, estimates: Sequence[int | None]) -> None:
    paths, counts = Paths(schedule, report.branches), [estimate or 0 for estimate in estimates]
    report.cpu_instructions = paths.most(counts)
    for layer in report.layers:
        layer.cpu_instructions = sum(counts[at] for at in layer.steps) or None
    for branch, span in zip(report.branches, paths.spans, strict=False):
        branch.cpu_instructions = paths.most(counts, span)
    left_out = [step for step, estimate in zip(schedule.steps, estimates, strict=True) if estimate is None]
    report.unestimated_kernels = calls_by_operator(step for step in left_out if isinstance(step, Call))

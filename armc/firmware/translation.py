"""A file's C, joined with what its report knows of each method."""

from dataclasses import dataclass

from armc.c.code import Code
from armc.c_writer.statements import needs_the_record, print_c
from armc.core.dag import Origin
from armc.facts.report import Memory, MethodReport, Report
from armc.report.memory import fast_scratch_of_c, memory_of_c
from armc.report.reading import schedules_in
from armc.schedule import Schedule


@dataclass
class Function:
    method: Schedule
    facts: MethodReport
    lines_by_step: list[list[str]]

    @property
    def lines(self) -> list[str]:
        return [line for lines in self.lines_by_step for line in lines]


@dataclass
class Translation:
    code: Code
    functions: list[Function]
    reset: list[str]  # the statements that give the state its first values
    memory: Memory
    fast_scratch_bytes: int


def translate(data: bytes, report: Report, prefix: str) -> Translation:
    """Raises ArmcError if the program has no such form."""
    by_name = {schedule.name: schedule for schedule in schedules_in(data)}
    schedules = [by_name[facts.name] for facts in report.methods]
    for schedule, facts in zip(schedules, report.methods, strict=True):
        for index, layer in enumerate(facts.layers):  # so that an error can name it
            for at in layer.steps:
                schedule.steps[at].origin = Origin(index, layer.operator, layer.module, layer.source)
    printed = print_c(schedules, report.core_family, prefix)
    fast_bytes = fast_scratch_of_c(report.methods)
    if fast_bytes is None:
        raise needs_the_record("how much fast scratch the NPU needs")
    functions = [
        Function(body.schedule, facts, body.lines_by_step)
        for body, facts in zip(printed.bodies, report.methods, strict=True)
    ]
    memory = memory_of_c(printed.code, report.system, fast_bytes)
    return Translation(printed.code, functions, printed.reset, memory, fast_bytes)

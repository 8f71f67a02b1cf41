"""A program whose C calls kernels that ExecuTorch lacks has two schedules for each method.

The .pte's own methods run those layers in float. The C's schedules are a second .pte, which a constant method holds.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from armc.pte.flat import Damaged
from armc.schedule import Schedule
from armc.schedule.tensors import tensors_in

METHOD = "armc_c_form"


def as_stored(schedules: Sequence[Schedule], file_of: Callable[[list[Schedule]], bytes]) -> list[Schedule]:
    stored = [schedule.in_pte or schedule for schedule in schedules]
    of_the_c = [replace(schedule, in_pte=None) for schedule in schedules if schedule.in_pte]
    if of_the_c:
        stored.append(Schedule.constant(METHOD, file_of(of_the_c)))
    return stored


def with_c_form_first(stored: Sequence[Schedule], schedules_of: Callable[[bytes], list[Schedule]]) -> list[Schedule]:
    of_the_c = {}
    for schedule in stored:
        if schedule.name == METHOD:
            of_the_c = {each.name: each for each in schedules_of(schedule.constant_bytes) if not each.is_constant}
    schedules = []
    for schedule in stored:
        twin = of_the_c.get(schedule.name)
        if twin and _edges(twin) != _edges(schedule):
            raise Damaged("its form for C takes or gives other tensors than the program does")
        if schedule.name != METHOD:
            schedules.append(replace(twin, in_pte=schedule) if twin else schedule)
    return schedules


def _edges(schedule: Schedule) -> list[tuple[str, tuple[int, ...]]]:
    return [(tensor.dtype, tensor.shape) for tensor in tensors_in([*schedule.inputs, *schedule.outputs])]

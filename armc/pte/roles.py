"""Keeps the role of each step in a .pte, stripped or not. Most programs need no bytes for that."""

from collections.abc import Sequence

from armc.kernels import Call
from armc.pte.flat import Damaged
from armc.schedule import Role, Schedule

METHOD = "armc_roles"


def usual_roles(schedule: Schedule) -> list[Role]:
    """What the kernels alone suggest. This is all that another compiler's file shows."""
    has_delegates = bool(schedule.delegates)
    roles = []
    for step in schedule.steps:
        if not isinstance(step, Call):
            roles.append(Role.LAYER)
        elif step.only_converts:
            roles.append(Role.CONVERSION)
        elif step.is_integer_kernel and not has_delegates:
            roles.append(Role.LAYER)
        else:
            roles.append(Role.FALLBACK)
    return roles


def with_roles(schedules: Sequence[Schedule]) -> list[Schedule]:
    """And a constant method with one byte for each step of the program, if any step has an unusual role."""
    actual = [step.role for schedule in schedules for step in schedule.steps]
    usual = [role for schedule in schedules for role in usual_roles(schedule)]
    others = [schedule for schedule in schedules if schedule.name != METHOD]
    return others if actual == usual else [*others, Schedule.constant(METHOD, bytes(actual))]


def restore_roles(schedules: Sequence[Schedule]) -> None:
    steps = [step for schedule in schedules for step in schedule.steps]
    roles = [role for schedule in schedules for role in usual_roles(schedule)]
    for schedule in schedules:
        if schedule.name == METHOD:
            stored = schedule.constant_bytes
            if len(stored) != len(steps) or not set(stored) <= set(Role):
                raise Damaged("it gives roles to other steps than it has")
            roles = [Role(number) for number in stored]
    for step, role in zip(steps, roles, strict=True):
        step.role = role

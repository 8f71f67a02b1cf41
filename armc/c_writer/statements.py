"""Each step of a program as lines of C, with what those lines cost."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from armc.c.code import Code, Inexpressible
from armc.c_writer import npu_jobs
from armc.c_writer.fusion import Folded, fuse
from armc.c_writer.layout import lay_out
from armc.c_writer.state_updates import update_in_place
from armc.codegen import Cost
from armc.core.errors import ArmcError, first_line
from armc.kernels import Call, Kernel
from armc.kernels.generated import Generated
from armc.pte.flat import Damaged
from armc.schedule import MAX_ITERATIONS, DelegateCall, Jump, Schedule, Step, Tensor

_INSTEAD = "Use --header, and link ExecuTorch's runtime."
_JUMP_INSTRUCTIONS = 4


@dataclass
class Body:
    schedule: Schedule  # as the C runs it. Each step has the place of the one that it came from
    lines_by_step: list[list[str]]  # and last, the label of a jump to the end. No variable outlives its step
    costs: list[Cost | None]  # of each step, where there is an estimate


@dataclass
class Printed:
    code: Code
    bodies: list[Body]
    reset: list[str]  # the statements that give the state its first values


def print_c(schedules: Sequence[Schedule], family: str | None, prefix: str) -> Printed:
    """`family` is that of the core, if it is known. Raises ArmcError if the program has no such form."""
    for schedule in schedules:
        _check(schedule)
    lowered = [_with_generated_kernels(schedule, family) for schedule in schedules]
    homes = {buffer: state for schedule in lowered for buffer, state in update_in_place(schedule).items()}
    c = Code(lay_out(lowered, homes), prefix, family)
    bodies = [_body(c, schedule) for schedule in lowered]
    for offset, initial in c.layout.state.items():
        if len(set(initial)) == 1:
            c.call("memset", f"state + {offset}", initial[0], len(initial))
        elif initial:
            c.call("memcpy", f"state + {offset}", c.constant(initial, "initial"), len(initial))
    return Printed(c, bodies, c.take_lines())


def needs_the_record(what: str) -> ArmcError:
    return ArmcError(
        f"--firmware has to know {what}, and this file has no armc record to say so. "
        "Give --firmware to compile, or compile without --strip."
    )


def _check(schedule: Schedule) -> None:
    """What the layout relies on, and another compiler's file may not keep to."""
    if not all(isinstance(each, Tensor) for each in (*schedule.inputs, *schedule.outputs)):
        raise ArmcError(f"{schedule.name} takes or gives something other than tensors. {_INSTEAD}")
    written = {tensor.storage for tensor in (*schedule.inputs, *schedule.state)}
    for step in schedule.steps:
        with _explained(step):
            if any(tensor.nbytes and not tensor.is_constant and tensor.storage not in written for tensor in step.reads):
                raise Inexpressible("it reads a tensor that no step has written")
            if isinstance(step, DelegateCall):
                npu_jobs.job_of(step)
            elif isinstance(step, Call):
                step.overlaps()
        written.update(tensor.storage for tensor in step.writes)


def _with_generated_kernels(schedule: Schedule, family: str | None) -> Schedule:
    steps = list(schedule.steps)
    for at, step in enumerate(steps):
        with _explained(step):
            layer = step.layer if isinstance(step, Kernel) else None
        if isinstance(step, Kernel) and layer:
            if family is None:
                raise needs_the_record("which family of cores its kernels are for")
            steps[at] = Generated(step.kernel, layer, step.operands, step.out, family, origin=step.origin)
    lowered = replace(schedule, steps=steps)
    fuse(lowered)
    for step in lowered.steps:
        if isinstance(step, Generated):
            with _explained(step):
                step.generate()
    return lowered


def _body(c: Code, schedule: Schedule) -> Body:
    lines_by_step: list[list[str]] = []
    costs: list[Cost | None] = []
    has_loop = False
    for at, step in enumerate(schedule.steps):
        c.cost = Cost()
        with _explained(step):
            if isinstance(step, DelegateCall):
                npu_jobs.write_call(c, step)
            elif isinstance(step, Jump):
                if step.destination <= at:
                    _count_iteration(c)
                    has_loop = True
                _write_jump(c, step)
            elif isinstance(step, Call):
                step.write_c(c)
            elif not isinstance(step, Folded):
                raise Inexpressible("C has no such step")
        lines_by_step.append(c.take_lines())
        costs.append(c.cost)
    lines_by_step.append([])
    for destination in {step.destination for step in schedule.steps if isinstance(step, Jump)}:
        lines_by_step[destination].insert(0, f"step_{destination}:")
    if has_loop:
        lines_by_step[0].insert(0, "iterations = 0;")
    return Body(schedule, lines_by_step, costs)


def _count_iteration(c: Code) -> None:
    """Rounding can keep a loop's condition true for ever. The limit is the host's."""
    c.helper("static int32_t iterations; /* of all the loops of this call */")
    c.add(f"if (++iterations > {MAX_ITERATIONS})", f"    return {c.error('LOOP')};")


def _write_jump(c: Code, jump: Jump) -> None:
    condition, goto = jump.condition, f"goto step_{jump.destination};"
    c.spend(Cost.of_c(_JUMP_INSTRUCTIONS))
    if condition is False:
        c.add(goto)
    elif isinstance(condition, Tensor) and (condition.dtype, condition.size) == ("bool", 1):
        c.add(f"if (!*({c.address(condition)}))", f"    {goto}")
    else:
        raise Inexpressible("its condition is not one boolean")


@contextlib.contextmanager
def _explained(step: Step) -> Iterator[None]:
    """A file may give a kernel any arguments."""
    try:
        yield
    except Inexpressible as reason:
        name = _name_of(step)
        called = f"{step.origin} runs on the CPU as {name}" if step.origin else f"the program calls {name}"
        raise ArmcError(f"--firmware cannot write this program: {called}, and {reason}. {_INSTEAD}") from None
    except (Damaged, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as fault:
        raise ArmcError(f"--firmware cannot make sense of a call to {_name_of(step)}: {first_line(fault)}") from fault


def _name_of(step: Step) -> str:
    if isinstance(step, DelegateCall):
        return f"a {step.delegate.backend} delegate"
    if isinstance(step, Call):
        return step.kernel
    return "a jump" if isinstance(step, Jump) else "a move of a value"

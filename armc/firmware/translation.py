"""Prints a program's schedules as C statements, and gives the memory that this form takes."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from armc.c.code import CACHE_LINE, Code, Inexpressible
from armc.core.dag import Origin
from armc.core.errors import ArmcError, first_line
from armc.firmware import cmsis_nn, npu_jobs  # noqa: F401
from armc.firmware.layout import lay_out
from armc.kernels import Call
from armc.pte import reader
from armc.pte.flat import Damaged
from armc.report.model import Memory, MemoryUse, MethodReport, Report
from armc.report.reading import memory_of
from armc.schedule import MAX_TRIPS, DelegateCall, Jump, Schedule, Step, Tensor, aligned

_INSTEAD = "Use --header, and link ExecuTorch's runtime."
# Of code that every program has, and that a call to the NPU adds.
_FIXED_BYTES, _DRIVER_CALL_BYTES = 64, 256


@dataclass
class Function:
    method: Schedule
    facts: MethodReport
    lines_by_step: list[list[str]]  # and last, the label of a jump to the end. No variable outlives its step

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
    """Of a file. Raises ArmcError if the program has no such form."""
    return _translate(reader.read(reader.unbundled(data)), report, prefix)


def footprint(data: bytes, report: Report) -> Memory | None:
    """Of a file."""
    return memory_as_c(reader.read(reader.unbundled(data)), report)


def memory_as_c(schedules: Sequence[Schedule], report: Report) -> Memory | None:
    """None if the program has no such form."""
    try:
        return _translate(schedules, report, "model").memory
    except ArmcError:
        return None


def _translate(schedules: Sequence[Schedule], report: Report, prefix: str) -> Translation:
    by_name = {schedule.name: schedule for schedule in schedules}
    methods = [by_name[facts.name] for facts in report.methods]
    for method, facts in zip(methods, report.methods, strict=True):
        _name_origins(method, facts)
        _check(method)
    c = Code(lay_out(methods), prefix)
    functions = [
        Function(method, facts, _statements(c, method)) for method, facts in zip(methods, report.methods, strict=True)
    ]
    for offset, initial in c.layout.state.items():
        if len(set(initial)) == 1:
            c.call("memset", f"state + {offset}", initial[0], len(initial))
        elif initial:
            c.call("memcpy", f"state + {offset}", c.constant(initial, "initial"), len(initial))
    if c.uses_cmsis_nn and not report.core_family:
        raise _stripped("which family of cores its kernels are for")
    fast = [use.bytes for facts in report.methods for use in facts.memory.uses if use.name == "fast_scratch"]
    if None in fast:
        raise _stripped("how much fast scratch the NPU needs")
    fast_bytes = aligned(max(filter(None, fast), default=0), CACHE_LINE)
    return Translation(c, functions, c.take_lines(), _memory(c, report, fast_bytes), fast_bytes)


def _stripped(what: str) -> ArmcError:
    return ArmcError(
        f"--firmware has to know {what}, and this file has no armc record to say so. "
        "Give --firmware to compile, or compile without --strip."
    )


def _name_origins(method: Schedule, facts: MethodReport) -> None:
    """A file's steps have none of their own."""
    for index, layer in enumerate(facts.layers):
        for step in (method.steps[at] for at in layer.steps):
            step.origin = step.origin or Origin(index, layer.operator, layer.module, layer.source)


def _check(method: Schedule) -> None:
    """What the layout relies on, and another compiler's file may not keep to."""
    if not all(isinstance(each, Tensor) for each in (*method.inputs, *method.outputs)):
        raise ArmcError(f"{method.name} takes or gives something other than tensors. {_INSTEAD}")
    written = {tensor.storage for tensor in (*method.inputs, *method.state)}
    for step in method.steps:
        with _explained(step):
            if any(tensor.nbytes and not tensor.is_constant and tensor.storage not in written for tensor in step.reads):
                raise Inexpressible("it reads a tensor that no step has written")
            if isinstance(step, DelegateCall):
                npu_jobs.job_of(step)
            elif isinstance(step, Call):
                step.overlaps()
        written.update(tensor.storage for tensor in step.writes)


def _statements(c: Code, method: Schedule) -> list[list[str]]:
    lines_by_step = []
    for at, step in enumerate(method.steps):
        with _explained(step):
            if isinstance(step, DelegateCall):
                npu_jobs.write_call(c, step)
            elif isinstance(step, Jump):
                if step.destination <= at:
                    _count_iteration(c)
                _write_jump(c, step)
            elif isinstance(step, Call):
                step.write_c(c)
            else:
                raise Inexpressible("C has no such step")
        lines_by_step.append(c.take_lines())
    lines_by_step.append([])
    for destination in {step.destination for step in method.steps if isinstance(step, Jump)}:
        lines_by_step[destination].insert(0, f"step_{destination}:")
    if any(isinstance(step, Jump) and step.destination <= at for at, step in enumerate(method.steps)):
        lines_by_step[0].insert(0, "iterations = 0;")
    return lines_by_step


def _count_iteration(c: Code) -> None:
    """Rounding can keep a loop's condition true for ever. The limit is the host's."""
    c.helper("static int32_t iterations; /* of all the loops of this call */")
    c.add(f"if (++iterations > {MAX_TRIPS})", f"    return {c.error('LOOP')};")


def _write_jump(c: Code, jump: Jump) -> None:
    condition, goto = jump.condition, f"goto step_{jump.destination};"
    if condition is False:
        c.add(goto)
    elif isinstance(condition, Tensor) and (condition.dtype, condition.size) == ("bool", 1):
        c.add(f"if (!*({c.address(condition)}))", f"    {goto}")
    else:
        raise Inexpressible("its condition is not one boolean")


@contextlib.contextmanager
def _explained(step: Step) -> Iterator[None]:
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


def _memory(c: Code, report: Report, fast_bytes: int) -> Memory:
    layout, system = c.layout, report.system
    constant, working = (system.weight_memory, system.scratch_memory) if system else ("flash", "sram")
    code = _FIXED_BYTES + c.estimated_bytes
    if layout.scratch_bytes:
        code += _DRIVER_CALL_BYTES
    uses = [
        MemoryUse("constants", sum(aligned(len(each)) for each in c.constants), constant),
        MemoryUse("code", code, constant),
        MemoryUse("scratch", layout.scratch_bytes, working),
        MemoryUse("arena", layout.working_bytes - layout.scratch_bytes, working),
        MemoryUse("state", layout.state_bytes, working),
        MemoryUse("fast_scratch", fast_bytes, "sram"),
    ]
    return memory_of([use for use in uses if use.bytes])

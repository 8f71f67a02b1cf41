"""A program's methods as C statements over one arena, and the memory that this form takes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from armc.core.errors import ArmcError, first_line
from armc.firmware import arithmetic, cmsis_nn, conversions, ethos_u, indexing, jumps, movement  # noqa: F401  (they fill the table)
from armc.firmware.code import KERNELS, Code, Inexpressible
from armc.firmware.layout import CACHE_LINE, lay_out
from armc.firmware.lives import Step
from armc.pte import reader
from armc.pte.flat import Damaged
from armc.pte.program import Instruction, Method, Tensor, aligned
from armc.report.model import Memory, MemoryUse, MethodReport, Report, Undelegated
from armc.report.reading import memory_of

_INSTEAD = "Use --header, and link ExecuTorch's runtime."
_NAMED_LAYERS = 3
# Of code that every program has, and that a call to the NPU adds.
_FIXED_BYTES, _DRIVER_CALL_BYTES = 64, 256


@dataclass
class Function:
    method: Method
    facts: MethodReport
    lines: list[str]


@dataclass
class Translation:
    code: Code
    functions: list[Function]
    reset: list[str]  # the statements that give the state its first values
    memory: Memory
    fast_scratch_bytes: int


def translate(data: bytes, report: Report, prefix: str) -> Translation:
    """Raises ArmcError if the program has no such form."""
    by_name = {method.name: method for method in reader.read(reader.unbundled(data))}
    methods = [by_name[facts.name] for facts in report.methods]
    steps = [list(_steps(*pair)) for pair in zip(methods, report.methods, strict=True)]
    c = Code(lay_out(methods, steps), prefix)
    functions = [
        Function(*each[:2], _statements(c, *each)) for each in zip(methods, report.methods, steps, strict=True)
    ]
    for offset, initial in c.layout.state.items():
        if len(set(initial)) == 1:
            c.call("memset", f"arena + {offset}", initial[0], len(initial))
        elif initial:
            c.call("memcpy", f"arena + {offset}", c.constant(initial, "initial"), len(initial))
    if c.uses_cmsis_nn and not report.core_family:
        raise _stripped("which family of cores its kernels are for")
    fast = [use.bytes for facts in report.methods for use in facts.memory.uses if use.name == "fast_scratch"]
    if None in fast:
        raise _stripped("how much fast scratch the NPU needs")
    fast_bytes = aligned(max(filter(None, fast), default=0), CACHE_LINE)
    return Translation(c, functions, c.take_lines(), _memory(c, report, fast_bytes), fast_bytes)


def footprint(data: bytes, report: Report) -> Memory | None:
    """None if the program has no such form."""
    try:
        return translate(data, report, "model").memory
    except ArmcError:
        return None


def _stripped(what: str) -> ArmcError:
    return ArmcError(
        f"--firmware has to know {what}, and this file has no armc record to say so. "
        "Give --firmware to compile, or compile without --strip."
    )


def _steps(method: Method, facts: MethodReport) -> Iterator[Step]:
    if not all(isinstance(each, Tensor) for each in (*method.inputs, *method.outputs)):
        raise ArmcError(f"{method.name} takes or gives something other than tensors. {_INSTEAD}")
    yield Step([], method.inputs)
    for at, instruction in enumerate(method.instructions):
        with _explained(instruction, facts):
            if any(isinstance(arg, str) for arg in _leaves(instruction)):
                raise Inexpressible("it takes text")
            if instruction.delegate:
                yield ethos_u.step_of(instruction.delegate, instruction.args)
            elif instruction.destination is not None:
                yield jumps.step_of(instruction, instruction.destination, at)
            elif instruction.kernel in KERNELS:
                yield KERNELS[instruction.kernel].step(instruction.args)
            else:
                raise Inexpressible("only the portable kernels that move data have a form in C")
    yield Step(method.outputs, [])


def _leaves(instruction: Instruction) -> Iterator[object]:
    return (each for arg in instruction.args for each in (arg if isinstance(arg, list) else [arg]))


def _statements(c: Code, method: Method, facts: MethodReport, steps: list[Step]) -> list[str]:
    labels = {to: [f"{jumps.label(to)}:"] for each in method.instructions if (to := each.destination) is not None}
    lines = []
    for at, (instruction, step) in enumerate(zip(method.instructions, steps[1:], strict=False)):
        lines += labels.get(at, [])
        with _explained(instruction, facts):
            if instruction.delegate:
                ethos_u.write_call(c, instruction.delegate, step)
            elif instruction.destination is not None:
                jumps.write_jump(c, instruction.args[0], instruction.destination)
            else:
                KERNELS[instruction.kernel or ""].write(c, *instruction.args[:-1])
        body = c.take_lines()
        declares = any(line.startswith("static") for line in body)
        lines += ["{", *(f"    {line}" for line in body), "}"] if declares else body
    return lines + labels.get(len(method.instructions), [])


@contextlib.contextmanager
def _explained(instruction: Instruction, facts: MethodReport) -> Iterator[None]:
    name = instruction.kernel or ("a move of a value" if instruction.destination is None else "a jump")
    name = f"a {instruction.delegate.backend} delegate" if instruction.delegate else name
    try:
        yield
    except Inexpressible as reason:
        layers = list(dict.fromkeys(map(_described, _layers_of(instruction, facts))))
        where = " or ".join(layers[:_NAMED_LAYERS]) + " or another layer" * (len(layers) > _NAMED_LAYERS)
        called = f"{where} runs on the CPU as {name}" if where else f"the program calls {name}"
        raise ArmcError(f"--firmware cannot write this program: {called}, and {reason}. {_INSTEAD}") from None
    except (Damaged, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as fault:
        raise ArmcError(f"--firmware cannot make sense of a call to {name}: {first_line(fault)}") from fault


def _operator(kernel: str) -> str:
    return kernel.partition("::")[2].partition(".")[0].strip("_").removesuffix("_copy")


def _layers_of(instruction: Instruction, facts: MethodReport) -> list[Undelegated]:
    """The record lists the layers on the CPU, but not their kernels, so those of the same name are the likeliest."""
    on_cpu = [each for each in facts.undelegated_operators or [] if each.runs_on == "portable" and instruction.kernel]
    namesakes = [each for each in on_cpu if each.operator.strip("_") == _operator(instruction.kernel or "")]
    written = set(map(_operator, KERNELS))
    return namesakes or [each for each in on_cpu if each.operator not in written] or on_cpu


def _described(layer: Undelegated) -> str:
    place = ", ".join(filter(None, (layer.module, layer.source)))
    return f"{layer.operator} ({place})" if place else layer.operator


def _memory(c: Code, report: Report, fast_bytes: int) -> Memory:
    layout, system = c.layout, report.system
    constant, working = (system.weight_memory, system.scratch_memory) if system else ("flash", "sram")
    code = _FIXED_BYTES + c.estimated_bytes + _DRIVER_CALL_BYTES * bool(layout.scratch_bytes)
    uses = [
        MemoryUse("constants", sum(aligned(len(each)) for each in c.constants), constant),
        MemoryUse("code", code, constant),
        MemoryUse("scratch", layout.scratch_bytes, working),
        MemoryUse("arena", layout.working_bytes - layout.scratch_bytes, working),
        MemoryUse("state", layout.size - layout.working_bytes, working),
        MemoryUse("fast_scratch", fast_bytes, "sram"),
    ]
    return memory_of([use for use in uses if use.bytes])

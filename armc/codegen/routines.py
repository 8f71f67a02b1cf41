"""What the generator gives, and the writing of functions in C."""

import hashlib
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

OVERREAD_BYTES = 16  # a kernel may load this much past the end of an input. It never stores there
CODES_IN, CODES_OUT = "const int8_t *x", "int8_t *out"

# What a compiler makes of C, on average.
_CYCLES_PER_INSTRUCTION = 1.4
_BYTES_PER_INSTRUCTION = 3
_LOOP_INSTRUCTIONS = 2
_ENTRY_INSTRUCTIONS = 4
_FRAME_BYTES = 64


@dataclass(frozen=True)
class Cost:
    instructions: float = 0
    cycles: float = 0

    @staticmethod
    def of_c(instructions: float) -> "Cost":
        return Cost(instructions, instructions * _CYCLES_PER_INSTRUCTION)

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.instructions + other.instructions, self.cycles + other.cycles)

    def __mul__(self, times: float) -> "Cost":
        return Cost(self.instructions * times, self.cycles * times)


@dataclass(frozen=True)
class Routine:
    """A static C function. Its name comes from its text, so layers of like shape share it."""

    name: str
    text: str
    cost: Cost  # of one call, with its callees
    code_bytes: int
    stack_bytes: int
    callees: tuple["Routine", ...] = ()

    def with_callees(self) -> list["Routine"]:
        """In an order in which C can define them."""
        needed = [each for callee in self.callees for each in callee.with_callees()]
        return list(dict.fromkeys([*needed, self]))


@dataclass(frozen=True)
class Constant:
    """An array in flash, which starts at a multiple of 4."""

    role: str
    c_type: str
    data: bytes

    @staticmethod
    def of_bytes(role: str, values: npt.ArrayLike) -> "Constant":
        return Constant(role, "int8_t", np.asarray(values).astype(np.int8).tobytes())

    @staticmethod
    def of_words(role: str, values: npt.ArrayLike) -> "Constant":
        return Constant(role, "int32_t", np.asarray(values).astype("<i4").tobytes())


@dataclass(frozen=True)
class Kernel:
    """It is called as `name(inputs..., output, scratch, arguments...)`, with no scratch if it needs none.

    The output may overlap an input if it starts at least `lead` bytes before it, and never if that is None.
    """

    entry: Routine
    arguments: tuple[Constant | int | float, ...] = ()
    scratch_bytes: int = 0
    lead: int | None = None

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def routines(self) -> tuple[Routine, ...]:
        return tuple(self.entry.with_callees())

    @property
    def stack_bytes(self) -> int:
        return self.entry.stack_bytes

    @property
    def cost(self) -> Cost:
        return self.entry.cost + Cost.of_c(4 + len(self.arguments))


def rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


def named(stem: str, *contents: str) -> str:
    return f"{stem}_{hashlib.sha1(''.join(contents).encode()).hexdigest()[:8]}"


def signature(name: str, parameters: Sequence[str]) -> str:
    joined = ", ".join(parameter.replace(" ", "~") for parameter in parameters)
    return textwrap.fill(f"static void {name}({joined})", 120, subsequent_indent="    ").replace("~", " ")


def definition(name: str, parameters: Sequence[str], body: str) -> str:
    lines = textwrap.dedent(body).strip("\n").rstrip().splitlines()
    for parameter in parameters:
        variable = re.split(r"[ *]", parameter)[-1]
        if not re.search(rf"\b{variable}\b", body):
            lines.append(f"(void){variable};")
    return "\n".join([signature(name, parameters), "{", textwrap.indent("\n".join(lines), "    "), "}"])


def c_routine(
    stem: str, comment: str, parameters: Sequence[str], body: str, instructions: float, *callees: Routine
) -> Routine:
    """`instructions` is an estimate for one call, with the callees."""
    name = named(stem, body, *parameters)
    text = f"/* {comment} */\n{definition(name, parameters, body)}"
    code_bytes = _BYTES_PER_INSTRUCTION * (_ENTRY_INSTRUCTIONS + 3 * body.count(";"))
    return Routine(name, text, Cost.of_c(instructions + _ENTRY_INSTRUCTIONS), code_bytes, _FRAME_BYTES, callees)


class Scratch:
    """Hands out the parts of a kernel's scratch buffer, as C pointers."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> str:
        start = self.size
        self.size += rounded_up(size, 4)
        return f"scratch + {start}" if start else "scratch"


class Loops:
    """A C function of loops and calls, which adds up its cost as it is written."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._callees: list[Routine] = []
        self._cost = Cost.of_c(2 * _ENTRY_INSTRUCTIONS)
        self._instructions = 2 * _ENTRY_INSTRUCTIONS  # as they stand in flash
        self._times = 1.0
        self._depth = 0

    def line(self, text: str, instructions: int = 1) -> None:
        self._lines.append("    " * self._depth + text)
        self._cost += Cost.of_c(instructions) * self._times
        self._instructions += instructions

    def call(self, routine: Routine, *arguments: object) -> None:
        self.line(f"{routine.name}({', '.join(map(str, arguments))});", len(arguments) + 1)
        self._cost += routine.cost * self._times
        self._callees.append(routine)

    @contextmanager
    def block(self, head: str, times: float = 1, instructions: int = 0) -> Iterator[None]:
        """`times` is how often the block runs each time that it is reached."""
        self.line(f"{head} {{", instructions)
        outer_times = self._times
        self._times *= times
        self._depth += 1
        yield
        self._depth -= 1
        self._times = outer_times
        self.line("}", 0)

    @contextmanager
    def loop(self, variable: str, count: int) -> Iterator[None]:
        start = len(self._lines)
        with self.block(f"for (int32_t {variable} = 0; {variable} < {count}; {variable}++)", count, int(count > 1)):
            yield
            if count > 1:
                self._cost += Cost.of_c(_LOOP_INSTRUCTIONS) * self._times
                self._instructions += _LOOP_INSTRUCTIONS

        # A single iteration needs no loop, unless its body counts on the variable or on a scope.
        body = self._lines[start + 1 : -1]
        declares = any(re.match(rf"{'    ' * (self._depth + 1)}(const )?int\d", line) for line in body)
        if count == 1 and not declares and not re.search(rf"\b{variable}\b", " ".join(body)):
            self._lines[start:] = [line.removeprefix("    ") for line in body]

    def routine(self, stem: str, comment: str, parameters: Sequence[str]) -> Routine:
        body = "\n".join(self._lines)
        name = named(stem, body, *parameters)
        text = f"/* {comment} */\n{definition(name, parameters, body)}"
        stack_bytes = _FRAME_BYTES + max(callee.stack_bytes for callee in self._callees)
        code_bytes = _BYTES_PER_INSTRUCTION * self._instructions
        return Routine(name, text, self._cost, code_bytes, stack_bytes, tuple(dict.fromkeys(self._callees)))

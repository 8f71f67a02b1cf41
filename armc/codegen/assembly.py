"""Writes a function in assembly, and adds up its instructions, cycles and bytes on the way.

Every count is known when the code is generated, so loops are Python loops: the body of

    for _ in asm.unrolled(72, 16, source):

runs once for each step that stands in the text, and `Assembly` puts a counted loop around as many as it must.
"""

import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

from armc.codegen.routines import Cost, Routine, definition, named, rounded_up, signature

_LONGEST_C_STRING = 4095  # that C99 promises. Clang's -pedantic holds assembly to it too


class Assembly(ABC):
    """The arguments arrive in r0 to r3. Whichever other registers the text names are saved and restored."""

    name: ClassVar[str]
    condition: ClassVar[str]  # under which the preprocessor takes this assembly, and not its twin
    bytes_per_instruction: ClassVar[float]
    taken_branch_cycles: ClassVar[int]  # besides the branch's own

    def __init__(self, spare: str = "") -> None:
        self.spare = spare  # a register that is free wherever a loop starts or ends, or a cursor moves
        self.cost = Cost()
        self.code_bytes = 0.0
        self.frame_bytes = 0
        self._lines: list[str] = []
        self._previous = ""
        self._times = 1.0
        self._labels = 0

    @abstractmethod
    def cycles(self, instruction: str, previous: str) -> float: ...

    @abstractmethod
    def set(self, register: str, value: int) -> None: ...

    @abstractmethod
    def advance(self, register: str, amount: int) -> None: ...

    @abstractmethod
    def repeat_from(self, label: int, counter: str, body_bytes: float) -> None:
        """Counts down, and branches back unless that gives zero."""

    @abstractmethod
    def frame(self, registers: Sequence[str]) -> tuple[list[str], list[str], int]:
        """The instructions that enter and leave a function that changes `registers`, and the bytes that they push."""

    def emit(self, *instructions: str) -> None:
        """One line of the text."""
        self._lines.append("; ".join(instructions))
        for instruction in instructions:
            self.cost += Cost(1, self.cycles(instruction, self._previous)) * self._times
            self.code_bytes += self.bytes_per_instruction
            self._previous = instruction

    def reserve(self, size: int) -> int:
        """Room on the stack, as an offset from sp."""
        self.frame_bytes += size
        return self.frame_bytes - size

    def slot(self) -> str:
        return f"[sp, #{self.reserve(4)}]"

    def spill(self, register: str) -> str:
        slot = self.slot()
        self.emit(f"str {register}, {slot}")
        return slot

    def label(self) -> int:
        self._labels += 1
        self._lines.append(f"{self._labels}:")
        return self._labels

    @contextmanager
    def repeated(self, times: float) -> Iterator[None]:
        """Tells the cost how often what is emitted inside runs."""
        outer_times = self._times
        self._times *= times
        yield
        self._times = outer_times

    def count_taken_branches(self, count: float) -> None:
        self.cost += Cost(0, self.taken_branch_cycles * count) * self._times

    @contextmanager
    def unless(self, condition: str, share: float) -> Iterator[None]:
        """Branches over what is emitted inside, which runs for about `share` of all data."""
        self.emit(f"b{condition} 0f")
        self.count_taken_branches(1 - share)
        with self.repeated(share):
            yield
        self._lines.append("0:")

    @contextmanager
    def loop(self, count: int, *cursors: "Cursor", counter: str = "") -> Iterator[None]:
        """`cursors` are those that the body moves. With no register to count in, it counts on the stack."""
        if count == 1:
            yield
            return
        counter = counter or self.slot()
        if counter.startswith("["):
            self.set(self.spare, count)
            self.emit(f"str {self.spare}, {counter}")
        else:
            self.set(counter, count)
        label, start, drifts = self.label(), self.code_bytes, [cursor.drift for cursor in cursors]
        with self.repeated(count):
            yield
            for cursor, drift in zip(cursors, drifts, strict=True):
                cursor.settle(drift)
            self.repeat_from(label, counter, self.code_bytes - start)
        if not self._previous.startswith("le "):  # Helium's loops branch for nothing
            self.count_taken_branches(count - 1)

    def unrolled(self, count: int, most: int, *cursors: "Cursor", counter: str = "", peeled: int = 0) -> Iterator[int]:
        """`count` steps, in a loop of at most `most`. At least the first `peeled` stand before the loop."""
        if count <= max(most, 1) + peeled:
            yield from range(count)
            return
        looped = count - peeled
        length = min(range(max(most, 1), most // 2, -1), key=lambda each: looped % each)
        before = count - looped // length * length
        yield from range(before)
        with self.loop(looped // length, *cursors, counter=counter):
            yield from range(before, before + length)

    def groups(self, count: int, size: int, *cursors: "Cursor", counter: str = "") -> Iterator[int]:
        """Gives `size` for a loop over the full groups, and then the size of what is left."""
        if count >= size:
            with self.loop(count // size, *cursors, counter=counter):
                yield size
        if count % size:
            yield count % size

    def routine(self, stem: str, comment: str, parameters: Sequence[str], twin: str, *callees: Routine) -> Routine:
        """Ends the function. `twin` is the body of one in portable C that does the same, with `callees`."""
        body, self._lines = self._lines, []
        self.frame_bytes = rounded_up(self.frame_bytes, 4)
        entry, leaving, pushed = self.frame(re.findall(r"\b(?:[rq]\d+|lr|bl)\b", " ".join(body)))
        self.emit(*entry, *leaving)
        self.count_taken_branches(1)
        lines = [".syntax unified", "; ".join(entry), *body, "; ".join(leaving)]
        quoted = [f'        "{part}\\n"' for line in lines for part in _wrapped(line)]

        name, switch = named(stem, twin, *lines), self._switch()
        head = signature(name, [f"{parameter} __attribute__((unused))" for parameter in parameters])
        text = [f"/* {comment} */", f"#ifdef {switch.name}"]
        if len("\n".join(lines)) > _LONGEST_C_STRING:
            text.append('#pragma GCC diagnostic ignored "-Woverlength-strings"')
        text += ["__attribute__((naked, noinline))", head, "{", "    __asm volatile(", *quoted, "    );", "}"]
        text += ["#else", definition(name, parameters, twin), "#endif"]
        stack_bytes = pushed + self.frame_bytes
        return Routine(name, "\n".join(text), self.cost, round(self.code_bytes), stack_bytes, (switch, *callees))

    def _switch(self) -> Routine:
        """The macro that chooses the assembly. On a Cortex-M the twins are seldom meant, so the compiler says so."""
        macro = f"ARMC_{self.name.upper()}_ASSEMBLY"
        text = f"""\
            #ifndef ARMC_PORTABLE
            #if defined(__GNUC__) && {self.condition}
            #define {macro}
            #elif defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M'
            #pragma message "no {self.name} in this build, so the kernels are slow C: check -mcpu and -mfloat-abi"
            #endif
            #endif"""
        return Routine(macro, textwrap.dedent(text), Cost(), 0, 0)


Family = type[Assembly]


def _wrapped(line: str) -> list[str]:
    """Breaks a line between instructions."""
    parts = textwrap.wrap(line.replace(" ", "~").replace(";~", "; "), 108, break_on_hyphens=False)
    return [part.replace("~", " ").rstrip(";") for part in parts]


class Cursor:
    """A position in memory, and a register that follows it only when an instruction could not reach that far."""

    def __init__(self, asm: Assembly, register: str) -> None:
        self.asm = asm
        self.register = register
        self.drift = 0  # of the register, ahead of the position

    def skip(self, amount: int) -> None:
        self.drift -= amount

    def settle(self, drift: int = 0) -> None:
        if drift != self.drift:
            self.asm.advance(self.register, drift - self.drift)
            self.drift = drift

    def displacement(self, offset: int, reach: range) -> int:
        if offset - self.drift not in reach:
            self.settle(offset)
        return offset - self.drift

    def at(self, offset: int, reach: range) -> str:
        """The operand for the position plus `offset`, in an instruction whose offsets are `reach`."""
        return f"[{self.register}, #{self.displacement(offset, reach)}]"

    def walk_to(self, offset: int, reach: range) -> str:
        """Like `at`, but the instruction takes the register along, which brings the next access within reach."""
        step = self.displacement(offset, reach)
        self.drift = offset
        return f"[{self.register}, #{step}]!" if step else f"[{self.register}]"

"""One C file as it grows: where its tensors lie, and what kernels write their statements with."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

from armc.c.syntax import c_type, literal
from armc.codegen import Constant, Cost, Kernel
from armc.schedule import Storage, Tensor

CACHE_LINE = 32
# Of Thumb code at -Os, rounded up from what GCC gives.
_STATEMENT_BYTES, _CALL_BYTES, _ARGUMENT_BYTES, _HELPER_LINE_BYTES = 40, 4, 6, 12
_WIDTH = 116


class Inexpressible(Exception):
    """A step that has no form in C."""


@dataclass
class Layout:
    """The C has two arrays: `arena`, which starts with the NPU's scratch, and `state`."""

    offsets: dict[Storage, int]
    state_offsets: dict[Storage, int]
    state: dict[int, bytes]  # the initial values, by offset
    scratch_bytes: int
    working_bytes: int  # of the arena, with the scratch
    state_bytes: int

    @property
    def size(self) -> int:
        return self.working_bytes + self.state_bytes

    def place(self, tensor: Tensor) -> tuple[str, int] | None:
        """The array and the offset. None for a constant."""
        if tensor.storage in self.state_offsets:
            return "state", self.state_offsets[tensor.storage]
        if tensor.storage in self.offsets:
            return "arena", self.offsets[tensor.storage]
        return None


class Code:
    """Statements gather in `lines` until their function takes them."""

    def __init__(self, layout: Layout, prefix: str, family: str | None) -> None:
        self.layout, self.macro_prefix = layout, prefix.upper()
        self.family = family  # of the core, if the program is tied to one
        self.lines: list[str] = []
        self.cost: Cost | None = Cost()  # of the step that is being written, unless a part of it has no estimate
        self.constants: dict[bytes, str] = {}  # their names
        self.helpers: dict[str, None] = {}  # their definitions, in order
        self.estimated_bytes = 0
        self.uses_math = False  # the C library's
        self.functions: set[str] = set()  # the generated ones and the library's, each counted once
        self._has_declarations = False
        self.is_exact = True  # the core gives the very bytes that the host does

    def take_lines(self) -> list[str]:
        """In braces, if they declare anything."""
        lines = ["{", *(f"    {line}" for line in self.lines), "}"] if self._has_declarations else self.lines
        self.lines, self._has_declarations = [], False
        return lines

    def declare(self, line: str) -> None:
        """A variable that lasts until the lines are taken."""
        self.lines.append(line)
        self._has_declarations = True

    def add(self, *lines: str, code_bytes: int = _STATEMENT_BYTES) -> None:
        self.lines += lines
        self.estimated_bytes += code_bytes

    def call(self, function: str, *args: object) -> None:
        self.add(*_wrapped(f"{function}(", args, ");"))

    def call_generated(self, kernel: Kernel, *pointers: str) -> None:
        self.lines += _wrapped(f"{self.define(kernel)}(", [*pointers, *map(self._argument, kernel.arguments)], ");")
        self.estimated_bytes += _CALL_BYTES + _ARGUMENT_BYTES * (len(pointers) + len(kernel.arguments))

    def define(self, kernel: Kernel) -> str:
        """Gives the name by which it is called."""
        for routine in kernel.routines:
            if routine.name not in self.functions:
                self.functions.add(routine.name)
                self.helpers[routine.text] = None
                self.estimated_bytes += routine.code_bytes
        return kernel.name

    def _argument(self, argument: Constant | int | float) -> object:
        if isinstance(argument, Constant):
            return cast(f"const {argument.c_type}", self.constant(argument.data or b"\0", argument.role))
        return argument

    def spend(self, cost: Cost) -> None:
        if self.cost:
            self.cost += cost

    def checked(self, error: str, function: str, *args: object) -> None:
        """A call that gives zero on success."""
        self.add(*_wrapped(f"if ({function}(", args, "))"), f"    return {self.error(error)};")
        self.estimated_bytes += _ARGUMENT_BYTES * len(args)

    def error(self, name: str) -> str:
        return f"{self.macro_prefix}_ERROR_{name}"

    def helper(self, definition: str) -> None:
        if definition not in self.helpers:
            self.helpers[definition] = None
            self.estimated_bytes += _HELPER_LINE_BYTES * definition.count(";")

    def constant(self, data: bytes | memoryview, role: str) -> str:
        return self.constants.setdefault(bytes(data), f"{role}_{len(self.constants)}")

    def address(self, tensor: Tensor, offset: int = 0, role: str = "constant") -> str:
        """As a pointer to bytes."""
        array, start = self.layout.place(tensor) or (self.constant(tensor.storage.data or b"\0", role), 0)
        return f"{array} + {start + offset}" if start + offset else array

    def pointer(self, kind: str, tensor: Tensor | None, role: str = "constant") -> str:
        if tensor is None or not tensor.nbytes:
            return "NULL"
        return cast(kind, self.address(tensor, role=role))

    def aliasing(self, dtype: str) -> str:
        """The type for elements in the arena, whose bytes hold one type after another."""
        self.helper(f"typedef {c_type(dtype)} __attribute__((may_alias)) any_{c_type(dtype)};")
        return f"any_{c_type(dtype)}"

    def load(self, dtype: str, address: str) -> str:
        return "*" + cast(f"const {self.aliasing(dtype)}", address)

    def store(self, dtype: str, address: str, value: str) -> str:
        return f"*{cast(self.aliasing(dtype), address)} = {value};"


def cast(kind: str, address: str) -> str:
    """Of a pointer to bytes. By way of void, since the compiler cannot know that the address is aligned."""
    operand = address if address.isidentifier() else f"({address})"
    if kind.removeprefix("const ").removeprefix("any_") in ("void", "int8_t", "uint8_t"):
        return f"({kind} *){operand}"
    void = "const void" if kind.startswith("const ") else "void"
    return f"({kind} *)({void} *){operand}"


def _spelled(value: object) -> str:
    """A string is C already."""
    return literal(value) if isinstance(value, float) else str(value)


def _wrapped(head: str, items: Iterable[object], tail: str) -> list[str]:
    glued = ", ".join(_spelled(item).replace(" ", "\0") for item in items)
    lines = textwrap.wrap(
        glued + tail, _WIDTH - 4, initial_indent=head, subsequent_indent="    ", break_long_words=False
    )
    return [line.replace("\0", " ") for line in lines]

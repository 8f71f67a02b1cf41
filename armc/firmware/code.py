"""The table of kernels that have a form in C, and what those forms write their statements with."""

import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from armc.firmware.layout import Layout
from armc.firmware.lives import Step
from armc.firmware.syntax import literal
from armc.pte.program import Instruction, Tensor

F = TypeVar("F", bound=Callable[..., None])
# Of Thumb code at -Os, rounded up from what GCC gives.
_STATEMENT_BYTES, _ARGUMENT_BYTES, _FIELD_BYTES, _HELPER_LINE_BYTES = 40, 3, 4, 12
_WIDTH = 116


class Inexpressible(Exception):
    """A call of a known kernel that its C form does not cover."""


class Code:
    """One C file as it grows. Statements gather in `lines` until their function takes them."""

    def __init__(self, layout: Layout, prefix: str) -> None:
        self.layout, self.macro_prefix = layout, prefix.upper()
        self.lines: list[str] = []
        self.constants: dict[bytes, str] = {}  # their names
        self.helpers: dict[str, None] = {}  # their definitions, in order
        self.estimated_bytes = 0
        self.uses_cmsis_nn = False
        self.is_exact = True  # the core gives the very bytes that the host does

    def take_lines(self) -> list[str]:
        lines, self.lines = self.lines, []
        return lines

    def add(self, *lines: str) -> None:
        self.lines += lines
        self.estimated_bytes += _STATEMENT_BYTES

    def call(self, function: str, *args: object) -> None:
        self.add(*_wrapped(f"{function}(", args, ");"))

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

    def struct(self, kind: str, name: str, **fields: object) -> str:
        """Declares a constant structure, and gives its address."""
        self.lines += _wrapped(f"static const {kind} {name} = {{", _designated(fields), "};")
        self.estimated_bytes += _FIELD_BYTES * sum(len(x) if isinstance(x, Mapping) else 1 for x in fields.values())
        return f"&{name}"

    def constant(self, data: bytes | memoryview, role: str) -> str:
        return self.constants.setdefault(bytes(data), f"{role}_{len(self.constants)}")

    def address(self, tensor: Tensor, offset: int = 0, role: str = "constant") -> str:
        """As a pointer to bytes."""
        if tensor in self.layout.offsets:
            base, offset = "arena", self.layout.offsets[tensor] + offset
        else:
            base = self.constant(tensor.storage.data or b"\0", role)
        return f"{base} + {offset}" if offset else base

    def pointer(self, kind: str, tensor: Tensor | None, role: str = "constant") -> str:
        if tensor is None or not tensor.nbytes:
            return "NULL"
        address = self.address(tensor, role=role)
        return f"({kind} *){address}" if address.isidentifier() else f"({kind} *)({address})"


def _designated(fields: Mapping[str, object]) -> list[str]:
    return [f".{name} = {_spelled(value)}" for name, value in fields.items()]


def _spelled(value: object) -> str:
    """A string is C already."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(_designated(value)) + "}"
    return literal(value) if isinstance(value, float) else str(value)


def _wrapped(head: str, items: Iterable[object], tail: str) -> list[str]:
    glued = ", ".join(_spelled(item).replace(" ", "\0") for item in items)
    lines = textwrap.wrap(
        glued + tail, _WIDTH - 4, initial_indent=head, subsequent_indent="    ", break_long_words=False
    )
    return [line.replace("\0", " ") for line in lines]


@dataclass(frozen=True)
class Kernel:
    """`write` takes the code and the call's arguments, less the last: the return value, which repeats the result."""

    write: Callable[..., None]
    operands: slice
    has_scratch: bool  # as the argument before its result
    is_conversion: bool  # it can work in place, if its other operands are constants

    def step(self, args: list[Any]) -> Step:
        writes = [args[-3], args[-1]] if self.has_scratch else args[-1:]
        reads = args[:-3] if self.has_scratch else args[self.operands]
        step = Step(Instruction(None, reads).tensors, Instruction(None, writes).tensors)
        if self.is_conversion:
            x, *others = step.reads
            is_elementwise = (x.shape, x.dim_order) == (args[-1].shape, args[-1].dim_order)
            if is_elementwise and all(other.storage.arena is None for other in others):
                return Step([x], step.writes, is_conversion=True)
        return step


KERNELS: dict[str, Kernel] = {}


def kernel(
    *names: str, operands: slice = slice(-2), has_scratch: bool = False, is_conversion: bool = False
) -> Callable[[F], F]:
    def register(write: F) -> F:
        KERNELS.update(dict.fromkeys(names, Kernel(write, operands, has_scratch, is_conversion)))
        return write

    return register

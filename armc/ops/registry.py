"""Which ATen operators armc knows, and how each becomes primitives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from armc.targets import Target

F = TypeVar("F", bound=Callable[..., Any])
Limits = Callable[[Target], str] | str


@dataclass(frozen=True)
class Conversion:
    """`function` is plain torch code with the operator's signature. It may decline with NotImplemented."""

    function: Callable[..., Any] | None  # None leaves the work to a table or to PyTorch's own decomposition
    family: str  # only a heading in the list of operators
    limits: Limits = ""
    is_direct: bool = False  # it applies on the CPU too, where it needs no portable kernel of its own name
    is_table: bool = False  # a function of one value, though PyTorch may not tag it as pointwise


CONVERSIONS: dict[str, Conversion] = {}
ON_PAIRS: dict[str, Callable[..., Any]] = {}


def _register(names: str, conversion: Conversion) -> None:
    for name in names.split():
        if name in CONVERSIONS:
            raise ValueError(f"{name} is registered twice")
        CONVERSIONS[name] = conversion


def converts(names: str, limits: Limits = "", *, is_direct: bool = False) -> Callable[[F], F]:
    """Register a function for all overloads of the named operators. `limits` is what `armc ops` says of them."""

    def register(function: F) -> F:
        _register(names, Conversion(function, function.__module__.rpartition(".")[2], limits, is_direct))
        return function

    return register


def converts_complex(names: str) -> Callable[[F], F]:
    """Register a function for calls with a complex operand. It takes the ATen operator, and then its arguments."""

    def register(function: F) -> F:
        ON_PAIRS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def declare(names: str, module: str, limits: Limits = "", *, is_table: bool = False) -> None:
    """List operators that need no function: they are tables, or PyTorch decomposes them into known ones."""
    _register(names, Conversion(None, module.rpartition(".")[2], limits, is_table=is_table))

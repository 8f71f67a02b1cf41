"""Which ATen operators armc knows, and how each becomes primitives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from armc.targets import Target

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Conversion:
    """`function` is plain torch code with the operator's signature. It may decline with NotImplemented."""

    function: Callable[..., Any] | None  # None leaves the work to a table or to PyTorch's own decomposition
    family: str
    limits: Callable[[Target], str] | str = ""


CONVERSIONS: dict[str, Conversion] = {}


def _register(names: str, conversion: Conversion) -> None:
    for name in names.split():
        if name in CONVERSIONS:
            raise ValueError(f"{name} is registered twice")
        CONVERSIONS[name] = conversion


def converts(names: str, limits: Callable[[Target], str] | str = "") -> Callable[[F], F]:
    """Register a function for all overloads of the named operators. `limits` is what `armc ops` says of them."""

    def register(function: F) -> F:
        _register(names, Conversion(function, function.__module__.rpartition(".")[2], limits))
        return function

    return register


def declare(names: str, module: str, limits: Callable[[Target], str] | str = "") -> None:
    """List operators that need no function: they are tables, or PyTorch decomposes them into known ones."""
    _register(names, Conversion(None, module.rpartition(".")[2], limits))

"""Moved to `armc.c.code`."""

from typing import Any

from armc.c.code import Code, Inexpressible  # noqa: F401


def kernel(*_: Any, **__: Any) -> Any:
    return lambda write: write


KERNELS: dict[str, Any] = {}

"""Names, numbers and text as C spells them. Whatever a user named passes through here."""

import re
from collections.abc import Iterator

import numpy as np

from armc.core.errors import UsageError

_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t", "float16": "uint16_t", "bfloat16": "uint16_t"}
_BYTES = [f"0x{value:02x}," for value in range(256)]


def c_type(dtype: str) -> str:
    return _TYPES.get(dtype, f"{dtype}_t")


def words_of(text: str) -> str:
    """What may follow a prefix in an identifier."""
    return re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")


def identifier(text: str) -> str:
    name = words_of(text)
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def check_names(name: str | None, section: str | None) -> None:
    if name is not None and not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise UsageError(f"--header-name {name!r} is no C identifier; {identifier(name)} would be")
    if section is not None and not re.fullmatch(r"[\w.$]+", section, re.ASCII):
        raise UsageError(f"--header-section {section!r} is no linker section name")


def literal(value: object) -> str:
    if isinstance(value, str):  # octal escapes keep any name from ending a string or a comment, or starting a trigraph
        codes = value.encode(errors="replace")
        kept = (chr(code) if re.match(rb"[\w .:,+-]", bytes([code])) else f"\\{code:03o}" for code in codes)
        return '"' + "".join(kept) + '"'
    if isinstance(value, list):
        return "{" + ", ".join(map(literal, value)) + "}"
    if isinstance(value, float):
        return f"{value:#.9g}f"
    return f"({value})" if str(value).startswith("-") else str(value)


def as_float32(value: float) -> float:
    """Rounded here, nine digits spell it exactly."""
    if not abs(value) <= np.finfo(np.float32).max:
        raise ValueError(f"{value} is no finite float32")
    return float(np.float32(value))


def rows(data: bytes) -> Iterator[str]:
    """The lines of an array's initializer."""
    return ("    " + " ".join(map(_BYTES.__getitem__, data[at : at + 16])) for at in range(0, len(data), 16))

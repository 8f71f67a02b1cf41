"""Tells the files that armc wrote from the user's own, by a mark in their first line."""

import os
import re
import zlib
from pathlib import Path

_CHECKSUM = re.compile(r"(?<=, checksum )[0-9a-f]{8}")
_NO_CHECKSUM = "00000000"


def mark(name: str) -> str:
    return f"Written by armc for {name}.c"


def mark_to_seal(name: str) -> str:
    """For a file that the user is welcome to edit."""
    return f"{mark(name)}, checksum {_NO_CHECKSUM}"


def sealed(text: str) -> str:
    """With the checksum of the rest filled in, so that any later edit shows."""
    unsealed = _CHECKSUM.sub(_NO_CHECKSUM, text, count=1)
    return _CHECKSUM.sub(f"{zlib.crc32(unsealed.encode()):08x}", text, count=1)


def is_users_own(path: Path, name: str) -> bool:
    return os.path.lexists(path) and mark(name) not in _text(path).partition("\n")[0]


def may_be_edited(path: Path) -> bool:
    """True too for a file from before there were checksums."""
    if not path.exists():
        return False
    text = _text(path)
    return not _CHECKSUM.search(text) or sealed(text) != text


def _text(path: Path) -> str:
    """With its line ends translated, since a checkout may change them."""
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""

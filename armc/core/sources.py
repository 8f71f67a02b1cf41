"""Finds the line that the user would want to look at."""

import contextlib
import functools
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from armc.core.errors import ArmcError, first_line

_OWN = Path(__file__).resolve().parents[1]
_STANDARD = Path(sysconfig.get_path("stdlib"))


@contextlib.contextmanager
def user_code(doing: str, folder: Path | None) -> Iterator[None]:
    """Turn whatever the user's code raises into a few lines that point at it."""
    try:
        yield
    except ArmcError:
        raise
    except (Exception, SystemExit) as error:
        frames = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError) and error.filename:
            frames.append((error.filename, error.lineno or 0))
        place = user_line(frames, folder)
        raise ArmcError(
            f"{place + ': ' if place else ''}{doing}: {type(error).__name__}: {first_line(error)}"
        ) from error


def frames_of(stack_trace: str) -> list[tuple[str, int]]:
    return [(file, int(line)) for file, line in re.findall(r'File "([^"]+)", line (\d+)', stack_trace)]


def user_frame(frames: Iterable[tuple[str, int]], folder: Path | None) -> tuple[str, int] | None:
    """The innermost frame of the user's own code, or else of a library other than torch."""
    in_a_library = None
    for frame in reversed(list(frames)):
        file = _describe(frame[0], folder)
        if file and file.is_the_users:
            return frame
        if file and not in_a_library:
            in_a_library = frame
    return in_a_library


def user_line(frames: Iterable[tuple[str, int]], folder: Path | None) -> str:
    """That frame as file:line, and never with an absolute path."""
    path, line = user_frame(frames, folder) or ("<none>", 0)
    file = _describe(path, folder)
    return f"{file.short_name}:{line}" if file else ""


class _SourceFile(NamedTuple):
    is_the_users: bool
    short_name: str


@functools.cache
def _describe(file: str, folder: Path | None) -> _SourceFile | None:
    """None for armc's, torch's and Python's own files."""
    path = Path(file).resolve()
    if "<" in file or path.is_relative_to(_OWN):
        return None
    packages = [at for at, part in enumerate(path.parts) if part in ("site-packages", "dist-packages")]
    if packages:
        inside = path.parts[packages[-1] + 1 :]
        return None if inside[0] in ("torch", "torchao", "click") else _SourceFile(False, "/".join(inside))
    if path.is_relative_to(_STANDARD):
        return None
    if folder and path.is_relative_to(folder):
        return _SourceFile(True, path.relative_to(folder).as_posix())
    return _SourceFile(True, path.name)

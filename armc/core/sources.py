"""Finds the line that the user would want to look at."""

import contextlib
import functools
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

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
    named = [(found[0], frame) for frame in frames if (found := _describe(frame[0], folder))]
    return ([each for each in named if each[0]] or named)[-1][1] if named else None


def user_line(frames: Iterable[tuple[str, int]], folder: Path | None) -> str:
    """That frame as file:line, and never with an absolute path."""
    file, line = user_frame(frames, folder) or ("<none>", 0)
    return f"{found[1]}:{line}" if (found := _describe(file, folder)) else ""


@functools.cache
def _describe(file: str, folder: Path | None) -> tuple[bool, str] | None:
    """Whether a file is the user's, and its short name."""
    path = Path(file).resolve()
    if "<" in file or path.is_relative_to(_OWN):
        return None
    if packages := [at for at, part in enumerate(path.parts) if part in ("site-packages", "dist-packages")]:
        inside = path.parts[packages[-1] + 1 :]
        return None if inside[0] in ("torch", "torchao", "click") else (False, "/".join(inside))
    if path.is_relative_to(_STANDARD):
        return None
    return True, Path(os.path.relpath(path, folder)).as_posix() if folder and path.is_relative_to(folder) else path.name

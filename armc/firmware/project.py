"""The folder that `--firmware` writes: the program as plain C99, and what it takes to build it."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from armc.c import syntax
from armc.c.code import CACHE_LINE
from armc.core.errors import ArmcError, UsageError
from armc.core.words import printable
from armc.facts.report import Report
from armc.firmware import marks
from armc.firmware.interface import interface_of
from armc.firmware.sections import driver_settings, sections_of
from armc.firmware.self_test import Case, self_test
from armc.firmware.translation import translate
from armc.pte import reader
from armc.report import words

_SOURCES = ("model.h", "model.c")  # replaced whenever they have armc's mark
_COMPANIONS = ("CMakeLists.txt", "README.md", "example/main.c")  # replaced only if they were not edited
# The folder is on the include path, so a header of one of these names would hide the real one.
_NEEDED_HEADERS = ("stddef", "stdint", "stdio", "stdlib", "stdbool", "string", "math", "limits", "float", "assert")
_VENDOR_HEADERS = ("ethosu_driver", "ethosu_types", "arm_mve", "arm_acle")


def paths_in(folder: Path, name: str) -> dict[str, Path]:
    """By the name of each file's template."""
    sources = {each: folder / f"{name}{Path(each).suffix}" for each in _SOURCES}
    return sources | {each: folder / each for each in _COMPANIONS}


def folders_in(folder: Path) -> list[Path]:
    return list(dict.fromkeys((folder / each).parent for each in _COMPANIONS))


def check_folder(folder: Path, name: str) -> None:
    """Raises ArmcError if the program needs the name of a file that is not armc's."""
    if name.lower() in (*_NEEDED_HEADERS, *_VENDOR_HEADERS):
        raise UsageError(f"--header-name {name} would hide the header {name.lower()}.h: choose another")
    paths = paths_in(folder, name)
    for template in _SOURCES:
        if marks.is_users_own(paths[template], name):
            raise ArmcError(
                f"--firmware would replace {paths[template]}, which it did not write. "
                "Move that file, or choose another folder or --header-name."
            )


def files_of(
    data: bytes,
    report: Report,
    folder: Path,
    name: str,
    section: str | None,
    make_cases: Callable[[], Sequence[Case]],
    note: Callable[[str], None],
) -> dict[Path, bytes]:
    """`name` is the prefix of every symbol, and `make_cases` gives the self-test's."""
    syntax.check_names(name, section)
    check_folder(folder, name)
    translation = translate(data, report, name)
    interface = interface_of(translation, name, note)
    values = {
        "name": name,
        "NAME": name.upper(),
        "report": report,
        "translation": translation,
        "code": translation.code,
        "layout": translation.code.layout,
        "has_npu": bool(translation.code.layout.scratch_bytes),
        "cache_line": CACHE_LINE,
        "sections": sections_of(report, name, section),
        "driver_settings": driver_settings(report.system),
        "memories": {use: _memory_name(report, use) for use in ("constants", "arena", "fast_scratch")},
        "entries": interface.entries,
        "reset": interface.reset,
        "self_test": interface.self_test,
        "use_arena": interface.use_arena,
        "is_busy": interface.is_busy,
        "sha256": hashlib.sha256(reader.unbundled(data)).hexdigest(),
        "estimate": _estimate(report),
        "test": self_test(translation.code, interface.entries, make_cases()),
    }
    files = {}
    for template, path in paths_in(folder, name).items():
        if template in _SOURCES:
            files[path] = _render(template, mark=marks.mark(name), **values).encode()
        elif marks.is_users_own(path, name):
            note(f"{path} is left as it is, since armc did not write it for {name}.c")
        elif marks.may_be_edited(path):
            note(f"{path} is left as it is, since it was edited or is an older armc's. Delete it to get a new one.")
        else:
            files[path] = marks.sealed(_render(template, mark=marks.mark_to_seal(name), **values)).encode()
    return files


def _memory_name(report: Report, use: str) -> str:
    if report.board:
        return report.board.memory_of(use).name
    kinds = {"constants": "flash", "arena": "sram", "fast_scratch": "sram"}
    if report.system:
        kinds |= {"constants": report.system.weight_memory, "arena": report.system.scratch_memory}
    return words.MEMORIES[kinds[use]]


def _estimate(report: Report) -> str:
    """Of the first method, for the example to print beside what it measures."""
    method, parts = report.main, []
    if method.npu_cycles and report.system:
        parts.append(f"{method.npu_cycles} cycles of the NPU at {report.system.clock_hz / 1e6:g} MHz")
    if method.cpu_cycles:
        parts.append(f"{method.cpu_cycles} cycles of the core")
    elif method.cpu_instructions:
        parts.append(f"{method.cpu_instructions} instructions")
    return " and ".join(parts) or "unknown"


def _prose(text: str) -> str:
    """A board's file may be anyone's, so its text must not become HTML or leave its line."""
    return " ".join(printable(text).replace("<", "&lt;").replace("|", "\\|").split())


def _render(template: str, **values: Any) -> str:
    import jinja2  # most commands have no use for it

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"literal": syntax.literal, "prose": _prose, "rows": lambda data: "\n".join(syntax.rows(data))}
    return templates.get_template(f"{template}.jinja").render(values)

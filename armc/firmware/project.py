"""The folder that `--firmware` writes: the program as plain C99, and what it takes to build it."""

from collections.abc import Callable
from pathlib import Path

from armc.firmware import syntax
from armc.firmware.interface import entries_of
from armc.firmware.layout import CACHE_LINE
from armc.firmware.self_test import self_test
from armc.firmware.translation import translate
from armc.pte.bundle import TestVectors
from armc.report import words
from armc.report.model import Report, System

_SOURCES = ("model.h", "model.c")
_COMPANIONS = ("CMakeLists.txt", "README.md", "example/main.c")


def paths_in(folder: Path, name: str) -> dict[str, Path]:
    """By the name of each file's template."""
    sources = {each: folder / f"{name}{Path(each).suffix}" for each in _SOURCES}
    return sources | {each: folder / each for each in _COMPANIONS}


def folders_in(folder: Path) -> list[Path]:
    return list(dict.fromkeys((folder / each).parent for each in _COMPANIONS))


def files_of(
    data: bytes,
    report: Report,
    folder: Path,
    name: str = "model",
    section: str | None = None,
    vectors: TestVectors | None = None,
    note: Callable[[str], None] = lambda message: None,
) -> dict[Path, bytes]:
    """`name` is the prefix of every symbol. With no `vectors`, there is no self-test."""
    import jinja2  # most commands have no use for it

    syntax.check_names(name, section)
    translation = translate(data, report, name)
    entries, mark = entries_of(translation, name), f"Written by armc for {name}.c"
    values = {
        "name": name,
        "NAME": name.upper(),
        "mark": mark,
        "section": section or f".rodata.{name}_constants",
        "report": report,
        "translation": translation,
        "code": translation.code,
        "layout": translation.code.layout,
        "has_npu": bool(translation.code.layout.scratch_bytes),
        "cache_line": CACHE_LINE,
        "driver_settings": _driver_settings(report.system),
        "memories": words.MEMORIES,
        "entries": entries,
        "test": self_test(translation.code, entries, vectors) if vectors and vectors.cases else None,
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"literal": syntax.literal, "rows": lambda data: "\n".join(syntax.rows(data))}
    files = {}
    for template, path in paths_in(folder, name).items():
        if template in _COMPANIONS and path.is_file() and mark.encode() not in path.read_bytes():
            note(f"{path} is left as it is, since armc did not write it for {name}.c")
        else:
            files[path] = templates.get_template(f"{template}.jinja").render(values).encode()
    return files


def _driver_settings(system: System | None) -> str:
    """Which of the NPU's ports reaches the commands and each base. The driver's defaults suit weights in flash."""
    if not system or system.weight_memory != system.scratch_memory == "sram":
        return ""
    ports = (1, 1, 0, 0) if system.scratch_memory == "sram" else (3, 3, 3, 0)
    registers = ("QCONFIG", "REGIONCFG_0", "REGIONCFG_1", "REGIONCFG_2")
    return " ".join(f"NPU_{register}={port}" for register, port in zip(registers, ports, strict=True))

"""Reads a board: one of armc's own by its name, a user's TOML file, or what CMSIS-Toolbox writes."""

import dataclasses
import difflib
import math
import os
import re
import tomllib
import types
import typing
from dataclasses import replace
from pathlib import Path
from typing import Any

from armc.core.errors import ArmcError, UsageError, did_you_mean, first_line
from armc.targets import find_core, find_target
from armc.targets.board import KINDS, Board, Place

FOLDER = Path(__file__).with_name("boards")
_MOST_BYTES = 2**20
_MLOPS_FLAGS = ("accelerator-config", "system-config", "memory-mode")
_WANTED = {str: "text in quotes", float: "a number of 0 or more, with no quotes", list: "a list", dict: "a table"}


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def find_board(given: str | os.PathLike[str]) -> Board:
    text = os.fspath(given)
    if Path(text).suffix.lower() not in (".toml", ".yml", ".yaml"):
        name = Path(text).name.strip().lower().replace("_", "-")  # a settings file puts its folder in front
        if name not in names():
            raise UsageError(
                f"unknown board {name!r}.{_nearest(name)} `armc boards` lists them all. "
                "A file of your own ends in .toml or .yml."
            )
        return _read_toml(FOLDER / f"{name}.toml")
    path = Path(text).absolute()
    return _read_toml(path) if path.suffix.lower() == ".toml" else _read_mlops(path)


def _nearest(name: str) -> str:
    """People know a board by its vendor or its chip, which may be only in its title."""
    words = [word for word in re.split(r"[^a-z0-9]+", name) if word]
    titles = {each: re.sub(r"[^a-z0-9]", "", f"{each}{find_board(each).title}".lower()) for each in names()}
    near = [each for each, title in titles.items() if words and all(word in title for word in words)]
    near = near or difflib.get_close_matches(name, titles, n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(near[:4])}?" if near else ""


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise UsageError(f"{path.name} is over 1 MiB, which no board's file is")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise ArmcError(f"cannot read the board {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path.name} is not UTF-8 text") from error


def _read_toml(path: Path) -> Board:
    text = _text_of(path)
    try:
        board: Board = _typed(Board, {"name": path.stem} | tomllib.loads(text), "")
        _check(board)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path.name} is not TOML: {error}") from error
    except UsageError as error:
        raise UsageError(f"{path.name}: {error}") from None
    return replace(board, path=path, config=_config_beside(path, board.config))


def _config_beside(path: Path, config: str | None) -> str | None:
    """Or else beside armc's own boards, so that a copy of one works. Vela's bundled files keep their names."""
    if config is None:
        return None
    found = (folder / config for folder in (path.parent, FOLDER) if (folder / config).is_file())
    return str(next(found, config))


def _typed(kind: Any, value: Any, key: str) -> Any:
    """A TOML value as the annotation has it."""
    if isinstance(kind, types.UnionType):
        kind = typing.get_args(kind)[0]
    origin = dict if dataclasses.is_dataclass(kind) else typing.get_origin(kind) or kind
    if origin is float and type(value) in (int, float) and 0 <= value < math.inf:
        return value
    if origin is float or type(value) is not origin or value == "":
        raise UsageError(f"{key} takes {_WANTED[origin]}, not {value!r}")
    if dataclasses.is_dataclass(kind):
        return _table(kind, value, f"{key}." if key else "")
    if origin is list:
        return [_typed(typing.get_args(kind)[0], each, key) for each in value]
    if origin is dict:
        return {name: _typed(str, each, f"{key}.{name}") for name, each in value.items()}
    return value


def _table(kind: Any, table: dict[str, Any], prefix: str) -> Any:
    hints = {name: hint for name, hint in typing.get_type_hints(kind).items() if name != "path"}
    values = {}
    for written, value in table.items():
        name = written.lower().replace("-", "_")
        if name not in hints:
            hint = did_you_mean(name, hints) or f" The keys there are {', '.join(hints)}."
            raise UsageError(f"there is no key {prefix}{written}.{hint}")
        values[name] = _typed(hints[name], value, prefix + written)
    for field in dataclasses.fields(kind):
        is_needed = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        if is_needed and field.name not in values:
            raise UsageError(f"{prefix}{field.name} is missing")
    return kind(**values)


def _check(board: Board) -> None:
    target = find_target(board.target)
    if not (target.npu or target.core):
        raise UsageError(f"target is an Ethos-U or a Cortex-M, and {target.name} is neither")
    if board.core:
        find_core(board.core)
    memories = [memory.name for memory in board.memories]
    for memory in board.memories:
        if memory.kind not in KINDS:
            raise UsageError(f"the kind of {memory.name} is flash, sram or dram, not {memory.kind!r}")
        if memories.count(memory.name) > 1:
            raise UsageError(f"two memories are named {memory.name}")
    for place in board.weights:
        if place.memory not in (None, *memories):
            raise UsageError(f"weights.memory is {place.memory!r}, and the memories are: {', '.join(memories)}")
    for section in (*dataclasses.astuple(board.sections), *(place.section for place in board.weights)):
        if section is not None and not re.fullmatch(r"[\w.$]+", section, re.ASCII):
            raise UsageError(f"{section!r} is no linker section name")


def _read_mlops(path: Path) -> Board:
    """It names the processor, the NPU and Vela's settings, but no memory's size and no section."""
    import yaml  # most commands have no use for it

    try:
        content = yaml.safe_load(_text_of(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path.name} is not YAML: {first_line(Exception(' '.join(str(error).split())))}") from error

    def value(*keys: str) -> str | None:
        found = content
        for key in ("cbuild-mlops", *keys):
            found = found.get(key) if isinstance(found, dict) else None
        return str(found).strip() if isinstance(found, (str, int)) else None

    core, npu, ini = value("processor", "type"), value("npu", "type"), value("vela", "ini")
    flags = _vela_flags(value("vela", "options") or "", path)
    target, guessed = flags.get("accelerator-config"), []
    if npu and not target:
        target = f"{npu}-{value('npu', 'macs') or 256}"
        guessed = [] if value("npu", "macs") else ["target"]
    if not core:
        raise UsageError(
            f"{path.name} has no `cbuild-mlops:` with a processor's type. "
            "CMSIS-Toolbox writes SOLUTION.cbuild-mlops.yml for a solution with an `mlops:` node."
        )
    others = ", ".join(f"--{flag}" for flag in flags if flag not in _MLOPS_FLAGS)
    notes = f"{path.name} also gives Vela {others}, which armc takes only from its own flags." if others else ""
    try:
        return Board(
            name=path.name.partition(".")[0],
            target=find_target(target or core).name,
            core=find_core(core).name,
            config=str(path.parent / ini) if ini else None,
            system_config=flags.get("system-config"),
            memory_mode=flags.get("memory-mode"),
            weights=[Place(notes=notes)],
            guessed=guessed,
            path=path,
        )
    except UsageError as error:
        raise UsageError(f"{path.name}: {error}") from None


def _vela_flags(options: str, path: Path) -> dict[str, str]:
    """A value follows its flag after a space or an equals sign."""
    before, *parts = f" {' '.join(options.split())}".split(" --")
    if before.strip():
        raise UsageError(f"{path.name}: vela.options holds {before.strip()!r}, which is no flag of Vela's")
    pairs = (part.replace("=", " ", 1).partition(" ") for part in parts)
    return {flag: value.strip(" \"'") for flag, _, value in pairs}

"""`--settings FILE.toml`: a command's flags, by their long names."""

import tomllib
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

import click

from armc.core.errors import ArmcError, UsageError, did_you_mean

_SPELLING = "Write text in plain single quotes, as in max-sram = '512K' or 'data\\cal.npy', and true in lower case."


def read_settings(
    path: Path, command: click.Command, others: Iterable[click.Command], no_paths: Container[str]
) -> dict[str, Any]:
    """Defaults for the command's parameters. Flags of the other commands are passed over, so one file serves all.

    Paths start from the file's folder, but for the names in `no_paths`.
    """
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ArmcError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text, as TOML must be") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not TOML: {error}. {_SPELLING}") from error
    own, known = _flags(command), {key for each in (command, *others) for key in _flags(each)}
    defaults: dict[str, Any] = {}
    for written, value in content.items():
        key = written.strip().lstrip("-").replace("_", "-").lower()
        if key not in known:
            hint = " Flags go at the top of the file, in no section." if isinstance(value, dict) else ""
            raise UsageError(f"{path}: there is no flag {written}.{did_you_mean(key, known)}{hint}")
        option = own.get(key)
        if option:
            if option.name in defaults:
                raise UsageError(f"{path}: {written} sets a flag that is set already")
            try:
                defaults[str(option.name)] = _value(option, key, value, path.parent, no_paths)
            except (click.BadParameter, UsageError) as error:
                raise UsageError(f"{path}: {written}: {error}") from error
    return defaults


def _flags(command: click.Command) -> dict[str, click.Option]:
    options = (each for each in command.params if isinstance(each, click.Option) and not each.is_eager)
    return {
        name[2:].replace("_", "-"): option
        for option in options
        for name in (*option.opts, *option.secondary_opts)
        if name.startswith("--")
    }


def _value(option: click.Option, key: str, value: Any, folder: Path, no_paths: Container[str]) -> Any:
    if _has_empty_text(value):  # such as from a variable that was not set, which must not switch a gate off
        raise UsageError("its value is empty: give one, or remove the line")
    if option.is_flag:
        return click.BOOL.convert(str(value), None, None) != (f"--{key}" in option.secondary_opts)
    if isinstance(value, dict):
        value = [f"{name}={each}" for name, each in value.items()]
    values = value if isinstance(value, list) else [value]
    if (len(values) != 1 and not option.multiple) or any(isinstance(each, (bool, list, dict)) for each in values):
        wanted = "a list of values" if option.multiple else "one value"
        raise UsageError(f"it takes {wanted}, in text or numbers")
    texts = list(map(str, values))
    if isinstance(option.type, click.Path):
        texts = [text if text in no_paths else str(folder / Path(text).expanduser()) for text in texts]
    for text in texts:
        option.type.convert(text, None, None)
    return texts if option.multiple else texts[0]


def _has_empty_text(value: Any) -> bool:
    if isinstance(value, (list, dict)):
        return any(map(_has_empty_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and not value.strip()

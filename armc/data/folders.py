"""The sample files in a folder or a zip archive, and the classes that its subfolders stand for."""

import contextlib
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from armc.core.errors import ArmcError, first_line
from armc.core.remarks import Remarks
from armc.data.arrays import SUFFIXES
from armc.data.media import PICTURES, SOUNDS

MAX_UNZIPPED_BYTES = 2**32
_PAPERWORK = ("", ".txt", ".md", ".json", ".csv", ".tsv", ".xml", ".yaml", ".yml", ".toml", ".ini", ".db", ".py")


@contextlib.contextmanager
def unzipped(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_UNZIPPED_BYTES:
                    raise ArmcError(f"{path} unpacks to over {MAX_UNZIPPED_BYTES >> 30} GiB: give it as a folder")
                archive.extractall(scratch)
        except OSError as error:
            raise ArmcError(f"cannot read {path}: {error.strerror}") from error
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
            raise ArmcError(f"cannot read {path}: {first_line(error)}") from error
        top = [each for each in Path(scratch).iterdir() if not _is_hidden(Path(each.name))]
        yield top[0] if len(top) == 1 and top[0].is_dir() else Path(scratch)


def sample_files(folder: Path, shown: Path, remarks: Remarks, *, any_kind: bool) -> list[Path]:
    """Relative to the folder and in natural order, so that frame_10 follows frame_9."""
    found = sorted((path.relative_to(folder) for path in folder.rglob("*")), key=_natural)
    links = [path for path in found if (folder / path).is_symlink() and not (folder / path).is_file()]
    files = [path for path in found if (folder / path).is_file()]
    visible = [path for path in files if not _is_hidden(path)]
    chosen = [path for path in visible if path.suffix.lower() in (*SUFFIXES, *PICTURES, *SOUNDS)]
    if any_kind and not chosen:
        chosen = [path for path in visible if path.stem.upper() not in ("README", "LICENSE")]
    if links := [path for path in links if not _is_hidden(path)]:
        message = f"passed over {listed(links)} in {shown}: links to folders, and broken links, are not followed"
        if not chosen:
            raise ArmcError(message)
        remarks.warn(message)
    if not chosen:
        others = f"holds no arrays, pictures or sound, only {listed(files)}"
        raise ArmcError(f"{shown} {others if files else 'is empty'}")
    strays = sorted(set(files) - set(chosen), key=_natural)
    if unread := [path for path in strays if not _is_hidden(path) and path.suffix.lower() not in _PAPERWORK]:
        remarks.warn(f"passed over {listed(unread)} in {shown}: armc does not read such files")
    elif strays:
        remarks.note(f"passed over {listed(strays)} in {shown}: not sample files")
    return chosen


def class_names(folder: Path) -> list[str]:
    """In the order of torchvision's ImageFolder, from which most classifiers have their classes' numbers."""
    names = sorted(path.name for path in folder.iterdir() if path.is_dir() and not _is_hidden(Path(path.name)))
    return names if len(names) > 1 else []


def listed(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:3])) + and_more(len(names) - 3)


def and_more(count: int) -> str:
    return f" and {count} more" if count > 0 else ""


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX", "__pycache__")) for part in path.parts)


def _natural(path: Path) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", str(path))]

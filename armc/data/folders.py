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
from armc.data.tables import TABLES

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
        yield Path(scratch)


def sample_files(folder: Path, shown: Path, remarks: Remarks, *, any_kind: bool) -> list[Path]:
    """Relative to the folder and in natural order, so that frame_10 follows frame_9."""
    found = sorted((path.relative_to(folder) for path in folder.rglob("*")), key=_natural)
    links = [path for path in found if (folder / path).is_symlink() and not (folder / path).is_file()]
    files = [path for path in found if (folder / path).is_file()]
    visible = [path for path in files if not _is_hidden(path)]
    chosen = [path for path in visible if path.suffix.lower() in (*SUFFIXES, *PICTURES, *SOUNDS)]
    if not any_kind and not chosen:  # beside other samples, a table is rather a list of them
        chosen = [path for path in visible if path.suffix.lower() in TABLES]
    if any_kind and not chosen:
        chosen = [path for path in visible if path.stem.upper() not in ("README", "LICENSE")]
    links = [path for path in links if not _is_hidden(path)]
    if links:
        message = f"passed over {listed(links)} in {shown}: links to folders, and broken links, are not followed"
        if not chosen:
            raise ArmcError(message)
        remarks.warn(message)
    if not chosen:
        others = f"holds no arrays, pictures, sound or tables, only {listed(files)}"
        raise ArmcError(f"{shown} {others if files else 'is empty'}")
    strays = sorted(set(files) - set(chosen), key=_natural)
    unread = [path for path in strays if not _is_hidden(path) and path.suffix.lower() not in _PAPERWORK]
    if unread:
        remarks.warn(f"passed over {listed(unread)} in {shown}: armc does not read such files")
    elif strays:
        remarks.note(f"passed over {listed(strays)} in {shown}: not sample files")
    return chosen


def with_classes(
    folder: Path, files: Sequence[Path], shown: Path, remarks: Remarks
) -> tuple[list[str], dict[Path, str | None]]:
    """The subfolders that stand for classes, and each file with its own. A few files beside them are left out."""
    root, inside = Path(), list(files)
    while True:
        deeper = [file for file in inside if file.parent != root]
        subfolders = subfolders_of(folder / root)
        if 2 * len(deeper) <= len(inside):
            return [], dict.fromkeys(files)
        inside = deeper
        if len(subfolders) > 1:
            break
        root /= subfolders[0]  # such as the one at the top of a zip
    strays = sorted(set(files) - set(inside), key=_natural)
    if strays:
        remarks.warn(f"passed over {listed(strays)} in {shown}: in no class's subfolder, and so with no label")
    return subfolders, {file: file.relative_to(root).parts[0] for file in inside}


def subfolders_of(folder: Path) -> list[str]:
    """In the order of torchvision's ImageFolder, from which most classifiers have their classes' numbers."""
    return sorted(path.name for path in folder.iterdir() if path.is_dir() and not _is_hidden(Path(path.name)))


def listed(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:3])) + and_more(len(names) - 3)


def and_more(count: int) -> str:
    return f" and {count} more" if count > 0 else ""


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX", "__pycache__")) for part in path.parts)


def _natural(path: Path) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", str(path))]

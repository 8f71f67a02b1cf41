"""Output files are written whole or not at all."""

import contextlib
import io
import os
import secrets
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from armc.core.errors import ArmcError, UsageError

STANDARD_OUTPUT = Path("-")


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None], folders: Iterable[Path] = ()) -> None:
    """Fail before the work, not after it. `folders` are yet to be made, if they are missing."""
    taken, new = {path.resolve() for path in inputs if path}, _missing(folders)
    for folder in (folder for folder in new if folder.parent not in new):
        if not folder.parent.is_dir():
            raise ArmcError(f"cannot make the folder {folder}: {folder.parent} is a file")
        if not os.access(folder.parent, os.W_OK):
            raise ArmcError(f"cannot make the folder {folder}: permission denied")
    for path in (path for path in outputs if path and not is_device(path)):
        if path.resolve() in taken:
            raise UsageError(f"{path} is named twice, and one file would overwrite the other")
        taken.add(path.resolve())
        if path.is_dir() or path.resolve() in new:
            raise ArmcError(f"cannot write {path}: it is a folder")
        if path.resolve().parent in new:
            continue
        if not path.parent.is_dir():
            raise ArmcError(f"cannot write {path}: there is no folder {path.parent}")
        if path != STANDARD_OUTPUT and not os.access(path.parent, os.W_OK):
            raise ArmcError(f"cannot write {path}: permission denied")


def _missing(folders: Iterable[Path]) -> list[Path]:
    """Outermost first."""
    lines = ((folder, *folder.parents) for folder in map(Path.resolve, folders))
    return sorted({each for line in lines for each in line if not each.exists()})


def is_device(path: Path) -> bool:
    return path.exists() and not path.is_file() and not path.is_dir()


def npz(arrays: Mapping[str, np.ndarray]) -> bytes:
    """`np.savez` would take an output named `file` for its own argument."""
    with io.BytesIO() as buffer:
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
        return buffer.getvalue()


def write_whole(files: Mapping[Path, bytes], folders: Iterable[Path] = ()) -> None:
    """No file takes its name until all of them are on the disk. Missing `folders` are made, and stay only if used."""
    drafts: dict[Path, Path] = {}
    path, new = None, _missing(folders)
    try:
        for path in new:
            path.mkdir(exist_ok=True)
        for path, data in files.items():
            if is_device(path):  # such as /dev/null, which a rename would replace
                path.write_bytes(data)
                continue
            final = path.resolve()
            drafts[final] = final.with_name(f".armc-{secrets.token_hex(6)}.tmp")
            with drafts[final].open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise ArmcError(f"cannot write {path}: {error.strerror}") from error
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()
        for folder in reversed(new):
            with contextlib.suppress(OSError):
                folder.rmdir()

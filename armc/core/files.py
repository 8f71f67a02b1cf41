"""Output files are written whole or not at all, and never over a file of the user's that no flag names."""

import contextlib
import hashlib
import io
import os
import secrets
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from armc.core.errors import ArmcError, UsageError

STANDARD_OUTPUT = Path("-")
_MANIFEST = ".armc-files"  # in the form of sha256sum


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None], folders: Iterable[Path] = ()) -> None:
    """Fail before the work, not after it. `folders` are yet to be made, if they are missing."""
    taken, new = {path.resolve() for path in inputs if path}, _missing(folders)
    for folder in new:
        if folder.parent in new:
            continue
        if not folder.parent.is_dir():
            raise ArmcError(f"cannot make the folder {folder}: {folder.parent} is a file")
        if not os.access(folder.parent, os.W_OK):
            raise ArmcError(f"cannot make the folder {folder}: permission denied")
    for path in outputs:
        if path is None or is_device(path):
            continue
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
    needed = set()
    for folder in map(Path.resolve, folders):
        needed |= {folder, *folder.parents}
    return sorted(folder for folder in needed if not folder.exists())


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
        try:
            for path, draft in drafts.items():
                draft.replace(path)
        except KeyboardInterrupt:  # a new header beside an old source would be worse than either
            for path, draft in drafts.items():
                if draft.exists():
                    draft.replace(path)
            raise
    except OSError as error:
        raise ArmcError(f"cannot write {path}: {error.strerror}") from error
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()
        for folder in reversed(new):
            with contextlib.suppress(OSError):
                folder.rmdir()


def write_folder(folder: Path, files: Mapping[str, bytes], note: Callable[[str], None], *, remove_stale: bool) -> None:
    """Writes files by name, and lists them in a manifest. Only a file that is still as listed is replaced or removed.

    With `remove_stale`, those that an earlier call wrote and this one does not are removed.
    """
    own = _unchanged_files(folder)
    written = {}
    for name, data in files.items():
        path = folder / name
        if name in own or not os.path.lexists(path) or _hash_of_file(path) == _hash(data):
            written[name] = data
        else:
            note(f"{path} is left as it is, since armc did not write it or it was edited since")
    stale = own.keys() - written.keys() if remove_stale else set()
    hashes = {name: digest for name, digest in own.items() if name not in stale}
    hashes |= {name: _hash(data) for name, data in written.items()}
    written[_MANIFEST] = "".join(f"{digest}  {name}\n" for name, digest in sorted(hashes.items())).encode()
    write_whole({folder / name: data for name, data in written.items()}, [folder])
    for name in stale:
        (folder / name).unlink(missing_ok=True)


def _unchanged_files(folder: Path) -> dict[str, str]:
    """The hash of each file in the folder that is as its manifest has it."""
    manifest = folder / _MANIFEST
    if not manifest.is_file():
        return {}
    unchanged = {}
    for line in manifest.read_text(errors="replace").splitlines():
        digest, _, name = line.partition("  ")
        if name == Path(name).name and _hash_of_file(folder / name) == digest:
            unchanged[name] = digest
    return unchanged


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _hash_of_file(path: Path) -> str | None:
    return _hash(path.read_bytes()) if path.is_file() else None

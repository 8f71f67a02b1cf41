"""Output files are written whole or not at all."""

import contextlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from armc.errors import ArmcError


def check_writable(path: str | os.PathLike[str]) -> None:
    """Fail before the work, not after it."""
    path = Path(path)
    if path.is_dir():
        raise ArmcError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise ArmcError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if _is_device(path) else path.parent, os.W_OK):
        raise ArmcError(f"cannot write {path}: permission denied")


def _is_device(path: Path) -> bool:
    return path.exists() and not path.is_file()


def write_whole(files: Mapping[Path, bytes]) -> None:
    """No file takes its name until all of them are on the disk."""
    drafts: dict[Path, Path] = {}
    path = None
    try:
        for path, data in files.items():
            if _is_device(path):  # such as /dev/null, which a rename would replace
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

"""Reads data files a few rows at a time, and never runs pickled code."""

import contextlib
import functools
import math
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from armc.core.errors import ArmcError, first_line

SUFFIXES = (".npy", ".npz", ".pt", ".pth")


class StoredArray:
    """An array in a .npy stream, of which only the rows that are asked for are read."""

    def __init__(self, stream: IO[bytes], mapped: Path | None = None) -> None:
        version = np.lib.format.read_magic(stream)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        self.shape, fortran_order, self.dtype = read_header(stream)
        if self.dtype.hasobject:
            raise ValueError("it holds pickled Python objects, which armc does not load; save a plain array")
        self.stream, self.start, self.mapped, self.is_fortran = stream, stream.tell(), mapped, fortran_order

    @functools.cached_property
    def _whole(self) -> np.ndarray:
        return np.load(self.mapped, mmap_mode="r") if self.mapped else self._read(0, self.shape[::-1]).T

    def _read(self, offset: int, shape: tuple[int, ...]) -> np.ndarray:
        self.stream.seek(self.start + offset)
        size = math.prod(shape) * self.dtype.itemsize
        data = self.stream.read(size)
        if len(data) < size:
            raise ValueError("it is cut short")
        return np.frombuffer(data, self.dtype).reshape(shape)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: Any) -> np.ndarray:
        if self.is_fortran:
            return np.asarray(self._whole[rows])
        if rows is ...:
            return self._read(0, self.shape)
        start, stop, _ = rows.indices(self.shape[0])
        return self._read(start * math.prod(self.shape[1:]) * self.dtype.itemsize, (stop - start, *self.shape[1:]))


@contextlib.contextmanager
def opened(path: Path, shown: str | None = None) -> Iterator[Any]:
    """An array, a dict of them, or whatever containers of tensors a .pt holds."""
    try:
        with contextlib.ExitStack() as stack:
            if path.suffix.lower() == ".npy":
                yield StoredArray(stack.enter_context(path.open("rb")), path)
            elif path.suffix.lower() == ".npz":
                archive = stack.enter_context(zipfile.ZipFile(path))
                members = [name for name in archive.namelist() if name.endswith(".npy")]
                yield {
                    name.removesuffix(".npy"): StoredArray(stack.enter_context(archive.open(name))) for name in members
                }
            elif path.suffix.lower() in SUFFIXES:
                yield _tensors(path)
            else:
                raise ArmcError(f"{path} is not a .npy, .npz or .pt file")
    except OSError as error:
        raise ArmcError(f"cannot read {shown or path}: {error.strerror or error}") from error
    except (ValueError, EOFError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
        raise ArmcError(f"cannot read {shown or path}: {first_line(error)}") from error


def _tensors(path: Path) -> Any:
    path.stat()
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        if "Unsupported global" in str(error):
            raise ValueError("it holds pickled objects, which armc does not load; save plain tensors") from error
        raise ValueError("it is damaged, or was not written by torch.save") from error

"""Chooses the reader for a model."""

from pathlib import Path

from armc.frontend.model import Model
from armc.readers.file_source import FileSource
from armc.readers.pytorch import read_pytorch
from armc.readers.source import Source


def read(model: Model) -> Source:
    """A format's library is imported only for a file of that format."""
    if not isinstance(model.module, Path):
        return read_pytorch(model)
    if model.module.suffix.lower() == ".onnx":
        from armc.readers.onnx_file import read_onnx

        return FileSource(read_onnx(model.module), model)
    from armc.readers.tflite_file import read_tflite

    return FileSource(read_tflite(model.module), model)

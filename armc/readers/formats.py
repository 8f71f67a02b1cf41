"""Chooses the reader for a model."""

from armc.frontend.model import Model
from armc.readers.pytorch import read_pytorch
from armc.readers.source import Source


def read(model: Model) -> Source:
    return read_pytorch(model)

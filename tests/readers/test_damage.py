"""Mutated and truncated files. Each is read, or refused with a message."""

import random

import pytest
import torch

from armc.core.errors import ArmcError
from armc.frontend.model import Model
from armc.options import Options
from armc.readers.formats import read
from tests.readers.test_onnx import detector
from tests.readers.tflite_files import classifier
from tests.support import U55

FILES = {"m.onnx": (detector, ["sr=16000"]), "m.tflite": (classifier, [])}


def mutated(data, rng):
    changed = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(len(changed))
        changed[at] = rng.choice([0, 1, 0x7F, 0xFF, changed[at] ^ 1 << rng.randrange(8), rng.randrange(256)])
    return changed


def trace(path, flags):
    with torch.no_grad():
        read(Model.of(path, None, input_flags=flags)).trace(Options(U55, int8=True), quantized=True, warn=len)


@pytest.mark.parametrize("name", FILES)
def test_a_mutated_file_is_read_or_refused(tmp_path, name):
    (write, flags), rng, refused = FILES[name], random.Random(0), 0
    data = write(tmp_path / name).read_bytes()
    for _ in range(100):
        (tmp_path / name).write_bytes(mutated(data, rng))
        try:
            trace(tmp_path / name, flags)
        except ArmcError:
            refused += 1
    assert 20 < refused < 100


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file_gets_one_line(tmp_path, name):
    write, flags = FILES[name]
    data = write(tmp_path / name).read_bytes()
    for content in (b"", data[:6], data[: len(data) // 2], data[:-20], b"version https://git-lfs.github.com/spec/v1"):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ArmcError, match=rf"^{name} is damaged, or is no [^\n]*$"):
            trace(tmp_path / name, flags)

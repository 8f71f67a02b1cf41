"""ONNX's own node tests, in float. Each passes or is refused with a reason."""

from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from armc.core.errors import ArmcError
from armc.readers.onnx_file import read_onnx
from armc.readers.onnx_operators import OPERATORS

CASES = sorted((Path(onnx.__file__).parent / "backend/test/data/node").iterdir())
# armc computes in float32 what these round to 16 bits.
NARROW_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def tensors_of(case, side):
    files = sorted((case / "test_data_set_0").glob(f"{side}_*.pb"), key=lambda file: int(file.stem.split("_")[1]))
    return [onnx.load_tensor(file) for file in files]


def as_torch(stored):
    array = numpy_helper.to_array(stored)
    return torch.tensor(array if array.dtype.kind in "biu" else array.astype(np.float32))


def is_right(case, results):
    for stored, found in zip(tensors_of(case, "output"), results, strict=True):
        wanted = as_torch(stored)
        tolerance = 1e-2 if stored.data_type in NARROW_FLOATS else 1e-3  # the latter is ONNX's own
        if (wanted.shape, wanted.dtype) != (found.shape, found.dtype):
            return False
        if not torch.allclose(wanted.double(), found.double(), tolerance, tolerance / 100, equal_nan=True):
            return False
    return True


def test_no_node_test_is_wrong():
    right, wrong, operators = [], [], set()
    # The expanded cases are long graphs that repeat the others.
    for case in (case for case in CASES if "_expanded" not in case.name):
        try:
            network = read_onnx(case / "model.onnx")
            inputs = zip(network.inputs, tensors_of(case, "input"), strict=True)
            values = network.run({edge.key: as_torch(stored) for edge, stored in inputs})
        except ArmcError as refusal:
            assert "damaged" not in str(refusal), case.name
            continue
        results = [values[edge.key] for edge in network.outputs]
        (right if is_right(case, results) else wrong).append(case.name)
        operators |= {layer.operator for layer in network.layers}
    assert wrong == []
    assert operators == set(OPERATORS) and len(right) > 700

"""The quick evaluator beside TOSA's reference model."""

import numpy as np
import pytest

from armc import native
from armc.backends import lower
from armc.core.dag import Graph
from armc.core.qparams import INT8, INT32
from armc.runtime.delegates import ReferenceModel
from armc.tosa import build, evaluate
from armc.tosa.dialect import OPERATORS, Value
from armc.tosa.serialize import serialize
from tests import support
from tests.ops.test_operators import CASES


def test_it_knows_every_integer_operator():
    integer = {name for name, op in OPERATORS.items() if any("float32" not in pair for pair in op.types)}
    assert integer - {"INPUT", "CONST"} == evaluate._RULES.keys()


@pytest.mark.parametrize("case", CASES[::3], ids=lambda case: case.name)
def test_it_agrees_on_plain_tosa(case, monkeypatch):
    """Ethos-U programs are compared wherever a test builds one. These graphs have forms that Vela is never given."""
    regions = []
    monkeypatch.setattr(lower.Region, "check", lambda region: regions.append(region))
    support.build(case.make(), case.inputs, support.TOSA_INT, calibrations=2, tests=1)
    (region,) = regions
    ports = zip(region.graph.inputs, region.inputs, strict=True)
    inputs = [port.qparams.encode(node.example.numpy()).reshape(port.shape) for port, node in ports]
    for ours, theirs in zip(
        evaluate.evaluate(region.graph, inputs), ReferenceModel(region.tosa.data)(inputs), strict=True
    ):
        assert ours.tobytes() == theirs.tobytes()


X, ROWS = build.placeholder((1, 2), INT32), build.raw_constant(np.zeros((1, 3, 1)), INT8)


@pytest.mark.parametrize(
    ("result", "values"),
    [
        (Value("ADD", [X, X], INT32), [2**30, 0]),
        (Value("INTDIV", [X, X], INT32), [1, 0]),
        (Value("ARITHMETIC_RIGHT_SHIFT", [X, X], INT32), [1, 32]),
        (Value("RESCALE", [X], INT32, factors=np.array([256.0])), [2**24, 0]),
        (Value("GATHER", [ROWS, X], INT8), [0, 3]),
    ],
    ids=lambda each: getattr(each, "op", ""),
)
def test_both_say_where_tosa_leaves_the_result_open(result, values):
    graph, inputs = Graph([X], [result]), [np.array([values], np.int32)]
    with pytest.raises(evaluate.Unpredictable):
        evaluate.evaluate(graph, inputs)
    with pytest.raises(native.NativeError):
        native.call("reference", serialize(graph).data, inputs)

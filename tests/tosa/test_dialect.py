import numpy as np
import pytest

from armc import native
from armc.core.dag import Graph
from armc.core.errors import Refusal
from armc.core.qparams import INT8, INT16, INT32, QParams, fixed_point
from armc.tosa import build
from armc.tosa.dialect import InvalidTosa, Value, verify
from armc.tosa.rescales import fuse_rescales, insert_rescales, legalize
from armc.tosa.serialize import serialize

COARSE, FINE, OUT = QParams("int8", 0.1, 3), QParams("int8", 0.03, -20), QParams("int8", 0.15, 0)
X, WIDE = build.placeholder((1, 4, 6, 8), COARSE), build.placeholder((1, 4, 6, 8), INT16)


def placeholders(*quants):
    return [build.placeholder((1, 1, 16, 16), qparams) for qparams in quants]


def operators(graph):
    return [node.op for node in graph.nodes() if node.inputs]


def factors(graph):
    return [float(node.attrs["factors"][0]) for node in graph.nodes() if node.op == "RESCALE"]


def run(graph, *codes):
    return native.call(
        "reference", serialize(graph).data, [each.astype(np.int8).reshape(1, 1, 16, 16) for each in codes]
    )[0].ravel()


def test_shapes_are_inferred():
    assert Value("TRANSPOSE", [X], COARSE, perm=(0, 3, 1, 2)).shape == (1, 8, 4, 6)
    assert Value("MAX_POOL2D", [X], COARSE, kernel=(2, 3), stride=(2, 2), pad=(0, 0, 1, 0)).shape == (1, 2, 3, 8)
    assert build.lookup(WIDE, np.arange(513), INT16).inputs[0].dtype == "int32"


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda: Value("TRANSPOSE", [X], COARSE, perm=(0, 1, 1, 2)), "no permutation"),
        (lambda: build.rescale(X, [1, 2, 3], OUT), "3 factors for 8 channels"),
        (lambda: build.rescale(X, -1, OUT), "not negative"),
        (lambda: build.rescale(X, 1, QParams("int16", 1, 5)), "int16 has a zero point"),
        (lambda: build.lookup(X, np.arange(100), OUT), "not 256 or 513"),
        (lambda: build.lookup(X, np.zeros(513), OUT), "int8 TABLE has 513"),
        (lambda: build.lookup(WIDE, [-30000, *[30000] * 512], INT16).inputs[0], "slope"),
        (lambda: Value("ADD", [X, X], OUT), "does not take int8"),
        (lambda: Value("MAX_POOL2D", [X], COARSE, kernel=(3, 3), stride=(2, 2), pad=(0,) * 4), "does not divide"),
        (lambda: Value("PAD", [X], COARSE, padding=((0, 0), (1, 1), (1, 1), (0, 0)), code=0), "code 0"),
    ],
)
def test_verifiers_name_the_fault(make, fault):
    with pytest.raises(InvalidTosa, match=fault):
        verify(make())


def test_a_level_limit_is_a_refusal_with_its_numbers():
    with pytest.raises(Refusal, match="7, over the limit of 6"):
        verify(build.placeholder((2,) * 7, INT8))


def test_padding_is_the_zero_point_which_vela_does_not_miscompile():
    assert build.pad(X, 1, 1, 1).attrs["code"] == COARSE.zero_point


@pytest.mark.parametrize(
    ("op", "quants", "expected"),
    [
        ("ADD", (COARSE, FINE), [2**19, 0.3 * 2**19, 0.1 / 0.15 / 2**19]),
        ("SUB", (COARSE, COARSE), [1, 1, 0.1 / 0.15]),
        ("MUL", (COARSE, FINE), [1, 1, 0.02]),
        ("MAXIMUM", (OUT, OUT), [1, 1, 1]),
        ("MINIMUM", (OUT, FINE), [1, 0.2, 1, 1]),
        ("ABS", (COARSE,), [1, 0.1 / 0.15]),
    ],
)
def test_inserted_rescales_have_the_forms_that_the_u55_fuses(op, quants, expected):
    inputs = placeholders(*quants)
    graph = Graph(inputs, [build.elementwise(op, inputs, OUT)])
    assert operators(graph) == [op]
    insert_rescales(graph)
    assert operators(graph)[-2:] == [op, "RESCALE"] and factors(graph) == pytest.approx(expected)
    codes = [np.random.default_rng(n).permutation(np.arange(-128, 128)) for n in range(len(inputs))]
    function = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply}.get(op) or getattr(np, op.lower())
    exact = OUT.encode(function(*(qparams.decode(each) for qparams, each in zip(quants, codes, strict=True))))
    assert np.abs(run(graph, *codes).astype(int) - exact).max() <= 1


def test_each_reader_gets_a_rescale_of_its_own():
    x, y = placeholders(COARSE, FINE)
    graph = Graph(
        [x, y],
        [build.elementwise(op, [x, y], OUT) for op in ("ADD", "SUB")]
        + [build.elementwise("GREATER", [x, y], QParams("bool"))],
    )
    legalize(graph)
    widened = [node for node in graph.nodes() if node.op == "RESCALE" and node.dtype == "int32"]
    assert len(widened) == 6 and all(node.is_private for node in widened)


def test_neighbouring_rescales_fuse():
    (x,) = placeholders(COARSE)
    graph = Graph([x], [build.requantize(build.requantize(x, OUT), FINE)])
    assert operators(graph) == ["RESCALE", "RESCALE"]
    fuse_rescales(graph)
    assert factors(graph) == pytest.approx([0.1 / 0.03])


def test_a_rescale_there_and_back_vanishes():
    (x,) = placeholders(FINE)
    graph = Graph([x], [build.requantize(build.as_int16(x), FINE)])
    fuse_rescales(graph)
    assert graph.outputs == [x]


def test_fusion_keeps_a_saturation_that_is_a_relu():
    (x,) = placeholders(COARSE)
    graph = Graph([x], [build.requantize(build.requantize(x, QParams("int8", 0.1, -128)), OUT)])
    fuse_rescales(graph)
    assert operators(graph) == ["RESCALE", "RESCALE"] and run(graph, np.arange(-128, 128)).min() == OUT.zero_point


def test_fusion_keeps_the_int8_tensor_between_two_operators():
    x, y = placeholders(COARSE, FINE)
    graph = Graph([x, y], [build.elementwise("ADD", [build.elementwise("ADD", [x, y], OUT), y], OUT)])
    legalize(graph)
    assert [node.dtype for node in graph.nodes() if node.op == "RESCALE"].count("int8") == 2


@pytest.mark.parametrize(("factor", "expected"), [(1, (2**30, 30)), (0.75, (3 * 2**29, 31)), (1 - 2**-40, (2**30, 30))])
def test_fixed_point(factor, expected):
    assert fixed_point(factor) == expected


def test_the_reference_models_bad_status_is_an_error():
    values, indices = build.placeholder((1, 4, 2), INT8), build.placeholder((1, 1), INT32)
    tosa = serialize(Graph([values, indices], [Value("GATHER", [values, indices], INT8)])).data
    with pytest.raises(native.NativeError, match=r"UNPREDICTABLE|crashed"):
        native.call("reference", tosa, [np.zeros((1, 4, 2), np.int8), np.array([[9]], np.int32)])


def test_int32_operands_on_another_scale_get_a_rescale_too():
    (x,) = placeholders(QParams("int32", 0.5))
    graph = Graph([x], [build.reduce("REDUCE_SUM", x, 3, QParams("int32", 2))])
    insert_rescales(graph)
    assert operators(graph) == ["REDUCE_SUM", "RESCALE"] and factors(graph) == [0.25]

"""The .tflite reader, against LiteRT's reference kernels."""

import json

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema

import armc
from armc.cli import status_of
from armc.core.errors import ArmcError, UsageError
from armc.frontend.model import Model
from armc.options import Options
from armc.readers.formats import read
from armc.readers.tflite_operators import OPERATORS
from tests.readers.tflite_files import RELU, SAME, TANH, VALID, Graph, classifier, litert
from tests.support import M55, TOSA_FP, U55, U85, snr_db

RNG = np.random.default_rng(0)
PICTURE = (1, 6, 7, 4)
X, Y = "the first input", "a second one of that shape"


def normal(*shape):
    return RNG.normal(size=shape)


def case(name, inputs=(X,), options="", shape=PICTURE, types=("float32",), **fields):
    return pytest.param(name, inputs, options, shape, types, fields, id=name)


def window(stride, padding, taps=None):
    sizes = {"filterHeight": taps[0], "filterWidth": taps[1]} if taps else {}
    return {"strideH": stride[0], "strideW": stride[1], "padding": padding, **sizes}


def sliced(begin, end, strides, **masks):
    return case("STRIDED_SLICE", (X, begin, end, strides), "StridedSlice", **masks)


UNARY = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOG LOG_SOFTMAX LOGISTIC NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND"
COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
RESIZES = {"RESIZE_BILINEAR": "ResizeBilinear", "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighbor"}
CASES = [
    *map(case, f"{UNARY} RSQRT SIGN SIN SQRT SQUARE TANH ZEROS_LIKE".split()),
    *(case(name, (X, Y)) for name in ("ADD_N", "ATAN2", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM")),
    *(case(name, (X, Y), types=["bool"]) for name in COMPARISONS.split()),
    *(case(name, (X, normal(4)), name.title(), fusedActivationFunction=RELU) for name in ("ADD", "SUB", "MUL", "DIV")),
    case("SQUARED_DIFFERENCE", (X, normal(7, 1))),
    case("POW", (X, [2.0])),
    case("PRELU", (X, normal(1, 1, 4))),
    case("LEAKY_RELU", options="LeakyRelu", alpha=0.3),
    case("GELU", options="Gelu", approximate=True),
    case("SOFTMAX", options="Softmax", beta=0.5),
    case("L2_NORMALIZATION", options="L2Norm"),
    case("CAST", types=["int32"]),
    case("SHAPE", options="Shape", types=["int32"], outType=2),
    case("RANK", types=["int32"]),
    case("CONV_2D", (X, normal(5, 3, 2, 4), normal(5)), "Conv2D", **window((2, 3), SAME)),
    case("CONV_2D", (X, normal(6, 2, 3, 2), normal(6)), "Conv2D", dilationHFactor=3, **window((1, 1), SAME)),
    case("DEPTHWISE_CONV_2D", (X, normal(1, 3, 2, 8), normal(8)), "DepthwiseConv2D", **window((2, 1), VALID)),
    *(
        case(
            "TRANSPOSE_CONV", ([1, *size, 3], normal(3, *taps, 4), X, normal(3)), "TransposeConv", **window((2, 2), pad)
        )
        for size, taps, pad in [
            ((12, 14), (3, 4), SAME),
            ((11, 13), (3, 4), SAME),
            ((12, 14), (1, 5), SAME),
            ((14, 14), (3, 2), VALID),
        ]
    ),
    case("FULLY_CONNECTED", (X, normal(5, 28), normal(5)), "FullyConnected"),
    case("FULLY_CONNECTED", (X, normal(5, 4), -1), "FullyConnected", keepNumDims=True),
    case("BATCH_MATMUL", (X, Y), "BatchMatMul", adjX=True),
    *(
        case(name, options="Pool2D", **window(stride, padding, taps))
        for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D")
        for stride, padding, taps in [((2, 2), SAME, (3, 2)), ((1, 1), SAME, (2, 4)), ((1, 1), VALID, (6, 7))]
    ),
    *(
        case(name, (X, size), options, **mode)
        for name, options in RESIZES.items()
        for mode in ({}, {"alignCorners": True}, {"halfPixelCenters": True})
        for size in ([12, 14], [4, 9])
    ),
    case("RESHAPE", (X, [-1, 4])),
    case("RESHAPE", options="Reshape", newShape=[7, -1]),
    case("SQUEEZE", options="Squeeze", squeezeDims=[0]),
    case("EXPAND_DIMS", (X, [-1])),
    case("TRANSPOSE", (X, [0, 3, 1, 2])),
    case("CONCATENATION", (X, Y), "Concatenation", axis=-2),
    case("PACK", (X, Y), "Pack", axis=2, valuesCount=2),
    case("UNPACK", options="Unpack", types=["float32"] * 4, axis=3, num=4),
    case("SPLIT", ([1], X), "Split", types=["float32"] * 3, numSplits=3),
    case("SPLIT_V", (X, [2, -1], [2]), "SplitV", types=["float32"] * 2, numSplits=2),
    case("SLICE", (X, [0, 1, 2, 0], [1, -1, 3, 2])),
    sliced([0, 5, 1, 0], [1, 0, -1, 0], [1, -2, 2, 1], endMask=8),
    sliced([0, -1, 0, 0], [0, 0, 0, 3], [1, 1, 1, 1], beginMask=5, endMask=5, shrinkAxisMask=2),
    sliced([0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsisMask=1, newAxisMask=2),
    case("PAD", (X, [[0, 0], [1, 2], [0, 1], [0, 3]])),
    case("PADV2", (X, [[0, 0], [1, 2], [0, 1], [0, 3]], [1.5])),
    *(case("MIRROR_PAD", (X, [[0, 0], [1, 2], [3, 0], [0, 0]]), "MirrorPad", mode=mode) for mode in (0, 1)),
    case("TILE", (X, [1, 2, 1, 3])),
    case("REVERSE_V2", (X, [2])),
    case("GATHER", (X, [[3, 0], [1, 1]]), "Gather", axis=2),
    case("GATHER_ND", (X, [[0, 3], [0, 1]])),
    case("EMBEDDING_LOOKUP", ([2, 0], X), shape=(3, 5)),
    case("DEPTH_TO_SPACE", options="DepthToSpace", shape=(1, 2, 3, 8), blockSize=2),
    case("SPACE_TO_DEPTH", options="SpaceToDepth", shape=(1, 4, 6, 3), blockSize=2),
    case("SPACE_TO_BATCH_ND", (X, [2, 3], [[1, 1], [0, 2]])),
    case("BATCH_TO_SPACE_ND", (X, [2, 3], [[1, 1], [0, 2]]), shape=(12, 3, 2, 2)),
    *(case(name, (X, [1, -2]), "Reducer") for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")),
    case("REDUCE_PROD", (X, [3]), "Reducer", keepDims=True),
    case("ARG_MAX", (X, [3]), "ArgMax", types=["int32"], outputType=2),
    case("ARG_MIN", (X, [1]), "ArgMin", types=["int64"], outputType=4),
    case("TOPK_V2", (X, [2]), types=["float32", "int32"]),
    case("CUMSUM", (X, [2]), "Cumsum", exclusive=True, reverse=True),
]


def assert_same_in_float(path, calls):
    """As the original, and as primitives."""
    source, reference = read(Model.of(path, None)), litert(path)
    module, original = source.trace(Options(TOSA_FP), quantized=False, warn=pytest.fail), source.original()
    for inputs, traced in zip(calls, module.run(calls), strict=True):
        expected = reference(*inputs)
        for found in (original("forward", inputs), traced):
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize(("name", "inputs", "options", "shape", "types", "fields"), CASES)
def test_operator(tmp_path, name, inputs, options, shape, types, fields):
    graph = Graph()
    operands = [graph.input(shape) if each is X or each is Y else each for each in inputs]
    outputs = graph.add(name, operands, [graph.tensor((), each) for each in types], options, **fields)
    samples = [torch.randn(shape) * 2 for _ in graph.graph.inputs]
    assert_same_in_float(graph.save(tmp_path / "m.tflite", *outputs), [samples])


def test_operators_on_truth_values_and_shapes(tmp_path):
    graph = Graph()
    x = graph.input((3, 4))

    def add(name, *inputs, dtype="bool", options=""):
        return graph.add(name, inputs, graph.tensor((), dtype), options)

    high, low = add("GREATER", x, [0.5]), add("LESS", x, [-0.5])
    far = add("LOGICAL_OR", high, add("LOGICAL_AND", low, add("LOGICAL_NOT", high)))
    rows, columns = add("REDUCE_ANY", high, [1], options="Reducer"), add("REDUCE_ALL", far, [0], options="Reducer")
    ramp = add("BROADCAST_TO", add("RANGE", *map(np.float32, (1, 9, 2)), dtype="float32"), [3, 4], dtype="float32")
    chosen = add("SELECT", rows, x, add("FILL", [3, 4], np.float32(2), dtype="float32"), dtype="float32")
    path = graph.save(tmp_path / "m.tflite", add("SELECT_V2", columns, ramp, chosen, dtype="float32"), far)
    assert_same_in_float(path, [[torch.randn(3, 4)]])


def test_the_table_has_the_other_operators():
    elsewhere = "LOGICAL_OR LOGICAL_AND LOGICAL_NOT REDUCE_ANY REDUCE_ALL BROADCAST_TO RANGE FILL SELECT SELECT_V2 "
    elsewhere += "DENSIFY DEQUANTIZE QUANTIZE SVDF UNIDIRECTIONAL_SEQUENCE_LSTM Convolution2DTransposeBias"
    assert {each.values[0] for each in CASES} == set(OPERATORS) - set(elsewhere.split())


def test_sparse_half_precision_weights(tmp_path):
    def level(size=0, segments=None, indices=None):
        metadata = schema.DimensionMetadataT()
        metadata.denseSize = size
        if segments:
            metadata.format = schema.DimensionType.SPARSE_CSR
            metadata.arraySegmentsType = metadata.arrayIndicesType = schema.SparseIndexVector.Uint8Vector
            metadata.arraySegments, metadata.arrayIndices = schema.Uint8VectorT(), schema.Uint8VectorT()
            metadata.arraySegments.values, metadata.arrayIndices.values = segments, indices
        return metadata

    graph, sparsity = Graph(), schema.SparsityParametersT()
    sparsity.traversalOrder, sparsity.blockMap = [0, 1, 2, 3], [0, 1]
    sparsity.dimMetadata = [level(2), level(0, [0, 2, 3], [0, 2, 1]), level(2), level(2)]
    stored = graph.constant(normal(12), "float16", sparsity=sparsity)
    graph.graph.tensors[stored].shape = [4, 6]
    dense = graph.add("DENSIFY", [stored], graph.tensor((4, 6), "float16"))
    weight = graph.add("DEQUANTIZE", [dense], graph.tensor((4, 6)))
    y = graph.add("FULLY_CONNECTED", [graph.input((1, 6)), weight, -1], graph.tensor((1, 4)), "FullyConnected")
    assert_same_in_float(graph.save(tmp_path / "m.tflite", y), [[torch.randn(1, 6)]])


def test_mediapipes_transposed_convolution(tmp_path):
    graph, weight, bias, x = Graph(), normal(3, 2, 2, 4), normal(3), torch.randn(PICTURE)
    y = graph.add("Convolution2DTransposeBias", [graph.input(PICTURE), weight, bias], graph.tensor())
    graph.graph.operators[0].customOptions = np.array([1, 2, 2], "<i4").view(np.uint8)
    (found,) = read(Model.of(graph.save(tmp_path / "m.tflite", y), None)).original()("forward", [x])
    blocks = torch.einsum("nhwi,oyxi->nhywxo", x.double(), torch.tensor(weight)) + torch.tensor(bias)
    torch.testing.assert_close(found, blocks.reshape(1, 12, 14, 3).float())


def codes(dtype, shape, count):
    limits = torch.iinfo(getattr(torch, dtype))
    return torch.randint(limits.min, limits.max + 1, (count, *shape)).to(getattr(torch, dtype))


def results(path, target, samples, **options):
    """The program, and then for each output its results and LiteRT's."""
    program, reference = armc.compile(path, target=target, **options), litert(path)
    loaded = armc.load(program)
    ours = zip(*(loaded.run("forward", x) for x in samples), strict=True)
    theirs = zip(*(reference(x) for x in samples), strict=True)
    return program, [(torch.stack(list(a)), torch.stack(list(b))) for a, b in zip(ours, theirs, strict=True)]


@pytest.mark.parametrize(
    ("target", "dtype", "steps"), [(U55, "int8", 0), (U85, "uint8", 1), (U55, "int16", 2), (M55, "int8", 2)]
)
def test_a_quantized_file_keeps_its_edges_and_its_results(tmp_path, target, dtype, steps):
    path = classifier(tmp_path / "m.tflite", dtype)
    program, (scores, features) = results(path, target, codes(dtype, (1, 16, 16, 3), 4))
    method = program.report.main
    assert method.fully_delegated and not program.report.warnings
    (picture,), step = method.inputs, 1 / 256 if dtype == "int16" else 1
    zero_point = {"int8": 5, "uint8": 133, "int16": 0}[dtype]
    assert (picture.name, picture.dtype, list(picture.shape)) == ("picture", dtype, [1, 16, 16, 3])
    assert (picture.scale, picture.zero_point) == (np.float32(0.02 * step), zero_point)
    assert (method.outputs[0].name, method.outputs[0].scale) == ("scores", np.float32(0.004 * step))
    assert "stem/Relu6" in [layer.module for layer in method.layers]
    assert features[0].dtype == features[1].dtype and (features[0].int() - features[1].int()).abs().max() <= steps
    assert (scores[0].int() - scores[1].int()).abs().max() <= max(steps, 1)


def test_the_command_needs_no_flag_for_a_quantized_file(tmp_path):
    path, report = classifier(tmp_path / "m.tflite"), tmp_path / "report.json"
    np.save(tmp_path / "tests.npy", codes("int8", (16, 16, 3), 3).numpy())
    flags = ["--test-inputs", tmp_path / "tests.npy", "--nhwc-io", "--strict", "--min-snr", "35", "--json", report]
    assert status_of(["compile", *map(str, [path, "-t", U55, "-o", tmp_path / "m.pte", *flags])]) == 0
    (method,) = json.loads(report.read_text())["methods"]
    assert method["inputs"][0]["shape"] == [1, 16, 16, 3] and method["accuracy"]["samples"] == 3
    with pytest.raises(UsageError, match="keeps the layout"):
        armc.compile(path, target=U55, input_format={"picture": "nchw"})


def test_a_tensor_inside_an_operator_is_not_clipped_for_want_of_samples(tmp_path):
    graph = Graph()
    x = graph.input((1, 2), "int8", 0.1, 0)
    y = graph.add("PRELU", [x, graph.constant([100, -120], "int8", 0.02)], graph.tensor((1, 2), "int8", 0.25, -20))
    extremes = torch.tensor([[[-128, -128]], [[127, 127]], [[-40, 3]]], dtype=torch.int8)
    program, ((ours, theirs),) = results(graph.save(tmp_path / "m.tflite", y), U55, extremes)
    assert (ours.int() - theirs.int()).abs().max() <= 1 and not program.report.warnings


def test_a_part_that_is_left_in_float_asks_for_samples(tmp_path):
    graph = Graph()
    real = graph.add("DEQUANTIZE", [graph.input((1, 8), "int8", 0.02, 0)], graph.tensor())
    waves = graph.add("SIN", [real], graph.tensor(name="waves"))
    y = graph.add("FULLY_CONNECTED", [waves, normal(4, 8), -1], graph.tensor(), "FullyConnected")
    path = graph.save(tmp_path / "m.tflite", graph.add("QUANTIZE", [y], graph.tensor((1, 4), "int8", 0.05, 0)))
    (warning,) = armc.compile(path, target=U55, verify=False).report.warnings
    assert "leaves SIN (waves) in float" in warning


def lstm(path, is_quantized):
    graph, width = Graph(), 12

    def tensor(shape, dtype, scale, make=graph.tensor, **fields):
        return make(shape, dtype, scale, **fields) if is_quantized else make(shape, **fields)

    def weights(shape, dtype, scale):
        values = RNG.integers(-127, 127, (4, *shape))
        return [graph.constant(each, dtype, scale) if is_quantized else each * scale for each in values]

    x = tensor((1, 5, 6), "int8", 1 / 64, graph.input)
    layers = [*weights((width, 6), "int8", 1 / 256), *weights((width, width), "int8", 1 / 256)]
    state = [tensor((1, width), *each, isVariable=True) for each in (("int8", 1 / 128), ("int16", 2**-12))]
    inputs = [x, *layers, -1, -1, -1, *weights((width,), "int32", 2**-14), -1, -1, *state, -1, -1, -1, -1]
    y, options = tensor((1, 5, width), "int8", 1 / 128), {"fusedActivationFunction": TANH, "cellClip": 0.75}
    graph.add("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, y, "UnidirectionalSequenceLSTM", **options)
    if is_quantized:
        graph.graph.operators[0].intermediates = [graph.tensor((0,), "int8", 1 / 128) for _ in range(5)]
    return graph.save(path, y)


def test_an_lstm_keeps_its_state(tmp_path):
    assert_same_in_float(lstm(tmp_path / "float.tflite", False), [[x] for x in torch.randn(3, 1, 5, 6)])
    program, ((ours, theirs),) = results(lstm(tmp_path / "int.tflite", True), U55, codes("int8", (1, 5, 6), 3))
    assert program.report.main.fully_delegated and not program.report.warnings
    assert snr_db(theirs, ours) > 35


def test_svdf_keeps_its_state(tmp_path):
    graph = Graph()
    inputs = [graph.input((2, 5)), normal(6, 5), normal(6, 3), normal(3), graph.tensor((2, 18), isVariable=True)]
    y = graph.add("SVDF", inputs, graph.tensor(), "SVDF", rank=2, fusedActivationFunction=RELU)
    assert_same_in_float(graph.save(tmp_path / "m.tflite", y), [[x] for x in torch.randn(5, 2, 5)])


def test_a_variable_becomes_state(tmp_path):
    """As a streaming model keeps its last frames."""

    def handle(graph):
        return graph.add("VAR_HANDLE", [], graph.tensor((), "resource"), "VarHandle", sharedName="past", container="")

    def tensor(graph, frames):
        return graph.tensor((1, frames, 4), "int8", 0.1, -3)

    graph = Graph()
    start = Graph(graph.model)
    start.add("ASSIGN_VARIABLE", [handle(start), start.constant(np.full((1, 2, 4), 20), "int8", 0.1, -3)], [])
    graph.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    x, variable = graph.input((1, 1, 4), "int8", 0.1, -3), handle(graph)
    past = graph.add("READ_VARIABLE", [variable], tensor(graph, 2))
    frames = graph.add("CONCATENATION", [past, x], tensor(graph, 3), "Concatenation", axis=1)
    graph.add("ASSIGN_VARIABLE", [variable, graph.add("SLICE", [frames, [0, 1, 0], [1, 2, 4]], tensor(graph, 2))], [])
    program, ((ours, theirs),) = results(graph.save(tmp_path / "m.tflite", frames), U55, codes("int8", (1, 1, 4), 4))
    assert [(each.name, each.dtype) for each in program.report.main.state] == [("past", "int8")]
    assert torch.equal(ours, theirs) and ours[0, 0, 0, 0] == 20


def test_a_softmax_into_32_bits(tmp_path):
    graph = Graph()
    wide = graph.tensor((1, 3), "int16", 2**-16, -32768)
    graph.add("SOFTMAX", [graph.input((1, 3), "int8", 0.02, 2)], wide, "Softmax", beta=1.0)
    y = graph.add("QUANTIZE", [wide], graph.tensor((1, 3), "int32", 2**-15, 0))
    _, found = results(graph.save(tmp_path / "m.tflite", y, wide), U55, codes("int8", (1, 3), 4))
    for ours, theirs in found:
        assert ours.dtype == theirs.dtype and (ours.int() - theirs.int()).abs().max() < 64


def test_unknown_operators_are_named_together(tmp_path):
    graph = Graph()
    x = graph.input((1, 4))
    for name in ("WHILE", "TFLite_Detection_PostProcess", "RELU", "UNIQUE"):
        x = graph.add(name, [x], graph.tensor())
    with pytest.raises(ArmcError, match=r"not read: TFLite_Detection_PostProcess \(custom\), UNIQUE, WHILE\."):
        armc.compile(graph.save(tmp_path / "m.tflite", x), target=U55)


@pytest.mark.parametrize("place", ["input", "result"])
def test_a_size_past_the_limit_is_refused(tmp_path, place):
    graph = Graph()
    x = graph.input((2**20, 2**20) if place == "input" else (1, 1))
    y = graph.add("TILE", [x, [2**20, 2**20]], graph.tensor())
    with pytest.raises(ArmcError, match="1,099,511,627,776 elements"):
        armc.compile(graph.save(tmp_path / "m.tflite", y), target=U55)

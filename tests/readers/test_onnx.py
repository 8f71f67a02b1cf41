"""ONNX files as users have them, against onnxruntime."""

import json
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper, parser
from onnxruntime import quantization
from PIL import Image
from torch import nn

import armc
from armc.cli import status_of
from armc.core.errors import ArmcError, UsageError
from armc.frontend.model import Model
from armc.options import Options
from armc.readers.formats import read
from tests.support import TOSA_FP, U55, snr_db


def written(path, text, opset=17, **weights):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "own": 1]> model {text}')
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, path)
    return path


def exported(path, module, *inputs, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), inputs, path, dynamo=False, **options)
    return path


def by_onnxruntime(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    return list(map(torch.tensor, session.run(None, feed)))


def traced(path, inputs=None, **given):
    return read(Model.of(path, inputs, **given)).trace(Options(TOSA_FP), quantized=False, warn=pytest.fail)


def assert_same_in_float(path, *inputs):
    found = next(traced(path, inputs).run([inputs]))
    torch.testing.assert_close(found, by_onnxruntime(path, *inputs), rtol=1e-4, atol=1e-5)


def weight(*shape):
    return torch.randn(shape).numpy()


def convolution(path, shape="N, 3, H, W"):
    text = f'(float[{shape}] picture) => (float[] y) {{ ["/stem/conv"] c = Conv(picture, w) ["/act"] y = Tanh(c) }}'
    return written(path, text, w=weight(8, 3, 3, 3) / 4)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.picture = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1),
            nn.Hardswish(),
            nn.MaxPool2d(3, 2, ceil_mode=True),
            nn.Upsample(scale_factor=2),
            nn.ConvTranspose2d(8, 8, 3, 2, 1, 1),
            nn.GroupNorm(2, 8),
            nn.Upsample((5, 4), mode="bilinear"),
        )
        self.lstm, self.gru = nn.LSTM(8, 4, bidirectional=True, batch_first=True), nn.GRU(8, 6, 2, batch_first=True)
        self.norm = nn.LayerNorm(6)

    def forward(self, x):
        steps = self.picture(x).flatten(2).transpose(1, 2)[:, ::4].clone()
        steps[:, 1:3, 2:] = steps[:, :2, :6] * 2
        steps = self.norm(self.gru(self.lstm(steps)[0])[0])
        return (steps @ steps.transpose(1, 2)).softmax(-1), steps.flip(1)[:, -2]


@pytest.mark.parametrize("opset", [11, 20])
def test_what_torch_writes(tmp_path, opset):
    x, free = torch.randn(1, 3, 13, 16), {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    assert_same_in_float(exported(tmp_path / "m.onnx", Mixed(), x, opset_version=opset, **free), x)


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [
        ("y = Softmax<axis=1>(x)", 11),
        ("y = Softmax<axis=1>(x)", 13),
        ("y = Clip<min=-0.5, max=0.5>(x)", 9),
        ("y = Pad<pads=[0,0,1,2,0,0,0,1], mode='reflect'>(x)", 9),
        ("y = MaxPool<kernel_shape=[2,2], auto_pad='SAME_UPPER'>(x)", 17),
        ("y = AveragePool<kernel_shape=[3,3], pads=[0,2,1,0], strides=[2,1]>(x)", 17),
        ("y = ConvTranspose<strides=[2,3], pads=[0,2,2,0]>(x, w, b)", 17),
        ("y = Conv<auto_pad='SAME_LOWER', strides=[2,1]>(x, w, b)", 17),
        ("y = own.Twice(x) } <domain: 'own', opset_import: ['': 17]> Twice (a) => (c) { c = Add(a, a)", 17),
    ],
)
def test_forms_that_the_node_tests_lack(tmp_path, nodes, opset):
    text = f"(float[1, 2, 5, 6] x) => (float[] y) {{ {nodes} }}".replace("'", '"')
    path = written(tmp_path / "m.onnx", text, opset, w=weight(2, 2, 3, 2), b=weight(2))
    assert_same_in_float(path, torch.randn(1, 2, 5, 6))


def test_the_command_keeps_the_files_names(tmp_path):
    path, report = convolution(tmp_path / "m.onnx"), tmp_path / "report.json"
    (tmp_path / "photos").mkdir()
    for number, pixels in enumerate(torch.randint(256, (3, 10, 12, 3), dtype=torch.uint8)):
        Image.fromarray(pixels.numpy()).save(tmp_path / "photos" / f"{number}.png")
    flags = ["--calibration", tmp_path / "photos", "--int16-layer", "/stem", "--cpu-layer", "Tanh", "--json", report]
    assert status_of(["compile", *map(str, [path, "-t", U55, "--int", "-o", tmp_path / "m.pte", *flags])]) == 0
    (method,) = json.loads(report.read_text())["methods"]
    assert [(each["name"], each["shape"]) for each in method["inputs"]] == [("picture", [1, 3, 10, 12])]
    assert method["delegated_operators"] == {"Conv": 1} and method["undelegated_operators"][0]["module"] == "/act"
    assert method["accuracy"]["outputs"][0]["snr_db"] > 40


def test_free_dimensions(tmp_path):
    path = convolution(tmp_path / "m.onnx")
    np.savez(tmp_path / "samples.npz", picture=np.zeros((5, 3, 6, 7), np.float32))

    def shape(**given):
        return traced(path, **given).methods[0].graph.inputs[0].shape

    assert shape(input_flags=["2x3x4x5"]) == shape(input_flags=["picture = 2x3x4x5"]) == (2, 3, 4, 5)
    assert shape(calibration=tmp_path / "samples.npz") == shape(calibration=[(torch.ones(3, 6, 7),)]) == (1, 3, 6, 7)
    for flags, message in [
        ([], "--inputs picture=Nx3xNxN"),
        (["1x4x5x5"], r"takes picture as \?x3x\?x\?, and not as 1x4x5x5"),
        (["pictur=1x3x5x5"], "Did you mean picture"),
        (["1x3x5x5:int8"], "picture is float32"),
        (["1x3x5x5", "4"], "2 inputs are given"),
    ]:
        with pytest.raises(UsageError, match=message):
            shape(input_flags=flags)


def detector(path):
    """Like a voice detector, it has a state, and a branch for each sample rate."""
    text = """(float[B, 4] x, float[B, 4] h, int64 sr) => (float[] y, float[] next) {
        is_fast = Equal(sr, rate)
        z = If(is_fast) <
            then_branch = fast () => (float[] a) { a = MatMul(x, w) },
            else_branch = slow () => (float[] b) { b = Neg(x) }>
        sum = Add(z, h)
        next = Tanh(sum)
        y = Relu(next)
    }"""
    return written(path, text, rate=np.int64(16000), w=weight(4, 4))


@pytest.mark.parametrize("rate", [16000, 8000])
def test_a_fixed_scalar_chooses_a_branch_and_state_starts_at_zero(tmp_path, rate):
    path, samples = detector(tmp_path / "m.onnx"), torch.randn(4, 1, 4)
    flags = ["--inputs", f"sr={rate}", "--state", "h=next", "-t", TOSA_FP, "-o", str(tmp_path / "m.pte")]
    (tmp_path / "model.py").write_text("ModelUnderTest = 'm.onnx'")
    assert status_of(["compile", str(tmp_path / "model.py"), *flags]) == 0
    program, state = armc.load(tmp_path / "m.pte"), torch.zeros(1, 4)
    for x in samples:
        y, state = by_onnxruntime(path, x, state, torch.tensor(rate))
        torch.testing.assert_close(program.run("forward", x)[0], y)


def test_a_branch_on_an_input_says_how_to_fix_it(tmp_path):
    with pytest.raises(ArmcError, match="--inputs NAME=VALUE"):
        traced(detector(tmp_path / "m.onnx"))
    with pytest.raises(UsageError, match=r"int64, which cannot hold 0\.5"):
        traced(tmp_path / "m.onnx", input_flags=["sr=0.5"])


@pytest.mark.parametrize(("activations", "per_channel"), [("QInt8", True), ("QUInt8", False)])
def test_a_qdq_model_keeps_its_scales(tmp_path, activations, per_channel):
    layers = nn.Conv2d(3, 8, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 10)
    samples, path = torch.randn(8, 1, 3, 8, 8), tmp_path / "q.onnx"
    exported(tmp_path / "m.onnx", nn.Sequential(*layers), samples[0], input_names=["x"])
    feeds = iter({"x": x.numpy()} for x in samples)

    class Samples(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    # Weights of 7 bits, so that scales which were chosen anew would show.
    options = {"per_channel": per_channel, "reduce_range": True, "activation_type": quantization.QuantType[activations]}
    quantization.quantize_static(tmp_path / "m.onnx", path, Samples(), **options)
    program = armc.compile(path, target=U55, int=False)
    assert program.report.main.fully_delegated and not program.report.warnings
    loaded = armc.load(program)
    for x in samples:
        assert snr_db(by_onnxruntime(path, x)[0], loaded.run("forward", x)[0]) > 60


def test_external_data_is_read_from_the_models_folder_alone(tmp_path):
    (folder := tmp_path / "model").mkdir()
    model = onnx.load(convolution(folder / "m.onnx", "1, 3, 4, 4"))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert_same_in_float(folder / "m.onnx", torch.randn(1, 3, 4, 4))
    (folder / "weights.bin").rename(tmp_path / "weights.bin")
    (folder / "link.bin").symlink_to(tmp_path / "weights.bin")
    for location in ("weights.bin", "../weights.bin", str(tmp_path / "weights.bin"), "link.bin"):
        model = onnx.load(folder / "m.onnx", load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        (folder / "other.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(ArmcError, match="must lie in its own folder"):
            traced(folder / "other.onnx")


def test_unknown_operators_are_named_together(tmp_path):
    text = "(float[2, 2] x) => (float[] y) { a = NonZero(x) b = own.Magic(a) c = Relu(b) y = Det(c) }"
    with pytest.raises(ArmcError, match=r"does not read: Det, NonZero, own\.Magic\."):
        traced(written(tmp_path / "m.onnx", text))


def test_a_size_past_the_limit_is_refused(tmp_path):
    text = "(float[1] x) => (float[] y) { a = ConstantOfShape(shape) y = Add(a, x) }"
    with pytest.raises(ArmcError, match="1,099,511,627,776 elements"):
        traced(written(tmp_path / "m.onnx", text, shape=[2**20, 2**20]))


def test_any_name_stays_text_in_the_c(tmp_path):
    name = "1st */ ??/ é\\"
    model = onnx.load(convolution(tmp_path / "m.onnx", "1, 3, 4, 4"))
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    model.graph.node[0].name = f"{name}\n#error layer"
    onnx.save(model, tmp_path / "m.onnx")
    program = armc.compile(tmp_path / "m.onnx", target="cortex-m4", int_io=True)
    program.save_firmware(tmp_path / "c")
    assert program.report.main.inputs[0].name == name
    for file in (tmp_path / "c").rglob("*.[ch]"):
        assert "1st */" not in file.read_text() and "\n#error layer" not in file.read_text(), file.name

"""`--tflite`, and `report` and `run` on any _vela.tflite. Vela's schema and Vela's own files are the judges."""

import functools
import random
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter as LiteRt
from ai_edge_litert.interpreter import OpResolverType
from ethosu.vela.tflite.Model import Model
from torch import nn

import armc
from armc import cli
from armc.pte import ethos_u, flat, writer
from armc.pte.flat import Blob, Number, Numbers
from armc.report.reading import report_of, schedules_in
from armc.runtime.ethos_u import Interpreter
from armc.tflite.schedules import job_of
from tests.firmware.toolchains import Host
from tests.pipeline import test_flow
from tests.support import U55, U85, Function

U65 = "ethos-u65-256"
_DTYPES = {2: np.int32, 3: np.uint8, 6: np.bool_, 7: np.int16, 9: np.int8}


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    return lambda line: (cli.status_of(shlex.split(line)), " ".join("".join(capfd.readouterr()).split()))


class File:
    """A _vela.tflite as TFLite Micro takes it: each tensor lies in the arena where the metadata says."""

    def __init__(self, data):
        self.data, self.model = data, Model.GetRootAs(data)
        self.graph = self.model.Subgraphs(0)
        self.operator = self.graph.Operators(0)
        entries = map(self.model.Metadata, range(self.model.MetadataLength()))
        self.metadata = {entry.Name().decode(): self.buffer(entry.Buffer()) for entry in entries}
        self.offsets = self.metadata["OfflineMemoryAllocation"].view("<i4")[3:]

    def buffer(self, index):
        return self.model.Buffers(index).DataAsNumpy()

    def names(self, indices):
        return [self.graph.Tensors(index).Name().decode() for index in indices]

    def _port(self, index):
        tensor = self.graph.Tensors(index)
        size = int(np.prod(tensor.ShapeAsNumpy())) * np.dtype(_DTYPES[tensor.Type()]).itemsize
        return 1, 1, 1, 1, 1, size, 1, self.offsets[index], 1

    def __call__(self, *inputs):
        fixed = [self.graph.Tensors(index) for index in self.operator.InputsAsNumpy()[:4]]
        used = [(i, x) for i, x in zip(self.graph.InputsAsNumpy(), inputs, strict=True) if self.offsets[i] >= 0]
        ports = [self._port(index) for index, _ in used], list(map(self._port, self.graph.OutputsAsNumpy()))
        commands, weights = (self.buffer(tensor.Buffer()).tobytes() for tensor in fixed[:2])
        npu = Interpreter(ethos_u.pack(commands, weights, fixed[2].Shape(0), *ports), fixed[3].Shape(0))
        outputs = zip(npu([np.asarray(x) for _, x in used]), self.graph.OutputsAsNumpy(), strict=True)
        tensors = ((values, self.graph.Tensors(index)) for values, index in outputs)
        return [values.view(_DTYPES[x.Type()]).reshape(x.ShapeAsNumpy()) for values, x in tensors]

    def structure(self):
        """Every field but for the sizes, the user's names and the scales."""
        code, operator = self.model.OperatorCodes(0), self.operator
        tensors = list(map(self.graph.Tensors, range(self.graph.TensorsLength())))
        edges = [*self.graph.InputsAsNumpy(), *self.graph.OutputsAsNumpy()]
        start = np.frombuffer(self.data, np.uint8).ctypes.data
        return {
            "model": (self.data[4:8], self.model.Version(), self.model.Description(), self.model.SubgraphsLength()),
            "code": (code.DeprecatedBuiltinCode(), code.BuiltinCode(), code.CustomCode(), code.Version()),
            "options": (operator.CustomOptionsAsNumpy().tolist(), operator.CustomOptionsFormat()),
            "operands": (operator.InputsAsNumpy().tolist(), operator.OutputsAsNumpy().tolist(), edges),
            "counts": (
                self.graph.OperatorsLength(),
                self.model.OperatorCodesLength(),
                self.model.Buffers(0).DataLength(),
            ),
            "tensors": [(x.Type(), x.Buffer(), x.ShapeLength(), x.IsVariable()) for x in tensors],
            "names": self.names(range(min(edges))),
            "quantized": [(x.ScaleLength(), x.ZeroPointLength()) for x in (tensors[i].Quantization() for i in edges)],
            "offsets": self.metadata["OfflineMemoryAllocation"].view("<i4")[: 3 + min(edges)].tolist(),
            "alignments": [(self.buffer(index).ctypes.data - start) % 16 for index in (1, 2)],
        }


def classifier_before_vela():
    """A linear layer and a softmax in int8, as TensorFlow's converter would write them."""
    weights = np.random.default_rng(0).integers(-127, 128, (10, 64), dtype=np.int8)

    def tensor(name, shape, scale, zero_point, buffer=0, type=9):
        quantization = (None, None, Numbers("f", [scale]), Numbers("q", [zero_point]))
        return Numbers("i", shape), Number("b", type), Number("I", buffer), name, quantization

    tensors = [
        tensor("x", [1, 64], 0.02, 3),
        tensor("weights", [10, 64], 0.002, 0, buffer=1),
        tensor("bias", [10], 0.00004, 0, buffer=2, type=2),
        tensor("scores", [1, 10], 0.05, -5),
        tensor("shares", [1, 10], 1 / 256, -128),
    ]
    beta = (Number("I", int(np.float32(1).view(np.uint32))),)
    operators = [
        (None, Numbers("i", [0, 1, 2]), Numbers("i", [3]), Number("B", 8), ()),
        (Number("I", 1), Numbers("i", [3]), Numbers("i", [4]), Number("B", 9), beta),
    ]
    codes = [(Number("b", code), None, None, Number("i", code)) for code in (9, 25)]
    graph = (tensors, Numbers("i", [0]), Numbers("i", [4]), operators, "main")
    buffers = [(), (Blob(weights.tobytes()),), (Blob(np.arange(10, dtype=np.int32).tobytes()),)]
    return flat.build((Number("I", 3), codes, [graph], "test", buffers), b"TFL3")


def by_stock_vela(target, folder):
    (folder / "m.tflite").write_bytes(classifier_before_vela())
    vela = [sys.executable, "-m", "ethosu.vela", f"--accelerator-config={target}", "--output-dir=.", "m.tflite"]
    subprocess.run(vela, cwd=folder, check=True, capture_output=True)
    return (folder / "m_vela.tflite").read_bytes()


def with_tflite(module, make_sample, target=U55, **options):
    torch.manual_seed(0)
    samples = [make_sample() for _ in range(8)]
    return armc.compile(module, samples[0], target, calibration=samples, as_tflite=True, **options)


@functools.cache
def classifier(target):
    module = nn.Sequential(nn.Linear(64, 10), nn.Softmax(1))
    mode = {"memory_mode": "Dedicated_Sram_384KB"} if target == U85 else {}
    return with_tflite(module, lambda: (torch.randn(1, 64),), target, **mode)


@pytest.mark.parametrize("target", [U55, U65, U85])
def test_the_file_has_the_structure_of_velas_own_and_gives_the_ptes_bytes(target, tmp_path):
    program = classifier(target)
    file = File(program.tflite)
    assert file.structure() == File(by_stock_vela(target, tmp_path)).structure()
    x = torch.randint(-128, 128, (1, 64), dtype=torch.int8)
    np.testing.assert_equal(file(x.numpy()), [y.numpy() for y in armc.load(program).run("forward", x)])
    port, quantization = program.report.main.inputs[0], file.graph.Tensors(file.graph.Inputs(0)).Quantization()
    assert (quantization.Scale(0), quantization.ZeroPoint(0)) == (np.float32(port.scale), port.zero_point)


def test_it_carries_the_record_and_the_gates_judge_it(command):
    program = classifier(U55)
    Path("m.tflite").write_bytes(program.tflite)
    report = armc.read_report("m.tflite", min_snr=20, require_full_delegation=True, max_flash=len(program.tflite))
    assert [gate.passed for gate in report.gates] == [True] * 3 and report.memory == program.report.tflite
    assert (report.main.accuracy, report.main.npu_cycles) == (
        program.report.main.accuracy,
        program.report.main.npu_cycles,
    )
    assert report.memory.sram_bytes == File(program.tflite).graph.Tensors(2).Shape(0)
    weights = File(program.tflite).buffer(2).tobytes()
    Path("m.tflite").write_bytes(program.tflite.replace(weights, weights[:-1] + b"?"))
    status, said = command("report m.tflite")
    assert status == 1 and "differ from those that were compiled" in said


def test_the_flag_needs_no_other(command):
    example = Path(__file__).parents[1] / "examples/small_cnn.py"
    status, said = command(f"compile {example} --board himax-we2 --tflite m.tflite --verify-samples 2")
    assert status == 0 and "add --nhwc-io" in said
    np.save("x.npy", np.random.default_rng(0).integers(-128, 128, (1, 3, 32, 32), dtype=np.int8))
    assert command("run m.tflite -i x.npy") == command("run small_cnn.pte -i x.npy")
    assert "Yes, on Himax" in command("report m.tflite")[1]


@pytest.mark.parametrize("target", [U55, U85])
def test_stock_velas_file_is_reported_and_gives_litert_s_results(target, command, tmp_path):
    by_stock_vela(target, tmp_path)
    status, said = command("report m_vela.tflite --require-full-delegation --max-sram 1M")
    assert status == 0 and target in said and "scale 0.02, zero point 3" in said
    samples = np.random.default_rng(0).integers(-128, 128, (4, 1, 64), dtype=np.int8)
    np.save("x.npy", samples)
    assert command("run m_vela.tflite -i x.npy -o y.npz")[0] == 0
    reference = LiteRt("m.tflite", experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    reference.allocate_tensors()
    for x, y in zip(samples, np.load("y.npz")["shares"], strict=True):
        reference.set_tensor(0, x)
        reference.invoke()
        assert np.abs(y.astype(int) - reference.get_tensor(4)).max() <= 1 and len(set(y.flat)) > 3
    np.save("bytes.npy", (samples.astype(int) + 128).astype(np.uint8))
    assert command("run m_vela.tflite -i bytes.npy -o z.npz")[0] == 0
    assert np.array_equal(np.load("z.npz")["shares"], np.load("y.npz")["shares"])
    status, said = command("report m.tflite")
    assert status == 1 and "nothing that is compiled" in said


def test_stock_velas_file_becomes_plain_c(command, tmp_path):
    data = by_stock_vela(U55, tmp_path)
    assert command("report m_vela.tflite --firmware c")[0] == 0
    assert Host(tmp_path / "c/model.c", writer.write(schedules_in(data))).library.model_self_test() == 0


class Echo(nn.Module):
    """`last` is a plain copy of an input, and one output is given twice."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(16, 16)
        self.register_buffer("h", torch.linspace(-1, 1, 16)[None])
        self.register_buffer("last", torch.zeros(1, 16))

    def forward(self, x, unused):
        y = self.mix(x + self.h) + self.last
        self.h.copy_(y.tanh())
        self.last.copy_(x)
        return y, y.view(4, 4), y.argmax(1), x


@pytest.mark.parametrize("strip", [False, True])
def test_state_becomes_named_inputs_and_outputs(strip, tmp_path):
    program = with_tflite(Echo(), lambda: (torch.randn(1, 16), torch.randn(2)), strip=strip)
    file = File(program.tflite)
    assert file.names(file.graph.InputsAsNumpy()) == ["x", "unused", "h", "last"]
    assert file.names(file.graph.OutputsAsNumpy())[4:] == ["h:next", "last:next"]
    assert ("armc_record" in file.metadata) != strip
    assert any("input 2 with the state h" in note and "then output 4" in note for note in program.report.notes)
    (tmp_path / "m.tflite").write_bytes(program.tflite)
    as_pte, as_tflite = armc.load(program), armc.load(tmp_path / "m.tflite")
    state = [file.metadata[f"armc_state/{name}"].view(np.int8) for name in ("h", "last")]
    for _ in range(3):
        inputs = torch.randint(-128, 128, (1, 16), dtype=torch.int8), torch.zeros(2, dtype=torch.int8)
        expected = [y.numpy() for y in as_pte.run("forward", *inputs)]
        outputs = file(*inputs, *state)
        state = outputs[4:]
        np.testing.assert_equal(outputs[:4], expected)
        np.testing.assert_equal([y.numpy() for y in as_tflite.run("forward", *inputs)], expected)


def test_a_file_that_gives_other_bytes_is_not_handed_over(monkeypatch):
    def with_outputs_swapped(*arguments):
        job = job_of(*arguments)
        return replace(job, outputs=job.outputs[::-1])

    monkeypatch.setattr("armc.report.tflite_file.job_of", with_outputs_swapped)
    with pytest.raises(armc.ArmcError, match="in call 0, the file"):
        with_tflite(Function(lambda x: (x.tanh(), x.abs())), lambda: (torch.randn(1, 8),))


def test_tokens_are_int32():
    module = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 3))
    program = with_tflite(module, lambda: (torch.randint(0, 10, (1, 5)),), U85)
    tokens = torch.tensor([[9, 0, 3, 3, 1]])
    assert report_of(program.tflite).main.inputs[0].dtype == "int32"
    np.testing.assert_equal(File(program.tflite)(tokens.int())[0], armc.load(program).run("forward", tokens)[0].numpy())


@pytest.mark.parametrize(
    ("module", "options", "cause"),
    [
        (nn.Sequential(nn.Linear(8, 8), Function(lambda x: x.tanh())), {"cpu_layer": "1"}, r"tanh \(1, test_"),
        (nn.Linear(8, 8), {"output_format": {"0": "float32"}}, "output_0 is float32"),
        (nn.Linear(8, 8), {"target": "cortex-m4"}, "is for Ethos-U targets"),
    ],
)
def test_another_form_is_refused_with_its_reason(module, options, cause):
    with pytest.raises(armc.ArmcError, match=cause):
        with_tflite(module, lambda: (torch.randn(1, 8),), **options)


def test_a_branch_is_refused_with_its_line():
    samples = list(test_flow.pictures(8))
    with pytest.raises(armc.ArmcError, match=r"the branch at .*test_flow.py:\d+"):
        armc.compile(test_flow.Wake(), samples[0], U55, calibration=samples, as_tflite=True)


def test_a_damaged_file_is_an_error_or_a_report_and_never_a_crash():
    data, chance, refused = classifier(U55).tflite, random.Random(0), 0
    file = File(data)
    bulk = [(data.index(each), len(each)) for each in (file.buffer(index).tobytes() for index in (1, 2, 4))]
    tables = [at for at in range(8, len(data)) if not any(start <= at < start + size for start, size in bulk)]
    for at in chance.sample(tables, 200):
        try:
            report_of(data[:at] + bytes([chance.choice([0, 1, 127, 255])]) + data[at + 1 :])
        except armc.ArmcError:
            refused += 1
    assert refused > 20

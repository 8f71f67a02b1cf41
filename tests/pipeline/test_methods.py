"""Several methods in one program, over state that they share."""

import copy
import functools
import json
import subprocess

import numpy as np
import pytest
import torch
from executorch.devtools.bundled_program.serialize import deserialize_from_flatbuffer_to_bundled_program
from torch import nn
from torch.utils._pytree import tree_leaves

import armc
from armc.cli import status_of
from armc.kernels import Call
from armc.pte import reader
from armc.report.page import html_page
from tests.backends.runtime import run_in_runtime, vulkan_environment
from tests.support import M55, TOSA_INT, U55, U85, snr_db


class Memory(nn.Module):
    """`fill` and `step` write the state, `peek` only reads it, and `clear` takes and gives nothing."""

    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.Linear(16, 16), nn.Linear(16, 4)
        self.register_buffer("rows", torch.full((4, 16), 0.5))
        self.register_buffer("last", torch.zeros(1, 16))

    def fill(self, x):
        self.rows.copy_(self.layer(x))

    def step(self, x):
        self.last.copy_(self.layer(x))
        self.rows.copy_(torch.cat([self.rows[1:], self.last]))
        return self.head(self.rows)

    def peek(self):
        return self.rows * 2

    def clear(self):
        self.rows.zero_()


def calls():
    steps = [("step", (torch.randn(1, 16),)) for _ in range(3)]
    return [("fill", (2 * torch.randn(4, 16),)), *steps[:2], ("peek", ()), ("clear", ()), steps[2], ("peek", ())]


@functools.cache
def compiled(target, **options):
    torch.manual_seed(1)
    model, sequences = Memory().eval(), [calls() for _ in range(16)]
    options = {"methods": dict(calls()), "calibration_sequences": sequences, "test_inputs": calls(), **options}
    return model, armc.compile(model, target=target, **options)


@pytest.mark.parametrize("target", [U55, U85, M55])
def test_each_method_sees_what_the_others_wrote(target):
    model, program = compiled(target)
    reference, loaded = copy.deepcopy(model), armc.load(program)
    pairs = {"peek": [], "step": []}
    for name, inputs in [("peek", ()), *calls()]:
        with torch.no_grad():
            expected = [x for x in tree_leaves(getattr(reference, name)(*inputs)) if x is not None]
        for pair in zip(expected, loaded.run(name, *inputs), strict=True):
            pairs[name].append(torch.stack(pair))
    assert min(snr_db(*torch.stack(each, 1)) for each in pairs.values()) > 28
    loaded.reset()
    torch.testing.assert_close(loaded.run("peek")[0], torch.ones(4, 16), atol=0.06, rtol=0)
    assert all(method.fully_delegated for method in program.report.methods)
    assert [method.accuracy.samples for method in program.report.methods] == [1, 3, 2, 1]


def test_a_state_has_one_scale_and_one_place_and_counts_once():
    program = compiled(U55)[1]
    report, methods = program.report, reader.read(program.data)[:4]
    assert {(x.name, x.storage.arena, x.storage.offset) for each in methods for x in each.state} == {
        ("rows", 2, 0),
        ("last", 2, 64),
    }
    assert len({(method.state[0].scale, method.state[0].zero_point) for method in report.methods}) == 1
    assert not any(isinstance(step, Call) and step.kernel == "aten::copy_" for step in methods[2].steps)
    uses = {use.name: use.bytes for use in report.memory.uses}
    assert (uses["state"], uses["arena"]) == (80, max(method.arenas[1] for method in methods))
    assert uses["scratch"] == max(each.scratch_bytes for method in report.methods for each in method.delegates)
    assert [method.repeated_weights for method in report.methods] == [{}, {"layer": 256}, {}, {}]
    assert "step stores 256 weights again: layer" in html_page(report, "m")


def test_the_error_is_explained_and_a_format_can_be_for_one_method():
    fill, step = compiled.__wrapped__(M55, input_format={"fill.x": "int8"}, explain_error=True)[1].report.methods[:2]
    assert (fill.inputs[0].dtype, step.inputs[0].dtype) == ("int8", "float32")
    assert {"layer", "head"} <= {each.module for each in fill.layer_errors}


def test_one_method_keeps_its_one_arena():
    sample = ("step", (torch.randn(1, 16),))
    program = armc.compile(Memory(), target=TOSA_INT, methods=dict([sample]), calibration=[sample])
    method = reader.read(program.data)[0]
    assert (method.name, len(method.arenas)) == ("step", 2)


def test_the_real_runtime_shares_the_state(tmp_path):
    environment, sequence = vulkan_environment(), calls()
    program = compiled("vgf", int8=True)[1]
    results, loaded = run_in_runtime({"m": (program.data, sequence)}, tmp_path, environment), armc.load(program)
    torch.testing.assert_close(results["m"], [loaded.run(name, *x) for name, x in sequence], rtol=0, atol=0)
    assert results["m", "peek_state0_scale"] == pytest.approx(program.report.main.state[0].scale)


def test_gates_and_comparisons_cover_every_method(tmp_path, capsys):
    program = compiled(U55)[1]
    program.save(path := tmp_path / "m.pte")
    fill, step = program.report.methods[:2]
    assert fill.npu_cycles < step.npu_cycles
    limits = {"max_cycles": step.npu_cycles - 1, "min_snr": 20, "max_sram": program.report.memory.sram_bytes - 1}
    gates = armc.read_report(path, **limits).gates
    assert [gate.flag for gate in gates] == ["--max-sram", *["--max-cycles"] * 4, *["--min-snr"] * 2]
    assert [gate.message.startswith("step: ") for gate in gates if not gate.passed] == [False, True]
    compiled(U85)[1].save(other := tmp_path / "other.pte")
    changes = armc.read_report(path, against=other).comparison.changes
    assert [each.method for each in changes if each.name == "npu_cycles"] == ["fill", "step", "peek", "clear"]
    assert status_of(["report", str(path), "--against", "tests/data/record-v1.pte"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("Does it fit?") == 1 and "the method forward is gone" in shown


def test_the_header_and_the_bundle_cover_every_method(tmp_path):
    program = compiled(U55)[1]
    facts = "MODEL_METHOD_COUNT == 4 && MODEL_METHOD1_OUTPUT0_BYTES == 64 && sizeof model_state1_reset == 16"
    (tmp_path / "m.c").write_text(f'{program.header()}\n_Static_assert({facts}, "");\n')
    subprocess.run(["cc", "-fsyntax-only", tmp_path / "m.c"], check=True)
    loaded, suites = armc.load(program), deserialize_from_flatbuffer_to_bundled_program(program.bundle())
    assert [suite.method_name for suite in suites.method_test_suites] == ["fill", "step", "peek", "clear"]
    for name, (inputs, outputs) in zip(program.test_vectors.methods, program.test_vectors.cases, strict=True):
        np.testing.assert_equal([x.numpy() for x in loaded.run(name, *inputs)], outputs)


def test_the_commands_take_methods(tmp_path, capsys, monkeypatch):
    (tmp_path / "m.py").write_text(
        "from tests.pipeline.test_methods import Memory, calls\n"
        "ModelUnderTest, ModelMethods, TestInputs = Memory(), dict(calls()), calls()[:2]\n"
    )
    monkeypatch.chdir(tmp_path)
    torch.save(calls(), "calls.pt")
    assert status_of(f"compile m.py -t {M55} --int --calibration calls.pt --json r.json".split()) == 0
    assert (
        "no test sample calls peek, so it was not verified" in json.loads((tmp_path / "r.json").read_text())["warnings"]
    )
    np.save("x.npy", x := np.full((4, 16), 0.5, np.float32))
    assert status_of(["run", "m.pte", "--method", "fill", "-i", "x.npy", "--method", "peek", "-o", "y.npz"]) == 0
    (loaded := armc.load("m.pte")).run("fill", x)
    np.testing.assert_equal(np.load("y.npz")["peek.output_0"], loaded.run("peek")[0].numpy())
    assert status_of(["run", "m.pte", "--method", "peak"]) == 2 and "peek" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"methods": {"stop": ()}}, "no method 'stop'.*step"),
        ({"methods": ["step"]}, "must map names"),
        ({"inputs": torch.ones(1)}, "takes no others"),
        ({"calibration": [(torch.ones(4, 16),)]}, "does not name a method"),
        ({"calibration": [("fil", (torch.ones(4, 16),))]}, "calls 'fil'.*fill"),
        ({"calibration": [("fill", (torch.ones(3, 5),))]}, "for fill"),
        ({"calibration": [("fill", (torch.ones(4, 16),))]}, "no calibration sample calls peek"),
    ],
)
def test_wrong_methods_and_samples_are_named(given, message):
    with pytest.raises(armc.ArmcError, match=message):
        armc.compile(Memory(), target=U55, **{"methods": {"fill": torch.ones(4, 16), "peek": ()}, **given})

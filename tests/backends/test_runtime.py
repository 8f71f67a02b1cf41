"""armc's packaging in the real ExecuTorch runtime: argument order, CPU kernels and state."""

import pytest
import torch
from torch import nn

import armc
from armc.backends import delegates
from armc.facts import record
from armc.pte import reader
from tests.backends.runtime import run_in_runtime, vulkan_environment
from tests.pipeline.test_state import Ring, Stream, write
from tests.support import TOSA_FP, Function, build, executor_of, snr_db


def normal(*shapes):
    return lambda: tuple(torch.randn(shape) for shape in shapes)


PROGRAMS = {
    "argument order": (
        lambda: lambda a, unused, b: (b - 2 * a, a, (a * b).tanh(), a > b),
        normal((2, 5), (3,), (2, 5)),
    ),
    "cpu between delegates": (
        lambda: Function(lambda m, n, x: n(m(x).topk(4).values), nn.Linear(8, 20), nn.Linear(4, 3)),
        normal((2, 8)),
    ),
    "convolutions": (
        lambda: nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, groups=8)),
        normal((1, 3, 16, 16)),
    ),
    "cache": (Ring, write),
    "stream": (Stream, normal((1, 6, 1))),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), normal((1, 6, 16))),
}
BUILDS = {"int": {"int8": True}, "unfolded": {"int8": True, "fold_quantize": False}, "float": {}}
JOBS = [(name, kind) for name in PROGRAMS for kind in BUILDS if kind != "unfolded" or name in ("cache", "stream")]


def test_vgf_programs_give_their_verified_results_call_after_call(tmp_path):
    environment, jobs, expected = vulkan_environment(), {}, {}
    for name, kind in JOBS:
        make, sample = PROGRAMS[name]
        calls = [sample() for _ in range(4)]
        built = build(make(), sample, "vgf", tests=calls, calibrations=32, **BUILDS[kind])
        assert {each.backend for each in built.method.delegates} == {"VgfBackend"}
        assert list(built.method.cpu_operators) == ["aten::topk"] * ("cpu" in name)
        jobs[name, kind], expected[name, kind] = (built.program.data, calls), built.actual
    results = run_in_runtime(jobs, tmp_path, environment)
    for (name, kind), outputs in expected.items():
        for wanted, found in zip(outputs, map(torch.stack, zip(*results[name, kind], strict=True)), strict=True):
            assert snr_db(wanted, found) > 100 if kind == "float" else torch.equal(wanted, found), (name, kind)


def test_portable_kernels_get_the_arguments_that_they_expect(tmp_path):
    layers = [
        nn.Conv2d(4, 4, 3, 1, 1),
        nn.BatchNorm2d(4),
        nn.ReLU6(),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2),
        nn.GroupNorm(2, 4),
        nn.AvgPool2d(3, 1, 1),
        nn.ConvTranspose2d(4, 4, 2, 2),
        nn.GELU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(2),
        nn.Conv1d(4, 4, 1),
        nn.LayerNorm(16),
        nn.Softmax(-1),
        nn.SiLU(),
        nn.TransformerEncoderLayer(16, 2, 16),
        nn.ConstantPad1d(1, 0.5),
        Function(
            lambda x: (
                torch.cat([part.flip(1) * 2 for part in x.split(6, -1)], -1)[:, torch.tensor([2, 0])]
                .clamp(min=-1)
                .mean(1)
            )
        ),
        nn.Linear(18, 5),
        nn.LogSoftmax(-1),
    ]
    model, calls = nn.Sequential(*layers).eval(), [(torch.randn(1, 4, 8, 8),) for _ in range(2)]
    program = armc.compile(model, calls[0], TOSA_FP, cpu_layer="*")
    assert not program.report.main.delegates
    results = run_in_runtime({"cpu": (program.data, calls)}, tmp_path)
    for (x,), (found,) in zip(calls, results["cpu"], strict=True):
        assert snr_db(model(x).detach(), found) > 90 and snr_db(executor_of(program)([x])[0], found) > 90
    assert record.decode(results["cpu", record.METHOD].numpy().tobytes()).target == TOSA_FP


def test_a_missing_converter_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(delegates.shutil, "which", lambda *_, **__: None)
    with pytest.raises(armc.ArmcError, match=r'pip install "\.\[vgf\]"'):
        armc.compile(nn.ReLU(), torch.ones(2), "vgf")


class Delay(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frames", torch.full((50, 101), 0.5))

    def forward(self, frame):
        window = torch.cat([self.frames, frame])
        self.frames.copy_(window[1:])
        return window


def test_a_blank_state_takes_little_flash_and_starts_whole(tmp_path):
    calls = [(torch.randn(1, 101),) for _ in range(2)]
    program, model = armc.compile(Delay(), calls[0], TOSA_FP, cpu_layer="*", strip=True), Delay()
    assert len(program.data) < model.frames.nbytes / 3
    ours, theirs = executor_of(program), run_in_runtime({"delay": (program.data, calls)}, tmp_path)["delay"]
    for inputs, (found,) in zip(calls, theirs, strict=True):
        expected = model(*inputs)
        assert torch.equal(found, expected) and torch.equal(ours(inputs)[0], expected)
    assert [tensor.name for tensor in reader.read(program.data)[0].state] == ["frames"]

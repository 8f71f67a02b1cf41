"""The self-test holds nothing of the user's samples, and still exercises the program."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import armc
from armc.pte import reader, writer
from armc.runtime.executor import Executor
from armc.verification.self_test_cases import self_test_cases
from tests.firmware.toolchains import Host, written
from tests.support import U55, Function

M0 = "cortex-m0plus"
OUTPUT = 5


def arrays_in(source):
    bodies = re.findall(r"\] IN_\w+ = \{(.*?)\};", source.read_text(), re.DOTALL)
    return [bytes.fromhex(re.sub(r"0x|,", "", body)) for body in bodies]


def test_no_sample_reaches_the_c_and_damage_to_any_layer_changes_an_output(tmp_path):
    """Its inputs are far from zero and its softmax is steep, so that most noise gives one and the same output."""
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(200, 2))
    model = Function(lambda layers, x: (300 * layers((x - 1000) / 8)).softmax(1), layers)
    samples = [(1000 + torch.randn(1, 3, 16, 16),) for _ in range(16)]
    program = armc.compile(model, samples[0], M0, calibration=samples, verify=False)
    held = b"".join(arrays_in(written(program, tmp_path)))
    assert not any(sample[0].numpy().tobytes()[:16] in held for sample in samples)
    cases = self_test_cases(program.data, program.report, pytest.fail)
    assert len({case.outputs[0].tobytes() for case in cases}) == len(cases) == 4

    inputs = [np.resize(case.patterns[0], (1, 3, 16, 16)) for case in cases]
    schedule = reader.read(program.data)[0]
    weights = [x for x in schedule.tensors if x.storage.data and x.nbytes > 200]
    assert len(weights) >= 3
    for tensor in weights:
        whole = bytes(tensor.storage.data)
        tensor.storage.data = bytes(len(whole) // 8) + whole[len(whole) // 8 :]
        run = executor_for(writer.write([replace(schedule, in_pte=None)]))
        results = [run([torch.from_numpy(x)])[0].numpy().tobytes() for x in inputs]
        tensor.storage.data = whole
        assert results != [case.outputs[0].tobytes() for case in cases]


def executor_for(data):
    return Executor(reader.read(data)[0], None)


class Alarm(nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.threshold, self.loud, self.quiet = threshold, nn.Linear(64, 4), nn.Linear(64, 4)

    def forward(self, x):
        return torch.cond(self.threshold(x), lambda x: self.loud(x), lambda x: self.quiet(x), (x,))


def alarm(threshold):
    torch.manual_seed(0)
    samples = [(torch.full((1, 64), level) + torch.rand(1, 64) / 8,) for level in (0.0, 1.0, -1.0) * 8]
    samples += [(torch.tensor([[1.0] * 32 + [-1.0] * 32]) + torch.rand(1, 64) / 8,) for _ in range(8)]
    return armc.compile(Alarm(threshold), samples[0], U55, calibration=samples, verify=False)


def test_each_branch_is_taken_or_a_note_says_so():
    program = alarm(lambda x: x.mean() > 0.6)
    means = [case.patterns[0].mean() for case in self_test_cases(program.data, program.report, pytest.fail)]
    assert min(means) < 0.6 < max(means)
    program, notes = alarm(lambda x: x[:, :32].mean() - x[:, 32:].mean() > 1.5), []
    self_test_cases(program.data, program.report, notes.append)
    assert notes == ["the self-test misses 1 of the 2 branches of forward"]


class Tracker(nn.Module):
    """Its own `reset` keeps the estimate of the noise."""

    def __init__(self):
        super().__init__()
        self.register_buffer("h", torch.zeros(1, 8))
        self.register_buffer("noise", torch.zeros(1, 8))

    def step(self, x):
        self.h.copy_(0.5 * self.h + x)
        self.noise.copy_(0.8 * self.noise + 0.2 * x.abs())
        return self.h - self.noise

    def reset(self):
        self.h.zero_()


def test_a_method_named_reset_keeps_its_name_and_the_self_test_calls_every_method(tmp_path):
    torch.manual_seed(0)
    calls = [*(("step", (torch.randn(1, 8),)) for _ in range(16)), ("reset", ())]
    program = armc.compile(Tracker(), target=U55, methods=dict(calls), calibration_sequences=[calls] * 2, verify=False)
    with pytest.warns(UserWarning, match=r"it is model_reset_state\(\) that gives all the state"):
        source = written(program, tmp_path)
    assert re.findall(r"status = model_(\w+)\(\)", source.read_text()) == ["step", "step", "reset", "reset"] * 2
    host, loaded, x = Host(source, program.data), armc.load(program), calls[0][1]
    first = host(x)
    loaded.run("step", *x)
    assert host.library.model_reset() == 0 and loaded.run("reset") == []
    after_own_reset = host(x)
    np.testing.assert_equal(after_own_reset, [loaded.run("step", *x)[0].numpy()])
    host.library.model_reset_state()
    assert np.array_equal(host(x), first) and not np.array_equal(after_own_reset, first)
    assert host.library.model_self_test() == 0
    source.write_text(source.read_text().replace("has_state = 1;", ""))  # each call now forgets the state
    assert Host(source, program.data).library.model_self_test() == OUTPUT


def test_made_indices_lie_in_the_range_that_calibration_saw(tmp_path):
    samples = [(torch.randint(0, 50, (1, 12)),) for _ in range(8)]
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 4))
    program = armc.compile(model, samples[0], U55, calibration=samples, cpu_layer="0", verify=False)
    tokens = np.concatenate([case.patterns[0] for case in self_test_cases(program.data, program.report, pytest.fail)])
    assert len(set(tokens)) > 12 and 0 <= tokens.min() < tokens.max() < 50
    assert Host(written(program, tmp_path), program.data).library.model_self_test() == 0

"""Layers with int16 on a Cortex-M: integers in the C and on the host, and float in the .pte."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import armc
from armc.kernels import KERNELS, Call
from armc.pte import reader, writer
from armc.runtime.executor import Executor
from tests.firmware.toolchains import MACHINES, Host, on_board, written
from tests.support import Function, executor_of, snr_db

M4 = "cortex-m4"


class EveryKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 10, (3, 2), (2, 1), (1, 2), (1, 2))
        self.depthwise, self.grouped = nn.Conv2d(10, 10, 3, 1, 1, groups=10), nn.Conv2d(10, 6, 1, groups=2)
        self.up, self.linear = nn.ConvTranspose2d(6, 2, 3, 2), nn.Linear(7, 5)
        self.register_buffer("gains", torch.rand(5, 1) + 0.5)
        self.register_buffer("total", torch.zeros(1, 1, 7))

    def forward(self, image, rows):
        x = self.conv(image)
        gated = x * x.mean((2, 3), keepdim=True).sigmoid() - self.depthwise(x.tanh())
        pools = F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, (2, 3), 2, (0, 1), count_include_pad=False)
        self.total.copy_(self.total / 2 + rows[:, :1])
        scaled = (rows * self.gains + 1).clamp(-1, 2)
        joined = torch.cat([F.pad(scaled, (0, 0, 1, 0)), self.total - rows], 1)
        extremes = torch.maximum(rows, scaled), rows.amin(1)
        return self.up(self.grouped(gated)), *pools, self.linear(rows) @ rows, joined, *extremes


@functools.cache
def compiled(core, **options):
    torch.manual_seed(0)
    samples = [(torch.randn(1, 3, 9, 7), torch.randn(1, 5, 7)) for _ in range(12)]
    return armc.compile(EveryKernel(), samples[0], core, calibration=samples, **{"int16": True, **options}), samples


def test_every_layer_has_an_integer_kernel_and_is_finer_than_in_int8():
    program, _ = compiled(M4)
    calls = {step.kernel for step in reader.read(program.data)[0].steps if isinstance(step, Call)}
    assert {name for name in KERNELS if name.startswith("armc::wide")} <= calls
    method = program.report.main
    assert method.fully_delegated and method.accuracy.snr_db > 38
    assert [output.snr_db > 65 for output in method.accuracy.outputs[-3:]] == [True, True, True]


@pytest.mark.parametrize("core", MACHINES)
def test_the_c_gives_the_hosts_very_bytes(core, tmp_path):
    program, samples = compiled(core)
    run, loud = executor_of(program), [tuple(5 * x for x in samples[0]), *samples[:2]]
    expected = b"".join(x.numpy().tobytes() for sample in loud for x in run(sample))
    source = written(program, tmp_path)
    assert on_board(source, core, loud) == (0, expected)
    assert Host(source, program.data).library.model_self_test() == 0


def test_the_pte_runs_the_same_layers_in_float_with_executorchs_kernels():
    program, samples = compiled(M4)
    schedule, report = reader.read(program.data)[0], program.report
    assert "aten::convolution.out" in report.main.kernels and "armc::" not in "".join(report.main.kernels)
    assert report.main.arena_bytes == schedule.in_pte.arenas[1:] and any("in float" in note for note in report.notes)
    for in_c, in_pte in zip(*(Executor(form, None)(samples[0]) for form in (schedule, schedule.in_pte)), strict=True):
        assert snr_db(in_pte, in_c) > 38
    assert writer.size_of(reader.read(program.data)) == len(writer.write(reader.read(program.data)))


def test_a_stripped_file_runs_as_its_c_does():
    (program, samples), (stripped, _) = compiled(M4), compiled(M4, strip=True, verify=False)
    results = [[x.numpy() for x in armc.load(each).run("forward", *samples[0])] for each in (program, stripped)]
    np.testing.assert_equal(*results)


def test_one_layer_can_be_wide_among_int8_layers(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Sigmoid(), nn.Linear(16, 16), nn.Linear(16, 4)
    )
    samples = [(torch.randn(3, 8),) for _ in range(16)]
    program = armc.compile(model, samples[0], M4, calibration=samples, int16_layer=["2"])
    operators = program.report.main.cpu_operators
    assert "armc::wide_convolution" in operators and any(name.startswith("cortex_m::") for name in operators)
    assert program.report.main.fully_delegated and program.report.main.accuracy.snr_db > 30
    assert Host(written(program, tmp_path), program.data).library.model_self_test() == 0


def test_a_function_too_steep_for_a_table_stays_in_float():
    samples = [(torch.rand(64) ** 4 + 1e-4,) for _ in range(8)]
    method = armc.compile(Function(torch.log), samples[0], M4, calibration=samples, int16=True).report.main
    (left,) = method.undelegated_operators
    assert "bends too sharply" in left.reason and method.accuracy.snr_db > 60


def test_the_weights_that_both_forms_have_are_stored_once():
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4), nn.Tanh(), nn.Linear(4, 2))
    samples = torch.randn(16, 256)
    program = armc.compile(model, samples[:1], M4, calibration=samples, int16_layer=["4"], strip=True)
    assert reader.read(program.data)[0].in_pte and program.report.main.accuracy.snr_db > 30
    assert len(program.data) < 1.5 * 256 * 256 and len(program.data) == writer.size_of(reader.read(program.data))

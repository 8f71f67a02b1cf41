"""The C for a Cortex-M, on emulated cores, against what `armc run` gives."""

import functools
import subprocess

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import armc
from armc.c.code import KERNELS
from armc.firmware import cmsis_nn
from tests.firmware.toolchains import MACHINES, Host, compiled, compiler, damage, on_board, sections, vendor, written
from tests.support import Function, executor_of

M0 = "cortex-m0plus"


class EveryKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.depthwise = (
            nn.Conv2d(3, 20, (3, 2), (2, 1), (1, 0)),
            nn.Conv2d(20, 40, (2, 3), 1, (0, 2), (1, 2), 20),
        )
        self.linear = nn.Linear(7, 1)
        self.register_buffer("total", torch.full((1, 1, 7), 0.25))

    def forward(self, image, rows):
        x = self.conv(F.pad(image, (0, 1, 2, 0))).relu()
        gated = (x * x.mean((2, 3), keepdim=True).sigmoid() + x) * x
        self.total.copy_(self.total / 2 + rows[:, :1])
        scores = (rows @ rows.transpose(1, 2)).softmax(-1)
        pools = (
            F.max_pool2d(x, (3, 2), (1, 2), (1, 0)),
            F.avg_pool2d(x, (2, 3), (2, 1), (0, 1), count_include_pad=False),
        )
        extremes = torch.maximum(rows, self.total), torch.minimum(rows, -rows.flip(1))
        quotients = rows / (self.total.abs() + 1)
        return self.depthwise(gated), *pools, scores @ rows, *extremes, quotients, self.linear(rows[:, 0])


@functools.cache
def every_kernel(core):
    torch.manual_seed(1)
    samples = [(torch.randn(1, 3, 9, 7), torch.randn(1, 5, 7)) for _ in range(24)]
    program = armc.compile(EveryKernel(), samples[0], core, calibration=samples[:8], verify_samples=2)
    samples[-1][1][0, 0, :5] = torch.tensor([torch.inf, -torch.inf, 1e9, -1e9, -3e38])  # quantizing must saturate
    return program, samples[8:]


@pytest.mark.parametrize("core", MACHINES)
def test_every_kernel_gives_the_hosts_very_bytes(core, tmp_path):
    program, samples = every_kernel(core)
    has_form = {name for name, kernel in KERNELS.items() if kernel.write.__module__ == cmsis_nn.__name__}
    assert has_form - set(program.report.main.kernels) == set()
    run, source = executor_of(program), written(program, tmp_path)
    expected = b"".join(x.numpy().tobytes() for sample in samples for x in run(sample))
    assert on_board(source, core, samples) == (0, expected)

    sizes, uses = sections(compiled(source, core, "-Os")), {x.name: x.bytes for x in program.report.firmware.uses}
    assert 0 <= uses["constants"] - sizes[".rodata.model_constants"] < 16
    assert sizes[".text"] + sizes[".rodata"] <= uses["code"] <= 2 * (sizes[".text"] + sizes[".rodata"])
    assert sizes[".bss.model_arena"] == program.report.firmware.sram_bytes and sizes[".bss"] + sizes[".data"] <= 4


def test_a_scalar_cores_code_runs_on_the_host_and_notices_damage(tmp_path):
    program, samples = every_kernel(M0)
    source = written(program, tmp_path)
    host, run = Host(source, program.data), executor_of(program)
    for sample in samples[:3]:
        np.testing.assert_equal(host(sample), [x.numpy() for x in run(sample)])
    assert host.library.model_self_test() == 0
    damage(source, "weights")
    assert on_board(source, M0, [])[0] == 4


@pytest.mark.parametrize(("target", "core"), [(a, b) for a in MACHINES for b in (*MACHINES, None) if (b or M0) != a])
def test_another_family_of_cores_is_a_compile_time_error(target, core, tmp_path):
    program = every_kernel(target)[0]
    command = [*compiler(core), "-E", f"-I{vendor('cmsis-nn')}/Include", written(program, tmp_path)]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert done.returncode and f"model.c is for the {program.report.core_family} family" in done.stderr


@pytest.mark.parametrize("core", [M0, "cortex-m55"])
def test_softmax_is_exact_until_its_sum_overflows_and_the_self_test_allows_for_that(core, tmp_path):
    samples = [(spread * torch.randn(40, 30), torch.randn(1, 900) / 50) for spread in (0.3, 1, 3, 9)]
    model = Function(lambda short, long: (short.softmax(-1), long.softmax(-1)))
    program = armc.compile(model, samples[0], core, calibration=samples)
    status, outputs = on_board(written(program, tmp_path), core, samples)
    expected = np.stack([torch.cat([x.flatten() for x in executor_of(program)(each)]) for each in samples])
    steps = 256 * np.abs(np.frombuffer(outputs, np.float32).reshape(expected.shape) - expected)
    assert status == 0 and steps[:, :1200].max() == 0 and steps.max() <= 1


def test_an_outputs_own_scales_and_offsets_are_restored_in_place_and_never_fused(tmp_path):
    torch.manual_seed(0)
    samples, gains = [(torch.randn(40, 8),) for _ in range(12)], torch.tensor([2000.0, 1, 1])
    model = Function(lambda head, x: head(x / 3) * gains + 1013, nn.Linear(8, 3))
    program = armc.compile(model, samples[0], "cortex-m4", calibration=samples)
    assert {"aten::mul.out", "aten::add.out"} <= set(program.report.main.kernels)
    expected = b"".join(executor_of(program)(sample)[0].numpy().tobytes() for sample in samples)
    assert on_board(written(program, tmp_path), "cortex-m4", samples, "-ffp-contract=fast", "-O3") == (0, expected)
    assert program.report.firmware.sram_bytes == 40 * 8 * 4


@pytest.mark.parametrize(("toolchain", "level"), [("gcc", "-O2"), ("gcc", "-O3"), ("clang", "-O2")])
def test_no_compiler_reads_codes_before_helium_has_stored_them(toolchain, level, tmp_path):
    torch.manual_seed(0)
    samples = [(torch.randn(1, 8),) for _ in range(8)]
    program = armc.compile(nn.Sequential(nn.Tanh(), nn.Linear(8, 4)), samples[0], "cortex-m55", calibration=samples)
    expected = b"".join(executor_of(program)(sample)[0].numpy().tobytes() for sample in samples)
    assert on_board(written(program, tmp_path), "cortex-m55", samples, level, toolchain=toolchain) == (0, expected)


def test_other_arithmetic_on_a_tensor_has_no_form(tmp_path):
    program = armc.compile(Function(lambda x, y: x * y), (torch.ones(4, dtype=torch.int32),) * 2, M0)
    with pytest.raises(armc.ArmcError, match=r"aten::mul\.out, and C does that only for a single value"):
        written(program, tmp_path)

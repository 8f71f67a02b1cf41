"""The C for a Cortex-M, on emulated cores, against what `armc run` gives."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import armc
from armc.c.code import CACHE_LINE
from armc.kernels import KERNELS
from tests.firmware.toolchains import MACHINES, Host, compiled, damage, on_board, run, sections, written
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


def expected_bytes(program, samples):
    executor = executor_of(program)
    return b"".join(x.numpy().tobytes() for sample in samples for x in executor(sample))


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
    int8_kernels = {name for name in KERNELS if name.startswith("cortex_m::")}
    assert int8_kernels - set(program.report.main.kernels) == set()
    source = written(program, tmp_path)
    assert on_board(source, core, samples) == (0, expected_bytes(program, samples))

    sizes, uses = sections(compiled(source, core)), {x.name: x.bytes for x in program.report.firmware.uses}
    assert 0 <= uses["constants"] - sizes[".rodata.model_constants"] < 16
    assert uses["code"] == pytest.approx(sizes[".text"], rel=0.3)
    assert sizes[".bss.model_arena"] == program.report.firmware.sram_bytes and sizes[".bss"] + sizes[".data"] <= 4
    undefined = run("arm-none-eabi-nm", "--undefined-only", "--format=just-symbols", source.with_suffix(".o")).split()
    assert [name for name in undefined if not name.startswith(("__aeabi_", "__gnu_", "mem"))] == []


@pytest.mark.parametrize("core", MACHINES)
def test_the_twins_run_on_the_host(core, tmp_path):
    program, samples = every_kernel(core)
    host, executor = Host(written(program, tmp_path), program.data, "-O1"), executor_of(program)
    for sample in samples[:3]:
        np.testing.assert_equal(host(sample), [x.numpy() for x in executor(sample)])
    assert host.library.model_self_test() == 0


def test_the_self_test_notices_damaged_weights(tmp_path):
    source = written(every_kernel(M0)[0], tmp_path)
    damage(source, "weights")
    assert on_board(source, M0, [], "-O0")[0] == 4


@pytest.mark.parametrize(
    ("target", "core", "flags"),
    [("cortex-m55", M0, []), (M0, "cortex-m55", []), ("cortex-m4", "cortex-m4", ["-DARMC_PORTABLE"])],
)
def test_the_c_is_right_on_another_core_and_without_assembly(target, core, flags, tmp_path):
    program, samples = every_kernel(target)
    source = written(program, tmp_path)
    assert on_board(source, core, samples, "-O1", *flags) == (0, expected_bytes(program, samples))


def test_softmax_is_exact_however_large_its_sum(tmp_path):
    samples = [(spread * torch.randn(40, 30), torch.randn(1, 900) / 50) for spread in (0.3, 1, 3, 9)]
    model = Function(lambda short, long: (short.softmax(-1), long.softmax(-1)))
    program = armc.compile(model, samples[0], M0, calibration=samples)
    assert on_board(written(program, tmp_path), M0, samples) == (0, expected_bytes(program, samples))


def test_an_outputs_own_scales_and_offsets_are_restored_in_place_and_never_fused(tmp_path):
    torch.manual_seed(0)
    samples, gains = [(torch.randn(40, 8),) for _ in range(12)], torch.tensor([2000.0, 1, 1])
    model = Function(lambda head, x: head(x / 3) * gains + 1013, nn.Linear(8, 3))
    program = armc.compile(model, samples[0], "cortex-m4", calibration=samples)
    assert {"aten::mul.out", "aten::add.out"} <= set(program.report.main.kernels)
    results = on_board(written(program, tmp_path), "cortex-m4", samples, "-ffp-contract=fast", "-O3")
    assert results == (0, expected_bytes(program, samples))
    assert program.report.firmware.sram_bytes == 40 * 8 * 4 + CACHE_LINE  # which kernels may read past the end


@pytest.mark.parametrize(("toolchain", "level"), [("gcc", "-O2"), ("gcc", "-O3"), ("clang", "-O2")])
def test_no_compiler_reads_codes_before_helium_has_stored_them(toolchain, level, tmp_path):
    torch.manual_seed(0)
    samples = [(torch.randn(1, 8),) for _ in range(8)]
    program = armc.compile(nn.Sequential(nn.Tanh(), nn.Linear(8, 4)), samples[0], "cortex-m55", calibration=samples)
    expected = expected_bytes(program, samples)
    assert on_board(written(program, tmp_path), "cortex-m55", samples, level, toolchain=toolchain) == (0, expected)

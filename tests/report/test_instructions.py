"""The estimate of a Cortex-M's instructions, and how the report shows it."""

import json

import pytest
import torch
from torch import nn

import armc
from armc.kernels import call_of
from armc.report.page import html_page
from armc.schedule import Tensor
from armc.targets import find_core
from benchmarks.cortex_m.layers import random_calls
from tests.report.test_views import rendered
from tests.support import M55, U55, Function

CORES = ("cortex-m0plus", "cortex-m4", M55)


def separable():
    blocks = [(nn.Conv2d(24, 24, 3, 1, 1, groups=24), nn.ReLU(), nn.Conv2d(24, 24, 1), nn.ReLU()) for _ in range(2)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10), nn.Softmax(1)
    return nn.Sequential(nn.Conv2d(3, 24, 3, 2, 1), *blocks[0], *blocks[1], *head), torch.randn(1, 3, 24, 24)


def gated():
    def forward(stem, gate, x):
        x = stem(x)
        return x + x * gate(x.mean(2, keepdim=True)).sigmoid()

    stem = nn.Sequential(nn.Conv1d(6, 16, 5, padding=2), nn.SiLU(), nn.MaxPool1d(2))
    return Function(forward, stem, nn.Conv1d(16, 16, 1)), torch.randn(1, 6, 128)


def attention():
    def forward(project, x):
        query, key, value = project(x).chunk(3, -1)
        return (query @ key.mT).softmax(-1) @ value

    return Function(forward, nn.Linear(32, 96)), torch.randn(1, 20, 32)


def compiled(make, target, **options):
    torch.manual_seed(0)
    return armc.compile(*make(), target, verify=False, **options)


# What QEMU counted on each of CORES, by `python -m benchmarks.cortex_m IMAGES check`.
COUNTED = {
    separable: [5_711_920, 1_589_400, 475_344],
    gated: [1_646_600, 504_280, 117_438],
    attention: [2_133_920, 563_280, 320_469],
}


@pytest.mark.parametrize("make", COUNTED)
def test_the_estimate_is_within_a_tenth_of_qemus_count(make):
    estimates = [compiled(make, core).report.main.pte_instructions for core in CORES]
    assert estimates == pytest.approx(COUNTED[make], rel=0.1)


@pytest.mark.parametrize("core", CORES)
def test_every_call_that_the_back_end_makes_has_an_estimate(core):
    family = find_core(core).family
    assert [call.kernel for call in random_calls(find_core(core), 300) if not call.instructions(family)] == []


@pytest.mark.parametrize("args", [[], [1, 2], [Tensor("int8", ())] * 12, [Tensor("int8", (0, 0, 0, 0))] * 12])
def test_a_call_with_damaged_arguments_has_no_estimate(args):
    assert call_of("cortex_m::quantized_conv2d_nhwc.out", args).instructions("MVE") is None


def test_every_view_gives_the_estimate_and_its_basis():
    report = compiled(separable, M55).report
    total = json.loads(report.to_json())["methods"][0]["cpu_instructions"]
    for view in (rendered(report, 200), html_page(report, "model")):
        assert f"bout {total:,} instructions" in view and "timings for a Cortex-M55" in view
    assert report.main.npu_cycles is None and not report.main.unestimated_kernels


def test_a_portable_kernel_is_named_as_left_out():
    report = compiled(lambda: (nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)), torch.randn(4, 16)), M55).report
    assert report.main.unestimated_kernels == {"aten::native_layer_norm": 1}
    assert f"At least {report.main.cpu_instructions:,} instructions" in rendered(report)
    assert "It leaves out aten::native_layer_norm." in rendered(report, 200)


def test_files_are_compared_by_it_unless_stripped(tmp_path):
    programs = {
        "m4": compiled(gated, "cortex-m4"),
        "m55": compiled(gated, M55),
        "bare": compiled(gated, M55, strip=True),
    }
    for name, program in programs.items():
        program.save(tmp_path / name)
    report = armc.read_report(tmp_path / "m55", against=tmp_path / "m4")
    (change,) = (each for each in report.comparison.changes if each.name == "cpu_instructions")
    assert change.old > 2 * change.new == 2 * programs["bare"].report.main.cpu_instructions
    assert "CPU instructions" in rendered(report)
    assert "Unknown: this file does not hold the estimate" in rendered(armc.read_report(tmp_path / "bare"))


def test_a_program_with_no_cmsis_nn_kernel_has_no_estimate():
    def make():
        return Function(lambda layer, x: layer(x) @ x.mT, nn.Linear(8, 8)), torch.randn(1, 4, 8)

    assert compiled(make, U55).report.main.cpu_instructions is None

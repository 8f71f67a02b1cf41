"""Padding and means cost the C no pass and no buffer of their own, and leave its bytes as they are."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import armc
from armc.c_writer.fusion import Folded
from armc.c_writer.statements import print_c
from armc.codegen import layers
from armc.kernels.generated import Generated
from armc.pte import reader
from tests.firmware.toolchains import Host, written
from tests.support import Function

M4 = "cortex-m4"


def in_c(model, shape, tmp_path):
    """The report, the number of folded steps and the generated layers, once the C has given the host's bytes."""
    samples = [(torch.randn(shape) + 1,) for _ in range(4)]
    program = armc.compile(model, samples[0], M4, calibration=samples, int_io=True, nhwc_io=True, verify=False)
    schedule = reader.read(program.data)[0]
    codes = torch.randint(-128, 128, schedule.inputs[0].shape, dtype=torch.int8)
    expected = [x.numpy() for x in armc.load(program).run("forward", codes)]
    np.testing.assert_equal(Host(written(program, tmp_path), program.data)([codes]), expected)
    steps = print_c([schedule], "DSP", "model").bodies[0].schedule.steps
    generated = [step.layer for step in steps if isinstance(step, Generated)]
    return program.report, sum(isinstance(step, Folded) for step in steps), generated


def test_same_padding_needs_little_more_than_the_widest_tensor(tmp_path):
    parts = nn.Conv2d(8, 16, 1), nn.Conv2d(16, 16, 3, 2, groups=16)
    model = Function(lambda wide, down, x: down(F.pad(wide(x).relu(), (0, 1, 0, 1))), *parts)
    report, folded, _ = in_c(model, (1, 8, 48, 48), tmp_path)
    assert folded == 2 and report.firmware.sram_bytes < 1.1 * 16 * 48 * 48 < report.memory.sram_bytes / 1.8
    assert max(layer.c_sram_bytes or 0 for layer in report.main.layers) <= report.firmware.sram_bytes


@pytest.mark.parametrize(
    ("layer", "amounts", "shape"),
    [
        (nn.Conv2d(3, 5, 3), (4, 0, 1, 5), (2, 3, 5, 6)),  # some windows lie wholly in the padding
        (nn.Conv2d(4, 4, (1, 3), 2, groups=4), (2, 0, 3, 0), (1, 4, 6, 7)),
        (nn.Conv1d(6, 4, 3, dilation=4), (8, 0), (1, 6, 20)),
    ],
)
def test_any_padding_goes_into_a_convolution(layer, amounts, shape, tmp_path):
    _, folded, _ = in_c(Function(lambda conv, x: conv(F.pad(x, amounts)), layer), shape, tmp_path)
    assert folded


def test_a_padded_tensor_that_is_also_an_output_stays(tmp_path):
    def both(conv, x):
        padded = F.pad(x, (0, 2, 0, 0))
        return conv(padded), padded

    in_c(Function(both, nn.Conv2d(3, 4, 3)), (1, 3, 6, 6), tmp_path)


@pytest.mark.parametrize(("shape", "axes"), [((1, 24, 9, 5), (2, 3)), ((1, 64, 200), (1, 2))])
def test_a_mean_has_no_weights(shape, axes, tmp_path):
    report, _, generated = in_c(Function(lambda x: x.mean(axes)), shape, tmp_path)
    assert [type(layer) for layer in generated] == [layers.Sum] and report.firmware.flash_bytes < 2000

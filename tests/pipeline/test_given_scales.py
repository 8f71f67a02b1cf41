"""Inputs and outputs on a grid that the user gave, or that the samples lie on."""

import pytest
import torch
from torch import nn

import armc
from armc.frontend.given_scales import qparams_of
from tests.support import M55, U55, build, executor_of


@pytest.mark.parametrize(
    ("target", "dtype", "zero_point"), [(U55, "int8", 83), (U55, "uint8", 100), (U55, "int16", 0), (M55, "int8", -128)]
)
def test_a_format_gives_its_scale_and_zero_point(target, dtype, zero_point):
    model, x = nn.Sequential(nn.Linear(8, 4), nn.ReLU()), torch.rand(16, 8)
    formats = [f"{dtype},scale=1/{steps},zero_point={zero_point}" for steps in (40, 32)]
    program = armc.compile(
        model, x[:1], target, calibration=x, input_format={"input": formats[0]}, output_format={"0": formats[1]}
    )
    ports = *program.report.main.inputs, *program.report.main.outputs
    assert [(x.dtype, x.scale, x.zero_point) for x in ports] == [
        (dtype, pytest.approx(1 / steps), zero_point) for steps in (40, 32)
    ]
    codes = (x[:1] * 40).round()
    (result,) = executor_of(program)([(codes + zero_point).to(getattr(torch, dtype))])
    torch.testing.assert_close((result.float() - zero_point) / 32, model(codes / 40), atol=0.03, rtol=0)


def test_samples_on_an_int8_grid_are_not_rounded_again():
    def features():
        return (((torch.randn(4, 64) * 40).round().clamp(-200, 44)) * 0.5847,)

    built = build(lambda x: x.flip(1), features)
    torch.testing.assert_close(built.actual[0], built.expected[0], atol=1e-4, rtol=1e-5)


def test_a_grid_is_found_only_where_there_is_one():
    pixels = torch.randint(0, 256, (4000,)) / 255
    assert (qparams_of([pixels]).scale, qparams_of([pixels]).zero_point) == (pytest.approx(1 / 255), -128)
    few = qparams_of([torch.randint(-10, 21, (500,)).float()])
    assert (1 / few.scale) == pytest.approx(round(1 / few.scale)) and few.bounds[0] < -12 and few.bounds[1] > 24
    for values in (torch.randn(100), pixels - 0.5, torch.randint(0, 2, (500,)), torch.randint(0, 1000, (4000,))):
        assert qparams_of([values.float()]) is None

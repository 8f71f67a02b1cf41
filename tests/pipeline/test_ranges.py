"""Tensors that no one scale can hold: outputs of mixed ranges, and quotients whose divisor comes near zero."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import M55, NPUS, U55, Function, build, snr_db

UNITS, MEANS = torch.tensor([2000, 1, 0.01]), torch.tensor([1e4, 20, 0])


def with_pixels(y):
    y = y.sigmoid().clone()
    y[..., :2] *= 640
    return y


OUTPUTS = {
    "boxes beside scores": lambda y: torch.cat([320 * y[..., :1].sigmoid(), y[..., 1:].sigmoid()], -1),
    "in place": with_pixels,
    "units and means": lambda y: y * UNITS + MEANS,
    "clamped": lambda y: (y * UNITS + MEANS).clamp(0, 1.1e4),
    "after a function": lambda y: y.tanh() * 5 + 1013,
    "as low as a mask": lambda y: y * 3 - 20_000,
    "before a mean": lambda y: (y + 500).mean(1),
    "in one term": lambda y: y.tanh() - (y.flip(1) + 900),
}


def worst_column_db(built):
    expected, actual = (each[0].flatten(0, -2).double() for each in (built.expected, built.actual))
    return min(map(snr_db, (expected - expected.mean(0)).T, (actual - expected.mean(0)).T))


def with_head(function):
    return Function(lambda layer, x: function(layer(x)), nn.Linear(8, 3))


@pytest.mark.parametrize("target", [U55, M55])
@pytest.mark.parametrize("name", OUTPUTS)
def test_each_column_of_a_float_output_is_right_about_its_mean(name, target):
    built = build(with_head(OUTPUTS[name]), (8, 4, 8), target, tests=4)
    assert worst_column_db(built) > 24
    assert built.method.fully_delegated and not built.program.report.warnings


@pytest.mark.parametrize("function", [lambda y: y + 37, lambda y: (y + 37).mean(1), lambda y: y.softmax(-1)])
def test_an_output_that_16_bits_hold_needs_no_conversion(function):
    built = build(with_head(function), (8, 4, 8), tests=4)
    assert built.is_whole and worst_column_db(built) > 24


def share(x, _):
    return x.relu() / (x.relu().sum(-1, keepdim=True) + 1e-8)


QUOTIENTS = {
    "share": share,
    "unit rows": lambda x, _: F.normalize(x.relu(), dim=-1),
    "clamped": lambda x, y: (x / y).clamp(-20, 20),
    "flattened": lambda x, y: (x / y).tanh(),
    "mean of nothing": lambda x, y: (x * (y > 0.5)).sum(1) / (y > 0.5).float().sum(1).clamp(min=1e-9),
}


@pytest.mark.parametrize("target", [*NPUS, M55])
@pytest.mark.parametrize("name", QUOTIENTS)
def test_a_divisor_near_zero(name, target):
    built = build(QUOTIENTS[name], [(64, 3)] * 2, target)
    assert built.is_whole == (target != M55) and built.snr_db > 25


def test_a_divisor_that_stays_away_from_zero_takes_one_product_or_one_kernel():
    def sample():
        return torch.randn(64, 3), 1 + torch.rand(64, 3)

    assert build(torch.div, sample, "TOSA-1.0+INT+int16").operators["MUL"] == 1
    assert build(torch.div, sample, M55).method.cpu_operators == {"cortex_m::quantized_div": 1}

"""Operators at the hardware's limits, and constants that only look like masks."""

import pytest
import torch
from torch import nn

from tests.support import U55, Function, build


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(8, 8, (128, 1), groups=8, padding=(3, 0)), (1, 8, 140, 6)),
        (lambda: nn.Conv2d(8, 8, (40, 2), dilation=(2, 1), stride=(1, 2)), (1, 8, 100, 6)),
        (lambda: nn.MaxPool2d((300, 2), 1), (1, 8, 304, 4)),
    ],
)
def test_a_tall_window_runs_sideways(layer, shape):
    built = build(layer(), shape, U55, calibrations=4)
    assert built.is_whole and built.snr_db > 30


def test_a_window_that_fits_neither_way_is_refused():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 66, groups=8), nn.Conv2d(8, 8, 1))
    built = build(model, (1, 8, 70, 70), U55, calibrations=4, tests=1)
    (left,) = built.method.undelegated_operators
    assert "66x66" in left.reason and "64 rows" in left.reason and built.snr_db > 25


@pytest.mark.parametrize(("shape", "axis"), [((4, 100, 8), 1), ((101,), 0), ((3, 5), 1)])
def test_int32_is_flipped_with_no_pool_of_int32(shape, axis):
    built = build(lambda x: x.flip(axis), lambda: (torch.randint(-(10**6), 10**6, shape, dtype=torch.int32),), U55)
    assert built.is_whole and not built.operators["REVERSE"] and torch.equal(built.actual[0], built.expected[0])


@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_whose_last_offset_comes_before_the_end(mode, padding):
    def sample():
        return torch.randint(12, (7,)), torch.tensor([0, 2, int(torch.randint(4, 8, ()))])

    bags = nn.EmbeddingBag(12, 6, mode=mode, include_last_offset=True, padding_idx=padding)
    built = build(bags, sample, U55, calibrations=64, tests=6)
    assert built.is_whole and built.snr_db > 25


@pytest.mark.parametrize("squash", [torch.clone, torch.tanh])
@pytest.mark.parametrize("mean", [[101325.0], [101325.0, 20.0, 50.0, 15000.0]])
def test_a_large_offset_is_no_mask(mean, squash):
    mean = torch.tensor(mean)
    deviation = mean / 200
    model = Function(lambda layer, x: layer(squash((x - mean) / deviation)), nn.Linear(4, 4))
    built = build(model, lambda: (mean + deviation * torch.randn(8, 4),), U55, calibrations=32)
    assert built.snr_db > 33


@pytest.mark.parametrize("after", [torch.sigmoid, lambda x: x.softmax(-1)])
def test_a_constant_mask_along_one_axis_is_one(after):
    mask = torch.tensor([0, 0, -1e9, 0, -1e9, 0])
    built = build(lambda x: after(x + mask), (8, 6), U55)
    assert built.is_whole and built.snr_db > 30 and built.actual[0][..., 2].abs().max() == 0

"""Whole numbers that pass through floats come out exactly, and not one too small."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import M55, NPUS, TOSA_INT, Function, build


def thirds(offset):
    """Clear of the steps of `round` or `floor`, by more than the input's own rounding."""
    return lambda: (torch.randint(-9, 9, (8, 37)) / 3 + offset,)


def ids(low, high):
    return lambda: (torch.randint(low, high, (8, 37)),)


def digits(x):
    return (((x * 3).round().clamp(-2, 2) + 2)[:, :4] * torch.tensor([1.0, 5, 25, 125])).sum(-1).long()


# The function, its inputs, and whether the NPU does all of it.
ROWS = {
    "round": (lambda x: (x * 3).round().long(), thirds(0.02), True),
    "floor, add and clamp": (lambda x: ((x * 3).floor() + 1).clamp(0, 5).int(), thirds(0.15), True),
    "equal floors": (lambda x: (x * 3).floor() == (x.flip(0) * 3).floor().clamp(-2, 3), thirds(0.15), True),
    "sign": (lambda x: x.sign().long(), thirds(0.15), True),
    "count": (lambda x: (x > 0).float().sum(-1).long(), thirds(0.15), True),
    "running count": (lambda x: (x > 0).float().cumsum(-1).long(), thirds(0.15), True),
    "code of digits": (digits, thirds(0.02), True),
    "to uint8": (lambda x: (x * 3).round().clamp(0, 255).to(torch.uint8), thirds(0.02), True),
    "quotient": (lambda x: (x / 7).long(), ids(0, 100), True),
    "large remainder": (lambda x: x.float() % 7, ids(0, 1000), True),
    "truncated input": (lambda x: (x[:, 1:] * 3).long(), thirds(0), False),
    "more than 8 bits": (lambda x: (x.float() * 2 + 1).long(), ids(0, 3000), True),
    "more than 16 bits": (lambda x: (x.float() * 2 + 1).long(), ids(0, 300_000), False),
    "one id among many": (lambda x: (x.float() == 777).float(), ids(770, 780), False),
}


@pytest.mark.parametrize("target", [*NPUS, TOSA_INT, M55])
@pytest.mark.parametrize("name", ROWS)
def test_exact(name, target):
    function, sample, is_whole = ROWS[name]
    built = build(function, sample, target)
    assert torch.equal(built.actual[0], built.expected[0])
    assert built.is_whole == (is_whole and target != M55)


@pytest.mark.parametrize("target", NPUS)
def test_a_picture_leaves_the_npu_as_uint8(target):
    model = Function(lambda layer, x: (layer(x).sigmoid() * 255).to(torch.uint8), torch.nn.Conv2d(3, 3, 3))
    built = build(model, (1, 3, 16, 16), target)
    assert built.is_whole and built.snr_db > 40


@pytest.mark.parametrize("target", NPUS)
def test_grid_sample_reads_the_right_pixels(target):
    built = build(lambda x, at: F.grid_sample(x, at.tanh(), align_corners=False), [(1, 4, 8, 8), (1, 6, 6, 2)], target)
    assert built.is_whole and built.snr_db > 22

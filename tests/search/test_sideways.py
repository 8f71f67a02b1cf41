"""A tall, narrow picture runs on its side: in fewer cycles, and with the same results."""

import pytest
import torch
from torch import nn

from tests.support import NPUS, Function, build


def keyword_network():
    def blocks(*layers_and_input):
        first, depthwise, pool, pointwise, head, x = layers_and_input
        x = first(x).relu()
        for _ in range(3):
            x = x + pointwise(pool(depthwise(x))).tanh() * torch.linspace(0.5, 1, 5)
        return head(x.mean((2, 3))), x[:, :2, 3:]

    first = nn.Conv2d(1, 32, (5, 4), (1, 2), (2, 1))
    depthwise = nn.Conv2d(32, 32, (3, 3), padding=(2, 1), dilation=(2, 1), groups=32)
    pool = nn.MaxPool2d((3, 1), 1, (1, 0))
    return Function(blocks, first, depthwise, pool, nn.Conv2d(32, 32, 1), nn.Linear(32, 4))


@pytest.mark.parametrize("target", NPUS)
def test_a_narrow_picture_is_turned_where_that_pays(target, monkeypatch):
    model, samples = keyword_network(), [(torch.randn(1, 1, 40, 10),) for _ in range(6)]
    turned = build(model, None, target, calibrations=samples[:4], tests=samples[4:], int16=True)
    monkeypatch.setattr("armc.search.building.is_mostly_narrow", lambda module: False)
    upright = build(model, None, target, calibrations=samples[:4], tests=samples[4:], int16=True)
    assert turned.is_whole and "pictures on their side" in turned.method.rewrites and turned.snr_db > 35
    assert turned.method.npu_cycles < 0.98 * upright.method.npu_cycles
    assert all(map(torch.equal, turned.actual, upright.actual))


def test_a_picture_stays_upright_where_turning_it_costs_more():
    built = build(nn.Conv2d(3, 3, (3, 1), groups=3), (1, 3, 40, 3), calibrations=4)
    assert built.is_whole and "pictures on their side" not in built.method.rewrites and built.snr_db > 33

"""What makes a file smaller and changes no result for the worse."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armc.tosa import tuning
from tests.ops.test_operators import norm
from tests.support import NPUS, U55, U85, build


def rounded(weight):
    step = weight.abs().amax((1, 2, 3), keepdim=True) / 7
    return ((weight / step).round() * step).half()


def clustered(weight):
    centres = weight.flatten().quantile(torch.linspace(0.02, 0.98, 12))
    return centres[(weight[..., None] - centres).abs().argmin(-1)]


@pytest.mark.parametrize(("coarsen", "target"), [(rounded, U55), (clustered, U85)])
def test_weights_that_the_user_made_coarse_stay_small(coarsen, target):
    model = nn.Sequential(nn.Conv2d(8, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 3), norm(64)).requires_grad_(False)
    for tensor in model[0].parameters():  # equalization would undo this, and scale each column of the next layer
        tensor[::2] *= torch.logspace(-2, 0, 32).reshape(-1, *[1] * (tensor.dim() - 1))
    model[2].weight.normal_(0, 0.1)
    plain = build(model, (1, 8, 16, 16), target, strip=True)
    assert "weight equalization" in plain.method.rewrites
    assert "rounded or clustered weights kept" not in plain.method.rewrites
    model[2].weight.copy_(coarsen(model[2].weight))
    coarse = build(model, (1, 8, 16, 16), target, strip=True)
    assert len(coarse.program.data) < 4.5 / 8 * model[2].weight.numel() + 5000 < 0.8 * len(plain.program.data)
    assert coarse.snr_db > 33


@pytest.mark.parametrize("target", NPUS)
def test_the_two_tables_of_a_softmax_are_stored_as_one(monkeypatch, target):
    samples = [(scale * torch.randn(4, 12),) for scale in (0, 0.1, 1, 5, 30)]
    one = build(lambda x: F.softmax(x, -1), (4, 12), target, calibrations=samples, tests=samples, strip=True)
    monkeypatch.setattr(tuning, "_pair_tables", lambda graph, npu: None)
    two = build(lambda x: F.softmax(x, -1), (4, 12), target, calibrations=samples, tests=samples, strip=True)
    assert torch.equal(one.actual[0], two.actual[0]) and len(one.program.data) < len(two.program.data) - 1900

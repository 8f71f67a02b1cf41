"""A small trained MobileNet-like classifier whose channels differ widely in range, as those of real ones do.

Its batch norms start with gains from 1/4 to 64. Training keeps that spread, and the norm after each depthwise layer
makes the small channels count as much as the large ones.
"""

import functools

import torch
from torch import nn

import armc
from tests.search.digits import CALIBRATION, TESTS, TRAINING
from tests.support import U55

WIDTH = 48


def _block(inputs, outputs, stride):
    expansion = nn.Conv2d(inputs, WIDTH, 1, bias=False), nn.BatchNorm2d(WIDTH), nn.Hardswish()
    depthwise = nn.Conv2d(WIDTH, WIDTH, 3, stride, 1, groups=WIDTH, bias=False), nn.BatchNorm2d(WIDTH), nn.Hardswish()
    expansion[1].weight.data = torch.logspace(-2, 6, WIDTH, base=2)[torch.randperm(WIDTH)]
    return nn.Sequential(*expansion, *depthwise, nn.Conv2d(WIDTH, outputs, 1, bias=False), nn.BatchNorm2d(outputs))


@functools.cache
def trained():
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(0)
        stem = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()
        model = nn.Sequential(*stem, _block(16, 16, 2), _block(16, 16, 1), nn.Flatten(), nn.Linear(256, 10))
        optimizer = torch.optim.Adam(model.parameters(), 5e-3)
        for _ in range(80):
            batch = torch.randint(1200, (32,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(TRAINING[0][batch]), TRAINING[1][batch]).backward()
            optimizer.step()
    return model.eval()


def compiled(target=U55, tests=40, **options):
    """From 16 unlabelled samples."""
    samples = {"calibration": CALIBRATION[0][:16], "test_inputs": TESTS[0][:tests]}
    return armc.compile(trained(), TRAINING[0][:1], target, **{**samples, "int": True, "strip": True, **options})

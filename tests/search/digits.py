"""A small trained classifier, on scikit-learn's digits."""

import functools

import torch
from sklearn.datasets import load_digits
from torch import nn

import armc
from tests.support import U55


def _samples(part):
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16.1).float()
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[part]
    return images[order], torch.tensor(digits.target)[order]


TRAINING, CALIBRATION, TESTS = map(_samples, (slice(1200), slice(1200, 1400), slice(1400, 1600)))


@functools.cache
def trained():
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(0)
        layers = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 48, 3, 2), nn.ReLU(), nn.Conv2d(48, 48, 2), nn.ReLU()
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(48, 10))
        optimizer = torch.optim.Adam(model.parameters(), 5e-3)
        for _ in range(150):
            batch = torch.randint(1200, (64,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(TRAINING[0][batch]), TRAINING[1][batch]).backward()
            optimizer.step()
    return model.eval()


def compiled(target=U55, tests=TESTS, **options):
    samples = {"calibration": CALIBRATION[0], "test_inputs": tests[0], "test_labels": tests[1]}
    return armc.compile(trained(), TRAINING[0][:1], target, **{**samples, "int": True, **options})

"""Tells activities apart in 32 readings of an accelerometer's three axes, in units of g."""

import torch
from torch import nn

CLASSES = ("rest", "run", "walk")


class Activity(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(3, 16, 5), nn.ReLU(), nn.Conv1d(16, 16, 3, dilation=2), nn.ReLU())
        self.head = nn.Linear(16, len(CLASSES))

    def forward(self, readings):
        return self.head(self.layers(readings).mean(2))


ModelUnderTest = Activity()
ModelInputs = (torch.randn(1, 3, 32),)

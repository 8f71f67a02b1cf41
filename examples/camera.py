"""Tells shapes apart in a picture of 32 by 32 pixels, whose values lie in 0..1."""

import torch
from torch import nn

CLASSES = ("circle", "cross", "square")


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


class Shapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(block(3, 16), block(16, 16), block(16, 32))
        self.head = nn.Linear(32, len(CLASSES))

    def forward(self, image):
        return self.head(self.features(image).mean((2, 3)))


ModelUnderTest = Shapes()
ModelInputs = (torch.rand(1, 3, 32, 32),)

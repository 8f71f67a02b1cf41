"""A small image classifier, and the four names that armc looks for in a model file."""

import torch
from torch import nn

torch.manual_seed(0)


class SmallCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.depthwise = nn.Conv2d(16, 16, 3, 1, 1, groups=16)
        self.pointwise = nn.Conv2d(16, 32, 1)
        self.head = nn.Linear(32, 10, bias=False)

    def forward(self, image):
        x = self.stem(image)
        x = x + self.depthwise(x).relu()
        x = self.pointwise(x).relu()
        return self.head(x.mean((2, 3)))


def picture():
    return 2 * torch.rand(1, 3, 1, 1) + torch.rand(1, 3, 32, 32) - 1.5


ModelUnderTest = SmallCnn().eval()
ModelInputs = (picture(),)
CalibrationInputs = [(picture(),) for _ in range(32)]
TestInputs = [(picture(),) for _ in range(16)]

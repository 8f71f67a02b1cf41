"""The models of the benchmark. `BENCHMARK_MODEL` names the one that this file defines for a compiler."""

import os

import torch
import torch.nn.functional as F
from torch import nn


def pictures(size, channels=3):
    # Smooth shapes under the noise: plain noise would pool to one answer, and hide a wrong result.
    return lambda batch=1: (
        F.interpolate(torch.randn(batch, channels, 3, 3), size, mode="bilinear")
        + 0.25 * torch.randn(batch, channels, *size)
    )


def noise(*shape):
    return lambda batch=1: torch.randn(batch, *shape)


def settled(model, sample):
    """Batch norm statistics that suit the random weights, and a bias that keeps a deep network from being chaotic."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
            layer.bias.data.fill_(1)
    with torch.no_grad():
        model.train()(sample(8))
    return model, sample


def from_torchvision(name, size):
    import torchvision

    return settled(torchvision.models.get_model(name), pictures((size, size)))


def keyword_cnn():
    def block(*arguments, **options):
        return nn.Sequential(nn.Conv2d(*arguments, **options), nn.BatchNorm2d(arguments[1]), nn.ReLU())

    separable = [layer for _ in range(3) for layer in (block(48, 48, 3, 1, 1, groups=48), block(48, 48, 1))]
    layers = block(1, 48, (8, 4), 2, (3, 1)), *separable, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10)
    return settled(nn.Sequential(*layers), pictures((50, 12), 1))


class Tcn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv1d(24, 48, 1)
        self.layers = nn.ModuleList(nn.Conv1d(48, 48, 3, padding=step, dilation=step) for step in (1, 2, 4, 8, 16))

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x


class LastStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(16, 64, batch_first=True), nn.Linear(64, 8)

    def forward(self, x):
        return self.head(self.gru(x)[0][:, -1])


MODELS = {
    "keyword CNN": keyword_cnn,
    "dilated TCN": lambda: (Tcn(), noise(24, 192)),
    "GRU, 12 steps": lambda: (LastStep(), noise(12, 16)),
    "encoder layer": lambda: (
        nn.TransformerEncoderLayer(128, 4, 256, activation="gelu", batch_first=True, norm_first=True),
        noise(48, 128),
    ),
    "MobileNetV2": lambda: from_torchvision("mobilenet_v2", 224),
    "MobileNetV3-Small": lambda: from_torchvision("mobilenet_v3_small", 224),
    "ResNet-18": lambda: from_torchvision("resnet18", 128),
}


def stack(blocks):
    class Block(nn.Sequential):
        def forward(self, x):
            return x + 0.3 * super().forward(x)

    return nn.Sequential(
        *(Block(nn.Conv2d(32, 32, 3, 1, 1), nn.ReLU(), nn.Conv2d(32, 32, 1)) for _ in range(blocks))
    ), noise(32, 16, 16)


if chosen := os.environ.get("BENCHMARK_MODEL"):
    torch.manual_seed(0)
    ModelUnderTest, sample = stack(int(chosen)) if chosen.isdecimal() else MODELS[chosen]()
    ModelUnderTest.eval()
    ModelInputs = (sample(),)
    CalibrationInputs = [(sample(),) for _ in range(16)]
    TestInputs = [(sample(),) for _ in range(16)]

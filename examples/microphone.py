"""Tells whistles apart in half a second of 16 kHz sound. It is written for whole clips, as it is trained."""

import torch
from torch import nn

CLASSES = ("falling", "rising", "steady")
POINTS, HOP, BANDS = 512, 320, 32


def mel_filters():
    """Triangles, evenly spaced on the mel scale from 60 Hz to 8 kHz."""
    edges = 700 * (10 ** (torch.linspace(93, 2840, BANDS + 2) / 2595) - 1)
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = torch.linspace(0, 8000, POINTS // 2 + 1)[:, None]
    return torch.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clamp(min=0)


class Whistles(nn.Module):
    def __init__(self):
        super().__init__()
        self.window = nn.Buffer(torch.hann_window(POINTS))
        self.mel = nn.Buffer(mel_filters())
        self.layers = nn.Sequential(
            nn.Conv1d(BANDS, 32, 3, dilation=4), nn.BatchNorm1d(32), nn.ReLU(), nn.Conv1d(32, 32, 3), nn.ReLU()
        )
        self.head = nn.Linear(32, len(CLASSES))

    def forward(self, pcm):
        spectrum = torch.stft(pcm, POINTS, HOP, window=self.window, center=False, return_complex=True)
        features = (spectrum.abs().square().mT @ self.mel + 1e-2).log().mT
        return self.head(self.layers(features).mean(2))


ModelUnderTest = Whistles()
ModelInputs = (torch.rand(1, 8000) - 0.5,)

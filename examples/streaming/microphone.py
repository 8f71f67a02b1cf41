"""A wake-word model as it is trained: one second of 16 kHz sound in, and a score for each word out."""

import torch
from torch import nn

POINTS, HOP, BANDS, WORDS = 512, 320, 32, 4


def mel_filters():
    """Triangles, evenly spaced on the mel scale from 60 Hz to 8 kHz."""
    edges = 700 * (10 ** (torch.linspace(93, 2840, BANDS + 2) / 2595) - 1)
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = torch.linspace(0, 8000, POINTS // 2 + 1)[:, None]
    return torch.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clamp(min=0)


class WakeWord(nn.Module):
    def __init__(self):
        super().__init__()
        self.window, self.mel = nn.Buffer(torch.hann_window(POINTS)), nn.Buffer(mel_filters())
        self.layers = nn.Sequential(nn.Conv1d(BANDS, 32, 3), nn.ReLU(), nn.Conv1d(32, 32, 3, dilation=2), nn.ReLU())
        self.head = nn.Linear(32, WORDS)

    def forward(self, pcm):
        spectrum = torch.stft(pcm, POINTS, HOP, window=self.window, center=False, return_complex=True)
        features = (spectrum.abs().square().mT @ self.mel + 1e-6).log().mT
        return self.head(self.layers(features).mean(2))


torch.manual_seed(0)
ModelUnderTest = WakeWord().eval()
ModelInputs = (torch.rand(1, 16000) - 0.5,)

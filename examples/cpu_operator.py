"""The NPU has no top-k. It runs on the CPU between two delegates, and the report gives its line."""

import torch
from torch import nn

torch.manual_seed(0)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(64, 100)
        self.decide = nn.Linear(5, 3)

    def forward(self, features):
        best = self.score(features).topk(5).values
        return self.decide(best)


ModelUnderTest = Ranker().eval()
ModelInputs = (torch.randn(1, 64),)
CalibrationInputs = [(torch.randn(1, 64),) for _ in range(64)]
TestInputs = [(torch.randn(1, 64),) for _ in range(16)]

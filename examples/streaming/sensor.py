"""A motion model as it is trained: 64 readings of three axes in, and a score for each activity and reading out."""

import torch
from torch import nn


class Motion(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = nn.Conv1d(3, 16, 5, padding=2)
        self.memory = nn.GRU(16, 16, batch_first=True)
        self.head = nn.Linear(16, 3)

    def forward(self, readings):
        return self.head(self.memory(self.filters(readings).relu().mT)[0])


torch.manual_seed(0)
ModelUnderTest = Motion().eval()
ModelInputs = (torch.randn(1, 3, 64),)

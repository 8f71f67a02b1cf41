"""plan-v1.toml is aa29741's plan for this model. That release built its GRU in another way."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.bend = nn.Linear(16, 64), nn.Linear(64, 32), nn.PReLU()
        self.gru, self.head = nn.GRU(32, 24, batch_first=True), nn.Linear(24, 8)

    def forward(self, x):
        return self.head(self.gru(self.bend(self.second(self.first(x).relu())))[0])


torch.manual_seed(0)
ModelUnderTest = Net().eval()
ModelUnderTest.second.weight.data[:, :16] *= 0.02
CalibrationInputs, TestInputs = ([(torch.randn(1, 3, 16),) for _ in range(count)] for count in (64, 16))
ModelInputs = TestInputs[0]

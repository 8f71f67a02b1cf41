"""The order in which a link's channels are best given up: each time the ones that the others can best stand in for."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from armc.search.aims import Aim

BLOCK = 8  # the NPUs work on so many channels at once, so finer counts save next to nothing


class _Reader:
    """A layer's weights as least squares leaves them, once some of its input channels are gone."""

    def __init__(self, aim: Aim, gains: Tensor) -> None:
        weight = aim.layer.op.weight
        self.weight = weight.flatten(1) * gains.sqrt()[:, None]
        self.precision = torch.cholesky_inverse(torch.linalg.cholesky(aim.moments.covariance[0]))
        self.columns = torch.arange(weight[0].numel()).reshape(-1, weight.shape[3]).T  # of each channel

    def losses(self, channels: Tensor) -> Tensor:
        """Of each, if it alone went."""
        columns = self.columns[channels]
        blocks, weights = self.precision[columns[:, :, None], columns[:, None]], self.weight.T[columns]
        losses: Tensor = (torch.linalg.solve(blocks, weights) * weights).sum((1, 2))
        return losses

    def remove(self, channels: Tensor) -> float:
        columns = self.columns[channels].flatten()
        rows, weights = self.precision[columns], self.weight[:, columns]
        stand_ins = torch.linalg.solve(rows[:, columns], torch.cat([rows, weights.T], 1))
        self.precision.addmm_(rows.T, stand_ins[:, : rows.shape[1]], alpha=-1)
        self.weight.addmm_(weights, stand_ins[:, : rows.shape[1]], alpha=-1)
        return max(float((weights.T * stand_ins[:, rows.shape[1] :]).sum()), 0)


def weakest_first(width: int, readers: Sequence[tuple[Aim, Tensor]]) -> Iterator[tuple[list[int], float]]:
    """Batches of channels that each leave a multiple of the block, and the noise that each adds.

    Each reader comes with how much an error in each of its own channels counts.
    """
    layers, left = [_Reader(*reader) for reader in readers], torch.arange(width)
    for fewer in range((width - 1) // BLOCK * BLOCK, max(BLOCK, width // 8) - 1, -BLOCK):
        gone, noise = list[int](), 0.0
        while len(left) > fewer:
            order = torch.stack([layer.losses(left) for layer in layers]).sum(0).argsort(stable=True)
            count = min(len(left) - fewer, max(width // 64, 1))
            weakest, left = left[order[:count]], left[order[count:].sort().values]
            noise += sum(layer.remove(weakest) for layer in layers)
            gone += weakest.tolist()
        yield gone, noise

"""One layer's weights, changed so that its results change least: least squares, GPTQ, and 2:4 sparsity.

Weights are [groups, channels of a group, columns] here, and what they multiply is [groups, rows, columns].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_BLOCK = 64
_ADMM_ROUNDS = 24
_DAMPING, _DAMPING_BY_DOUBT = 0.002, 0.3
_DEAD_ZONE, _WIDEST_DEAD_ZONE = 0.04, 2.0  # in steps


@dataclass(frozen=True)
class Moments:
    """Of what a layer multiplies. The covariance is damped, since the rows cannot show every input that will come."""

    mean: Tensor
    covariance: Tensor
    unseen: float  # from 0 to 1, as the columns outnumber the rows. A column that seems quiet may then be only rare.

    @staticmethod
    def of(patches: Tensor, effective_rows: float) -> "Moments":
        mean = patches.mean(1, keepdim=True)
        centred = patches - mean
        covariance = centred.mT @ centred / patches.shape[1]
        variances, doubt = covariance.diagonal(dim1=1, dim2=2), patches.shape[2] / effective_rows
        typical = variances.mean(1, keepdim=True) + 1e-3 * variances.mean() + 1e-20
        unseen = doubt / (1 + doubt)
        variances += (variances + typical * (0.25 + unseen)) * (_DAMPING + _DAMPING_BY_DOUBT * doubt)
        return Moments(mean, covariance, unseen)


class Factored:
    """The covariance as L D L', with the quietest column first."""

    def __init__(self, moments: Moments) -> None:
        self.order = moments.covariance.diagonal(dim1=1, dim2=2).argsort(dim=1, stable=True)[:, None]
        ordered = moments.covariance.take_along_dim(self.order, 2).take_along_dim(self.order.mT, 1)
        self.lower = torch.linalg.cholesky(ordered)
        roots = self.lower.diagonal(dim1=1, dim2=2)[:, None].clone()
        self.lower /= roots
        self.variances = roots**2  # of each column, less what the quieter ones tell of it
        self.dead_zone = _DEAD_ZONE * (1 - moments.unseen) ** 3

    def _sorted(self, weight: Tensor) -> Tensor:
        return weight.take_along_dim(self.order, 2)

    def _unsorted(self, weight: Tensor) -> Tensor:
        return weight.take_along_dim(self.order.argsort(2), 2)

    def solved(self, right: Tensor) -> Tensor:
        """`right` times the covariance's inverse."""
        half = torch.linalg.solve_triangular(
            self.lower.mT, self._sorted(right), upper=True, left=False, unitriangular=True
        )
        return self.passed_on(half / self.variances)

    def passed_on(self, errors: Tensor) -> Tensor:
        """How `rounded` changes the weights if it makes these errors."""
        changes = torch.linalg.solve_triangular(self.lower, errors, upper=False, left=False, unitriangular=True)
        return self._unsorted(changes)

    def rounded(self, weight: Tensor, steps: Tensor, kept: Tensor | None, *, is_coarse: bool) -> Tensor:
        """Loudest column first, each making up for the errors of those before it. What is not `kept` becomes zero."""
        wanted = self._sorted(weight / steps).mT.contiguous()
        aims, codes = wanted.clone(), torch.empty_like(wanted)
        limits = 127 * (torch.ones_like(wanted) if kept is None else self._sorted(kept).mT.float())
        # A column that tells little is drawn towards zero, which takes the fewest bits.
        dead_zones = (self.dead_zone * self.variances.mean(2, keepdim=True) / self.variances).clamp(
            max=_WIDEST_DEAD_ZONE
        ).mT * is_coarse
        for end in range(wanted.shape[1], 0, -_BLOCK):
            start = max(end - _BLOCK, 0)
            for column in range(end - 1, start - 1, -1):
                aim, zone, limit = aims[:, column], dead_zones[:, column], limits[:, column]
                codes[:, column] = code = (aim - aim.clamp(-zone, zone)).round_().clamp_(-limit, limit)
                error = wanted[:, column] - code
                aims[:, start:column].addcmul_(self.lower[:, column, start:column, None], error[:, None])
            aims[:, :start].baddbmm_(self.lower[:, start:end, :start].mT, (wanted - codes)[:, start:end])
        return self._unsorted(codes.mT) * steps


def two_of_four(weight: Tensor, moments: Moments) -> tuple[Tensor, Tensor]:
    """The weights and which are kept, by ADMM: a step towards the layer's results, then one towards the pattern."""
    loudness = moments.covariance.diagonal(dim1=1, dim2=2).sqrt()[:, None]
    correlation, scaled = moments.covariance / loudness / loudness.mT, weight * loudness
    sparse, debt, pull = scaled, torch.zeros_like(scaled), scaled @ correlation
    for number in range(_ADMM_ROUNDS):
        if number % (_ADMM_ROUNDS // 3) == 0:
            stiffness = 0.1 * 3 ** (3 * number // _ADMM_ROUNDS)
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(correlation + stiffness * torch.eye(pull.shape[2])))
            debt = debt / 3
        free = (pull + stiffness * (sparse - debt)) @ inverse + debt
        fours = free.abs().unflatten(2, (-1, 4))
        kept = torch.zeros_like(fours, dtype=torch.bool).scatter_(3, fours.topk(2).indices, True).flatten(2)
        sparse = free * kept
        debt = free - sparse
    return sparse / loudness, kept

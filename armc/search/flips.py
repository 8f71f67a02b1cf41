"""How often rounding makes another class win, foreseen for other samples and for larger or smaller errors."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

STANDARD_ERRORS = 1.5
# A test set's own luck counts too, and its size must not change the bytes. So the margin is for one of this size.
_TESTS, _TEST_ERRORS = 1000, 1.3
_SHORT_LEADS = 256


@dataclass(frozen=True)
class Flips:
    """How often another class wins, if the errors had some gain. This is for an output that is the class itself."""

    agreement: float
    rows: int

    def flips(self, gain: float) -> float:
        return (1 - self.agreement) * gain

    def drop(self, gain: float) -> float:
        return self.flips(gain)

    def most_flips(self, gain: float) -> float:
        return self.flips(gain) + STANDARD_ERRORS * math.sqrt(self.flips(gain) / self.rows)

    def most_drop(self, gain: float) -> float:
        return self.most_flips(gain)


@dataclass(frozen=True)
class _ModelledFlips(Flips):
    """A count in a few samples is mostly luck, so each lead over the runner-up is given its chance to flip."""

    leads: Tensor
    shares: Tensor  # of the samples that have each lead
    losses: Tensor  # of top-1 if it flips, supposing that the model knows how sure it may be
    spread: float  # of the error in a short lead
    doubt: float  # by which that may be larger

    def _chances(self, gain: float) -> Tensor:
        chances: Tensor = torch.special.ndtr(-self.leads / max(gain * self.spread, 1e-30))
        return self.shares * chances if self.spread else torch.zeros_like(chances)

    def flips(self, gain: float) -> float:
        return float(self._chances(gain).sum())

    def drop(self, gain: float) -> float:
        return float(self._chances(gain) @ self.losses)

    def _luck(self, gain: float) -> float:
        return _TEST_ERRORS * math.sqrt(self.flips(gain) / max(self.rows, _TESTS))

    def most_flips(self, gain: float) -> float:
        return self.flips(gain * self.doubt) + self._luck(gain * self.doubt)

    def most_drop(self, gain: float) -> float:
        return self.drop(gain * self.doubt) + self._luck(gain * self.doubt)


def flips_of(expected: Tensor, actual: Tensor, class_axis: int | None) -> Flips:
    if class_axis is None:
        return Flips(float((expected == actual).double().mean()), expected.numel())
    wanted, given = (
        x.movedim(class_axis, -1).flatten(0, -2).double().nan_to_num(0, 1e30, -1e30) for x in (expected, actual)
    )
    best, classes = wanted.topk(2)
    leads, order = (best[:, 0] - best[:, 1]).sort(stable=True)
    count = min(max(len(order) // 3, 16), len(order))
    closest = order[:count]
    rivals = given.scatter(1, classes[:, :1], -math.inf).amax(1)
    errors = (given.gather(1, classes)[:, 0] - rivals)[closest] - leads[:count]
    # Pruning shortens leads more often than it lengthens them.
    spread = max(float(errors.square().mean()), 2 * float(errors.clamp(max=0).square().mean())) ** 0.5
    # The shortest leads are too few to count on, but they are spread about evenly.
    places = (torch.arange(_SHORT_LEADS) + 0.5) / _SHORT_LEADS
    leads = torch.cat([leads[count - 1] * places**2, leads[count:]])
    shares = torch.cat([count * 2 * places / _SHORT_LEADS, torch.ones(len(order) - count)]).double()
    are_chances = bool(wanted.min() >= 0) and bool(((wanted.sum(1) - 1).abs() < 1e-3).all())
    losses = leads if are_chances else wanted.softmax(1).gather(1, classes)[closest].sum(1).mean() * (leads / 2).tanh()
    agreement = float((wanted.argmax(1) == given.argmax(1)).double().mean())
    return _ModelledFlips(agreement, len(order), leads, shares / len(order), losses, spread, 1 + count**-0.5)

"""How far a plan's results lie above the user's floors on accuracy, less a margin for the few samples that judge."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from armc.core.errors import ArmcError
from armc.data.scores import EXACT_DB, class_axis, decibels
from armc.data.tasks import Task
from armc.quantization.simulator import Outputs, squares
from armc.report import words
from armc.report.gates import Gates
from armc.report.model import POOR_DB

_STANDARD_ERRORS = 1.5
_OF_THE_LUCKIEST = 3.0  # the best of some twenty trials is also a lucky one
_LEAST_MARGIN_DB = 0.25
# A test set's own luck counts too, and its size must not change the bytes. So the margin is for one of this size.
_TESTS, _TEST_ERRORS = 1000, 1.3
_STRETCHES = 8  # with state, neighbouring calls err alike, so only stretches of them count as samples
_GRID = 256
_RESAMPLES = 32
_REACH_DB = 60.0


@dataclass(frozen=True)
class Verdict:
    snr_db: float  # of the worst output
    agreement: float | None
    drop: float | None  # in points, as expected of other samples than these
    slack_db: float  # by how much the noise may still grow

    @property
    def holds(self) -> bool:
        return self.slack_db >= 0

    def __str__(self) -> str:
        agreement = f", {self.agreement:.1%} agreement" if self.agreement is not None else ""
        drop = f", a drop of about {self.drop:.1f} points" if self.drop is not None else ""
        return words.decibels(self.snr_db) + agreement + drop


class Floors:
    """`task` and `labels` are for a Metric of the user's. A drop of top-1 needs no labels."""

    def __init__(
        self,
        gates: Gates,
        expected: Outputs,
        task: Task | None = None,
        labels: Sequence[Any] = (),
        *,
        has_state: bool = False,
    ) -> None:
        self.gates, self.expected, self.task, self.labels, self.has_state = gates, expected, task, labels, has_state
        self.classifiers = [key for key, x in expected.items() if _axis(x) is not None or not x.is_floating_point()]
        needs_classes = gates.min_agreement is not None or (gates.max_drop is not None and not task)
        if needs_classes and not self.classifiers:
            flag = "--max-drop" if gates.min_agreement is None else "--min-agreement"
            raise ArmcError(f"--minimize cannot keep to {flag}, since no output has classes: use --min-snr")

    def __call__(self, actual: Outputs, *, is_trial: bool = True) -> Verdict:
        gates, errors = self.gates, _OF_THE_LUCKIEST if is_trial else _STANDARD_ERRORS
        ratios = {key: _snr(wanted, actual[key], errors, self.has_state) for key, wanted in self.expected.items()}
        picks = [_picks(self.expected[key], actual[key]) for key in self.classifiers]
        slacks, drop = [], None
        if gates.min_snr is not None:
            slacks += [sure - gates.min_snr for _, sure in ratios.values()]
        elif not self.task:  # the choice of a class says nothing of the other outputs
            watched = self.classifiers[: None if gates.min_agreement is not None else 1]
            slacks += [sure - POOR_DB for key, (_, sure) in ratios.items() if key not in watched]
        if gates.min_agreement is not None:
            slacks += [_slack(each.most_flips, 1 - gates.min_agreement / 100) for each in picks]
        if gates.max_drop is not None and self.task:
            drop, most = self._metric_drop(self.task, actual, errors)
            # A score says little of how near the limit is, so the steps that it asks for are short.
            slacks.append(6 * math.tanh((gates.max_drop - most) / max(abs(gates.max_drop), 0.1)))
        elif gates.max_drop is not None:
            drop = 100 * picks[0].drop(1)
            slacks.append(_slack(picks[0].most_drop, gates.max_drop / 100))
        is_asked = gates.min_agreement is not None or (gates.max_drop is not None and not self.task)
        agreement = min(each.agreement for each in picks) if is_asked else None
        return Verdict(min(snr for snr, _ in ratios.values()), agreement, drop, min(*slacks, _REACH_DB))

    def _metric_drop(self, task: Task, actual: Outputs, standard_errors: float) -> tuple[float, float]:
        """And the most that it may be, by a paired bootstrap."""
        keys = [key for key in self.expected if key[0] == next(iter(self.expected))[0]]
        calls = [zip(*(side[key] for key in keys), strict=True) for side in (self.expected, actual)]
        kept = [[task.keep(*pair) for pair in zip(side, self.labels, strict=True)] for side in calls]

        def drop(chosen: Sequence[int]) -> float:
            before, after = (task.total([side[at] for at in chosen]) for side in kept)
            return 100 * (before - after)

        def resampled() -> Iterator[float]:
            for chosen in np.random.default_rng(0).integers(count, size=(_RESAMPLES, count)):
                try:
                    yield drop(chosen)
                except ArmcError:  # such as an area under a curve, on a draw with one class
                    continue

        found = drop(range(count := len(self.labels)))
        return found, found + standard_errors * float(np.std([found, *resampled()]))


def _axis(rows: Tensor) -> int | None:
    axis = class_axis(rows.shape[1:])
    return None if axis is None else axis + 1


def _snr(expected: Tensor, actual: Tensor, standard_errors: float, has_state: bool) -> tuple[float, float]:
    """In dB, and the least that it may be on other samples."""
    signal, noise = (each.reshape(len(each), -1).sum(1) for each in squares(expected, actual))
    if not noise.sum():
        return EXACT_DB, EXACT_DB
    deviations = noise / noise.mean() - signal / signal.mean().clamp(min=1e-30)
    stretches = torch.stack([each.mean() for each in deviations.chunk(_STRETCHES)]) if has_state else deviations
    error = max(float(each.std(correction=len(each) > 1)) / math.sqrt(len(each)) for each in (deviations, stretches))
    snr = decibels(float(signal.sum()), float(noise.sum()))
    return snr, snr - 10 * math.log10(1 + standard_errors * error) - _LEAST_MARGIN_DB


def _slack(bound: Callable[[float], float], limit: float) -> float:
    """The gain on the errors, in dB, at which a bound that rises with them reaches the limit."""
    from scipy import optimize  # which takes long to load

    def excess(gain_db: float) -> float:
        return bound(10 ** (gain_db / 20)) - limit

    if excess(_REACH_DB) <= 0 or excess(-_REACH_DB) > 0:
        return _REACH_DB if excess(_REACH_DB) <= 0 else -_REACH_DB
    return float(optimize.bisect(excess, -_REACH_DB, _REACH_DB, xtol=0.01))


@dataclass(frozen=True)
class _Counted:
    """How often another class wins, if the errors had some gain. This is for an output that is the class itself."""

    agreement: float
    rows: int

    def flips(self, gain: float) -> float:
        return (1 - self.agreement) * gain

    def drop(self, gain: float) -> float:
        return self.flips(gain)

    def most_flips(self, gain: float) -> float:
        return self.flips(gain) + _STANDARD_ERRORS * math.sqrt(self.flips(gain) / self.rows)

    def most_drop(self, gain: float) -> float:
        return self.most_flips(gain)


@dataclass(frozen=True)
class _Modelled(_Counted):
    """A count in a few samples is mostly luck, so each lead over the runner-up is given its chance to flip."""

    leads: Tensor
    shares: Tensor  # of the samples that have each lead
    losses: Tensor  # of top-1 if it flips, supposing that the model knows how sure it may be
    spread: float  # of the error in a short lead
    doubt: float  # by which that may be larger

    def _chances(self, gain: float) -> Tensor:
        chances: Tensor = torch.special.ndtr(-self.leads / max(gain * self.spread, 1e-30))
        return self.shares * chances * bool(self.spread)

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


def _picks(expected: Tensor, actual: Tensor) -> _Counted:
    if (axis := _axis(expected)) is None or not expected.is_floating_point():
        return _Counted(float((expected == actual).double().mean()), expected.numel())
    wanted, given = (x.movedim(axis, -1).flatten(0, -2).double().nan_to_num(0, 1e30, -1e30) for x in (expected, actual))
    best, classes = wanted.topk(2)
    leads, order = (best[:, 0] - best[:, 1]).sort(stable=True)
    closest = order[: (count := min(max(len(order) // 3, 16), len(order)))]
    rivals = given.scatter(1, classes[:, :1], -math.inf).amax(1)
    errors = (given.gather(1, classes)[:, 0] - rivals)[closest] - leads[:count]
    # Pruning shortens leads more often than it lengthens them.
    spread = max(float(errors.square().mean()), 2 * float(errors.clamp(max=0).square().mean())) ** 0.5
    # The shortest leads are too few to count on, but they are spread about evenly.
    leads = torch.cat([leads[count - 1] * ((torch.arange(_GRID) + 0.5) / _GRID) ** 2, leads[count:]])
    shares = torch.cat([count * (2 * torch.arange(_GRID) + 1) / _GRID**2, torch.ones(len(order) - count)]).double()
    are_chances = bool(wanted.min() >= 0) and bool(((wanted.sum(1) - 1).abs() < 1e-3).all())
    losses = leads if are_chances else wanted.softmax(1).gather(1, classes)[closest].sum(1).mean() * (leads / 2).tanh()
    agreement = float((wanted.argmax(1) == given.argmax(1)).double().mean())
    return _Modelled(agreement, len(order), leads, shares / len(order), losses, spread, 1 + count**-0.5)

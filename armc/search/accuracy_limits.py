"""How far a plan's results lie within the user's limits on accuracy, less a margin for the few samples that judge."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from armc.core.errors import ArmcError
from armc.data import sampling
from armc.data.samples import Samples
from armc.data.scores import EXACT_DB, decibels, signal_and_error
from armc.data.tasks import OwnMetric, Task, TopOne
from armc.facts.accuracy import POOR_DB
from armc.frontend.model import Model
from armc.frontend.scorer import scorer_for
from armc.ir.module import Method, Module
from armc.quantization.simulator import Batches, Outputs
from armc.report import words
from armc.report.gates import Gates
from armc.search.fitting_set import FEWEST_TO_JUDGE, branch_tags
from armc.search.flips import STANDARD_ERRORS, Flips, flips_of

_OF_THE_LUCKIEST = 3.0  # standard errors: the best of some twenty trials is also a lucky one
_LEAST_MARGIN_DB = 0.25
# A few samples from one source are more alike than those in the field, and a search fits their quirks. So a trial has
# a further margin, of this many dB over the number of distinct samples.
_FEW_SAMPLES_DB, _MOST_FOR_FEW_DB = 40.0, 5.0
_STRETCHES = 8  # with state, neighbouring calls err alike, so only stretches of them count as samples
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


class AccuracyLimits:
    """Judges outputs, as `batches.run` gives them, by --min-snr, --min-agreement and --max-drop."""

    def __init__(self, gates: Gates, model: Model, module: Module, samples: Samples) -> None:
        self.gates, self.batches = gates, Batches(module, samples)
        expected = self.batches.run(module)
        called = [method for method in module.methods if (method.name, 0) in expected]
        tags = branch_tags(module, samples)
        self.methods = [_MethodLimits(gates, model, module, method, samples, tags, expected) for method in called]
        if gates.min_agreement is not None and not any(method.with_classes for method in self.methods):
            raise _no_classes("--min-agreement")
        if gates.max_drop is not None and not any(method.scored for method in self.methods):
            if model.metric:
                raise ArmcError(
                    f"armc keeps to --max-drop by Metric on calibration samples, and {self.methods[0].why_no_task}: "
                    "give CalibrationLabels"
                )
            raise _no_classes("--max-drop")
        distinct = len(sampling.near_copies(samples))
        self._margin_for_few_db = min(_FEW_SAMPLES_DB / distinct, _MOST_FOR_FEW_DB)

    def __call__(self, actual: Outputs, *, is_trial: bool = True) -> Verdict:
        """A trial is one of many plans, of which the search keeps the one that looks best."""
        verdicts = [method.judge(actual, _OF_THE_LUCKIEST if is_trial else STANDARD_ERRORS) for method in self.methods]
        return Verdict(
            min(each.snr_db for each in verdicts),
            min((each.agreement for each in verdicts if each.agreement is not None), default=None),
            max((each.drop for each in verdicts if each.drop is not None), default=None),
            min(each.slack_db for each in verdicts) - self._margin(is_trial),
        )

    def _margin(self, is_trial: bool) -> float:
        """Limits on classes have their own allowance for luck."""
        return self._margin_for_few_db if is_trial and self.gates.min_snr is not None else 0


def _no_classes(flag: str) -> ArmcError:
    return ArmcError(
        f"armc cannot keep to {flag}, since no output has classes: use --min-snr, or name their axis with "
        "--output-format NAME=classes=AXIS"
    )


class _MethodLimits:
    def __init__(
        self,
        gates: Gates,
        model: Model,
        module: Module,
        method: Method,
        samples: Samples,
        tags: Sequence[sampling.Tags],
        expected: Outputs,
    ) -> None:
        self.gates, self.method = gates, method
        scorer, own = scorer_for(model, module, method, samples, are_tests=False), samples.of(method.name)
        self.rows = own.past(module.warm_up_calls)
        own = own.select(self.rows)
        self.expected, self.labels = self._own(expected), own.labels
        self.axes, self.why_no_task = scorer.class_axes, scorer.why_no_task
        self.with_classes = [
            at for at, x in enumerate(self.expected) if self.axes[at] is not None or not x.is_floating_point()
        ]
        # A drop of top-1 is foreseen from the leads of the float model's classes, which needs no labels.
        self.counted_task: Task | None = None
        self.scored = [] if model.metric else self.with_classes
        if isinstance(scorer.task, TopOne) and scorer.task.threshold is None:
            self.scored = [scorer.task.output]
        elif scorer.task and gates.max_drop is not None:
            self.counted_task = scorer.task
            self.scored = sorted(scorer.task.outputs_read(self._kept(scorer.task, self.expected))) or [0]
        self.is_sure_of_scored = len(self.scored) == 1 or isinstance(scorer.task, OwnMetric)
        self.groups = _groups(own, has_state=bool(module.states))
        places = samples.numbers_of(method.name)
        own_tags = [tags[places[row]] for row in self.rows]
        takers = [torch.tensor([tag in each for each in own_tags]) for tag in frozenset().union(*own_tags)]
        self.branches = [rows for rows in takers if FEWEST_TO_JUDGE <= int(rows.sum()) < len(rows)]

    def _own(self, outputs: Outputs) -> list[Tensor]:
        """In the model's layout, with a row for each call that counts."""
        columns = (outputs[self.method.name, at][self.rows] for at in range(len(self.method.outputs)))
        return [
            x.movedim(-1, 2) if port.format.nhwc else x for port, x in zip(self.method.outputs, columns, strict=True)
        ]

    def _kept(self, task: Task, columns: Sequence[Tensor]) -> list[object]:
        calls = zip(*columns, strict=True)
        return [task.keep(outputs, label) for outputs, label in zip(calls, self.labels, strict=True)]

    def judge(self, outputs: Outputs, standard_errors: float) -> Verdict:
        gates, actual = self.gates, self._own(outputs)
        ratios = [self._snr(*pair, standard_errors) for pair in zip(self.expected, actual, strict=True)]
        slacks, agreement, drop = [_REACH_DB], None, None
        for at, (_, least) in enumerate(ratios):
            limit = self._snr_limit(at)
            if limit is not None:
                slacks.append(least - limit)
        if gates.min_agreement is not None:
            flips = [self._flips(at, actual) for at in self.with_classes]
            slacks += [_slack(each.most_flips, 1 - gates.min_agreement / 100) for each in flips]
            agreement = min((each.agreement for each in flips), default=None)
        if gates.max_drop is not None and self.counted_task:
            drop, most = self._counted_drop(self.counted_task, actual, standard_errors)
            # A score says little of how near the limit is, so the steps that it asks for are short.
            slacks.append(6 * math.tanh((gates.max_drop - most) / max(abs(gates.max_drop), 0.1)))
        elif gates.max_drop is not None and self.scored:
            flips = [self._flips(at, actual) for at in self.scored]
            slacks += [_slack(each.most_drop, gates.max_drop / 100) for each in flips]
            drop = 100 * max(each.drop(1) for each in flips)
            agreement = min(each.agreement for each in flips) if agreement is None else agreement
        return Verdict(min(snr for snr, _ in ratios), agreement, drop, min(slacks))

    def _snr_limit(self, output: int) -> float | None:
        """An output stays sound, unless it is the very one whose classes or score the user's limit is about."""
        if self.gates.min_snr is not None:
            return self.gates.min_snr
        if self.gates.max_drop is not None and self.is_sure_of_scored and output in self.scored:
            return None
        if self.gates.min_agreement is not None and self.with_classes == [output]:
            return None
        is_class_itself = not self.expected[output].is_floating_point()
        is_watched = output in self.scored or self.gates.min_agreement is not None
        return None if is_class_itself and is_watched else POOR_DB

    def _flips(self, output: int, actual: Sequence[Tensor]) -> Flips:
        axis = self.axes[output]
        return flips_of(self.expected[output], actual[output], None if axis is None else axis + 1)

    def _snr(self, expected: Tensor, actual: Tensor, standard_errors: float) -> tuple[float, float]:
        """In dB, and the least that it may be on other samples, or on those of any one branch."""
        signal, noise = (x.square().reshape(len(x), -1).sum(1) for x in signal_and_error(expected, actual))
        least = _least_snr(signal, noise, self.groups, standard_errors)
        for rows in self.branches:
            if signal[rows].any():
                least = min(least, _least_snr(signal[rows], noise[rows], [], standard_errors))
        return decibels(float(signal.sum()), float(noise.sum())), least

    def _counted_drop(self, task: Task, actual: Sequence[Tensor], standard_errors: float) -> tuple[float, float]:
        """And the most that it may be, by a paired bootstrap."""
        kept, count = [self._kept(task, side) for side in (self.expected, actual)], len(self.labels)

        def drop(chosen: Sequence[int]) -> float:
            before, after = (task.total([side[at] for at in chosen]) for side in kept)
            return 100 * (before - after)

        def resampled() -> Iterator[float]:
            for chosen in np.random.default_rng(0).integers(count, size=(_RESAMPLES, count)):
                try:
                    yield drop(chosen)
                except ArmcError:  # such as an area under a curve, on a draw with one class
                    continue

        found = drop(range(count))
        return found, found + standard_errors * float(np.std([found, *resampled()]))


def _groups(samples: Samples, *, has_state: bool) -> list[Tensor]:
    if has_state:
        return list(torch.arange(len(samples)).chunk(_STRETCHES))
    return list(map(torch.tensor, sampling.groups(samples, has_state=False)))


def _least_snr(signal: Tensor, noise: Tensor, groups: Sequence[Tensor], standard_errors: float) -> float:
    """From each sample's powers. The samples of one group may err alike, and then count as one."""
    if not noise.sum():
        return EXACT_DB
    deviations = (noise / noise.sum() - signal / signal.sum().clamp(min=1e-30)).numpy()
    error = 0.0
    for parts in (deviations, np.array([deviations[group.numpy()].sum() for group in groups])):
        if len(parts) > 1:
            error = max(error, float(parts.std(ddof=1)) * math.sqrt(len(parts)))
    snr = decibels(float(signal.sum()), float(noise.sum()))
    return snr - 10 * math.log10(1 + standard_errors * error) - _LEAST_MARGIN_DB


def _slack(bound: Callable[[float], float], limit: float) -> float:
    """The gain on the errors, in dB, at which a bound that rises with them reaches the limit."""
    from scipy import optimize  # which takes long to load

    def excess(gain_db: float) -> float:
        return bound(10 ** (gain_db / 20)) - limit

    if excess(_REACH_DB) <= 0:
        return _REACH_DB
    if excess(-_REACH_DB) > 0:
        return -_REACH_DB
    return float(optimize.bisect(excess, -_REACH_DB, _REACH_DB, xtol=0.01))

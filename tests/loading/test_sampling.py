"""Which samples are taken, and which stay together."""

import pytest
import torch

from armc.data import sampling
from armc.data.samples import Samples
from armc.data.slots import Slot


def samples_of(rows, labels=None, starts=()):
    samples = Samples([Slot("x", rows.shape[1:], rows.dtype)])
    for at, row in enumerate(rows):
        samples.append([row], None if labels is None else torch.tensor(labels[at]))
    samples.starts = {0, *starts}
    return samples


def halves(samples, tags=None, has_state=False):
    return sampling.halve(samples, has_state=has_state, tags=tags or sampling.method_tags(samples))


@pytest.mark.parametrize("count", [16, 128])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_each_half_has_each_class(count, is_sorted):
    labels = [2 * at // count if is_sorted else at % 2 for at in range(count)]
    for half in halves(samples_of(torch.randn(count, 16), labels)):
        assert sorted(labels[at] for at in half) == [0] * (count // 4) + [1] * (count // 4)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_near_copies_stay_together(is_shuffled):
    scenes = torch.arange(70) // 5
    scenes = scenes[torch.randperm(70)] if is_shuffled else scenes
    samples = samples_of(torch.randn(14, 64)[scenes] + 0.05 * torch.randn(70, 64), list(range(5)) * 14)
    first, second = ({int(scenes[at]) for at in half} for half in halves(samples))
    assert len(sampling.near_copies(samples)) == 14 and not first & second and min(len(first), len(second)) >= 5


def test_small_samples_are_no_copies_of_each_other():
    assert len(sampling.near_copies(samples_of(torch.randn(32, 64) * torch.tensor([0.01, 1, 1, 1] * 8)[:, None]))) == 32


@pytest.mark.parametrize("has_state", [False, True])
def test_sequences_stay_whole(has_state):
    first, second = halves(samples_of(torch.randn(64, 8), starts=range(0, 64, 16)), has_state=has_state)
    assert (first, second) == ([*range(16), *range(32, 48)], [*range(16, 32), *range(48, 64)])


def test_a_rare_branch_is_shared_and_a_lone_sample_is_fitted():
    tags = [frozenset(["forward", "large" if at < 8 else "lone" if at == 99 else "small"]) for at in range(128)]
    first, second = halves(samples_of(torch.randn(128, 16)), tags)
    assert sum(at < 8 for at in first) == sum(at < 8 for at in second) == 4 and 99 in first


def test_a_spread_falls_in_step_with_no_pattern_and_reaches_each_tag():
    samples = samples_of(torch.randn(400, 2))
    tags = [frozenset(["rare" if at == 7 else "usual"]) for at in range(400)]
    numbers = sampling.spread(samples, 40, has_state=False, tags=tags).numbers
    assert 7 in numbers and len(numbers) <= 41 and 10 < sum(number % 2 for number in numbers) < 30


def test_with_state_each_class_has_a_stretch():
    samples = samples_of(torch.randn(90, 2), [at // 30 for at in range(90)], starts=[30, 60])
    assert sampling.spread(samples, 45, has_state=True).numbers == [*range(15), *range(30, 45), *range(60, 75)]


def test_with_state_sequences_are_taken_from_their_starts():
    samples = samples_of(torch.randn(100, 2), [at // 50 for at in range(100)], starts=range(0, 100, 10))
    some = sampling.spread(samples, 4, has_state=True, warm_up=8)
    assert [number % 10 for number in some.numbers] == [*range(10)] * 2 and set(map(int, some.labels)) == {0, 1}

"""Which samples to take where not all can be, and how to halve them. The same samples always give the same choice."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from armc.data.samples import Samples

Tags = frozenset[Hashable]  # what one sample exercises, such as its method and the branches that it takes

_LEAST_STRETCH = 64  # of calls with state. Where each can have that many, more sequences beat longer ones.
_RUNS = 16  # of neighbours, which may be windows of one recording
_LARGEST_GROUP = 1 / 3  # of the samples. A larger one is cut up, or the halves would be unlike each other.
_FEWEST_VALUES, _COMPARED_VALUES = 8, 256  # samples with fewer values lie near each other by chance
_WHOLE_CLASS = 8  # samples. So many alike, and no other with their label, are what that class is like.
_NEAR = 0.1  # of the usual squared distance between two samples


def spread(
    samples: Samples, count: int, *, has_state: bool, tags: Sequence[Tags] | None = None, warm_up: int = 0
) -> Samples:
    """About `count` samples, with each label in its proportion, and more if it takes more to reach each tag.

    With state, a call depends on those before it, so each sequence is taken from its start. Its first `warm_up` calls
    do not count.
    """
    available = len(samples.past(warm_up))
    if count >= available:
        return samples
    tags = tags or method_tags(samples)
    units = samples.sequences if has_state else [range(at, at + 1) for at in range(len(samples))]
    classes = [_class_of(samples, unit[-1]) for unit in units]
    by_class = sorted(range(len(units)), key=classes.__getitem__)
    wanted = max(math.ceil(count * len(units) / available), min(len(units), count // _LEAST_STRETCH))
    picked = [by_class[place] for place in _one_of_each_cell(len(units), wanted)]
    if len(set(classes)) <= count:  # then there is room for the rare ones
        picked += map(classes.index, sorted(set(classes) - {classes[at] for at in picked}))
    stretch = warm_up + math.ceil(count / len(picked))
    chosen = {at for number in picked for at in units[number][:stretch]}
    reached = set[Hashable]().union(*(tags[at] for at in chosen))
    for unit in units:
        for at in unit:
            if not tags[at] <= reached:
                chosen.update(range(unit.start, at + 1))
                reached |= tags[at]
    return samples.select(sorted(chosen))


def _one_of_each_cell(total: int, cells: int) -> list[int]:
    """At random within each, since a fixed stride falls in step with samples that come in a pattern."""
    edges = np.arange(cells + 1) * total // cells
    return list(map(int, np.random.default_rng(0).integers(edges[:-1], edges[1:])))


def method_tags(samples: Samples) -> list[Tags]:
    return [frozenset([method]) for method in samples.methods]


def _class_of(samples: Samples, at: int) -> int:
    label = samples.labels[at]
    is_class = isinstance(label, Tensor) and label.numel() == 1 and not label.is_floating_point()
    return int(label) if is_class else -1


def near_copies(samples: Samples) -> list[list[int]]:
    """Each sample is in one list, with those that hardly differ from it, such as frames of one scene."""
    found = []
    for method in dict.fromkeys(samples.methods):
        numbers = torch.tensor([at for at, own in enumerate(samples.methods) if own == method])
        rows = torch.stack([_some_values(samples[int(at)]) for at in numbers])
        if rows.shape[1] <= _FEWEST_VALUES:
            found += numbers[:, None].tolist()
            continue
        powers = rows.square().sum(1)
        shuffled = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        usual = (shuffled - shuffled.roll(1, 0)).square().sum(1).quantile(0.75)  # of two scenes, half are alike
        is_free = torch.ones(len(rows), dtype=torch.bool)
        for at, row in enumerate(rows):
            if is_free[at]:
                distances = powers + powers[at] - 2 * rows @ row
                # Two quiet samples lie close together without being alike.
                is_near = is_free & (distances <= _NEAR * torch.minimum(usual, powers + powers[at]))
                is_near[at] = True
                found.append(numbers[is_near].tolist())
                is_free &= ~is_near
    class_sizes = Counter(_class_of(samples, at) for at in range(len(samples)))
    lists = []
    for copies in found:
        classes = {_class_of(samples, at) for at in copies}
        if len(classes) == 1 < len(class_sizes) and len(copies) == class_sizes[classes.pop()] >= _WHOLE_CLASS:
            lists += [[at] for at in copies]
        else:
            lists.append(copies)
    return sorted(lists)


def _some_values(sample: Sequence[Tensor]) -> Tensor:
    values = torch.cat([torch.zeros(1), *(tensor.flatten() for tensor in sample)]).double().nan_to_num(0, 0, 0)
    if len(values) <= _COMPARED_VALUES:
        return values
    return values[torch.randint(len(values), (_COMPARED_VALUES,), generator=torch.Generator().manual_seed(0))]


def groups(samples: Samples, *, has_state: bool, tags: Sequence[Tags] | None = None) -> list[list[int]]:
    """Samples that tell much the same, so that one must not judge what was fitted on another."""
    sequences = [list(sequence) for sequence in samples.sequences]
    longest = max(map(len, sequences))
    if has_state and longest > 3 * len(samples) // 4:
        middle = len(samples) // 2
        return [list(range(middle)), list(range(middle, len(samples)))]
    if has_state or 1 < longest <= _LARGEST_GROUP * len(samples):
        return sequences
    return _runs_of_neighbours(samples, tags or method_tags(samples))


def _runs_of_neighbours(samples: Samples, tags: Sequence[Tags]) -> list[list[int]]:
    """Runs are made within each class and each rare branch, so that both halves can have some of it."""
    frequency = Counter(tag for own in tags for tag in own)
    order = {tag: at for at, tag in enumerate(frequency)}
    strata = defaultdict[Hashable, list[list[int]]](list)
    for copies in near_copies(samples):
        is_too_large = len(copies) > _LARGEST_GROUP * len(samples)
        for unit in [[at] for at in copies] if is_too_large else [copies]:
            rarest = min(tags[unit[0]], key=lambda tag: (frequency[tag], order[tag]))
            strata[rarest, _class_of(samples, unit[0])].append(unit)
    runs: list[list[int]] = []
    for units in strata.values():
        length = min(len(samples) // _RUNS, sum(map(len, units)) // 2)
        runs.append(units[0])
        for unit in units[1:]:
            if len(runs[-1]) < length:
                runs[-1] = runs[-1] + unit
            else:
                runs.append(unit)
    return runs


def halve(samples: Samples, *, has_state: bool, tags: Sequence[Tags]) -> tuple[list[int], list[int]]:
    """Whole groups, dealt so that each tag and class is shared evenly. The first half has every tag."""
    traits = [[*tags[at], ("class", _class_of(samples, at))] for at in range(len(samples))]
    totals = Counter(trait for own in traits for trait in own)
    first: list[int] = []
    second: list[int] = []
    lead = Counter[Hashable]()  # of the first half over the second, in samples with each trait
    in_first: set[Hashable] = set()
    for group in groups(samples, has_state=has_state, tags=tags):
        counts = Counter(trait for at in group for trait in traits[at])
        own_tags = set[Hashable]().union(*(tags[at] for at in group))
        imbalance = math.fsum(lead[trait] * count / totals[trait] ** 2 for trait, count in counts.items())
        if imbalance <= 0 or not own_tags <= in_first:
            first += group
            lead.update(counts)
            in_first |= own_tags
        else:
            second += group
            lead.subtract(counts)
    return sorted(first), sorted(second)

"""State that has not settled when calibration ends, and so will outgrow its range on the board."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from armc.core.dag import ordered
from armc.core.words import plural
from armc.data.samples import Sample, Samples
from armc.ir.counters import counting_nodes
from armc.ir.graph import Node
from armc.ir.module import Module
from armc.quantization.observers import Observations
from armc.quantization.planning import Plan

_ROUNDS, _HORIZON = 4, 100  # that are played, and that their trend is followed for
_STEADY = 0.3  # of the last round's growth. Noise and a passing transient soon give less.
_OVERSHOOT = 0.25  # of the calibrated range

End = tuple[Node, int]  # a tensor, and -1 for its least value or 1 for its greatest


def growing_state(plan: Plan, seen: Observations, samples: Samples) -> Iterator[str]:
    names = {
        node: name
        for node, name in _accumulating(plan.module).items()
        if plan.tensors[node].qparams.is_narrow and not plan.tensors[node].refusal
    }
    longest = max(samples.sequences, key=len)
    sequence = samples.select(longest)
    ends = list(itertools.product(names, (-1, 1)))
    found: dict[str, tuple[float, float]] = {}
    for (node, sign), peaks in _growing_peaks(plan.module, sequence, ends).items():
        low, high = min(seen[node].range[0], 0), max(seen[node].range[1], 0)
        if _extrapolated(peaks) > max(sign * low, sign * high) + _OVERSHOOT * (high - low):
            course = sign * peaks[0], sign * peaks[-1]
            found[names[node]] = max(found.get(names[node], course), course, key=lambda each: abs(each[1]))
    for name, (first, last) in list(found.items())[:3]:
        yield (
            f"the state {name} is still growing when calibration ends: it reaches {first:.3g} in "
            f"{plural(len(sequence), 'call')}, and {last:.3g} in {_ROUNDS * len(sequence):,}. It will be clipped: "
            "calibrate on a sequence that lasts until it settles, or until the firmware resets it."
        )


def _accumulating(module: Module) -> Mapping[Node, str]:
    """The floats that a state's growth would clip, each with that state's name.

    An integer state is exact, and so is a counter in float. But what is computed from them has a range.
    """
    counting, names = counting_nodes(module), {}
    for name, uses in module.state_nodes.items():
        for read, write in uses:
            if any(user.op.given_qparams for user in read.users):  # its range came with the model
                continue
            if write.is_float and not _only_shifts(read, write, module):
                names[write] = name
            if read in counting or not read.is_float:
                reached = ordered(
                    [read], inputs_of=lambda node: node.users if node in counting or not node.is_float else ()
                )
                for node in reached:
                    if node.is_float and (node in counting or not any(x.is_float for x in node.inputs)):
                        names.setdefault(node, name)
    return names


def _only_shifts(read: Node, write: Node, module: Module) -> bool:
    """Whether it is a stream's buffer of past frames, whose old values are moved and never computed with."""
    moved = ordered([write], inputs_of=lambda node: node.inputs if node.op.moves_data else ())
    return read in moved and any(method.stream for method in module.methods)


def _growing_peaks(module: Module, sequence: Samples, ends: Sequence[End]) -> dict[End, list[float]]:
    """Plays the sequence again and again. Gives each round's peak, for the ends that grow steadily in all of them.

    A counter has no noise, so it counts however it grows.
    """
    counting = counting_nodes(module)
    peaks: dict[End, list[float]] = {end: [] for end in ends}
    latest = dict.fromkeys(ends, -float("inf"))

    def watch(node: Node, result: Tensor, _: list[Tensor]) -> Tensor:
        for sign in (sign for sign in (-1, 1) if (node, sign) in peaks):
            latest[node, sign] = max(latest[node, sign], float((sign * result).max()))
        return result

    endless: Iterator[Sample] = (sample for _ in range(_ROUNDS) for sample in sequence)
    calls = module.run(endless, watch)
    # A model that counts its calls may run off the end of a cache, which says nothing of its ranges.
    with contextlib.suppress(RuntimeError, IndexError):
        while peaks and sum(1 for _ in itertools.islice(calls, len(sequence))):
            for end, course in list(peaks.items()):
                course.append(latest[end])
                if not _is_steady(course[:2] if end[0] in counting else course):
                    del peaks[end]
            latest = dict.fromkeys(ends, -float("inf"))
    return {end: course for end, course in peaks.items() if len(course) == _ROUNDS}


def _is_steady(peaks: Sequence[float]) -> bool:
    gains = [after - before for before, after in itertools.pairwise(peaks)]
    return all(gain > 0 for gain in gains) and all(b > _STEADY * a for a, b in itertools.pairwise(gains))


def _extrapolated(peaks: Sequence[float]) -> float:
    if not _is_steady(peaks):
        return max(peaks)
    gain = peaks[-1] - peaks[-2]
    decay = min(gain / (peaks[-2] - peaks[-3]), 1)
    return peaks[-1] + gain * sum(decay**later for later in range(1, _HORIZON))

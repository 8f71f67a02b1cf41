"""State that has not settled when calibration ends, and so will outgrow its range on the board."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from torch import Tensor

from armc.data.samples import Sample, Samples
from armc.ir.graph import Node
from armc.ir.module import Module
from armc.quantization.observers import Observations
from armc.quantization.planning import Plan
from armc.report.words import plural

_ROUNDS, _HORIZON = 4, 100  # that are played, and that their trend is followed for
_STEADY = 0.3  # of the last round's growth. Noise and a passing transient soon give less.
_OVERSHOOT = 0.25  # of the calibrated range

End = tuple[Node, int]  # a state's write, and -1 for its least value or 1 for its greatest


def growing_state(plan: Plan, seen: Observations, samples: Samples) -> Iterator[str]:
    names = {
        write: name
        for name, uses in plan.module.state_nodes.items()
        for _, write in uses
        if write.is_float and plan.tensors[write].qparams.is_narrow and not plan.tensors[write].refusal
    }
    longest = max(samples.sequences, key=len)
    sequence, found = samples.select(longest), dict[str, tuple[float, float]]()
    for (write, sign), peaks in _steady_peaks(plan.module, sequence, list(itertools.product(names, (-1, 1)))).items():
        low, high = min(seen[write].range[0], 0), max(seen[write].range[1], 0)
        if _extrapolated(peaks) > max(sign * low, sign * high) + _OVERSHOOT * (high - low):
            course = sign * peaks[0], sign * peaks[-1]
            found[names[write]] = max(found.get(names[write], course), course, key=lambda each: abs(each[1]))
    for name, (first, last) in list(found.items())[:3]:
        yield (
            f"the state {name} is still growing when calibration ends: it reaches {first:.3g} in "
            f"{plural(len(sequence), 'call')}, and {last:.3g} in {_ROUNDS * len(sequence):,}. It will be clipped: "
            "calibrate on a sequence that lasts until it settles, or until the firmware resets it."
        )


def _steady_peaks(module: Module, sequence: Samples, ends: Sequence[End]) -> dict[End, list[float]]:
    """Plays the sequence again and again. Gives each round's peak, for the ends that grow steadily in all of them."""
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
            peaks = {end: later for end, each in peaks.items() if _is_steady(later := [*each, latest[end]])}
            latest = dict.fromkeys(ends, -float("inf"))
    return {end: each for end, each in peaks.items() if len(each) == _ROUNDS}


def _is_steady(peaks: Sequence[float]) -> bool:
    gains = [after - before for before, after in itertools.pairwise(peaks)]
    return all(gain > 0 for gain in gains) and all(b > _STEADY * a for a, b in itertools.pairwise(gains))


def _extrapolated(peaks: Sequence[float]) -> float:
    gain = peaks[-1] - peaks[-2]
    decay = min(gain / (peaks[-2] - peaks[-3]), 1)
    return peaks[-1] + gain * sum(decay**later for later in range(1, _HORIZON))

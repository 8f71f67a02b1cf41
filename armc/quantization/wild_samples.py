"""The few calibration samples that look ordinary, and make the model's inner tensors blow up."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from armc.data.samples import Samples
from armc.ir.graph import Node
from armc.ir.module import Module

_WILD = 16  # times the peak of all the other samples, which are left with four of their eight bits
_MOST = 1 / 5  # of the samples


@dataclass(frozen=True)
class WildSamples:
    numbers: list[int]
    tensor: Node  # where they stand out most
    peak: float
    usual_peak: float


def find_wild_samples(module: Module, samples: Samples) -> WildSamples | None:
    """None with state, where no call can be left out. A loud input may be the very event that the model is for."""
    if module.states:
        return None
    peaks = defaultdict[Node, dict[int, float]](dict)
    number = 0

    def watch(node: Node, result: Tensor, _: list[Tensor]) -> Tensor:
        if node.is_float and node.size:
            peak = float(torch.nan_to_num(result.abs().max(), 0, 0))
            peaks[node][number] = max(peak, peaks[node].get(number, 0))
        return result

    for _ in module.run(samples, watch):
        number += 1
    found = list(filter(None, (_standing_apart(node, own) for node, own in peaks.items())))
    if not found or any(not wild.tensor.inputs for wild in found):
        return None
    return max(found, key=lambda wild: wild.peak / wild.usual_peak)


def _standing_apart(node: Node, peaks: dict[int, float]) -> WildSamples | None:
    ranked = sorted(peaks, key=peaks.__getitem__, reverse=True)
    for count in range(int(len(ranked) * _MOST), 0, -1):
        usual = peaks[ranked[count]]
        if usual and peaks[ranked[count - 1]] > _WILD * usual:
            return WildSamples(sorted(ranked[:count]), node, peaks[ranked[0]], usual)
    return None

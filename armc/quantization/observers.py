"""What calibration keeps of each tensor. Its size does not depend on the number of samples."""

import contextlib
import copy
import math
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from armc.core.errors import ArmcError, first_line
from armc.data.samples import Sample
from armc.ir.graph import Node
from armc.ir.interfaces import keeps_channels_apart
from armc.ir.module import Module
from armc.ops.arithmetic import MASKED
from armc.ops.convolution import Conv
from armc.ops.tables import Table

BINS = 4096
PCM_STEP = 2.0**-15
_DOUBT = 8.0
_STRIDE = 7  # a rough variance will do


class Channels:
    """Of the last axis."""

    def __init__(self, count: int, *, ranges: bool) -> None:
        self.count, self.samples, self.has_ranges = 0, 0, ranges
        self.low, self.high, self.sums, self.squares = torch.zeros(4, count).clone().unbind()
        self.peaks = torch.zeros(2, count, dtype=torch.float64)  # the sum of the samples' peaks, and of their squares

    @property
    def mean(self) -> Tensor:
        return self.sums / max(self.count, 1)

    @property
    def variance(self) -> Tensor:
        return (self.squares / max(self.count, 1) - self.mean**2).clamp(min=0)

    @property
    def witnesses(self) -> Tensor:
        """How many samples its range rests on: all if they peak alike, and one if only one excites it."""
        return (self.peaks[0] ** 2 / self.peaks[1]).nan_to_num(self.samples).float()

    @property
    def doubt(self) -> Tensor:
        """How many times louder it may be in other samples. One that few samples excite may be far louder."""
        return torch.exp(_DOUBT * (1 / self.witnesses - 1 / self.samples))

    def only(self, kept: Tensor) -> "Channels":
        part = copy.copy(self)
        part.low, part.high, part.sums, part.squares = (x[kept] for x in (self.low, self.high, self.sums, self.squares))
        part.peaks = self.peaks[:, kept]
        return part

    def observe(self, tensor: Tensor) -> None:
        rows = tensor.reshape(-1, tensor.shape[-1])
        self.count, self.sums = self.count + len(rows), self.sums + rows.sum(0)
        if self.has_ranges:
            low, high = rows.amin(0), rows.amax(0)
            self.low, self.high = torch.minimum(self.low, low), torch.maximum(self.high, high)
            peak = torch.maximum(-low, high).double()
            self.samples, self.peaks = self.samples + 1, self.peaks + torch.stack([peak, peak**2])
            self.squares = self.squares + rows[::_STRIDE].square().mean(0) * len(rows)


class Observer:
    def __init__(self, *, histogram: bool = False, channels: Channels | None = None) -> None:
        self.low, self.high = math.inf, -math.inf
        self.has_nan = False
        self.is_whole = True  # only inputs are watched for fractions
        self.is_on_pcm_steps, self.has_odd_steps = True, False
        self.unmasked = 0.0  # the largest magnitude among values that are no mask
        self.is_gapped = True  # whether every value that is far below zero is about the same, as a mask's are
        self.counts = np.zeros(BINS) if histogram else None
        self.reach = 0.0  # the histogram spans -reach to reach, a power of two so that its bins merge exactly
        self.samples = 0
        self.log_peaks = np.zeros(3)  # count, sum and sum of squares, over the samples
        self.channels = channels
        self.headroom = 1.0  # above its largest value, where other samples are known to reach further

    @property
    def range(self) -> tuple[float, float]:
        return (self.low, self.high) if self.low <= self.high else (0.0, 0.0)

    @property
    def int8_noise(self) -> float:
        """The standard deviation of the error of rounding to 8 bits over this range."""
        low, high = self.range
        return (high - low) / 255 / math.sqrt(12)

    @property
    def is_finite(self) -> bool:
        return not self.has_nan and all(map(math.isfinite, self.range))

    @property
    def is_pcm(self) -> bool:
        """Whether it holds 16-bit sound."""
        return self.is_on_pcm_steps and self.has_odd_steps and -1 <= self.low < 0 < self.high < 1

    @property
    def spread(self) -> float:
        """How much the peak differs from one sample to the next, relatively."""
        count, total, squares = self.log_peaks
        return math.sqrt(max(squares - total**2 / count, 0) / (count - 1)) if count > 1 else 0.0

    def observe(self, tensor: Tensor) -> None:
        if not tensor.numel() or tensor.is_complex():
            return
        in_memory = tensor.permute(sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis]))
        low, high = map(float, torch.aminmax(in_memory))
        self.samples += 1
        if math.isnan(low):
            self.has_nan = True
            return
        self.low, self.high, peak = min(self.low, low), max(self.high, high), max(-low, high)
        if low > MASKED / 2:
            self.unmasked = max(self.unmasked, peak)
        else:
            masked = in_memory <= MASKED / 2
            self.is_gapped &= float(in_memory[masked].max()) <= max(0.9 * low, -1e8)
            self.unmasked = max(self.unmasked, float(in_memory.masked_fill(masked, 0).abs().max()))
        self.is_on_pcm_steps = self.is_on_pcm_steps and peak <= 1 and not (in_memory / PCM_STEP).frac().any()
        if self.is_on_pcm_steps and not self.has_odd_steps:
            self.has_odd_steps = bool((in_memory / PCM_STEP % 2).any())
        if self.channels:
            self.channels.observe(tensor)
        if 1e-30 < peak < 1e30 and self.counts is not None:
            self.log_peaks += (1, math.log(peak), math.log(peak) ** 2)
            self._widen(2.0 ** math.ceil(math.log2(peak)))
            self.counts += _histogram(in_memory.numpy(), self.reach)

    def _widen(self, reach: float) -> None:
        assert self.counts is not None
        if self.reach and reach > self.reach:
            merged = self.counts.reshape(-1, int(min(reach / self.reach, BINS // 2))).sum(1)
            self.counts = np.pad(merged, (BINS - len(merged)) // 2)
        self.reach = max(self.reach, reach)

    def distribution(self) -> tuple[np.ndarray, np.ndarray]:
        """Values and how often each was seen."""
        if self.counts is None or not self.reach or max(-self.low, self.high) > self.reach:
            return np.array(self.range), np.ones(2)
        filled = np.flatnonzero(self.counts)
        centres = (filled + 0.5 - BINS / 2) * (2 * self.reach / BINS)
        return centres.clip(self.low, self.high), self.counts[filled]


def _histogram(values: np.ndarray, reach: float) -> np.ndarray:
    """From -reach to reach. `torch.histc` gives the same, but takes three times as long."""
    places = values.ravel() + reach
    places *= BINS / 2 / reach
    bins = np.minimum(places.astype(np.int16), BINS - 1)
    return torch.bincount(torch.from_numpy(bins), minlength=BINS).numpy()


Observations = Mapping[Node, Observer]


def observe(
    module: Module,
    samples: Iterable[Sample],
    with_histogram: Collection[Node] = (),
    by_channel: Collection[Node] = (),
    known: Mapping[str, Observer] | None = None,
) -> Observations:
    """`known` holds, by their names, what was seen before of tensors that have not changed."""
    known = known or {}
    observers = {node: known[node.name] for node in module.nodes() if node.name in known}
    for node in (node for node in module.nodes() if node.name not in known):
        feeds_layer = any(isinstance(user.op, Conv) for user in node.users)
        histogram = node.is_float and node in with_histogram and not node.is_constant
        has_ranges = node in by_channel or (isinstance(node.op, Table) and any(map(keeps_channels_apart, node.users)))
        channels = Channels(node.shape[-1], ranges=has_ranges) if feeds_layer or node in by_channel else None
        observers[node] = Observer(histogram=histogram, channels=channels)
        if node.is_constant:
            observers[node].observe(node.example)

    def watch(node: Node, result: Tensor, _: list[Tensor]) -> Tensor:
        if node.name in known:
            return result
        observers[node].observe(result)
        if not node.inputs and node.is_float:
            observers[node].is_whole &= torch.equal(result, result.round())
        return result

    with running("calibration"):
        for _ in module.run(samples, watch):
            pass
    return observers


@contextlib.contextmanager
def running(kind: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError) as error:
        raise ArmcError(f"the model fails on a {kind} sample: {first_line(error)}") from error

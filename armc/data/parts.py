"""One pooled ratio hides too much. This finds the samples and channels of an output that fare worst."""

import statistics

import torch
from torch import Tensor

from armc.data.folders import and_more
from armc.data.scores import Error, class_axis, decibels
from armc.facts.accuracy import POOR_DB

RUINED_DB = 10
_HIDDEN_DB = 6  # by which the pooled figure must flatter the median sample to mislead
_MIN_VALUES = 8  # for a spread that means something
_FEW_CHANNELS = 8
_FLOAT_NOISE = 1e-5
_MANY_CHANNELS, _EMPTY = 32, 2**-13  # as in a spectrum, whose bins past a low-pass filter hold nothing of use
_DROWNED = 12  # times smaller than the largest channel, with which it shares a scale
_PROBABILITY_ERROR = 0.03  # a rare class is lost in the first steps of 0..1, and nobody minds


class Channels:
    """Sums over all but one axis of a tensor."""

    def __init__(self, axis: int, size: int) -> None:
        self.axis, self.count = axis, 0
        self.sums, self.squares, self.zeros = torch.zeros(3, size, dtype=torch.float64)
        self.low, self.high = torch.full((size,), torch.inf).double(), torch.full((size,), -torch.inf).double()

    def rows(self, tensor: Tensor) -> Tensor:
        return tensor.double().movedim(self.axis, -1).reshape(-1, len(self.sums))

    def add(self, tensor: Tensor) -> None:
        rows = self.rows(tensor)
        self.count, self.zeros = self.count + len(rows), self.zeros + (rows == 0).sum(0)
        self.sums, self.squares = self.sums + rows.sum(0), self.squares + rows.square().sum(0)
        self.low, self.high = self.low.minimum(rows.amin(0)), self.high.maximum(rows.amax(0))

    @property
    def mean(self) -> Tensor:
        return self.sums / self.count

    @property
    def variance(self) -> Tensor:
        return (self.squares / self.count - self.mean**2).clamp(min=0)

    @property
    def pooled_variance(self) -> Tensor:
        return self.variance.mean() + self.mean.var(correction=0)

    @property
    def varies(self) -> bool:
        return self.count * len(self.sums) >= _MIN_VALUES and bool(
            self.pooled_variance.sqrt() > _FLOAT_NOISE * self.mean.abs().max()
        )

    @property
    def are_probabilities(self) -> Tensor:
        return (self.low >= 0) & (self.high <= 1)

    @property
    def drowned(self) -> Tensor:
        """Those that vary, on a far smaller scale than another's. A logit that happens to lie near zero is none."""
        spread, level = self.variance.sqrt(), (self.squares / self.count).sqrt()
        varies = (spread > _FLOAT_NOISE * level) & (self.zeros < self.count / 2) & (self.count >= _MIN_VALUES)
        is_faint, has_giant = spread * _DROWNED < spread.max(), level.median() * _DROWNED < level.max()
        if len(level) > _MANY_CHANNELS:
            peaks = torch.maximum(-self.low, self.high)
            varies &= peaks > _EMPTY * peaks.max()
        if len(level) > _FEW_CHANNELS:
            return varies & (has_giant | (is_faint & (level * _DROWNED < level.max())))
        # Each of a few is likely a quantity of its own, which its own offset may drown too.
        return varies & (has_giant | is_faint | (spread * _DROWNED**2 < level.max()))


class _ChannelErrors(Channels):
    def __init__(self, axis: int, size: int) -> None:
        super().__init__(axis, size)
        self.noise, self.largest = torch.zeros(2, size, dtype=torch.float64)

    def add_error(self, error: Tensor) -> None:
        rows = self.rows(error)
        self.noise, self.largest = self.noise + rows.square().sum(0), self.largest.maximum(rows.amax(0))

    def ruin(self) -> str | None:
        ratios = self.variance * self.count / self.noise
        harmless = self.are_probabilities & ((self.largest < _PROBABILITY_ERROR) | self.are_probabilities.all())
        ruined = self.drowned & (ratios < 10 ** (RUINED_DB / 10)) & ~harmless
        if not ruined.any():
            return None
        worst, largest = int(ratios.masked_fill(~ruined, torch.inf).argmin()), int(self.squares.argmax())
        others = and_more(int(ruined.sum()) - 1)
        return (
            f"channel {worst} of axis {self.axis}{others} ruined, at {decibels(float(ratios[worst]), 1):.1f} dB about "
            f"its mean: it spans {self.span(worst)}, and channel {largest} spans {self.span(largest)}"
        )

    def span(self, channel: int) -> str:
        return f"{self.low[channel]:.4g} to {self.high[channel]:.4g}"


def channel_axes(shape: tuple[int, ...], first: int | None = None) -> list[int]:
    """Where a tensor may have its channels, the likeliest first."""
    axes = (class_axis(shape) if first is None else first, 1, len(shape) - 1)
    return list(dict.fromkeys(axis for axis in axes if axis is not None and 0 <= axis < len(shape) and shape[axis] > 1))


class Parts(Error):
    """The error of one output, by sample and by channel too."""

    def __init__(self, class_axis: int | None = None) -> None:
        super().__init__(class_axis)
        self.samples: list[tuple[float, float]] = []  # the signal and the noise of each
        self.channels: list[_ChannelErrors] = []
        self.whole, self.is_float = Channels(0, 1), True

    def add(self, expected: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        signal, error = super().add(expected, actual)
        self.is_float = expected.is_floating_point()
        if not self.samples and self.is_float:
            axes = channel_axes(signal.shape, self.class_axis)
            self.channels = [_ChannelErrors(axis, signal.shape[axis]) for axis in axes]
        self.samples.append((float(signal.square().sum()), float(error.square().sum())))
        if signal.numel():
            self.whole.add(signal.flatten())
            for channels in self.channels:
                channels.add(signal)
                channels.add_error(error)
        return signal, error

    @property
    def centred_snr_db(self) -> float | None:
        """With the mean taken out. An output that never varies has none."""
        if self.whole.count < 2 or self.whole.low == self.whole.high:
            return None
        return decibels(float(self.whole.variance) * self.whole.count, self.noise)

    @property
    def median_sample_snr_db(self) -> float | None:
        ratios = [decibels(signal, noise) for signal, noise in self.samples if signal]
        return statistics.median_low(ratios) if ratios else None

    @property
    def worst_sample(self) -> tuple[float, int] | None:
        return min(((decibels(*each), at) for at, each in enumerate(self.samples) if each[0]), default=None)

    @property
    def worst_channel(self) -> tuple[float, int] | None:
        if not self.channels:
            return None
        powers = zip(self.channels[0].squares.tolist(), self.channels[0].noise.tolist(), strict=True)
        return min(((decibels(*pair), at) for at, pair in enumerate(powers) if pair[0]), default=None)

    def ruin(self, numbers: list[int]) -> str | None:
        """What is ruined, as the end of a sentence that begins "The output has". `numbers` are the samples' own."""
        if not self.is_float or not self.whole.count or not self.noise:
            return None
        centred = self.centred_snr_db
        if centred is not None and centred < RUINED_DB and self.whole.varies:
            span = f"{float(self.whole.low):.6g} to {float(self.whole.high):.6g}"
            return f"its variation ruined, at {centred:.1f} dB about its mean: it spans only {span}"
        # A doubtful sample may tip over, which agreement and top-1 show. Small scores are no probabilities.
        if self.whole.are_probabilities and (self.whole.high > 0.5 or self.class_axis is not None):
            return None
        return self._ruined_samples(numbers) or next(filter(None, (each.ruin() for each in self.channels)), None)

    def _ruined_samples(self, numbers: list[int]) -> str | None:
        median = self.median_sample_snr_db
        if median is None:
            return None
        if median < min(POOR_DB, self.snr_db - _HIDDEN_DB):
            largest = numbers[self.samples.index(max(self.samples))]
            state = "ruined" if median < RUINED_DB else "poor"
            return f"most samples {state}, at {median:.1f} dB or less: large ones, such as {largest}, set the figure"
        # A small sample has a low ratio and no more error than the others.
        usual = statistics.median_low(signal for signal, _ in self.samples if signal)
        wrong = [at for at, (signal, noise) in enumerate(self.samples) if noise > max(signal, usual) / 2]
        if not wrong:
            return None
        others = and_more(len(wrong) - 1)
        return f"sample {numbers[wrong[0]]}{others} ruined, at {decibels(*self.samples[wrong[0]]):.1f} dB"

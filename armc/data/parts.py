"""One pooled ratio hides too much. This finds the samples and channels of an output that fare worst."""

import statistics

import torch
from torch import Tensor

from armc.data.scores import Error, class_axis, decibels

RUINED_DB = 10
_MIN_VALUES = 8  # for a spread that means something
_FEW_CHANNELS = 8
_FLOAT_NOISE = 1e-5
_DROWNED = 12  # times fainter than the loudest channel, with which it shares a grid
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
        worst, loudest = int(ratios.masked_fill(~ruined, torch.inf).argmin()), int(self.squares.argmax())
        others = f" and {int(ruined.sum()) - 1} more" * (int(ruined.sum()) > 1)
        return (
            f"channel {worst} of axis {self.axis}{others} ruined, at {decibels(float(ratios[worst]), 1):.1f} dB about "
            f"its mean: it spans {self.span(worst)}, and channel {loudest} spans {self.span(loudest)}"
        )

    def span(self, channel: int) -> str:
        return f"{self.low[channel]:.4g} to {self.high[channel]:.4g}"


def channel_axes(shape: tuple[int, ...], first: int | None = None) -> list[int]:
    """Where a tensor may have its channels, the likeliest first."""
    axes = (class_axis(shape) if first is None else first, 1, len(shape) - 1)
    return list(dict.fromkeys(axis for axis in axes if axis is not None and 0 <= axis < len(shape) and shape[axis] > 1))


class Parts(Error):
    """The error of one output, by sample and by channel too."""

    def __init__(self, axis: int | None = None) -> None:
        super().__init__(axis)
        self.samples: list[tuple[float, float]] = []  # the signal and the noise of each
        self.channels: list[_ChannelErrors] = []
        self.whole, self.is_float = Channels(0, 1), True

    def add(self, expected: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
        signal, error = super().add(expected, actual)
        self.is_float = expected.is_floating_point()
        if not self.samples and self.is_float:
            self.channels = [_ChannelErrors(at, signal.shape[at]) for at in channel_axes(signal.shape, self.axis)]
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
    def worst_sample(self) -> tuple[float, int] | None:
        return min(((decibels(*each), at) for at, each in enumerate(self.samples) if each[0]), default=None)

    @property
    def worst_channel(self) -> tuple[float, int] | None:
        pairs = (zip(each.squares.tolist(), each.noise.tolist(), strict=True) for each in self.channels[:1])
        return min(((decibels(*pair), at) for each in pairs for at, pair in enumerate(each) if pair[0]), default=None)

    def ruin(self, numbers: list[int]) -> str | None:
        """What is ruined, as the end of a sentence that begins "The output has". `numbers` are the samples' own."""
        if not self.is_float or not self.whole.count or not self.noise:
            return None
        centred = self.centred_snr_db
        if centred is not None and centred < RUINED_DB and self.whole.varies:
            span = f"{float(self.whole.low):.6g} to {float(self.whole.high):.6g}"
            return f"its variation ruined, at {centred:.1f} dB about its mean: it spans only {span}"
        if self.whole.are_probabilities:  # a doubtful sample may tip over, which agreement and top-1 show
            return None
        return self._ruined_samples(numbers) or next(filter(None, (each.ruin() for each in self.channels)), None)

    def _ruined_samples(self, numbers: list[int]) -> str | None:
        ratios = [(decibels(*each), number) for each, number in zip(self.samples, numbers, strict=False) if each[0]]
        if not ratios:
            return None
        if (median := statistics.median_low(ratio for ratio, _ in ratios)) < RUINED_DB:
            loudest = numbers[self.samples.index(max(self.samples))]
            return f"most samples ruined, at {median:.1f} dB or less: the figure is that of the loudest, {loudest}"
        # A quiet sample has a low ratio and no more error than the others.
        usual = statistics.median_low(signal for signal, _ in self.samples if signal)
        wrong = [at for at, (signal, noise) in enumerate(self.samples) if noise > max(signal, usual) / 2]
        if not wrong:
            return None
        others = f" and {len(wrong) - 1} more" * (len(wrong) > 1)
        return f"sample {numbers[wrong[0]]}{others} ruined, at {decibels(*self.samples[wrong[0]]):.1f} dB"

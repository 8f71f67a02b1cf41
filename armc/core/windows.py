"""Exact integer arithmetic over sliding windows of channels-last arrays, whose last three axes are the picture."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

Pair = Sequence[int]  # down, across


def padded(x: np.ndarray, pad: Sequence[int], value: int = 0) -> np.ndarray:
    """`pad` is top, bottom, left and right."""
    ends = [*[(0, 0)] * (x.ndim - 3), pad[:2], pad[2:], (0, 0)]
    return np.pad(x, ends, constant_values=value) if any(pad) else x


def windows(x: np.ndarray, taps: Pair, stride: Pair, dilation: Pair = (1, 1)) -> np.ndarray:
    """A view with two more axes at its end, for the rows and columns of each window."""
    reach = [(count - 1) * step + 1 for count, step in zip(taps, dilation, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(x, reach, (-3, -2))  # type: ignore[call-overload]
    return np.asarray(view[..., :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]])


def _taps(view: np.ndarray) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    return ((at, view[(..., *at)]) for at in itertools.product(range(view.shape[-2]), range(view.shape[-1])))


def pooled(x: np.ndarray, how: np.ufunc, taps: Pair, stride: Pair) -> np.ndarray:
    """`how` is np.add, np.maximum or np.minimum, all of which may take the rows first and then the columns."""
    for axis_taps, axis_stride in (((taps[0], 1), (stride[0], 1)), ((1, taps[1]), (1, stride[1]))):
        if axis_taps == axis_stride == (1, 1):
            continue
        first, *others = (tap for _, tap in _taps(windows(x, axis_taps, axis_stride)))
        x = first.copy()
        for tap in others:
            how(x, tap, out=x)
    return x


def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Doubles hold such sums exactly, and NumPy multiplies them far faster than integers."""
    return np.asarray(left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64)


def convolved(x: np.ndarray, weight: np.ndarray, stride: Pair, dilation: Pair) -> np.ndarray:
    """`weight` is [out, height, width, in]. A row of taps at a time is one matrix product."""
    view = windows(x.astype(np.float64), weight.shape[1:3], stride, dilation)
    rows = (
        view[..., row, :].swapaxes(-1, -2).reshape(-1, weight[0, 0].size)
        @ weight[:, row].astype(np.float64).reshape(len(weight), -1).T
        for row in range(weight.shape[1])
    )
    return sum(rows, next(rows)).astype(np.int64).reshape(*view.shape[:-3], len(weight))


def convolved_by_channel(x: np.ndarray, weight: np.ndarray, stride: Pair, dilation: Pair) -> np.ndarray:
    """`weight` is [height, width, channels]."""
    is_small = weight[..., 0].size <= 128  # then sums of 16-bit by 9-bit products fit int32, which is quicker
    view = windows(x.astype(np.int32 if is_small else np.int64), weight.shape[:2], stride, dilation)
    weight, sums = weight.astype(view.dtype), np.zeros(view.shape[:-2], view.dtype)
    for at, tap in _taps(view):
        sums += tap * weight[at]
    return sums.astype(np.int64)


def resized(x: np.ndarray, axis: int, count: int, ratio: Pair, offset: int, *, nearest: bool) -> np.ndarray:
    """One axis of TOSA's RESIZE by up / down. Unless `nearest`, the results are `up` times too large."""
    up, down = ratio
    place, part = np.divmod(np.arange(count) * down + offset, up)
    before, after = (np.clip(at, 0, x.shape[axis] - 1) for at in (place, place + 1))
    if nearest:
        return x.take(np.where(2 * part >= up, after, before), axis)
    part = part.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return np.asarray(x.take(before, axis) * (up - part) + x.take(after, axis) * part)

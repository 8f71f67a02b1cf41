"""The range to quantize: the one with the least expected error on samples that calibration did not see."""

from collections.abc import Callable, Sequence

import numpy as np

from armc.quantization.observers import Observer

Response = Callable[[np.ndarray], np.ndarray]

# Each observed value also stands for itself in a somewhat louder and a somewhat quieter sample.
_GAINS, _SHARES = np.array([-1.0, 0.0, 1.0, 2.0]), np.array([0.3, 0.4, 0.25, 0.05])
_MAX_SPREAD = 0.25
# Clipping harms more than its squared error says: the rare large values are often the ones that matter.
_CLIPPING_WEIGHT = 1.25
_CANDIDATES = 48


def observed_range(observed: Sequence[Observer]) -> tuple[float, float]:
    lows, highs = zip(*(each.range for each in observed), strict=True)
    return min(lows), max(highs)


def best_range(
    observed: Sequence[Observer],
    limits: tuple[float, float],
    response: Response | None = None,
    *,
    may_clip: bool = True,
) -> tuple[float, float]:
    """For 255 steps. `response` is the function that alone reads the tensor, if any: the error counts after it."""
    low, high = observed_range(observed)
    if any(each.counts is None for each in observed) or max(-low, high) > 1e30:
        return low, high
    points, weights = _smoothed(observed)
    points = points.clip(*limits)
    effects = points if response is None else response(points)
    if not np.all(np.isfinite(effects)) or points[0] == points[-1]:
        return low, high

    if not may_clip:
        return float(points[0]), float(points[-1])
    step = (points[-1] - points[0]) / 255
    slopes = (
        1.0
        if response is None
        else (response((points + step / 2).clip(max=points[-1])) - response((points - step / 2).clip(min=points[0])))
        / step
    )
    # Zero is always exact, so the zeros that a ReLU leaves are not rounded.
    rounding = np.cumsum(weights * np.square(slopes) * (np.abs(points) > step / 4))
    sums = [np.cumsum(weights * effects**power) for power in (0, 1, 2)]
    fractions = np.linspace(0.02, 1, _CANDIDATES) ** 0.75
    below = np.searchsorted(points, min(points[0], 0) * fractions, "right").clip(1) - 1
    above = np.searchsorted(points, max(points[-1], 0) * fractions).clip(max=len(points) - 1)

    def clipping(at: np.ndarray, parts: list[np.ndarray]) -> np.ndarray:
        return np.asarray(parts[2] - 2 * effects[at] * parts[1] + effects[at] ** 2 * parts[0]).clip(0)

    clipped = np.add.outer(clipping(below, [s[below] for s in sums]), clipping(above, [s[-1] - s[above] for s in sums]))
    spans = np.add.outer(-points[below].clip(max=0), points[above].clip(0))
    inside = np.add.outer(-rounding[below], rounding[above]).clip(0) + rounding[-1] * 1e-3
    errors = _CLIPPING_WEIGHT * clipped + inside * (spans / 255) ** 2 / 12
    first, last = np.unravel_index(np.argmin(errors), errors.shape)
    best = float(points[below[first]]), float(points[above[last]])
    # With no slope to go by, as for a step function, nothing is known about the error.
    return best if rounding[-1] > 0 else (low, high)


def _smoothed(observed: Sequence[Observer]) -> tuple[np.ndarray, np.ndarray]:
    points, weights = [], []
    for each in observed:
        values, counts = each.distribution()
        width = min(each.spread, _MAX_SPREAD) * max(each.samples * len(observed), 1) ** -0.2
        points += [np.outer(np.exp(_GAINS * width), values).ravel(), np.array(each.range)]
        weights += [np.outer(_SHARES, counts).ravel(), np.full(2, 0.5)]
    flat = np.concatenate(points)
    order = np.argsort(flat, kind="stable")
    return flat[order], np.concatenate(weights)[order]


def sloping_part(response: Response, low: float, high: float, headroom: float) -> tuple[float, float]:
    """The range with some headroom, but without the ends on which a function no longer changes, to 16 bits."""
    tolerance = float(np.ptp(response(np.linspace(low, high, 4097)))) * 2**-16
    low, high = min(low, 0) * headroom, max(high, 0) * headroom
    first, last = low, high
    for _ in range(2):  # the slope of a very wide range lies between a few points, and is then looked at closely
        first, last = _without_flat_ends(response, first, last, tolerance)
    # A step must lie well inside, or rounding the scale could leave no value beyond it.
    margin = max(max(-first, last) / 64, (high - low) / 2**14)
    return max(first - margin, low), min(last + margin, high)


def _without_flat_ends(response: Response, low: float, high: float, tolerance: float) -> tuple[float, float]:
    points = np.linspace(low, high, 4097)
    values = response(points)
    if not np.all(np.isfinite(values)) or not tolerance < np.inf:
        return low, high
    first, last = (np.flatnonzero(np.abs(values - end) > tolerance) for end in (values[0], values[-1]))
    return (float(points[first[0] - 1]), float(points[last[-1] + 1])) if len(first) and len(last) else (low, high)

"""What the transforms and spectrograms give, to the bit, in NumPy. `spectrum_routines.py` has the same steps in C."""

import math
from collections.abc import Callable

import numpy as np

from armc.codegen.spectrum_layers import (
    COS_72,
    COS_144,
    DROPPED_BITS,
    KNOTS_PER_OCTAVE,
    LEVEL_FRACTION_BITS,
    LOGARITHMS,
    ROOTS,
    SIN_72,
    SIN_144,
    SUM_BITS,
    Levels,
    Spectrogram,
    Transform,
    is_packed,
    radices,
)

Complex = tuple[np.ndarray, np.ndarray]  # with a row for each frame


def transform(layer: Transform, x: np.ndarray) -> np.ndarray:
    parts, exponents = _bins(layer, x)
    kept = np.concatenate(parts[: 2 if layer.has_imaginary_parts else 1], 1)
    return _real(kept, layer.gain, exponents).reshape(-1)


def spectrogram(layer: Spectrogram, x: np.ndarray) -> np.ndarray:
    (real, imag), exponents = _bins(layer, x)
    values = (real >> DROPPED_BITS) ** 2 + (imag >> DROPPED_BITS) ** 2
    if layer.is_magnitude:
        values = _root(values)
    weights = np.split(layer.weights.astype(np.int64), np.cumsum(layer.bands[:-1, 1]))
    sums = [values[:, first : first + len(own)] @ own for first, own in zip(layer.bands[:, 0], weights, strict=True)]
    mantissas, pairs = _normalized(np.stack(sums, 1))
    exponents = 2 * pairs + layer.degree * exponents
    if layer.levels is None:
        return _real(mantissas >> 1, layer.unit, exponents + 1).reshape(-1)
    logarithms = _between(LOGARITHMS, mantissas) + (exponents + 30) * 2**16 + layer.level_offset
    return _level(layer.levels, np.where(mantissas > 0, logarithms, 0)).reshape(-1)


def _bins(layer: Transform | Spectrogram, x: np.ndarray) -> tuple[Complex, np.ndarray]:
    """And the exponent of each frame."""
    framing = layer.framing
    signals = np.asarray(x, framing.dtype).reshape(framing.signals, framing.length)
    frames = np.lib.stride_tricks.sliding_window_view(signals, framing.span, 1)[:, :: framing.hop]
    frames, window = frames.reshape(-1, framing.span), np.resize(framing.window.astype(np.int64), framing.span)
    load = _load_codes if framing.dtype == "int16" else _load_floats
    samples, exponents = load(frames, window, framing.sample_bits)
    real, imag = np.split(samples, 2, 1) if framing.is_complex else (samples, np.zeros_like(samples))
    real, imag = (np.pad(part, ((0, 0), (0, framing.points - part.shape[1]))) for part in (real, imag))
    if is_packed(layer):
        real, imag = _unpack(_fft((real[:, ::2], real[:, 1::2]), framing.twiddles), framing.twiddles)
        exponents = exponents - 1
    elif isinstance(layer, Transform) and layer.is_inverse:
        imag, real = _fft((imag, real), framing.twiddles)
    else:
        real, imag = _fft((real, imag), framing.twiddles)
    return (real[:, : layer.bins], imag[:, : layer.bins]), exponents


def _bit_length(values: np.ndarray) -> np.ndarray:
    return np.searchsorted(2 ** np.arange(63), values, side="right")


def _load_codes(frames: np.ndarray, window: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    codes = frames.astype(np.int64)
    peaks = np.bitwise_or.reduce(codes ^ (codes >> 15), 1, keepdims=True)
    shifts = np.maximum(_bit_length(peaks | 1) + 15 - bits, 0)
    return (codes * window) >> shifts, shifts


def _load_floats(frames: np.ndarray, window: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    raw = np.ascontiguousarray(frames).view(np.uint32).astype(np.int64)
    exponents = raw >> 23 & 0xFF
    largest = exponents.max(1, keepdims=True)
    sizes = np.where(exponents > 0, ((raw & 0x7FFFFF | 0x800000) << 6) >> np.minimum(largest - exponents, 31), 0)
    products = _times(np.where(raw >> 31, -sizes, sizes), window)
    return products >> (SUM_BITS - bits), largest - 140 + SUM_BITS - bits


def _times(x: np.ndarray, factor: np.ndarray | int) -> np.ndarray:
    return np.asarray(x * factor >> 16)


def _turned(z: Complex, twiddles: np.ndarray) -> Complex:
    (real, imag), cosine, sine = z, twiddles[..., 0], twiddles[..., 1]
    return -2 * (_times(real, cosine) + _times(imag, sine)), 2 * (_times(real, sine) - _times(imag, cosine))


def _fft(z: Complex, twiddles: np.ndarray) -> Complex:
    rows, size = z[0].shape
    done = 1
    for radix in radices(size):
        real, imag = (part.reshape(rows, radix, -1, done) for part in z)
        terms = [(real[:, q], imag[:, q]) for q in range(radix)]
        results = _butterflies(terms, twiddles[:: len(twiddles) // (done * radix)], done)
        real, imag = (np.stack(parts, 2).reshape(rows, size) for parts in zip(*results, strict=True))
        z, done = (real, imag), done * radix
    return z


def _butterflies(terms: list[Complex], twiddles: np.ndarray, done: int) -> list[Complex]:
    radix, places = len(terms), np.arange(done)
    if radix not in _BUTTERFLIES:
        return _any_radix(terms, twiddles, done)
    turned = (_turned(terms[q], twiddles[q * places]) for q in range(1, radix))
    return _BUTTERFLIES[radix](terms[0], *turned)


def _any_radix(terms: list[Complex], twiddles: np.ndarray, done: int) -> list[Complex]:
    real, imag = (np.stack(parts[1:], -1) for parts in zip(*terms, strict=True))
    results = []
    for result in range(len(terms)):
        angles = np.outer(np.arange(done) + done * result, np.arange(1, len(terms))) % len(twiddles)
        turned = _turned((real, imag), twiddles[angles])
        results.append((terms[0][0] + turned[0].sum(-1), terms[0][1] + turned[1].sum(-1)))
    return results


def _radix_2(a: Complex, b: Complex) -> list[Complex]:
    return [(a[0] + b[0], a[1] + b[1]), (a[0] - b[0], a[1] - b[1])]


def _radix_4(a: Complex, b: Complex, c: Complex, d: Complex) -> list[Complex]:
    (outer_sum, outer_gap), (inner_sum, inner_gap) = _radix_2(a, c), _radix_2(b, d)
    first, third = _radix_2(outer_sum, inner_sum)
    second, fourth = _radix_2(outer_gap, (inner_gap[1], -inner_gap[0]))
    return [first, second, third, fourth]


def _radix_5(a: Complex, b: Complex, c: Complex, d: Complex, e: Complex) -> list[Complex]:
    (outer_sum, outer_gap), (inner_sum, inner_gap) = _radix_2(b, e), _radix_2(c, d)

    def mixed(x: Complex, of_x: int, y: Complex, of_y: int) -> Complex:
        real, imag = (2 * (_times(x[part], of_x) + _times(y[part], of_y)) for part in (0, 1))
        return real, imag

    def pair(even: Complex, odd: Complex) -> list[Complex]:
        return _radix_2((a[0] + even[0], a[1] + even[1]), (odd[1], -odd[0]))

    second, fifth = pair(mixed(outer_sum, COS_72, inner_sum, COS_144), mixed(outer_gap, SIN_72, inner_gap, SIN_144))
    third, fourth = pair(mixed(outer_sum, COS_144, inner_sum, COS_72), mixed(outer_gap, SIN_144, inner_gap, -SIN_72))
    first = (a[0] + outer_sum[0] + inner_sum[0], a[1] + outer_sum[1] + inner_sum[1])
    return [first, second, third, fourth, fifth]


_BUTTERFLIES: dict[int, Callable[..., list[Complex]]] = {2: _radix_2, 4: _radix_4, 5: _radix_5}


def _unpack(z: Complex, twiddles: np.ndarray) -> Complex:
    size = z[0].shape[1]
    low = np.arange(size // 2 + 1)
    (zr, yr), (zi, yi) = ((part[:, low], part[:, -low]) for part in z)
    odd_real, odd_imag = _turned((zi + yi, yr - zr), twiddles[low])
    real, imag = np.zeros((2, len(zr), size + 1), np.int64)
    real[:, size - low], imag[:, size - low] = zr + yr - odd_real, odd_imag - (zi - yi)
    real[:, low], imag[:, low] = zr + yr + odd_real, zi - yi + odd_imag
    return real, imag


def _normalized(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each is its mantissa, from 2**30 to 2**32 or else 0, times 4 to the power of the other result."""
    pairs = (_bit_length(values) - 31) >> 1
    return np.where(pairs < 0, values << np.maximum(-2 * pairs, 0), values >> np.maximum(2 * pairs, 0)), pairs


def _between(table: np.ndarray, mantissas: np.ndarray) -> np.ndarray:
    at = np.maximum((mantissas >> 26) - 16, 0)
    return np.asarray(table[at] + ((table[at + 1] - table[at]) * (mantissas >> 10 & 0xFFFF) >> 16))


def _root(powers: np.ndarray) -> np.ndarray:
    mantissas, pairs = _normalized(powers)
    return np.where(powers > 0, (_between(ROOTS, mantissas) << 13) >> np.maximum(8 - pairs, 0), 0)


def _real(values: np.ndarray, gain: float, exponents: np.ndarray) -> np.ndarray:
    fraction, octaves = math.frexp(gain)
    powers = (np.clip(exponents + octaves + 127, 0, 254) << 23).astype(np.uint32).view(np.float32)
    with np.errstate(over="ignore"):
        return np.asarray(values.astype(np.float32) * np.float32(fraction) * powers)


def _level(levels: Levels, logarithms: np.ndarray) -> np.ndarray:
    knots = levels.knots.astype(np.int64)
    places = np.clip(logarithms * KNOTS_PER_OCTAVE >> 8, 0, (len(knots) - 1) * 256 - 1)
    at = places >> 8
    values = knots[at] + ((knots[at + 1] - knots[at]) * (places & 255) >> 8)
    if levels.dtype == "float32":
        return np.asarray(values.astype(np.float32) * np.float32(levels.scale))
    return np.asarray((values + 2 ** (LEVEL_FRACTION_BITS - 1)) >> LEVEL_FRACTION_BITS, levels.dtype)

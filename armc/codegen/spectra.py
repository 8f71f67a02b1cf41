"""Kernels for Fourier transforms and spectrograms: for each frame, a list of calls to `spectrum_routines.py`."""

import math

import numpy as np

from armc.codegen import spectrum_routines as routines
from armc.codegen.assembly import Family
from armc.codegen.families import Thumb
from armc.codegen.routines import CODES_IN, CODES_OUT, Constant, Cost, Kernel, Loops, Routine
from armc.codegen.spectrum_layers import (
    LEVEL_FRACTION_BITS,
    LOGARITHMS,
    ROOTS,
    Spectrogram,
    Transform,
    is_packed,
    radices,
)

# Instructions for each item of work, as GCC builds it at -O2: on Armv6-M with no FPU, and on Armv7E-M or later.
_INSTRUCTIONS = {
    "zero": (4, 3),
    "code": (16, 13),
    "float": (40, 26),
    "radix_2": (68, 30),
    "radix_4": (215, 88),
    "radix_5": (420, 170),
    "any_radix": (25, 16),
    "term": (64, 22),
    "unpack": (70, 33),
    "power": (115, 10),
    "root": (60, 30),
    "weight": (24, 8),
    "band": (130, 70),
    "to_float": (230, 5),
}
_STAGES = {2: routines.RADIX_2, 4: routines.RADIX_4, 5: routines.RADIX_5}


class _Writer(Loops):
    def __init__(self, layer: Transform | Spectrogram, family: Family) -> None:
        super().__init__()
        self.layer, self.framing, self.family = layer, layer.framing, family
        self.size = self.framing.points // 2 if is_packed(layer) else self.framing.points
        self.constants: list[Constant] = []
        self.parameters = [CODES_IN, CODES_OUT, "int8_t *scratch"]

    def constant(self, name: str, c_type: str, values: np.ndarray, dtype: str) -> str:
        self.constants.append(Constant(name, c_type, np.asarray(values).astype(dtype).tobytes()))
        self.parameters.append(f"const {c_type} *{name}")
        return name

    def work(self, statement: str, callee: Routine, **items: int) -> None:
        """A statement that uses this routine, for so many items of each kind."""
        costs = (_INSTRUCTIONS[kind][self.family is not Thumb] * n for kind, n in items.items())
        self.line(statement, 8)
        self._cost += Cost.of_c(sum(costs)) * self._times
        self._callees.append(callee)

    def kernel(self, stem: str, comment: str) -> Kernel:
        return Kernel(self.routine(stem, comment, self.parameters), tuple(self.constants), 16 * (self.size + 1))

    def frame_to_bins(self) -> str:
        """Writes what sets `exponent`, and gives the buffer that then holds the bins."""
        framing, size = self.framing, self.size
        self.line(f"fft_complex *a = (fft_complex *)(void *)scratch, *b = a + {size + 1};", 2)
        self._load()
        twiddles = self.constant("twiddles", "int16_t", framing.twiddles, "<i2")
        source, target, done = "a", "b", 1
        for radix in radices(size):
            stride = 2 * framing.points // (done * radix)
            arguments = f"{target}, {source}, {done}, {size // radix}, {twiddles}, {stride}"
            if radix in _STAGES:
                self.work(f"fft_radix_{radix}({arguments});", _STAGES[radix], **{f"radix_{radix}": size // radix})
            else:
                call = f"fft_any_radix({arguments}, {radix});"
                self.work(call, routines.ANY_RADIX, any_radix=size, term=size * (radix - 1))
            source, target, done = target, source, done * radix
        if is_packed(self.layer):
            self.work(f"fft_unpack({source}, {size}, {twiddles});", routines.UNPACK, unpack=size // 2 + 1)
            self.line("exponent -= 1;")
        if size == 1:
            self.line("(void)b;", 0)
        return source

    def _load(self) -> None:
        framing, count = self.framing, len(self.framing.window)
        window, stride = self.constant("window", "int16_t", framing.window, "<i2"), 1 if is_packed(self.layer) else 2
        words = 2 * self.size
        loaded = framing.span if stride == 1 or framing.span == words else 0
        self.line("fft_word *words = (fft_word *)(void *)scratch;", 0)
        if loaded < words:
            self.work(f"for (int32_t i = {loaded}; i < {words}; i++) words[i] = 0;", routines.ARITHMETIC, zero=words)
        # With its real and imaginary parts swapped, on the way in and out, a transform is its inverse.
        real, imag = (1, 0) if isinstance(self.layer, Transform) and self.layer.is_inverse else (0, 1)
        kind = "fft_half" if framing.dtype == "int16" else "fft_word"
        start = f"signal * {framing.length} + frame * {framing.hop}"
        self.line(f"const {kind} *samples = (const {kind} *)(const void *)x + {start};", 3)
        rest = f"{window}, {count}, {framing.sample_bits}"
        if framing.dtype == "int16":
            assert not framing.is_complex
            call = f"int32_t exponent = fft_load_codes(words + {real}, {stride}, samples, {rest});"
            self.work(call, routines.LOAD_CODES, code=count)
            return
        self.line(f"const int32_t largest = fft_largest_exponent(samples, {framing.span});", 3)
        call = f"int32_t exponent = fft_load_floats(words + {real}, {stride}, samples, {rest}, largest);"
        self.work(call, routines.LOAD_FLOATS, float=count)
        if framing.is_complex:
            call = f"fft_load_floats(words + {imag}, 2, samples + {count}, {rest}, largest);"
            self.work(call, routines.LOAD_FLOATS, float=count)


def _as_float(value: float) -> str:
    return f"{float(np.float32(value)).hex()}f"


def transform(layer: Transform, family: Family) -> Kernel:
    c, framing = _Writer(layer, family), layer.framing
    fraction, octaves = math.frexp(layer.gain)
    parts = ("im", "re") if layer.is_inverse else ("re", "im")
    c.line("fft_float *result = (fft_float *)(void *)out;", 0)
    with c.loop("signal", framing.signals), c.loop("frame", framing.frames):
        bins = c.frame_to_bins()
        c.work(f"const float power = fft_power_of_two(exponent + {octaves});", routines.POWER_OF_TWO)
        for part in parts[: 2 if layer.has_imaginary_parts else 1]:
            with c.loop("bin", layer.bins):
                statement = f"*result++ = (float){bins}[bin].{part} * {_as_float(fraction)} * power;"
                c.work(statement, routines.ARITHMETIC, to_float=1)
    return c.kernel("transform", f"The Fourier transform of frames of {framing.points} points.")


def spectrogram(layer: Spectrogram, family: Family) -> Kernel:
    c, framing, levels = _Writer(layer, family), layer.framing, layer.levels
    kind = {"int8": "int8_t", "int16": "fft_half", "float32": "fft_float"}[levels.dtype if levels else "float32"]
    c.line(f"{kind} *result = ({kind} *)(void *)out;", 0)
    with c.loop("signal", framing.signals), c.loop("frame", framing.frames):
        bins = c.frame_to_bins()
        c.work(f"fft_powers({bins}, {layer.bins});", routines.POWERS, power=layer.bins)
        if layer.is_magnitude:
            roots = c.constant("roots", "int32_t", ROOTS, "<i4")
            c.work(f"fft_roots({bins}, {layer.bins}, {roots});", routines.ROOTS, root=layer.bins)
        bands = c.constant("bands", "uint16_t", layer.bands, "<u2")
        weights = c.constant("weights", "uint16_t", np.append(layer.weights, 0), "<u2")
        c.work(f"const fft_count *band = {bands}, *weight = {weights};", routines.BAND, weight=len(layer.weights))
        with c.loop("number", len(layer.bands)):
            c.work(f"const uint64_t sum = fft_band({bins} + band[0], weight, band[1]);", routines.BAND, band=1)
            c.line("int32_t pairs = 0;", 0)
            c.work("const uint32_t mantissa = sum ? fft_normalized(sum, &pairs) : 0;", routines.NORMALIZED)
            c.line(f"const int32_t octaves = 2 * pairs + {layer.degree} * exponent;", 0)
            _write_band(c, layer, kind)
            c.line("weight += band[1], band += 2;", 0)
    return c.kernel("spectrogram", f"{len(layer.bands)} bands of the spectrum of frames of {framing.points} points.")


def _write_band(c: _Writer, layer: Spectrogram, kind: str) -> None:
    levels = layer.levels
    if levels is None:
        fraction, octaves = math.frexp(layer.unit)
        value = f"(float)(int32_t)(mantissa >> 1) * {_as_float(fraction)} * fft_power_of_two(octaves + {octaves + 1})"
        c.work(f"*result++ = {value};", routines.POWER_OF_TWO, to_float=1)
        return
    table = c.constant("logarithms", "int32_t", LOGARITHMS, "<i4")
    knots = c.constant("knots", "int32_t", levels.knots, "<i4")
    logarithm = f"fft_between({table}, mantissa) + (octaves + 30) * 65536 + {layer.level_offset}"
    c.work(f"const int32_t logarithm = sum ? {logarithm} : 0;", routines.BETWEEN)
    level = f"fft_level({knots}, {len(levels.knots)}, logarithm)"
    if levels.dtype == "float32":
        c.work(f"*result++ = (float){level} * {_as_float(levels.scale)};", routines.LEVEL, to_float=1)
    else:
        rounded = f"({level} + {2 ** (LEVEL_FRACTION_BITS - 1)}) >> {LEVEL_FRACTION_BITS}"
        c.work(f"*result++ = ({kind})({rounded});", routines.LEVEL)

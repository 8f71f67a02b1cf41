"""The C of a fixed-point FFT and of what follows it. `spectrum_reference.py` does the same in NumPy."""

import textwrap

from armc.codegen.routines import Cost, Routine
from armc.codegen.spectrum_layers import COS_72, COS_144, DROPPED_BITS, KNOTS_PER_OCTAVE, SIN_72, SIN_144, SUM_BITS


def _routine(name: str, code_bytes: int, text: str, *callees: Routine) -> Routine:
    """What a call costs depends on its arguments, so `spectra.py` counts that."""
    stack_bytes = 96 + max((callee.stack_bytes for callee in callees), default=0)
    return Routine(name, textwrap.dedent(text).strip("\n").rstrip(), Cost(), code_bytes, stack_bytes, callees)


ARITHMETIC = _routine(
    "fft_times",
    0,
    """
    typedef int16_t __attribute__((may_alias)) fft_half;
    typedef uint16_t __attribute__((may_alias)) fft_count;
    typedef int32_t __attribute__((may_alias)) fft_word;
    typedef float __attribute__((may_alias)) fft_float;
    typedef struct __attribute__((may_alias)) { int32_t re, im; } fft_complex;

    /* x * factor / 65536, rounded down, for a factor of 16 bits. */
    static inline __attribute__((always_inline)) int32_t fft_times(int32_t x, int32_t factor)
    {
    #if defined(__ARM_FEATURE_DSP) && !defined(__aarch64__)
        int32_t product;
        __asm("smulwb %0, %1, %2" : "=r"(product) : "r"(x), "r"(factor));
        return product;
    #else
        return (x >> 16) * factor + (((x & 0xffff) * factor) >> 16);
    #endif
    }

    /* z turned clockwise. A twiddle holds minus the cosine and minus the sine. */
    static inline __attribute__((always_inline)) fft_complex fft_turned(int32_t re, int32_t im, const fft_half *twiddle)
    {
        const int32_t cosine = twiddle[0], sine = twiddle[1];
        fft_complex z;
        z.re = -2 * (fft_times(re, cosine) + fft_times(im, sine));
        z.im = 2 * (fft_times(re, sine) - fft_times(im, cosine));
        return z;
    }""",
)

LOAD_CODES = _routine(
    "fft_load_codes",
    110,
    """
    /* Windows a frame into every `stride`th word, shifted to fit `bits`. Gives that shift. */
    static int32_t fft_load_codes(fft_word *z, int32_t stride, const fft_half *x, const fft_half *window, int32_t count,
        int32_t bits)
    {
        const fft_half *end = x + count;
        int32_t peak = 1, shift;
        for (const fft_half *sample = x; sample != end; sample++)
            peak |= *sample ^ (*sample >> 15);
        shift = 32 - __builtin_clz((uint32_t)peak) + 15 - bits;
        shift = shift < 0 ? 0 : shift;
        for (; x != end; z += stride)
            *z = (*x++ * *window++) >> shift;
        return shift;
    }""",
    ARITHMETIC,
)

LOAD_FLOATS = _routine(
    "fft_load_floats",
    170,
    f"""
    static int32_t fft_largest_exponent(const fft_word *x, int32_t count)
    {{
        int32_t largest = 0;
        while (count--) {{
            const int32_t exponent = *x++ & 0x7f800000;
            largest = exponent > largest ? exponent : largest;
        }}
        return largest >> 23;
    }}

    /* Windows a frame of floats into every `stride`th word, from their bits, and so with no FPU. Gives its exponent. */
    static int32_t fft_load_floats(fft_word *z, int32_t stride, const fft_word *x, const fft_half *window,
        int32_t count, int32_t bits, int32_t largest)
    {{
        for (; count--; z += stride) {{
            const int32_t raw = *x++, exponent = (raw >> 23) & 0xff, gap = largest - exponent;
            const int32_t size = exponent && gap < 31 ? (((raw & 0x7fffff) | 0x800000) << 6) >> gap : 0;
            *z = fft_times(raw < 0 ? -size : size, *window++) >> ({SUM_BITS} - bits);
        }}
        return largest - 140 + {SUM_BITS} - bits;
    }}""",
    ARITHMETIC,
)

_STAGE = """fft_complex *out, const fft_complex *in, int32_t done, int32_t part,
        const fft_half *twiddles, int32_t stride"""

RADIX_2 = _routine(
    "fft_radix_2",
    190,
    f"""
    /* A stage of Stockham's FFT, which needs no sorting. It joins transforms of `done` points that lie `part` apart. */
    static void fft_radix_2({_STAGE})
    {{
        for (int32_t j = 0; j < done; j++, twiddles += stride) {{
            fft_complex *y = out + j;
            for (const fft_complex *x = in + j; x < in + part; x += done, y += 2 * done) {{
                const fft_complex b = fft_turned(x[part].re, x[part].im, twiddles);
                const int32_t re = x->re, im = x->im;
                y->re = re + b.re, y->im = im + b.im;
                y[done].re = re - b.re, y[done].im = im - b.im;
            }}
        }}
    }}""",
    ARITHMETIC,
)

RADIX_4 = _routine(
    "fft_radix_4",
    420,
    f"""
    /* A stage of Stockham's FFT, which needs no sorting. It joins transforms of `done` points that lie `part` apart. */
    static void fft_radix_4({_STAGE})
    {{
        for (int32_t j = 0; j < done; j++) {{
            const fft_half *once = twiddles + j * stride, *twice = once + j * stride, *thrice = twice + j * stride;
            fft_complex *y = out + j;
            for (const fft_complex *x = in + j; x < in + part; x += done, y += 4 * done) {{
                const fft_complex b = fft_turned(x[part].re, x[part].im, once);
                const fft_complex d = fft_turned(x[3 * part].re, x[3 * part].im, thrice);
                const fft_complex c = fft_turned(x[2 * part].re, x[2 * part].im, twice);
                const int32_t re = x->re, im = x->im;
                y->re = (re + c.re) + (b.re + d.re);
                y[2 * done].re = (re + c.re) - (b.re + d.re);
                y->im = (im + c.im) + (b.im + d.im);
                y[2 * done].im = (im + c.im) - (b.im + d.im);
                y[done].re = (re - c.re) + (b.im - d.im);
                y[3 * done].re = (re - c.re) - (b.im - d.im);
                y[done].im = (im - c.im) - (b.re - d.re);
                y[3 * done].im = (im - c.im) + (b.re - d.re);
            }}
        }}
    }}""",
    ARITHMETIC,
)

RADIX_5 = _routine(
    "fft_radix_5",
    700,
    f"""
    static inline __attribute__((always_inline)) int32_t fft_mixed(int32_t x, int32_t of_x, int32_t y, int32_t of_y)
    {{
        return 2 * (fft_times(x, of_x) + fft_times(y, of_y));
    }}

    /* A stage of Stockham's FFT. Results 1 and 4 share their products, as do 2 and 3. */
    static void fft_radix_5({_STAGE})
    {{
        for (int32_t j = 0; j < done; j++) {{
            fft_complex *y = out + j;
            for (const fft_complex *x = in + j; x < in + part; x += done, y += 5 * done) {{
                const fft_complex b = fft_turned(x[part].re, x[part].im, twiddles + j * stride);
                const fft_complex c = fft_turned(x[2 * part].re, x[2 * part].im, twiddles + 2 * j * stride);
                const fft_complex d = fft_turned(x[3 * part].re, x[3 * part].im, twiddles + 3 * j * stride);
                const fft_complex e = fft_turned(x[4 * part].re, x[4 * part].im, twiddles + 4 * j * stride);
                const int32_t re = x->re, im = x->im;
                int32_t even, odd;
                y->re = re + (b.re + e.re) + (c.re + d.re);
                even = re + fft_mixed(b.re + e.re, {COS_72}, c.re + d.re, {COS_144});
                odd = fft_mixed(b.im - e.im, {SIN_72}, c.im - d.im, {SIN_144});
                y[done].re = even + odd, y[4 * done].re = even - odd;
                even = re + fft_mixed(b.re + e.re, {COS_144}, c.re + d.re, {COS_72});
                odd = fft_mixed(b.im - e.im, {SIN_144}, c.im - d.im, -{SIN_72});
                y[2 * done].re = even + odd, y[3 * done].re = even - odd;
                y->im = im + (b.im + e.im) + (c.im + d.im);
                even = im + fft_mixed(b.im + e.im, {COS_72}, c.im + d.im, {COS_144});
                odd = fft_mixed(b.re - e.re, {SIN_72}, c.re - d.re, {SIN_144});
                y[done].im = even - odd, y[4 * done].im = even + odd;
                even = im + fft_mixed(b.im + e.im, {COS_144}, c.im + d.im, {COS_72});
                odd = fft_mixed(b.re - e.re, {SIN_144}, c.re - d.re, -{SIN_72});
                y[2 * done].im = even - odd, y[3 * done].im = even + odd;
            }}
        }}
    }}""",
    ARITHMETIC,
)

ANY_RADIX = _routine(
    "fft_any_radix",
    260,
    f"""
    /* A stage of Stockham's FFT for any radix, as plain sums. */
    static void fft_any_radix({_STAGE}, int32_t radix)
    {{
        const int32_t circle = radix * done * stride;
        for (int32_t first = 0; first < part; first += done) {{
            for (int32_t k = 0, j = 0; k < radix * done; k++, out++, j = j + 1 == done ? 0 : j + 1) {{
                const fft_complex *x = in + first + j;
                int32_t re = x->re, im = x->im, angle = 0;
                for (int32_t q = 1; q < radix; q++) {{
                    fft_complex term;
                    x += part;
                    angle += k * stride;
                    angle -= angle >= circle ? circle : 0;
                    term = fft_turned(x->re, x->im, twiddles + angle);
                    re += term.re, im += term.im;
                }}
                out->re = re, out->im = im;
            }}
        }}
    }}""",
    ARITHMETIC,
)

UNPACK = _routine(
    "fft_unpack",
    190,
    """
    /* From the transform of `size` pairs of real samples to twice the first size + 1 bins of their own. */
    static void fft_unpack(fft_complex *z, int32_t size, const fft_half *twiddles)
    {
        fft_complex *y = z + size;
        y->re = z->re, y->im = z->im;
        for (; z <= y; z++, y--, twiddles += 2) {
            const int32_t re = z->re + y->re, im = z->im - y->im;
            const fft_complex odd = fft_turned(z->im + y->im, y->re - z->re, twiddles);
            y->re = re - odd.re, y->im = odd.im - im;
            z->re = re + odd.re, z->im = im + odd.im;
        }
    }""",
    ARITHMETIC,
)

POWER_OF_TWO = _routine(
    "fft_power_of_two",
    30,
    """
    static float fft_power_of_two(int32_t exponent)
    {
        union { int32_t bits; float real; } power;
        power.bits = (exponent < -127 ? 0 : exponent > 127 ? 254 : exponent + 127) << 23;
        return power.real;
    }""",
)

NORMALIZED = _routine(
    "fft_normalized",
    110,
    """
    /* A value over 0 is its mantissa, from 2^30 to 2^32, times 4 to the power of `pairs`. */
    static inline uint32_t fft_normalized(uint64_t value, int32_t *pairs)
    {
        const uint32_t high = (uint32_t)(value >> 32), low = (uint32_t)value;
        const int32_t zeros = __builtin_clz(high ? high : low) & ~1;
        *pairs = (high ? 16 : 0) - zeros / 2;
        return high ? high << zeros | low >> 1 >> (31 - zeros) : low << zeros;
    }""",
)

BETWEEN = _routine(
    "fft_between",
    40,
    """
    /* A function of a mantissa, from a table of its values at each 2^26. */
    static inline int32_t fft_between(const fft_word *table, uint32_t mantissa)
    {
        table += (mantissa >> 26) - 16;
        return table[0] + (((table[1] - table[0]) * (int32_t)((mantissa >> 10) & 0xffff)) >> 16);
    }""",
    ARITHMETIC,
)

POWERS = _routine(
    "fft_powers",
    70,
    f"""
    /* Each bin becomes its power: the low word, and then the high one. */
    static void fft_powers(fft_complex *z, int32_t count)
    {{
        for (; count--; z++) {{
            const int32_t re = z->re >> {DROPPED_BITS}, im = z->im >> {DROPPED_BITS};
            const int64_t power = (int64_t)re * re + (int64_t)im * im;
            z->re = (int32_t)power, z->im = (int32_t)(power >> 32);
        }}
    }}""",
    ARITHMETIC,
)

ROOTS = _routine(
    "fft_roots",
    80,
    """
    /* Each power becomes its root, with 8 bits after the point. */
    static void fft_roots(fft_complex *z, int32_t count, const fft_word *roots)
    {
        for (; count--; z++) {
            if (z->re || z->im) {
                int32_t pairs;
                const uint32_t mantissa = fft_normalized((uint64_t)z->im << 32 | (uint32_t)z->re, &pairs);
                z->re = (int32_t)((uint32_t)fft_between(roots, mantissa) << 13 >> (8 - pairs)), z->im = 0;
            }
        }
    }""",
    NORMALIZED,
    BETWEEN,
)

BAND = _routine(
    "fft_band",
    90,
    """
    /* The sum of one filter. */
    static uint64_t fft_band(const fft_complex *z, const fft_count *weights, int32_t count)
    {
        uint64_t low = 0;
        uint32_t high = 0;
        for (; count--; z++) {
            const uint32_t weight = *weights++, word = (uint32_t)z->re;
    #if defined(__ARM_ARCH_ISA_THUMB) && __ARM_ARCH_ISA_THUMB == 1 /* which has no long multiply */
            low += ((uint64_t)((word >> 16) * weight) << 16) + (word & 0xffff) * weight;
    #else
            low += (uint64_t)word * weight;
    #endif
            high += (uint32_t)z->im * weight;
        }
        return low + ((uint64_t)high << 32);
    }""",
    ARITHMETIC,
)

LEVEL = _routine(
    "fft_level",
    60,
    f"""
    /* The function at a logarithm in 65536ths of an octave, from knots {KNOTS_PER_OCTAVE} to the octave. */
    static int32_t fft_level(const fft_word *knots, int32_t count, int32_t logarithm)
    {{
        const int32_t last = (count - 1) * 256 - 1;
        int32_t place = logarithm < 0 ? 0 : (logarithm * {KNOTS_PER_OCTAVE}) >> 8;
        place = place > last ? last : place;
        knots += place >> 8;
        return knots[0] + (((knots[1] - knots[0]) * (place & 255)) >> 8);
    }}""",
    ARITHMETIC,
)

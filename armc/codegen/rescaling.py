"""From sums to codes.

In general that takes a product of 64 bits and two roundings, in a pass of its own. But armc chooses multipliers with a
shift of 0, which round once, and a tile then rescales its sums while they are in registers. Both give the same bytes.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from armc.codegen.assembly import Family
from armc.codegen.families import FAMILIES, Dsp, Helium, Thumb, listed
from armc.codegen.layers import Add, Rescale
from armc.codegen.routines import CODES_OUT, Constant, Cost, Routine, c_routine, rounded_up

EXACT_BLOCK = 4  # the channels that the general pass takes at a time
ADDITION_BITS = 16  # the fraction bits of a quick addition's two factors
_THUMB_BITS = 24  # Thumb's product has 32 bits, of which the code takes 8
_AT_RECTIFIED_ZERO = 0x8080_0000  # code -128 and the half that rounds, in such a product
_MOST_ERROR = 0.25  # in steps, that a shortened multiplier may cause at the far end of the output's range


def quick_multipliers(factors: npt.ArrayLike, largest_sums: npt.ArrayLike, family: str) -> np.ndarray | None:
    """Multipliers for a shift of 0, or None if those cannot hold the factors. The sums are without the bias."""
    factors = np.asarray(factors, np.float64)
    bits = _THUMB_BITS if FAMILIES[family] is Thumb else 31
    if factors.min() <= 0:
        return None
    whole = np.maximum(np.rint(factors * 2**bits), 1)
    errors = np.abs(whole / 2**bits - factors) * np.minimum(largest_sums, 255 / factors)
    if whole.max() >= 2 ** (bits - 1) or errors.max() > _MOST_ERROR:
        return None
    return np.asarray(whole * 2 ** (31 - bits)).astype(np.int32)


def quick_addition(x_factor: float, y_factor: float) -> tuple[int, int, int] | None:
    """The multipliers of both operands and of their sum, for shifts of 0. Only the last of the three rounds."""
    x, y = (round(factor * 2**ADDITION_BITS) << (31 - Add.HEADROOM_BITS) for factor in (x_factor, y_factor))
    if max(x, y) >= 2**31:
        return None
    return x, y, 2 ** (31 - ADDITION_BITS)


def _in_blocks(fields: Sequence[np.ndarray], block: int) -> np.ndarray:
    """For each block of channels, one field after the other."""
    table = np.stack(fields)
    table = np.pad(table, [(0, 0), (0, -table.shape[1] % block)])
    return table.reshape(len(fields), -1, block).transpose(1, 0, 2).reshape(-1)


@dataclass(frozen=True, eq=False)
class Sums:
    """The sums of a layer's channels, and what becomes of them."""

    bias: np.ndarray
    largest: np.ndarray  # in magnitude, before the bias
    rescale: Rescale

    def _by_channel(self, values: np.ndarray | int) -> np.ndarray:
        return np.broadcast_to(np.asarray(values, np.int64).reshape(-1), self.bias.shape)

    @property
    def multipliers(self) -> np.ndarray:
        return self._by_channel(self.rescale.multipliers)

    def are_quick(self, family: Family) -> bool:
        rescale, multipliers = self.rescale, self.multipliers
        if np.any(rescale.shifts) or (rescale.low, rescale.high) != (-128, 127):
            return False
        if multipliers.min() <= 0 or multipliers.max() >= 2**30 or self.largest.max() >= 2**30:
            return False
        return family is not Thumb or not np.any(multipliers % 2 ** (31 - _THUMB_BITS))

    def quick_table(self, family: Family, block: int, *, is_rectified: bool = False) -> np.ndarray:
        if family is Thumb:
            return self._thumb_table(is_rectified)
        multipliers = self.multipliers * 2 if family is Dsp else self.multipliers  # SMMLAR does not double
        return np.concatenate([[self.rescale.zero_point], _in_blocks([self.bias, multipliers], block)])

    def _thumb_table(self, is_rectified: bool) -> np.ndarray:
        """The sum is clamped first, to where it gives a code without saturating. Its product then fits 32 bits.

        A channel has four fields: what makes its lowest such sum 0, the span to its highest, its multiplier, and the
        scaled result at the lowest. After a ReLU the last is the same for all, and left out.
        """
        multipliers, one = self.multipliers >> (31 - _THUMB_BITS), 2**_THUMB_BITS
        if is_rectified:
            spans = np.minimum((256 * one - 1 - one // 2) // multipliers, 2**31 - 1)
            return _in_blocks([self.bias, spans, multipliers], 1)
        at_zero = self.bias * multipliers + self.rescale.zero_point * one + one // 2
        least, most = -128 * one, 128 * one - 1
        lowest = np.clip(-((at_zero - least) // multipliers), -self.largest, self.largest)
        highest = np.clip((most - at_zero) // multipliers, -self.largest, self.largest)
        at_lowest = np.clip(at_zero + lowest * multipliers, least, most)
        return _in_blocks([-lowest, highest - lowest, multipliers, at_lowest], 1)

    def exact_table(self) -> np.ndarray:
        rescale = self.rescale
        fields = [self.bias, self.multipliers, self._by_channel(rescale.shifts)]
        return np.concatenate([[rescale.zero_point, rescale.low, rescale.high], _in_blocks(fields, EXACT_BLOCK)])

    def exact_constant(self) -> Constant:
        return Constant.of_words("rescale", self.exact_table())


def quick_twin(family: Family, block: int, target: str, *, is_rectified: bool = False) -> list[str]:
    """The C that stores `sum` of `channel` as a code, by the quick table `rescale`."""
    if family is Thumb:
        fields, at_lowest = (3, f"{_AT_RECTIFIED_ZERO:#x}u") if is_rectified else (4, "(uint32_t)own[3]")
        return [
            f"const int32_t *own = rescale + {fields} * channel;",
            "sum += own[0];",
            "sum = sum < 0 ? 0 : sum > own[1] ? own[1] : sum;",
            f"{target} = (int8_t)((int32_t)((uint32_t)sum * (uint32_t)own[2] + {at_lowest}) >> {_THUMB_BITS});",
        ]
    bits = 32 if family is Dsp else 31
    return [
        f"const int32_t *own = rescale + 1 + channel / {block} * {2 * block} + channel % {block};",
        f"sum = (int32_t)(((int64_t)(sum + own[0]) * own[{block}] + {2 ** (bits - 1)}) >> {bits}) + rescale[0];",
        f"{target} = (int8_t)(sum < -128 ? -128 : sum > 127 ? 127 : sum);",
    ]


class ThumbTable:
    """Reads a channel's fields. The one that a rectified layer's table leaves out is kept on the stack."""

    def __init__(self, asm: Thumb, is_rectified: bool) -> None:
        self._slot = None
        if is_rectified:
            asm.set(asm.spare, _AT_RECTIFIED_ZERO)
            self._slot = asm.spill(asm.spare)

    def load(self, pointer: str, registers: list[str]) -> list[str]:
        if self._slot is None:
            return [f"ldm {pointer}!, {listed(registers)}"]
        return [f"ldm {pointer}!, {listed(registers[:-1])}", f"ldr {registers[-1]}, {self._slot}"]


def thumb_rescale(asm: Thumb, total: str, span: str, multiplier: str, at_lowest: str, *, is_rectified: bool) -> None:
    """`total` counts from the lowest sum. A ReLU clamps about half of all totals, and other layers hardly any."""
    asm.emit(f"cmp {total}, {span}")
    with asm.unless("ls", share=0.5 if is_rectified else 0):
        asm.emit(f"asrs {total}, {total}, #31", f"mvns {total}, {total}", f"ands {total}, {span}")
    asm.emit(f"muls {total}, {multiplier}", f"add {total}, {at_lowest}", f"asrs {total}, {total}, #{_THUMB_BITS}")


def dsp_rescale(asm: Dsp, total: str, multiplier: str, zero_point: str) -> None:
    asm.emit(f"smmlar {total}, {total}, {multiplier}, {zero_point}", f"ssat {total}, #8, {total}")


def helium_interleaved(instruction: str, first: int, pointer: str) -> tuple[str, str]:
    """Loads or stores eight words, whose even ones are in one vector register and whose odd ones are in the next."""
    pair = f"{{q{first}, q{first + 1}}}"
    return f"{instruction}0.32 {pair}, [{pointer}]", f"{instruction}1.32 {pair}, [{pointer}]!"


def helium_load_block(asm: Helium, table: str) -> None:
    """Eight channels' biases go to q4 and q5, and their multipliers to q6 and q7."""
    asm.emit(*helium_interleaved("vld2", 4, table), *helium_interleaved("vld2", 6, table))


def helium_rescale(asm: Helium, first: int, zero_point: str) -> None:
    """Sums of even channels in one register and of odd ones in the next become eight codes, as halfwords."""
    even, odd = f"q{first}", f"q{first + 1}"
    asm.emit(f"vadd.i32 {even}, {even}, q4", f"vqrdmulh.s32 {even}, {even}, q6")
    asm.emit(f"vadd.i32 {odd}, {odd}, q5", f"vqrdmulh.s32 {odd}, {odd}, q7")
    asm.emit(f"vqmovnb.s32 {even}, {even}", f"vqmovnt.s32 {even}, {odd}")
    asm.emit(f"vqadd.s16 {even}, {even}, {zero_point}", f"vqmovnb.s16 {even}, {even}")


_WIDE_PRODUCT = """\
    return (int32_t)(((int64_t)a * b + (1 << 30)) >> 31);"""

_PRODUCT_BY_HALVES = """\
    int32_t a_high = a >> 16, a_low = a & 0xffff, b_high = b >> 16, b_low = b & 0xffff;
    int32_t first = a_high * b_low + (int32_t)((uint32_t)a_low * (uint32_t)b_low >> 16);
    int32_t second = a_low * b_high + (first & 0xffff);
    return (int32_t)(2u * (uint32_t)(a_high * b_high + (first >> 16)) + (uint32_t)(((second >> 14) + 1) >> 1));"""

_RESCALED = """\
/* Halves so many times, and rounds ties away from zero. */
static inline int32_t fixed_halved(int32_t value, int32_t times)
{
    return times > 32 ? 0 : (((value - (value < 0)) >> (times - 1)) + 1) >> 1;
}

#ifdef __GNUC__
__attribute__((unused))
#endif
static inline int32_t fixed_rescaled(int32_t sum, int32_t multiplier, int32_t shift)
{
    if (shift >= 0)
        return fixed_product((int32_t)((uint32_t)sum << shift), multiplier);
    return fixed_halved(fixed_product(sum, multiplier), -shift);
}"""


@functools.cache
def fixed_point(family: Family) -> Routine:
    """The C of the general arithmetic. Its cost is that of one `fixed_rescaled`."""
    body, instructions = (_PRODUCT_BY_HALVES, 36) if family is Thumb else (_WIDE_PRODUCT, 12)
    product = f"/* Of two Q0.31 numbers. */\nstatic inline int32_t fixed_product(int32_t a, int32_t b)\n{{\n{body}\n}}"
    text = f"{product}\n\n{_RESCALED}"
    return Routine("fixed_point", text, Cost.of_c(instructions), 4 * instructions, 0)


@functools.cache
def exact_rescale(family: Family, channels: int) -> Routine:
    """It takes one pixel's sums, padded to a multiple of 4, and `Sums.exact_table`."""
    comment = f"Rescales {channels} sums."
    parameters = ["const int32_t *sums", CODES_OUT, "const int32_t *rescale"]
    body = f"""
        const int32_t zero_point = rescale[0], low = rescale[1] - zero_point, high = rescale[2] - zero_point;
        for (int32_t channel = 0; channel < {channels}; channel++) {{
            const int32_t *own = rescale + 3 + (channel >> 2) * 12 + (channel & 3);
            int32_t code = fixed_rescaled(sums[channel] + own[0], own[4], own[8]);
            out[channel] = (int8_t)((code < low ? low : code > high ? high : code) + zero_point);
        }}"""
    arithmetic = fixed_point(family)
    if family is Helium:
        return _helium_exact_rescale(channels).routine("rescale", comment, parameters, body, arithmetic)
    instructions = channels * (arithmetic.cost.instructions + (26 if family is Thumb else 20))
    return c_routine("rescale", comment, parameters, body, instructions, arithmetic)


def _helium_exact_rescale(channels: int) -> Helium:
    asm = Helium(spare="r12")
    asm.emit("ldm r2!, {r3, r4, r5}", "vdup.32 q4, r4", "vdup.32 q5, r5", "vmov.i32 q6, #0")
    for lanes in asm.groups(channels, EXACT_BLOCK, counter="lr"):
        asm.emit("vldrw.32 q0, [r0], #16", "vldrw.32 q1, [r2], #32", "vadd.i32 q0, q0, q1")
        asm.emit("vldrw.32 q2, [r2], #16", "vmax.s32 q3, q2, q6", "vldrw.32 q1, [r2, #-32]", "vshl.s32 q0, q0, q3")
        asm.emit("vqrdmulh.s32 q0, q0, q1", "vmin.s32 q2, q2, q6")
        # VRSHL rounds ties up, so a negative value that it will shift first loses 1.
        asm.emit("vand q1, q0, q2", "vshr.s32 q1, q1, #31", "vqadd.s32 q0, q0, q1", "vrshl.s32 q0, q0, q2")
        asm.emit("vqadd.s32 q0, q0, r3", "vmax.s32 q0, q0, q4", "vmin.s32 q0, q0, q5")
        asm.store_lanes(f"vstrb.32 q0, [r1], #{EXACT_BLOCK}", 32, lanes)
    return asm


def sums_bytes(channels: int) -> int:
    return 4 * rounded_up(channels, EXACT_BLOCK)

"""Arithmetic and tables, code by code. All of it runs forwards, so it works in place."""

import functools
from collections.abc import Iterator

import numpy as np

from armc.codegen import rescaling
from armc.codegen.assembly import Assembly, Cursor, Family
from armc.codegen.families import Dsp, Helium, Thumb
from armc.codegen.layers import Add, Divide, Extreme, LookUp, Multiply
from armc.codegen.rescaling import ADDITION_BITS
from armc.codegen.routines import CODES_IN, CODES_OUT, Constant, Kernel, Loops, Routine, c_routine

_BINARY = [CODES_IN, "const int8_t *y", CODES_OUT]
_WITH_TERMS = [*_BINARY, "const int32_t *terms"]
_UNROLL = 8  # codes in the body of a scalar loop


def _by_rows(routine: Routine, sizes: tuple[int, int], terms: list[int]) -> Kernel:
    """`routine` does as many codes as the smaller operand has."""
    arguments, row = (Constant.of_words("terms", terms),), min(sizes)
    if sizes[0] == sizes[1]:
        return Kernel(routine, arguments, lead=0)
    c = Loops()
    with c.loop("row", max(sizes) // row):
        x, y = (name if size == row else f"{name} + row * {row}" for name, size in zip("xy", sizes, strict=True))
        c.call(routine, x, y, f"out + row * {row}", "terms")
    return Kernel(c.routine("by_rows", "One operand serves every row.", _WITH_TERMS), arguments, lead=0)


def _each_pair(asm: Assembly, size: int) -> Iterator[None]:
    """The loop of an operator on two tensors. It loads their codes, and stores what the body leaves in the first's
    place: r3 and r4, or q0 and q1 as four words."""
    if isinstance(asm, Helium):
        with asm.over_elements(size, 32):
            asm.emit("vldrb.s32 q0, [r0], #4", "vldrb.s32 q1, [r1], #4")
            yield
            asm.emit("vstrb.32 q0, [r2], #4")
        return
    x, y, out = cursors = [Cursor(asm, register) for register in ("r0", "r1", "r2")]
    reach = Thumb.BYTE_REACH
    for _ in asm.unrolled(size, _UNROLL, *cursors, counter="r12"):
        if isinstance(asm, Thumb):
            asm.emit(f"ldrb r3, {x.at(0, reach)}", f"ldrb r4, {y.at(0, reach)}", "sxtb r3, r3", "sxtb r4, r4")
        else:
            asm.emit(f"ldrsb r3, {x.at(0, reach)}", f"ldrsb r4, {y.at(0, reach)}")
        yield
        asm.emit(f"strb r3, {out.at(0, reach)}")
        for cursor in cursors:
            cursor.skip(1)


def _clamped(low: str = "-128", high: str = "127") -> str:
    return f"out[i] = (int8_t)(code < {low} ? {low} : code > {high} ? {high} : code);"


def add(layer: Add, family: Family) -> Kernel:
    rescale, (x_zero, y_zero) = layer.rescale, layer.zero_points
    multiplier, shift = int(np.ravel(rescale.multipliers)[0]), int(np.ravel(rescale.shifts)[0])
    unit = 2 ** (31 - Add.HEADROOM_BITS)  # a multiple of it scales an operand with no rounding
    x_factor, y_factor = (each // unit for each in layer.multipliers)
    scales_exactly = not any(layer.shifts) and all(each % unit == 0 for each in layer.multipliers)
    rounds_once = scales_exactly and (multiplier, shift) == (2 ** (31 - ADDITION_BITS), 0)
    if rounds_once and (rescale.low, rescale.high) == (-128, 127):
        start = (rescale.zero_point << ADDITION_BITS) - x_zero * x_factor - y_zero * y_factor
        return _by_rows(_quick_add(family, min(layer.sizes)), layer.sizes, [x_factor, y_factor, start])
    x_terms, y_terms = zip(layer.zero_points, layer.multipliers, layer.shifts, strict=True)
    terms = [*x_terms, *y_terms, multiplier, shift, rescale.zero_point, rescale.low, rescale.high]
    return _by_rows(_exact_add(family, min(layer.sizes)), layer.sizes, terms)


@functools.lru_cache(maxsize=1024)
def _quick_add(family: Family, size: int) -> Routine:
    half = 2 ** (ADDITION_BITS - 1)
    twin = f"""
        for (int32_t i = 0; i < {size}; i++) {{
            int32_t code = (x[i] * terms[0] + y[i] * terms[1] + terms[2] + {half}) >> {ADDITION_BITS};
            {_clamped()}
        }}"""
    asm = family(spare="r4")
    asm.emit("ldm r3!, {r5, r6, r7}")
    if family is not Helium:
        asm.advance("r7", half)
    for _ in _each_pair(asm, size):
        if family is Helium:
            asm.emit("vmul.i32 q0, q0, r5", "vadd.i32 q0, q0, r7", "vmla.s32 q0, q1, r6")
            asm.emit(f"vqrshrnb.s32 q0, q0, #{ADDITION_BITS}", "vqmovnb.s16 q0, q0")
        elif family is Dsp:
            asm.emit("mla r3, r3, r5, r7", "mla r3, r4, r6, r3", f"ssat r3, #8, r3, asr #{ADDITION_BITS}")
        else:
            asm.emit("muls r3, r5", "muls r4, r6", "adds r3, r3, r4", "adds r3, r3, r7", f"asrs r3, #{ADDITION_BITS}")
            asm.emit("sxtb r4, r3", "cmp r4, r3")
            with asm.unless("eq", share=0.2):
                asm.emit("asrs r4, r3, #31", "movs r3, #127", "eors r3, r4")
    return asm.routine("add", f"Adds {size} codes.", _WITH_TERMS, twin)


@functools.lru_cache(maxsize=1024)
def _exact_add(family: Family, size: int) -> Routine:
    body = f"""
        for (int32_t i = 0; i < {size}; i++) {{
            int32_t sum = fixed_rescaled((x[i] - terms[0]) * {2**Add.HEADROOM_BITS}, terms[1], terms[2])
                + fixed_rescaled((y[i] - terms[3]) * {2**Add.HEADROOM_BITS}, terms[4], terms[5]);
            int32_t code = fixed_rescaled(sum, terms[6], terms[7]) + terms[8];
            {_clamped("terms[9]", "terms[10]")}
        }}"""
    arithmetic = rescaling.fixed_point(family)
    instructions = size * (3 * arithmetic.cost.instructions + 26)
    return c_routine("add", f"Adds {size} codes, with three roundings.", _WITH_TERMS, body, instructions, arithmetic)


def multiply(layer: Multiply, family: Family) -> Kernel:
    sums = rescaling.Sums(np.zeros(1, np.int64), np.array([255**2]), layer.rescale)
    offsets, size = [-zero_point for zero_point in layer.zero_points], min(layer.sizes)
    if sums.are_quick(family):
        return _by_rows(_quick_multiply(family, size), layer.sizes, [*offsets, *sums.quick_table(family, 1)])
    rescale = layer.rescale
    terms = [*offsets, sums.multipliers[0], np.ravel(rescale.shifts)[0], rescale.zero_point, rescale.low, rescale.high]
    return _by_rows(_exact_multiply(family, size), layer.sizes, terms)


@functools.lru_cache(maxsize=1024)
def _quick_multiply(family: Family, size: int) -> Routine:
    lines = [
        "const int32_t *rescale = terms + 2, channel = 0;",
        f"for (int32_t i = 0; i < {size}; i++) {{",
        "    int32_t sum = (x[i] + terms[0]) * (y[i] + terms[1]);",
        *(f"    {line}" for line in rescaling.quick_twin(family, 1, "out[i]")),
        "}",
    ]
    asm = family(spare="r4")
    if family is Thumb:
        asm.emit("ldm r3!, {r5, r6, r7}", "mov r8, r5", "mov r9, r6", "mov r10, r7", "ldm r3!, {r5, r6, r7}")
    else:
        asm.emit("ldm r3, {r5, r6, r7, r8, r9}")  # both offsets, the zero point, a bias of 0 and the multiplier
    for _ in _each_pair(asm, size):
        if isinstance(asm, Helium):
            asm.emit("vadd.i32 q0, q0, r5", "vadd.i32 q1, q1, r6", "vmul.i32 q0, q0, q1", "vqrdmulh.s32 q0, q0, r9")
            asm.emit("vadd.i32 q0, q0, r7", "vqmovnb.s32 q0, q0", "vqmovnb.s16 q0, q0")
        elif isinstance(asm, Dsp):
            asm.emit("add r3, r5", "add r4, r6", "mul r3, r3, r4")
            rescaling.dsp_rescale(asm, "r3", "r9", "r7")
        elif isinstance(asm, Thumb):
            asm.emit("add r3, r8", "add r4, r9", "muls r3, r4", "add r3, r10")
            rescaling.thumb_rescale(asm, "r3", "r5", "r6", "r7", is_rectified=False)
    return asm.routine("product", f"Multiplies {size} codes.", _WITH_TERMS, "\n".join(lines))


@functools.lru_cache(maxsize=1024)
def _exact_multiply(family: Family, size: int) -> Routine:
    body = f"""
        for (int32_t i = 0; i < {size}; i++) {{
            int32_t code = fixed_rescaled((x[i] + terms[0]) * (y[i] + terms[1]), terms[2], terms[3]) + terms[4];
            {_clamped("terms[5]", "terms[6]")}
        }}"""
    arithmetic = rescaling.fixed_point(family)
    instructions = size * (arithmetic.cost.instructions + 20)
    comment = f"Multiplies {size} codes, with two roundings."
    return c_routine("product", comment, _WITH_TERMS, body, instructions, arithmetic)


def divide(layer: Divide, family: Family) -> Kernel:
    body = f"""
        for (int32_t i = 0; i < {layer.size}; i++) {{
            float steps = y[i] == y_zero ? 0.0f : (float)(x[i] - x_zero) / (float)(y[i] - y_zero) * factor;
            int32_t halves = (int32_t)(2.0f * (steps < -256.0f ? -256.0f : steps > 256.0f ? 256.0f : steps));
            int32_t code = halves - halves / 2 + out_zero;
            {_clamped()}
        }}"""
    parameters = [*_BINARY, "int32_t x_zero", "int32_t y_zero", "int32_t out_zero", "float factor"]
    instructions = layer.size * (800 if family is Thumb else 33)  # that family has no FPU
    routine = c_routine("divide", f"Divides {layer.size} codes.", parameters, body, instructions)
    return Kernel(routine, (*layer.zero_points, layer.output_zero_point, float(np.float32(layer.factor))), lead=0)


def extreme(layer: Extreme, family: Family) -> Kernel:
    stem, comparison, keeps = ("maximum", ">", "ge") if layer.is_maximum else ("minimum", "<", "le")
    twin = f"""
        for (int32_t i = 0; i < {layer.size}; i++)
            out[i] = x[i] {comparison} y[i] ? x[i] : y[i];"""
    asm = family(spare="r4")
    if isinstance(asm, Helium):
        with asm.over_elements(layer.size, 8):
            asm.emit("vldrb.8 q0, [r0], #16", "vldrb.8 q1, [r1], #16", f"v{stem[:3]}.s8 q0, q0, q1")
            asm.emit("vstrb.8 q0, [r2], #16")
    else:
        for _ in _each_pair(asm, layer.size):
            asm.emit("cmp r3, r4")
            with asm.unless(keeps, share=0.5):
                asm.emit("movs r3, r4")
    return Kernel(asm.routine(stem, f"The {stem} of {layer.size} pairs.", _BINARY, twin), lead=0)


def look_up(layer: LookUp, family: Family) -> Kernel:
    by_byte = Constant.of_bytes("table", np.roll(layer.table, 128))
    return Kernel(_look_up(family, layer.size), (by_byte,), lead=0)


@functools.lru_cache(maxsize=1024)
def _look_up(family: Family, size: int) -> Routine:
    twin = f"""
        for (int32_t i = 0; i < {size}; i++)
            out[i] = table[(uint8_t)x[i]];"""
    asm = family(spare="r3")
    if isinstance(asm, Helium):
        with asm.over_elements(size, 8):
            asm.emit("vldrb.8 q0, [r0], #16", "vldrb.u8 q1, [r2, q0]", "vstrb.8 q1, [r1], #16")
    else:
        x, out = Cursor(asm, "r0"), Cursor(asm, "r1")
        for count in asm.groups(size, _UNROLL, x, out, counter="r7"):
            for first in range(0, count, 4):  # a load that follows a load takes one cycle less
                codes = dict(zip(range(first, count), ("r3", "r4", "r5", "r6"), strict=False))
                asm.emit(*(f"ldrb {code}, {x.at(place, Thumb.BYTE_REACH)}" for place, code in codes.items()))
                asm.emit(*(f"ldrb {code}, [r2, {code}]" for code in codes.values()))
                asm.emit(*(f"strb {code}, {out.at(place, Thumb.BYTE_REACH)}" for place, code in codes.items()))
            x.skip(count)
            out.skip(count)
    return asm.routine("look_up", f"Looks {size} codes up.", [CODES_IN, CODES_OUT, "const int8_t *table"], twin)

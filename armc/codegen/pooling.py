"""Pools and sums."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from armc.codegen import rescaling
from armc.codegen.assembly import Assembly, Cursor, Family
from armc.codegen.families import Dsp, Helium, Thumb
from armc.codegen.layers import AveragePool, MaxPool, Pair, Sum
from armc.codegen.routines import CODES_IN, CODES_OUT, Kernel, Loops, Routine, Scratch, c_routine
from armc.codegen.windows import Windows

_MOST_UNROLLED_TAPS = 16
_MOST_TAPS_FOR_RECIPROCAL = 361  # up to which one of 24 bits divides every sum exactly: 128.5 * 361**2 < 2**24


def _over_taps(asm: Assembly, source: Cursor, taps: Pair, pitches: Pair, counters: Sequence[str]) -> Iterator[None]:
    """Moves `source` over a window, and back to its start."""
    for _ in asm.unrolled(taps[0], _MOST_UNROLLED_TAPS // taps[1], source, counter=counters[0]):
        for _ in asm.unrolled(taps[1], _MOST_UNROLLED_TAPS, source, counter=counters[1]):
            yield
            source.skip(pitches[1])
        source.skip(pitches[0] - taps[1] * pitches[1])
    source.skip(-taps[0] * pitches[0])


def max_pool(layer: MaxPool, family: Family) -> Kernel:
    channels = layer.input_shape[3]
    windows = Windows(family, layer.input_shape, layer.output_shape, layer.window, 1)
    c, scratch = Loops(), Scratch()
    if windows.has_band:
        c.line("const int32_t padding = -128;")
    for count in windows.walk(c, scratch):
        pitches = windows.row_pitch, windows.tap_pitch
        c.call(_largest(family, count, windows.pixel_pitch, channels, layer.window.taps, pitches), "window", "out")
        c.line(f"out += {count * channels};")
    parameters = [CODES_IN, CODES_OUT, "int8_t *scratch"] if scratch.size else [CODES_IN, CODES_OUT]
    return Kernel(c.routine("max_pool", "Max pooling.", parameters), (), scratch.size, windows.lead_while_reading(1))


@functools.lru_cache(maxsize=1024)
def _largest(family: Family, pixels: int, pixel_pitch: int, channels: int, taps: Pair, pitches: Pair) -> Routine:
    comment = f"The largest of {taps[0]} x {taps[1]} codes, for {pixels} x {channels} results."
    twin = f"""
        for (int32_t pixel = 0; pixel < {pixels}; pixel++, x += {pixel_pitch})
            for (int32_t channel = 0; channel < {channels}; channel++) {{
                int32_t largest = -128;
                for (int32_t row = 0; row < {taps[0]}; row++)
                    for (int32_t tap = 0; tap < {taps[1]}; tap++) {{
                        int32_t code = x[row * {pitches[0]} + tap * {pitches[1]} + channel];
                        largest = code > largest ? code : largest;
                    }}
                *out++ = (int8_t)largest;
            }}"""
    asm = family(spare="r3")
    source = Cursor(asm, "r0")
    lanes = {Thumb: 1, Dsp: 1 if channels % 4 else 4, Helium: 16}[family]
    with asm.loop(pixels, source, counter="r12"):
        for count in asm.groups(channels, lanes, source, counter="lr" if family is Helium else "r7"):
            over_taps = _over_taps(asm, source, taps, pitches, ("r4", "r5"))
            if isinstance(asm, Helium):
                _largest_vector(asm, source, over_taps, count)
            elif lanes == 4:
                _largest_word(asm, source, over_taps)
            else:
                _largest_byte(asm, source, over_taps, math.prod(taps))
            source.skip(count)
        source.skip(pixel_pitch - channels)
    return asm.routine("largest", comment, [CODES_IN, CODES_OUT], twin)


def _largest_vector(asm: Helium, source: Cursor, over_taps: Iterator[None], lanes: int) -> None:
    asm.emit("vmov.i8 q0, #128")
    for _ in over_taps:
        asm.emit(f"vldrb.8 q1, {source.walk_to(0, Helium.BYTE_VECTOR_REACH)}", "vmax.s8 q0, q0, q1")
    asm.store_lanes(f"vstrb.8 q0, [r1], #{lanes}", 8, lanes)


def _largest_word(asm: Assembly, source: Cursor, over_taps: Iterator[None]) -> None:
    asm.emit("mov r2, #0x80808080")
    for _ in over_taps:
        asm.emit(f"ldr r3, {source.at(0, Dsp.REACH)}", "ssub8 r6, r2, r3", "sel r2, r2, r3")
    asm.emit("str r2, [r1], #4")


def _largest_byte(asm: Assembly, source: Cursor, over_taps: Iterator[None], taps: int) -> None:
    asm.set("r2", -128)
    for _ in over_taps:
        _load_code(asm, "r3", source)
        asm.emit("cmp r2, r3")
        with asm.unless("ge", share=(1 + math.log(taps)) / taps):  # so often is a code the largest so far
            asm.emit("movs r2, r3")
    asm.emit("strb r2, [r1]", "adds r1, #1")


def _load_code(asm: Assembly, register: str, source: Cursor) -> None:
    if isinstance(asm, Thumb):
        asm.emit(f"ldrb {register}, {source.at(0, Thumb.BYTE_REACH)}", f"sxtb {register}, {register}")
    else:
        asm.emit(f"ldrsb {register}, {source.at(0, Dsp.REACH)}")


@functools.lru_cache(maxsize=1024)
def _totals(family: Family, channels: int, taps: Pair, pitches: Pair) -> Routine:
    """The sums are padded to a multiple of 4."""
    comment = f"Sums {taps[0]} x {taps[1]} codes, for {channels} channels."
    twin = f"""
        for (int32_t channel = 0; channel < {channels}; channel++) {{
            int32_t sum = 0;
            for (int32_t row = 0; row < {taps[0]}; row++)
                for (int32_t tap = 0; tap < {taps[1]}; tap++)
                    sum += x[row * {pitches[0]} + tap * {pitches[1]} + channel];
            sums[channel] = sum;
        }}"""
    asm = family(spare="r3")
    source, lanes = Cursor(asm, "r0"), 4 if family is Helium else 1
    with asm.loop(-(-channels // lanes), source, counter="r6"):
        asm.emit("vmov.i32 q0, #0" if family is Helium else "movs r2, #0")
        for _ in _over_taps(asm, source, taps, pitches, ("r4", "r5")):
            if family is Helium:
                asm.emit(f"vldrb.s32 q1, {source.walk_to(0, Helium.BYTE_VECTOR_REACH)}", "vadd.i32 q0, q0, q1")
            else:
                _load_code(asm, "r3", source)
                asm.emit("adds r2, r2, r3")
        if family is Helium:
            asm.emit("vstrw.32 q0, [r1], #16")
        else:
            asm.emit("str r2, [r1]", "adds r1, #4")
        source.skip(lanes)
    return asm.routine("totals", comment, [CODES_IN, "int32_t *sums"], twin)


def channel_sums(layer: Sum, family: Family) -> Kernel:
    channels = layer.channels
    bias = np.broadcast_to(np.reshape(layer.bias, -1), channels).astype(np.int64) - layer.count * layer.input_zero_point
    sums = rescaling.Sums(bias, np.full(channels, 128 * layer.count), layer.rescale)
    c = Loops()
    c.line("int32_t *sums = (int32_t *)(void *)scratch;", 0)
    with c.loop("outer", layer.outer):
        totals = _totals(family, channels, (1, layer.count), (0, channels))
        c.call(totals, f"x + outer * {layer.count * channels}", "sums")
        c.call(rescaling.exact_rescale(family, channels), "sums", f"out + outer * {channels}", "rescale")
    parameters = [CODES_IN, CODES_OUT, "int8_t *scratch", "const int32_t *rescale"]
    entry = c.routine("sum", "Sums over the middle of three axes.", parameters)
    return Kernel(entry, (sums.exact_constant(),), rescaling.sums_bytes(channels), lead=0)


def average_pool(layer: AveragePool, family: Family) -> Kernel:
    """Padded with code 0, which adds nothing to a sum."""
    channels, taps = layer.input_shape[3], layer.window.taps
    windows = Windows(family, layer.input_shape, layer.output_shape, layer.window, 1)
    c, scratch = Loops(), Scratch()
    c.line(f"int32_t *sums = (int32_t *)(void *)({scratch.take(rescaling.sums_bytes(channels))});")
    if windows.has_band:
        c.line("int32_t padding = 0, column = 0;")
    for pixels in windows.walk(c, scratch):
        with c.loop("pixel", pixels):
            c.call(_totals(family, channels, taps, (windows.row_pitch, windows.tap_pitch)), "window", "sums")
            count = _count_taps_inside(c, layer) if windows.has_band else math.prod(taps)
            c.call(_means(family, channels, math.prod(taps), windows.has_band), "sums", "out", count)
            c.line(f"window += {windows.pixel_pitch};")
            c.line(f"out += {channels};")
    entry = c.routine("average_pool", "Average pooling.", [CODES_IN, CODES_OUT, "int8_t *scratch"])
    return Kernel(entry, (), scratch.size, windows.lead_after_staging(1))


def _count_taps_inside(c: Loops, layer: AveragePool) -> str:
    """Of the window at `row` and `column`, which it moves on. Gives the count in C."""
    window = layer.window
    for axis, (position, start, end) in enumerate([("row", "top", "bottom"), ("column", "left", "right")]):
        size = layer.input_shape[1 + axis]
        c.line(f"int32_t {start} = {position} * {window.stride[axis]} - {window.padding[axis]};")
        c.line(f"int32_t {end} = {start} + {window.taps[axis]} < {size} ? {start} + {window.taps[axis]} : {size};", 3)
        c.line(f"{start} = {start} > 0 ? {start} : 0;", 2)
    c.line(f"column = column + 1 < {layer.output_shape[2]} ? column + 1 : 0;", 3)
    return "(uint32_t)((bottom - top) * (right - left))"


@functools.lru_cache(maxsize=1024)
def _means(family: Family, channels: int, most_taps: int, count_varies: bool) -> Routine:
    division = 55 if family is Thumb else 1  # instructions, since an M0+ divides in a library
    if most_taps <= _MOST_TAPS_FOR_RECIPROCAL:
        quotient, instructions = "size * (0xffffffu / count + 1) >> 24", division if count_varies else 0
    else:
        quotient, instructions = "size / count", division * channels
    body = f"""
        for (int32_t channel = 0; channel < {channels}; channel++) {{
            uint32_t size = (uint32_t)(sums[channel] < 0 ? -sums[channel] : sums[channel]) + count / 2;
            int32_t mean = (int32_t)({quotient});
            out[channel] = (int8_t)(sums[channel] < 0 ? -mean : mean);
        }}"""
    instructions += channels * (17 if family is Thumb else 12)
    parameters = ["const int32_t *sums", CODES_OUT, "uint32_t count"]
    return c_routine("means", "Divides, and rounds ties away from zero.", parameters, body, instructions)

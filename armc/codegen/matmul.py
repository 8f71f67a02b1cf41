"""The product of two tensors, neither of which is known beforehand: a row by four columns at a time."""

import functools

import numpy as np

from armc.codegen import rescaling
from armc.codegen.assembly import Assembly, Cursor, Family
from armc.codegen.families import Dsp, Helium, Thumb
from armc.codegen.layers import MatMul
from armc.codegen.routines import CODES_IN, CODES_OUT, Kernel, Loops, Routine, rounded_up


def matmul(layer: MatMul, family: Family) -> Kernel:
    columns, depth = layer.columns, layer.depth
    sums = rescaling.Sums(np.zeros(columns, np.int64), np.full(columns, 255**2 * depth), layer.rescale)
    c = Loops()
    c.line("int32_t *sums = (int32_t *)(void *)scratch;", 0)
    with c.loop("matrix", layer.batch):
        with c.loop("row", layer.rows):
            c.call(_dots(family, columns, depth, layer.zero_points), "x", "y", "sums")
            c.call(rescaling.exact_rescale(family, columns), "sums", "out", "rescale")
            c.line(f"x += {depth};")
            c.line(f"out += {columns};")
        c.line(f"y += {columns * depth};")
    parameters = [CODES_IN, "const int8_t *y", CODES_OUT, "int8_t *scratch", "const int32_t *rescale"]
    entry = c.routine("matmul", "Multiplies by the transpose.", parameters)
    return Kernel(entry, (sums.exact_constant(),), rescaling.sums_bytes(columns))


@functools.lru_cache(maxsize=1024)
def _dots(family: Family, columns: int, depth: int, zero_points: tuple[int, int]) -> Routine:
    comment, parameters = f"{columns} dot products of {depth} codes.", [CODES_IN, "const int8_t *y", "int32_t *sums"]
    twin = f"""
        for (int32_t column = 0; column < {columns}; column++, y += {depth}) {{
            int32_t sum = 0;
            for (int32_t k = 0; k < {depth}; k++)
                sum += (x[k] - ({zero_points[0]})) * (y[k] - ({zero_points[1]}));
            sums[column] = sum;
        }}"""
    write = {Thumb: _thumb_dots, Dsp: _dsp_dots, Helium: _helium_dots}[family]
    return write(columns, depth, zero_points).routine("dots", comment, parameters, twin)


def _thumb_dots(columns: int, depth: int, zero_points: tuple[int, int]) -> Assembly:
    """The columns' zero point is taken away at the end, times the sum of the row in r12."""
    asm = Thumb(spare="r3")
    x, y, sums = Cursor(asm, "r0"), Cursor(asm, "r1"), asm.spill("r2")
    offsets = ["r4", "r5", "r6", "r7"][:columns]  # of four columns
    for column, offset in enumerate(offsets):
        asm.set(offset, column * depth)
    for count in asm.groups(columns, 4, x, y):
        totals = ["r8", "r9", "r10", "r11"][:count]
        asm.emit(*(f"mov {total}, r4" for total in [*totals, "r12"]))
        for _ in asm.unrolled(depth, 6, x, y, counter="lr"):
            x.settle()
            y.settle()
            asm.emit("ldrsb r2, [r0, r4]")
            asm.advance("r2", -zero_points[0])
            asm.emit("add r12, r2")
            for total, offset in zip(totals, offsets, strict=False):
                asm.emit(f"ldrsb r3, [r1, {offset}]", "muls r3, r2", f"add {total}, r3")
            x.skip(1)
            y.skip(1)
        asm.set("r2", -zero_points[1])
        asm.emit("mov r3, r12", "muls r2, r3", *(f"add {total}, r2" for total in totals), f"ldr r2, {sums}")
        for total in totals:
            asm.emit(f"mov r3, {total}", "stm r2!, {r3}")
        asm.emit(f"str r2, {sums}")
        x.skip(-depth)
        y.skip((count - 1) * depth)
    return asm


def _dsp_dots(columns: int, depth: int, zero_points: tuple[int, int]) -> Assembly:
    """SXTAB16 takes the zero point away as it widens."""
    asm = Dsp(spare="r12")
    x, y = Cursor(asm, "r0"), Cursor(asm, "r1")
    for register, zero_point in zip(("r8", "r9"), zero_points, strict=True):
        asm.set(register, -zero_point % 2**16 * 0x10001)
    for count in asm.groups(columns, 4, x, y):
        totals = ["r4", "r5", "r6", "r7"][:count]
        asm.emit(*(f"mov {total}, #0" for total in totals))
        for _ in asm.unrolled(depth // 4, 4, x, y, counter="r3"):
            _dsp_products(x, y, totals, depth, 4)
            x.skip(4)
            y.skip(4)
        if depth % 4:
            _dsp_products(x, y, totals, depth, depth % 4)
        asm.emit(*(f"str {total}, [r2], #4" for total in totals))
        x.skip(depth % 4 - depth)
        y.skip(depth % 4 + (count - 1) * depth)
    return asm


def _dsp_products(x: Cursor, y: Cursor, totals: list[str], depth: int, codes: int) -> None:
    """Of the first `codes` in a word of the row and in one of each column. SMLABB takes the lower halves alone."""
    asm = x.asm
    asm.emit(f"ldr r11, {x.at(0, Dsp.REACH)}", "sxtab16 r10, r8, r11", "sxtab16 r11, r8, r11, ror #8")
    for column, total in enumerate(totals):
        asm.emit(f"ldr lr, {y.at(column * depth, Dsp.REACH)}")
        asm.emit("sxtab16 r12, r9, lr", f"{'smlad' if codes >= 3 else 'smlabb'} {total}, r10, r12, {total}")
        if codes >= 2:
            asm.emit("sxtab16 r12, r9, lr, ror #8", f"{'smlad' if codes == 4 else 'smlabb'} {total}, r11, r12, {total}")


def _helium_dots(columns: int, depth: int, zero_points: tuple[int, int]) -> Assembly:
    asm = Helium(spare="r4")
    pointers = ["r1", "r3", "r5", "r7"][:columns]  # to four columns
    for column, pointer in enumerate(pointers[1:], 1):
        asm.emit(f"mov {pointer}, r1")
        asm.advance(pointer, column * depth)
    asm.set("r9", zero_points[0] % 2**16)
    asm.set("r11", zero_points[1] % 2**16)
    read = rounded_up(depth, 8)
    for count in asm.groups(columns, 4, counter="r6"):
        totals = ["r4", "r8", "r10", "r12"][:count]
        asm.emit(*(f"mov {total}, #0" for total in totals))
        with asm.over_elements(depth, 16):
            asm.emit("vldrb.s16 q0, [r0], #8", "vsub.i16 q0, q0, r9")
            for total, pointer in zip(totals, pointers, strict=False):
                asm.emit(f"vldrb.s16 q1, [{pointer}], #8", "vsub.i16 q1, q1, r11", f"vmladava.s16 {total}, q0, q1")
        asm.emit(*(f"str {total}, [r2], #4" for total in totals))
        asm.advance("r0", -read)
        for pointer in pointers[:count]:
            asm.advance(pointer, 4 * depth - read)
    return asm

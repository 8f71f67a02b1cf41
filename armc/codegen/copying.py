"""Copying and filling. A C library's `memcpy` may well move a byte at a time."""

import functools

from armc.codegen.assembly import Assembly, Cursor, Family
from armc.codegen.families import Dsp, Helium, listed
from armc.codegen.layers import Copy
from armc.codegen.routines import CODES_IN, CODES_OUT, Kernel, Routine

_WORDS = ("r2", "r3", "r4", "r5")


def copy(layer: Copy, family: Family) -> Kernel:
    return Kernel(copy_routine(family, layer.size, layer.is_aligned), lead=0)


@functools.lru_cache(maxsize=1024)
def copy_routine(family: Family, size: int, is_aligned: bool) -> Routine:
    twin = f"""
        for (int32_t i = 0; i < {size}; i++)
            out[i] = x[i];"""
    asm = _helium_copy(size) if family is Helium else _scalar_copy(family, size, is_aligned)
    return asm.routine("copy", f"Copies {size} bytes, forwards.", [CODES_IN, CODES_OUT], twin)


def _helium_copy(size: int) -> Assembly:
    asm = Helium(spare="r3")
    for _ in asm.unrolled(size // 16, 8, counter="r2"):
        asm.emit("vldrb.8 q0, [r0], #16", "vstrb.8 q0, [r1], #16")
    if size % 16:
        asm.emit("vldrb.8 q0, [r0]")
        asm.store_lanes("vstrb.8 q0, [r1]", 8, size % 16)
    return asm


def _scalar_copy(family: Family, size: int, is_aligned: bool) -> Assembly:
    asm = family(spare="r3")
    source, target = Cursor(asm, "r0"), Cursor(asm, "r1")
    if is_aligned:
        for _ in asm.unrolled(size // 16, 8, counter="r6"):
            asm.emit(f"ldm r0!, {listed(_WORDS)}", f"stm r1!, {listed(_WORDS)}")
        size %= 16
    units = [("ldr", "str", 4), ("ldrb", "strb", 1)] if is_aligned or family is Dsp else [("ldrb", "strb", 1)]
    for load, store, unit in units:
        reach = range(0, 32 * unit, unit)
        for _ in asm.unrolled(size // unit, 12, source, target, counter="r6"):
            asm.emit(f"{load} r2, {source.at(0, reach)}")
            asm.emit(f"{store} r2, {target.at(0, reach)}")
            source.skip(unit)
            target.skip(unit)
        size %= unit
    return asm


@functools.lru_cache(maxsize=1024)
def fill_routine(family: Family, size: int) -> Routine:
    """The buffer and its size are multiples of 4."""
    twin = f"""
        for (int32_t i = 0; i < {size}; i++)
            out[i] = (int8_t)code;"""
    asm: Assembly
    if family is Helium:
        asm = Helium()
        asm.emit("vdup.8 q0, r1")
        with asm.over_elements(size, 8):
            asm.emit("vstrb.8 q0, [r0], #16")
    else:
        asm = family()
        asm.emit("uxtb r1, r1", "lsls r2, r1, #8", "orrs r1, r2", "lsls r2, r1, #16", "orrs r1, r2", "movs r2, r1")
        for _ in asm.unrolled(size // 8, 4, counter="r3"):
            asm.emit("stm r0!, {r1, r2}")
        if size % 8:
            asm.emit("str r1, [r0]")
    return asm.routine("fill", f"Fills {size} bytes.", [CODES_OUT, "int32_t code"], twin)

"""The dense tile for Thumb."""

import numpy as np

from armc.codegen import rescaling
from armc.codegen.assembly import Assembly, Cursor
from armc.codegen.dense.tile import DenseTile
from armc.codegen.families import Thumb, listed
from armc.codegen.weight_order import Digit, WeightOrder


class ThumbTile(DenseTile):
    """Up to four pixels by one channel.

    (x1 + x0 * 2^16) * (w0 + w1 * 2^16) has x0 * w0 + x1 * w1 in its upper half, so one MULS makes two products. The
    lower half is noise, whose borrow ASRS leaves in the carry for ADCS to give back.
    """

    family = Thumb
    most_pixels = 4
    block = 1
    step = 4
    _EVEN_BYTES, _HALF_OFFSETS = 0x00FF00FF, 0x00800080

    @staticmethod
    def are_tame(weights: np.ndarray) -> bool:
        """Two products of -128 by -128 would not fit the upper half. A weight's partner lies two places on."""
        is_lowest = weights.reshape(len(weights), -1) == -128
        return not np.any(is_lowest[:, :-2] & is_lowest[:, 2:])

    @property
    def _has_assembly(self) -> bool:
        return self.has_tame_weights

    @property
    def order(self) -> WeightOrder:
        return WeightOrder(Digit("channel", 1, self.channels), Digit("k", 1, self.depth))

    def _encoded(self, weights: np.ndarray) -> np.ndarray:
        return weights + 128

    def _decoded(self) -> str:
        return "((uint8_t)*w - 128)"

    @staticmethod
    def _split(word: str, even: str, mask: str) -> list[str]:
        """The even bytes go to the halves of `even`, and the odd ones to those of `word`."""
        return [f"mov {even}, {mask}", f"ands {even}, {word}", f"subs {word}, {word}, {even}", f"lsrs {word}, #8"]

    def _start_staging(self) -> tuple[Assembly, str, str]:
        asm = Thumb(spare="r7")
        asm.set("r4", self._EVEN_BYTES)
        asm.set("r5", self._HALF_OFFSETS)
        asm.emit("lsls r6, r5, #8", "orrs r6, r5")
        return asm, "r12", ""

    def _stage_step(self, source: Cursor, target: Cursor, codes: int) -> None:
        asm = source.asm
        if self.patch.is_aligned:
            asm.emit(f"ldr r3, {source.at(0, Thumb.WORD_REACH)}", "rev r3, r3")
        else:
            asm.emit(f"ldrb r3, {source.at(0, Thumb.BYTE_REACH)}", "lsls r3, #24")
            for byte in range(1, codes):
                asm.emit(f"ldrb r2, {source.at(byte, Thumb.BYTE_REACH)}", f"lsls r2, #{24 - 8 * byte}", "orrs r3, r2")
        asm.emit("eors r3, r6", *self._split("r3", "r2", "r4"), "subs r2, r2, r5", "subs r3, r3, r5")
        asm.emit(f"str r3, {target.at(0, Thumb.WORD_REACH)}")
        asm.emit(f"str r2, {target.at(4 * self.pixels, Thumb.WORD_REACH)}")

    @staticmethod
    def _accumulate(total: str, product: str, factor: str) -> list[str]:
        return [f"muls {product}, {factor}", f"asrs {product}, #16", f"adcs {total}, {product}"]

    def _multiply(self) -> Assembly:
        asm = Thumb(spare="r3")
        operands, out = asm.spill("r0"), asm.spill("r3")
        totals = [f"r{4 + pixel}" for pixel in range(self.pixels)]
        weights = Cursor(asm, "r8")
        asm.emit("mov r8, r1", "mov lr, r2")
        asm.set("r9", self._EVEN_BYTES)
        asm.set("r10", -self._HALF_OFFSETS)
        table = rescaling.ThumbTable(asm, self.gives_codes and self.is_rectified)
        with asm.loop(self.channels, weights):
            if self.gives_codes:
                asm.emit("mov r0, lr", "ldm r0!, {r4}", "mov lr, r0")
            else:
                asm.emit("movs r4, #0")
            asm.emit(*(f"movs {total}, r4" for total in totals[1:]), f"ldr r0, {operands}")
            if self.pixels == 1:
                self._sum_one_pixel(asm)
            else:
                self._sum_pixels(asm, weights, totals)
            self._store(asm, totals, table, out)
        return asm

    def _sum_pixels(self, asm: Thumb, weights: Cursor, totals: list[str]) -> None:
        for _ in asm.unrolled(self.depth // 4, min(self.unroll, 8), weights, counter="r11"):
            offset = weights.displacement(0, Thumb.WORD_REACH)
            weights.skip(4)
            asm.emit("mov r2, r8", f"ldr r3, [r2, #{offset}]", *self._split("r3", "r1", "r9"), "mov r12, r3")
            for next_weights in (["add r1, r10"], ["mov r1, r12", "add r1, r10"]):
                asm.emit(*next_weights)
                for first in range(0, self.pixels, 2):
                    pairs = list(zip(totals[first:], ("r2", "r3"), strict=False))
                    asm.emit(f"ldm r0!, {listed([word for _, word in pairs])}")
                    for total, word in pairs:
                        asm.emit(*self._accumulate(total, word, "r1"))

    def _sum_one_pixel(self, asm: Thumb) -> None:
        """It has low registers to spare, for the pointer to the weights."""
        asm.emit("mov r1, r8")
        for _ in asm.unrolled(self.depth // 4, 16, counter="r5"):
            asm.emit("ldm r1!, {r3}", *self._split("r3", "r2", "r9"), "add r2, r10", "add r3, r10", "ldm r0!, {r6, r7}")
            asm.emit(*self._accumulate("r4", "r6", "r2"), *self._accumulate("r4", "r7", "r3"))
        asm.emit("mov r8, r1")

    def _store(self, asm: Thumb, totals: list[str], table: rescaling.ThumbTable, slot: str) -> None:
        out = Cursor(asm, "r0")
        if self.gives_codes:
            asm.emit("mov r0, lr", *table.load("r0", ["r1", "r2", "r3"]), "mov lr, r0")
        size = 1 if self.gives_codes else 4
        asm.emit(f"ldr r0, {slot}", f"adds r0, #{size}", f"str r0, {slot}", f"subs r0, #{size}")
        asm.spare = totals[0]  # which is stored before the cursor has to move
        for pixel, total in enumerate(totals):
            if self.gives_codes:
                rescaling.thumb_rescale(asm, total, "r1", "r2", "r3", is_rectified=self.is_rectified)
                asm.emit(f"strb {total}, {out.at(pixel * self.pitch, Thumb.BYTE_REACH)}")
            else:
                asm.emit(f"str {total}, {out.at(4 * pixel * self.padded_channels, Thumb.WORD_REACH)}")
        asm.spare = "r3"

"""The depthwise tile for Thumb."""

from armc.codegen import rescaling
from armc.codegen.assembly import Assembly, Cursor
from armc.codegen.depthwise.tile import DepthwiseTile
from armc.codegen.families import Thumb
from armc.codegen.weight_order import Digit, WeightOrder


class ThumbTile(DepthwiseTile):
    """The sums are in the high registers, which ADD reaches. Each code is loaded once for all its products."""

    family = Thumb
    most_pixels = 6
    _TOTALS = ("r8", "r9", "r10", "r11", "r12", "lr")
    _WEIGHTS = ("r4", "r5", "r6")

    @property
    def order(self) -> WeightOrder:
        return WeightOrder(Digit("channel", 1, self.channels), Digit("row", 1, self.rows), Digit("tap", 1, self.taps))

    def _assembly(self) -> Assembly:
        asm = Thumb(spare="r3")
        table, out = asm.spill("r2"), asm.spill("r3")
        source, weights = Cursor(asm, "r0"), Cursor(asm, "r1")
        totals = self._TOTALS[: self.pixels]
        fields = rescaling.ThumbTable(asm, self.gives_codes and self.is_rectified)
        with asm.loop(self.channels, source, weights):
            asm.emit("movs r7, #0")  # LDRSB has no form without a second register
            if self.gives_codes:
                asm.emit(f"ldr r2, {table}", "ldr r2, [r2]")
            asm.emit(*(f"mov {total}, {'r2' if self.gives_codes else 'r7'}" for total in totals))
            for _ in asm.unrolled(self.rows, self.rows if self.unroll >= self.rows else 1, source, weights):
                for taps in self._tap_groups():
                    self._products(asm, source, weights, taps)
                source.skip(self.row_pitch)
            source.skip(1 - self.rows * self.row_pitch)
            if self.gives_codes:
                asm.emit(f"ldr r2, {table}", *fields.load("r2", ["r4", "r5", "r6", "r7"]), f"str r2, {table}")
            self._store(asm, out)
        return asm

    def _products(self, asm: Thumb, source: Cursor, weights: Cursor, taps: range) -> None:
        for weight in self._WEIGHTS[: len(taps)]:
            asm.emit(f"ldrb {weight}, {weights.at(0, Thumb.BYTE_REACH)}", f"sxtb {weight}, {weight}")
            weights.skip(1)
        for offset, readers in self._readers(taps):
            source.settle(offset)
            asm.emit("ldrsb r2, [r0, r7]")
            *others, (last_pixel, last_place) = readers
            for pixel, place in others:
                asm.emit("movs r3, r2", f"muls r3, {self._WEIGHTS[place]}", f"add {self._TOTALS[pixel]}, r3")
            asm.emit(f"muls r2, {self._WEIGHTS[last_place]}", f"add {self._TOTALS[last_pixel]}, r2")

    def _store(self, asm: Thumb, slot: str) -> None:
        out = Cursor(asm, "r2")
        asm.emit(f"ldr r2, {slot}", f"adds r3, r2, #{1 if self.gives_codes else 4}", f"str r3, {slot}")
        for pixel, total in enumerate(self._TOTALS[: self.pixels]):
            asm.emit(f"mov r4, {total}")
            if self.gives_codes:
                rescaling.thumb_rescale(asm, "r4", "r5", "r6", "r7", is_rectified=self.is_rectified)
                asm.emit(f"strb r4, {out.at(pixel * self.pitch, Thumb.BYTE_REACH)}")
            else:
                asm.emit(f"str r4, {out.at(4 * pixel * self.padded_channels, Thumb.WORD_REACH)}")

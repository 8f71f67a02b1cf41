"""The depthwise tile for the DSP extension."""

from armc.codegen import rescaling
from armc.codegen.assembly import Assembly, Cursor
from armc.codegen.depthwise.tile import DepthwiseTile
from armc.codegen.families import Dsp
from armc.codegen.routines import rounded_up
from armc.codegen.weight_order import Digit, WeightOrder


class DspTile(DepthwiseTile):
    """The codes of two rows share a word, for SMLAD. A word of weights holds one tap of four rows."""

    family = Dsp
    most_pixels = 6
    _TOTALS = ("r2", "r4", "r5", "r6", "r7", "r8")
    _WEIGHTS = ("r9", "r10", "r11")

    @property
    def order(self) -> WeightOrder:
        channels, fours = Digit("channel", 1, self.channels), Digit("row", 4, rounded_up(self.rows, 4) // 4)
        return WeightOrder(channels, fours, Digit("tap", 1, self.taps), Digit("row", 1, 2), Digit("row", 2, 2))

    def _assembly(self) -> Assembly:
        asm = Dsp(spare="r12")
        source, out = Cursor(asm, "r0"), Cursor(asm, "r3")
        totals = self._TOTALS[: self.pixels]
        table, multiplier, zero_point = asm.slot(), asm.slot(), asm.slot()  # neighbours, for STRD and LDRD
        if self.gives_codes:
            asm.emit("ldr r12, [r2], #4", f"str r2, {table}", f"str r12, {zero_point}")
        with asm.loop(self.channels, source, out):
            # Each sum starts from the last one's register, which is also the last to get a product.
            if self.gives_codes:
                asm.emit(f"ldr r12, {table}", f"ldm r12!, {{{totals[-1]}, lr}}", f"strd r12, lr, {table}")
            else:
                asm.emit(f"mov {totals[-1]}, #0")
            so_far = dict.fromkeys(totals, totals[-1])
            for first_row in range(0, self.rows, 4):
                for taps in self._tap_groups():
                    pairs = range(first_row, min(first_row + 4, self.rows), 2)
                    for row in pairs:
                        weights = self._WEIGHTS[: len(taps)]
                        asm.load_words(weights, "r1", advances=row == pairs[-1])
                        asm.emit(*(f"sxtb16 {each}, {each}, ror #{4 * (row - first_row)}" for each in weights))
                        self._products(asm, source, row, taps, so_far)
            source.skip(1)

            if self.gives_codes:
                asm.emit(f"ldrd r12, lr, {multiplier}")
            for pixel, total in enumerate(totals):
                if self.gives_codes:
                    rescaling.dsp_rescale(asm, total, "r12", "lr")
                    asm.emit(f"strb {total}, {out.at(pixel * self.pitch, Dsp.REACH)}")
                else:
                    asm.emit(f"str {total}, {out.at(4 * pixel * self.padded_channels, Dsp.REACH)}")
            out.skip(1 if self.gives_codes else 4)
        return asm

    def _products(self, asm: Dsp, source: Cursor, row: int, taps: range, so_far: dict[str, str]) -> None:
        """Of `row` and, if there is one, the next."""

        def load(register: str, offset: int) -> None:
            asm.emit(f"ldrsb {register}, {source.at(row * self.row_pitch + offset, Dsp.REACH)}")

        def accumulate(instruction: str, codes: str, readers: list[tuple[int, int]]) -> None:
            for pixel, place in readers:
                total = self._TOTALS[pixel]
                asm.emit(f"{instruction} {total}, {codes}, {self._WEIGHTS[place]}, {so_far[total]}")
                so_far[total] = total

        columns = self._readers(taps)
        if row + 1 < self.rows:
            for offset, readers in columns:
                load("r12", offset)
                load("lr", offset + self.row_pitch)
                asm.emit("pkhbt r12, r12, lr, lsl #16")
                accumulate("smlad", "r12", readers)
            return
        for first in range(0, len(columns), 2):  # a load that follows a load takes one cycle less
            loaded = list(zip(("r12", "lr"), columns[first:], strict=False))
            for register, (offset, _) in loaded:
                load(register, offset)
            for register, (_, readers) in loaded:
                accumulate("smlabb", register, readers)

"""The depthwise tile for Helium."""

from armc.codegen import rescaling
from armc.codegen.assembly import Assembly, Cursor
from armc.codegen.depthwise.tile import DepthwiseTile
from armc.codegen.families import Helium
from armc.codegen.routines import rounded_up
from armc.codegen.weight_order import Digit, WeightOrder


class HeliumTile(DepthwiseTile):
    """Eight channels are the lanes. Two taps' products fit 16 bits, and an offset makes their sum positive.

    Such sums are added as words, and their upper halves apart, which gives the odd channels' totals. Taking those from
    the words' totals leaves the even channels'.
    """

    family = Helium
    most_pixels = 2
    block = 8
    _OFFSET = 2**15 - 1

    @property
    def _pairs(self) -> int:
        return rounded_up(self.rows * self.taps, 2) // 2

    @property
    def excess(self) -> int:
        return self._pairs * self._OFFSET

    @property
    def order(self) -> WeightOrder:
        blocks, lanes = Digit("channel", 8, self.padded_channels // 8), Digit("channel", 1, 8)
        return WeightOrder(blocks, Digit("row", 1, self.rows), Digit("tap", 1, self.taps), lanes)

    def _assembly(self) -> Assembly:
        asm, reach = Helium(spare="r12"), Helium.BYTE_VECTOR_REACH
        offsets = [row * self.row_pitch + tap * self.tap_pitch for row in range(self.rows) for tap in range(self.taps)]
        # A pair has one tap from each half of the window, so that each half's cursor moves in small steps.
        sources, weights, out = (Cursor(asm, "r0"), Cursor(asm, "r4")), Cursor(asm, "r1"), Cursor(asm, "r3")
        asm.emit("mov r4, r0")
        sources[1].settle(offsets[self._pairs % len(offsets)])
        asm.set("r5", self._OFFSET)
        asm.set("r6", -(2**16))
        asm.set("r8", 1)
        if self.gives_codes:
            asm.emit("ldr r7, [r2], #4")
        for channels in asm.groups(self.channels, self.block, *sources, weights, out, counter="lr"):
            for pair in range(self._pairs):
                taps = range(pair, len(offsets), self._pairs)
                for half, tap in enumerate(taps):
                    asm.emit(f"vldrb.s16 q{4 + half}, {weights.at(8 * tap, reach)}")
                for pixel in range(self.pixels):
                    self._add_pair(asm, sources, [offsets[tap] + pixel * self.pixel_pitch for tap in taps], pixel, pair)
            if self.gives_codes:
                rescaling.helium_load_block(asm, "r2")
            for pixel in range(self.pixels):
                asm.emit(f"vmla.s32 q{2 * pixel}, q{2 * pixel + 1}, r6")
                if self.gives_codes:
                    rescaling.helium_rescale(asm, 2 * pixel, "r7")
                    asm.store_lanes(f"vstrb.16 q{2 * pixel}, {out.at(pixel * self.pitch, reach)}", 16, channels)
                else:
                    out.settle(4 * pixel * self.padded_channels)
                    asm.emit(*rescaling.helium_interleaved("vst2", 2 * pixel, "r3"))
                    out.drift += 32
            for source in sources:
                source.skip(self.block)
            weights.skip(self.block * len(offsets))
            out.skip(self.block if self.gives_codes else 4 * self.block)
        return asm

    def _add_pair(self, asm: Helium, sources: tuple[Cursor, Cursor], offsets: list[int], pixel: int, pair: int) -> None:
        words, upper_halves = f"q{2 * pixel}", f"q{2 * pixel + 1}"
        both = "q6" if pair else words
        asm.emit(f"vldrb.s16 {both}, {sources[0].walk_to(offsets[0], Helium.BYTE_VECTOR_REACH)}")
        asm.emit(f"vmlas.s16 {both}, q4, r5")
        if len(offsets) == 2:
            asm.emit(f"vldrb.s16 q7, {sources[1].walk_to(offsets[1], Helium.BYTE_VECTOR_REACH)}")
            asm.emit("vmul.i16 q7, q7, q5", f"vadd.i16 {both}, {both}, q7")
        if pair:  # a product with 1 adds too, in the pipe that is free
            asm.emit(f"vmla.s32 {words}, q6, r8", "vshr.u32 q7, q6, #16", f"vmla.s32 {upper_halves}, q7, r8")
        else:
            asm.emit(f"vshr.u32 {upper_halves}, {words}, #16")

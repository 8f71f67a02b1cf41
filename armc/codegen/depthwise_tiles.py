"""The inner loops of a depthwise convolution: a few neighbouring pixels of one row, channel after channel."""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from armc.codegen import rescaling
from armc.codegen.assembly import Assembly, Cursor, Family
from armc.codegen.families import Dsp, Helium, Thumb
from armc.codegen.routines import Routine, c_routine, rounded_up
from armc.codegen.tiles import Tile
from armc.codegen.weight_order import Digit, WeightOrder

MOST_PRODUCTS = 160  # of one channel in a tile, whose code has no loop over the taps
_TAPS_IN_REGISTERS = 3


@dataclass(frozen=True, kw_only=True)
class DepthwiseTile(Tile, ABC):
    rows: int
    taps: int  # in a row
    row_pitch: int
    tap_pitch: int
    pixel_pitch: int  # from one window to the next

    block = 1

    @property
    def excess(self) -> int:
        """What every sum has too much, for the bias to take away."""
        return 0

    @property
    @abstractmethod
    def order(self) -> WeightOrder:
        """On the axes `channel`, `row` and `tap`."""

    @abstractmethod
    def _assembly(self) -> Assembly: ...

    def stored(self, weights: np.ndarray) -> np.ndarray:
        return self.order.arranged(weights[..., 0], "channel", "row", "tap")

    def _tap_groups(self) -> Iterator[range]:
        for first in range(0, self.taps, _TAPS_IN_REGISTERS):
            yield range(first, min(first + _TAPS_IN_REGISTERS, self.taps))

    def _readers(self, taps: range) -> list[tuple[int, list[tuple[int, int]]]]:
        """For each offset in a row, the pixels that read it, each with its tap's place in `taps`."""
        readers = defaultdict(list)
        for pixel in range(self.pixels):
            for place, tap in enumerate(taps):
                readers[pixel * self.pixel_pitch + tap * self.tap_pitch].append((pixel, place))
        return sorted(readers.items())

    def routine(self) -> Routine:
        comment = f"Depthwise, {self.rows} x {self.taps} taps, for {self.pixels} x {self.channels} results."
        summing = [
            f"const int8_t *window = x + pixel * {self.pixel_pitch} + channel;",
            f"int32_t sum = {self.excess};",
            f"for (int32_t row = 0; row < {self.rows}; row++)",
            f"    for (int32_t tap = 0; tap < {self.taps}; tap++)",
            f"        sum += window[row * {self.row_pitch} + tap * {self.tap_pitch}]",
            f"            * weights[{self.order.index()}];",
        ]
        parameters, twin = self._parameters("x"), self._twin(summing)
        products = self.pixels * self.rows * self.taps
        if products > MOST_PRODUCTS:
            return c_routine("depthwise", comment, parameters, twin, self.channels * (7 * products + 20))
        return self._assembly().routine("depthwise", comment, parameters, twin)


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


DEPTHWISE_TILES: dict[Family, type[DepthwiseTile]] = {tile.family: tile for tile in (ThumbTile, DspTile, HeliumTile)}
depthwise_routine = functools.lru_cache(maxsize=1024)(DepthwiseTile.routine)

"""The dense tile for the DSP extension."""

import numpy as np

from armc.codegen import rescaling
from armc.codegen.assembly import Assembly, Cursor
from armc.codegen.dense.tile import DenseTile
from armc.codegen.families import Dsp, listed
from armc.codegen.weight_order import Digit, WeightOrder


class DspTile(DenseTile):
    """Up to two pixels by four channels, with SMLAD.

    A halfword of tame weights is 256 * w1 + w0, for two channels, and is multiplied as it is. SXTB16 then leaves w0,
    whose sum is taken from the other at the end. That saves half of the widening.
    """

    family = Dsp
    most_pixels = 2
    block = 4
    step = 4

    @staticmethod
    def are_tame(weights: np.ndarray) -> bool:
        """The halfwords must fit 16 bits, and a sum 24."""
        magnitudes = np.abs(weights.reshape(len(weights), -1).astype(np.int16))
        return bool(magnitudes.max() < 128 and 128 * magnitudes.sum(1, np.int64).max() < 2**23)

    @property
    def order(self) -> WeightOrder:
        blocks, steps = Digit("channel", 4, self.padded_channels // 4), Digit("k", 4, self.depth // 4)
        word = Digit("k", 2, 2), Digit("channel", 1, 2)
        return WeightOrder(blocks, steps, Digit("k", 1, 2), Digit("channel", 2, 2), *word)

    def _encoded(self, weights: np.ndarray) -> np.ndarray:
        if not self.has_tame_weights:
            return weights
        return (256 * weights[1::2] + weights[::2]).astype("<i2").view(np.int8)

    def _decoded(self) -> str:
        return "(*w + (channel % 2 && w[-1] < 0))" if self.has_tame_weights else "*w"

    def _start_staging(self) -> tuple[Assembly, str, str]:
        return Dsp(spare="r3"), "lr", "r12"

    def _stage_step(self, source: Cursor, target: Cursor, codes: int) -> None:
        asm = source.asm
        asm.emit(f"ldr r3, {source.at(0, Dsp.REACH)}", "sxtb16 r2, r3", "sxtb16 r3, r3, ror #8")
        asm.emit(f"str r2, {target.at(0, Dsp.REACH)}")
        asm.emit(f"str r3, {target.at(4 * self.pixels, Dsp.REACH)}")

    def _totals(self, channel: int) -> list[str]:
        """For each pixel."""
        return [f"r{4 + 4 * pixel + channel}" for pixel in range(self.pixels)]

    def _multiply(self) -> Assembly:
        asm = Dsp(spare="r2")
        operands, table, out = asm.spill("r0"), asm.slot(), asm.spill("r3")
        zero_point = ""
        if self.gives_codes:
            asm.emit("ldr r3, [r2], #4", f"str r2, {table}")
            zero_point = asm.spill("r3")
        depth_counter = "r8" if self.pixels == 1 else ""
        for channels in asm.groups(self.channels, self.block):
            asm.emit(f"ldr r0, {operands}")
            # The last block of an odd layer is a second copy of the code, so it is kept short.
            most = min(4 * self.unroll // self.pixels, 16) if channels == self.block else 2
            for step in asm.unrolled(self.depth // 4, most, counter=depth_counter, peeled=1):
                if self.pixels == 1:
                    asm.load_words(["r2", "r3"], "r0")
                for half in (0, 1):
                    if self.pixels == 2:
                        asm.load_words(["r2", "r3"], "r0")
                    words = ["r2", "r3"] if self.pixels == 2 else [f"r{2 + half}"]
                    self._products(asm, words, starts=step == half == 0)
            self._store(asm, channels, table, zero_point, out)
        return asm

    def _products(self, asm: Dsp, words: list[str], *, starts: bool) -> None:
        """Of each pixel's word of two codes with four channels' weights."""

        def accumulate(channel: int, weights: str) -> list[str]:
            pairs = zip(self._totals(channel), words, strict=True)
            if starts:
                return [f"smuad {total}, {word}, {weights}" for total, word in pairs]
            return [f"smlad {total}, {word}, {weights}, {total}" for total, word in pairs]

        if self.has_tame_weights:
            asm.load_words(["r12", "lr"], "r1")
            for even, weights in ((0, "r12"), (2, "lr")):
                asm.emit(*accumulate(even + 1, weights), f"sxtb16 {weights}, {weights}", *accumulate(even, weights))
        else:
            for even in (0, 2):
                asm.emit("ldr r12, [r1], #4", "sxtb16 lr, r12, ror #8", "sxtb16 r12, r12")
                asm.emit(*accumulate(even, "r12"), *accumulate(even + 1, "lr"))

    def _store(self, asm: Dsp, channels: int, table: str, zero_point: str, slot: str) -> None:
        own = ["r2", "r3", "r12", "lr"]  # a bias or a multiplier for each channel
        if self.has_tame_weights:
            for odd in (1, 3):
                pairs = zip(self._totals(odd), self._totals(odd - 1), strict=True)
                asm.emit(*(f"sub {both}, {both}, {even}" for both, even in pairs))
        shifts = ["", ", asr #8", "", ", asr #8"] if self.has_tame_weights else ["", "", "", ""]
        if self.gives_codes:
            asm.emit(f"ldr r0, {table}", f"ldm r0!, {listed(own)}")
        else:
            asm.emit(*(f"mov {bias}, #0" for bias in own))
        for channel in range(channels):
            asm.emit(*(f"add {total}, {own[channel]}, {total}{shifts[channel]}" for total in self._totals(channel)))
        if self.gives_codes:
            asm.emit(f"ldm r0!, {listed(own)}", f"str r0, {table}", f"ldr r0, {zero_point}")
            for channel in range(channels):
                for total in self._totals(channel):
                    rescaling.dsp_rescale(asm, total, own[channel], "r0")

        store, size, pitch = ("strb", 1, self.pitch) if self.gives_codes else ("str", 4, self.padded_channels)
        out = Cursor(asm, "r0")
        asm.emit(f"ldr r0, {slot}", f"add r2, r0, #{size * self.block}", f"str r2, {slot}")
        for pixel in range(self.pixels):
            for channel in range(channels):
                place = out.at(size * (pixel * pitch + channel), Dsp.REACH)
                asm.emit(f"{store} {self._totals(channel)[pixel]}, {place}")

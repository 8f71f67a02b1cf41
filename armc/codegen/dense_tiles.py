"""The inner loops of a plain convolution or a linear layer: a few pixels by all channels.

`stage` gathers each pixel's window into scratch, in the form in which the family multiplies it. `multiply` then reads
all weights once. So the output can overwrite what has been staged.
"""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from armc.codegen import rescaling
from armc.codegen.assembly import Assembly, Cursor, Family
from armc.codegen.families import Dsp, Helium, Thumb, listed
from armc.codegen.routines import CODES_IN, Routine, c_routine, rounded_up
from armc.codegen.tiles import Tile
from armc.codegen.weight_order import Digit, WeightOrder

_STAGE_PARAMETERS = [CODES_IN, "int8_t *operands"]


@dataclass(frozen=True)
class Patch:
    """Where a window's codes lie: in rows, each of one or more runs of neighbouring bytes."""

    rows: int
    row_pitch: int
    runs: int
    run_pitch: int
    run_bytes: int
    pixel_pitch: int  # from one window to the next
    is_aligned: bool  # every run starts at a multiple of 4


@dataclass(frozen=True, kw_only=True)
class DenseTile(Tile, ABC):
    patch: Patch
    has_tame_weights: bool  # see `are_tame`

    step: ClassVar[int]  # the codes of a window that are staged and multiplied at once

    @staticmethod
    def are_tame(weights: np.ndarray) -> bool:
        """Whether they are safe from overflow in the family's densest form of product."""
        return True

    @property
    def run_depth(self) -> int:
        """A run is padded to whole steps, and its weights with zeros."""
        return rounded_up(self.patch.run_bytes, self.step)

    @property
    def depth(self) -> int:
        return rounded_up(self.patch.rows * self.patch.runs * self.run_depth, self.step)

    # Unless a family says otherwise, four codes are staged as two words, and the pixels' words alternate.
    @property
    def slot_bytes(self) -> int:
        """From one pixel's operands to the next's."""
        return 4

    @property
    def step_bytes(self) -> int:
        """From one step of a pixel's operands to the next."""
        return 8 * self.pixels

    @property
    def operand_bytes(self) -> int:
        return 2 * self.pixels * self.depth

    @property
    @abstractmethod
    def order(self) -> WeightOrder:
        """On the axes `channel` and `k`, the place in the window."""

    def _encoded(self, weights: np.ndarray) -> np.ndarray:
        return weights

    def _decoded(self) -> str:
        """In C, the weight that `*w` stands for."""
        return "*w"

    @abstractmethod
    def _start_staging(self) -> tuple[Assembly, str, str]:
        """The function so far, and registers in which to count the steps of a run and the rows."""

    @abstractmethod
    def _stage_step(self, source: Cursor, target: Cursor, codes: int) -> None: ...

    @abstractmethod
    def _multiply(self) -> Assembly: ...

    @property
    def _has_assembly(self) -> bool:
        return True

    def stored(self, weights: np.ndarray) -> np.ndarray:
        """From [channels, height, width, input channels] to bytes in reading order."""
        runs = weights.reshape(len(weights), -1, self.patch.run_bytes).astype(np.int16)
        padded = np.pad(runs, [(0, 0), (0, 0), (0, self.run_depth - self.patch.run_bytes)])
        return self._encoded(self.order.arranged(padded.reshape(len(weights), -1), "channel", "k"))

    def _operand(self) -> str:
        """The twins' place for code `k` of `pixel`."""
        return f"operands[pixel * {self.slot_bytes} + k / {self.step} * {self.step_bytes} + k % {self.step}]"

    def _stage(self, pixels: int) -> Assembly:
        patch, (asm, step_counter, row_counter) = self.patch, self._start_staging()
        source, target = Cursor(asm, "r0"), Cursor(asm, "r1")
        whole_steps, codes_left = divmod(patch.run_bytes, self.step)
        most_steps = min(self.unroll, 12) * self.step // 4  # a wider step takes less code
        most_runs = most_steps // (whole_steps + int(codes_left > 0))
        most_rows = most_runs // patch.runs
        run_bytes = self.run_depth * self.step_bytes // self.step
        for _ in asm.unrolled(pixels, most_rows // patch.rows, source, target):
            for _ in asm.unrolled(patch.rows, most_rows, source, target, counter=row_counter):
                for _ in asm.unrolled(patch.runs, most_runs, source, target):
                    for _ in asm.unrolled(whole_steps, most_steps, source, target, counter=step_counter):
                        self._stage_step(source, target, self.step)
                        source.skip(self.step)
                        target.skip(self.step_bytes)
                    if codes_left:
                        self._stage_step(source, target, codes_left)
                    source.skip(patch.run_pitch - whole_steps * self.step)
                    target.skip(run_bytes - whole_steps * self.step_bytes)
                source.skip(patch.row_pitch - patch.runs * patch.run_pitch)
            source.skip(patch.pixel_pitch - patch.rows * patch.row_pitch)
            target.skip(self.slot_bytes - patch.rows * patch.runs * run_bytes)
        return asm

    def stage(self, pixels: int) -> Routine:
        """For so many neighbouring pixels."""
        patch = self.patch
        comment = f"Gathers {pixels} x {patch.rows * patch.runs * patch.run_bytes} codes."
        twin = f"""
            for (int32_t pixel = 0; pixel < {pixels}; pixel++)
                for (int32_t run = 0; run < {patch.rows * patch.runs}; run++) {{
                    const int8_t *codes = x + pixel * {patch.pixel_pitch};
                    codes += run / {patch.runs} * {patch.row_pitch} + run % {patch.runs} * {patch.run_pitch};
                    for (int32_t k = run * {self.run_depth}; k < run * {self.run_depth} + {patch.run_bytes}; k++)
                        {self._operand()} = *codes++;
                }}"""
        if not self._has_assembly:
            return c_routine("stage", comment, _STAGE_PARAMETERS, twin, 12 * pixels * self.depth)
        return self._stage(pixels).routine("stage", comment, _STAGE_PARAMETERS, twin)

    def multiply(self) -> Routine:
        comment = f"Multiplies {self.pixels} x {self.depth} codes by the weights of {self.channels} channels."
        parameters = self._parameters("operands")
        summing = [
            "int32_t sum = 0;",
            f"for (int32_t k = 0; k < {self.depth}; k++) {{",
            f"    const int8_t *w = weights + {self.order.index()};",
            f"    sum += {self._operand()} * {self._decoded()};",
            "}",
        ]
        twin = self._twin(summing)
        if not self._has_assembly:
            return c_routine("multiply", comment, parameters, twin, 24 * self.pixels * self.channels * self.depth)
        return self._multiply().routine("multiply", comment, parameters, twin)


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


class HeliumTile(DenseTile):
    """Up to three pixels by two channels, or one by four, with VMLADAV: 16 products into a scalar register.

    The sums of eight channels meet on the stack, and are rescaled as vectors.
    """

    family = Helium
    most_pixels = 3
    block = 8
    step = 16
    _OPERANDS = ("r5", "r7", "r9")  # for each pixel. The sums take the even registers
    _MOST_STEPS = 16  # in a loop

    @property
    def run_depth(self) -> int:
        """Runs are packed: what a vector brings too many, the next overwrites."""
        return self.patch.run_bytes

    @property
    def slot_bytes(self) -> int:
        return self.depth

    @property
    def step_bytes(self) -> int:
        return self.step

    @property
    def operand_bytes(self) -> int:
        overshoot = self.step if self.patch.run_bytes % self.step else 0
        return self.pixels * self.depth + overshoot

    @property
    def _together(self) -> int:
        return 4 if self.pixels == 1 else 2

    @property
    def order(self) -> WeightOrder:
        passes = Digit("channel", self._together, self.padded_channels // self._together)
        steps = Digit("k", 16, self.depth // 16)
        return WeightOrder(passes, steps, Digit("channel", 1, self._together), Digit("k", 1, 16))

    def _start_staging(self) -> tuple[Assembly, str, str]:
        return Helium(spare="r3"), "r2", "r12"

    def _stage_step(self, source: Cursor, target: Cursor, codes: int) -> None:
        asm = source.asm
        asm.emit(f"vldrb.8 q0, {source.walk_to(0, Helium.BYTE_VECTOR_REACH)}")
        asm.emit(f"vstrb.8 q0, {target.walk_to(0, Helium.BYTE_VECTOR_REACH)}")

    def _multiply(self) -> Assembly:
        asm = Helium(spare="r0")
        operands = [Cursor(asm, register) for register in self._OPERANDS[: self.pixels]]
        for pixel, cursor in enumerate(operands):
            asm.emit(f"mov {cursor.register}, r0")
            cursor.skip(pixel * self.depth)
            if (pixel + 1) * self.depth > Helium.WORD_VECTOR_REACH.stop:
                cursor.settle()
        if not self.gives_codes:
            self._sum(asm, operands, "r3", self.padded_channels)
            return asm

        asm.reserve(4 * self.block * self.pixels)  # the sums, at sp
        table = asm.reserve(8)  # the pointer to the table, and the zero point
        out = Cursor(asm, "r3")
        asm.emit("ldr r4, [r2], #4", f"strd r2, r4, [sp, #{table}]")
        has_depth_loop = self.depth // 16 > self._MOST_STEPS + 2
        for channels in asm.groups(self.channels, self.block, out, counter="" if has_depth_loop else "r12"):
            asm.emit("mov r11, sp")
            self._sum(asm, operands, "r11", self.block)
            asm.emit(f"ldrd r2, r4, [sp, #{table}]", "mov r11, sp")
            rescaling.helium_load_block(asm, "r2")
            asm.emit(f"str r2, [sp, #{table}]")
            for pixel in range(self.pixels):
                asm.emit(*rescaling.helium_interleaved("vld2", 0, "r11"))
                rescaling.helium_rescale(asm, 0, "r4")
                asm.store_lanes(f"vstrb.16 q0, {out.at(pixel * self.pitch, Helium.BYTE_VECTOR_REACH)}", 16, channels)
            out.skip(self.block)
        return asm

    @property
    def _keeps_operands(self) -> bool:
        """Whether q2 to q7 hold them all, for every channel."""
        return self.depth // 16 * self.pixels <= 6

    def _vector(self, pixel: int, step: int) -> str:
        return f"q{2 + step * self.pixels + pixel}" if self._keeps_operands else f"q{2 + pixel}"

    def _total(self, pixel: int, channel: int) -> str:
        return f"r{2 * (pixel * self._together + channel)}"

    def _sum(self, asm: Helium, operands: list[Cursor], sums: str, channels: int) -> None:
        """Stores the sums of so many channels, pixel by pixel."""
        if self._keeps_operands:
            for step in range(self.depth // 16):
                for pixel, cursor in enumerate(operands):
                    asm.emit(f"vldrw.32 {self._vector(pixel, step)}, {cursor.at(16 * step, Helium.WORD_VECTOR_REACH)}")
        with asm.loop(channels // self._together, *operands, counter="lr"):
            put_off = ""
            for step in asm.unrolled(self.depth // 16, self._MOST_STEPS, *operands, counter="r12", peeled=2):
                put_off = self._products(asm, operands, step, put_off)
            asm.emit(put_off)
            for cursor in operands:
                cursor.skip(-self.depth)
            self._store_sums(asm, sums)

    def _products(self, asm: Helium, operands: list[Cursor], step: int, put_off: str) -> str:
        """Loads and products alternate, since each has a pipe of its own. So the last product is not emitted but
        given back, to follow the next step's first load."""
        dot = "vmladava.s8" if step else "vmladav.s8"
        lines = []
        for channel in range(self._together):
            weights = f"q{channel % 2}"
            lines.append(f"vldrw.32 {weights}, [r1], #16")
            if channel == 0 and put_off:
                lines.append(put_off)
            for pixel, cursor in enumerate(operands):
                if channel == 0 and not self._keeps_operands:
                    lines.append(f"vldrw.32 {self._vector(pixel, step)}, {cursor.at(0, Helium.WORD_VECTOR_REACH)}")
                lines.append(f"{dot} {self._total(pixel, channel)}, {self._vector(pixel, step)}, {weights}")
        for cursor in operands:
            cursor.skip(16)
        asm.emit(*lines[:-1])
        return lines[-1]

    def _store_sums(self, asm: Helium, pointer: str) -> None:
        """The first pixel's come last, and move the pointer on."""
        pitch = 4 * (self.block if self.gives_codes else self.padded_channels)
        sums = Cursor(asm, pointer)
        for pixel in range(1, self.pixels):
            place = sums.at(pixel * pitch, Dsp.DOUBLE_WORD_REACH)
            asm.emit(f"strd {self._total(pixel, 0)}, {self._total(pixel, 1)}, {place}")
        sums.settle()
        for first in range(0, self._together, 2):
            asm.emit(f"strd {self._total(0, first)}, {self._total(0, first + 1)}, [{pointer}], #8")


DENSE_TILES: dict[Family, type[DenseTile]] = {tile.family: tile for tile in (ThumbTile, DspTile, HeliumTile)}
stage_routine = functools.lru_cache(maxsize=1024)(DenseTile.stage)
multiply_routine = functools.lru_cache(maxsize=1024)(DenseTile.multiply)

"""The dense tile for Helium."""

from armc.codegen import rescaling
from armc.codegen.assembly import Assembly, Cursor
from armc.codegen.dense.tile import DenseTile
from armc.codegen.families import Dsp, Helium
from armc.codegen.weight_order import Digit, WeightOrder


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

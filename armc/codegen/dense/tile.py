"""What the families' dense tiles share, with their twins in C."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from armc.codegen.assembly import Assembly, Cursor
from armc.codegen.routines import CODES_IN, Routine, c_routine, rounded_up
from armc.codegen.tiles import Tile
from armc.codegen.weight_order import WeightOrder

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

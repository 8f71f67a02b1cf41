"""A tile is the routine that computes all channels of a few pixels. This is what every kind has in common."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from armc.codegen import rescaling
from armc.codegen.assembly import Family
from armc.codegen.routines import CODES_OUT, rounded_up


@dataclass(frozen=True, kw_only=True)
class Tile:
    pixels: int
    channels: int
    pitch: int  # from one pixel's codes to the next's
    gives_codes: bool  # or else sums for `exact_rescale`, `padded_channels` to a pixel
    is_rectified: bool  # the lowest code stands for zero, as after a ReLU
    unroll: int  # about how many steps in a loop's body its work repays

    family: ClassVar[Family]
    most_pixels: ClassVar[int]
    block: ClassVar[int]  # the channels that are finished together

    @property
    def padded_channels(self) -> int:
        return rounded_up(self.channels, max(self.block, rescaling.EXACT_BLOCK))

    def table(self, sums: rescaling.Sums) -> np.ndarray:
        if self.gives_codes:
            return sums.quick_table(self.family, self.block, is_rectified=self.is_rectified)
        return sums.exact_table()

    def _parameters(self, source: str) -> list[str]:
        result = CODES_OUT if self.gives_codes else "int32_t *sums"
        return [f"const int8_t *{source}", "const int8_t *weights", "const int32_t *rescale", result]

    def _twin(self, summing: list[str]) -> str:
        """`summing` is the C that defines `sum` for `pixel` and `channel`."""
        if self.gives_codes:
            target = f"out[pixel * {self.pitch} + channel]"
            ending = rescaling.quick_twin(self.family, self.block, target, is_rectified=self.is_rectified)
        else:
            ending = [f"sums[pixel * {self.padded_channels} + channel] = sum;"]
        lines = [
            f"for (int32_t pixel = 0; pixel < {self.pixels}; pixel++)",
            f"    for (int32_t channel = 0; channel < {self.channels}; channel++) {{",
            *(f"        {line}" for line in [*summing, *ending]),
            "    }",
        ]
        return "\n".join(lines)

"""What the families' depthwise tiles share, with their twins in C."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from armc.codegen.assembly import Assembly
from armc.codegen.routines import Routine, c_routine
from armc.codegen.tiles import Tile
from armc.codegen.weight_order import WeightOrder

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

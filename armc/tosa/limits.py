"""The sizes that an Ethos-U takes in one operation."""

from typing import NamedTuple

# Past these, Vela splits a convolution into many small ones.
MAX_STRIDE, MAX_DILATION = 3, 2
MAX_PADDED_AVERAGE = 8  # a side of a window whose padding is left out of the count


class WindowLimit(NamedTuple):
    height: int
    area: int

    def admits(self, height: int, width: int) -> bool:
        return height <= self.height and height * width <= self.area

    def __str__(self) -> str:
        return f"{self.height} rows and {self.area:,} elements"


# These hold for the U65 too. A kernel is measured with its dilation.
U55_KERNEL = WindowLimit(64, 4096)
U55_POOL = WindowLimit(256, 65536)

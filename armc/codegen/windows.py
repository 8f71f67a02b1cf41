"""Slides a window over a picture, so that the tiles inside never meet an edge.

If a layer is padded, the rows under its window are first copied to a band in scratch, which has the padding around it.
A very long row is taken in spans.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from armc.codegen.assembly import Family
from armc.codegen.copying import copy_routine, fill_routine
from armc.codegen.layers import Picture, Window
from armc.codegen.routines import CODES_IN, CODES_OUT, Loops, Routine, Scratch, c_routine, rounded_up

_SMALL_BAND_BYTES = 2560  # a band may take this much, or an eighth of the picture


@dataclass(frozen=True)
class Span:
    """A stretch of one output row, and the input columns that it reads."""

    pixels: int
    before: int  # columns of padding
    inside: int
    after: int


class Windows:
    def __init__(
        self, family: Family, source: Picture, result: Picture, window: Window, tile_pixels: int, repeats: int = 1
    ) -> None:
        """Spans are whole tiles where they can be. The band has each channel `repeats` times."""
        self._family, self._window, self._repeats = family, window, repeats
        self._batch, self._height, self._width, self._channels = source
        _, self._rows, self._columns, self._out_channels = result
        self.has_band = repeats > 1 or is_padded(source, result, window)

        self._span_pixels = self._columns
        column_bytes = self._channels * repeats
        self.row_pitch = self._width * column_bytes * window.dilation[0]
        if self.has_band:
            room = max(_SMALL_BAND_BYTES, self._height * self._width * self._channels // 8)
            # With less than twice the window's reach, most of what is copied would be copied again.
            columns = max(room // (window.taps[0] * column_bytes), 2 * window.reach(1))
            fitting = (columns - window.reach(1)) // window.stride[1] + 1
            if fitting < self._columns:
                self._span_pixels = min(max(fitting // tile_pixels, 1) * tile_pixels, self._columns)
            self.row_pitch = rounded_up(self._reach(self._span_pixels) * column_bytes, 4)
        self.tap_pitch = column_bytes * window.dilation[1]
        self.pixel_pitch = column_bytes * window.stride[1]
        self.spans = [self._span(first) for first in range(0, self._columns, self._span_pixels)]

    @property
    def are_aligned(self) -> bool:
        """Whether every row of every window starts at a multiple of 4."""
        rows = self.row_pitch if self.has_band else self._width * self._channels
        return rows % 4 == 0 and (self.pixel_pitch % 4 == 0 or self._columns == 1)

    def _reach(self, pixels: int) -> int:
        return (pixels - 1) * self._window.stride[1] + self._window.reach(1)

    def _left(self, pixel: int) -> int:
        return pixel * self._window.stride[1] - self._window.padding[1]

    def _span(self, first: int) -> Span:
        pixels = min(self._span_pixels, self._columns - first)
        left, columns = self._left(first), self._reach(pixels)
        before = min(max(-left, 0), columns)
        inside = max(min(left + columns, self._width) - max(left, 0), 0)
        return Span(pixels, before, inside, columns - before - inside)

    def walk(self, c: Loops, scratch: Scratch) -> Iterator[int]:
        """Writes the loops over `x`, padded with `padding`. Inside them it gives the number of pixels, whose first
        window the C variable `window` then points to."""
        row_bytes = self._width * self._channels
        band = scratch.take(self._window.taps[0] * self.row_pitch) if self.has_band else ""
        with c.loop("picture", self._batch):
            with c.loop("row", self._rows):
                if not self.has_band:
                    c.line(f"const int8_t *window = x + row * {self._window.stride[0] * row_bytes};")
                    yield self._columns
                else:
                    first = 0
                    for span, alike in itertools.groupby(self.spans):
                        count = len(list(alike))
                        with c.loop("span", count):
                            self._fill_band(c, band, span, first, count)
                            c.line(f"const int8_t *window = {band};")
                            yield span.pixels
                        first += count * span.pixels
            c.line(f"x += {self._height * row_bytes};", 0)

    def _fill_band(self, c: Loops, band: str, span: Span, first: int, count: int) -> None:
        """For one of `count` like spans, which begin at the pixel `first`."""
        window = self._window
        with c.loop("tap", window.taps[0]):
            c.line(f"int32_t from = row * {window.stride[0]} + tap * {window.dilation[0]} - {window.padding[0]};")
            c.line(f"int8_t *to = {band} + tap * {self.row_pitch};")
            self._pad_row(c, span)
            if span.inside:
                self._copy_row(c, span, first, count)
            else:
                c.line("(void)from, (void)x;", 0)

    @property
    def _share_inside(self) -> float:
        """Of the rows that the band takes, those that are the picture's and not padding."""
        window = self._window
        tops = np.arange(self._rows) * window.stride[0] - window.padding[0]
        rows = np.add.outer(tops, np.arange(window.taps[0]) * window.dilation[0])
        return float(np.mean((rows >= 0) & (rows < self._height)))

    def _pad_row(self, c: Loops, span: Span) -> None:
        """The padding at the sides stays in place from row to row, unless other spans use the band too."""
        has_sides = span.before + span.after > 0
        fill = fill_routine(self._family, self.row_pitch)
        if span.inside == 0 or (has_sides and len(self.spans) > 1):
            c.call(fill, "to", "padding")
            return
        condition, share = f"(uint32_t)from >= {self._height}", 1 - self._share_inside
        if has_sides:
            condition, share = f"row == 0 || {condition}", share + (1 - share) / self._rows
        if share > 0:
            with c.block(f"if ({condition})", share, 2):
                c.call(fill, "to", "padding")

    def _copy_row(self, c: Loops, span: Span, first: int, count: int) -> None:
        row_bytes = self._width * self._channels
        start = max(self._left(first), 0) * self._channels
        step = span.pixels * self._window.stride[1] * self._channels if count > 1 else 0
        skipped = span.before * self._channels * self._repeats
        is_aligned = all(amount % 4 == 0 for amount in (row_bytes, start, step, skipped))
        with c.block(f"if ((uint32_t)from < {self._height})", self._share_inside, 2):
            source = f"x + from * {row_bytes} + span * {step} + {start}"
            c.call(self._copy(span.inside * self._channels, is_aligned), source, f"to + {skipped}")

    def _copy(self, size: int, is_aligned: bool) -> Routine:
        if self._repeats == 1:
            return copy_routine(self._family, size, is_aligned)
        body = f"""
            for (int32_t i = 0; i < {size}; i++)
                for (int32_t again = 0; again < {self._repeats}; again++)
                    *out++ = x[i];"""
        comment = f"Repeats each of {size} codes."
        return c_routine("repeat", comment, [CODES_IN, CODES_OUT], body, size * (3 + 2 * self._repeats))

    def lead_after_staging(self, tile_pixels: int) -> int:
        """For tiles that have read their windows before they write, and may run on into the next row."""
        pixels = np.arange(self._batch * self._rows * self._columns)
        return self._lead((pixels // tile_pixels + 1) * tile_pixels)

    def lead_while_reading(self, tile_pixels: int) -> int:
        """For tiles that write some channels before they read the others."""
        pixels = np.arange(self._batch * self._rows * self._columns)
        columns = pixels % self._columns
        if not self.has_band:
            return self._lead(pixels - columns % tile_pixels)
        span_ends = np.minimum((columns // self._span_pixels + 1) * self._span_pixels, self._columns)
        return self._lead(pixels - columns + span_ends)

    def _lead(self, first_unread: np.ndarray) -> int:
        """`first_unread` is, as each pixel is written, the first one whose window is still needed."""
        window = self._window
        tops = np.clip(np.arange(self._rows) * window.stride[0] - window.padding[0], 0, self._height)
        lefts = np.clip(np.arange(self._columns) * window.stride[1] - window.padding[1], 0, self._width)
        rows = np.add.outer(np.arange(self._batch) * self._height, tops)
        starts = np.add.outer(rows * self._width, lefts).reshape(-1) * self._channels
        needed_from = np.minimum.accumulate(starts[::-1])[::-1]
        written_to = (np.arange(len(starts)) + 1) * self._out_channels
        is_early = first_unread < len(starts)
        return int(np.max(written_to[is_early] - needed_from[first_unread[is_early]], initial=0))


def is_padded(source: Picture, result: Picture, window: Window) -> bool:
    ends = [(result[1 + axis] - 1) * window.stride[axis] + window.reach(axis) for axis in (0, 1)]
    return any(window.padding) or ends[0] > source[1] or ends[1] > source[2]


def even_share(count: int, most: int) -> int:
    """The size of the fewest parts of at most `most` that hold `count`, as even as they can be."""
    parts = -(-count // most)
    return -(-count // parts)

"""Convolutions and linear layers: the loops that feed the tiles."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from armc.codegen import rescaling
from armc.codegen.assembly import Family
from armc.codegen.copying import copy_routine
from armc.codegen.dense import DENSE_TILES, multiply_routine, stage_routine
from armc.codegen.dense.tile import Patch
from armc.codegen.depthwise import DEPTHWISE_TILES, depthwise_routine
from armc.codegen.depthwise.tile import MOST_PRODUCTS
from armc.codegen.layers import Convolution, Sum, Window
from armc.codegen.pooling import channel_sums
from armc.codegen.rescaling import Sums
from armc.codegen.routines import CODES_IN, CODES_OUT, Constant, Kernel, Loops, Routine, Scratch
from armc.codegen.tiles import Tile
from armc.codegen.windows import Windows, even_share, is_padded

# A step of unrolled code takes about 80 bytes, and saves some thousand instructions in so many products.
_PRODUCTS_PER_UNROLLED_STEP = 80_000
_PRODUCTS_PER_RESCALE = 20


def convolution(layer: Convolution, family: Family) -> Kernel:
    summing = _as_sum(layer)
    if summing is not None:
        return channel_sums(summing, family)
    layer = _with_long_rows(layer)
    if layer.groups > 1 and layer.weights.shape[3] == 1:
        return _depthwise(layer, family)
    return _Dense(layer, family).kernel()


def _as_sum(layer: Convolution) -> Sum | None:
    """A mean comes as a depthwise layer of ones, whose window is a whole row."""
    batch, height, width, channels = layer.input_shape
    is_whole_row = layer.window == Window(taps=(1, width)) and layer.output_shape == (batch, height, 1, channels)
    if channels > 1 and layer.groups == channels and is_whole_row and np.all(layer.weights == 1):
        return Sum(batch * height, width, channels, layer.bias, layer.input_zero_point, layer.rescale)
    return None


def _with_long_rows(layer: Convolution) -> Convolution:
    """The same work on the same bytes, in fewer and longer rows."""
    source, result, window = layer.input_shape, layer.output_shape, layer.window
    if window.taps == (1, 1) and source[:3] == result[:3] and window.stride == (1, 1) and not any(window.padding):
        pixels = math.prod(source[:3])
        return replace(layer, input_shape=(1, 1, pixels, source[3]), output_shape=(1, 1, pixels, result[3]))
    if source[2] == result[2] == window.taps[1] == 1 and window.padding[1] == 0:
        return replace(
            layer,
            input_shape=(source[0], 1, source[1], source[3]),
            output_shape=(result[0], 1, result[1], result[3]),
            window=Window(window.taps[::-1], window.stride[::-1], window.padding[::-1], window.dilation[::-1]),
            weights=layer.weights.swapaxes(1, 2),
        )
    return layer


def _sums(layer: Convolution, channels: slice = slice(None), excess: int = 0) -> Sums:
    """The tiles multiply codes as they are, so the input's zero point goes into the bias."""
    weights = layer.weights.reshape(len(layer.weights), -1)[channels].astype(np.int16)
    bias = layer.bias[channels].astype(np.int64) - layer.input_zero_point * weights.sum(1, np.int64) - excess
    multipliers, shifts = (
        np.broadcast_to(np.reshape(each, -1), len(layer.weights))[channels]
        for each in (layer.rescale.multipliers, layer.rescale.shifts)
    )
    rescale = replace(layer.rescale, multipliers=multipliers, shifts=shifts)
    return Sums(bias, 128 * np.abs(weights).sum(1, np.int64), rescale)


def _tile_settings(layer: Convolution, family: Family, pixels: int, channels: int) -> dict[str, Any]:
    """The fields of every `Tile`. Flash is spent on unrolling where the time goes."""
    work = math.prod(layer.output_shape) * (layer.weights[0].size + _PRODUCTS_PER_RESCALE)
    return {
        "pixels": pixels,
        "channels": channels,
        "pitch": layer.output_shape[3],
        "gives_codes": _sums(layer).are_quick(family),
        "is_rectified": layer.rescale.zero_point == -128,
        "unroll": min(max(work // _PRODUCTS_PER_UNROLLED_STEP, 2), 16),
    }


def _declare_sums(c: Loops, scratch: Scratch, tile: Tile) -> None:
    if not tile.gives_codes:
        c.line(f"int32_t *sums = (int32_t *)(void *)({scratch.take(4 * tile.pixels * tile.padded_channels)});")


def _call_tile(c: Loops, tile: Tile, routine: Routine, pixels: int, source: str, *pointers: str) -> None:
    """With the pointers to the weights, the table and the result. Sums are rescaled for the first `pixels`."""
    weights, table, out = pointers
    if tile.gives_codes:
        c.call(routine, source, weights, table, out)
        return
    c.call(routine, source, weights, table, "sums")
    with c.loop("each", pixels):
        own_sums, own_codes = f"sums + each * {tile.padded_channels}", f"{out} + each * {tile.pitch}"
        c.call(rescaling.exact_rescale(tile.family, tile.channels), own_sums, own_codes, table)


def _kernel(
    layer: Convolution, c: Loops, scratch: Scratch, weights: np.ndarray, table: np.ndarray, lead: int
) -> Kernel:
    parameters = [CODES_IN, CODES_OUT, "const int8_t *weights", "const int32_t *rescale"]
    arguments: list[Constant | int] = [Constant.of_bytes("weights", weights), Constant.of_words("rescale", table)]
    if scratch.size:
        parameters.insert(2, "int8_t *scratch")
    if is_padded(layer.input_shape, layer.output_shape, layer.window):
        parameters.append("int32_t padding")
        arguments.append(layer.input_zero_point)
    shapes = (" x ".join(map(str, shape)) for shape in (layer.input_shape, layer.weights.shape, layer.output_shape))
    comment = "A convolution of {} by {}, giving {}.".format(*shapes)
    return Kernel(c.routine("convolve", comment, parameters), tuple(arguments), scratch.size, lead)


def _depthwise(layer: Convolution, family: Family) -> Kernel:
    kind, window, channels = DEPTHWISE_TILES[family], layer.window, layer.output_shape[3]
    most_pixels = max(min(kind.most_pixels, MOST_PRODUCTS // math.prod(window.taps)), 1)
    pixels = even_share(layer.output_shape[2], most_pixels)
    windows = Windows(family, layer.input_shape, layer.output_shape, window, pixels, channels // layer.groups)
    tile = kind(
        rows=window.taps[0],
        taps=window.taps[1],
        row_pitch=windows.row_pitch,
        tap_pitch=windows.tap_pitch,
        pixel_pitch=windows.pixel_pitch,
        **_tile_settings(layer, family, pixels, channels),
    )
    c, scratch = Loops(), Scratch()
    _declare_sums(c, scratch, tile)

    def compute(count: int) -> None:
        routine = depthwise_routine(replace(tile, pixels=count))
        _call_tile(c, tile, routine, count, "window", "weights", "rescale", "out")
        c.line(f"out += {count * channels};")

    for count in windows.walk(c, scratch):
        if count >= pixels:
            with c.loop("tile", count // pixels):
                compute(pixels)
                c.line(f"window += {pixels * windows.pixel_pitch};")
        if count % pixels:
            compute(count % pixels)
    table = tile.table(_sums(layer, excess=tile.excess))
    return _kernel(layer, c, scratch, tile.stored(layer.weights), table, windows.lead_while_reading(pixels))


def _patch(layer: Convolution, windows: Windows) -> Patch:
    (rows, taps), channels = layer.window.taps, layer.weights.shape[3]
    runs, run_pitch, run_bytes = taps, windows.tap_pitch, channels
    if taps == 1 or windows.tap_pitch == channels:  # the taps of a row lie side by side
        runs, run_pitch, run_bytes = 1, 0, taps * channels
    group_pitch = channels if layer.groups > 1 else 0
    is_aligned = windows.are_aligned and run_pitch % 4 == 0 and group_pitch % 4 == 0
    row_pitch = windows.row_pitch if rows > 1 else 0
    return Patch(rows, row_pitch, runs, run_pitch, run_bytes, windows.pixel_pitch, is_aligned)


class _Dense:
    """Stages the windows one after another, and multiplies whenever a tile is full. A tile may span rows."""

    def __init__(self, layer: Convolution, family: Family) -> None:
        self.layer, self.family = layer, family
        self.c, self.scratch = Loops(), Scratch()
        kind, self.pitch = DENSE_TILES[family], layer.output_shape[3]
        self.total_pixels = math.prod(layer.output_shape[:3])
        pixels = even_share(self.total_pixels, kind.most_pixels)
        self.windows = Windows(family, layer.input_shape, layer.output_shape, layer.window, pixels)
        channels = self.pitch // layer.groups
        self.tile = kind(
            patch=_patch(layer, self.windows),
            has_tame_weights=kind.are_tame(layer.weights),
            **_tile_settings(layer, family, pixels, channels),
        )
        groups = [slice(first, first + channels) for first in range(0, self.pitch, channels)]
        self.weights = np.stack([self.tile.stored(layer.weights[group]) for group in groups])
        self.tables = np.stack([self.tile.table(_sums(layer, group)) for group in groups])

    def kernel(self) -> Kernel:
        c, tile = self.c, self.tile
        c.line(f"int8_t *operands = {self.scratch.take(self.layer.groups * tile.operand_bytes)};")
        _declare_sums(c, self.scratch, tile)
        if all(span.pixels % tile.pixels == 0 for span in self.windows.spans):
            self._by_tiles()
        else:
            self._by_pixels()
        lead = self.windows.lead_after_staging(tile.pixels)
        return _kernel(self.layer, c, self.scratch, self.weights, self.tables, lead)

    def _by_tiles(self) -> None:
        c, pixels = self.c, self.tile.pixels
        for count in self.windows.walk(c, self.scratch):
            with c.loop("tile", count // pixels):
                self._stage(pixels, "operands")
                self._multiply(pixels, "out")
                c.line(f"out += {pixels * self.pitch};")

    def _by_pixels(self) -> None:
        c, tile = self.c, self.tile
        full_tiles, pixels_left = divmod(self.total_pixels, tile.pixels)
        c.line("int32_t staged = 0;")
        for count in self.windows.walk(c, self.scratch):
            with c.loop("pixel", count):
                self._stage(1, f"operands + staged * {tile.slot_bytes}")
                with c.block(f"if (++staged == {tile.pixels})", full_tiles / self.total_pixels, 3):
                    self._multiply(tile.pixels, "out")
                    c.line(f"out += {tile.pixels * self.pitch};")
                    c.line("staged = 0;")
        if pixels_left and tile.gives_codes:  # the tile writes all its pixels, of which the last are stale
            spare = self.scratch.take(tile.pixels * self.pitch)
            self._multiply(tile.pixels, spare)
            c.call(copy_routine(self.family, pixels_left * self.pitch, False), spare, "out")
        elif pixels_left:
            self._multiply(pixels_left, "out")

    def _of_group(self, pointer: str, size: int) -> str:
        return f"{pointer} + group * {size}" if self.layer.groups > 1 else pointer

    def _stage(self, pixels: int, slot: str) -> None:
        c, tile = self.c, self.tile
        with c.loop("group", self.layer.groups):
            source = self._of_group("window", self.layer.weights.shape[3])
            c.call(stage_routine(tile, pixels), source, self._of_group(slot, tile.operand_bytes))
        c.line(f"window += {pixels * self.windows.pixel_pitch};")

    def _multiply(self, pixels: int, out: str) -> None:
        c, tile = self.c, self.tile
        with c.loop("group", self.layer.groups):
            operands = self._of_group("operands", tile.operand_bytes)
            weights = self._of_group("weights", self.weights[0].size)
            table = self._of_group("rescale", self.tables[0].size)
            codes = self._of_group(out, tile.channels)
            _call_tile(c, tile, multiply_routine(tile), pixels, operands, weights, table, codes)

"""The formats `bgr` and `rgb565`, as operators before the model's own. So every form of the program takes them."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from armc.core.errors import UsageError
from armc.core.formats import Format
from armc.data import pixels
from armc.data.cameras import BGR, colour_axis
from armc.data.slots import Slot, describe
from armc.ir.graph import Node
from armc.ops.arithmetic import Add
from armc.ops.movement import Concat, Reverse, Slice
from armc.ops.tables import Table


def completed(format: Format, name: str, node: Node) -> Format:
    """RGB565 is uint8 with its channels last, and the model's range of pixels has to be known from the start."""
    axis = colour_axis(node.shape)
    if axis is None or not node.is_float or (format.pixels != BGR and node.rank != 4):
        raise UsageError(
            f"--input-format: {format.pixels} is for float pictures of three channels, such as 1x3x96x96, "
            f"and {name} is {describe(node.shape, node.dtype)}"
        )
    if format.pixels == BGR:
        return format
    if not format.normalises:
        shown = pixels.range_of_example(Slot(name, node.shape, node.dtype, example=node.example)) or pixels.UNIT
        format = replace(format, mean=shown.mean, std=shown.std or (1.0,))
    return replace(format, dtype="uint8", nhwc=axis == -3, scale=None, zero_point=None)


def in_rgb(stored: Node, format: Format) -> Node:
    """Red, green and blue, on the axis that the input has its channels on."""
    if format.pixels == BGR:
        return Reverse(stored.rank + (-1 if format.nhwc else colour_axis(stored.shape) or -1)).on(stored)
    last = stored.rank - 1
    low, high = (Slice(last, index, 1).on(stored) for index in (0, 1))
    red = _of_byte(high, lambda byte: byte // 8 / 31)
    green = Add().on(_of_byte(high, lambda byte: byte % 8 * 8 / 63), _of_byte(low, lambda byte: byte // 32 / 63))
    blue = _of_byte(low, lambda byte: byte % 32 / 31)
    colours = Concat(last).on(red, green, blue)
    colours.bounds = green.bounds = 0, 1  # a camera may give any colour, whatever calibration saw
    return colours


def _of_byte(stored: Node, function: Callable[[Tensor], Tensor]) -> Node:
    """An Ethos-U55 has no operators on bits, but any function of one byte is a table."""
    node = Table(lambda x: function((255 * x).round()), domain=(0, 1)).on(stored)
    node.bounds = 0, float(function(torch.tensor(255.0)))
    return node

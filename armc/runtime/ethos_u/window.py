"""The input of a convolution or a pool. No register holds its height or width: they follow from the output's."""

import math

import numpy as np

from armc.core import windows
from armc.runtime.ethos_u import feature_maps
from armc.runtime.ethos_u.memory import MAX_ELEMENTS, Memory
from armc.runtime.ethos_u.stream import Operation, StreamFault

SUB_KERNEL = 8  # the NPU works through a larger window in squares of this side
_AXES = (0, 1)


def has_window(op: Operation) -> bool:
    if op.name == "OP_POOL":
        return bool(op["OP_POOL.mode"] != "NONE")
    return op.name in ("OP_CONV", "OP_DEPTHWISE")


def sums_over_depth(op: Operation) -> bool:
    return op.name == "OP_CONV" or (op.name == "OP_POOL" and op["OP_POOL.mode"] == "REDUCE_SUM")


class Window:
    """Its pairs are down and across."""

    def __init__(self, op: Operation) -> None:
        self.stride = tuple(1 + op[f"KERNEL_STRIDE.{axis}_low"] + 2 * op[f"KERNEL_STRIDE.{axis}_high"] for axis in "yx")
        self.dilation = tuple(1 + op[f"KERNEL_STRIDE.{axis}_dilated"] for axis in "yx")
        self.pad = tuple(op[f"IFM_PAD_{end}"] for end in ("TOP", "BOTTOM", "LEFT", "RIGHT"))
        self.reach = op.sizes("KERNEL_HEIGHT", "KERNEL_WIDTH")  # with the dilation
        self.taps = tuple((self.reach[axis] - 1) // self.dilation[axis] + 1 for axis in _AXES)
        outputs = feature_maps.output_shape(op)
        padded = [(outputs[axis] - 1) * self.stride[axis] + self.reach[axis] for axis in _AXES]
        self.size = tuple(padded[axis] - self.pad[2 * axis] - self.pad[2 * axis + 1] for axis in _AXES)  # upscaled
        self.depth = outputs[2]
        if sums_over_depth(op):
            (self.depth,) = op.sizes("IFM_DEPTH")
        is_uneven = any((self.reach[axis] - 1) % self.dilation[axis] for axis in _AXES)
        if min(self.size) < 1 or is_uneven or math.prod(padded) * self.depth > MAX_ELEMENTS:
            height, width = self.reach
            raise StreamFault(f"its kernel of {height}x{width} does not suit its padding, dilation or output")
        self.upscaling = op["IFM_UPSCALE.mode"]
        self.stored_shape = (*map(self.before_upscaling, self.size), self.depth)
        self._source = feature_maps.source(op, "IFM", self.stored_shape)

    def before_upscaling(self, size: int) -> int:
        return size if self.upscaling == "NONE" else -(-size // 2)

    def read(self, memory: Memory, padding: int = 0) -> np.ndarray:
        values = self._source(memory)
        if self.upscaling != "NONE":
            values = values.repeat(2, 0).repeat(2, 1)[: self.size[0], : self.size[1]]
        if self.upscaling == "ZEROS":
            values[1::2] = values[:, 1::2] = 0
        return windows.padded(values, self.pad, padding)

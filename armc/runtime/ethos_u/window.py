"""The input of a convolution or a pool. No register holds its height or width: they follow from the output's."""

import numpy as np

from armc.core import windows
from armc.runtime.ethos_u import feature_maps
from armc.runtime.ethos_u.memory import MAX_ELEMENTS, Memory
from armc.runtime.ethos_u.stream import Operation, StreamFault


class Window:
    """Its pairs are down and across."""

    def __init__(self, op: Operation, depth: int) -> None:
        self.stride = tuple(1 + op[f"KERNEL_STRIDE.{axis}_low"] + 2 * op[f"KERNEL_STRIDE.{axis}_high"] for axis in "yx")
        self.dilation = tuple(1 + op[f"KERNEL_STRIDE.{axis}_dilated"] for axis in "yx")
        self.pad = tuple(op[f"IFM_PAD_{end}"] for end in ("TOP", "BOTTOM", "LEFT", "RIGHT"))
        reach, outputs = np.array(op.sizes("KERNEL_HEIGHT", "KERNEL_WIDTH")), op.sizes("OFM_HEIGHT", "OFM_WIDTH")
        padded = np.subtract(outputs, 1) * self.stride + reach
        self.taps = tuple(((reach - 1) // self.dilation + 1).tolist())
        self.size = tuple((padded - self.pad[::2] - self.pad[1::2]).tolist())  # after upscaling
        if min(self.size) < 1 or np.any((reach - 1) % self.dilation) or int(padded.prod()) * depth > MAX_ELEMENTS:
            raise StreamFault(f"its kernel of {reach[0]}x{reach[1]} does not suit its padding, dilation or output")
        self._upscaling = op["IFM_UPSCALE.mode"]
        stored = [size if self._upscaling == "NONE" else -(-size // 2) for size in self.size]
        self._source = feature_maps.source(op, "IFM", (*stored, depth))

    def read(self, memory: Memory, padding: int = 0) -> np.ndarray:
        values = self._source(memory)
        if self._upscaling != "NONE":
            values = values.repeat(2, 0).repeat(2, 1)[: self.size[0], : self.size[1]]
        if self._upscaling == "ZEROS":
            values[1::2] = values[:, 1::2] = 0
        return windows.padded(values, self.pad, padding)

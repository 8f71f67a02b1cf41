"""Pools. Vela also uses them to copy, rescale, transpose and reduce."""

import numpy as np

from armc.core import windows
from armc.runtime.ethos_u import feature_maps, output
from armc.runtime.ethos_u.memory import Memory
from armc.runtime.ethos_u.stream import Operation
from armc.runtime.ethos_u.window import Window

_FAR = 2**40  # padding that is never the extreme


def pool(op: Operation) -> output.Step:
    mode = op["OP_POOL.mode"]
    if mode == "NONE":  # the U85's way to rescale 32 bits: its accumulators start from them
        return output.scaled(op, lambda memory: np.zeros(feature_maps.output_shape(op), np.int64))
    window = Window(op)
    if mode == "MAX" and not op.hardware.is_u85:  # only the U85 can scale a maximum
        return output.stored(op, lambda memory: _pooled(mode, window, memory))
    if mode == "AVERAGE" and not op.hardware.is_u85 and not any(window.pad):
        mode = "SUM"  # the output's scale then divides
    return output.scaled(op, lambda memory: _pooled(mode, window, memory))


def _pooled(mode: str, window: Window, memory: Memory) -> np.ndarray:
    def reduced(how: np.ufunc, padding: int = 0) -> np.ndarray:
        return windows.pooled(window.read(memory, padding), how, window.taps, window.stride)

    match mode:
        case "MAX":
            return reduced(np.maximum, -_FAR)
        case "MIN":
            return reduced(np.minimum, _FAR)
        case "SUM":
            return reduced(np.add)
        case "REDUCE_SUM":
            return np.asarray(reduced(np.add).sum(2, keepdims=True))
        case "AVERAGE":  # of the elements that are no padding, with ties away from zero
            ones = windows.padded(np.ones((*window.size, 1), np.int64), window.pad)
            sums, counts = reduced(np.add), windows.pooled(ones, np.add, window.taps, window.stride).clip(1)
            return np.asarray(np.sign(sums) * ((2 * np.abs(sums) + counts) // (2 * counts)))
    # The place of the first maximum along one axis, above the 16 bits of that maximum.
    view = windows.windows(window.read(memory, -_FAR), window.taps, window.stride)
    lines = view.max(-1 if mode == "ARGMAX_Y" else -2)
    return np.asarray(lines.argmax(-1) << 16 | lines.max(-1) & 0xFFFF)

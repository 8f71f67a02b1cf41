"""The U85's RESIZE, which follows TOSA's."""

import numpy as np

from armc.core import windows
from armc.runtime.ethos_u import feature_maps, output
from armc.runtime.ethos_u.memory import Memory
from armc.runtime.ethos_u.stream import Operation, signed


def resized_input_shape(op: Operation) -> tuple[int, ...]:
    return op.sizes("KERNEL_HEIGHT", "KERNEL_WIDTH", "OFM_DEPTH")


def resize(op: Operation) -> output.Step:
    is_nearest = op.one_of("OP_RESIZE.mode", ("NEAREST", "BILINEAR")) == "NEAREST"
    source = feature_maps.source(op, "IFM", resized_input_shape(op))
    shift = max(op["OFM_SCALE.shift"] - 16, 0)  # the hardware's sums have 16 bits of fraction
    scale = output.Scale(op["OFM_SCALE.multiplier"], shift, op["OFM_SCALE.rounding"])

    def results(memory: Memory) -> np.ndarray:
        values = source(memory)
        for axis, (name, count) in enumerate(zip("YX", feature_maps.output_shape(op), strict=False)):
            (up,) = op.sizes(f"RESIZE_{name}_SCALE_N")
            down = op[f"RESIZE_{name}_STEP.whole"] * up + op[f"RESIZE_{name}_STEP.remainder"]
            offset = signed(op[f"RESIZE_{name}_OFFSET"], 12)
            values = windows.resized(values, axis, count, (up, down), offset, nearest=is_nearest)
        return scale(values)

    return output.stored(op, results)

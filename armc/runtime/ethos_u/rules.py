"""What the hardware demands of one operation, though the interpreter would compute it all the same.

The rules are those of Vela's list of supported operators, and of its Python generator, which checks the most.
"""

import math
from typing import NamedTuple

from armc.runtime.ethos_u import feature_maps
from armc.runtime.ethos_u.accesses import Footprint
from armc.runtime.ethos_u.feature_maps import block_shape
from armc.runtime.ethos_u.memory import INTERNAL
from armc.runtime.ethos_u.stream import Operation, StreamFault
from armc.runtime.ethos_u.window import SUB_KERNEL, Window, sums_over_depth
from armc.tosa.limits import MAX_PADDED_AVERAGE, MAX_STRIDE, U55_KERNEL, U55_POOL

_ALIGNMENT = 16
_BANK_BYTES, _OUTPUT_BANKS, _TABLE_BANKS = 1024, 2, 2


class _Core(NamedTuple):
    """A U55, or one core of a U65. Each kind of buffer gets its banks of shared RAM in multiples of a number."""

    microblock: tuple[int, int, int]
    narrow_inputs: int
    int32_inputs: int
    accumulators: int
    wide_accumulators: int


_CORES_BY_MACS = {
    32: _Core((1, 1, 4), 2, 4, 4, 4),
    64: _Core((1, 1, 8), 2, 4, 4, 8),
    128: _Core((1, 2, 8), 4, 8, 8, 12),
    256: _Core((2, 2, 8), 8, 16, 16, 20),
}


def check(footprint: Footprint) -> None:
    """Raises StreamFault."""
    if footprint.is_dma:
        _check_dma_alignment(footprint)
        return
    _check_alignment(footprint)
    _check_types(footprint)
    if footprint.window:
        _check_window(footprint.op, footprint.window)
    if not footprint.op.hardware.is_u85:
        _check_shared_ram(footprint)


def _kind(op: Operation) -> str:
    return str(op[f"{op.name}.mode"]) if op.name in ("OP_POOL", "OP_ELEMENTWISE") else op.name.removeprefix("OP_")


def _check_window(op: Operation, window: Window) -> None:
    height, width = window.reach
    limit = U55_POOL if op.name == "OP_POOL" else U55_KERNEL
    if not op.hardware.is_u85 and not limit.admits(height, width):
        raise StreamFault(f"its window is {height}x{width}, and the limits are {limit}")
    if _kind(op) == "AVERAGE" and any(window.pad) and max(height, width) > MAX_PADDED_AVERAGE:
        raise StreamFault(f"it averages {height}x{width} with padding, and the limit is {MAX_PADDED_AVERAGE} a side")
    if max(window.stride) > MAX_STRIDE:
        raise StreamFault(f"its stride is {max(window.stride)}, and the limit is {MAX_STRIDE}")


def _check_types(footprint: Footprint) -> None:
    op, kind = footprint.op, _kind(footprint.op)
    bits = 8 * feature_maps.dtype_of(op, "IFM").itemsize
    wide_pools = ("REDUCE_SUM", "MIN", "MAX") if op.hardware.is_u85 else ("REDUCE_SUM",)
    takes_int32 = op.name == "OP_ELEMENTWISE" or kind in wide_pools
    if bits > 16 and "IFM" in footprint.shapes and not takes_int32:
        raise StreamFault(f"its input has {bits} bits, and {kind} takes 8 or 16")
    if op.hardware.is_u85:
        return
    if kind in ("CLZ", "SHL", "SHR") and bits != 32:
        raise StreamFault(f"its input has {bits} bits, and {kind} takes 32")
    if "IFM2" in footprint.shapes and 8 * feature_maps.dtype_of(op, "IFM2").itemsize != bits:
        raise StreamFault("its operands differ in width")
    if kind == "REDUCE_SUM":
        if feature_maps.is_in_bricks(op, "IFM") and (bits == 32 or op.hardware.weight_streams > 1):
            raise StreamFault("it sums an input in the NHCWB16 format, which has to be NHWC here")
        if bits == 32 and op["ACC_FORMAT.is_wide"]:
            raise StreamFault("it sums int32 in accumulators of 40 bits")


def _require_multiple(what: str, number: int, unit: int = _ALIGNMENT) -> None:
    if number % unit:
        raise StreamFault(f"the {what} is {number:#x}, which is no multiple of {unit}")


def _check_dma_alignment(footprint: Footprint) -> None:
    family = footprint.op.hardware.family
    for name, span, _ in footprint.accesses:
        if family == "U55" or (family == "U65" and span.region == INTERNAL):
            _require_multiple(f"address of its {name}", span.address)
            _require_multiple(f"length of its {name}", span.shape[-1])


def _check_alignment(footprint: Footprint) -> None:
    for name, span, _ in footprint.accesses:
        if name in footprint.shapes:
            down, across, deep, _ = span.strides
            if feature_maps.is_in_bricks(footprint.op, name):
                unit, strides = _ALIGNMENT, (down, deep)
            else:
                unit, strides = span.dtype.itemsize, (down, across)
            _require_multiple(f"address of its {name}", span.address, unit)
            for stride in strides:
                _require_multiple(f"stride of its {name}", stride, unit)
        elif name in ("weights", "scales"):
            _require_multiple(f"length of its {name}", span.shape[0])
            if name == "weights":
                _require_multiple("address of its weights", span.address)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _banks(block_bytes: int, multiple: int) -> int:
    """Two blocks are held: one is worked on while the other is loaded or stored."""
    return _round_up(2 * math.ceil(block_bytes / _BANK_BYTES), multiple)


def _check_shared_ram(footprint: Footprint) -> None:
    """From the bottom, it holds the output's banks, the input, any second input or the accumulators, and the tables."""
    op = footprint.op
    core, block = _CORES_BY_MACS[op.hardware.macs // op.hardware.weight_streams], block_shape(op)
    if any(size % unit for size, unit in zip(block, core.microblock, strict=True)):
        raise StreamFault(f"its block of {block} is not made of microblocks of {core.microblock}")
    top = op.hardware.internal_bytes // _BANK_BYTES
    if not op.hardware.shares_table_memory or op["ACTIVATION.function"] != "NONE":
        top -= _TABLE_BANKS

    def require_room(what: str, start: int, stop: int, needed: int) -> None:
        room = min(stop, top) - start
        if room < needed:
            raise StreamFault(f"its {what} gets {room} banks of shared RAM, and needs {needed}")

    input_banks, inputs_end = _input_banks(footprint, core), op["IFM_IB_END"]
    if "IFM2" in footprint.shapes:
        require_room("input", _OUTPUT_BANKS, op["IFM2_IB_START"], input_banks)
        require_room("second input", op["IFM2_IB_START"], inputs_end, input_banks)
    else:
        require_room("input", _OUTPUT_BANKS, inputs_end, input_banks)
    if footprint.window:
        require_room("input", _OUTPUT_BANKS, op["AB_START"], inputs_end - _OUTPUT_BANKS)
        require_room("accumulator", op["AB_START"], top, _accumulator_banks(op, footprint.window, core))


def _input_banks(footprint: Footprint, core: _Core) -> int:
    op, window = footprint.op, footprint.window
    *sides, depth = block_shape(op)
    itemsize = feature_maps.dtype_of(op, "IFM").itemsize
    if window:
        for axis in (0, 1):
            reach = (sides[axis] - 1) * window.stride[axis] + min(window.reach[axis], SUB_KERNEL)
            if window.upscaling == "NEAREST":  # a block may begin in the middle of a pixel
                reach += 1
            sides[axis] = _round_up(window.before_upscaling(reach), core.microblock[axis])
        if sums_over_depth(op):
            is_shallow = itemsize == 2 or (op.name == "OP_CONV" and op["KERNEL_STRIDE.is_part_kernel"])
            depth = _round_up(min(window.depth, 16 if is_shallow else 32), 4 if itemsize == 2 else 8)
    multiple = core.int32_inputs if itemsize == 4 else core.narrow_inputs
    return _banks(math.prod(sides) * _round_up(depth * itemsize, 8), multiple)


def _accumulator_banks(op: Operation, window: Window, core: _Core) -> int:
    height, width, depth = block_shape(op)
    if feature_maps.output_shape(op)[0] == window.reach[0] == 1:
        height = 1
    count = height * width * _round_up(depth, 8)
    if op["ACC_FORMAT.is_wide"]:
        return _banks(5 * count, core.wide_accumulators)
    return _banks(4 * count, core.accumulators)

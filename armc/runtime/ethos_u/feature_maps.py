"""An operation's inputs and its output: pictures of height, width and depth, wherever the registers put them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from armc.runtime.ethos_u.memory import Memory, Span
from armc.runtime.ethos_u.stream import Operation, StreamFault, signed

Source = Callable[[Memory], np.ndarray]
Part = tuple[slice, slice, slice]
BRICK = 16  # channels that NHCWB16 keeps together
_DTYPES = [[np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8)] for kind in "ui"]


def dtype_of(op: Operation, name: str) -> np.dtype:
    return _DTYPES[op[f"{name}_PRECISION.signed"]][op[f"{name}_PRECISION.log2_bytes"]]


def narrow_number(value: int, dtype: np.dtype) -> int:
    """A 16-bit field is signed if its tensor is."""
    return signed(value, 16) if dtype.kind == "i" else value


def zero_point_of(op: Operation, name: str) -> int:
    return narrow_number(op[f"{name}_ZERO_POINT"], dtype_of(op, name))


def output_shape(op: Operation) -> tuple[int, ...]:
    return op.sizes("OFM_HEIGHT", "OFM_WIDTH", "OFM_DEPTH")


def block_shape(op: Operation) -> tuple[int, ...]:
    """The NPU computes its output in blocks of this size."""
    return op.sizes("OFM_BLK_HEIGHT", "OFM_BLK_WIDTH", "OFM_BLK_DEPTH")


def _output_order(op: Operation) -> list[int]:
    return ["HWC".index(axis) for axis in op["OFM_PRECISION.order"] or "HWC"]


def stored_output_shape(op: Operation) -> tuple[int, ...]:
    shape = output_shape(op)
    return tuple(shape[axis] for axis in _output_order(op))


def is_in_bricks(op: Operation, name: str) -> bool:
    return bool(op[f"{name}_PRECISION.format"] == "NHCWB16")


def source(op: Operation, name: str, shape: Sequence[int]) -> Source:
    """Gives the values less their zero point, as int64."""
    zero_point, buffer = zero_point_of(op, name), _chain_buffer(op, name)
    if op.one_of(f"{name}_PRECISION.storage", ("TILES", "CHAIN")) == "CHAIN":
        return lambda memory: memory.held(buffer, shape).astype(dtype_of(op, name)).astype(np.int64) - zero_point
    parts_and_spans = list(pieces(op, name, shape))

    def from_memory(memory: Memory) -> np.ndarray:
        parts = [(part, memory.read(span)) for part, span in parts_and_spans]
        values = np.empty(shape, np.int64)
        for part, stored in parts:
            values[part] = stored.reshape(*stored.shape[:2], -1)
        return np.subtract(values, zero_point, out=values) if zero_point else values

    return from_memory


def sink(op: Operation) -> Callable[[Memory, np.ndarray], None]:
    """Stores the output's low bits. The U85 may reverse and transpose it on the way."""
    order, reversed_axis = _output_order(op), op["OFM_PRECISION.reversed"]
    directions = tuple(slice(None, None, -1 if axis == reversed_axis else 1) for axis in "HWC")
    is_chained = op.one_of("OFM_PRECISION.storage", ("TILES", "CHAIN")) == "CHAIN"
    dtype, buffer, shape = dtype_of(op, "OFM"), _chain_buffer(op, "OFM"), output_shape(op)
    parts_and_spans = [] if is_chained else list(pieces(op, "OFM", stored_output_shape(op)))

    def store(memory: Memory, values: np.ndarray) -> None:
        if values.shape != shape:
            raise StreamFault(f"its inputs give {values.shape} values, and its output holds {shape}")
        values = values.astype(dtype)[directions].transpose(order)
        if is_chained:
            memory.chain[buffer] = values
        for part, span in parts_and_spans:
            memory.write(span, values[part].reshape(span.shape))

    return store


def _chain_buffer(op: Operation, name: str) -> str:
    return f"chain buffer {op[f'{name}_REGION']}"


def pieces(op: Operation, name: str, shape: Sequence[int]) -> Iterator[tuple[Part, Span]]:
    """Up to four tiles, which make rolling buffers possible. In bricks, the last few channels are a piece apart."""
    (height, width, depth), dtype = shape, dtype_of(op, name)
    left, *tops = op.sizes(f"{name}_WIDTH0", f"{name}_HEIGHT0", f"{name}_HEIGHT1")
    down, across, deep = (signed(op[f"{name}_STRIDE_{axis}"], 32) for axis in "YXC")
    group = depth
    if is_in_bricks(op, name):
        group, across = BRICK, BRICK * dtype.itemsize
    whole, rest = divmod(depth, group)
    for tile in range(4):
        is_low, is_right = divmod(tile, 2)
        rows = range(tops[is_right], height) if is_low else range(min(tops[is_right], height))
        columns = range(left, width) if is_right else range(min(left, width))
        if not rows or not columns:
            continue
        for first, groups, channels in ((0, whole, group), (whole, 1, rest)):
            if groups * channels:
                kept = range(first * group, first * group + groups * channels)
                part = tuple(slice(each.start, each.stop) for each in (rows, columns, kept))
                sizes, strides = (len(rows), len(columns), groups, channels), (down, across, deep, dtype.itemsize)
                address = op[f"{name}_BASE{tile}"] + first * deep
                yield part, Span(op[f"{name}_REGION"], address, sizes, strides, dtype)  # type: ignore[misc]

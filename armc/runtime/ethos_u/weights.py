"""Compressed weight streams, decoded and put back in order as [out, height, width, in]."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from armc import native
from armc.core.windows import Pair
from armc.runtime.ethos_u import feature_maps
from armc.runtime.ethos_u.memory import MAX_ELEMENTS, Memory, Span
from armc.runtime.ethos_u.stream import Operation, StreamFault

Tap = tuple[int, int]
_FILLER: Tap = (-1, -1)
_FAST_HEADER_BYTES = 32
_DEALT_TOGETHER = 4  # output channels, to each of the U85's streams in turn


@dataclass(frozen=True)
class Order:
    """The loops in which a stream lists its weights. From the outside in:

    blocks of outputs, blocks of inputs, sub-kernels, slabs of inputs, groups of outputs, taps, runs of inputs,
    the outputs of a group, and the inputs of a run.
    """

    outputs: tuple[range | tuple[int, ...], ...]  # the channels of each stream, with any filler beyond the last
    output_blocks: tuple[int, ...]  # of each stream
    input_block: int
    sub_kernels: tuple[tuple[Tap, ...], ...]
    slab: int
    group: int
    run: int
    taps_together: int  # each sub-kernel is filled up to a multiple of this
    turns_back: bool = False  # every second block of outputs takes the blocks of inputs from the last

    def bricks(self, stream: int, inputs: int) -> Iterator[tuple[slice, Sequence[Tap], int, tuple[int, ...]]]:
        """The outputs, the taps, the first input and the sizes of the inner loops, for each sub-kernel of a block."""
        count, block = len(self.outputs[stream]), self.output_blocks[stream]
        for number, first in enumerate(range(0, count, block)):
            groups = -(-min(block, count - first) // self.group)
            for start in range(0, inputs, self.input_block)[:: -1 if self.turns_back and number % 2 else 1]:
                slabs = -(-min(self.input_block, inputs - start) // self.slab)
                for taps in self.sub_kernels:
                    loops = (slabs, groups, len(taps), self.slab // self.run, self.group, self.run)
                    yield slice(first, min(first + block, count)), taps, start, loops


def are_stored(op: Operation) -> bool:
    return op.name == "OP_DEPTHWISE" or (op.name == "OP_CONV" and not op["OP_CONV.has_computed_weights"])


def spans(op: Operation) -> list[Span]:
    """One for each stream, of which some may be empty."""
    count = 1 if op["WEIGHT_FORMAT.is_fast"] else op.hardware.weight_streams
    return [Span(op["WEIGHT_REGION"], op[f"WEIGHT{n}_BASE"], (op[f"WEIGHT{n}_LENGTH"],)) for n in range(count)]


def encoded(op: Operation, memory: Memory) -> tuple[bytes, ...]:
    return tuple(memory.read(span).tobytes() if span.shape[0] else b"" for span in spans(op))


def reader(op: Operation, shape: tuple[int, ...], stride: Pair, dilation: Pair) -> feature_maps.Source:
    """A depthwise convolution's `shape` has one input."""
    if np.prod(shape, dtype=float) > MAX_ELEMENTS:
        raise StreamFault(f"it has {'x'.join(map(str, shape))} weights")
    op.one_of("KERNEL_STRIDE.sub_kernel", ("8x8",))
    order = (_order_on_u85 if op.hardware.is_u85 else _order_on_u55)(op, shape, stride, dilation)

    def read(memory: Memory) -> np.ndarray:
        streams, is_fast = encoded(op, memory), op["WEIGHT_FORMAT.is_fast"]
        key = (streams, is_fast, shape, order)  # not the address, which DMAs reuse
        if key not in memory.decoded:
            if is_fast:
                listed = _fast_streams(streams[0], order, shape[3])
            else:
                ahead = (memory.decoded.pop(stream, None) for stream in streams)
                listed = [decoded(stream) if x is None else x for stream, x in zip(streams, ahead, strict=True)]
            memory.decoded[key] = _in_order(listed, order, shape)
        return memory.decoded[key]

    return read


def decoded(stream: bytes) -> np.ndarray:
    """Of the standard format. Vela's decoder ends its process on damaged data, so it runs in a helper."""
    try:
        return np.asarray(native.call("decode_weights", stream))
    except native.NativeError:
        raise StreamFault("its weights cannot be decoded") from None


def _fast_streams(data: bytes, order: Order, inputs: int) -> list[np.ndarray]:
    """The U85's other format: bytes, or indices into a palette. It interleaves what would be separate streams."""
    header, body = int.from_bytes(data[:_FAST_HEADER_BYTES], "little"), np.frombuffer(data, "u1")[_FAST_HEADER_BYTES:]
    if header & 1:
        values = body.view("i1").astype(np.int16) - np.uint8(header >> 104 & 0xFF).view("i1")
    else:
        folded, bits = np.array([header >> 112 + 9 * at & 0x1FF for at in range(16)], np.int16), 2 if header & 2 else 4
        indices = body[:, None] >> np.arange(0, 8, bits, dtype="u1") & 2**bits - 1
        values = np.where(folded & 1, -(folded >> 1), folded >> 1)[indices.ravel()]
    streams, count = len(order.outputs), sum(int(np.prod(loops)) for *_, loops in order.bricks(0, inputs))
    if not 0 <= len(values) - streams * count < 128:  # the last 32 bytes are filled up
        raise StreamFault(f"it has about {len(values):,} weights, and needs {streams * count:,}")
    turn = order.group * order.slab * order.taps_together
    return list(values[: streams * count].reshape(-1, streams, turn).swapaxes(0, 1).reshape(streams, -1))


def _in_order(streams: Sequence[np.ndarray], order: Order, shape: tuple[int, ...]) -> np.ndarray:
    """The filler lands beyond the weights' own axes, and has to be zero: that shows a wrong order at little cost."""
    outputs, height, width, inputs = shape
    most = max(outputs, *(channels[-1] + 1 for channels in order.outputs if channels))
    roomy = np.zeros((most, height + 1, width + 1, inputs + order.input_block), np.int16)
    for number, stream in enumerate(streams):
        at, own = 0, np.array(order.outputs[number], int)
        for part, taps, start, loops in order.bricks(number, inputs):
            size = int(np.prod(loops))
            brick, at = stream[at : at + size], at + size
            if at > len(stream):
                break
            brick = brick.reshape(loops).transpose(1, 4, 2, 0, 3, 5).reshape(loops[1] * loops[4], len(taps), -1)
            rows, columns = zip(*taps, strict=True)
            roomy[own[part, None], rows, columns, start : start + brick.shape[2]] = brick[: len(own[part])]
        if at != len(stream):
            raise StreamFault(f"its {len(stream):,} weights do not suit a kernel of {'x'.join(map(str, shape))}")
    weight = np.ascontiguousarray(roomy[:outputs, :height, :width, :inputs])
    if np.count_nonzero(weight) != sum(map(np.count_nonzero, streams)):
        raise StreamFault("the filler among its weights is not zero")
    return weight


def _sub_kernels(shape: tuple[int, ...], dilation: Pair) -> list[list[range]]:
    """The rows, and the columns, that are taken together."""
    sides = [(size, 8 // step) for size, step in zip(shape[1:3], dilation, strict=True)]
    return [[range(first, min(first + side, size)) for first in range(0, size, side)] for size, side in sides]


def _filled(taps: Sequence[Tap], multiple: int, gap: int = 0) -> tuple[Tap, ...]:
    """Up to a whole multiple, with `gap` more after each."""
    taps = [*taps, *[_FILLER] * (-len(taps) % multiple)]
    return tuple(tap for at in range(0, len(taps), multiple) for tap in (*taps[at : at + multiple], *[_FILLER] * gap))


def _order_on_u55(op: Operation, shape: tuple[int, ...], _: Pair, dilation: Pair) -> Order:
    is_wide, cores = op["IFM_PRECISION.log2_bytes"] > 0, op.hardware.weight_streams
    if op.name == "OP_DEPTHWISE":
        input_block, slab, run, multiple = 1, 1, 1, 4
    elif op["KERNEL_STRIDE.is_part_kernel"]:
        input_block, slab, run, multiple = 16, 8, 8, 2 if is_wide else 4
    else:
        input_block, slab, run, multiple = (16, 16, 8, 1) if is_wide else (32, 32, 8, 1)
    parts = itertools.product(*_sub_kernels(shape, dilation))
    return Order(
        tuple(range(core, shape[0], cores) for core in range(cores)),
        tuple(max(len(range(core, op.sizes("OFM_BLK_DEPTH")[0], cores)), 1) for core in range(cores)),
        input_block,
        tuple(_filled(list(itertools.product(rows, columns)), multiple) for rows, columns in parts),
        slab,
        4 if op.hardware.macs == 32 else 8,
        run,
        multiple,
    )


def _order_on_u85(op: Operation, shape: tuple[int, ...], stride: Pair, dilation: Pair) -> Order:
    is_wide, is_sparse, macs = op["IFM_PRECISION.log2_bytes"] > 0, op["WEIGHT_FORMAT.is_sparse"], op.hardware.macs
    # No register gives these depths: a microblock always keeps all the multipliers busy, with 8 inputs each.
    rows, columns = map(int, op["ACC_FORMAT.microblock"].split("x"))
    microblock, streams, run, gap = macs // (8 * rows * columns), op.hardware.weight_streams, 16 if is_sparse else 8, 0
    if op.name == "OP_DEPTHWISE":
        input_block, slab, run, multiple = 1, 1, 1, 10
        gap = 0 if macs <= 256 and not is_wide else 2 if macs <= 512 else 6
    elif op["KERNEL_STRIDE.is_part_kernel"]:
        input_block, slab, multiple = 16, 8 if is_wide and not is_sparse else 16, 10 if is_wide or is_sparse else 5
    else:
        is_shallow = macs <= 256 and microblock == 16 and not is_sparse
        input_block = slab = 32 if is_shallow else 128 if is_sparse and not is_wide else 64
        multiple, stride = 1, (1, 1)
    if microblock < _DEALT_TOGETHER * streams:
        raise StreamFault(f"a U85-{macs} has no microblock of {rows}x{columns}")
    channels = range(shape[0] + -shape[0] % microblock)
    parts = itertools.product(*reversed(_sub_kernels(shape, dilation)))
    return Order(
        tuple(tuple(c for c in channels if c // _DEALT_TOGETHER % streams == stream) for stream in range(streams)),
        (max(op.sizes("OFM_BLK_DEPTH")[0] // streams, 1),) * streams,
        input_block,
        tuple(_filled(list(_snaking(rows, columns, stride)), multiple, gap) for columns, rows in parts),
        slab,
        microblock // streams,
        run,
        multiple,
        turns_back=True,
    )


def _snaking(rows: range, columns: range, stride: Pair) -> Iterator[Tap]:
    """One phase of the stride at a time, and in it each row the other way than the last."""
    for down, across in itertools.product(range(stride[0]), range(stride[1])):
        for number, row in enumerate(rows[down :: stride[0]]):
            yield from ((row, column) for column in columns[across :: stride[1]][:: -1 if number % 2 else 1])

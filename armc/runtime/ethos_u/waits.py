"""Operations overlap in time on the NPU. Where two touch the same bytes, the stream has to make the later one wait."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from armc.runtime.ethos_u import feature_maps
from armc.runtime.ethos_u.accesses import Access, Footprint, is_chained
from armc.runtime.ethos_u.feature_maps import block_shape
from armc.runtime.ethos_u.stream import StreamFault
from armc.runtime.ethos_u.window import SUB_KERNEL, sums_over_depth

# How many may be unfinished. The NPU itself waits before it starts one more.
_MOST_DMAS = {"U55": 1, "U65": 2, "U85": 4}
_MOST_KERNELS = 2
_FIRST_INPUT_CHANNELS = 8


class InFlight:
    """What may still be running, the oldest first. A chain of the U85's operations counts as one."""

    def __init__(self) -> None:
        self.dmas: deque[list[Access]] = deque()
        self.kernels: deque[list[Access]] = deque()
        self.last_kernel: Footprint | None = None

    def start(self, new: Footprint) -> None:
        """Raises StreamFault if it may start too early."""
        op, last = new.op, self.last_kernel
        for wait, running in (("OP_DMA_WAIT", self.dmas), ("OP_KERNEL_WAIT", self.kernels)):
            if wait in op.waits:
                _finish_all_but(running, op.waits[wait])
        _require_apart(new.accesses, itertools.chain(*self.dmas), "an unfinished DMA")
        if new.is_dma:
            _require_apart(new.accesses, itertools.chain(*self.kernels), "an unfinished operation")
            self.dmas.append(new.accesses)
            _finish_all_but(self.dmas, _MOST_DMAS[op.hardware.family])
            return
        if last and op["BLOCKDEP"] and not op.hardware.is_u85:
            unfinished = _last_blocks(last, op["BLOCKDEP"])
            _require_apart(_first_block(new), unfinished, "a block that BLOCKDEP leaves unfinished")
        chain = self.kernels.pop() if self.kernels and last and is_chained(last.op, "OFM") else []
        self.kernels.append(chain + new.accesses)
        _finish_all_but(self.kernels, _MOST_KERNELS)
        self.last_kernel = new


def _finish_all_but(running: deque[list[Access]], count: int) -> None:
    while len(running) > count:
        running.popleft()


def _require_apart(ours: Iterable[Access], theirs: Iterable[Access], other: str) -> None:
    for own, earlier in itertools.product(ours, theirs):
        if own.conflicts_with(earlier):
            raise StreamFault(f"nothing makes its {own.name} wait for the {earlier.name} of {other}")


def _first_block(footprint: Footprint) -> Iterator[Access]:
    """What it reads before anything else. Kernels follow each other with no wait, block by block."""
    op, window = footprint.op, footprint.window
    needed = list(block_shape(op))
    if window:
        for axis in (0, 1):
            reach = (needed[axis] - 1) * window.stride[axis] + min(window.reach[axis], SUB_KERNEL)
            needed[axis] = window.before_upscaling(reach - window.pad[2 * axis])
        if sums_over_depth(op):
            needed[2] = _FIRST_INPUT_CHANNELS
    for name in footprint.shapes.keys() - {"OFM"}:
        yield from _box(footprint, name, [range(size) for size in needed])


def _last_blocks(footprint: Footprint, count: int) -> Iterator[Access]:
    """Blocks are written in the order of rows, columns and channels, the last running fastest."""
    backwards = [
        [range(start, start + step) for start in reversed(range(0, size, step))][:count]
        for size, step in zip(footprint.shapes["OFM"], block_shape(footprint.op), strict=True)
    ]
    for box in itertools.islice(itertools.product(*backwards), count):
        yield from _box(footprint, "OFM", box)


def _box(footprint: Footprint, name: str, box: Sequence[range]) -> Iterator[Access]:
    """The given rows, columns and channels of a feature map."""
    for part, span in feature_maps.pieces(footprint.op, name, footprint.shapes[name]):
        rows, columns, channels = (
            range(max(wanted.start, held.start) - held.start, min(wanted.stop, held.stop) - held.start)
            for wanted, held in zip(box, part, strict=True)
        )
        if not (rows and columns and channels):
            continue
        down, across, deep, _ = span.strides
        corner, group_size = span.address + rows.start * down + columns.start * across, span.shape[3]
        for group in range(channels[0] // group_size, channels[-1] // group_size + 1):
            first = max(channels.start - group * group_size, 0)
            stop = min(channels.stop - group * group_size, group_size)
            address = corner + group * deep + first * span.dtype.itemsize
            inside = replace(span, address=address, shape=(len(rows), len(columns), 1, stop - first))
            yield Access(name, inside, writes=name == "OFM")

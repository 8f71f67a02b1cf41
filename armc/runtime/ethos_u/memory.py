"""The NPU's regions of memory. Each access is checked, and so is whether what it reads was ever written."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from armc.runtime.ethos_u.stream import StreamFault

CONSTANTS, SCRATCH, FAST_SCRATCH, INTERNAL = 0, 1, 2, 8
MAX_ELEMENTS = 2**28  # of one access: strides of zero would let a few bytes stand for any number
_NAMES = {CONSTANTS: "the constants", SCRATCH: "the scratch", FAST_SCRATCH: "the fast scratch", INTERNAL: "a table"}
_BYTE = np.dtype("uint8")
_WRITTEN = {size: ~np.zeros((), f"u{size}") for size in (1, 2, 4, 8)}  # every bit set, in an element of each size


@dataclass(frozen=True)
class Span:
    """Elements in one region, at strides that are in bytes and may be negative."""

    region: int
    address: int
    shape: Sequence[int]
    strides: Sequence[int] = (1,)
    dtype: np.dtype = _BYTE

    def __post_init__(self) -> None:
        if math.prod(self.shape) > MAX_ELEMENTS:
            raise StreamFault(f"it moves {math.prod(self.shape):,} elements at once")

    @functools.cached_property
    def bounds(self) -> range:
        """From its lowest byte to its highest."""
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        down, up = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return range(self.address + down, self.address + up + self.dtype.itemsize)

    def overlaps(self, other: "Span") -> bool:
        """Whether they have a byte in common. The parts of a joined tensor interleave, and have none."""
        ours, theirs = self.bounds, other.bounds
        if self.region != other.region or ours.stop <= theirs.start or theirs.stop <= ours.start:
            return False
        start = min(ours.start, theirs.start)
        marks = np.zeros(max(ours.stop, theirs.stop) - start, _BYTE)

        def view(span: Span) -> np.ndarray:
            return np.ndarray(span.shape, f"u{span.dtype.itemsize}", marks.data, span.address - start, span.strides)

        view(self).fill(_WRITTEN[self.dtype.itemsize])
        return bool(view(other).any())


class Memory:
    """As it is during one call."""

    def __init__(self, constants: np.ndarray, sizes: dict[int, int], decoded: dict[Hashable, np.ndarray]) -> None:
        self.data = {CONSTANTS: constants} | {region: np.zeros(size, _BYTE) for region, size in sizes.items()}
        self.written = {region: np.zeros(size, _BYTE) for region, size in sizes.items()}
        self.chain: dict[str, np.ndarray] = {}  # what one operation of the U85 leaves inside it for the next
        self.decoded = decoded  # weights by their content, kept from call to call

    def read(self, span: Span) -> np.ndarray:
        values, written = self._view(self.data, span, span.dtype), _WRITTEN[span.dtype.itemsize]
        if span.region != CONSTANTS and self._marks(span).min(initial=written) != written:
            raise StreamFault(f"it reads bytes of {_NAMES[span.region]} that nothing wrote, near {span.address:#x}")
        return values

    def write(self, span: Span, values: np.ndarray) -> None:
        if span.region == CONSTANTS:
            raise StreamFault("it writes to the constants")
        self._view(self.data, span, span.dtype)[...] = values
        self._marks(span).fill(_WRITTEN[span.dtype.itemsize])

    def copy(self, source: Span, target: Span) -> None:
        """Bytes that nothing wrote may be moved along with others, and stay so."""
        marks = 0xFF if source.region == CONSTANTS else self._marks(source).copy()
        self.write(target, self._view(self.data, source, source.dtype))
        self._marks(target)[...] = marks

    def forget(self, region: int) -> None:
        self.written[region].fill(0)

    def held(self, buffer: str, shape: Sequence[int]) -> np.ndarray:
        if buffer not in self.chain or self.chain[buffer].shape != tuple(shape):
            raise StreamFault(f"it reads from its {buffer} what no operation left there")
        return self.chain[buffer]

    def _marks(self, span: Span) -> np.ndarray:
        return self._view(self.written, span, _WRITTEN[span.dtype.itemsize].dtype)

    @staticmethod
    def _view(regions: dict[int, np.ndarray], span: Span, dtype: np.dtype) -> np.ndarray:
        if span.region not in regions:
            raise StreamFault(f"it uses region {span.region}, which ExecuTorch does not provide")
        try:
            return np.ndarray(span.shape, dtype, regions[span.region].data, span.address, span.strides)
        except (ValueError, TypeError):
            region = f"the {len(regions[span.region]):,} bytes of {_NAMES[span.region]}"
            raise StreamFault(f"from {span.address:#x}, it leaves {region}") from None

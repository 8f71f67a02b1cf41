"""A bit-exact interpreter of the command streams of the Ethos-U55, U65 and U85, in NumPy.

Its arithmetic comes from Vela and from TOSA, and gives the bytes of Arm's test vectors. It runs one operation after
another, so a missing wait or too small a buffer changes nothing here: `check_rules` looks for those.

It refuses leaky ReLU, two of the U85's roundings, 3x1 tiles, 4x4 sub-kernels, replicating resizes, branches and the
COP2 wrapper; and on the U55 and U65, tables from int16 to int32, results that overflow int32, and strided DMA.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from armc import native
from armc.pte import ethos_u
from armc.pte.flat import Damaged
from armc.runtime.ethos_u import rules, weights
from armc.runtime.ethos_u.accesses import Footprint
from armc.runtime.ethos_u.convolution import convolution, depthwise
from armc.runtime.ethos_u.dma import dma
from armc.runtime.ethos_u.elementwise import elementwise
from armc.runtime.ethos_u.memory import FAST_SCRATCH, INTERNAL, SCRATCH, Memory, Span
from armc.runtime.ethos_u.output import Step
from armc.runtime.ethos_u.pooling import pool
from armc.runtime.ethos_u.resize import resize
from armc.runtime.ethos_u.stream import Operation, StreamFault, decode, unimplemented
from armc.runtime.ethos_u.waits import InFlight

_KINDS: dict[str, Callable[[Operation], Step]] = {
    "OP_CONV": convolution,
    "OP_DEPTHWISE": depthwise,
    "OP_POOL": pool,
    "OP_ELEMENTWISE": elementwise,
    "OP_RESIZE": resize,
    "OP_DMA_START": dma,
}
_ANY_FAST_SCRATCH = 2**26  # a blob does not say how much it needs


class Interpreter:
    """One delegate of ExecuTorch's Ethos-U backend. Raises StreamFault, in one line, for whatever is wrong with it."""

    def __init__(self, blob: bytes | memoryview, fast_scratch: int | None = None) -> None:
        with _explained("the Ethos-U delegate"):
            blocks = ethos_u.unpack(blob)
            self.inputs, self.outputs = (_spans(ethos_u.ports(blocks, side)) for side in ("inputs", "outputs"))
            self.hardware, self.operations = decode(blocks.get("cmd_data", b""))
        self._constants = np.frombuffer(blocks.get("weight_data", b""), np.uint8)
        self._sizes = {
            SCRATCH: ethos_u.scratch_size(blob),
            FAST_SCRATCH: _ANY_FAST_SCRATCH if fast_scratch is None else fast_scratch,
            INTERNAL: self.hardware.internal_bytes,
        }
        self._decoded: dict[Hashable, np.ndarray] = {}
        self._steps = []
        for number, op in enumerate(self.operations):
            with _explained(_place(number, op)):
                if op.name not in _KINDS:
                    raise unimplemented(op.name)
                self._steps.append(_KINDS[op.name](op))
        self._decode_ahead()

    @property
    def input_count(self) -> int:
        return len(self.inputs)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The bytes of each output, for arrays that hold the bytes of each input."""
        memory = self._memory()
        with _explained("the Ethos-U delegate"):
            if [x.nbytes for x in inputs] != [span.shape[0] for span in self.inputs]:
                raise StreamFault("its inputs are not those that the program hands it")
            for span, array in zip(self.inputs, inputs, strict=True):
                memory.write(span, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        self._run(memory, self._steps)
        with _explained("an output of the Ethos-U delegate"):
            return [memory.read(span).copy() for span in self.outputs]

    def check_rules(self) -> None:
        """Raises StreamFault for the first limit, format, buffer size or wait that breaks a rule of the hardware."""
        in_flight = InFlight()
        for number, op in enumerate(self.operations):
            with _explained(_place(number, op)):
                footprint = Footprint(op)
                rules.check(footprint)
                in_flight.start(footprint)

    def _memory(self) -> Memory:
        return Memory(self._constants, self._sizes, self._decoded)

    def _run(self, memory: Memory, steps: Sequence[Step]) -> None:
        for number, (op, step) in enumerate(zip(self.operations, steps, strict=True)):
            try:
                step(memory)
            except StreamFault as fault:
                raise StreamFault(f"{_place(number, op)}: {fault}") from None

    def _decode_ahead(self) -> None:
        """Weights take longer to decode than to use. The copies alone show them all, for the helpers to share."""
        memory, streams = self._memory(), list[bytes]()
        for op, step in zip(self.operations, self._steps, strict=True):
            with contextlib.suppress(StreamFault):  # the real run will say where
                if op.name == "OP_DMA_START":
                    step(memory)
                elif weights.are_stored(op) and not op["WEIGHT_FORMAT.is_fast"]:
                    streams += weights.encoded(op, memory)
        with contextlib.suppress(StreamFault), native.helpers():
            distinct = list(dict.fromkeys(streams))
            self._decoded.update(zip(distinct, native.in_parallel(weights.decoded, distinct), strict=True))


def _spans(ports: Sequence[ethos_u.Port]) -> list[Span]:
    """The runtime takes every input and output from the scratch, whichever region it names."""
    return [Span(SCRATCH, port[7], (math.prod(port[:7]),)) for port in ports]


def _place(number: int, op: Operation) -> str:
    return f"operation {number} ({op.name.removeprefix('OP_')}) of the command stream"


@contextlib.contextmanager
def _explained(place: str) -> Iterator[None]:
    try:
        yield
    except (StreamFault, Damaged) as fault:
        raise StreamFault(f"{place}: {fault}") from None

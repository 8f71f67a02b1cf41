"""Copies of up to three axes. On the U85, indices may pick the rows of one side, which gathers or scatters."""

import numpy as np

from armc.runtime.ethos_u.memory import INTERNAL, Memory, Span
from armc.runtime.ethos_u.output import Step
from armc.runtime.ethos_u.stream import Operation, StreamFault, signed

_SIDES = ("SRC", "DST")


def dma(op: Operation) -> Step:
    axes = int(op.one_of("DMA0_SRC_REGION.axes", ("1D", "2D", "3D") if op.hardware.is_u85 else ("1D",))[0])
    planes, rows = op["DMA0_SIZE1"] if axes > 2 else 1, op["DMA0_SIZE0"] if axes > 1 else 1
    source, target = (_span(op, side, (planes, rows, op["DMA0_LEN"])) for side in _SIDES)
    if not any(is_indexed := [op[f"DMA0_{side}_REGION.is_indexed"] for side in _SIDES]):
        return lambda memory: memory.copy(source, target)
    strides = (op["DMA0_IDX_SKIP1"] + 4 * rows, 4)
    places = Span(op["DMA0_IDX_REGION"], op["DMA0_IDX"], (planes, rows), strides, np.dtype("i4"))

    def indexed(memory: Memory) -> None:
        for (plane, row), index in np.ndenumerate(memory.read(places).copy()):
            if not 0 <= index <= op["DMA0_IDX_MAX"]:
                raise StreamFault(f"the index {index} is not in 0 to {op['DMA0_IDX_MAX']}")
            sides = zip((source, target), is_indexed, strict=True)
            memory.copy(*(_row(span, plane, int(index) if picks else row) for span, picks in sides))

    return indexed


def _span(op: Operation, side: str, shape: tuple[int, ...]) -> Span:
    region = INTERNAL if op[f"DMA0_{side}_REGION.is_internal"] else op[f"DMA0_{side}_REGION.region"]
    strides = [signed(op[f"DMA0_{side}_STRIDE{axis}"], 32) for axis in (1, 0)]
    return Span(region, op[f"DMA0_{side}"], shape, (*strides, 1))


def _row(span: Span, plane: int, row: int) -> Span:
    return Span(span.region, span.address + plane * span.strides[0] + row * span.strides[1], span.shape[2:])

"""Copies of up to three axes. On the U85, indices may pick the rows of one side, which gathers or scatters."""

import numpy as np

from armc.runtime.ethos_u.memory import INTERNAL, Memory, Span
from armc.runtime.ethos_u.output import Step
from armc.runtime.ethos_u.stream import Operation, StreamFault, signed

SIDES = ("SRC", "DST")


def dma(op: Operation) -> Step:
    source, target = sides(op)
    places = indices(op)
    if not places:
        return lambda memory: memory.copy(source, target)
    gathers, scatters = (op[f"DMA0_{side}_REGION.is_indexed"] for side in SIDES)

    def indexed(memory: Memory) -> None:
        for (plane, row), index in np.ndenumerate(memory.read(places).copy()):
            if not 0 <= index <= op["DMA0_IDX_MAX"]:
                raise StreamFault(f"the index {index} is not in 0 to {op['DMA0_IDX_MAX']}")
            source_row, target_row = int(index) if gathers else row, int(index) if scatters else row
            memory.copy(_row(source, plane, source_row), _row(target, plane, target_row))

    return indexed


def sides(op: Operation) -> list[Span]:
    """The source and the target, each as planes of rows of bytes."""
    return [_span(op, side, (*_planes_and_rows(op), op["DMA0_LEN"])) for side in SIDES]


def indices(op: Operation) -> Span | None:
    if not any(op[f"DMA0_{side}_REGION.is_indexed"] for side in SIDES):
        return None
    planes, rows = _planes_and_rows(op)
    strides = (op["DMA0_IDX_SKIP1"] + 4 * rows, 4)
    return Span(op["DMA0_IDX_REGION"], op["DMA0_IDX"], (planes, rows), strides, np.dtype("int32"))


def _planes_and_rows(op: Operation) -> tuple[int, int]:
    axes = op.one_of("DMA0_SRC_REGION.axes", ("1D", "2D", "3D") if op.hardware.is_u85 else ("1D",))
    planes = op["DMA0_SIZE1"] if axes == "3D" else 1
    rows = 1 if axes == "1D" else op["DMA0_SIZE0"]
    return planes, rows


def _span(op: Operation, side: str, shape: tuple[int, ...]) -> Span:
    region = INTERNAL if op[f"DMA0_{side}_REGION.is_internal"] else op[f"DMA0_{side}_REGION.region"]
    strides = [signed(op[f"DMA0_{side}_STRIDE{axis}"], 32) for axis in (1, 0)]
    return Span(region, op[f"DMA0_{side}"], shape, (*strides, 1))


def _row(span: Span, plane: int, row: int) -> Span:
    return Span(span.region, span.address + plane * span.strides[0] + row * span.strides[1], span.shape[2:])

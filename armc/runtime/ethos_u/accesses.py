"""The memory that an operation reads and writes, from its registers alone."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from armc.runtime.ethos_u import dma, feature_maps, output, weights
from armc.runtime.ethos_u.convolution import computed_weights_shape
from armc.runtime.ethos_u.elementwise import operand_names, operand_shape
from armc.runtime.ethos_u.memory import INTERNAL, Span
from armc.runtime.ethos_u.resize import resized_input_shape
from armc.runtime.ethos_u.stream import Operation
from armc.runtime.ethos_u.window import Window, has_window


class Access(NamedTuple):
    name: str  # of what lies there
    span: Span
    writes: bool = False

    def conflicts_with(self, other: "Access") -> bool:
        return (self.writes or other.writes) and self.span.overlaps(other.span)


class Footprint:
    """`shapes` are those of the feature maps that lie in memory: not in a register, and not inside a U85's chain."""

    def __init__(self, op: Operation) -> None:
        self.op, self.is_dma = op, op.name == "OP_DMA_START"
        self.window = Window(op) if has_window(op) else None
        self.shapes: dict[str, tuple[int, ...]] = {}
        if self.is_dma:
            self.accesses = list(_copied(op))
            return
        self.shapes = {name: shape for name, shape in self._feature_maps() if not is_chained(op, name)}
        self.accesses = [
            Access(name, span, writes=name == "OFM")
            for name, shape in self.shapes.items()
            for _, span in feature_maps.pieces(op, name, shape)
        ]
        self.accesses += _parameters(op)

    def _feature_maps(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        op = self.op
        if op.name == "OP_ELEMENTWISE":
            for name in operand_names(op):
                if not op[f"{name}_BROADCAST.is_scalar"]:
                    yield name, operand_shape(op, name)
        elif op.name == "OP_RESIZE":
            yield "IFM", resized_input_shape(op)
        else:
            if self.window:
                yield "IFM", self.window.stored_shape
            if op.name == "OP_CONV" and op["OP_CONV.has_computed_weights"]:
                yield "IFM2", computed_weights_shape(op)
            elif op["ACC_FORMAT.start"] == "IFM2":
                yield "IFM2", feature_maps.output_shape(op)
            if op["ACC_FORMAT.end"] == "KEPT":
                return
        yield "OFM", feature_maps.stored_output_shape(op)


def is_chained(op: Operation, name: str) -> bool:
    return bool(op[f"{name}_PRECISION.storage"] == "CHAIN")


def _parameters(op: Operation) -> Iterator[Access]:
    if weights.are_stored(op):
        yield from (Access("weights", span) for span in weights.spans(op) if span.shape[0])
    may_have_scales = weights.are_stored(op) or (op.hardware.is_u85 and op.name in ("OP_CONV", "OP_POOL"))
    if may_have_scales and not op["OFM_PRECISION.has_global_scale"]:
        for stream in range(1 if op.hardware.is_u85 else op.hardware.weight_streams):
            length = op[f"SCALE{stream}_LENGTH"]
            if length:
                yield Access("scales", Span(op["SCALE_REGION"], op[f"SCALE{stream}_BASE"], (length,)))
    table = output.table_of(op)
    if table:
        yield Access("table", table.entries)
    elif op.hardware.shares_table_memory:
        yield Access("buffers", Span(INTERNAL, 0, (op.hardware.internal_bytes,)), writes=True)


def _copied(op: Operation) -> Iterator[Access]:
    for side, name, span in zip(dma.SIDES, ("source", "target"), dma.sides(op), strict=True):
        if op[f"DMA0_{side}_REGION.is_indexed"]:  # any row may be picked
            planes, _, length = span.shape
            span = replace(span, shape=(planes, op["DMA0_IDX_MAX"] + 1, length))
        yield Access(name, span, writes=name == "target")
    indices = dma.indices(op)
    if indices:
        yield Access("indices", indices)

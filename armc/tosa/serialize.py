"""Writes a legal dialect graph as a TOSA 1.0 flatbuffer. It adds constant operands, and no arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import tosa_serializer as ts

from armc.core.dag import Graph
from armc.tosa.dialect import Value, fixed_points

_DTYPES = {"bool": "BOOL", "uint8": "INT8", "float32": "FP32"}
_ATTRIBUTES = {getattr(ts.Op, name): name.replace("_", "").lower() for name in ts.Op.__members__}
_SETTERS = {name.lower().removesuffix("attribute"): name for name in dir(ts.TosaSerializerAttribute)}
_PROPAGATE = ts.NanPropagationMode.PROPAGATE


@dataclass(frozen=True)
class Serialized:
    data: bytes
    operators: list[Value | None]  # by place in the block, which is how Vela names them


def serialize(graph: Graph[Value]) -> Serialized:
    return _Writer().write(graph)


def _dtype(name: str) -> Any:
    return getattr(ts.DType, _DTYPES.get(name, name.upper()))


class _Writer:
    def __init__(self) -> None:
        self.file = ts.TosaSerializer(targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False)
        self.block = self.file.currRegion.currBasicBlock
        self.names: dict[Value, str] = {}
        self.constants: dict[tuple[object, ...], str] = {}
        self.views: dict[tuple[str, tuple[int, ...]], str] = {}
        self.operators: list[Value | None] = []

    def write(self, graph: Graph[Value]) -> Serialized:
        for node in graph.nodes():
            if node.op == "INPUT":
                self.names[node] = name = f"input_{graph.inputs.index(node)}"
                self.file.addInputTensor(ts.TosaSerializerTensor(name, node.shape, _dtype(node.dtype)))
            elif node.op == "CONST":
                self.names[node] = self.constant(node.attrs["values"], node.dtype)
            elif node.op == "RESHAPE":
                self.view(node)
            else:
                self.operator(node)
        for node in graph.outputs:
            self.file.addOutputTensor(ts.TosaSerializerTensor(self.names[node], node.shape, _dtype(node.dtype)))
        return Serialized(bytes(self.file.serialize()), self.operators)

    def view(self, node: Value) -> None:
        """Readers that want the same shape share one RESHAPE, and one that only changes the scale is none."""
        source = node.inputs[0]
        self.views.setdefault((self.names[source], source.shape), self.names[source])
        key = (self.names[source], node.shape)
        if key not in self.views:
            self.operator(node)
            self.views[key] = self.names[node]
        self.names[node] = self.views[key]

    def constant(self, values: npt.ArrayLike, dtype: str) -> str:
        storage = {"int48": "int64", "shape": "int64"}.get(dtype, dtype)
        array = np.ascontiguousarray(values, storage)
        array = array.view(np.int8) if dtype == "uint8" else array
        key = (dtype, array.shape, array.tobytes())
        if key not in self.constants:
            self.constants[key] = f"const_{len(self.operators)}"
            self.file.addConst(array.shape, _dtype(dtype), array, self.constants[key])
            self.operators.append(None)
        return self.constants[key]

    def operator(self, node: Value) -> None:
        extra, arguments = self.operands(node)
        self.names[node] = name = f"{node.op.lower()}_{len(self.operators)}"
        op, attribute = getattr(ts.Op, node.op), ts.TosaSerializerAttribute()
        getattr(attribute, _SETTERS[_ATTRIBUTES[op]])(*arguments)
        self.block.addTensor(name, node.shape, _dtype(node.dtype))
        self.file.addOperator(op, [*(self.names[x] for x in node.inputs), *extra], [name], attribute)
        self.operators.append(node)

    def zero_points(self, *nodes: Value) -> list[str]:
        return [self.constant([x.qparams.zero_point], x.dtype) for x in nodes]

    def shapes(self, *shapes: Sequence[Any]) -> list[str]:
        return [self.constant(np.ravel(shape), "shape") for shape in shapes]

    def operands(self, node: Value) -> tuple[list[str], tuple[Any, ...]]:
        """The constant operands that follow a node's own, and the arguments of its attribute."""
        a, x = node.attrs, node.inputs[0]
        match node.op:
            case "CONV2D" | "DEPTHWISE_CONV2D":
                arguments = (a["pad"], a["stride"], a["dilation"], False, _dtype(node.dtype))
                return self.zero_points(*node.inputs[:2]), arguments
            case "TRANSPOSE_CONV2D":
                return self.zero_points(*node.inputs[:2]), (a["pad"], a["stride"], False, _dtype(node.dtype))
            case "MATMUL":
                return self.zero_points(*node.inputs), ()
            case "AVG_POOL2D":
                total = _dtype("float32" if x.qparams.is_float else "int32")
                return self.zero_points(x, node), (a["kernel"], a["stride"], a["pad"], total)
            case "MAX_POOL2D":
                return [], (a["kernel"], a["stride"], a["pad"], _PROPAGATE)
            case "RESCALE":
                return self.rescale(node)
            case "MUL":
                return [self.constant([0], "int8")], ()
            case "CLAMP":
                low, high = (list(np.array(a[end], node.qparams.storage).tobytes()) for end in ("low", "high"))
                return [], (low, high, _PROPAGATE)
            case "MAXIMUM" | "MINIMUM":
                return [], (_PROPAGATE,)
            case "ARGMAX" | "REDUCE_MAX" | "REDUCE_MIN":
                return [], (a["axis"], _PROPAGATE)
            case "CONCAT" | "REVERSE" | "REDUCE_SUM":
                return [], (a["axis"],)
            case "ARITHMETIC_RIGHT_SHIFT":
                return [], (a.get("rounds", False),)
            case "TRANSPOSE":
                return [], (a["perm"],)
            case "PAD":
                return [*self.shapes(a["padding"]), self.constant([a["code"]], node.dtype)], ()
            case "RESIZE":
                return self.shapes(a["scale"], a["offset"], a["border"]), (getattr(ts.ResizeMode, a["mode"]),)
            case "SLICE":
                return self.shapes(a["start"], a["size"]), ()
            case "RESHAPE" | "TILE":
                return self.shapes(*a.values()), ()
        return [], ()

    def rescale(self, node: Value) -> tuple[list[str], tuple[Any, ...]]:
        x = node.inputs[0]
        scale32 = x.dtype != "int48"
        multipliers, shifts = fixed_points(node)
        operands = [self.constant(multipliers, "int32" if scale32 else "int16"), self.constant(shifts, "int8")]
        rounding = ts.RoundingMode.DOUBLE_ROUND if node.attrs.get("rounds_twice") else ts.RoundingMode.SINGLE_ROUND
        arguments = (scale32, rounding, len(shifts) > 1, x.dtype == "uint8", node.dtype == "uint8")
        return [*operands, *self.zero_points(x, node)], arguments

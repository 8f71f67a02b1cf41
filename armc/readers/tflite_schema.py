"""A .tflite file's tensors and operators as plain values, read with the schema that Vela ships."""

import importlib
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from ethosu.vela.tflite.BuiltinOperator import BuiltinOperator
from ethosu.vela.tflite.BuiltinOptions import BuiltinOptions
from ethosu.vela.tflite.DimensionType import DimensionType
from ethosu.vela.tflite.Model import Model
from ethosu.vela.tflite.SparseIndexVector import SparseIndexVector
from ethosu.vela.tflite.TensorType import TensorType
from torch import Tensor

from armc.core.errors import Untraceable
from armc.core.qparams import QParams
from armc.frontend.export import MAX_WEIGHTS
from armc.options import check_size


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


_OPERATORS, _OPTIONS, _TYPES = _names(BuiltinOperator), _names(BuiltinOptions), _names(TensorType)
_FLOATS = ("float32", "float16", "float64")
_WHOLE = ("bool", "uint8", "int8", "int16", "int32", "int64")
_MAX_RANK = 8


@dataclass(frozen=True, eq=False)
class FileTensor:
    index: int
    name: str
    type: str  # in lower case, such as "int8"
    shape: tuple[int, ...]
    free_axes: tuple[int, ...]
    scales: Tensor | None  # one, or one for each place along `axis`
    zero_points: Tensor | None
    axis: int
    is_variable: bool
    values: Tensor | None  # of a constant. They are codes if it has scales.

    @property
    def qparams(self) -> QParams | None:
        """Of a quantized activation."""
        if self.scales is None or self.zero_points is None:
            return None
        if len(self.scales) > 1:
            raise Untraceable(f"the activation {self.name} has a scale for each channel")
        return QParams(self.type, float(self.scales), int(self.zero_points))

    @property
    def dtype(self) -> torch.dtype:
        """As the layers see it."""
        if self.type in _FLOATS or self.scales is not None:
            return torch.float32
        if self.type not in _WHOLE:
            raise Untraceable(f"armc takes no tensors of type {self.type}")
        dtype: torch.dtype = getattr(torch, self.type)
        return dtype


@dataclass(frozen=True, eq=False)
class Operator:
    name: str  # such as CONV_2D, or a custom operator's own
    is_custom: bool
    inputs: list[FileTensor | None]
    outputs: list[FileTensor]
    options: dict[str, Any]  # by the schema's names, such as StrideW. One that the file leaves out is 0.
    custom_options: bytes

    def input(self, index: int) -> FileTensor:
        tensor = self.inputs[index]
        if tensor is None:
            raise Untraceable(f"its input {index} is missing")
        return tensor


@dataclass(frozen=True)
class Subgraph:
    inputs: list[FileTensor]
    outputs: list[FileTensor]
    operators: list[Operator]


class File:
    """Reading a damaged file raises whatever flatbuffers, struct or NumPy do."""

    def __init__(self, data: bytes) -> None:
        if not Model.ModelBufferHasIdentifier(data, 0):
            raise ValueError("it does not begin as one")
        self.data, self.model = data, Model.GetRootAs(data)
        self.signatures: int = self.model.SignatureDefsLength()

    def subgraph(self, index: int) -> Subgraph:
        graph = self.model.Subgraphs(_checked(index, self.model.SubgraphsLength()))
        stored = [graph.Tensors(at) for at in range(graph.TensorsLength())]
        count = sum(math.prod(_shape(each)) for each in stored if each.IsVariable() or len(self._bytes(each)))
        if count > MAX_WEIGHTS:
            raise Untraceable(f"it has {count:,} weights, and armc takes {MAX_WEIGHTS:,} at the most")
        tensors = [self._tensor(at, each) for at, each in enumerate(stored)]
        return Subgraph(
            _picked(tensors, graph.InputsAsNumpy()),
            _picked(tensors, graph.OutputsAsNumpy()),
            [self._operator(graph.Operators(at), tensors) for at in range(graph.OperatorsLength())],
        )

    def _bytes(self, tensor: Any) -> np.ndarray:
        buffer = self.model.Buffers(_checked(tensor.Buffer(), self.model.BuffersLength()))
        if buffer.Offset() > 1:  # the data follows the flatbuffer
            return np.frombuffer(self.data, np.uint8, buffer.Size(), buffer.Offset())
        return _vector(buffer.DataAsNumpy())

    def _tensor(self, index: int, tensor: Any) -> FileTensor:
        name, type, shape = (tensor.Name() or b"").decode(), _TYPES[tensor.Type()].lower(), _shape(tensor)
        check_size(f"the tensor {name or index}", math.prod(shape))
        free_axes = tuple(np.flatnonzero(_vector(tensor.ShapeSignatureAsNumpy()) < 0).tolist())
        stored = self._bytes(tensor)
        values = _values(stored, type, shape, tensor.Sparsity()) if len(stored) else None
        if values is None and 0 in shape:
            values = torch.zeros(shape)
        is_integer = type in (*_WHOLE, "int4")
        scales, zero_points, axis = _quantization(tensor.Quantization(), shape) if is_integer else (None, None, 0)
        return FileTensor(index, name, type, shape, free_axes, scales, zero_points, axis, tensor.IsVariable(), values)

    def _operator(self, operator: Any, tensors: list[FileTensor]) -> Operator:
        code = self.model.OperatorCodes(_checked(operator.OpcodeIndex(), self.model.OperatorCodesLength()))
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        is_custom = number == BuiltinOperator.CUSTOM
        name = code.CustomCode().decode() if is_custom else _OPERATORS.get(number, f"operator {number}")
        indices = _vector(operator.InputsAsNumpy()).tolist()
        inputs = [None if at == -1 else tensors[_checked(at, len(tensors))] for at in indices]
        outputs = _picked(tensors, operator.OutputsAsNumpy())
        custom_options = _vector(operator.CustomOptionsAsNumpy()).tobytes()
        return Operator(name, is_custom, inputs, outputs, _options(operator), custom_options)


def _vector(read: np.ndarray | int) -> np.ndarray:
    """The schema's readers give 0 for a vector that is left out."""
    return read if isinstance(read, np.ndarray) else np.zeros(0, np.uint8)


def _checked(index: int, count: int) -> int:
    if not 0 <= index < count:
        raise ValueError(f"it refers to item {index} of a list of {count}")
    return index


def _picked(tensors: list[FileTensor], indices: np.ndarray | int) -> list[FileTensor]:
    return [tensors[_checked(at, len(tensors))] for at in _vector(indices).tolist()]


def _shape(tensor: Any) -> tuple[int, ...]:
    sizes = _vector(tensor.ShapeAsNumpy())
    if len(sizes) > _MAX_RANK or (sizes < 0).any():
        raise ValueError("a tensor has an impossible shape")
    return tuple(sizes.tolist())


def _table(name: str, table: Any) -> Any:
    """A member of a union, as the schema's class of that name."""
    reader = getattr(importlib.import_module(f"ethosu.vela.tflite.{name}"), name)()
    reader.Init(table.Bytes, table.Pos)
    return reader


def _options(operator: Any) -> dict[str, Any]:
    options: dict[str, Any] = defaultdict(int)
    table, kind = operator.BuiltinOptions(), _OPTIONS.get(operator.BuiltinOptionsType(), "NONE")
    if table is None or kind == "NONE":
        return options
    reader = _table(kind, table)
    for name, member in vars(type(reader)).items():
        if callable(member) and member.__code__.co_argcount == 1:  # a field's reader, which takes only `self`
            value = member(reader)
            options[name.removesuffix("AsNumpy")] = value.tolist() if isinstance(value, np.ndarray) else value
    return options


def _quantization(given: Any, shape: tuple[int, ...]) -> tuple[Tensor | None, Tensor | None, int]:
    if given is not None and given.DetailsType():
        raise Untraceable("a tensor has a scale for each block, or a custom quantization")
    scales = _vector(given.ScaleAsNumpy() if given else 0)
    if not scales.any():
        return None, None, 0
    zero_points = _vector(given.ZeroPointAsNumpy())
    # Some converters give a bias the axis of its layer's weight.
    axis = given.QuantizedDimension() if len(shape) > 1 and len(scales) > 1 else 0
    if not (np.isfinite(scales) & (scales >= 0)).all() or (len(scales) > 1 and len(scales) != shape[axis]):
        raise ValueError("a tensor has impossible scales")
    zero_points = np.broadcast_to(zero_points if len(zero_points) else 0, scales.shape)
    # A channel of zeros may have a scale of 0, and any other serves as well.
    scales = np.where(scales > 0, scales, scales.max())
    return torch.tensor(scales), torch.tensor(zero_points, dtype=torch.int64), axis


def _values(stored: np.ndarray, type: str, shape: tuple[int, ...], sparsity: Any) -> Tensor | None:
    if type == "int4":  # two to a byte, and the low half first
        signed = stored.view(np.int8)
        values = np.stack([signed << 4 >> 4, signed >> 4], 1).flatten()[: math.prod(shape)]
    elif type in (*_FLOATS, *_WHOLE):
        values = stored.view(type)
    else:
        return None  # whatever reads it is refused
    values = _dense(values, shape, sparsity) if sparsity else values.reshape(shape)
    return torch.from_numpy(values.astype(np.float32 if type in _FLOATS else values.dtype))


def _dense(values: np.ndarray, shape: tuple[int, ...], sparsity: Any) -> np.ndarray:
    """Each level is an axis of blocks, or one inside a block. It is either dense, or lists the places that it has."""
    axes = [*range(len(shape)), *_vector(sparsity.BlockMapAsNumpy()).tolist()]
    places = np.zeros((1, len(shape)), np.int64)
    for level, traversed in enumerate(_vector(sparsity.TraversalOrderAsNumpy()).tolist()):
        metadata = sparsity.DimMetadata(_checked(level, sparsity.DimMetadataLength()))
        if metadata.Format() == DimensionType.DENSE:
            if not 0 < len(places) * metadata.DenseSize() <= math.prod(shape):
                raise ValueError("a sparse tensor is larger than its shape")
            counts = np.full(len(places), metadata.DenseSize())
            indices = np.tile(np.arange(metadata.DenseSize()), len(places))
        else:
            counts = np.diff(_index_vector(metadata.ArraySegmentsType(), metadata.ArraySegments()))
            indices = _index_vector(metadata.ArrayIndicesType(), metadata.ArrayIndices())
        if counts.sum() != len(indices):
            raise ValueError("a sparse tensor's indices do not match its rows")
        places = places.repeat(counts, 0)
        axis = axes[traversed]
        places[:, axis] = places[:, axis] * metadata.DenseSize() + indices  # only an axis inside a block comes twice
    dense = np.zeros(shape, values.dtype)
    dense[tuple(places.T)] = values
    return dense


def _index_vector(kind: int, table: Any) -> np.ndarray:
    return _vector(_table(_names(SparseIndexVector)[kind], table).ValuesAsNumpy()).astype(np.int64)

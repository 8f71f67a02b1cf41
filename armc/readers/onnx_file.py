"""Reads an ONNX file as a `Network`. The onnx package parses it, checks it and inlines its functions."""

import functools
import inspect
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter
import torch
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper
from torch import Tensor

from armc.core.errors import ArmcError, Untraceable, first_line
from armc.frontend.export import MAX_WEIGHTS
from armc.ir.graph import Traced
from armc.options import check_size
from armc.readers import onnx_layers, onnx_recurrent  # noqa: F401 (they register their operators)
from armc.readers.network import Edge, Layer, Network, refuse_unknown
from armc.readers.onnx_operators import OPERATORS, function_for, torch_type

OLDEST_OPSET = 11  # older files are converted to it
_STANDARD_DOMAINS = ("", "ai.onnx")
_PROTOBUF_LIMIT = 2**31
_DAMAGE = (DecodeError, onnx.checker.ValidationError, ValueError, TypeError, KeyError, IndexError, RuntimeError)


def read_onnx(path: Path) -> Network:
    if path.stat().st_size >= _PROTOBUF_LIMIT:
        raise ArmcError(f"{path.name} is over 2 GiB, which no ONNX file can be")
    try:
        return network_of(onnx.load_model_from_string(path.read_bytes()), path)
    except _DAMAGE as error:
        raise ArmcError(f"{path.name} is damaged, or is no ONNX model: {first_line(error)}") from error
    except Untraceable as error:
        raise ArmcError(f"{path.name} cannot be compiled: {error}") from error


def network_of(model: onnx.ModelProto, path: Path) -> Network:
    if not model.graph.output:
        raise ValueError("it has no outputs")
    if model.functions:
        onnx.checker.check_model(_functions_alone(model))  # the inliner trusts its input
        model = onnx.inliner.inline_local_functions(model)
    _load_weights(model, path)
    model = _checked(model, path.name)
    graph, opset = model.graph, _opset(model)
    operators = [_full_name(node) for each in _graphs(graph) for node in each.node]
    refuse_unknown(path.name, (name for name in operators if name not in OPERATORS))
    constants = {each.name: _tensor(each) for each in graph.initializer}
    return Network(
        path.name,
        [_input(each) for each in graph.input if each.name not in constants],
        [Edge(each.name, each.name) for each in graph.output],
        [_layer(node, number, opset) for number, node in enumerate(graph.node)],
        constants,
        is_quantized=_quantizes_activations(graph),
    )


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """It, and the branches inside it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in _graphs(model.graph):
        yield from graph.initializer
        yield from (each.t for node in graph.node for each in node.attribute if each.HasField("t"))


def _functions_alone(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = onnx.GraphProto(name="functions")
    return onnx.ModelProto(
        ir_version=onnx.IR_VERSION, opset_import=model.opset_import, functions=model.functions, graph=graph
    )


def _load_weights(model: onnx.ModelProto, path: Path) -> None:
    tensors = list(_stored_tensors(model))
    for tensor in tensors:
        check_size(f"{path.name}: {tensor.name}", math.prod(tensor.dims))
    count = sum(abs(math.prod(tensor.dims)) for tensor in tensors)
    if count > MAX_WEIGHTS:
        raise ArmcError(f"{path.name} has {count:,} weights, and armc takes {MAX_WEIGHTS:,} at the most")
    for tensor in filter(external_data_helper.uses_external_data, tensors):
        try:  # onnx refuses a location outside the folder, and a link
            external_data_helper.load_external_data_for_tensor(tensor, str(path.absolute().parent))
        except (onnx.checker.ValidationError, OSError, ValueError) as error:
            raise ArmcError(
                f"{path.name} keeps weights in another file, which must lie in its own folder: {first_line(error)}"
            ) from error
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def _checked(model: onnx.ModelProto, file: str) -> onnx.ModelProto:
    # armc finds the outputs' shapes itself, and many tools leave them out. The checker asks for them.
    for output in model.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.shape.SetInParent()
    model.ir_version = min(model.ir_version, onnx.IR_VERSION)
    opset, newest = _opset(model), onnx.defs.onnx_opset_version()
    if opset > newest:
        raise ArmcError(f"{file} has opset {opset}, and armc reads up to {newest}: export it with an older one")
    # The checker stops at the first operator that it does not know, and the user should hear of them all.
    nodes = [node for graph in _graphs(model.graph) for node in graph.node]
    if not all(node.domain in _STANDARD_DOMAINS and onnx.defs.has(node.op_type) for node in nodes):
        refuse_unknown(file, (name for name in map(_full_name, nodes) if name not in OPERATORS))
    onnx.checker.check_model(model)
    if opset >= OLDEST_OPSET:
        return model
    try:
        return onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise ArmcError(f"{file} has opset {opset}: export it with opset {OLDEST_OPSET} or later") from error


def _opset(model: onnx.ModelProto) -> int:
    versions = [each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS]
    return max(versions, default=OLDEST_OPSET)


def _full_name(node: onnx.NodeProto) -> str:
    return _text(node.op_type) if node.domain in _STANDARD_DOMAINS else f"{_text(node.domain)}.{_text(node.op_type)}"


def _text(value: str | bytes) -> str:
    """protobuf gives bytes for a name that is not UTF-8."""
    return value.decode() if isinstance(value, bytes) else value


def _quantizes_activations(graph: onnx.GraphProto) -> bool:
    constants = {each.name for each in graph.initializer}
    constants |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    return any(node.op_type == "QuantizeLinear" and node.input[0] not in constants for node in graph.node)


def _tensor(stored: onnx.TensorProto) -> Tensor:
    dtype = torch_type(stored.data_type, is_stored=True)
    return torch.from_numpy(numpy_helper.to_array(stored).astype(str(dtype).removeprefix("torch.")))


def _input(value: onnx.ValueInfoProto) -> Edge:
    name, tensor = _text(value.name), value.type.tensor_type
    if not value.type.HasField("tensor_type"):
        raise Untraceable(f"its input {name} is no tensor")
    shape = tuple(each.dim_value if each.dim_value > 0 else _text(each.dim_param) for each in tensor.shape.dim)
    return Edge(name, name, torch_type(tensor.elem_type), shape)


def _layer(node: onnx.NodeProto, number: int, opset: int) -> Layer:
    name = _text(node.name) or f"{node.op_type}_{number}"
    inputs = [each or None for each in node.input]
    outputs = [each or None for each in node.output]
    attributes = {each.name: _attribute(each) for each in node.attribute}
    if node.op_type == "If":
        branches = [_branch(attributes[key], outputs, opset) for key in ("else_branch", "then_branch")]
        return Layer(name, "If", inputs, (), _condition, branches)
    function = function_for(node.op_type, opset)
    signature = inspect.signature(function)
    if "num_outputs" in signature.parameters:
        attributes.setdefault("num_outputs", len(outputs))
    unknown = [key for key in attributes if key not in signature.parameters]
    if unknown:
        raise Untraceable(f"{name}: armc does not read {node.op_type}'s attribute {unknown[0]}")
    return Layer(name, node.op_type, inputs, outputs, functools.partial(function, **attributes))


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [_text(each) for each in value]
    return _tensor(value) if isinstance(value, onnx.TensorProto) else _text(value)


def _branch(graph: onnx.GraphProto, outputs: list[str | None], opset: int) -> list[Layer]:
    """Its constants, its nodes, and a last step that hands its results to the If's outputs."""
    constants = [_tensor(each) for each in graph.initializer]
    return [
        Layer(graph.name, "Constant", (), [each.name for each in graph.initializer], lambda: constants),
        *(_layer(node, number, opset) for number, node in enumerate(graph.node)),
        Layer(graph.name, "If", [each.name for each in graph.output], outputs, lambda *results: results),
    ]


def _condition(condition: Tensor) -> int:
    if isinstance(condition, Traced):
        raise Untraceable("its condition depends on an input. If that is a scalar, fix it with --inputs NAME=VALUE")
    return int(bool(condition))

"""Reads a .tflite file as a `Network`."""

import functools
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from armc.core.errors import ArmcError, Untraceable, first_line
from armc.readers import tflite_recurrent  # noqa: F401 (it registers its operators)
from armc.readers.network import Edge, Key, Layer, Network, refuse_unknown
from armc.readers.tflite_operators import OPERATORS, activated
from armc.readers.tflite_quantization import codes_of, is_storable, real_values, rounded
from armc.readers.tflite_schema import File, FileTensor, Operator, Subgraph

_FOR_VARIABLES = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE")
_FLATBUFFER_LIMIT = 2**31
_DAMAGE = (struct.error, ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError, ImportError)


def read_tflite(path: Path) -> Network:
    if path.stat().st_size >= _FLATBUFFER_LIMIT:
        raise ArmcError(f"{path.name} is over 2 GiB, which is more than armc takes")
    try:
        return _network(File(path.read_bytes()), path.name)
    except _DAMAGE as error:
        cause = "it points past its own end" if isinstance(error, (struct.error, TypeError)) else first_line(error)
        raise ArmcError(f"{path.name} is damaged, or is no .tflite model: {cause}") from error
    except Untraceable as error:
        raise ArmcError(f"{path.name} cannot be compiled: {error}") from error


def _network(file: File, name: str) -> Network:
    graph = file.subgraph(0)
    if not graph.outputs:
        raise ValueError("it has no outputs")
    if file.signatures > 1:
        raise Untraceable(f"it has {file.signatures} signatures, and armc takes one: convert each on its own")
    if any(operator.name == "ethos-u" for operator in graph.operators):
        raise ArmcError(f"Vela has compiled {name} already: give its source, or see it with `armc report {name}`")
    network = _layers_of(graph, name)
    network.inputs = list(map(_input, graph.inputs, _edge_names(graph.inputs, "input")))
    for tensor, edge_name in zip(graph.outputs, _edge_names(graph.outputs, "output"), strict=True):
        network.outputs.append(_output(tensor, edge_name, network))
    activations = [*graph.inputs, *(tensor for operator in graph.operators for tensor in operator.outputs)]
    network.is_quantized = any(tensor.qparams for tensor in activations)
    for operator in graph.operators:
        if operator.name == "CALL_ONCE":
            _initialize(network, file.subgraph(operator.options["InitSubgraphIndex"]))
    return network


def _layers_of(graph: Subgraph, file: str) -> Network:
    unknown = [each for each in graph.operators if each.name not in (*OPERATORS, *_FOR_VARIABLES)]
    refuse_unknown(file, (f"{each.name} (custom)" if each.is_custom else each.name for each in unknown))
    network = Network(file, [], [], [], {}, is_channels_last=True)
    variables: dict[FileTensor, str] = {}  # the name behind each handle
    for number, operator in enumerate(graph.operators):
        read = [tensor for tensor in operator.inputs if tensor]
        for tensor in read:
            if tensor.is_variable:
                network.states[tensor.index] = f"variable_{tensor.index}", torch.zeros(tensor.shape, dtype=tensor.dtype)
            elif tensor.values is not None:
                network.constants[tensor.index] = tensor.values
        if operator.name == "VAR_HANDLE":
            parts = (operator.options[key] for key in ("Container", "SharedName"))
            variables[operator.outputs[0]] = "/".join(part.decode() for part in parts if part) or "variable"
        elif operator.name in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            network.layers.append(_variable_layer(operator, variables[operator.input(0)], network))
        elif operator.name != "CALL_ONCE":
            outputs = [*operator.outputs, *(tensor for tensor in read if tensor.is_variable)]
            network.layers.append(
                Layer(
                    # The converter joins the names of all that it fused with semicolons.
                    outputs[0].name.partition(";")[0] or f"{operator.name.lower()}_{number}",
                    operator.name,
                    [tensor.index if tensor else None for tensor in operator.inputs],
                    [tensor.index for tensor in outputs],
                    functools.partial(_run, operator, outputs, graph.inputs),
                )
            )
    return network


def _run(operator: Operator, outputs: list[FileTensor], graph_inputs: list[FileTensor], *operands: Any) -> list[Tensor]:
    """An operator's function, with what they all share: real operands, the fused activation and the rounding."""
    reals = [
        None if tensor is None else _operand(tensor, value, is_fresh=tensor.is_variable or tensor in graph_inputs)
        for tensor, value in zip(operator.inputs, operands, strict=True)
    ]
    result = OPERATORS[operator.name](operator, *reals)
    results = [result] if isinstance(result, Tensor) else list(result)
    if not operator.name.endswith("LSTM"):  # whose activation lies inside its cell
        results[0] = activated(results[0], operator.options["FusedActivationFunction"])
    for at, (value, tensor) in enumerate(zip(results, outputs, strict=True)):
        if tensor.type in ("int32", "int64") or not tensor.dtype.is_floating_point:
            results[at] = value.to(getattr(torch, tensor.type))
        else:
            results[at] = rounded(value, tensor.qparams)
    return results


def _operand(tensor: FileTensor, value: Tensor, *, is_fresh: bool) -> Tensor:
    """`is_fresh` if no operator has rounded it."""
    if is_fresh:
        return rounded(value, tensor.qparams)
    return value if tensor.values is None else real_values(tensor, value)


def _variable_layer(operator: Operator, variable: str, network: Network) -> Layer:
    is_read = operator.name == "READ_VARIABLE"
    tensor = operator.outputs[0] if is_read else operator.input(1)
    network.states.setdefault(variable, (variable, torch.zeros(tensor.shape, dtype=tensor.dtype)))
    keys: list[Key] = [variable, tensor.index] if is_read else [tensor.index, variable]
    copy = functools.partial(_operand, tensor, is_fresh=tensor.values is None)
    return Layer(variable, operator.name, keys[:1], keys[1:], copy)


def _initialize(network: Network, graph: Subgraph) -> None:
    """Runs the subgraph that gives the variables their first values."""
    values = _layers_of(graph, network.file).run({})
    for key, (name, _) in network.states.items():
        if isinstance(key, str) and key in values:
            network.states[key] = name, values[key]


def _edge_names(tensors: list[FileTensor], side: str) -> Iterable[str]:
    names = [tensor.name for tensor in tensors]
    for at, tensor in enumerate(tensors):
        yield tensor.name if tensor.name and names.count(tensor.name) == 1 else f"{side}_{at}"


def _input(tensor: FileTensor, name: str) -> Edge:
    if tensor.qparams and not is_storable(tensor.qparams):
        raise Untraceable(f"its input {name} is {tensor.qparams}; armc takes int8, uint8, or int16 with no zero point")
    shape = tuple("" if axis in tensor.free_axes else size for axis, size in enumerate(tensor.shape))
    return Edge(tensor.index, name, tensor.dtype, shape, tensor.qparams)


def _output(tensor: FileTensor, name: str, network: Network) -> Edge:
    qparams = tensor.qparams
    if qparams is None or tensor.type in ("int32", "int64"):
        return Edge(tensor.index, name)
    if is_storable(qparams):
        return Edge(tensor.index, name, qparams=qparams)
    key = f"codes of {tensor.index}"
    to_codes = functools.partial(codes_of, own=qparams, wanted=qparams)
    network.layers.append(Layer(name, "QUANTIZE", [tensor.index], [key], to_codes))
    return Edge(key, name)

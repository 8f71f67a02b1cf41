"""A network from an ONNX or .tflite file as a `Source`. It is traced directly, with no torch.export."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from armc.core.dag import Graph, Origin, ordered
from armc.core.errors import ArmcError
from armc.core.formats import Format
from armc.core.torch_private import pytree
from armc.frontend.decompose import KeptOnCpu, check_layer_flags, tracer_for
from armc.frontend.model import Example, Model
from armc.frontend.sizes import SizeGuard
from armc.ir.graph import Input, Node, Traced, node_of
from armc.ir.module import Method, Module, Port, State
from armc.ops.prequantized import Requantize
from armc.ops.tracing import Tracer
from armc.options import Options
from armc.readers.file_inputs import inputs_for
from armc.readers.inner_ranges import bound_inner_tensors
from armc.readers.network import Edge, Layer, Network
from armc.readers.source import Original, Source


class FileSource(Source):
    def __init__(self, network: Network, model: Model) -> None:
        _check_weights(network)
        self.inputs = inputs_for(network, model)
        fixed = {edge.key: value for edge, value in self.inputs.constants.items()}
        self.network = replace(network, constants=network.constants | fixed)
        examples = tuple(self.inputs.examples.values())
        is_real = len(self.inputs.made_up) < len(examples)
        self.model = replace(model, examples={"forward": Example(examples, {})}, has_real_examples=is_real)
        with SizeGuard(None):  # refuses a tensor that is past the limit before it is allocated
            self.original()("forward", examples)

    @property
    def is_quantized(self) -> bool:
        return self.network.is_quantized

    def as_text(self) -> str:
        return self.network.as_text()

    def original(self) -> Original:
        network = self.network
        states = {key: initial for key, (_, initial) in network.states.items()}

        def call(_: str, tensors: Sequence[Tensor]) -> list[Tensor]:
            inputs = {edge.key: tensor for edge, tensor in zip(self.inputs.examples, tensors, strict=True)}
            with torch.no_grad():
                values = network.run(inputs | states)
            states.update({key: values[key] for key in states})
            return [values[edge.key].clone() for edge in network.outputs]

        return call

    def trace(self, options: Options, *, quantized: bool, warn: Callable[[str], None]) -> Module:
        network, layers = self.network, _LayerTracer(tracer_for(options, quantized=quantized), options)
        target = options.resolved_target
        for edge in (*self.inputs.examples, *network.outputs):
            if quantized and edge.qparams and edge.qparams.dtype == "int16" and not target.has_int16:
                raise ArmcError(
                    f"{network.file} has {edge.name} in int16, which {target.name} lacks: convert it to int8"
                )
        nodes = {}
        for edge, example in self.inputs.examples.items():
            # --state starts a state as its input's example, and noise is no value to start from.
            first = torch.zeros_like(example) if edge in self.inputs.made_up else example
            nodes[edge.key] = Node(Input(edge.name), (), first)
        nodes |= {key: Node(Input(name), (), initial) for key, (name, initial) in network.states.items()}
        with layers.tracer.tracing():
            values = network.run({key: Traced(node) for key, node in nodes.items()}, layers.call)
        for key, (name, initial) in network.states.items():
            if values[key].shape != initial.shape or values[key].dtype != initial.dtype:
                raise ArmcError(f"{network.file} changes the shape or the type of its variable {name}")
        results = [node_of(values[key]) for key in (*(edge.key for edge in network.outputs), *network.states)]
        graph = Graph(list(nodes.values()), results)
        method = Method(
            "forward",
            graph,
            [self._port(edge, nodes[edge.key], quantized) for edge in self.inputs.examples],
            [self._port(edge, node, quantized) for edge, node in zip(network.outputs, results, strict=False)],
            [State(name, initial) for name, initial in network.states.values()],
            sorted({origin for node in graph.nodes() for origin in node.origins}, key=lambda origin: origin.index),
        )
        has_samples = self.model.calibration is not None or self.model.calibration_sequences is not None
        if quantized and network.is_quantized and not has_samples:
            unscaled = bound_inner_tensors(method)
            if unscaled:
                warn(
                    f"{network.file} leaves {unscaled[0]} in float, so armc guessed its range: "
                    "give real samples with --calibration"
                )
        module = Module([method])
        check_layer_flags(options, module, layers.origins)
        return module

    def _port(self, edge: Edge, node: Node, quantized: bool) -> Port:
        """The firmware exchanges what it would with the file itself."""
        format = Format(nhwc=False) if self.network.is_channels_last and node.rank == 4 else Format()
        if quantized and edge.qparams:
            qparams = edge.qparams
            format = replace(format, dtype=qparams.dtype, scale=qparams.scale, zero_point=qparams.zero_point)
        return Port(edge.name, format)


def _check_weights(network: Network) -> None:
    for layer in network.layers:
        for key in layer.inputs:
            if key in network.constants and bool(network.constants[key].isnan().any()):
                raise ArmcError(f"{network.file}: a weight of {layer.name} holds NaN")


def _is_an_edge(node: Node) -> bool:
    """Whether it only says which scale an input or a state has. That is no work of the layer that reads it."""
    return isinstance(node.op, Requantize) and isinstance(node.inputs[0].op, Input)


class _LayerTracer:
    """Calls each layer's function, and marks the primitives that it makes with the layer's name."""

    def __init__(self, tracer: Tracer, options: Options) -> None:
        self.tracer, self.cpu_layers = tracer, options.cpu_layer
        self.origins: list[Origin] = []
        self.marked: set[Node] = set()

    def call(self, layer: Layer, operands: list[Any]) -> Any:
        # A flag may name its operator, or a scope that it lies in, such as /backbone for /backbone/conv1/Conv.
        scopes = [layer.name[:at] for at, letter in enumerate(layer.name) if letter == "/" and at]
        aliases = (layer.operator, layer.operator.lower(), *scopes)
        origin = Origin(len(self.origins) + 1, layer.operator, layer.name, aliases=aliases)
        self.origins.append(origin)
        pattern = origin.matching(self.cpu_layers)
        self.tracer.refusal = KeptOnCpu(pattern) if pattern else None
        result = layer.function(*operands)
        for node in ordered((x.node for x in pytree.tree_leaves(result) if isinstance(x, Traced)), self.marked):
            self.marked.add(node)
            if node.inputs and not _is_an_edge(node):
                node.origins = (origin,)
        return result

"""The program's inputs, outputs and state, in the form that the firmware exchanges."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from armc.core.errors import UsageError, did_you_mean
from armc.core.qparams import QParams
from armc.data.samples import Samples, Slot, describe
from armc.ir.graph import Input, Node
from armc.ir.module import Network, Port, State
from armc.ops.arithmetic import Affine
from armc.ops.prequantized import Dequantize, Quantize, Requantize
from armc.ops.transposes import permuted
from armc.options import Format, Options
from armc.quantization.scales import integer_qparams


def _find(flag: str, name: str | int, ports: Sequence[Port]) -> int:
    names = [port.name for port in ports]
    if name in names:
        return names.index(str(name))
    number = str(name).removeprefix("output").removeprefix("input").lstrip("_")
    if number.isdecimal() and int(number) < len(ports):
        return int(number)
    if str(name) in ("output", "input") and len(ports) == 1:
        return 0
    raise UsageError(f"{flag}: there is no {name!r}.{did_you_mean(str(name), names)} The model has: {', '.join(names)}")


def shape_edges(network: Network, options: Options, *, quantized: bool) -> list[Slot]:
    """Apply --state and the formats to the float graph. Gives all the model's tensor inputs, in its order."""
    graph = network.graph
    for name, output in options.state.items():
        index = _find("--state", name, network.inputs)
        network.loops[_looped_output(network, index, output)] = index
    if len(set(network.loops.values())) < len(options.state):
        raise UsageError("--state names one input or output twice")
    sides = (
        ("--input-format", options.input_format, network.inputs, graph.inputs),
        ("--output-format", options.output_format, network.outputs, graph.outputs),
    )
    for flag, specs, ports, nodes in sides:
        _assign_formats(flag, specs, ports, nodes, options, quantized)
    slots = []
    for index, (port, node) in enumerate(zip(network.inputs, graph.inputs, strict=False)):
        is_mask = node.is_float and bool(node.example.isneginf().any())
        port.slot = Slot(port.name, node.shape, node.dtype, port.format, index in network.loops.values(), is_mask)
        slots.append(port.slot)

    for output, index in network.loops.items():
        network.states.append(State(network.inputs[index].name, graph.inputs[index].example))
        graph.inputs.append(graph.inputs[index])
        graph.outputs.append(graph.outputs[output])
    for looped, ports, nodes in (
        (network.loops.values(), network.inputs, graph.inputs),
        (network.loops, network.outputs, graph.outputs),
    ):
        for index in sorted(looped, reverse=True):
            del ports[index], nodes[index]
    for index, port in enumerate(network.outputs):
        if port.format.nhwc:
            graph.outputs[index] = permuted(graph.outputs[index], (0, 2, 3, 1))
    graph.link()
    for index, port in enumerate(network.inputs):
        if port.format.nhwc or port.format.normalises:
            _replace_input(network, index, *_formatted(port, graph.inputs[index]))
    return slots


def _looped_output(network: Network, index: int, name: str | int) -> int:
    read, outputs = network.graph.inputs[index], network.graph.outputs[: len(network.outputs)]
    alike = [at for at, node in enumerate(outputs) if (node.shape, node.dtype) == (read.shape, read.dtype)]
    if name == network.inputs[index].name and name not in (port.name for port in network.outputs) and len(alike) == 1:
        return alike[0]
    if (output := _find("--state", name, network.outputs)) not in alike:
        found, wanted = (describe(node.shape, node.dtype) for node in (outputs[output], read))
        raise UsageError(
            f"--state: the output {name} is {found}, and the input {network.inputs[index].name} is {wanted}"
        )
    return output


def _assign_formats(
    flag: str, specs: Mapping[str, str], ports: list[Port], nodes: list[Node], options: Options, quantized: bool
) -> None:
    given = {_find(flag, name, ports): Format.parse(spec) for name, spec in specs.items()}
    for index, (port, node) in enumerate(zip(ports, nodes, strict=False)):
        format = given.get(index, Format())
        if options.int_io and node.is_float and not format.dtype:
            format = replace(format, dtype="int16" if options.int16 else "int8")
        if options.nhwc_io and node.rank == 4 and format.nhwc is None:
            format = replace(format, nhwc=True)
        tensor = f"{port.name} is {describe(node.shape, node.dtype)}"
        if format.nhwc and node.rank != 4:
            raise UsageError(f"{flag}: nhwc needs four axes, and {tensor}")
        if not node.is_float and (
            format.normalises or format.dtype not in (None, str(node.dtype).removeprefix("torch."))
        ):
            raise UsageError(f"{flag}: only a float tensor can change its type or be normalised, and {tensor}")
        if format.dtype == "float32" or not node.is_float:
            format = replace(format, dtype=None)
        if format.dtype and not quantized:
            raise UsageError(f"{format.dtype} inputs and outputs need a quantized model: add --int")
        if format.dtype == "int16" and not options.resolved_target.has_int16:
            raise UsageError(f"{flag}: {options.resolved_target.name} has no int16")
        if format.normalises and Slot(port.name, node.shape, node.dtype, format).channel_axis < 0:
            raise UsageError(f"{flag}: mean and std need one number, or one for each channel, and {tensor}")
        port.format = format


def _formatted(port: Port, old: Node) -> tuple[Node, Node]:
    """The new input, and the model's own tensor computed from it."""
    assert port.slot
    new = Node(old.op, (), port.from_model(old.example))
    tensor = permuted(new, (0, 3, 1, 2)) if port.format.nhwc else new
    if port.format.normalises:
        mean, std = port.slot.per_channel(port.format.mean, 0), port.slot.per_channel(port.format.std, 1)
        tensor = Affine(*torch.broadcast_tensors(1 / std, -mean / std)).on(tensor)
    return new, tensor


def _replace_input(network: Network, index: int, new: Node, tensor: Node) -> None:
    network.graph.replace(network.graph.inputs[index], tensor)
    network.graph.inputs[index] = new
    network.graph.link()


def pin_pixel_inputs(network: Network, samples: Samples) -> None:
    """Firmware passes a camera's bytes as they are, so their grid must not depend on what calibration saw."""
    for index, (port, node) in enumerate(zip(network.inputs, network.graph.inputs, strict=False)):
        if port.format.dtype == "int16":
            node.wide = True
        elif port.format.dtype and port.format.normalises:
            node.bounds = (0, 1)
        elif port.format.dtype == "uint8":
            extremes = [
                (float(x.min()), float(x.max()), bool((x == x.round()).all())) for x in (s[index] for s in samples)
            ]
            lows, highs, whole = zip(*extremes, strict=True)
            if min(lows) >= 0 and (max(highs) <= 1 or (max(highs) <= 255 and all(whole))):
                node.bounds = (0, 1 if max(highs) <= 1 else 255)


def mark_stored_tensors(network: Network) -> dict[Node, str]:
    """Before calibration: give each tensor that is stored as codes a node of its own. Returns the widths asked for."""
    graph, widths = network.graph, {}
    for index, node in enumerate(graph.outputs):
        if node.is_float and (index >= len(network.outputs) or network.outputs[index].format.dtype):
            graph.outputs[index] = Node(Requantize(getattr(node.op, "qparams", None)), [node], node.example)
    for ports, nodes in ((network.inputs, graph.inputs), (network.outputs, graph.outputs)):
        for port, node in zip(ports, nodes, strict=False):
            if port.format.dtype:
                widths[node] = port.format.dtype.removeprefix("u")
    graph.link()
    return widths


def store_codes(network: Network, *, fold_state: bool) -> None:
    """After quantization: integer inputs, outputs and state leave nothing for the CPU to convert."""
    graph = network.graph
    edges: list[tuple[Port | State, int | None, int | None]] = [
        *((port, index, None) for index, port in enumerate(network.inputs) if port.format.dtype),
        *((port, None, index) for index, port in enumerate(network.outputs) if port.format.dtype),
    ]
    for index, (state, (read, write)) in enumerate(zip(network.states, network.state_nodes, strict=True)):
        # State that is only ever used in float, by operators on the CPU, gains nothing from being rounded.
        if fold_state and read.is_float and not (write.refusal or read.refusal):
            edges.append((state, len(network.inputs) + index, len(network.outputs) + index))
    for edge, source, result in edges:
        qparams = (graph.inputs[source] if source is not None else graph.outputs[result or 0]).qparams
        if isinstance(edge, Port) and edge.format.dtype == "uint8":
            qparams = QParams("uint8", qparams.scale, qparams.zero_point + 128)
        edge.qparams = qparams
        if result is not None:
            graph.outputs[result] = _as_codes(Quantize(qparams), graph.outputs[result])
            graph.link()
        if source is not None:
            old = graph.inputs[source]
            new = Node(Input(edge.name), (), Quantize(qparams).evaluate(old.example))
            new.qparams, real = integer_qparams(new.dtype), Node(Dequantize(qparams), [new], old.example)
            real.qparams, real.statistics = old.qparams, old.statistics
            _replace_input(network, source, new, real)


def _as_codes(op: Quantize, node: Node) -> Node:
    codes = Node(op, [node], op.evaluate(node.example))
    codes.qparams = integer_qparams(codes.dtype)
    return codes

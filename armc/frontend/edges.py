"""The program's inputs, outputs and state, in the form that the firmware exchanges."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from armc.core.errors import UsageError, did_you_mean
from armc.data.samples import Samples, Slot, describe
from armc.frontend import camera_inputs
from armc.ir.graph import Node
from armc.ir.module import Method, Module, Port, State
from armc.ops.arithmetic import Affine
from armc.ops.prequantized import Requantize
from armc.ops.transposes import permuted
from armc.options import Format, Options

V = TypeVar("V")


def _place(name: str | int, ports: Sequence[Port]) -> int | None:
    names = [port.name for port in ports]
    if name in names:
        return names.index(str(name))
    number = str(name).removeprefix("output").removeprefix("input").lstrip("_")
    if number.isdecimal() and int(number) < len(ports):
        return int(number)
    return 0 if str(name) in ("output", "input") and len(ports) == 1 else None


def find_port(flag: str, name: str | int, ports: Sequence[Port]) -> int:
    place = _place(name, ports)
    if place is None:
        raise _unknown(flag, name, [port.name for port in ports])
    return place


def _unknown(flag: str, name: str | int, names: Sequence[str]) -> UsageError:
    return UsageError(
        f"{flag}: there is no {name!r}.{did_you_mean(str(name), names)} The model has: {', '.join(names)}"
    )


def shape_edges(module: Module, options: Options, *, quantized: bool) -> dict[str, list[Slot]]:
    """Apply --state and the formats to the float graph. Gives all of each method's tensor inputs, in its order."""
    inputs = {method.name: method.inputs for method in module.methods}
    outputs = {method.name: method.outputs for method in module.methods}
    states = _by_method("--state", options.state, inputs)
    takes = _by_method("--input-format", options.input_format, inputs)
    gives = _by_method("--output-format", options.output_format, outputs)
    slots = {}
    for method in module.methods:
        name = method.name
        own = replace(options, state=states[name], input_format=takes[name], output_format=gives[name])
        slots[name] = _shape_method(method, own, quantized)
    _check_shared_states(module)
    return slots


def _by_method(flag: str, given: Mapping[str, V], ports: Mapping[str, Sequence[Port]]) -> dict[str, dict[str, V]]:
    """A name is for each method that has such a tensor, and METHOD.NAME for that one alone."""
    found: dict[str, dict[str, V]] = {method: {} for method in ports}
    for name, value in sorted(given.items(), key=lambda item: "." in str(item[0])):
        own = {method: str(name).removeprefix(f"{method}.") for method in ports}
        owners = [method for method in ports if _place(own[method], ports[method]) is not None]
        if not owners:
            names = [
                f"{method}.{port.name}" if len(ports) > 1 else port.name for method in ports for port in ports[method]
            ]
            raise _unknown(flag, name, names)
        for method in owners:
            found[method][own[method]] = value
    return found


def _check_shared_states(module: Module) -> None:
    """Inputs of one name that --state joins are one state, which starts as the first method's example."""
    first: dict[str, State] = {}
    for method in module.methods:
        for state in method.states:
            ours, theirs = state.initial, first.setdefault(state.name, state).initial
            if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                found, wanted = (describe(x.shape, x.dtype) for x in (ours, theirs))
                raise UsageError(f"the state {state.name} is {found} in {method.name}, and {wanted} in another method")
            state.initial = theirs


def _shape_method(method: Method, options: Options, quantized: bool) -> list[Slot]:
    graph = method.graph
    for name, output in options.state.items():
        index = find_port("--state", name, method.inputs)
        method.loops[_looped_output(method, index, output)] = index
    if len(set(method.loops.values())) < len(options.state):
        raise UsageError("--state names one input or output twice")
    sides = (
        ("--input-format", options.input_format, method.inputs, graph.inputs),
        ("--output-format", options.output_format, method.outputs, graph.outputs),
    )
    for flag, specs, ports, nodes in sides:
        _assign_formats(flag, specs, ports, nodes, options, quantized)
    slots = []
    for index, (port, node) in enumerate(zip(method.inputs, graph.inputs, strict=False)):
        is_mask = node.is_float and bool(node.example.isneginf().any())
        port.slot = Slot(port.name, node.shape, node.dtype, port.format, index in method.loops.values(), is_mask)
        slots.append(port.slot)

    for output, index in method.loops.items():
        method.states.append(State(method.inputs[index].name, graph.inputs[index].example))
        graph.inputs.append(graph.inputs[index])
        graph.outputs.append(graph.outputs[output])
    for looped, ports, nodes in (
        (method.loops.values(), method.inputs, graph.inputs),
        (method.loops, method.outputs, graph.outputs),
    ):
        for index in sorted(looped, reverse=True):
            del ports[index], nodes[index]
    for index, port in enumerate(method.outputs):
        if port.format.nhwc:
            graph.outputs[index] = permuted(graph.outputs[index], (0, 2, 3, 1))
    graph.link()
    for index, port in enumerate(method.inputs):
        if port.format.nhwc or port.format.normalises or port.format.pixels:
            _replace_input(method, index, *_formatted(port, graph.inputs[index]))
    return slots


def _looped_output(method: Method, index: int, name: str | int) -> int:
    read, outputs = method.graph.inputs[index], method.graph.outputs[: len(method.outputs)]
    alike = [at for at, node in enumerate(outputs) if (node.shape, node.dtype) == (read.shape, read.dtype)]
    if name == method.inputs[index].name and name not in (port.name for port in method.outputs) and len(alike) == 1:
        return alike[0]
    output = find_port("--state", name, method.outputs)
    if output not in alike:
        found, wanted = (describe(node.shape, node.dtype) for node in (outputs[output], read))
        raise UsageError(
            f"--state: the output {name} is {found}, and the input {method.inputs[index].name} is {wanted}"
        )
    return output


def _assign_formats(
    flag: str, specs: Mapping[str, str], ports: list[Port], nodes: list[Node], options: Options, quantized: bool
) -> None:
    given = {find_port(flag, name, ports): Format.parse(spec) for name, spec in specs.items()}
    for index, (port, node) in enumerate(zip(ports, nodes, strict=False)):
        format = _over_own(flag, given.get(index, Format()), port)
        if format.pixels:
            format = camera_inputs.completed(format, port.name, node)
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


def _over_own(flag: str, asked: Format, port: Port) -> Format:
    """A .tflite's edges are channels-last already, and keep their type and scale unless the user names others."""
    own = port.format
    if own.nhwc is False:
        if asked.nhwc is False:
            raise UsageError(f"{flag}: {port.name} keeps the layout that it has in the file, so drop nchw")
        asked = replace(asked, nhwc=False)
    if asked.dtype in (None, own.dtype) and not asked.scale and not asked.normalises:
        asked = replace(asked, dtype=own.dtype, scale=own.scale, zero_point=own.zero_point)
    return asked


def _formatted(port: Port, old: Node) -> tuple[Node, Node]:
    """The new input, and the model's own tensor computed from it."""
    assert port.slot
    new = Node(old.op, (), port.from_model(old.example))
    tensor = camera_inputs.in_rgb(new, port.format) if port.format.pixels else new
    tensor = permuted(tensor, (0, 3, 1, 2)) if port.format.nhwc else tensor
    if port.format.normalises:
        mean, std = port.slot.per_channel(port.format.mean, 0), port.slot.per_channel(port.format.std, 1)
        tensor = Affine(*torch.broadcast_tensors(1 / std, -mean / std)).on(tensor)
    return new, tensor


def _replace_input(method: Method, index: int, new: Node, tensor: Node) -> None:
    method.graph.replace(method.graph.inputs[index], tensor)
    method.graph.inputs[index] = new
    method.graph.link()


def mark_stored_tensors(method: Method, samples: Samples) -> None:
    """Before calibration: each output or state that is stored quantized gets a node of its own."""
    graph = method.graph
    for index, node in enumerate(graph.outputs):
        if node.is_float and (index >= len(method.outputs) or method.outputs[index].format.dtype):
            has_scale = index < len(method.outputs) and method.outputs[index].format.qparams
            kept = None if has_scale else getattr(node.op, "qparams", None)
            graph.outputs[index] = Node(Requantize(kept), [node], node.example)
    graph.link()
    for index, (port, node) in enumerate(zip(method.inputs, graph.inputs, strict=False)):
        if port.format.dtype == "int16":
            node.hinted(min_bits=16)
        elif port.format.dtype:
            node.bounds = (
                _pixel_range(port.format, (sample[index] for sample in samples.of(method.name))) or node.bounds
            )


def _pixel_range(format: Format, tensors: Iterable[torch.Tensor]) -> tuple[float, float] | None:
    """Firmware passes a camera's bytes as they are, so their scale must not depend on what calibration saw."""
    if format.normalises:
        return 0, 1
    if format.dtype != "uint8":
        return None
    low, high, are_bytes, are_centred_bytes = math.inf, -math.inf, True, True
    for x in tensors:
        low, high = min(low, float(x.min())), max(high, float(x.max()))
        codes = (x + 1) * 127.5
        are_bytes &= torch.equal(x, x.round())
        are_centred_bytes &= bool(((codes - codes.round()).abs() <= 0.01).all())
    if low >= 0 and high <= 1:
        return 0, 1
    if low >= 0 and high <= 255 and are_bytes:
        return 0, 255
    return (-1, 1) if low >= -1 and high <= 1 and are_centred_bytes else None

"""Turns the graph of a whole window into the graph of one call."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from armc.core.dag import Graph, Origin, ordered
from armc.core.errors import UsageError
from armc.data.slots import Slot
from armc.facts.streams import RecomputedLayer, Stream, StreamedInput, StreamedOutput
from armc.ir.graph import Node
from armc.ir.module import Method, Module, Port, State
from armc.ops.arithmetic import is_square
from armc.ops.reductions import Reduction, Sum
from armc.ops.tracing import Tracer
from armc.ops.whole_recurrent import unroll_recurrent_layers
from armc.options import Options
from armc.readers.source import Source
from armc.streaming.builder import Builder
from armc.streaming.frames import sliced
from armc.streaming.history import StreamState
from armc.streaming.outputs import Growth, growth_by_shape, output_growth
from armc.streaming.request import streamed_inputs, with_time_axes
from armc.streaming.rules import Want
from armc.streaming.timelines import Timeline, Timelines, follow_time
from armc.targets import Target

_CHANNELS_LAST = (0, 2, 3, 1)


def stream_module(module: Module, source: Source, options: Options, *, quantized: bool) -> dict[str, list[Slot]]:
    """Gives its method the graph of one call, its states and its `stream`. Returns the slots for reading samples."""
    inputs = streamed_inputs(module, options.stream)
    (method,) = module.methods
    _stream_method(method, inputs, source, Tracer(options.resolved_target, quantized=quantized))
    return {method.name: with_time_axes([port.slot for port in method.inputs if port.slot], inputs)}


def _stream_method(method: Method, inputs: Sequence[StreamedInput], source: Source, tracer: Tracer) -> None:
    graph, by_name = method.graph, {each.name: each for each in inputs}
    streamed = {
        node: replace(by_name[port.name], axis=_graph_axis(port, by_name[port.name].axis))
        for port, node in zip(method.inputs, graph.inputs, strict=True)
        if port.name in by_name
    }
    _reduce_each_frame_first(graph, follow_time(graph, streamed, tracer.target, has_ends=True), tracer.target)
    in_window = follow_time(graph, streamed, tracer.target, has_ends=True)
    on_recording = follow_time(graph, streamed, tracer.target, has_ends=False)
    _check_step(inputs[0], [*(x for x in in_window.of.values() if x.steady), *_before(graph.outputs, on_recording)])

    growths = output_growth(source, method, inputs)
    takes_any_length = growths is not None
    if growths is None:
        growths = [
            _growth_in_graph(*pair, streamed, on_recording) for pair in zip(method.outputs, graph.outputs, strict=True)
        ]
    planned = [
        _plan_output(port, node, growth, inputs, on_recording)
        for port, node, growth in zip(method.outputs, graph.outputs, growths, strict=True)
    ]

    new_frames = {node: _new_frames(node, each) for node, each in streamed.items()}
    state = StreamState({port.name for port in method.inputs})
    results: dict[str, Node] = {}
    recomputed: dict[Node, tuple[str, float]] = {}
    for follows, timelines in (("recording", on_recording), ("window", in_window)):
        wants = {output.name: want for output, want in planned if output.follows == follows}
        builder = Builder(graph, timelines, new_frames, state, tracer)
        results.update(zip(wants, builder.build(list(wants.values())), strict=True))
        recomputed |= builder.recomputed

    method.graph = Graph(
        [*(new_frames.get(node, node) for node in graph.inputs), *state.reads],
        [*(results[port.name] for port in method.outputs), *(state.writes[read] for read in state.reads)],
    )
    unroll_recurrent_layers(method.graph)
    method.states = [State(read.op.name, read.example) for read in state.reads]
    method.stream = Stream(list(inputs), [output for output, _ in planned], recomputed=_layers(recomputed))
    if not takes_any_length:
        method.stream.longest_verified_calls = _calls_in_a_window(inputs, planned)


def _calls_in_a_window(inputs: Sequence[StreamedInput], planned: Sequence[tuple[StreamedOutput, Want]]) -> int:
    """After so many, an input or an output of the recording would go on beyond the model's own."""
    calls = [each.window // each.step for each in inputs]
    for output, want in planned:
        if output.follows == "recording" and output.step and want.axis is not None:
            calls.append((want.node.shape[want.axis] + output.delay) // output.step)
    return min(calls)


def _graph_axis(port: Port, axis: int) -> int:
    return _CHANNELS_LAST.index(axis) if port.format.nhwc else axis


def _new_frames(window: Node, streamed: StreamedInput) -> Node:
    example = sliced(window, streamed.axis, range(streamed.window - streamed.step, streamed.window)).example
    return Node(window.op, (), example.contiguous())


def _reduce_each_frame_first(graph: Graph[Node], timelines: Timelines, target: Target) -> None:
    """A mean over time and frequency then keeps one row for each frame, and not the whole frame.

    In 8 bits, the rounding of those rows would cost as much again as that of the mean.
    """
    for node in graph.nodes():
        op = node.op
        if not isinstance(op, Reduction):
            continue
        (x,) = node.inputs
        timeline = timelines.of.get(x)
        if not timeline or timeline.axis not in op.axes or is_square(x):
            continue
        others = tuple(axis for axis in op.axes if axis != timeline.axis)
        count = math.prod(x.shape[axis] for axis in others)
        if count == 1 or not node.is_float or len(timeline.steady) <= timeline.step:
            continue
        if not isinstance(op, Sum):
            graph.replace(node, replace(op, axes=(timeline.axis,)).on(replace(op, axes=others).on(x)))
        elif target.has_int16:
            rows = Sum(others, 1 / count).on(x).hinted(min_bits=16)
            graph.replace(node, Sum((timeline.axis,), op.factor * count).on(rows))


def _before(outputs: Iterable[Node], timelines: Timelines) -> list[Timeline]:
    """The timelines that lead to those outputs that have one."""
    return [timelines.of[x] for x in ordered(x for x in outputs if x in timelines.of) if x in timelines.of]


def _check_step(streamed: StreamedInput, timelines: Sequence[Timeline]) -> None:
    if all(timeline.step.denominator == 1 for timeline in timelines):
        return
    unit = math.lcm(*((timeline.step / streamed.step).denominator for timeline in timelines))
    steps = range(unit, streamed.window + 1, unit)
    listed = ", ".join(map(str, steps[:3]))
    if len(steps) > 3:
        listed += f" and so on, up to {steps[-1]}"
    raise UsageError(
        f"--stream {streamed.name}={streamed.axis}:{streamed.step}: the model's strides along time make one frame of "
        f"{unit}, so the step must be a multiple of {unit}. The steps that work: {listed or 'none within the window'}."
    )


def _growth_in_graph(
    port: Port, node: Node, streamed: Mapping[Node, StreamedInput], on_recording: Timelines
) -> Growth | None:
    """For a model that cannot be run on a longer input."""
    window, first = next(iter(streamed.items()))
    timeline = on_recording.of.get(node)
    if not timeline:
        growth = growth_by_shape(node.example, window.example, first) if on_recording.is_reached(node) else None
    elif 2 * node.shape[timeline.axis] / timeline.step > first.window / first.step:
        growth = Growth(timeline.axis, int(timeline.step))
    else:  # a few frames that were cut from the window
        growth = None
    if growth and port.format.nhwc:
        return growth._replace(axis=_CHANNELS_LAST[growth.axis])
    return growth


def _plan_output(
    port: Port, node: Node, growth: Growth | None, inputs: Sequence[StreamedInput], on_recording: Timelines
) -> tuple[StreamedOutput, Want]:
    filling = max(math.ceil(each.window / each.step) for each in inputs) - 1
    if not growth or (growth.step > node.shape[_graph_axis(port, growth.axis)] and node not in on_recording.of):
        return StreamedOutput(port.name, "window", None, None, 0, filling), Want(node)
    axis, timeline = _graph_axis(port, growth.axis), on_recording.of.get(node)
    if not timeline or (timeline.axis, timeline.step) != (axis, growth.step):
        newest = range(node.shape[axis])[-growth.step :]
        return StreamedOutput(port.name, "window", *growth, 0, filling), Want(node, axis, newest)
    delay = max(growth.step - timeline.steady.stop, 0)
    warm_up = math.ceil((delay + timeline.steady.start) / growth.step)
    output = StreamedOutput(port.name, "recording", *growth, delay, warm_up, timeline.starts_on_zeros)
    return output, Want(node, axis, range(-delay, growth.step - delay))


def _layers(recomputed: Mapping[Node, tuple[str, float]]) -> list[RecomputedLayer]:
    """One for each operator of the model. What only moves data is left out."""
    layers: dict[Origin, RecomputedLayer] = {}
    for node, (reason, share) in recomputed.items():
        if node.origins and not node.op.moves_data:
            origin = node.origins[0]
            layers.setdefault(origin, RecomputedLayer(origin.operator, origin.module, origin.source, reason, share))
    return list(layers.values())

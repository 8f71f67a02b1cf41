"""A stream in the terminal, on the page and in the headers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from armc.core.words import plural
from armc.facts.report import Facts, MethodReport, Port
from armc.facts.streams import RecomputedLayer, Stream, StreamedInput, StreamedOutput
from armc.report import markup, real_time, terminal_parts, words
from armc.report.markup import Markup
from armc.report.terminal_parts import Lines, dim

_LAYERS_SHOWN = 5  # in the terminal
MACROS = ("time_axis", "step", "window", "delay", "warm_up_calls")


def in_terminal(method: MethodReport) -> Lines:
    stream, load = method.stream, method.real_time
    if load:
        yield from terminal_parts.heading("In real time?", words.sentence(real_time.sentence(load)), load.share <= 1)
    if not stream:
        return
    layers = _costliest_first(stream)
    verdict = f"{plural(len(layers), 'operator')} cannot keep to the new frames." if layers else "Only the new frames."
    yield from terminal_parts.heading("What does a call compute?", verdict)
    yield terminal_parts.table([(each.name, port_sentence(each)) for each in _ports(stream)])
    if layers:
        yield terminal_parts.table([(*row[:-1], dim(row[-1])) for row in map(_row, layers[:_LAYERS_SHOWN])], right=[0])
    if len(layers) > _LAYERS_SHOWN:
        yield terminal_parts.and_more(len(layers) - _LAYERS_SHOWN)


def on_page(method: MethodReport) -> Iterator[Markup]:
    parts = markup.paragraphs([words.sentence(real_time.sentence(method.real_time))]) if method.real_time else []
    if method.stream:
        parts.append(markup.table(("tensor", "a call"), [(x.name, port_sentence(x)) for x in _ports(method.stream)]))
        if method.stream.recomputed:
            titles = ("cost", "computed again", "operator", "why")
            parts.append(markup.table(titles, map(_row, _costliest_first(method.stream))))
    if parts:
        yield markup.section("As a stream", *parts)


def port_sentence(port: StreamedInput | StreamedOutput) -> str:
    if isinstance(port, StreamedInput):
        return f"takes {plural(port.step, 'new frame')} along axis {port.axis}, of a window of {port.window:,}"
    if port.step is None:
        text = "gives the model's result on the latest window"
    elif port.follows == "window":
        text = f"gives the last {plural(port.step, 'frame')} along axis {port.axis} of the result on the latest window"
    else:
        delay = f"a delay of {plural(port.delay, 'frame')}" if port.delay else "no delay"
        text = f"gives {plural(port.step, 'new frame')} along axis {port.axis}, with {delay}"
    if port.warm_up_calls:
        text += f"; valid after {plural(port.warm_up_calls, 'call')} of warm-up"
    if port.starts_on_zeros:
        text += ", since zeros stand in for the model's padding at the start"
    return text


def streamed_port(method: Facts, port: Port) -> StreamedInput | StreamedOutput | None:
    """What the stream makes of one of the method's own inputs or outputs, with its axis as firmware sees it."""
    if not method.stream:
        return None
    is_input = any(port is each for each in method.inputs)
    candidates: Sequence[StreamedInput | StreamedOutput] = method.stream.inputs if is_input else method.stream.outputs
    found = next((each for each in candidates if each.name == port.name), None)
    if found and found.axis is not None and port.layout == "nhwc":
        return replace(found, axis=(0, 2, 3, 1).index(found.axis))
    return found


def port_macros(port: StreamedInput | StreamedOutput | None) -> dict[str, int | None]:
    """For the headers. The keys are among MACROS."""
    if isinstance(port, StreamedInput):
        return {"time_axis": port.axis, "step": port.step, "window": port.window}
    if isinstance(port, StreamedOutput):
        return {"time_axis": port.axis, "step": port.step, "delay": port.delay, "warm_up_calls": port.warm_up_calls}
    return {}


def _ports(stream: Stream) -> list[StreamedInput | StreamedOutput]:
    return [*stream.inputs, *stream.outputs]


def _costliest_first(stream: Stream) -> list[RecomputedLayer]:
    return sorted(stream.recomputed, key=lambda layer: -(layer.npu_cycles or layer.cpu_instructions or 0))


def _row(layer: RecomputedLayer) -> tuple[str, str, str, str]:
    cost = ""
    if layer.npu_cycles:
        cost = f"{layer.npu_cycles:,} cycles"
    elif layer.cpu_instructions:
        cost = f"{layer.cpu_instructions:,} instructions"
    part = f"{layer.share_of_window:.0%} of the window, since " if layer.share_of_window < 1 else ""
    return cost, layer.module or layer.source, layer.operator, part + layer.reason

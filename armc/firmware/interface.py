"""What the firmware's author sees: a name for each method, and for each of its inputs and outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from armc.c.code import Code
from armc.c.syntax import c_type, literal, words_of
from armc.facts.report import Facts, Port
from armc.firmware.halves import Halves, halves_of
from armc.firmware.translation import Function, Translation
from armc.report import stream_views, words
from armc.schedule import Tensor

_PORT_MACROS = ("count", "shape", "scale", "zero_point", "mean", "std", "classes", "class_count", *stream_views.MACROS)
_OWN_MACROS = (
    "ok", "h", "sha256", "shared_arena", "arena_bytes", "arena_alignment", "state_bytes", "fast_scratch",
    "fast_scratch_bytes",
)  # fmt: skip


@dataclass
class Pointer:
    """A function that gives the place of an input or an output."""

    name: str
    tensor: Tensor
    type: str  # of an element
    address: str
    summary: str
    macros: dict[str, str]
    has_a_value_for_each_class: bool


@dataclass
class Entry:
    """The function of a method."""

    name: str
    function: Function
    inputs: list[Pointer]
    outputs: list[Pointer]
    halves: Halves | None
    start: str = ""  # the names of the halves' functions
    wait: str = ""


@dataclass
class Interface:
    entries: list[Entry]
    reset: str  # the names of armc's own functions
    self_test: str
    use_arena: str
    is_busy: str | None  # if any method has halves


class _Names:
    """Users' names may differ only in what C cannot spell, or in their case, which the macros lose."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.taken = {f"{prefix}_{name}".upper() for name in _OWN_MACROS}

    def spelled(self, *parts: str) -> str:
        return "_".join([self.prefix, *filter(None, map(words_of, parts))])

    def is_free(self, name: str, suffixes: Sequence[str] = ()) -> bool:
        return self.taken.isdisjoint(_claims(name, suffixes))

    def fresh(self, *parts: str, suffixes: Sequence[str] = ()) -> str:
        name, number = self.spelled(*parts), 1
        while not self.is_free(name, suffixes):
            number += 1
            name = self.spelled(*parts, str(number))
        self.taken |= _claims(name, suffixes)
        return name


def _claims(name: str, suffixes: Sequence[str]) -> set[str]:
    return {name.upper(), *(f"{name}_{suffix}".upper() for suffix in suffixes)}


def interface_of(translation: Translation, prefix: str, note: Callable[[str], None]) -> Interface:
    """The model's methods have the first claim to their names."""
    names = _Names(prefix)
    entries = []
    for function in translation.functions:
        wanted = words_of(function.method.name) or "run"
        entries.append(Entry(names.fresh(wanted), function, [], [], halves_of(function)))
        if entries[-1].name != names.spelled(wanted):
            note(f"in C, the method {function.method.name} is {entries[-1].name}(), since its own name is taken")

    def own_function(usual: str, other: str, purpose: str) -> str:
        if names.is_free(names.spelled(usual)):
            return names.fresh(usual)
        name = names.fresh(other)
        note(f"{names.spelled(usual)}() runs the model's own method, so it is {name}() that {purpose}")
        return name

    reset = own_function("reset", "reset_state", "gives all the state its first values")
    self_test = own_function("self_test", "check_board", "runs the self-test")
    use_arena = own_function("use_arena", "set_arena", "takes the application's arena")
    is_busy = names.fresh("npu_is_busy") if any(entry.halves for entry in entries) else None
    for entry in entries:
        if entry.halves:
            entry.start = names.fresh(entry.name.removeprefix(prefix), "start")
            entry.wait = names.fresh(entry.name.removeprefix(prefix), "wait")
        method, facts = entry.function.method, entry.function.facts
        scope = entry.name.removeprefix(prefix) if len(entries) > 1 else ""
        for port, tensor in zip(facts.inputs, method.inputs, strict=True):
            name = names.fresh(scope, "input", port.name.removeprefix("input_"), suffixes=_PORT_MACROS)
            entry.inputs.append(_pointer(translation.code, name, facts, port, tensor, c_type(tensor.dtype)))
        for port, tensor in zip(facts.outputs, method.outputs, strict=True):
            name = names.fresh(scope, "output", port.name.removeprefix("output_"), suffixes=_PORT_MACROS)
            entry.outputs.append(_pointer(translation.code, name, facts, port, tensor, f"const {c_type(tensor.dtype)}"))
    return Interface(entries, reset, self_test, use_arena, is_busy)


def _pointer(c: Code, name: str, facts: Facts, port: Port, tensor: Tensor, element: str) -> Pointer:
    streamed = stream_views.streamed_port(facts, port)
    values = {
        "count": tensor.size,
        "shape": list(tensor.shape) or [1],
        "scale": port.scale,
        "zero_point": port.zero_point,
        "mean": port.mean,
        "std": port.std,
        "classes": port.classes,
        "class_count": len(port.classes) if port.classes else None,
        **stream_views.port_macros(streamed),
    }
    macros = {f"{name}_{key}".upper(): literal(value) for key, value in values.items() if value is not None}
    summary = f"{literal(port.name)}: {tensor.dtype}, {words.shape(tensor.shape)}"
    if port.layout or tensor.dim_order:
        summary += ", channels last"
    if port.pixels:
        summary += ", as RGB565 with the low byte first" if port.pixels == "rgb565" else ", blue first"
    if streamed:
        summary += f". A call {stream_views.port_sentence(streamed)}."
    return Pointer(
        name, tensor, element, c.pointer(element, tensor), summary, macros, values["class_count"] == tensor.size
    )

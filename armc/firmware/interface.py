"""What the firmware's author sees: a name for each method, and for each of its inputs and outputs."""

import itertools
import math
from dataclasses import dataclass

from armc.firmware.code import Code
from armc.firmware.syntax import c_type, literal, words_of
from armc.firmware.translation import Function, Translation
from armc.pte.program import Tensor
from armc.report import words
from armc.report.model import Port

_MACROS = ("count", "shape", "scale", "zero_point", "mean", "std")
_OWN_NAMES = ("reset", "self_test", "ok", "h", "arena_bytes", "fast_scratch", "fast_scratch_bytes")


@dataclass
class Pointer:
    """A function that gives the place of an input or an output."""

    name: str
    tensor: Tensor
    type: str  # of an element
    address: str
    summary: str
    macros: dict[str, str]


@dataclass
class Entry:
    """The function of a method."""

    name: str
    function: Function
    inputs: list[Pointer]
    outputs: list[Pointer]


def entries_of(translation: Translation, prefix: str) -> list[Entry]:
    taken = {f"{prefix}_{name}".upper() for name in _OWN_NAMES}

    def fresh(*parts: str, suffixes: tuple[str, ...] = ()) -> str:
        """Users' names may differ only in what C cannot spell, or in their case, which the macros lose."""
        wanted = "_".join([prefix, *filter(None, map(words_of, parts))])
        for name in itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2))):
            claims = {name.upper(), *(f"{name}_{suffix}".upper() for suffix in suffixes)}
            if not claims & taken:
                taken.update(claims)
                break
        return name

    entries = [Entry(fresh(words_of(each.method.name) or "run"), each, [], []) for each in translation.functions]
    for entry in entries:
        method, facts = entry.function.method, entry.function.facts
        scope = entry.name.removeprefix(prefix) if len(entries) > 1 else ""
        for side, pointers, ports, tensors in (
            ("input", entry.inputs, facts.inputs, method.inputs),
            ("output", entry.outputs, facts.outputs, method.outputs),
        ):
            for port, tensor in zip(ports, tensors, strict=True):
                name = fresh(scope, side, port.name.removeprefix(f"{side}_"), suffixes=_MACROS)
                pointers.append(_pointer(translation.code, name, port, tensor, "const " * (side == "output")))
    return entries


def _pointer(c: Code, name: str, port: Port, tensor: Tensor, qualifier: str) -> Pointer:
    values = math.prod(tensor.shape), list(tensor.shape) or [1], port.scale, port.zero_point, port.mean, port.std
    macros = {f"{name}_{key}".upper(): literal(x) for key, x in zip(_MACROS, values, strict=True) if x is not None}
    layout = ", channels last" * bool(port.layout or tensor.dim_order)
    summary = f"{literal(port.name)}: {tensor.dtype}, {words.shape(tensor.shape)}{layout}"
    kind = qualifier + c_type(tensor.dtype)
    return Pointer(name, tensor, kind, c.pointer(kind, tensor), summary, macros)

"""What --stream asks for, held against the model's inputs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from armc.core.errors import UsageError
from armc.data.slots import Slot, describe
from armc.facts.streams import StreamedInput
from armc.frontend.edges import find_port
from armc.ir.module import Module


def streamed_inputs(module: Module, specs: Mapping[str, str]) -> list[StreamedInput]:
    """In the order of the model's inputs."""
    if len(module.methods) > 1:
        raise UsageError("--stream takes a model with one method")
    (method,) = module.methods
    if method.states:
        raise UsageError(
            f"--stream makes the state itself, and this model has some already: {method.states[0].name}. "
            "Give the model as it was trained on clips, or drop --stream."
        )
    found: dict[int, StreamedInput] = {}
    for name, spec in specs.items():
        place = find_port("--stream", name, method.inputs)
        slot = method.inputs[place].slot
        assert slot
        if place in found:
            raise UsageError(f"--stream names {slot.name} twice")
        found[place] = _parsed(slot, spec)
    return [found[place] for place in sorted(found)]


def _parsed(slot: Slot, spec: str) -> StreamedInput:
    flag = f"--stream {slot.name}={spec}"
    numbers = re.fullmatch(r"\s*(-?\d{1,9})\s*:\s*(\d{1,9})\s*", str(spec))
    if not numbers:
        raise UsageError(f"{flag}: give the axis of time and the new frames in a call, such as {slot.name}=2:4")
    axis, step = map(int, numbers.groups())
    tensor = f"{slot.name} is {describe(slot.shape, slot.dtype)}"
    if not -len(slot.shape) <= axis < len(slot.shape):
        raise UsageError(f"{flag}: there is no axis {axis}, since {tensor}. Axes count from 0.")
    window = slot.shape[axis]
    if window == 1:
        raise UsageError(f"{flag}: axis {axis} has one frame, since {tensor}. The example must be a whole clip.")
    if not 1 <= step <= window:
        raise UsageError(f"{flag}: the step must be from 1 to the window's {window:,} frames")
    return StreamedInput(slot.name, axis % len(slot.shape), step, window)


def with_time_axes(slots: Sequence[Slot], inputs: Sequence[StreamedInput]) -> list[Slot]:
    """So that samples of any length are read."""
    axes = {each.name: each.axis for each in inputs}
    return [replace(slot, time_axis=axes.get(slot.name)) for slot in slots]

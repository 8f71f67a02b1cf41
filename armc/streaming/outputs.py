"""Which outputs have an axis of time. The float model shows it: they grow when its input does."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from armc.core.errors import ArmcError, UsageError
from armc.facts.streams import StreamedInput
from armc.ir.module import Method
from armc.readers.source import Source


class Growth(NamedTuple):
    axis: int  # in the model's own layout
    step: int  # new frames in a call


def output_growth(source: Source, method: Method, inputs: Sequence[StreamedInput]) -> list[Growth | None] | None:
    """For each output, how it grows with a call. None if the model takes only inputs of its example's length."""
    examples, calls = source.model.examples[method.name].tensors, math.ceil(inputs[0].window / inputs[0].step)
    streamed = {each.name: each for each in inputs}
    longer = []
    for port, example in zip(method.inputs, examples, strict=True):
        own = streamed.get(port.name)
        longer.append(_repeated(example, own.axis, own.window + calls * own.step) if own else example)
    try:
        grown = source.original()(method.name, longer)
    except (ArmcError, RuntimeError, ValueError, IndexError):
        return None
    usual = source.original()(method.name, examples)
    if [x.dim() for x in grown] != [x.dim() for x in usual]:
        return None
    growths: list[Growth | None] = []
    for port, before, after in zip(method.outputs, usual, grown, strict=True):
        axes = [axis for axis in range(before.dim()) if after.shape[axis] != before.shape[axis]]
        if len(axes) != 1:
            growths.append(None)
            continue
        frames = after.shape[axes[0]] - before.shape[axes[0]]
        if frames % calls:
            raise UsageError(
                f"--stream: {port.name} gains {frames:,} frames from {calls * inputs[0].step:,} of {inputs[0].name}, "
                f"so a step of {inputs[0].step:,} gives it no whole number of frames"
            )
        growths.append(Growth(axes[0], frames // calls))
    return growths


def growth_by_shape(output: Tensor, example: Tensor, streamed: StreamedInput) -> Growth | None:
    """For a model of fixed length, where the graph hides the axis of time: the one axis that is as long as the window.

    A row of scores has too few axes to be taken for frames, whatever its length.
    """
    axes = [axis for axis, size in enumerate(output.shape) if size == streamed.window]
    if output.dim() == example.dim() and streamed.axis in axes:
        axes = [streamed.axis]
    is_plain = len(axes) == 1 and output.dim() >= min(example.dim(), 3)
    return Growth(axes[0], streamed.step) if is_plain else None


def _repeated(tensor: Tensor, axis: int, length: int) -> Tensor:
    return tensor.index_select(axis, torch.arange(length) % tensor.shape[axis])

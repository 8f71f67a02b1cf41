"""Folds steps into the generated kernels that read their results, which can do more than ExecuTorch's."""

from collections import Counter
from dataclasses import replace

import numpy as np

from armc import codegen
from armc.codegen import layers
from armc.kernels.generated import Generated
from armc.kernels.movement import Pad, Transpose
from armc.schedule import Jump, Schedule, Step, Storage, Tensor


class Folded(Step):
    """It keeps the place of a step whose work a later one does."""


def fuse(schedule: Schedule) -> None:
    """Changes the list of steps, and its generated steps."""
    steps = schedule.steps
    uses = Counter(tensor.storage for step in steps for tensor in step.tensors)
    uses.update(tensor.storage for tensor in (*schedule.inputs, *schedule.outputs, *schedule.state))
    joins = {step.destination for step in steps if isinstance(step, Jump)}
    last_write: dict[Storage, int] = {}  # since the last jump or join
    for at, step in enumerate(steps):
        if at in joins or isinstance(step, Jump):
            last_write.clear()
        while isinstance(step, Generated):
            operand = step.inputs[0].storage
            source = last_write.get(operand)
            if source is None or uses[operand] != 2:
                break
            is_overwritten = any(last_write.get(tensor.storage, -1) >= source for tensor in steps[source].reads)
            if is_overwritten or not _absorb(step, steps[source]):
                break
            steps[source] = Folded()
        if isinstance(step, Generated):
            _spare_a_row_of_ones(step)
        last_write.update({tensor.storage: at for tensor in step.writes})


def _absorb(step: Generated, source: Step) -> bool:
    """Makes the step do the work of the source of its first operand, if it can."""
    if not isinstance(source, (Pad, Transpose)) or source.x.dim_order or source.out.size != step.inputs[0].size:
        return False
    layer = _with_padding(step.layer, source) if isinstance(source, Pad) else _as_sum(step.layer, source)
    if layer:
        step.layer, step.inputs = layer, [source.x, *step.inputs[1:]]
    return layer is not None


def _with_padding(layer: layers.Layer, pad: Pad) -> layers.Layer | None:
    """window(pad(x))  ->  window(x), with more padding of its own"""
    if not isinstance(layer, (layers.Convolution, layers.MaxPool)) or len(pad.x.shape) != 3:
        return None
    neutral = layer.input_zero_point if isinstance(layer, layers.Convolution) else -128
    if pad.value != neutral or len(pad.before) != 4 or pad.x.shape[::2] != pad.out.shape[::2]:
        return None
    picture, length, before = Tensor("int8", layer.input_shape), pad.x.shape[1], pad.before[2]
    for axis in (0, 1):
        if picture.around(1 + axis) != pad.out.shape or not 0 <= before <= pad.out.shape[1] - length:
            continue
        shape, padding = list(layer.input_shape), list(layer.window.padding)
        shape[1 + axis] = length
        padding[axis] += before
        last_window = (layer.output_shape[1 + axis] - 1) * layer.window.stride[axis] - padding[axis]
        if isinstance(layer, layers.MaxPool) and (padding[axis] >= layer.window.reach(axis) or last_window >= length):
            return None  # each of a pool's windows has to meet the picture
        batch, height, width, channels = shape
        window = replace(layer.window, padding=(padding[0], padding[1]))
        return replace(layer, input_shape=(batch, height, width, channels), window=window)
    return None


def _as_sum(layer: layers.Layer, transpose: Transpose) -> layers.Layer | None:
    """linear(x.mT, ones)  ->  x.sum(-2), which is how a mean reaches ExecuTorch's kernels"""
    rank = len(transpose.order)
    if transpose.order != [*range(rank - 2), rank - 1, rank - 2]:
        return None
    return _sum_for(layer, *transpose.x.around(-2))


def _spare_a_row_of_ones(step: Generated) -> None:
    """linear(x, ones)  ->  x.sum(-1), if that saves more bytes of flash than it costs cycles"""
    if isinstance(step.layer, layers.Convolution):
        as_sum = _sum_for(step.layer, *Tensor("int8", step.layer.input_shape).around(-1))
        if as_sum:
            step.layer = min(step.layer, as_sum, key=lambda layer: _price(codegen.generate(layer, step.family)))


def _price(kernel: codegen.Kernel) -> float:
    return kernel.cost.cycles + sum(len(each.data) for each in kernel.arguments if isinstance(each, codegen.Constant))


def _sum_for(layer: layers.Layer, outer: int, count: int, channels: int) -> layers.Layer | None:
    """If the layer adds up rows of `count` values."""
    if not isinstance(layer, layers.Convolution) or layer.weights.shape != (1, 1, 1, count):
        return None
    is_pointwise = layer.window == layers.Window() and layer.input_shape == (*layer.output_shape[:3], count)
    if not is_pointwise or not np.all(layer.weights == 1):
        return None
    return layers.Sum(outer, count, channels, int(layer.bias[0]), layer.input_zero_point, layer.rescale)

"""For a Cortex-M: a transform takes in its framing, window, power, filters and logarithm, one by one."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from armc.core.dag import Rule, ordered
from armc.ir.graph import Node
from armc.ops.arithmetic import Add, Affine, is_square
from armc.ops.convolution import Linear
from armc.ops.fourier import Fourier, Frames
from armc.ops.movement import Concat, Pad, Reverse, Slice
from armc.ops.reductions import Sum
from armc.ops.spectra import FastTransform, Spectrogram
from armc.ops.tables import Table, sample
from armc.ops.transposes import Permute, permuted
from armc.ops.views import Reshape, reshaped

_MOVES = (Reshape, Permute, Slice)


def transform_in_a_kernel(node: Node) -> Node | None:
    return FastTransform(node.op, None).on(*node.inputs) if isinstance(node.op, Fourier) else None


def framing_into_the_transform(node: Node) -> Node | None:
    """transform(frames(x))  ->  transform(x, hop)"""
    if not isinstance(node.op, FastTransform) or node.op.hop or node.op.transform.input_parts > 1:
        return None
    (frames,) = node.inputs
    return replace(node.op, hop=frames.op.hop).on(*frames.inputs) if isinstance(frames.op, Frames) else None


def window_into_the_transform(node: Node) -> Node | None:
    """transform(x * window)  ->  transform(x, window). A gain on a whole signal is a window too."""
    if not isinstance(node.op, FastTransform) or node.op.transform.input_parts > 1:
        return None
    (x,) = node.inputs
    source = _only_source(x, lambda step: isinstance(step.op, (*_MOVES, Concat, Reverse, Pad)))
    if source is None or not isinstance(source.op, Affine) or source.op.offset.any():
        return None
    gain = source.op
    if gain.axis is not None and (source is not x or node.op.hop or not gain.is_on_channels):
        return None
    twins = {source: source.inputs[0]}
    for move in ordered([x], {source}):
        twins[move] = move.op.on(*(twins[each] for each in move.inputs))
    transform = replace(node.op.transform, window=node.op.transform.window * gain.scale.flatten().double().numpy())
    return replace(node.op, transform=transform).on(twins[x])


def power_into_the_transform(node: Node) -> Node | None:
    """real ** 2 + imag ** 2, however it is spelt  ->  spectrogram"""
    source = _only_source(node, _may_make_a_power) if isinstance(node.op, (Add, Sum)) else None
    if source is None or not isinstance(source.op, FastTransform) or source.op.transform.output_parts < 2:
        return None
    steps, count = ordered([node], {source}), source.op.transform.count
    if any(step.exits or not set(step.users) <= set(steps) for step in (source, *steps) if step is not node):
        return None
    # Give each bin its own number as its power, and see where those come out.
    numbers = torch.arange(1, source.size // 2 + 1, dtype=torch.float64).reshape(*source.shape[:-1], count)
    values = {source: torch.cat([numbers.sqrt() * numbers.cos(), numbers.sqrt() * numbers.sin()], -1)}
    for step in steps:
        values[step] = step.op.evaluate(*(values[x] for x in step.inputs))
    found = values[node].flatten()
    first, width = round(float(found[0])) - 1, node.size * count // numbers.numel()
    expected = numbers[..., max(first, 0) : max(first, 0) + width]
    if expected.numel() != node.size:
        return None
    power = Spectrogram(source.op.transform, source.op.hop, range(first, first + width)).on(*source.inputs)
    axes = list(range(power.rank))
    for order in (axes, [*axes[:-2], *axes[:-3:-1]]):
        if (found - expected.permute(order).flatten()).abs().max() < 1e-3:
            return reshaped(permuted(power, tuple(order)), node.shape)
    return None


def _may_make_a_power(step: Node) -> bool:
    return isinstance(step.op, (*_MOVES, Concat, Add, Sum)) or is_square(step)


def _only_source(node: Node, may_pass: Callable[[Node], bool]) -> Node | None:
    """The one tensor from which the node comes by such steps alone."""
    sources, seen, waiting = [], {node}, [node]
    while waiting:
        step = waiting.pop()
        if may_pass(step):
            waiting += set(step.inputs) - seen
            seen.update(step.inputs)
        else:
            sources.append(step)
    return sources[0] if len(sources) == 1 else None


def into_the_spectrogram(node: Node) -> Node | None:
    """logarithm(filters @ sqrt(spectrogram[bins]))  ->  spectrogram, a step at a time"""
    if not isinstance(node.op, (Slice, Table, Linear)):
        return None
    keeps_rows = (lambda move: True) if isinstance(node.op, Table) else _keeps_rows
    source, moves = _before_moves(node.inputs[0], keeps_rows)
    if not isinstance(source.op, Spectrogram) or not all(x.is_private for x in (source, *moves)):
        return None
    joined = _joined(source.op, node)
    if joined is None:
        return None
    result = joined.on(*source.inputs)
    if isinstance(node.op, Table):
        return _moved(result, moves)
    result = _moved(result, moves, width=node.shape[-1])
    if isinstance(node.op, Linear) and node.op.bias.any():  # an epsilon, which the logarithm takes in next
        ones = torch.ones([1] * result.rank)
        return Affine(ones, ones * node.op.bias[0]).on(result)
    return result


def _joined(spectrogram: Spectrogram, node: Node) -> Spectrogram | None:
    op, is_plain = node.op, spectrogram.filters is None
    if spectrogram.logarithm:
        return None
    if isinstance(op, Slice) and is_plain and op.axis == node.rank - 1 and op.step == 1:
        return replace(spectrogram, bins=spectrogram.bins[op.start : op.start + op.count])
    if isinstance(op, Linear) and is_plain and op.weight.min() >= 0 and len(op.bias.unique()) == 1:
        return replace(spectrogram, filters=op.weight.flatten(1))
    if isinstance(op, Table) and op.name == "sqrt" and is_plain and not spectrogram.is_magnitude:
        return replace(spectrogram, is_magnitude=True)
    if isinstance(op, Table) and _is_like_a_logarithm(op.function):
        return replace(spectrogram, logarithm=op.function)
    return None


def _is_like_a_logarithm(function: Callable[[Tensor], Tensor]) -> bool:
    """Straight lines over the logarithm of its operand follow it, and it grows slowly enough for fixed point."""
    values = sample(function, 2 ** np.arange(-64, 64, 1 / 8))
    if not np.isfinite(values).all():
        return False
    extent = np.ptp(values)
    bends = np.abs(values[:-2] + values[2:] - 2 * values[1:-1])
    return bool(0 < np.abs(np.diff(values)).max() < extent / 64 and bends.max() < extent / 128)


def _before_moves(node: Node, may_pass: Callable[[Node], bool]) -> tuple[Node, list[Node]]:
    moves: list[Node] = []
    while isinstance(node.op, _MOVES) and may_pass(node):
        moves.insert(0, node)
        node = node.inputs[0]
    return node, moves


def _keeps_rows(move: Node) -> bool:
    if isinstance(move.op, Permute):
        return move.op.perm[-1] == move.rank - 1
    return move.shape[-1:] == move.inputs[0].shape[-1:]


def _moved(node: Node, moves: list[Node], width: int | None = None) -> Node:
    """By the same moves. With `width`, its rows have that length in the place of theirs."""
    for move in moves:
        if width is not None and isinstance(move.op, Reshape):
            node = reshaped(node, (*move.shape[:-1], width))
            continue
        node = move.op.on(node)
    return node


RULES: list[Rule[Node]] = [
    transform_in_a_kernel,
    framing_into_the_transform,
    window_into_the_transform,
    power_into_the_transform,
    into_the_spectrogram,
]

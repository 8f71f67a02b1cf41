"""The logarithm of a spectrum, for quiet sound as for loud.

One frame's spectrum spans 80 dB and loudness adds 50, which is more than 32 bits hold. So each frame is brought to full
scale before its transform, and that gain is taken out again between two tables, as a difference of logarithms.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from armc.core.dag import ordered
from armc.ir.graph import Node
from armc.ops.arithmetic import Add, Affine, Clamp, Mul, Sub, is_square
from armc.ops.convolution import Conv, Linear
from armc.ops.fourier import Fourier
from armc.ops.movement import Slice
from armc.ops.reductions import ReduceMinMax, Sum
from armc.ops.tables import Table, sample
from armc.ops.transposes import Permute, permuted
from armc.ops.views import Reshape, reshaped
from armc.quantization.observers import Observer

_LARGEST_GAIN = 2**8  # past this, the input's own rounding is all that would get louder
_OCTAVES = 32  # to either side of the middle of a logarithm's range
_FULL_SCALE = 1.02  # the gain is rounded


@dataclass(frozen=True)
class _Spectrum:
    """The steps from a signal to a table. A gain before them is its `degree`-th power after them."""

    signal: Node
    steps: list[Node]
    degree: float


def level_frames(node: Node, seen: Mapping[str, Observer]) -> Node | None:
    """f(power(x))   becomes   f(power(x * g) / g ** 2), if f is like a logarithm. `seen` is by name."""
    found = _spectrum(node.inputs[0]) if isinstance(node.op, Table) else None
    if not found:
        return None
    power = node.inputs[0]
    loudest, peak = (max(map(abs, seen[x.name].range)) if x.name in seen else 0 for x in (found.signal, power))
    if not (0 < loudest < math.inf and 0 < peak < math.inf):
        return None
    least, quiet, loud = sample(node.op.function, peak * np.array([1e-9, 1e-6, 1]))
    if not abs(quiet - least) > abs(loud - least) / 50:
        return None
    full = 2 * loudest
    return _levelled(node, found, full, by_frame=True) or _levelled(node, found, full, by_frame=False)


def _is_transform(node: Node) -> bool:
    op = node.op
    is_filter = type(op) is Conv and node.inputs[0].shape[-1] == 1 and op.scales is None and not op.bias.any()
    return is_filter or isinstance(op, Fourier)


def _spectrum(power: Node) -> _Spectrum | None:
    degrees, signals = dict[Node, float](), set[Node]()

    def degree(node: Node) -> float:
        """NaN if a gain does not simply pass through."""
        if node not in degrees:
            op, degrees[node] = node.op, math.nan
            # An epsilon may have been folded into the last layer.
            is_layer = isinstance(op, Linear) and op.scales is None and op.bias.unique().numel() == 1
            is_layer = is_layer and (node is power or not op.bias.any())
            if _is_transform(node):
                signals.add(node.inputs[0])
                degrees[node] = 1
            elif is_square(node) or (isinstance(op, Table) and op.name == "sqrt"):
                degrees[node] = degree(node.inputs[0]) * (2 if is_square(node) else 0.5)
            elif is_layer or isinstance(op, (Add, Sum)) or node.only_moves:
                first, *others = map(degree, node.inputs)
                degrees[node] = first if all(other == first for other in others) else math.nan
        return degrees[node]

    if degree(power) not in (1, 2) or len(signals) != 1 or not any(map(is_square, degrees)):
        return None
    is_closed = all(not x.exits and (x.is_private if x is power else set(x.users) <= set(degrees)) for x in degrees)
    return _Spectrum(next(iter(signals)), ordered([power], signals), degrees[power]) if is_closed else None


def _laid_out(gain: Node, step: Node) -> Node | None:
    """A value for each frame of the step's operand, as one for each of its result's, unless it mixes frames."""
    op, before = step.op, step.inputs[0].shape
    if gain.size == 1:
        return reshaped(gain, [1] * step.rank)
    if isinstance(op, Permute):
        return permuted(gain, op.perm)
    if isinstance(op, Reshape):
        inner = math.prod(before[max(axis for axis, size in enumerate(gain.shape) if size > 1) + 1 :])
        split = next((at for at in range(step.rank) if math.prod(step.shape[at:]) == inner), None)
        is_kept = split is not None and gain.size * inner == step.size
        return reshaped(gain, [*step.shape[:split], *[1] * (step.rank - (split or 0))]) if is_kept else None
    mixed = [op.axis] if isinstance(op, Slice) else [-1]
    if isinstance(op, Sum):
        mixed = list(op.axes)
    is_kept = op.pointwise or (isinstance(op, (Sum, Slice, Linear, Fourier)) and all(gain.shape[x] == 1 for x in mixed))
    return gain if is_kept else None


def _fine(node: Node, reach: float) -> Node:
    return node.hinted(min_bits=16, bounds=(-reach, reach))


def _peak_after(step: Node, peak: float) -> float:
    """What a full-scale tone may come to. Once frames are levelled, any sample may hold one."""
    op = step.op
    if _is_transform(step):
        weight = torch.from_numpy(op.matrix) if isinstance(op, Fourier) else op.weight.flatten(1)
        return peak * float(weight.abs().sum(1).max())
    if isinstance(op, Linear):
        return peak * float(op.weight.abs().max())
    if isinstance(op, Table):  # a root
        return math.sqrt(peak)
    return float((peak**2 if is_square(step) else peak) * getattr(op, "factor", 1))


def _levelled(table: Node, spectrum: _Spectrum, full: float, *, by_frame: bool) -> Node | None:
    x, power, degree = spectrum.signal, table.inputs[0], spectrum.degree
    axes = (x.rank - 1,) if by_frame else tuple(range(x.rank))
    peak = ReduceMinMax(axes, largest=True).on(_fine(Table(torch.abs, "abs").on(x), full))
    gain = _fine(Table(lambda peak: full / peak.clamp(full / _LARGEST_GAIN, full)).on(peak), _LARGEST_GAIN)
    twins, tops = {x: _fine(Mul().on(x, gain), full * _FULL_SCALE)}, {x: full * _FULL_SCALE}
    excess, epsilon = {x: _excess(peak, gain, degree, full)}, 0.0
    for step in spectrum.steps:
        op, source = step.op, step.inputs[0]
        laid_out = _laid_out(excess[source], step)
        if laid_out is None:
            return None
        if step is power and isinstance(op, Conv):
            op, epsilon = replace(op, bias=torch.zeros_like(op.bias)), float(op.bias[0])
        twins[step], excess[step] = op.on(*(twins[each] for each in step.inputs)), laid_out
        twins[step].origins, tops[step] = step.origins, _peak_after(step, tops[source])
        if _is_transform(step):
            _fine(twins[step], tops[step])
    x.hinted(min_bits=16)

    # What has been rounded to zero is taken for half a step. Only silence gets to the lower end.
    function, floor, middle = table.op.function, tops[power] * 2 ** (-16 * degree), tops[power] * 2 ** (8 - _OCTAVES)
    levels = Table(lambda y: (y.clamp(min=floor) / middle).log2()).on(twins[power])
    level = _fine(Sub().on(_fine(levels, 2 * _OCTAVES), excess[power]), _OCTAVES)
    return Table(lambda y: function(y.exp2() * middle * (y > 0.25 - _OCTAVES) + epsilon)).on(level)


def _excess(peak: Node, gain: Node, degree: float, full: float) -> Node:
    """In octaves, how much the gain has added to a frame's spectrum; and for a silent frame, all that there are."""
    half_step, like = full * 2**-16, torch.ones([1] * peak.rank)
    faint = _fine(Clamp(high=full / 512).on(peak), full / 256)  # in one step, the rescale would overflow
    sound = _fine(Clamp(high=half_step).on(faint), half_step)
    silence = _fine(Affine(like * -2 * _OCTAVES / half_step, like * 2 * _OCTAVES).on(sound), 2 * _OCTAVES)
    octaves = _fine(Table(lambda gain: degree * gain.clamp(min=1).log2()).on(gain), 2 * _OCTAVES)
    return _fine(Add().on(octaves, silence), 2 * _OCTAVES)

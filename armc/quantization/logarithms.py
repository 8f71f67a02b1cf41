"""A power over a function of its own weighted sums, as in per-channel energy normalisation (PCEN).

Both span 100 dB or more and their quotient spans few, so no scale holds them. Their logarithms fit 16 bits:

    x * f(a * y + b * z)   becomes   exp(log x + log f(exp(logaddexp(log y + log a, log z + log b))))
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F

from armc.core.dag import ordered
from armc.ir.graph import Node
from armc.ir.planned import Range
from armc.ops.arithmetic import Add, Affine, Maximum, Mul, Sub, is_square
from armc.ops.movement import Concat, Pad
from armc.ops.tables import Table, sample
from armc.quantization.observers import Observer

_STEEP = 2**15  # largest gain to least, past which 16 bits cannot hold the divisor
_LEAST_POWER, _LEAST_QUOTIENT = 1e-12, 1e-4  # of their peaks: what stands in for zero
_HEADROOM = 16
_REACH_OF_A_SUM = 12.0  # a term whose logarithm is further under the other's adds nothing in 16 bits


def quotient_in_logarithms(node: Node, seen: Mapping[str, Observer]) -> Node | None:
    """`seen` is by name."""
    if not isinstance(node.op, Mul) or node.name not in seen:
        return None
    for dividend, gain in (node.inputs, node.inputs[::-1]):
        if isinstance(gain.op, Table) and gain.is_private and _is_steep(gain, seen):
            steps = _weighted_sums([dividend, gain.inputs[0]])
            operands = {x for step in steps for x in step.inputs}
            sources = {dividend, *gain.inputs, *operands} - set(steps)
            if len(sources) == 1 and all(x.name in seen and seen[x.name].low >= 0 for x in sources):
                return _rewritten(node, dividend, gain, sources.pop(), steps, seen)
    return None


def _is_steep(gain: Node, seen: Mapping[str, Observer]) -> bool:
    gains = seen.get(gain.name)
    return gains is not None and gains.is_finite and 0 < gains.low * _STEEP < gains.high


def _is_weighted_sum(node: Node) -> bool:
    op = node.op
    if isinstance(op, Affine):
        return bool((op.scale > 0).all()) and not op.offset.any()
    if isinstance(op, Add):  # the sum of squares that makes a power is where it all starts
        return not any(is_square(x.unmoved) for x in node.inputs)
    return isinstance(op, Concat) or (node.only_moves and len(node.inputs) == 1 and not isinstance(op, Pad))


def _weighted_sums(ends: list[Node]) -> list[Node]:
    """What leads to these tensors by sums, positive factors and moves alone, in the order in which it runs."""
    others = {node for node in ordered(ends) if not _is_weighted_sum(node)}
    return ordered(ends, others)


def _rewritten(
    product: Node, dividend: Node, gain: Node, power: Node, steps: list[Node], seen: Mapping[str, Observer]
) -> Node | None:
    function, peak, largest = gain.op.function, seen[power.name].high, seen[product.name].high
    gain_at_zero = float(sample(function, np.zeros(1))[0])
    if not all(0 < each < math.inf for each in (peak, largest, gain_at_zero)):
        return None
    least = min(peak * _LEAST_POWER, largest * _LEAST_QUOTIENT / gain_at_zero)
    highest = max(seen[x.name].high for x in (power, *steps) if x.name in seen)
    span = math.log(least), math.log(highest * _HEADROOM)
    gains = sample(function, np.exp(np.linspace(*span, 257)))
    if least < 1e-30 or not np.all((gains > 0) & np.isfinite(gains)):
        return None
    logs = {power: _wide(Table(lambda x: x.clamp(min=least).log()).on(power), span)}
    for step in steps:
        logs[step] = _step_in_logarithms(step, [logs[x] for x in step.inputs], span)
    log_gain = Table(lambda x: (function(x.exp()) * product.op.factor).log()).on(logs[gain.inputs[0]])
    ends = np.log(gains * product.op.factor)
    total = Add().on(logs[dividend], _wide(log_gain, (float(ends.min()), float(ends.max()))))
    quotients = math.log(largest * _LEAST_QUOTIENT), math.log(largest * _HEADROOM)
    return Table(torch.exp, "exp").on(_wide(total, quotients)).hinted(min_bits=16)


def _step_in_logarithms(step: Node, operands: list[Node], span: Range) -> Node:
    if isinstance(step.op, Affine):
        return _wide(Affine(torch.ones_like(step.op.scale), step.op.scale.log()).on(*operands), span)
    if isinstance(step.op, Add):
        difference = _wide(Sub().on(*operands), (-_REACH_OF_A_SUM, _REACH_OF_A_SUM))
        smaller = _wide(Table(lambda x: F.softplus(-x.abs())).on(difference), (0, math.log(2)))
        return _wide(Add().on(_wide(Maximum().on(*operands), span), smaller), span)
    moved: Node = step.op.on(*operands)
    return _wide(moved, span) if isinstance(step.op, Concat) else moved


def _wide(node: Node, bounds: Range) -> Node:
    """With bounds, since silence lies far below anything that calibration may see."""
    return node.hinted(min_bits=16, bounds=bounds)

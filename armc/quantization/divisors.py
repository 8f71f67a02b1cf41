"""Divisors near zero. Their reciprocals span more than 16 bits hold, so a product takes each one's root twice."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from armc.ir.graph import Node
from armc.ops.arithmetic import Add, Mul, Sub
from armc.ops.reductions import Sum
from armc.ops.tables import Table, sample
from armc.quantization.observers import Observer

_STEEP = 512  # largest gain to least: past this, the least has under 32 steps
_STEEPEST = 2**15  # a divisor that is this far under its peak has been rounded to zero


def split_steep_gain(node: Node, seen: Mapping[str, Observer]) -> Node | None:
    """x * f(y)   becomes   (x * sqrt(f(y))) * sqrt(f(y)), if f has a pole that y comes near. `seen` is by name."""
    if not isinstance(node.op, Mul):
        return None
    for x, gain in (node.inputs, node.inputs[::-1]):
        if isinstance(gain.op, Table) and x is not gain and not gain.bounds and (cap := _useful_gain(gain, seen)):
            return _in_two_steps(node, x, gain, cap, is_signed=seen[gain.name].low < 0)
    return None


def _useful_gain(gain: Node, seen: Mapping[str, Observer]) -> float | None:
    gains, divisors = seen.get(gain.name), seen.get(gain.inputs[0].name)
    if not (gains and divisors and gains.is_finite and divisors.is_finite):
        return None
    furthest = max(divisors.range, key=abs)
    least, nearer = (abs(sample(gain.op.function, np.array([y]))[0]) for y in (furthest, furthest / 16))
    has_pole = 3 * least < nearer < 300 * least  # as y ** -0.5 to y ** -2
    peak = max(map(abs, gains.range))
    return float(min(4 * peak, _STEEPEST * least)) if has_pole and peak > _STEEP * least else None


def _in_two_steps(product: Node, x: Node, gain: Node, cap: float, *, is_signed: bool) -> Node:
    function, (divisor,) = gain.op.function, gain.inputs

    def root(y: Tensor) -> Tensor:
        return torch.sqrt(function(y).abs().clamp(max=cap))

    first = second = Table(root).on(divisor).hinted(min_bits=16, bounds=(0, cap**0.5))
    if is_signed:
        signed_root = Table(lambda y: root(y) * function(y).sign())
        second = signed_root.on(divisor).hinted(min_bits=16, bounds=(-(cap**0.5), cap**0.5))
    _widen_terms(divisor)
    if not x.is_constant:
        x.hinted(min_bits=16)
    result: Node = product.op.on(Mul().on(x, first).hinted(min_bits=16), second)
    return result


def _widen_terms(total: Node) -> None:
    stack, done = [total], set[Node]()
    while stack:
        if (node := stack.pop()) not in done and node.is_float:
            done.add(node.hinted(min_bits=16))
            stack += node.inputs if isinstance(node.op, (Add, Sub, Sum)) else node.op.carried(node)

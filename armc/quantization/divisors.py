"""Divisors near zero. Their reciprocals span more than 16 bits hold, so a product takes each one's root twice."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from armc.core.errors import Refusal
from armc.ir.graph import Node, Op
from armc.ops.arithmetic import Add, Affine, Div, Mul, Sub
from armc.ops.reductions import Sum
from armc.ops.tables import Table, sample
from armc.quantization.draft import Draft
from armc.quantization.observers import Observer

_STEEP = 512  # largest gain to least: past this, the least has under 32 steps
_STEEPEST = 2**15  # a divisor that is this far under its peak has been rounded to zero


def split_steep_gain(node: Node, seen: Mapping[str, Observer]) -> Node | None:
    """x * f(y)   becomes   (x * sqrt(f(y))) * sqrt(f(y)), if f has a pole that y comes near. `seen` is by name."""
    if not isinstance(node.op, Mul):
        return None
    for x, factor in (node.inputs, node.inputs[::-1]):
        gain = factor.unmoved
        if not isinstance(gain.op, Table) or x is factor or gain.bounds:
            continue
        cap = _useful_gain(gain, seen)
        if cap:
            return _in_two_steps(node, x, factor, cap, is_signed=seen[gain.name].low < 0)
    return None


def _moved_as(node: Node, new: Node) -> Node:
    return node.op.on(_moved_as(node.inputs[0], new)) if node.only_moves else new


def _useful_gain(gain: Node, seen: Mapping[str, Observer]) -> float | None:
    gains, divisors = seen.get(gain.name), seen.get(gain.inputs[0].name)
    if not (gains and divisors and gains.is_finite and divisors.is_finite):
        return None
    furthest = max(divisors.range, key=abs)
    least, nearer = (abs(sample(gain.op.function, np.array([y]))[0]) for y in (furthest, furthest / 16))
    has_pole = 3 * least < nearer < 300 * least  # as y ** -0.5 to y ** -2
    peak = max(map(abs, gains.range))
    return float(min(4 * peak, _STEEPEST * least)) if has_pole and peak > _STEEP * least else None


def _in_two_steps(product: Node, x: Node, factor: Node, cap: float, *, is_signed: bool) -> Node:
    gain = factor.unmoved
    function, (divisor,) = gain.op.function, gain.inputs

    def root(y: Tensor) -> Tensor:
        return torch.sqrt(function(y).abs().clamp(max=cap))

    first = second = Table(root).on(divisor).hinted(min_bits=16, bounds=(0, cap**0.5))
    if is_signed:
        signed_root = Table(lambda y: root(y) * function(y).sign())
        second = signed_root.on(divisor).hinted(min_bits=16, bounds=(-(cap**0.5), cap**0.5))
    for node in _terms(divisor):
        node.hinted(min_bits=16)
    if not x.is_constant:
        x.hinted(min_bits=16)
    result: Node = product.op.on(Mul().on(x, _moved_as(factor, first)).hinted(min_bits=16), _moved_as(factor, second))
    # A function that flattens the rare large quotients leaves the small ones to count.
    return result.hinted(min_bits=16 if any(isinstance(user.op, Table) for user in product.users) else 8)


def _terms(total: Node, *others: type[Op]) -> set[Node]:
    """The tensor, and those that it comes from by sums and these other operators."""
    stack, found = [total], set[Node]()
    while stack:
        node = stack.pop()
        if node not in found and node.is_float:
            found.add(node)
            stack += node.inputs if isinstance(node.op, (Add, Sub, Sum, *others)) else node.op.carried(node)
    return found


def keep_steep_division_in_float(draft: Draft) -> None:
    """CMSIS-NN divides in 8 bits alone."""
    for node in (node for node in draft.nodes if isinstance(node.op, Div)):
        low, high = draft.seen[node.inputs[1]].range
        if max(low, -high) * _STEEP < high - low:
            refusal = Refusal("its divisor comes too near zero for 8 bits", "add a larger epsilon to it")
            steps = _terms(node, Div, Mul, Affine, Table) | {x for x in node.users if isinstance(x.op, Table)}
            draft.hard.refuse((x for x in steps if x.inputs and not x.op.products(x)), refusal)

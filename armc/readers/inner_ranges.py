"""A quantized file has no scale for a tensor inside an operator. With no samples, its operands' ranges bound it."""

import torch
from torch import Tensor

from armc.core.dag import Origin, ordered
from armc.ir.graph import Node, Scaling
from armc.ir.module import Method

_TRIALS = 12


def bound_inner_tensors(method: Method) -> list[Origin]:
    """Gives the layers whose own result has no scale either. The ranges from there on are only guesses."""
    nodes = method.graph.nodes()
    unscaled = [node for node in nodes if _needs_a_range(node)]
    steps = ordered(unscaled, {node for node in nodes if node.op.given_qparams})
    generator = torch.Generator().manual_seed(0)
    extremes: dict[Node, list[Tensor]] = {node: [] for node in unscaled}
    for trial in range(_TRIALS):
        values: dict[Node, Tensor] = {}
        for node in (node for node in steps if node.inputs):
            for operand in node.inputs:
                if operand not in values:
                    values[operand] = _probe(operand, trial, generator)
            values[node] = node.op.evaluate(*(values[operand] for operand in node.inputs))
        for node, found in extremes.items():
            found.extend(torch.aminmax(values[node]))
    for node, found in extremes.items():
        ends = torch.stack(found)
        if bool(ends.isfinite().all()):
            node.hinted(min_bits=16, bounds=(float(ends.min()), float(ends.max())))
    return [node.origins[0] for node in unscaled if node.origins and _leaves_its_layer(node)]


def _needs_a_range(node: Node) -> bool:
    if not node.is_float or not node.inputs or node.bounds or node.op.scaling in (Scaling.PICK, Scaling.BLEND):
        return False
    return not _has_given_scale(node)


def _has_given_scale(node: Node) -> bool:
    """Its own, or that of the one tensor into which its values go."""
    if node.op.given_qparams:
        return True
    if not node.is_private:
        return False
    user = node.users[0]
    return user.op.scaling in (Scaling.PICK, Scaling.JOIN) and node in user.op.carried(user) and _has_given_scale(user)


def _leaves_its_layer(node: Node) -> bool:
    return bool(node.exits) or any(user.origins[:1] != node.origins[:1] for user in node.users)


def _probe(node: Node, trial: int, generator: torch.Generator) -> Tensor:
    """Values over all of its range: by turns spread evenly, at either end, and mostly small with a few peaks."""
    low: float
    high: float
    if node.op.given_qparams:
        low, high = node.op.given_qparams.bounds
    elif node.is_constant or node.dtype in (torch.bool, torch.int32, torch.int64):
        return node.example
    elif node.is_float:
        return torch.randn(node.shape, generator=generator)
    else:
        low, high = torch.iinfo(node.dtype).min, torch.iinfo(node.dtype).max
    shares = torch.rand(node.shape, generator=generator)
    values = low + (high - low) * (shares if trial % 3 == 0 else shares.round())
    if trial % 3 == 2:
        values = torch.where(torch.rand(node.shape, generator=generator) < 1 / 16, values, values / 16)
    return values.to(node.dtype)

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
    known = {node: ends for node in nodes if (ends := _known_range(node))}
    steps = ordered(unscaled, known)
    operands = [x for x in known if any(user in steps for user in x.users)]
    generator, extremes = torch.Generator().manual_seed(0), {node: [] for node in unscaled}
    for trial in range(_TRIALS if unscaled else 0):
        values = {node: _spanning(node, known[node], trial, generator) for node in operands}
        for node in steps:
            values[node] = node.op.evaluate(*(values[x] for x in node.inputs)) if node.inputs else node.example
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


def _known_range(node: Node) -> tuple[float, float] | None:
    if node.op.given_qparams:
        return node.op.given_qparams.bounds
    if not node.inputs and not node.is_constant and node.dtype in (torch.int8, torch.uint8, torch.int16):
        return torch.iinfo(node.dtype).min, torch.iinfo(node.dtype).max
    return None


def _spanning(node: Node, ends: tuple[float, float], trial: int, generator: torch.Generator) -> Tensor:
    """Values within the ends: by turns spread evenly, at either end, and all near zero but for one in sixteen."""
    shares = torch.rand(node.shape, generator=generator)
    low, high = ends
    values = low + (high - low) * (shares.round() if trial % 3 else shares)
    if trial % 3 == 2:
        values = torch.where(torch.rand(node.shape, generator=generator) < 1 / 16, values, values / 16)
    return values.to(node.dtype)

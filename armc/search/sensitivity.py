"""How much noise each channel's rounded weights put on the outputs, by gradients of random projections of them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from armc.ir.graph import Node
from armc.ir.module import Module
from armc.ir.walk import walk
from armc.quantization.noise import WithCopies
from armc.quantization.simulator import in_float
from armc.search.aims import Aim, grouped
from armc.search.compensation import Factored
from armc.search.fitting_set import FittingSet

_ELEMENTS = 2**24  # of all the tensors of a chunk, which the backward pass keeps
_MOST_CHUNKS = 128
_QUIETEST = 0.05  # of the layer's mean: a channel that calibration finds quieter may still matter in the field


@dataclass(frozen=True)
class Sensitivity:
    """For each of a layer's channels: the outputs' noise over their signal."""

    to_step: Tensor  # if its weights are rounded to a step of 1
    to_error: Tensor  # if its results have an error of variance 1


def sensitivities(module: Module, aims: Mapping[str, Aim], fitting: FittingSet) -> dict[str, Sensitivity]:
    """A layer that no gradient reaches is left out."""
    factors = {name: Factored(aim.moments) for name, aim in aims.items()}
    owners = {node: name for name, aim in aims.items() for node in aim.nodes}
    graphs, random = {method.name: method.graph for method in module.methods}, torch.Generator().manual_seed(0)
    size = max(min(_ELEMENTS // sum(x.size for x in module.nodes() if x.inputs), 16), 1)
    if any(node.op.is_gate for node in module.nodes()):
        size = 1  # or a branch would see only some of the rows
    noises = {name: torch.zeros(len(aim.layer.op.weight)) for name, aim in aims.items()}
    rows, total, powers = 0, 0.0, _output_powers(module, fitting, size)

    def error_of(name: str) -> Tensor:
        layer = aims[name].layer.op
        errors = torch.rand(grouped(layer.weight, layer.groups).shape, generator=random) - 0.5
        return factors[name].passed_on(errors)

    # Each sample and channel has a dial that turns the error on. The gradient at zero is the error's effect.
    dials: dict[str, tuple[Tensor, Tensor]] = {}

    def step(node: Node, operands: list[Tensor]) -> Tensor:
        result = in_float(node, operands)
        name = owners.get(node)
        if not name:
            return result
        if name not in dials:
            dials[name] = torch.zeros(len(result), node.shape[-1], requires_grad=True), error_of(name)
        dial, error = dials[name]
        offset = (error @ aims[name].moments.mean.mT).flatten()
        with torch.no_grad():
            change = in_float(
                node, operands, replace(node.op, weight=error.reshape(node.op.weight.shape), bias=-offset)
            )
        return result + change * dial.reshape(len(dial), *[1] * (node.rank - 1), -1)

    for method, inputs in fitting.chunks(size, _MOST_CHUNKS):
        dials.clear()
        with torch.enable_grad(), WithCopies():
            outputs = zip(walk(graphs[method], inputs, step, len(inputs[0])), powers[method], strict=True)
            terms = [
                (x.nan_to_num(0, 0, 0) * torch.randn(x.shape, generator=random)).sum() / power**0.5
                for x, power in outputs
                if x.requires_grad and power
            ]
            if not terms or not dials:
                continue
            effects = torch.autograd.grad(terms, [dial for dial, _ in dials.values()], materialize_grads=True)
        squares = [each.nan_to_num(0, 0, 0).double().square() for each in effects]
        steps = [aims[name].layer.op.weight.flatten(1).square().mean(1) for name in dials]
        # Each sample counts alike. Otherwise the few that a classifier is unsure of would decide all.
        shares = torch.stack([each @ step.double() for each, step in zip(squares, steps, strict=True)]).sum(0) + 1e-30
        rows, total = rows + len(shares), total + float(shares.sum())
        for name, each in zip(dials, squares, strict=True):
            noises[name] += (each / shares[:, None]).sum(0).float()
    scale = total / max(rows, 1) ** 2
    found = {}
    for name, each in ((name, each * scale) for name, each in noises.items() if 0 < each.sum() * scale < torch.inf):
        to_step = each + (_QUIETEST + aims[name].moments.unseen) * each.mean()
        variances = factors[name].variances.sum(2) / 12
        found[name] = Sensitivity(to_step, (to_step.reshape(len(variances), -1) / variances).flatten())
    return found


def _output_powers(module: Module, fitting: FittingSet, size: int) -> dict[str, list[float]]:
    powers = {}
    for method in (method for method in module.methods if method.name in fitting.inputs):
        inputs = [column[: max(2 * size, 8)] for column in fitting.inputs[method.name]]
        results = walk(method.graph, inputs, in_float, len(inputs[0]))
        pairs = zip(results, method.graph.outputs, strict=True)
        powers[method.name] = [float(x.float().nan_to_num(0, 0, 0).square().mean()) * node.size for x, node in pairs]
    return powers

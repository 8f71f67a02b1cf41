"""What each layer of the float model reads and gives on the fitting set, at a fixed choice of its pixels."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from armc.ir.flow import structure
from armc.ir.graph import Node
from armc.quantization.planning import Plan
from armc.quantization.simulator import in_float
from armc.quantization.weights import applications
from armc.search.compensation import Moments
from armc.search.fitting_set import FittingSet

_FEWEST_ROWS = 1024
_USUAL_WIDTH = 2048  # of a layer's patches. Wider ones get fewer rows.


@dataclass(frozen=True)
class Aim:
    """Of one set of weights."""

    nodes: list[Node]
    moments: Moments
    rows: Tensor  # of the first node's results
    results: Tensor  # at those rows
    is_plain: bool  # it runs once on each sample. Otherwise it is only rounded, for what it reads in float.
    effective_rows: float  # the pixels of one sample, and of its blends, tell less than as many samples would

    @property
    def layer(self) -> Node:
        return self.nodes[0]


def grouped(weight: Tensor, groups: int) -> Tensor:
    return weight.reshape(groups, len(weight) // groups, -1)


def find_aims(plan: Plan, fitting: FittingSet, most_rows: int = 16384) -> dict[str, Aim]:
    """By the name of each layer whose weights may change."""
    free = [
        x for x in plan.layers if x.op.has_free_weights and not (plan.tensors[x].refusal or plan.tensors[x].is_whole)
    ]
    uses = {node: alike for alike in applications(free) for node in alike}
    always = {step for method in plan.module.methods for step in structure(method.graph).steps}
    random, aims = torch.Generator().manual_seed(0), {}
    found: dict[Node, list[tuple[Node, Tensor, Tensor, Tensor]]] = {}

    def step(node: Node, operands: list[Tensor]) -> Tensor:
        result = in_float(node, operands)
        alike = uses.pop(node, None)
        if alike:  # of a loop's iterations, the first
            pixels, width = result.reshape(-1, node.shape[-1]), node.op.groups * node.op.weight[0].numel()
            affordable = max(most_rows * _USUAL_WIDTH // width, _FEWEST_ROWS)
            count = min(affordable, most_rows, 512 * node.op.weight[0].numel())
            rows = torch.randperm(len(pixels), generator=random)[: math.ceil(count / len(alike))].sort().values
            parts = found.setdefault(alike[0], [])
            parts.append((node, rows, pixels[rows], node.op.patches(operands[0], rows)))
            if len(parts) == len(alike):
                nodes, all_rows, results, patches = zip(*found.pop(alike[0]), strict=True)
                joined = torch.cat(patches, 1)
                effective = min(joined.shape[1], fitting.real * len(alike) * len(pixels) / len(result))
                if joined.isfinite().all():
                    moments = Moments.of(joined, effective)
                    aims[nodes[0].name] = Aim(
                        list(nodes), moments, all_rows[0], results[0], len(alike) == 1 and node in always, effective
                    )
        return result

    fitting.run(plan.module, step)
    return aims

"""Rows that topk chose are a set: where scores nearly tie, rounding may swap two rows, or the last for the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from armc.ir.graph import Node
from armc.ir.module import Method
from armc.ops.portable import Call, Portable

_SAME_ROW = 0.1  # of the rows' variance. Two rows that have nothing to do with each other are 2 apart.


@dataclass
class ChosenRows:
    """The outputs that list the same rows, each with the axis along which it does."""

    axes: dict[int, int] = field(default_factory=dict)
    rows: int = 0
    common: int = 0

    def align(self, expected: Sequence[Tensor], actual: list[Tensor]) -> None:
        """Put the program's rows in the model's order. One that the model did not choose is counted, and left out."""
        from scipy.optimize import linear_sum_assignment

        wanted, found = (
            [
                side[at].reshape(side[at].shape[:axis].numel(), side[at].shape[axis], -1)
                for at, axis in self.axes.items()
            ]
            for side in (expected, actual)
        )
        aligned = [each.clone() for each in wanted]
        for batch in range(len(wanted[0])):
            distances = torch.stack([_distances(x[batch], y[batch]) for x, y in zip(wanted, found, strict=True)])
            costs = distances.sum(0).nan_to_num(1e30, 1e30).clamp(max=10 * _SAME_ROW)
            ours, theirs = map(torch.from_numpy, linear_sum_assignment(costs.numpy()))
            same = costs[ours, theirs] < _SAME_ROW
            self.rows, self.common = self.rows + len(same), self.common + int(same.sum())
            same |= ~same.any()
            for result, each in zip(aligned, found, strict=True):
                result[batch, ours[same]] = each[batch, theirs[same]]
        for at, result in zip(self.axes, aligned, strict=True):
            actual[at] = result.reshape(actual[at].shape)


def _distances(wanted: Tensor, found: Tensor) -> Tensor:
    if not wanted.is_floating_point():
        return (wanted[:, None] != found).double().mean(2)
    # The best scores lie close together, so their spread alone would be too fine a measure.
    spread = wanted.double().var(0, correction=0).sum() + wanted.double().square().mean(0).sum() / 100
    return torch.cdist(wanted.double(), found.double()).square() / (spread + 1e-30)


def find_chosen_rows(method: Method) -> list[ChosenRows]:
    """Follows the axis of each topk to the outputs."""
    chooser: dict[Node, Call] = {}
    axes: dict[Node, int] = {}
    # A topk's values alone are sorted, and compare as they are. Only its indices choose rows.
    with_indices = {node.op.call for node in method.graph.nodes() if _is_topk(node) and node.op.result == 1}
    for node in method.graph.nodes():
        if _is_topk(node) and node.op.call in with_indices:
            args, kwargs = node.op.call.arguments(node.inputs)
            dim = args[2] if len(args) > 2 else kwargs.get("dim", -1)
            chooser[node], axes[node] = node.op.call, dim % max(node.rank, 1)
        elif any(each in chooser for each in node.inputs):
            source = next(each for each in node.inputs if each in chooser)
            count = source.shape[axes[source]] if source.rank else 1
            fitting = [axis for axis, size in enumerate(node.shape) if size == count > 1]
            if fitting:
                chooser[node] = chooser[source]
                axes[node] = axes[source] if axes[source] in fitting else fitting[0]
    groups: dict[tuple[Call, int], ChosenRows] = {}
    for at, node in enumerate(method.graph.outputs[: len(method.outputs)]):
        if node in chooser and not method.outputs[at].format.nhwc:
            batches = math.prod(node.shape[: axes[node]])
            groups.setdefault((chooser[node], batches), ChosenRows()).axes[at] = axes[node]
    return list(groups.values())


def _is_topk(node: Node) -> bool:
    return isinstance(node.op, Portable) and node.op.call.func is torch.ops.aten.topk.default

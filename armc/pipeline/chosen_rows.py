"""Rows that topk chose are a set: where scores nearly tie, rounding may swap two rows, or the last for the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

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


def find_chosen_rows(program: ExportedProgram, left_out: Sequence[int] = ()) -> list[ChosenRows]:
    """Follows the axis of each topk to the outputs. `left_out` are those of the model that the program lacks."""
    chooser: dict[fx.Node, fx.Node] = {}
    axes: dict[fx.Node, int] = {}
    for node in program.graph.nodes:
        if node.target is torch.ops.aten.topk.default:
            rank = len(_shape(node))
            chooser[node], axes[node] = node, (*node.args, node.kwargs.get("dim", -1))[2] % max(rank, 1)
        elif source := next((each for each in node.all_input_nodes if each in chooser), None):
            count, shape = _shape(source)[axes[source] :][:1], _shape(node)
            if fitting := [axis for axis, size in enumerate(shape) if (size,) == count and size > 1]:
                chooser[node], axes[node] = chooser[source], axes[source] if axes[source] in fitting else fitting[0]
    results = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    outputs = [x for spec, x in results if spec.kind == OutputKind.USER_OUTPUT and isinstance(x, (fx.Node, int, float))]
    groups: dict[tuple[fx.Node, int], ChosenRows] = {}
    for at, node in enumerate(each for index, each in enumerate(outputs) if index not in left_out):
        if node in chooser:
            batches = torch.Size(_shape(node)[: axes[node]]).numel()
            groups.setdefault((chooser[node], batches), ChosenRows()).axes[at] = axes[node]
    return [group for (topk, _), group in groups.items() if _has_indices(topk)]


def _shape(node: fx.Node) -> tuple[int, ...]:
    value = node.meta.get("val")
    return tuple(getattr(value[0] if isinstance(value, (tuple, list)) and value else value, "shape", ()))


def _has_indices(topk: fx.Node) -> bool:
    """The values alone are sorted, and compare as they are."""
    return any(user.args[1:] == (1,) and user.users for user in topk.users)

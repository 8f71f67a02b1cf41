"""Sorting, and the values of a given rank: minima and maxima for a short axis, and else the CPU's topk."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from armc.core.errors import Refusal
from armc.ir.graph import Lowering, Node, Scaling
from armc.ops.movement import OnAxis
from armc.ops.registry import converts, declare
from armc.ops.tracing import on_cpu
from armc.ops.transposes import transpose
from armc.tosa import build
from armc.tosa.dialect import Value

LONGEST_NETWORK = 25  # a 5x5 median filter
_LIMITS = f"the values, along an axis of up to {LONGEST_NETWORK}; indices and longer axes on the CPU"


@dataclass(frozen=True)
class Ranked(OnAxis):
    """The values at these places in ascending order."""

    ranks: range
    scaling = Scaling.PICK

    def evaluate(self, x: Tensor) -> Tensor:
        return x.topk(x.shape[self.axis], self.axis, largest=False).values.index_select(
            self.axis, torch.tensor(self.ranks)
        )

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        outer, count, inner = build.around(x.shape, self.axis)
        rows = transpose(ctx, build.reshape(x, (outer, count, inner)), (1, 0, 2))
        lanes = [build.narrow(build.reshape(rows, (1, count, outer * inner)), 1, at, 1) for at in range(count)]
        for low, high in _exchanges(count):
            lanes[low], lanes[high] = (
                build.elementwise(op, [lanes[low], lanes[high]], x.qparams) for op in ("MINIMUM", "MAXIMUM")
            )
        kept = build.reshape(build.concat([lanes[rank] for rank in self.ranks], 1), (-1, outer, inner))
        return build.reshape(transpose(ctx, kept, (1, 0, 2)), node.shape)


def _exchanges(count: int) -> Iterator[tuple[int, int]]:
    """Batcher's odd-even merge sort."""
    for run in (2**power for power in range((count - 1).bit_length())):
        for gap in (run >> power for power in range(run.bit_length())):
            for start in range(gap % run, count - gap, 2 * gap):
                for at in range(start, min(start + gap, count - gap)):
                    if at // (2 * run) == (at + gap) // (2 * run):
                        yield at, at + gap


def _ranked(x: Tensor, dim: int, ranks: range) -> tuple[Tensor, Tensor]:
    """The values and the indices at these places in ascending order. What is not read is dropped later."""
    if not x.dim():
        return x.clone(), torch.tensor(0)
    count, descending = x.shape[dim], ranks.step < 0
    kept = slice(None) if descending else slice(ranks.start, ranks.stop)
    reason = "TOSA cannot sort" + (", so only values have a form on the NPU" if count <= LONGEST_NETWORK else "")
    with on_cpu(Refusal(reason, f"use only the values, of an axis of up to {LONGEST_NETWORK}")):
        rows = x.movedim(dim, -1)
        values, indices = (rows.int() if x.dtype == torch.bool else rows).topk(count, largest=descending)
        indices = _in_stable_order(values, indices)
        values, indices = (each[..., kept].movedim(-1, dim) for each in (values.to(x.dtype), indices))
    if count > LONGEST_NETWORK:
        return values, indices
    numbers = x.to(torch.int8) if x.dtype == torch.bool else x
    return (Ranked(dim % x.dim(), ranks)(numbers) if count > 1 else numbers.clone()).to(x.dtype), indices


def _in_stable_order(values: Tensor, indices: Tensor) -> Tensor:
    """topk leaves equal values in any order, and PyTorch's sort keeps theirs."""
    count = values.shape[-1]
    starts = (values != values.roll(1, -1)).long().cumsum(-1) * count
    return (starts + indices).topk(count, largest=False).values - starts


@converts("sort", _LIMITS)
def sort(x: Tensor, *args: Any, stable: bool | None = None, **kwargs: Any) -> tuple[Tensor, Tensor]:
    def ordered(dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
        return _ranked(x, dim, range(x.shape[dim] if x.dim() else 1)[:: -1 if descending else 1])

    return ordered(*args, **kwargs)


@converts("kthvalue", _LIMITS)
def kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    return tuple(each if keepdim else each.squeeze(dim) for each in _ranked(x, dim, range(k - 1, k)))


@converts("median", _LIMITS)
def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return median(x.flatten(), 0)[0]
    return kth_value(x, (x.shape[dim] + 1) // 2 if x.dim() else 1, dim, keepdim)


declare("msort", __name__, _LIMITS)
declare("argsort", __name__, "on the CPU")

"""Weights that the user has rounded or clustered compress well only while they keep their few values."""

from dataclasses import replace

import torch
from torch import Tensor

from armc.ir.graph import Node

_MOST_LEVELS, _MOST_CLUSTERS = 63, 64
_TOLERANCE = 0.05  # of a step, for weights that were saved in half precision
# Fewer weights might be multiples of one step by chance, and would save nothing.
_LEAST_IN_A_CHANNEL, _LEAST_IN_A_LAYER = 8, 256


def note_coarse_weights(node: Node) -> Node | None:
    """Before anything is folded into the layer: a batch norm would give each channel clusters of its own."""
    if not node.op.has_free_weights or node.op.coarse_steps is not None:
        return None
    rows = node.op.weight.flatten(1)
    if rows.shape[1] < _LEAST_IN_A_CHANNEL or rows.numel() < _LEAST_IN_A_LAYER:
        return None
    steps = _rounding_steps(rows)
    if steps is None:
        steps = _clustering_steps(rows)
    if steps is None:
        return None
    return Node(replace(node.op, coarse_steps=steps), node.inputs, node.example)


def _rounding_steps(rows: Tensor) -> Tensor | None:
    """For each channel, the largest step of which all its weights are multiples."""
    if _levels(rows[:2, :_LEAST_IN_A_LAYER]) is None:  # most fail at a glance
        return None
    levels = _levels(rows)
    if levels is None:
        return None
    return rows.abs().amax(1) / levels


def _levels(rows: Tensor) -> Tensor | None:
    shares, levels = (rows / rows.abs().amax(1, keepdim=True)).nan_to_num(0), torch.zeros(len(rows))
    for count in range(1, _MOST_LEVELS + 1):
        is_open = levels == 0
        codes = shares[is_open] * count
        levels[is_open] = count * ((codes - codes.round()).abs().amax(1) <= _TOLERANCE).float()
        if levels.all():
            return levels
    return None


def _clustering_steps(rows: Tensor) -> Tensor | None:
    """One step for the whole layer, so that each cluster is one code."""
    most = min(_MOST_CLUSTERS, rows.numel() // 16)
    if any(len(part.unique()) > most for part in (rows.flatten()[:_LEAST_IN_A_LAYER], rows)):
        return None
    peaks = rows.abs().amax(1)
    # A channel that is far quieter than the others needs its own step more than the layer needs a small file.
    return torch.where(peaks * 8 >= peaks.max(), peaks.max(), peaks) / 127

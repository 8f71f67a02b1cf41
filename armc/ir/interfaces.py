"""What only some primitives can do. A primitive says so by inheriting from one of these, in place of `Op`."""

from typing import Self

import torch
from torch import Tensor

from armc.ir.graph import Node, Op, Scaling


class ChannelWise(Op):
    """It may treat each channel of the last axis on its own. Equalization and pruning then reach across it."""

    def commutes_with_channel_scales(self, node: Node) -> bool:
        """Whether a positive factor for each channel may come before it or after it."""
        return False

    def keeps_channels_apart(self, node: Node) -> bool:
        """Whether each channel is computed from the same channel of its one operand alone."""
        return self.commutes_with_channel_scales(node)

    def with_channels(self, kept: Tensor) -> Self:
        """The operator that gives only the channels with these indices."""
        return self

    def channel_ranges(self, node: Node, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """What each channel of the result stays within, while each of the operand's stays within these."""
        if self.scaling in (Scaling.PICK, Scaling.BLEND):
            return low, high
        return torch.full_like(low, -torch.inf), torch.full_like(high, torch.inf)


class Windowed(Op):
    """Each row of its result needs only some rows of a picture, so it can run in tiles."""

    def on_rows(self, node: Node, rows: range) -> tuple[Op, range] | None:
        """The operator that gives only these rows, and the rows of its operands that it reads."""
        raise NotImplementedError


class Turnable(Op):
    """It slides a window over a picture, and can do so with the height and the width swapped."""

    def sideways(self) -> Self:
        raise NotImplementedError


def commutes_with_channel_scales(node: Node) -> bool:
    return isinstance(node.op, ChannelWise) and node.op.commutes_with_channel_scales(node)


def keeps_channels_apart(node: Node) -> bool:
    return isinstance(node.op, ChannelWise) and node.op.keeps_channels_apart(node)


def on_rows(node: Node, rows: range) -> tuple[Op, range] | None:
    if isinstance(node.op, Windowed):
        return node.op.on_rows(node, rows)
    return (node.op, rows) if node.op.pointwise else None

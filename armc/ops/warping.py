"""Sampling a picture at computed places."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from armc.ir.graph import Traced, wide
from armc.ops.indexing import Gather
from armc.ops.registry import converts
from armc.ops.tracing import active

_BILINEAR, _NEAREST = 0, 1
_ZEROS, _BORDER = 0, 1


@converts("grid_sampler_2d", lambda target: "" if target.has_gather else "small pictures only")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    """PyTorch's decomposition finds each place again for each channel, and tests each corner against the edges.

    Here the picture gets a frame, to which the places outside it are clamped, and a pixel is gathered whole.
    """
    is_plain = mode in (_BILINEAR, _NEAREST) and padding in (_ZEROS, _BORDER)
    if not (is_plain and active().quantized and isinstance(grid, Traced)):
        return NotImplemented
    (batch, channels, height, width), frame = x.shape, int(padding == _ZEROS)
    # One more row and column behind, which the last place reads with a weight of zero.
    framed = F.pad(x.permute(0, 2, 3, 1), (0, 0, frame, frame + 1, frame, frame + 1))
    pixels, pitch = framed.flatten(1, 2), framed.shape[2]
    across, down = grid.unbind(-1)

    def place(unit: Tensor, size: int) -> Tensor:
        return (unit * ((size - align_corners) / 2) + (size - 1) / 2).clamp(-frame, size - 1 + frame)

    # Each use of `place` is a chain of its own, so that it becomes one table of the grid's codes.
    column, row = (
        (Tensor.round if mode == _NEAREST else Tensor.floor)(place(unit, size)).int()
        for unit, size in ((across, width), (down, height))
    )
    first = (row * pitch + column).flatten(1)

    def at(below: int, right: int) -> Tensor:
        return Gather()(pixels, first + ((frame + below) * pitch + frame + right))

    if mode == _NEAREST:
        result = at(0, 0)
    else:
        rightward, downward = (
            (wide(place(unit, size)) - whole.float()).reshape(batch, -1, 1)
            for unit, size, whole in ((across, width, column), (down, height, row))
        )
        upper, lower = (_between(at(below, 0), at(below, 1), rightward) for below in (0, 1))
        result = _between(upper, lower, downward)
    return result.reshape(*grid.shape[:3], channels).permute(0, 3, 1, 2)


def _between(start: Tensor, end: Tensor, share: Tensor) -> Tensor:
    return start + (end - start) * share

"""Upsampling and interpolation. The primitives are channels-last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from armc.core.errors import at_most
from armc.core.qparams import QParams
from armc.ir.graph import Lowering, Node, Op, Scaling, Shape
from armc.ir.interfaces import ChannelWise, Windowed
from armc.ops.convolution import along, dense
from armc.ops.kernels import ACCUMULATORS, ConvParams, convolve, rounded
from armc.ops.movement import broadcast
from armc.ops.registry import converts
from armc.ops.transposes import transpose
from armc.tosa import build
from armc.tosa.autotuner import Form
from armc.tosa.dialect import Value

aten = torch.ops.aten


@dataclass(frozen=True)
class Nearest(ChannelWise, Windowed):
    factor: int
    kept_rows: range | None = None  # in a tile
    scaling, moves_data = Scaling.PICK, True

    def evaluate(self, x: Tensor) -> Tensor:
        batch, height, width, channels = x.shape
        blocks = x.reshape(batch * height, 1, width, 1, channels).expand(-1, self.factor, -1, self.factor, -1)
        result = blocks.reshape(batch, height * self.factor, width * self.factor, channels)
        return result[:, self.kept_rows.start : self.kept_rows.stop] if self.kept_rows else result

    def commutes_with_channel_scales(self, node: Node) -> bool:
        return True

    def on_rows(self, node: Node, rows: range) -> tuple[Op, range] | None:
        if self.kept_rows:
            return None
        first, skipped = divmod(rows.start, self.factor)
        return replace(self, kept_rows=range(skipped, skipped + len(rows))), range(first, rows[-1] // self.factor + 1)

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        result = _enlarged(ctx, x, self.factor)
        return build.narrow(result, 1, self.kept_rows.start, len(self.kept_rows)) if self.kept_rows else result


def _enlarged(ctx: Lowering, x: Value, factor: int) -> Value:
    batch, height, width, channels = x.shape

    def resize(x: Value) -> Value:
        # The U55 takes whole factors only in this half-pixel spelling.
        geometry = {"scale": (2 * factor, 2) * 2, "offset": (1 - factor,) * 2, "border": (factor - 1,) * 2}
        return Value("RESIZE", [x], x.qparams, mode="NEAREST", **geometry)

    def repeat(x: Value) -> Value:
        blocks = build.reshape(x, (batch * height, 1, width, 1, channels))
        return broadcast(ctx, blocks, (batch * height, factor, width, factor, channels))

    result = ctx.choose({"resize": resize, "upsampling by repeats": repeat}, x)
    return build.reshape(result, (batch, height * factor, width * factor, channels))


class _Extent(NamedTuple):
    """Along one axis: the sizes of the whole operand and result, and the parts of them that are read and computed."""

    old: int
    new: int
    read: range
    computed: range


@dataclass(frozen=True)
class Bilinear(ChannelWise, Windowed):
    size: Shape
    align_corners: bool
    tile: _Extent | None = None  # of the rows, if it computes only some
    scaling = Scaling.BLEND

    def evaluate(self, x: Tensor) -> Tensor:
        if self.tile:
            whole = F.pad(x, (0, 0, 0, 0, self.tile.read.start, self.tile.old - self.tile.read.stop))
            return replace(self, tile=None).evaluate(whole)[:, self.tile.computed.start : self.tile.computed.stop]
        result: Tensor = aten.upsample_bilinear2d.vec(x.permute(0, 3, 1, 2), self.size, self.align_corners, None)
        return result.permute(0, 2, 3, 1)

    def commutes_with_channel_scales(self, node: Node) -> bool:
        return True

    def on_rows(self, node: Node, rows: range) -> tuple[Op, range] | None:
        if self.tile:
            return None
        old, new = node.inputs[0].shape[1], self.size[0]
        used = np.flatnonzero(self._matrix(old, new)[rows].any(0))
        read = range(used[0], used[-1] + 1)
        return replace(self, tile=_Extent(old, new, read, rows)), read

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        factor = self.size[0] // x.shape[1]
        is_even = factor in (2, 4, 8) and self.size == (factor * x.shape[1], factor * x.shape[2])
        forms: dict[str, Form] = {}
        if ctx.target.has_bool and min(*node.shape[1:3], *x.shape[1:3]) > 1:
            forms["resize"] = self._resize
        if is_even and not self.align_corners and not self.tile:
            forms["bilinear as nearest and a filter"] = lambda x: _smoothed(ctx, x, factor)
        forms["bilinear as two matrices"] = lambda x: self._by_matrices(ctx, x)
        return ctx.choose(forms, x)

    def _extents(self, x: Value) -> list[_Extent]:
        sizes = zip(x.shape[1:3], self.size, strict=True)
        rows, columns = (_Extent(old, new, range(old), range(new)) for old, new in sizes)
        return [self.tile or rows, columns]

    def _matrix(self, old: int, new: int) -> np.ndarray:
        return F.interpolate(torch.eye(old)[None], new, mode="linear", align_corners=self.align_corners)[0].T.numpy()

    def _resize(self, x: Value) -> Value:
        scale, offset, border = [], [], []
        for old, new, read, computed in self._extents(x):
            if self.align_corners:
                up, down = Fraction(new - 1, old - 1).as_integer_ratio()
                start = 0
            else:  # in half pixels
                up, down = (2 * n for n in Fraction(new, old).as_integer_ratio())
                start = (down - up) // 2
            at_most("the resize ratio's numerator", up, 2048)
            at_most("the factor of shrinking", down // up, 15)
            start += computed.start * down - read.start * up
            scale += [up, down]
            offset.append(start)
            border.append((len(computed) - 1) * down - (len(read) - 1) * up + start)
        sums = x.qparams
        if not x.qparams.is_float:
            sums = QParams(ACCUMULATORS[x.dtype], x.qparams.scale / (scale[0] * scale[2]))
        geometry = {"scale": tuple(scale), "offset": tuple(offset), "border": tuple(border)}
        result = Value("RESIZE", [x], sums, mode="BILINEAR", **geometry)
        # The weights add up to one, so the zero point comes through with the codes.
        return build.relabel(build.requantize(result, QParams(x.dtype, x.qparams.scale)), x.qparams)

    def _by_matrices(self, ctx: Lowering, x: Value) -> Value:
        for old, new, read, computed in self._extents(x):
            x = transpose(ctx, x, (0, 2, 3, 1))
            matrix = self._matrix(old, new)[computed][:, read]
            x = dense(ctx, x, rounded(matrix[:, None, None], np.zeros(len(matrix)), x.qparams, x.qparams))
        return transpose(ctx, x, (0, 2, 3, 1))


def _smoothed(ctx: Lowering, x: Value, factor: int) -> Value:
    """Half-pixel interpolation by an even factor is repetition, then an average as wide as the factor."""
    for axis in (1, 2):
        x = build.concat([build.narrow(x, axis, 0, 1), x, build.narrow(x, axis, x.shape[axis] - 1, 1)], axis)
    x = _enlarged(ctx, x, factor)
    for axis in (1, 2):
        x = build.narrow(x, axis, factor // 2, x.shape[axis] - factor)
    taps = np.array([1, *[2] * (factor - 1), 1])
    weight = np.broadcast_to(np.outer(taps, taps)[..., None], (x.shape[3], factor + 1, factor + 1, 1))
    return convolve(x, ConvParams.exact(weight, (2 * factor) ** -2, x.qparams, groups=x.shape[3]))


def _resampled(x: Tensor, func: Any, size: Sequence[int], flags: list[Any], scales: list[Any]) -> Tensor:
    """PyTorch's interpolations are linear and separable, so resizing an identity matrix gives each axis's weights."""
    for dim, new in enumerate(size):
        old = x.shape[2 + dim]
        shape = [old if axis == dim else 1 for axis in range(len(size))]
        sizes = [new if axis == dim else 1 for axis in range(len(size))]
        factors = [scale if axis == dim else None for axis, scale in enumerate(scales)]
        # Two columns, as the antialiasing kernels mishandle a width of 1.
        basis = (
            torch.eye(old).reshape(1, old, *shape).expand(1, old, *(2 if n != dim else old for n in range(len(size))))
        )
        resized = func(basis.contiguous(), [2 if n != dim else sizes[n] for n in range(len(size))], *flags, *factors)
        matrix = resized[0].movedim(1 + dim, 0).reshape(new, old, -1)[..., 0]
        picks = bool((matrix.amax(1) == 1).all() and (matrix.count_nonzero(1) == 1).all())
        x = x.index_select(2 + dim, matrix.argmax(1)) if picks else along(x, 2 + dim, matrix)
    return x


def _register_resize(name: str, flag_count: int, native: Callable[..., Tensor | None] | None = None) -> None:
    @converts(name)
    def resize(x: Tensor, size: Sequence[int] | None, *rest: Any) -> Any:
        flags, scales = list(rest[:flag_count]), list(rest[flag_count:])
        if not x.is_floating_point() or size is None:
            return NotImplemented
        if scales and not isinstance(scales[0], float) and len(scales) == 1:
            scales = []  # the overload that takes all the factors as a list, and was given a size instead
        scales += [None] * (len(size) - len(scales))
        ratios = [new / old for new, old in zip(size, x.shape[2:], strict=True)]
        if native and all(scale in (None, ratio) for scale, ratio in zip(scales, ratios, strict=True)):
            result = native(x.permute(0, 2, 3, 1), tuple(size), *flags)
            if result is not None:
                return result.permute(0, 3, 1, 2)
        return _resampled(x, getattr(aten, name).default, size, flags, scales)


def _nearest(x: Tensor, size: Shape) -> Tensor | None:
    factor = size[0] // x.shape[1]
    return Nearest(factor)(x) if factor > 1 and size == (factor * x.shape[1], factor * x.shape[2]) else None


def _bilinear(x: Tensor, size: Shape, align_corners: bool) -> Tensor:
    return x if size == x.shape[1:3] else Bilinear(size, align_corners)(x)


_register_resize("upsample_nearest2d", 0, _nearest)
_register_resize("_upsample_nearest_exact2d", 0, _nearest)
_register_resize("upsample_bilinear2d", 1, _bilinear)
for _name in ("upsample_nearest1d", "upsample_nearest3d", "_upsample_nearest_exact1d", "_upsample_nearest_exact3d"):
    _register_resize(_name, 0)
for _name in ("upsample_linear1d", "upsample_trilinear3d", "upsample_bicubic2d"):
    _register_resize(_name, 1)

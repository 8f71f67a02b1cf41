"""Upsampling and interpolation. The primitives are channels-last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from armc.core.errors import at_most
from armc.core.qparams import QParams
from armc.ir.graph import Lowering, Node, Scaling, Shape
from armc.ir.interfaces import ChannelWise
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
class Nearest(ChannelWise):
    factor: int
    scaling, moves_data = Scaling.PICK, True

    def evaluate(self, x: Tensor) -> Tensor:
        batch, height, width, channels = x.shape
        blocks = x.reshape(batch * height, 1, width, 1, channels).expand(-1, self.factor, -1, self.factor, -1)
        return blocks.reshape(batch, height * self.factor, width * self.factor, channels)

    def commutes_with_channel_scales(self, node: Node) -> bool:
        return True

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        return _enlarged(ctx, x, self.factor)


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


@dataclass(frozen=True)
class Bilinear(ChannelWise):
    size: Shape
    align_corners: bool
    scaling = Scaling.BLEND

    def evaluate(self, x: Tensor) -> Tensor:
        result: Tensor = aten.upsample_bilinear2d.vec(x.permute(0, 3, 1, 2), self.size, self.align_corners, None)
        return result.permute(0, 2, 3, 1)

    def commutes_with_channel_scales(self, node: Node) -> bool:
        return True

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        factor = self.size[0] // x.shape[1]
        forms: dict[str, Form] = {}
        if ctx.target.has_bool and min(*self.size, *x.shape[1:3]) > 1:
            forms["resize"] = self._resize
        if factor in (2, 4, 8) and self.size == (factor * x.shape[1], factor * x.shape[2]) and not self.align_corners:
            forms["bilinear as nearest and a filter"] = lambda x: _smoothed(ctx, x, factor)
        forms["bilinear as two matrices"] = lambda x: self._by_matrices(ctx, x)
        return ctx.choose(forms, x)

    def _resize(self, x: Value) -> Value:
        scale, offset, border = [], [], []
        for old, new in zip(x.shape[1:3], self.size, strict=True):
            ratio = Fraction(new - 1, old - 1) if self.align_corners else Fraction(new, old)
            up, down = (n * (1 if self.align_corners else 2) for n in ratio.as_integer_ratio())
            at_most("the resize ratio's numerator", up, 2048)
            at_most("the factor of shrinking", down // up, 15)
            scale += [up, down]
            offset.append(0 if self.align_corners else (down - up) // 2)
            border.append((new - 1) * down - (old - 1) * up + offset[-1])
        sums = (
            x.qparams if x.qparams.is_float else QParams(ACCUMULATORS[x.dtype], x.qparams.scale / (scale[0] * scale[2]))
        )
        result = Value(
            "RESIZE", [x], sums, mode="BILINEAR", scale=tuple(scale), offset=tuple(offset), border=tuple(border)
        )
        # The weights add up to one, so the zero point comes through with the codes.
        return build.relabel(build.requantize(result, QParams(x.dtype, x.qparams.scale)), x.qparams)

    def _by_matrices(self, ctx: Lowering, x: Value) -> Value:
        for new in self.size:
            x = transpose(ctx, x, (0, 2, 3, 1))
            basis = torch.eye(x.shape[3])[None]
            matrix = F.interpolate(basis, new, mode="linear", align_corners=self.align_corners)[0].T.numpy()
            x = dense(ctx, x, rounded(matrix[:, None, None], np.zeros(new), x.qparams, x.qparams))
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

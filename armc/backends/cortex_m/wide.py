"""Layers with int16 on one side or both: from scales to the integers of `kernels/wide.py`."""

import math
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import torch

from armc.backends.cortex_m.kernels import Kernels, Quantized, result
from armc.core.errors import Refusal
from armc.core.qparams import QParams
from armc.ir.graph import Shape
from armc.kernels import wide
from armc.kernels.call import no_scratch
from armc.ops.kernels import ConvParams, Window
from armc.ops.tables import sample
from armc.schedule import Tensor

_LARGEST_CODE = 2**15
_TABLE_INTERVALS = (32, 64, 128, 256, 512, 1024)
# In steps of int16. The first table that is this good is taken, and the largest has to be that good.
_WISHED_ERROR, _MOST_ERROR = 4, 32
_LARGEST_ENTRY = 2**17  # past the result's range, so that an interval which saturates midway stays straight


def is_wide(*sides: Quantized | QParams) -> bool:
    return any((side.qparams if isinstance(side, Quantized) else side).dtype == "int16" for side in sides)


def _fixed_point(
    factors: npt.ArrayLike, offsets: npt.ArrayLike, largest_sum: float, out: QParams
) -> tuple[np.ndarray, np.ndarray, int]:
    """The multipliers, offsets and shift for code = sum * factor + offset, with the zero point and the rounding."""
    factors, offsets = np.asarray(factors, np.float64), np.asarray(offsets, np.float64) + out.zero_point + 0.5
    largest_factor = np.abs(factors).max()
    largest_total = largest_factor * largest_sum + np.abs(offsets).max()
    shift = min(30 - math.frexp(largest_factor)[1], 62 - math.frexp(largest_total)[1], 60)
    if shift < 0:
        raise Refusal("its result's scale is too fine for its operands'")
    return np.rint(factors * 2**shift).astype(np.int32), np.rint(offsets * 2**shift).astype(np.int64), shift


def convolve(k: Kernels, x: Quantized, kernel: ConvParams) -> Quantized:
    window, out = kernel.window, kernel.out
    largest_sum = _LARGEST_CODE * np.abs(kernel.weight.astype(np.int16)).sum((1, 2, 3)).max()
    factors = kernel.scales * x.qparams.scale / out.scale
    multipliers, offsets, shift = _fixed_point(factors, kernel.bias / out.scale, largest_sum, out)
    sizes = (window.output_size(axis, x.shape[1 + axis], kernel.taps[axis]) for axis in (0, 1))
    call = wide.WideConvolution(
        x=x.tensor,
        weights=Tensor.constant(kernel.weight.astype(np.int8)),
        stride=list(window.stride),
        padding=list(window.pad[::2]),
        dilation=list(window.dilation),
        input_zero_point=x.qparams.zero_point,
        multipliers=Tensor.constant(multipliers),
        offsets=Tensor.constant(offsets),
        shift=shift,
        scratch=no_scratch(),
        out=result((x.shape[0], *sizes, len(kernel.weight)), out),
    )
    return k.call(call, out)


def pool(k: Kernels, x: Quantized, taps: Shape, window: Window, shape: Shape, *, takes_largest: bool) -> Quantized:
    geometry = list(taps), list(window.stride), list(window.pad[::2])
    return k.call(wide.WidePool(x.tensor, *geometry, takes_largest, result(shape, x.qparams)), x.qparams)


def matmul(k: Kernels, x: Quantized, y: Quantized, factor: float, out: QParams) -> Quantized:
    operands = x.tensor, x.qparams.zero_point, y.tensor, y.qparams.zero_point
    rescale = _of_products(x, y, factor, x.shape[2], out)
    return k.call(wide.WideMatMul(*operands, *rescale, result((*x.shape[:2], y.shape[1]), out)), out)


def multiply(k: Kernels, x: Quantized, y: Quantized, factor: float, out: QParams) -> Quantized:
    """`y` may be one row."""
    operands = x.tensor, x.qparams.zero_point, y.tensor, y.qparams.zero_point
    return k.call(wide.WideMultiply(*operands, *_of_products(x, y, factor, 1, out), result(x.shape, out)), out)


def _of_products(x: Quantized, y: Quantized, factor: float, count: int, out: QParams) -> tuple[int, int, int]:
    factor *= x.qparams.scale * y.qparams.scale / out.scale
    multiplier, offset, shift = _fixed_point(factor, 0, count * _LARGEST_CODE**2, out)
    return int(multiplier), int(offset), shift


def add(k: Kernels, x: Quantized, y: Quantized, signs: tuple[int, int], out: QParams) -> Quantized:
    """`y` may be one row."""
    factors = np.multiply(signs, [x.qparams.scale, y.qparams.scale]) / out.scale
    at_zero = -factors @ [x.qparams.zero_point, y.qparams.zero_point]
    (for_x, for_y), offset, shift = _fixed_point(factors, at_zero, 2 * _LARGEST_CODE, out)
    call = wide.WideAdd(x.tensor, int(for_x), y.tensor, int(for_y), int(offset), shift, result(x.shape, out))
    return k.call(call, out)


def affine(
    k: Kernels,
    x: Quantized,
    scales: npt.ArrayLike,
    offsets: npt.ArrayLike,
    out: QParams,
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> Quantized:
    """x * scales + offsets, within the bounds. With several scales, x is [outer, channels, inner]."""
    scales, offsets = np.broadcast_arrays(np.ravel(scales).astype(np.float64), np.ravel(offsets))
    rows = x if len(scales) > 1 else x.view(1, 1, -1)
    factors = scales * x.qparams.scale / out.scale
    at_zero = offsets / out.scale - factors * x.qparams.zero_point
    multipliers, sums, shift = _fixed_point(factors, at_zero, _LARGEST_CODE, out)
    low, high = map(int, out.encode(bounds))
    rescale = Tensor.constant(multipliers), Tensor.constant(sums), shift
    return k.call(wide.WideAffine(rows.tensor, *rescale, low, high, result(x.shape, out)), out)


def lookup(k: Kernels, x: Quantized, function: Callable[[torch.Tensor], torch.Tensor], out: QParams) -> Quantized:
    """The smallest table that is true to the function at every code."""
    least, largest = x.qparams.limits
    fineness = 1 if out.dtype == "int16" else 256
    with np.errstate(all="ignore"):
        steps = sample(function, x.qparams.decode(np.arange(least, largest + 2))) / out.scale + out.zero_point
        exact = np.clip(np.nan_to_num(steps * fineness), -_LARGEST_ENTRY, _LARGEST_ENTRY)
    places = np.arange(len(exact))
    for intervals in _TABLE_INTERVALS if x.qparams.dtype == "int16" else [256]:
        knots = places[:: len(exact) // intervals]
        found = np.interp(places, knots, exact[knots])
        error = np.abs(np.clip(found, -_LARGEST_CODE, _LARGEST_CODE) - np.clip(exact, -_LARGEST_CODE, _LARGEST_CODE))
        if error.max() <= _WISHED_ERROR:
            break
    if error.max() > _MOST_ERROR:
        raise Refusal("it bends too sharply for a table over int16")
    table = Tensor.constant(np.rint(exact[knots]).astype(np.int32))
    return k.call(wide.WideTable(x.tensor, table, result(x.shape, out)), out)

"""A .tflite's quantized tensors are real numbers to the layers. Rounding each keeps the file's scale."""

from dataclasses import replace

import torch
from torch import Tensor

from armc.core.errors import Untraceable
from armc.core.qparams import SMALLEST_SCALE, QParams
from armc.ir.graph import Traced, node_of
from armc.ops.convolution import Conv
from armc.ops.prequantized import Quantize, Requantize, dequantize_channels, signed
from armc.readers.tflite_schema import FileTensor


def is_storable(qparams: QParams) -> bool:
    """Whether a target holds such codes as they are."""
    return qparams.dtype in ("int8", "uint8") or (qparams.dtype == "int16" and not qparams.zero_point)


def stored_as(qparams: QParams) -> QParams:
    """The nearest that a target holds: int8, or int16 with no zero point."""
    if qparams.dtype not in ("int8", "uint8", "int16"):
        raise Untraceable(f"an activation is quantized to {qparams.dtype}")
    if qparams.scale < SMALLEST_SCALE or not qparams.limits[0] <= qparams.zero_point <= qparams.limits[1]:
        raise Untraceable(f"an activation is quantized to {qparams}, which is impossible")
    return signed(qparams) if is_storable(qparams) else QParams("int16", 2 * qparams.scale)


def rounded(x: Tensor, qparams: QParams | None) -> Tensor:
    if qparams is None:
        return x
    step = Requantize(stored_as(qparams))
    return x if node_of(x).unmoved.op == step else step(x)


def rounded_twice(sums: Tensor, x: FileTensor, weight: FileTensor, result: FileTensor) -> Tensor:
    """An 8-bit convolution rounds after its multiplier, and again after its shift.

    That moves about one value in 500 by a step. Layer after layer spreads the difference, until a classifier's
    scores are only 23 dB from those that its makers tested.
    """
    if x.type not in ("int8", "uint8") or not x.qparams or not result.qparams or weight.scales is None:
        return sums
    if isinstance(sums, Traced):
        layer = sums.node.unmoved
        if isinstance(layer.op, Conv):
            layer.op = replace(layer.op, rounds_twice=True)
        return sums
    unit = weight.scales.double() * x.qparams.scale
    mantissa, exponent = torch.frexp(unit / result.qparams.scale)
    whole, shift = (sums / unit).round(), 2.0 ** exponent.double()
    steps = (whole * mantissa * shift.clamp(min=1) + 0.5).floor() * shift.clamp(max=1)
    return (steps.sign() * (steps.abs() + 0.5).floor() * result.qparams.scale).float()


def with_ties_as_in_pools(mean: Tensor, result: FileTensor, *, is_global: bool) -> Tensor:
    """An average pool rounds a tie away from the code 0. After a ReLU nearly all int8 codes are negative."""
    qparams = result.qparams
    if qparams is None:
        return mean
    if not isinstance(mean, Traced):
        return mean + (mean / qparams.scale + qparams.zero_point).sign() * qparams.scale * 2**-12
    return mean * (1 - 2**-15) if is_global and qparams.zero_point == -128 else mean  # a sum takes a factor for free


def real_values(constant: FileTensor, codes: Tensor) -> Tensor:
    if constant.scales is None:
        return codes
    return dequantize_channels(codes, constant.scales, constant.zero_points, constant.axis)


def codes_of(x: Tensor, own: QParams, wanted: QParams) -> Tensor:
    """As plain integers, for an output whose scale and zero point no target holds. `own` are those of x."""
    stored = stored_as(own)
    ratio = stored.scale / wanted.scale
    if abs(ratio - round(ratio)) * stored.limits[1] > 1:  # in codes, at the end of the range
        raise Untraceable(f"it converts {own} to {wanted}")
    codes = (Quantize(stored)(x).to(torch.int32) - stored.zero_point) * round(ratio) + wanted.zero_point
    if wanted.dtype == "int16":
        codes = codes.clamp(*wanted.limits)
    return codes.to(getattr(torch, wanted.dtype))

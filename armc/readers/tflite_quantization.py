"""A .tflite's quantized tensors are real numbers to the layers. Rounding each keeps the file's scale."""

import torch
from torch import Tensor

from armc.core.errors import Untraceable
from armc.core.qparams import SMALLEST_SCALE, QParams
from armc.ir.graph import node_of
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

"""Inputs and outputs whose qparams need no calibration: the user gave them, or the samples are quantized already."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from armc.core.errors import UsageError
from armc.core.qparams import QParams
from armc.data.samples import Samples
from armc.ir.module import Method, Module

_MIN_LEVELS, _MAX_VALUES = 16, 2048
_MOST_DEVIATION = 0.02  # of a step, between a value and its nearest code
_HEADROOM = 1.25


def pin_scales(method: Method, samples: Samples, *, int16: bool) -> None:
    for port, node in method.port_nodes:
        if port.format.qparams:
            node.bounds = _bounds(port.format.qparams)
    for index, (port, node) in enumerate(zip(method.inputs, method.graph.inputs, strict=False)):
        if node.is_float and node.bounds is None and not int16 and node.min_bits <= 8:
            qparams = qparams_of(port.from_model(sample[index]) for sample in samples.of(method.name))
            node.bounds = _bounds(qparams) if qparams else None


def check_scales(module: Module) -> None:
    """Once it is planned. Firmware that was written for one scale would get wrong results from any other."""
    for port in (port for method in module.methods for port in (*method.inputs, *method.outputs)):
        wanted = port.format.qparams
        if wanted and port.qparams != wanted:
            raise UsageError(f"{port.name} cannot be stored as {wanted}, since the model makes it {port.qparams}")


def _bounds(qparams: QParams) -> tuple[float, float]:
    """The range that `QParams.covering` turns into these very qparams."""
    return (-qparams.bounds[1], qparams.bounds[1]) if qparams.dtype == "int16" else qparams.bounds


def qparams_of(tensors: Iterable[Tensor]) -> QParams | None:
    """Features or pixels that were quantized once lose as much again with any qparams but their own."""
    values, count = torch.zeros(1), 0
    for part in (part for tensor in tensors for part in tensor.flatten().split(8 * _MAX_VALUES)):
        values, count = torch.cat([values, part]).unique(), count + len(part)
        if len(values) > _MAX_VALUES or not values.isfinite().all() or len(_gaps(values)) > 255:
            return None
    values = values.double()
    gaps = _gaps(values)
    if not _MIN_LEVELS <= len(gaps) <= count // 2:
        return None
    codes = (values / gaps[gaps < 1.5 * gaps.min()].mean()).round()
    step = float(values @ codes / (codes @ codes))
    below, above = -int(codes[0]), int(codes[-1])
    if below + above > 255 or (values / step - codes).abs().max() > _MOST_DEVIATION:
        return None
    # What is left of the 255 steps goes to finer steps, and then to room for larger samples.
    finer = max(math.floor(255 / _HEADROOM / (below + above)), 1)
    return QParams("int8", step / finer, round(255 * below / (below + above)) - 128)


def _gaps(ordered: Tensor) -> Tensor:
    """Between neighbouring levels."""
    gaps = ordered.diff()
    return gaps[gaps > 1e-4 * ordered.abs().max()]  # the others are float noise

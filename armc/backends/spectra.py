"""On a Cortex-M: from the float form of a transform or a spectrogram to the call of its kernel."""

import math
from collections.abc import Callable

import numpy as np
import torch

from armc.backends.host import Host, only_in_c
from armc.codegen import spectrum_layers as layers
from armc.codegen.spectrum_layers import KNOTS_PER_OCTAVE, LEVEL_FRACTION_BITS, WINDOW_ONE
from armc.core.qparams import FLOAT, QParams
from armc.ir.graph import Node, Shape
from armc.kernels import Kernel, spectra
from armc.kernels.call import no_scratch
from armc.ops.prequantized import Dequantize
from armc.ops.spectra import FastTransform, OnFrames, Spectrogram
from armc.ops.tables import sample
from armc.ops.views import Reshape
from armc.schedule import Tensor

_WEIGHT_ONE = 2**16 - 1
_LOWEST_OCTAVE, _HIGHEST_OCTAVE = -80, 64  # from under any epsilon to over the power of any 16-bit sound
_LARGEST_KNOT = 2**21 - 1


@only_in_c(FastTransform)
def _transform(host: Host, node: Node) -> None:
    x, qparams = _operand(host, node)
    layer, out = transform_layer(node.op, x.shape, qparams), Tensor("float32", node.shape)
    _append(host, spectra.Transform(*_arguments(x, layer), layer.is_inverse, layer.has_imaginary_parts, out))
    host.reals[node] = out


@only_in_c(Spectrogram)
def _spectrogram(host: Host, node: Node) -> None:
    x, qparams = _operand(host, node)
    is_read_as_codes = not node.exits and not any(user in host.placement.refusals for user in node.users)
    result = node.qparams if node.op.logarithm and node.qparams.is_narrow and is_read_as_codes else FLOAT
    layer, out = spectrogram_layer(node.op, x.shape, qparams, result), Tensor(result.dtype, node.shape)
    bands, weights, levels = Tensor.constant(layer.bands), Tensor.constant(layer.weights), layer.levels
    knots = Tensor.constant(levels.knots) if levels else None
    first_octave, scale = (levels.first_octave, levels.scale) if levels else (0.0, 1.0)
    _append(
        host,
        spectra.Spectrogram(*_arguments(x, layer), layer.is_magnitude, bands, weights, knots, first_octave, scale, out),
    )
    results = host.reals if result.is_float else host.stores
    results[node] = out


def _operand(host: Host, node: Node) -> tuple[Tensor, QParams]:
    """As 16-bit codes if that is what it comes in, and otherwise as floats."""
    (x,) = node.inputs
    source = x
    while isinstance(source.op, Reshape):
        (source,) = source.inputs
    has_codes = source in host.stores or isinstance(source.op, Dequantize)
    if has_codes and x.qparams.dtype == "int16" and node.op.transform.input_parts == 1:
        return host.stored(x), x.qparams
    return host.real(x), FLOAT


def _arguments(
    x: Tensor, layer: layers.Transform | layers.Spectrogram
) -> tuple[Tensor, int, Tensor, int, bool, float, Tensor]:
    framing = layer.framing
    return x, framing.hop, Tensor.constant(framing.window), framing.points, framing.is_complex, layer.gain, no_scratch()


def _append(host: Host, kernel: Kernel) -> None:
    assert host.options.core
    kernel.prepare(host.options.core.family)
    host.method.steps.append(kernel)


def _framing(op: OnFrames, shape: Shape, x: QParams) -> tuple[layers.Framing, float]:
    """And the real value of one step of the input times one of the window."""
    transform = op.transform
    step = (float(np.abs(transform.window).max()) or 1) / WINDOW_ONE
    window, length = np.rint(transform.window / step).astype(np.int16), shape[-1]
    framing = layers.Framing(
        math.prod(shape[:-1]), length, op.hop or length, window, transform.points, x.dtype, transform.input_parts == 2
    )
    return framing, step * x.scale


def transform_layer(op: FastTransform, shape: Shape, x: QParams) -> layers.Transform:
    framing, gain = _framing(op, shape, x)
    return layers.Transform(framing, op.transform.count, op.transform.sign > 0, op.transform.output_parts == 2, gain)


def spectrogram_layer(op: Spectrogram, shape: Shape, x: QParams, out: QParams) -> layers.Spectrogram:
    framing, gain = _framing(op, shape, x)
    filters = np.eye(len(op.bins)) if op.filters is None else op.filters.double().numpy()
    step = (float(filters.max()) or 1) / _WEIGHT_ONE
    bands, weights = [], []
    for row in np.rint(filters / step):
        used = np.flatnonzero(row)
        first, stop = (used[0], used[-1] + 1) if len(used) else (0, 0)
        bands.append((op.bins.start + first, stop - first))
        weights.append(row[first:stop])
    gain = step * (gain if op.is_magnitude else gain**2)
    levels = _levels(op.logarithm, out) if op.logarithm else None
    return layers.Spectrogram(
        framing, op.is_magnitude, np.array(bands, np.uint16), np.concatenate(weights).astype(np.uint16), gain, levels
    )


def _levels(function: Callable[[torch.Tensor], torch.Tensor], out: QParams) -> layers.Levels:
    octaves = np.arange(_LOWEST_OCTAVE * KNOTS_PER_OCTAVE, _HIGHEST_OCTAVE * KNOTS_PER_OCTAVE + 1) / KNOTS_PER_OCTAVE
    values, of_silence = sample(function, 2**octaves), sample(function, np.zeros(1))[0]
    if math.isfinite(of_silence):
        values[0] = of_silence
    scale = 1.0
    if out.is_float:
        scale = (float(np.abs(values).max()) or 1) / _LARGEST_KNOT
        knots = np.rint(values / scale)
    else:
        knots = np.rint((values / out.scale + out.zero_point).clip(*out.limits) * 2**LEVEL_FRACTION_BITS)
    # The kernel holds its operand within the knots, so those at a flat end are needless.
    changes = np.flatnonzero(np.diff(knots))
    first, last = (changes[0], changes[-1] + 1) if len(changes) else (0, 1)
    return layers.Levels(knots[first : last + 1].astype(np.int32), float(octaves[first]), out.dtype, scale)

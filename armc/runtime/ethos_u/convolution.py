"""Convolutions, plain and depthwise, and the U85's product of two computed matrices."""

from armc.core import windows
from armc.runtime.ethos_u import feature_maps, output, weights
from armc.runtime.ethos_u.stream import Operation
from armc.runtime.ethos_u.window import Window


def convolution(op: Operation) -> output.Step:
    inputs, outputs = op.sizes("IFM_DEPTH", "OFM_DEPTH")
    window = Window(op, inputs)
    if op["OP_CONV.has_computed_weights"]:
        return _matmul(op, window.read, inputs, outputs)
    kernel = weights.reader(op, (outputs, *window.taps, inputs), window.stride, window.dilation)
    return output.scaled(
        op, lambda memory: windows.convolved(window.read(memory), kernel(memory), window.stride, window.dilation)
    )


def _matmul(op: Operation, left: feature_maps.Source, inputs: int, outputs: int) -> output.Step:
    """Each row of the picture is a matrix of the batch. The second input has the outputs along its width."""
    right = feature_maps.source(op, "IFM2", (*op.sizes("OFM_HEIGHT"), outputs, inputs))
    return output.scaled(op, lambda memory: windows.product(left(memory), right(memory).swapaxes(1, 2)))


def depthwise(op: Operation) -> output.Step:
    (channels,) = op.sizes("OFM_DEPTH")
    window = Window(op, channels)
    kernel = weights.reader(op, (channels, *window.taps, 1), window.stride, window.dilation)
    return output.scaled(
        op,
        lambda memory: windows.convolved_by_channel(
            window.read(memory), kernel(memory)[..., 0].transpose(1, 2, 0), window.stride, window.dilation
        ),
    )

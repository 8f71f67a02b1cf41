"""Convolutions, plain and depthwise, and the U85's product of two computed matrices."""

from armc.core import windows
from armc.runtime.ethos_u import feature_maps, output, weights
from armc.runtime.ethos_u.stream import Operation
from armc.runtime.ethos_u.window import Window


def convolution(op: Operation) -> output.Step:
    inputs, outputs = op.sizes("IFM_DEPTH", "OFM_DEPTH")
    window = Window(op)
    if op["OP_CONV.has_computed_weights"]:
        return _matmul(op, window.read)
    kernel = weights.reader(op, (outputs, *window.taps, inputs), window.stride, window.dilation)
    return output.scaled(
        op, lambda memory: windows.convolved(window.read(memory), kernel(memory), window.stride, window.dilation)
    )


def computed_weights_shape(op: Operation) -> tuple[int, ...]:
    """Each row of the picture is a matrix of the batch. The second input has the outputs along its width."""
    return op.sizes("OFM_HEIGHT", "OFM_DEPTH", "IFM_DEPTH")


def _matmul(op: Operation, left: feature_maps.Source) -> output.Step:
    right = feature_maps.source(op, "IFM2", computed_weights_shape(op))
    return output.scaled(op, lambda memory: windows.product(left(memory), right(memory).swapaxes(1, 2)))


def depthwise(op: Operation) -> output.Step:
    (channels,) = op.sizes("OFM_DEPTH")
    window = Window(op)
    kernel = weights.reader(op, (channels, *window.taps, 1), window.stride, window.dilation)
    return output.scaled(
        op,
        lambda memory: windows.convolved_by_channel(
            window.read(memory), kernel(memory)[..., 0].transpose(1, 2, 0), window.stride, window.dilation
        ),
    )

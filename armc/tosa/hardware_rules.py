"""Other ways to write what Vela 5.2 compiles into a stream that breaks a rule of the hardware.

`workarounds.py` says on which NPUs each is needed.
"""

import numpy as np

from armc.core.errors import Refusal
from armc.core.qparams import INT8, QParams
from armc.tosa import build
from armc.tosa.dialect import Value, with_size
from armc.tosa.limits import MAX_DILATION, U55_KERNEL, U55_POOL
from armc.tosa.rescales import INT32_ONLY

_POOLS = ("MAX_POOL2D", "AVG_POOL2D")
# The axes of each layer's weights, with height and width swapped.
_SIDEWAYS_WEIGHTS = {"CONV2D": (0, 2, 1, 3), "TRANSPOSE_CONV2D": (0, 2, 1, 3), "DEPTHWISE_CONV2D": (1, 0, 2, 3)}
_SIDEWAYS = (0, 2, 1, 3)


def _narrow_source(x: Value) -> Value:
    """Vela reads this itself, in place of its widening to int32."""
    is_widened = x.op == "RESCALE" and x.dtype == "int32" and x.inputs[0].qparams.is_narrow
    return x.inputs[0] if is_widened else x


def sum_as_convolution(node: Value) -> Value | None:
    """With two cores, a sum over the depth has to read NHWC, and Vela gives it bricks of 16 channels."""
    if node.op != "REDUCE_SUM":
        return None
    (wide,) = node.inputs
    x = _narrow_source(wide)
    _, count, inner = build.around(x.shape, node.attrs["axis"])
    if x is wide or inner > 1 or np.any(wide.attrs["factors"] != 1):
        return None
    accumulator = QParams("int32" if x.dtype == "int8" else "int48", node.qparams.scale)
    ones, bias = build.raw_constant(np.ones((1, 1, 1, count)), INT8), build.raw_constant([0], accumulator)
    operands = [build.as_rows(x, count), ones, bias]
    sums = Value("CONV2D", operands, accumulator, stride=(1, 1), pad=(0, 0, 0, 0), dilation=(1, 1))
    return build.reshape(build.requantize(sums, node.qparams), node.shape)


def repeat_computed_scalar(node: Value) -> Value | None:
    """Vela reserves no shared RAM for an operand of one element, though only a constant one lies in a register.

    A result of one pixel leaves enough over. So the operand is repeated to one pixel first.
    """
    if node.op not in (*INT32_ONLY, "LOGICAL_LEFT_SHIFT", "ARITHMETIC_RIGHT_SHIFT") or node.size == node.shape[-1]:
        return None
    is_scalar = [x.size == 1 and build.viewed(_narrow_source(x)).op != "CONST" for x in node.inputs]
    if len(node.inputs) != 2 or not any(is_scalar):
        return None
    axis = max(axis for axis, size in enumerate(node.shape) if size > 1)
    pixel = (1,) * (node.rank - 1) + (node.shape[axis],)

    def repeated(wide: Value) -> Value:
        x = _narrow_source(wide)
        row = Value("MUL", [build.raw_constant(np.ones(pixel), QParams(x.dtype)), x], x.qparams)
        row = build.reshape(row, with_size(x.shape, axis, row.size))
        return row if x is wide else Value("RESCALE", [row], wide.qparams, **wide.attrs)

    operands = [repeated(x) if scalar else x for x, scalar in zip(node.inputs, is_scalar, strict=True)]
    return Value(node.op, operands, node.qparams, **node.attrs)


def copy_before_slice_of_scatter(node: Value) -> Value | None:
    """Vela takes a scatter of one row to write row 0, so a reader of the other rows alone does not wait for it."""
    if node.op != "SLICE":
        return None
    scatter = build.viewed(node.inputs[0])
    if scatter.op != "SCATTER" or scatter.inputs[1].shape[1] > 1:
        return None
    return Value("SLICE", [build.copied(node.inputs[0])], node.qparams, **node.attrs)


def turn_tall_window_sideways(node: Value) -> Value | None:
    """A window may be far wider than it may be high, and Vela holds a TOSA graph to neither limit."""
    # A layer's sums are too wide to transpose, so its rescale turns with it.
    layer = node.inputs[0] if node.op == "RESCALE" and node.inputs[0].op in _SIDEWAYS_WEIGHTS else node
    if layer is node and node.op not in _POOLS:
        return None
    limit, (height, width) = U55_POOL if layer.op in _POOLS else U55_KERNEL, _window_size(layer)
    if limit.admits(height, width):
        return None
    if not limit.admits(width, height):
        raise Refusal(f"its window is {height}x{width}, and this NPU takes {limit}", "split it into smaller ones")
    operands = [build.transpose(layer.inputs[0], _SIDEWAYS)]
    if layer.op in _SIDEWAYS_WEIGHTS:
        _, weight, bias = layer.inputs
        operands += [build.transpose(weight, _SIDEWAYS_WEIGHTS[layer.op]), bias]
    # Each attribute lists its values for the height, and then as many for the width.
    attrs = {key: (*values[len(values) // 2 :], *values[: len(values) // 2]) for key, values in layer.attrs.items()}
    result = Value(layer.op, operands, layer.qparams, **attrs)
    if layer is not node:
        result = Value("RESCALE", [result], node.qparams, **node.attrs)
    return build.transpose(result, _SIDEWAYS)


def _window_size(layer: Value) -> tuple[int, ...]:
    """As the NPU gets it: Vela makes dense kernels of those with a larger dilation than the NPU has."""
    if layer.op in _POOLS:
        return tuple(layer.attrs["kernel"])
    weight = layer.inputs[1].shape
    taps = weight[:2] if layer.op == "DEPTHWISE_CONV2D" else weight[1:3]
    dilation = layer.attrs.get("dilation", (1, 1))
    return tuple(
        count if step > MAX_DILATION else (count - 1) * step + 1 for count, step in zip(taps, dilation, strict=True)
    )

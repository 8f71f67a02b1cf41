"""Arithmetic on two tensors."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from armc.backends.cortex_m import wide
from armc.backends.cortex_m.kernels import NO_CLAMP, Kernels, Quantized, multiplier_of, result, substitutes
from armc.backends.cortex_m.movement import expanded
from armc.backends.cortex_m.tables import negated, requantize
from armc.codegen import layers
from armc.codegen.rescaling import quick_addition
from armc.core.errors import Refusal
from armc.ir.graph import Node
from armc.kernels import Kernel, elementwise
from armc.ops.arithmetic import Add, Div, Maximum, Minimum, Mul, Sub
from armc.schedule import Tensor


def _broadcasting(
    k: Kernels, node: Node, x: Quantized, y: Quantized, kernel: Callable[[Tensor, Tensor, Tensor], Kernel]
) -> Quantized:
    """Add and mul broadcast a row of channels themselves, if the tensors say that they are channels-last."""
    channels, sizes = node.shape[-1] if node.shape else 1, sorted(each.tensor.size for each in (x, y))
    by_channel = sizes == [channels, node.size] and 1 < channels < node.size and x.shape[-1] == y.shape[-1]
    out = result(node.shape)
    if not by_channel:
        x, y = expanded(k, x, node.shape), expanded(k, y, node.shape)
        return k.call(kernel(x.tensor, y.tensor, out), node.qparams)

    def channels_last(tensor: Tensor) -> Tensor:
        return replace(tensor, shape=(1, channels, tensor.size // channels, 1), name="", dim_order=(0, 2, 3, 1))

    k.call(kernel(channels_last(x.tensor), channels_last(y.tensor), channels_last(out)), node.qparams)
    return Quantized(out, node.qparams)


def _whole_and_row(k: Kernels, node: Node, x: Quantized, y: Quantized) -> tuple[Quantized, Quantized]:
    """The second operand is expanded only if it is not the last axes of the result."""
    last_axes = tuple(itertools.dropwhile(lambda length: length == 1, y.shape))
    is_row = node.shape[len(node.shape) - len(last_axes) :] == last_axes
    return expanded(k, x, node.shape), y if is_row else expanded(k, y, node.shape)


def _rescales_of_a_sum(x_scale: float, y_scale: float, out_scale: float) -> list[tuple[int, int]]:
    """A multiplier and a shift for each operand, and for their sum."""
    quick = quick_addition(x_scale / out_scale, y_scale / out_scale)
    if quick:
        return [(multiplier, 0) for multiplier in quick]
    unit, headroom = 2 * max(x_scale, y_scale), 2**layers.Add.HEADROOM_BITS
    of_the_sum = multiplier_of(unit / headroom / out_scale, 255 * headroom)
    return [multiplier_of(x_scale / unit), multiplier_of(y_scale / unit), of_the_sum]


@substitutes(Add, Sub, kernel="quantized_add", serves="add, sub")
def _add(k: Kernels, node: Node, x: Quantized, y: Quantized) -> Quantized:
    if wide.is_wide(x, y, node.qparams):
        signs = (1, -1 if isinstance(node.op, Sub) else 1)
        if x.tensor.size < y.tensor.size:
            x, y, signs = y, x, (signs[1], signs[0])
        return wide.add(k, *_whole_and_row(k, node, x, y), signs, node.qparams)
    if isinstance(node.op, Sub):
        y = negated(k, y)
    x_rescale, y_rescale, rescale = _rescales_of_a_sum(x.qparams.scale, y.qparams.scale, node.qparams.scale)
    from_x, from_y = (x.qparams.zero_point, *x_rescale), (y.qparams.zero_point, *y_rescale)

    def kernel(left: Tensor, right: Tensor, out: Tensor) -> Kernel:
        return elementwise.Add(left, *from_x, right, *from_y, node.qparams.zero_point, *rescale, *NO_CLAMP, out)

    return _broadcasting(k, node, x, y, kernel)


@substitutes(Mul, kernel="quantized_mul", serves="mul")
def _mul(k: Kernels, node: Node, x: Quantized, y: Quantized) -> Quantized:
    if wide.is_wide(x, y, node.qparams):
        x, y = sorted((x, y), key=lambda operand: -operand.tensor.size)
        return wide.multiply(k, *_whole_and_row(k, node, x, y), node.op.factor, node.qparams)
    rescale = k.rescale(x.qparams.scale * y.qparams.scale * node.op.factor / node.qparams.scale, 255**2)
    x_zero, y_zero = x.qparams.zero_point, y.qparams.zero_point

    def kernel(left: Tensor, right: Tensor, out: Tensor) -> Kernel:
        return elementwise.Multiply(left, x_zero, right, y_zero, node.qparams.zero_point, *rescale, out)

    return _broadcasting(k, node, x, y, kernel)


@substitutes(Div, kernel="quantized_div", serves="div")
def _div(k: Kernels, node: Node, x: Quantized, y: Quantized) -> Quantized:
    if wide.is_wide(x, y, node.qparams):
        raise Refusal("the integer kernel divides int8, and not int16")
    x, y = (expanded(k, each, node.shape) for each in (x, y))
    kernel = elementwise.Divide(
        x=x.tensor,
        x_zero_point=x.qparams.zero_point,
        y=y.tensor,
        y_zero_point=y.qparams.zero_point,
        zero_point=node.qparams.zero_point,
        factor=x.qparams.scale / y.qparams.scale / node.qparams.scale,
        out=result(node.shape),
    )
    return k.call(kernel, node.qparams)


@substitutes(Maximum, Minimum, kernel="maximum, minimum", serves="maximum, minimum")
def _extreme(k: Kernels, node: Node, *operands: Quantized) -> Quantized:
    x, y = (expanded(k, requantize(k, each, node.qparams), node.shape).view(1, 1, 1, -1) for each in operands)
    if wide.is_wide(node.qparams):
        name = "aten::minimum.out" if isinstance(node.op, Minimum) else "aten::maximum.out"
        return k.move(name, [x.tensor, y.tensor], x.shape, node.qparams)
    kernel = elementwise.Minimum if isinstance(node.op, Minimum) else elementwise.Maximum
    return k.call(kernel(x.tensor, y.tensor, result(x.shape)), node.qparams)

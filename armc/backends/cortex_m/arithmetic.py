"""Arithmetic on two tensors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from armc.backends.cortex_m.kernels import NO_CLAMP, Kernels, Quantized, multiplier_of, substitutes
from armc.backends.cortex_m.movement import expanded
from armc.backends.cortex_m.tables import negated, requantize
from armc.ir.graph import Node
from armc.ops.arithmetic import Add, Div, Maximum, Minimum, Mul, Sub
from armc.pte.program import Tensor

_ADD_HEADROOM_BITS = 20


def _broadcasting(
    k: Kernels,
    name: str,
    node: Node,
    x: Quantized,
    y: Quantized,
    arguments: Callable[[Quantized, Quantized], list[Any]],
) -> Quantized:
    """Add and mul broadcast a row of channels themselves, if the tensors say that they are channels-last."""
    channels, sizes = node.shape[-1:] or (1,), sorted(each.tensor.nbytes for each in (x, y))
    by_channel = sizes == [channels[0], node.size] and 1 < channels[0] < node.size and x.shape[-1] == y.shape[-1]
    if not by_channel:
        return k.call(name, arguments(expanded(k, x, node.shape), expanded(k, y, node.shape)), node.shape, node.qparams)

    def nchw(tensor: Tensor) -> Tensor:
        return Tensor("int8", (1, channels[0], tensor.nbytes // channels[0], 1), tensor.storage, dim_order=(0, 2, 3, 1))

    result = Tensor("int8", node.shape)
    k.call(name, arguments(*(replace(each, tensor=nchw(each.tensor)) for each in (x, y))), node.shape, node.qparams)
    k.emitter.method.instructions[-1].args[-2:] = [nchw(result)] * 2
    return Quantized(result, node.qparams)


@substitutes(Add, Sub, kernel="quantized_add", serves="add, sub")
def _add(k: Kernels, node: Node, x: Quantized, y: Quantized) -> Quantized:
    if isinstance(node.op, Sub):
        y = negated(k, y)
    unit = 2 * max(x.qparams.scale, y.qparams.scale)
    rescale = multiplier_of(unit / 2**_ADD_HEADROOM_BITS / node.qparams.scale, 255 << _ADD_HEADROOM_BITS)
    out = [node.qparams.zero_point, *rescale, *NO_CLAMP]

    def operand(x: Quantized) -> list[Any]:
        return [x, x.qparams.zero_point, *multiplier_of(x.qparams.scale / unit)]

    return _broadcasting(k, "quantized_add", node, x, y, lambda x, y: [*operand(x), *operand(y), *out])


@substitutes(Mul, kernel="quantized_mul", serves="mul")
def _mul(k: Kernels, node: Node, x: Quantized, y: Quantized) -> Quantized:
    factor = x.qparams.scale * y.qparams.scale * node.op.factor / node.qparams.scale
    out = [node.qparams.zero_point, *multiplier_of(factor, 255**2)]
    return _broadcasting(
        k, "quantized_mul", node, x, y, lambda x, y: [x, x.qparams.zero_point, y, y.qparams.zero_point, *out]
    )


@substitutes(Div, kernel="quantized_div", serves="div")
def _div(k: Kernels, node: Node, x: Quantized, y: Quantized) -> Quantized:
    x, y = (expanded(k, each, node.shape) for each in (x, y))
    factor = x.qparams.scale / y.qparams.scale / node.qparams.scale
    return k.call(
        "quantized_div",
        [x, x.qparams.zero_point, y, y.qparams.zero_point, node.qparams.zero_point, factor],
        node.shape,
        node.qparams,
    )


@substitutes(Maximum, Minimum, kernel="maximum, minimum", serves="maximum, minimum")
def _extreme(k: Kernels, node: Node, *operands: Quantized) -> Quantized:
    flat = [expanded(k, requantize(k, x, node.qparams), node.shape).view(1, 1, 1, -1) for x in operands]
    return k.call(node.op.tosa.lower(), flat, flat[0].shape, node.qparams)

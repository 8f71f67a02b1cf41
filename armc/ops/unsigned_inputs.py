"""TOSA's layers take no uint8, and a pass that changes the sign of a camera's picture costs as much as a layer.

Vela leaves that pass out for a layer whose operand has no zero point.
"""

import math
from dataclasses import replace

import numpy as np

from armc.core.qparams import INT8, QParams
from armc.ir.graph import Lowering
from armc.ops.kernels import ConvParams, convolve
from armc.tosa import build
from armc.tosa.autotuner import Form
from armc.tosa.dialect import Value


def layer_of_unsigned(
    ctx: Lowering, unsigned: Value, signed: Value, kernel: ConvParams, layer: Form, pads: bool
) -> Value:
    """`layer` takes an operand and a kernel, and `signed` is the operand as the layer would get it."""

    def after_a_rescale(x: Value) -> Value:
        return layer(build.reshape(build.rescale(x, 1, INT8), signed.shape, signed.qparams), kernel)

    def with_no_zero_point(x: Value) -> Value:
        sums = kernel.weight.reshape(len(kernel.weight), -1).sum(1, np.int64)
        bias = kernel.bias - sums * kernel.scales * signed.qparams.zero_point * signed.qparams.scale
        codes = build.reshape(build.rescale(x, 1, INT8), signed.shape, replace(signed.qparams, zero_point=0))
        return layer(codes, replace(kernel, bias=bias))

    def after_a_copy(x: Value) -> Value:
        depth = math.gcd(x.size, 16)
        rows = build.reshape(build.rescale(x, 1, INT8), (1, math.gcd(x.size // depth, 64), -1, depth))
        copy = convolve(rows, ConvParams.exact(np.ones((depth, 1, 1, 1)), 1.0, INT8, groups=depth))
        return layer(build.reshape(copy, signed.shape, signed.qparams), kernel)

    def widened(x: Value) -> Value:
        wide = QParams("int16", signed.qparams.scale)
        codes = Value("RESCALE", [build.relabel(x, QParams("uint8"))], wide, factors=np.ones(1))
        return layer(build.reshape(codes, signed.shape), kernel)

    forms: dict[str, Form] = {"sign changed": after_a_rescale, "sign changed by a depthwise convolution": after_a_copy}
    if not pads:  # padding would need the zero point
        forms["unsigned input read as it is"] = with_no_zero_point
    # Vela makes an 8-bit layer of this, but crashes on it for the U85.
    if signed.qparams.zero_point == -128 and ctx.target.npu and ctx.target.npu.family != "EthosU85":
        forms["unsigned input read as it is, for 16 bits"] = widened
    return ctx.choose(forms, unsigned)

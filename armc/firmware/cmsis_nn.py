"""ExecuTorch's `cortex_m::` kernels as direct calls to CMSIS-NN, or as loops where that library has none."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from armc.c.code import Code, Inexpressible
from armc.c.syntax import as_float32
from armc.kernels.portable import portable as kernel
from armc.schedule import Tensor

_NO_CLAMP = {"min": -128, "max": 127}
_ADD_LEFT_SHIFT = 20
_EXACT_SOFTMAX_LENGTH = 511  # a longer row may shift by 32 bits, which each family of cores does in its own way

_LOOK_UP = """\
static void look_up(int8_t *out, const int8_t *in, int32_t count, const int8_t *table)
{
    for (int32_t i = 0; i < count; i++)
        out[i] = table[in[i] + 128];
}"""

_DIVIDE = """\
/* Rounds ties away from zero. A division by zero gives zero. */
static void divide(int8_t *out, const int8_t *x, const int8_t *y, int32_t count, int32_t x_zero, int32_t y_zero,
    int32_t out_zero, float factor)
{
    for (int32_t i = 0; i < count; i++) {
        float steps = y[i] == y_zero ? 0.0f : (float)(x[i] - x_zero) / (float)(y[i] - y_zero) * factor;
        int32_t halves = (int32_t)(2.0f * (steps < -256.0f ? -256.0f : steps > 256.0f ? 256.0f : steps));
        int32_t code = halves - halves / 2 + out_zero;
        out[i] = (int8_t)(code < -128 ? -128 : code > 127 ? 127 : code);
    }
}"""


def _call(c: Code, function: str, *args: object) -> None:
    c.uses_cmsis_nn = True
    c.checked("KERNEL", function, *args)


def _codes(c: Code, tensor: Tensor, role: str = "constant") -> str:
    if tensor.dtype != "int8":
        raise Inexpressible(f"it takes {tensor.dtype}")
    return c.pointer("int8_t", tensor, role)


def _dims(c: Code, name: str, shape: Sequence[int]) -> str:
    return c.struct("cmsis_nn_dims", name, **dict(zip("nhwc", (*[1] * (4 - len(shape)), *shape), strict=True)))


def _context(c: Code, buffer: Tensor | None, role: str = "constant") -> str:
    return c.struct(
        "cmsis_nn_context", "context", buf=c.pointer("void", buffer, role), size=buffer.nbytes if buffer else 0
    )


def _tile(pair: Sequence[int]) -> dict[str, int]:
    return {"w": pair[1], "h": pair[0]}


def _convolve(
    c: Code, function: str, kind: str, x: Tensor, weights: Tensor, bias: Tensor | None, rest: Sequence[Any], **more: int
) -> None:
    stride, padding, dilation, in_offset, out_offset, multipliers, shifts, low, high, scratch, out = rest
    geometry = {"stride": _tile(stride), "padding": _tile(padding), "dilation": _tile(dilation)}
    offsets = {"input_offset": in_offset, "output_offset": out_offset}
    rescale = {
        "multiplier": c.pointer("int32_t", multipliers, "multipliers"),
        "shift": c.pointer("int32_t", shifts, "shifts"),
    }
    _call(
        c,
        function,
        _context(c, scratch),
        c.struct(kind, "params", **offsets, **more, **geometry, activation={"min": low, "max": high}),
        c.struct("cmsis_nn_per_channel_quant_params", "rescale", **rescale),
        *(_dims(c, "input", x.shape), _codes(c, x)),
        *(_dims(c, "filter", weights.shape), _codes(c, weights, "weights")),
        *(_dims(c, "bias", out.shape[-1:]), c.pointer("int32_t", bias, "bias")),
        *(_dims(c, "output", out.shape), _codes(c, out)),
    )


@kernel("cortex_m::quantized_conv2d_nhwc.out")
def _convolution(c: Code, x: Tensor, weights: Tensor, bias: Tensor | None, *rest: Any) -> None:
    _convolve(c, "arm_convolve_wrapper_s8", "cmsis_nn_conv_params", x, weights, bias, rest)


@kernel("cortex_m::quantized_depthwise_conv2d_nhwc.out")
def _depthwise(c: Code, x: Tensor, weights: Tensor, bias: Tensor | None, *rest: Any) -> None:
    function, others = "arm_depthwise_conv_wrapper_s8", [*rest[:3], *rest[4:]]
    _convolve(c, function, "cmsis_nn_dw_conv_params", x, weights, bias, others, ch_mult=rest[3])


def _offsets(x_offset: int, y_offset: int, out_offset: int) -> dict[str, int]:
    return {"input_offset": x_offset, "filter_offset": y_offset, "output_offset": out_offset}


def _rescale(c: Code, multiplier: int, shift: int) -> str:
    return c.struct("cmsis_nn_per_tensor_quant_params", "rescale", multiplier=multiplier, shift=shift)


@kernel("cortex_m::quantized_linear.out")
def _linear(c: Code, x: Tensor, weights: Tensor, bias: Tensor | None, sums: Tensor | None, *rest: Any) -> None:
    *offsets, multipliers, shifts, high, low, out = rest
    rows, depth, width = math.prod(x.shape[:-1]), x.shape[-1], out.shape[-1]
    _call(
        c,
        "arm_fully_connected_s8",
        _context(c, sums, "sums"),
        c.struct("cmsis_nn_fc_params", "params", **_offsets(*offsets), activation={"min": low, "max": high}),
        _rescale(c, multipliers[0], shifts[0]),
        *(_dims(c, "input", (rows, 1, 1, depth)), _codes(c, x)),
        *(_dims(c, "filter", (depth, 1, 1, width)), _codes(c, weights, "weights")),
        *(_dims(c, "bias", [width]), c.pointer("int32_t", bias, "bias")),
        *(_dims(c, "output", (rows, 1, 1, width)), _codes(c, out)),
    )


@kernel("cortex_m::quantized_batch_matmul.out")
def _matmul(c: Code, x: Tensor, x_offset: int, y: Tensor, y_offset: int, *rest: Any) -> None:
    out_offset, multiplier, shift, scratch, out = rest
    offsets = {**_offsets(x_offset, y_offset, out_offset), "activation": _NO_CLAMP}
    _call(
        c,
        "arm_batch_matmul_s8",
        _context(c, scratch),
        c.struct("cmsis_nn_bmm_params", "params", fc_params=offsets),
        _rescale(c, multiplier, shift),
        *(_dims(c, "left", x.shape), _codes(c, x)),
        *(_dims(c, "right", y.shape), _codes(c, y)),
        *(_dims(c, "output", out.shape), _codes(c, out)),
    )


def _pool(
    c: Code, function: str, x: Tensor, window: Sequence[Any], clamp: dict[str, int], scratch: Tensor | None, out: Tensor
) -> None:
    taps, stride, padding = window
    _call(
        c,
        function,
        _context(c, scratch),
        c.struct("cmsis_nn_pool_params", "params", stride=_tile(stride), padding=_tile(padding), activation=clamp),
        *(_dims(c, "input", x.shape), _codes(c, x)),
        _dims(c, "window", (*taps, 1)),
        *(_dims(c, "output", out.shape), _codes(c, out)),
    )


@kernel("cortex_m::quantized_max_pool2d_nhwc.out")
def _max_pool(c: Code, x: Tensor, *rest: Any) -> None:
    *_, low, high, out = rest
    _pool(c, "arm_max_pool_s8", x, rest[:3], {"min": low, "max": high}, None, out)


@kernel("cortex_m::quantized_avg_pool2d_nhwc.out")
def _average_pool(c: Code, x: Tensor, *rest: Any) -> None:
    _pool(c, "arm_avgpool_s8", x, rest[:3], _NO_CLAMP, *rest[-2:])


def _by_rows(c: Code, x: Tensor, y: Tensor, out: Tensor, write: Callable[[str, str, str, int], None]) -> None:
    """The smaller operand, if there is one, is a row of channels that serves every row of the other."""
    row = min(x.nbytes, y.nbytes)
    if row == out.nbytes:
        return write(_codes(c, x), _codes(c, y), _codes(c, out), row)
    before = c.take_lines()
    x_row, y_row, out_row = (_codes(c, each) + " + at" * (each.nbytes > row) for each in (x, y, out))
    write(x_row, y_row, out_row, row)
    body = [f"    {line}" for line in c.take_lines()]
    c.add(*before, f"for (int32_t at = 0; at < {out.nbytes}; at += {row}) {{", *body, "}")


@kernel("cortex_m::quantized_add.out")
def _add(c: Code, *args: Any) -> None:
    (x, x_zero, *x_rescale), (y, y_zero, *y_rescale), (*to_output, out) = args[:4], args[4:8], args[8:]
    inputs = [-x_zero, *x_rescale, -y_zero, *y_rescale, _ADD_LEFT_SHIFT]
    _by_rows(c, x, y, out, lambda x, y, out, n: _call(c, "arm_elementwise_add_s8", x, y, *inputs, out, *to_output, n))


@kernel("cortex_m::quantized_mul.out")
def _multiply(c: Code, x: Tensor, x_zero: int, y: Tensor, y_zero: int, *rest: Any) -> None:
    inputs, to_output = [-x_zero, -y_zero], [*rest[:-1], *_NO_CLAMP.values()]
    _by_rows(
        c, x, y, rest[-1], lambda x, y, out, n: _call(c, "arm_elementwise_mul_s8", x, y, *inputs, out, *to_output, n)
    )


@kernel("cortex_m::quantized_div.out")
def _divide(c: Code, x: Tensor, x_zero: int, y: Tensor, y_zero: int, out_zero: int, factor: float, out: Tensor) -> None:
    c.helper(_DIVIDE)
    operands = (_codes(c, each) for each in (out, x, y))
    c.call("divide", *operands, out.nbytes, x_zero, y_zero, out_zero, as_float32(factor))


def _extreme(c: Code, function: str, *tensors: Tensor) -> None:
    named = zip(("left", "right", "output"), tensors, strict=True)
    _call(c, function, "NULL", *(arg for name, each in named for arg in (_codes(c, each), _dims(c, name, each.shape))))


@kernel("cortex_m::maximum.out")
def _maximum(c: Code, *tensors: Tensor) -> None:
    _extreme(c, "arm_maximum_s8", *tensors)


@kernel("cortex_m::minimum.out")
def _minimum(c: Code, *tensors: Tensor) -> None:
    _extreme(c, "arm_minimum_s8", *tensors)


@kernel("cortex_m::quantized_activation.out")
def _activation(c: Code, x: Tensor, table: Tensor, out: Tensor) -> None:
    c.helper(_LOOK_UP)
    c.call("look_up", _codes(c, out), _codes(c, x), out.nbytes, _codes(c, table, "table"))


@kernel("cortex_m::softmax.out")
def _softmax(c: Code, x: Tensor, *rest: Any) -> None:
    *_, multiplier, shift, least_difference, out = rest
    length = x.shape[-1]
    c.uses_cmsis_nn = True
    c.is_exact &= length <= _EXACT_SOFTMAX_LENGTH
    c.call(
        "arm_softmax_s8", _codes(c, x), x.nbytes // length, length, multiplier, shift, least_difference, _codes(c, out)
    )

"""The path that a Cortex-M kernel takes for a call, and how often each of its loops turns."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from armc.pte.program import Instruction, Tensor

Turns = Sequence[int]
Loops = tuple[str, Turns]
_COUNTERS: dict[str, Callable[..., Loops]] = {}


def loops_of(call: Instruction, family: str) -> Loops | None:
    counter = _COUNTERS.get((call.kernel or "").partition(".")[0])
    return counter(family, *call.args) if counter else None


def _counts(*kernels: str) -> Callable[[Callable[..., Loops]], Callable[..., Loops]]:
    """A counter takes the core family, and then the kernel's own arguments."""

    def register(counter: Callable[..., Loops]) -> Callable[..., Loops]:
        _COUNTERS.update({name if "::" in name else f"cortex_m::{name}": counter for name in kernels})
        return counter

    return register


def _loop(count: int, *unrolled: int) -> Turns:
    """Once for its start, and then the turns of each unrolled body and of the tail."""
    turns = [1]
    for width in unrolled:
        whole, count = divmod(count, width)
        turns.append(whole)
    return [*turns, count]


def _vectors(count: int, lanes: int) -> Turns:
    return _loop(-(-count // lanes))


def _nest(*loops: Turns) -> Turns:
    return [math.prod(turns) for turns in itertools.product(*loops)]


def _bytes(family: str, count: int) -> Turns:
    return _vectors(count, 16) if family == "MVE" else _loop(count, 4)


def _memcpy(count: int) -> Turns:
    """Rows of other lengths lose their alignment."""
    return [*_loop(0 if count % 4 else count, 64, 16, 4)[:-1], count if count % 4 else 0, min(count % 4, 1)]


def _copy(family: str, count: int) -> Turns:
    """CMSIS-NN has its own for Helium."""
    return _vectors(count, 16) if family == "MVE" else _memcpy(count)


def _size(x: Tensor, start: int = 0, stop: int | None = None) -> int:
    return math.prod(x.shape[start:stop])


def _taps_inside(x: Tensor, out: Tensor, taps: Turns, stride: Turns, pad: Turns, dilation: Turns = (1, 1)) -> int:
    """Over all windows, those that read no padding."""
    total = x.shape[0]
    for axis in (0, 1):
        first_end, step = (taps[axis] - 1) * dilation[axis] + 1 - pad[axis], stride[axis]
        overhangs = pad[axis], first_end + (out.shape[1 + axis] - 1) * step - x.shape[1 + axis]
        outside = sum(max(each, 0) * (each + step) / (2 * step * dilation[axis]) for each in overhangs)
        total *= max(round(out.shape[1 + axis] * taps[axis] - outside), out.shape[1 + axis])
    return total


@_counts("quantize_per_tensor")
def _quantize(family: str, x: Tensor, *args: Any) -> Loops:
    return f"quantize to {args[-1].dtype}", _loop(_size(x), 16, 8)


@_counts("dequantize_per_tensor")
def _dequantize(family: str, x: Tensor, *_: Any) -> Loops:
    return f"dequantize from {x.dtype}", _loop(_size(x), 16, 8)


@_counts("quantized_activation")
def _table(family: str, x: Tensor, *_: Any) -> Loops:
    return "table", _loop(_size(x), 16, 4)


def _elementwise(family: str, x: Tensor, y: Tensor) -> Turns:
    """The smaller operand may be one row of channels."""
    row, whole = sorted((_size(x), _size(y)))
    return [1, *_nest([whole // row], _vectors(row, 4) if family == "MVE" else _loop(row, 4))]


@_counts("quantized_add")
def _add(family: str, x: Tensor, *args: Any) -> Loops:
    return "add", _elementwise(family, x, args[3])


@_counts("quantized_mul")
def _mul(family: str, x: Tensor, _zero: int, y: Tensor, *_: Any) -> Loops:
    return "multiply", _elementwise(family, x, y)


@_counts("quantized_div")
def _div(family: str, x: Tensor, *_: Any) -> Loops:
    return "divide", _loop(_size(x))


@_counts("maximum", "minimum")
def _extreme(family: str, x: Tensor, *_: Any) -> Loops:
    return "extreme", _bytes(family, _size(x))


@_counts("softmax")
def _softmax(family: str, x: Tensor, *_: Any) -> Loops:
    return "softmax", _nest(_loop(_size(x, 0, -1)), _loop(x.shape[-1]))


@_counts("transpose")
def _transpose(family: str, x: Tensor, perm: list[int], *_: Any) -> Loops:
    if perm == [1, 0] or (family == "MVE" and perm == [0, 1, 3, 2]):
        rows, columns = x.shape[-2:]
        inner = _nest(_loop(columns), _vectors(rows, 8)) if family == "MVE" else _nest(_loop(rows), _loop(columns))
        return "matrix transpose", _nest(_loop(_size(x, 0, -2)), inner)
    return "transpose", [1, *(_size(x, 0, stop) for stop in (-3, -2, -1, None))]


@_counts("aten::permute_copy")
def _permute(family: str, x: Tensor, *_: Any) -> Loops:
    return "permute", _nest(_loop(_size(x)), _loop(len(x.shape)))


@_counts("pad")
def _pad(family: str, x: Tensor, *args: Any) -> Loops:
    rows = _size(x, 0, 1)
    kept, added = _size(x, 1), _size(args[-1], 1) - _size(x, 1)
    return "pad", _nest(_loop(rows), [*_copy(family, kept), added, kept if added % 4 else 0])


@_counts("aten::cat")
def _cat(family: str, parts: list[Tensor], axis: int, out: Tensor, *_: Any) -> Loops:
    rows = _size(out, 0, axis)
    copies = [sum(turns) for turns in zip(*(_memcpy(part.nbytes // rows) for part in parts), strict=True)]
    return "cat", [1, len(parts), len(parts) * len(out.shape), *_nest([rows], copies)]


@_counts("aten::slice_copy")
def _slice(family: str, x: Tensor, axis: int, _start: Any, _stop: Any, step: int, out: Tensor, *_: Any) -> Loops:
    rows = _size(out, 0, axis) * (out.shape[axis] if step > 1 else 1)
    return "slice", [*_loop(len(x.shape)), *_nest([rows], _memcpy(out.nbytes // rows))]


@_counts("aten::expand_copy")
def _expand(family: str, x: Tensor, *args: Any) -> Loops:
    row, rank = x.nbytes // _size(x, 0, -1), len(x.shape)
    copies = _nest([args[-1].nbytes // row], [rank, *_memcpy(row)])
    return "expand", [*_nest(_loop(_size(x, 0, -1)), _loop(rank)), *copies]


@_counts("aten::copy_", "dim_order_ops::_clone_dim_order")
def _clone(family: str, x: Tensor, *_: Any) -> Loops:
    return "copy", _loop(x.nbytes, 64, 4)


def _products(family: str, rows: int, outputs: int, depth: int) -> Turns:
    """Of several rows at once with a matrix of weights."""
    if family == "MVE":
        return _nest(_loop(rows, 4), _loop(outputs), _vectors(depth, 16))
    return _nest(_loop(rows, 2), _loop(outputs, 2), _loop(depth, 16, 4) if family == "DSP" else _loop(depth))


def _row_products(family: str, rows: int, outputs: int, depth: int) -> Turns:
    return _nest(_loop(rows), _loop(outputs, 2 if family == "DSP" else 3), _bytes(family, depth))


@_counts("quantized_linear")
def _linear(family: str, x: Tensor, weight: Tensor, *_: Any) -> Loops:
    return "linear", _row_products(family, _size(x, 0, -1), weight.shape[0], x.shape[-1])


@_counts("quantized_batch_matmul")
def _matmul(family: str, x: Tensor, _offset: int, y: Tensor, y_offset: int, *_: Any) -> Loops:
    (batch, rows, depth), outputs = x.shape, y.shape[1]
    path = "matmul with an offset" if y_offset else "matmul"
    return path, [1, batch * outputs * depth, *_nest([batch], _row_products(family, rows, outputs, depth))]


@_counts("quantized_conv2d_nhwc")
def _conv(
    family: str, x: Tensor, weight: Tensor, _bias: Any, stride: Turns, pad: Turns, dilation: Turns, *args: Any
) -> Loops:
    out, (outputs, *taps, channels) = args[-1], weight.shape
    groups, depth, pixels = x.shape[3] // channels, _size(weight, 1), _size(out, 0, 3)
    is_pointwise = taps == [1, 1] and not any(pad)
    is_row = family == "MVE" and x.shape[1] == taps[0] == dilation[1] == 1 and stride[1] * channels % 4 == 0
    if groups == 1 and (is_pointwise or is_row):  # these read their input where it lies
        rows = pixels if is_pointwise and list(stride) == [1, 1] else out.shape[2]
        return "direct convolution", [1, *_nest([pixels // rows], _products(family, rows, outputs, depth))]
    inside = _taps_inside(x, out, taps, stride, pad, dilation)
    gathering = [pixels * taps[0], *_nest([inside, pixels * math.prod(taps) - inside], _copy(family, channels))]
    products = _nest([out.shape[0]], _products(family, _size(out, 1, 3), outputs // groups, depth))
    return "convolution", [1, *_nest([groups], [*gathering, *products])]


@_counts("quantized_depthwise_conv2d_nhwc")
def _depthwise(
    family: str, x: Tensor, weight: Tensor, _bias: Any, stride: Turns, pad: Turns, dilation: Turns, *args: Any
) -> Loops:
    multiplier, out, (_, *taps, channels) = args[0], args[-1], weight.shape
    pixels, inside = _size(out, 0, 3), _taps_inside(x, out, taps, stride, pad, dilation)
    reads = [1, pixels, pixels * taps[0], inside, pixels * math.prod(taps) - inside]
    if max(dilation) == 1 and multiplier % 4 == 0:
        return "depthwise by fours", _nest(reads, [*_loop(channels), x.shape[3]])
    if max(dilation) == 1 == multiplier:
        if family == "MVE":
            blocks = [-(-channels // lanes) for lanes in (124, 16, 4)]
            return "depthwise", [1, *_nest([*reads, pixels % 4, pixels % 4 * math.prod(taps)], blocks)]
        if taps == [3, 3] and max(pad) <= 1:
            return "depthwise 3x3", _nest(reads, _loop(channels, 4))
        if family == "DSP":
            return "depthwise", _nest(reads, _loop(channels, 4))
    dilated = pixels * sum(step > 1 for step in dilation)
    return "general depthwise", _nest([*reads, dilated], [*_loop(channels), x.shape[3]])


def _pool(family: str, x: Tensor, taps: Turns, stride: Turns, pad: Turns, *args: Any) -> Turns:
    pixels, inside = _size(args[-1], 0, 3), _taps_inside(x, args[-1], taps, stride, pad)
    reads = [1, pixels, pixels * taps[0], inside - pixels, pixels * math.prod(taps) - inside]
    return _nest(reads, _bytes(family, x.shape[3]))


@_counts("quantized_max_pool2d_nhwc")
def _max_pool(*args: Any) -> Loops:
    return "max pool", _pool(*args)


@_counts("quantized_avg_pool2d_nhwc")
def _avg_pool(*args: Any) -> Loops:
    return "average pool", _pool(*args)

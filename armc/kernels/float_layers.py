"""The portable kernels of layers that stay in float: products of matrices, convolutions and distances."""

import math

from armc.c.arrays import Array, converted, loops, number, operand, require_floats, result, use_math
from armc.c.code import Code
from armc.kernels.portable import portable
from armc.schedule import Tensor


@portable("aten::mm.out", "aten::bmm.out")
def _matrix_product(c: Code, x: Tensor, y: Tensor, out: Tensor, finished: str = "total") -> None:
    *_, rows, depth = x.shape
    batch, columns = math.prod(x.shape[:-2]), y.shape[-1]
    left, right = operand(c, "x", x, (batch, rows, depth)), operand(c, "y", y, (batch, depth, columns))
    target = result(c, "out", out, (batch, rows, columns))
    kind = "float" if out.dtype == "float32" else "uint64_t"
    c.is_exact &= out.dtype != "float32"
    with loops(c, {"n": batch, "i": rows, "j": columns}):
        c.add(f"{kind} total = 0;")
        with loops(c, {"k": depth}):
            c.add(f"total += ({kind}){left['n', 'i', 'k']} * ({kind}){right['n', 'k', 'j']};")
        c.add(f"{target['n', 'i', 'j']} = {converted(finished, out.dtype)};")


@portable("aten::addmm.out")
def _linear(c: Code, bias: Tensor, x: Tensor, y: Tensor, beta: float, alpha: float, out: Tensor) -> None:
    rows, columns = (1, 1, *bias.shape)[-2:]
    offset = operand(c, "bias", bias, (rows, columns))["i" if rows > 1 else "0", "j" if columns > 1 else "0"]
    _matrix_product(c, x, y, out, f"{number(c, alpha, out.dtype)} * total + {number(c, beta, out.dtype)} * {offset}")


@portable("aten::convolution.out")
def _convolution(
    c: Code,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    is_transposed: bool,
    _: list[int],
    groups: int,
    out: Tensor,
) -> None:
    """Over any number of axes. Each result gathers its taps, if it is transposed too."""
    require_floats(x, weights, bias, out)
    c.is_exact = False
    source, kernel, target = operand(c, "x", x), operand(c, "weights", weights), result(c, "out", out)
    start = operand(c, "bias", bias)["o"] if bias else "0.0f"
    inputs, outputs, axes = x.shape[1] // groups, out.shape[1] // groups, range(len(x.shape) - 2)
    places = {f"p{axis}": out.shape[2 + axis] for axis in axes}
    taps = {f"t{axis}": weights.shape[2 + axis] for axis in axes}
    channel = f"o / {outputs} * {inputs} + i"
    weight = kernel[(channel, f"o % {outputs}", *taps) if is_transposed else ("o", "i", *taps)]
    with loops(c, {"n": x.shape[0], "o": out.shape[1], **places}):
        c.add(f"float total = {start};")
        with loops(c, taps):
            for axis in axes:
                step, pad, gap = (each[axis % len(each)] for each in (stride, padding, dilation))
                if is_transposed:
                    c.add(f"int32_t at{axis} = p{axis} + {pad} - t{axis} * {gap};")
                    c.add(f"at{axis} = at{axis} % {step} ? -1 : at{axis} / {step};")
                else:
                    c.add(f"int32_t at{axis} = p{axis} * {step} - {pad} + t{axis} * {gap};")
                c.add(f"if (at{axis} < 0 || at{axis} >= {x.shape[2 + axis]})", "    continue;")
            with loops(c, {"i": inputs}):
                c.add(f"total += {source['n', channel, *(f'at{axis}' for axis in axes)]} * {weight};")
        c.add(f"{target['n', 'o', *places]} = total;")


@portable("aten::_cdist_forward.out")
def _distances(c: Code, x: Tensor, y: Tensor, power: float, _: int | None, out: Tensor) -> None:
    require_floats(x, y)
    batches = {f"n{axis}": length for axis, length in enumerate(out.shape[:-2])}

    def element(array: Array, tensor: Tensor, row: str) -> str:
        own = list(batches)[len(out.shape) - len(tensor.shape) :]
        counters = [counter if length > 1 else "0" for counter, length in zip(own, tensor.shape, strict=False)]
        return array[*counters, row, "k"]

    difference = f"{element(operand(c, 'x', x), x, 'i')} - {element(operand(c, 'y', y), y, 'j')}"
    target = result(c, "out", out)
    with loops(c, {**batches, "i": out.shape[-2], "j": out.shape[-1]}):
        _norm(c, difference, x.shape[-1], power, target[*batches, "i", "j"])


@portable("aten::_pdist_forward.out")
def _pairwise_distances(c: Code, x: Tensor, power: float, out: Tensor) -> None:
    require_floats(x)
    rows, target = operand(c, "x", x), result(c, "out", out)
    c.declare("int32_t pair = 0;")
    with loops(c, {"i": x.shape[0], "j": x.shape[0]}):
        c.add("if (j <= i)", "    continue;")
        _norm(c, f"{rows['i', 'k']} - {rows['j', 'k']}", x.shape[1], power, target["pair++"])


def _norm(c: Code, element: str, length: int, power: float, target: str) -> None:
    """Of the vector whose elements are counted by k."""
    c.is_exact = False
    use_math(c, None if power in (0, 1, math.inf) else "sqrtf" if power == 2 else "powf")
    if power in (0, 1):
        update, finished = "total += size;" if power else "total += size != 0;", "total"
    elif power == 2:
        update, finished = "total += size * size;", "sqrtf(total)"
    elif power == math.inf:
        update, finished = "total = size > total ? size : total;", "total"
    else:
        update = f"total += powf(size, {number(c, power, 'float32')});"
        finished = f"powf(total, {number(c, 1 / power, 'float32')})"
    c.add("float total = 0.0f;")
    with loops(c, {"k": length}):
        c.add(f"const float size = fabsf({element});", update)
    c.add(f"{target} = {finished};")

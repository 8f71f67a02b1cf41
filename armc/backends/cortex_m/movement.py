"""Transposes, padding, slices and joins."""

import math
from collections.abc import Sequence

from armc.backends.cortex_m.kernels import Form, Kernels, Quantized, result, substitutes
from armc.backends.cortex_m.tables import requantize
from armc.backends.cortex_m.wide import is_wide
from armc.ir.graph import Node, Shape
from armc.kernels import movement
from armc.kernels.call import UINT16_MAX
from armc.ops.kernels import Window
from armc.ops.movement import Concat, Pad
from armc.ops.transposes import Permute
from armc.tosa.build import around, merge_axes


def _transposing(shape: Shape, perm: Shape) -> Form:
    def form(k: Kernels, x: Quantized) -> Quantized:
        operand, new_shape = x.view(*shape).tensor, [shape[axis] for axis in perm]
        if len(perm) > 4 or is_wide(x):
            return k.move("aten::permute_copy.out", [operand, list(perm)], new_shape, x.qparams)
        return k.call(movement.Transpose(operand, list(perm), result(new_shape)), x.qparams)

    return form


def _matrix_forms(k: Kernels, batch: int, rows: int, columns: int) -> list[Form]:
    """The path for matrices counts in 16 bits, and so does Helium's offset of each of the 8 rows that it gathers."""
    has_helium, forms = k.core.family == "MVE", [_transposing((batch, rows, columns), (0, 2, 1))]
    largest_offset = min(rows - 1, 7) * columns if has_helium else 0
    if max(rows, columns, largest_offset) > UINT16_MAX:
        return forms
    if batch == 1:
        return [_transposing((rows, columns), (1, 0)), *forms]
    if has_helium:
        forms.append(_transposing((1, batch, rows, columns), (0, 1, 3, 2)))
    return forms


def transposed(k: Kernels, x: Quantized, perm: Sequence[int]) -> Quantized:
    new_shape = [x.shape[axis] for axis in perm]
    shape, perm = merge_axes(x.shape, perm)
    if perm in ((1, 0), (0, 2, 1)) and not is_wide(x):
        x = k.cheapest(_matrix_forms(k, math.prod(shape[:-2]), *shape[-2:]), x)
    elif len(perm) > 1:
        x = _transposing(shape, perm)(k, x)
    return x.view(*new_shape)


@substitutes(Permute, kernel="transpose", serves="permute, transpose")
def _permute(k: Kernels, node: Node, x: Quantized) -> Quantized:
    return transposed(k, x, node.op.perm)


def padded(k: Kernels, x: Quantized, axis: int, before: int, after: int, code: int) -> Quantized:
    if not before and not after:
        return x
    outer, size, inner = around(x.shape, axis)  # with three axes, the kernel has no layout to guess
    size += before + after
    rows, out = x.view(outer, -1, inner).tensor, result((outer, size, inner))
    if is_wide(x):
        longer = k.move("aten::constant_pad_nd.out", [rows, [0, 0, before, after], code], out.shape, x.qparams)
    else:
        longer = k.call(movement.Pad(rows, [0, 0, before, 0], [0, 0, after, 0], code, out), x.qparams)
    return longer.view(*x.shape[:axis], size, *x.shape[axis + 1 :])


@substitutes(Pad, kernel="pad", serves="constant padding")
def _pad(k: Kernels, node: Node, x: Quantized) -> Quantized:
    return padded(k, x, node.op.axis, node.op.before, node.op.after, x.qparams.zero_point)


def padded_for_windows(k: Kernels, x: Quantized, taps: Shape, window: Window, code: int) -> tuple[Quantized, list[int]]:
    """The operand, and the padding that is left to a convolution or a pool.

    The kernels pad both ends alike, and some go wrong if a window lies wholly in the padding.
    """
    left = []
    for axis in (0, 1):
        before, after = window.pad[2 * axis : 2 * axis + 2]
        reach = window.reach(axis, taps[axis])
        spare = (x.shape[1 + axis] + before + after - reach) % window.stride[axis]
        if 0 < before - after < window.stride[axis] - spare:  # as much again behind adds no window
            after = before
        left.append(min(before, after, reach - 1))
        x = padded(k, x, 1 + axis, before - left[-1], after - left[-1], code)
    return x, left


def sliced(k: Kernels, x: Quantized, axis: int, start: int, count: int) -> Quantized:
    if count == x.shape[axis]:
        return x
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return k.move("aten::slice_copy.Tensor_out", [x.tensor, axis, start, start + count, 1], shape, x.qparams)


def joined(k: Kernels, parts: Sequence[Quantized], axis: int) -> Quantized:
    first = parts[0]
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    return k.move("aten::cat.out", [[x.tensor for x in parts], axis], shape, first.qparams) if parts[1:] else first


@substitutes(Concat, kernel="aten::cat on int8", serves="cat, stack")
def _concat(k: Kernels, node: Node, *parts: Quantized) -> Quantized:
    return joined(k, [requantize(k, part, node.qparams) for part in parts], node.op.axis)


def expanded(k: Kernels, x: Quantized, shape: Shape) -> Quantized:
    if x.shape == shape:
        return x
    return k.move("aten::expand_copy.out", [x.tensor, list(shape), False], shape, x.qparams)

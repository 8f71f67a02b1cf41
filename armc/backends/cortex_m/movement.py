"""Transposes, padding, slices and joins."""

import math
from collections.abc import Sequence

from armc.backends.cortex_m.kernels import UINT16_MAX, Form, Kernels, Quantized, substitutes
from armc.backends.cortex_m.tables import requantize
from armc.ir.graph import Node, Shape
from armc.ops.kernels import Window
from armc.ops.movement import Concat, Pad
from armc.ops.transposes import Permute
from armc.tosa.build import around, merge_axes


def _transposing(shape: Shape, perm: Shape) -> Form:
    name = "transpose" if len(perm) <= 4 else "aten::permute_copy.out"
    return lambda k, x: k.call(name, [x.view(*shape), list(perm)], [shape[axis] for axis in perm], x.qparams)


def _matrix_forms(k: Kernels, batch: int, rows: int, columns: int) -> list[Form]:
    """The path for matrices counts in 16 bits, and so does Helium's offset of each of the 8 rows that it gathers."""
    has_helium, forms = k.core.family == "MVE", [_transposing((batch, rows, columns), (0, 2, 1))]
    if max(rows, columns, has_helium * min(rows - 1, 7) * columns) > UINT16_MAX:
        return forms
    if batch == 1:
        return [_transposing((rows, columns), (1, 0)), *forms]
    return forms + [_transposing((1, batch, rows, columns), (0, 1, 3, 2))] * has_helium


def transposed(k: Kernels, x: Quantized, perm: Sequence[int]) -> Quantized:
    result = [x.shape[axis] for axis in perm]
    shape, perm = merge_axes(x.shape, perm)
    if perm in ((1, 0), (0, 2, 1)):
        x = k.cheapest(_matrix_forms(k, math.prod(shape[:-2]), *shape[-2:]), x)
    elif len(perm) > 1:
        x = _transposing(shape, perm)(k, x)
    return x.view(*result)


@substitutes(Permute, kernel="transpose", serves="permute, transpose")
def _permute(k: Kernels, node: Node, x: Quantized) -> Quantized:
    return transposed(k, x, node.op.perm)


def padded(k: Kernels, x: Quantized, axis: int, before: int, after: int, code: int) -> Quantized:
    if not before and not after:
        return x
    outer, size, inner = around(x.shape, axis)  # with three axes, the kernel has no layout to guess
    size += before + after
    result = k.call(
        "pad", [x.view(outer, -1, inner), [0, 0, before, 0], [0, 0, after, 0], code], (outer, size, inner), x.qparams
    )
    return result.view(*x.shape[:axis], size, *x.shape[axis + 1 :])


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
    return k.call("aten::slice_copy.Tensor_out", [x, axis, start, start + count, 1], shape, x.qparams)


def joined(k: Kernels, parts: Sequence[Quantized], axis: int) -> Quantized:
    first = parts[0]
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    return k.call("aten::cat.out", [[x.tensor for x in parts], axis], shape, first.qparams) if parts[1:] else first


@substitutes(Concat, kernel="aten::cat on int8", serves="cat, stack")
def _concat(k: Kernels, node: Node, *parts: Quantized) -> Quantized:
    return joined(k, [requantize(k, part, node.qparams) for part in parts], node.op.axis)


def expanded(k: Kernels, x: Quantized, shape: Shape) -> Quantized:
    return x if x.shape == shape else k.call("aten::expand_copy.out", [x, list(shape), False], shape, x.qparams)

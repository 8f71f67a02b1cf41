"""Transposes, padding, slices and joins."""

from collections.abc import Sequence

from armc.backends.cortex_m.kernels import Codes, Kernels, substitutes
from armc.backends.cortex_m.tables import regrid
from armc.ops.base import Node, Shape
from armc.ops.movement import Concat, Pad
from armc.ops.transposes import Permute
from armc.tosa.build import around, merge_axes


def transposed(k: Kernels, x: Codes, perm: Sequence[int]) -> Codes:
    result = [x.shape[axis] for axis in perm]
    shape, perm = merge_axes(x.shape, perm)
    if len(perm) > 1:
        name = "transpose" if len(perm) <= 4 else "aten::permute_copy.out"
        x = k.call(name, [x.view(*shape), list(perm)], [shape[axis] for axis in perm], x.quant)
    return x.view(*result)


@substitutes(Permute, kernel="transpose", serves="permute, transpose")
def _permute(k: Kernels, node: Node, x: Codes) -> Codes:
    return transposed(k, x, node.op.perm)


def padded(k: Kernels, x: Codes, axis: int, before: int, after: int, code: int) -> Codes:
    if not before and not after:
        return x
    outer, size, inner = around(x.shape, axis)  # with three axes, the kernel has no layout to guess
    size += before + after
    result = k.call(
        "pad", [x.view(outer, -1, inner), [0, 0, before, 0], [0, 0, after, 0], code], (outer, size, inner), x.quant
    )
    return result.view(*x.shape[:axis], size, *x.shape[axis + 1 :])


@substitutes(Pad, kernel="pad", serves="constant padding")
def _pad(k: Kernels, node: Node, x: Codes) -> Codes:
    return padded(k, x, node.op.axis, node.op.before, node.op.after, x.quant.zero_point)


def padded_for_windows(k: Kernels, x: Codes, pad: Shape, code: int, *, keep: bool = True) -> tuple[Codes, list[int]]:
    """The kernels pad both ends alike, so the rest is padded first."""
    own = [min(pad[:2]), min(pad[2:])] if keep else [0, 0]
    for axis in (0, 1):
        x = padded(k, x, 1 + axis, pad[2 * axis] - own[axis], pad[2 * axis + 1] - own[axis], code)
    return x, own


@substitutes(Concat, kernel="aten::cat on int8", serves="cat, stack")
def _concat(k: Kernels, node: Node, *parts: Codes) -> Codes:
    tensors = [regrid(k, part, node.quant).tensor for part in parts]
    return k.call("aten::cat.out", [tensors, node.op.axis], node.shape, node.quant)


def expanded(k: Kernels, x: Codes, shape: Shape) -> Codes:
    return x if x.shape == shape else k.call("aten::expand_copy.out", [x, list(shape), False], shape, x.quant)

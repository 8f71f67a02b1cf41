"""Rules that remove data movement, or move it out of the way of a fold."""

import math
from dataclasses import replace

from armc.ir.graph import Node
from armc.ops.arithmetic import Affine, Clamp
from armc.ops.convolution import Conv
from armc.ops.movement import Concat, Expand, Pad, Slice
from armc.ops.tables import Table
from armc.ops.transposes import Permute, transposed
from armc.ops.views import Reshape, reshaped
from armc.rewrites.matching import operand_if


def merge_reshapes(node: Node) -> Node | None:
    """reshape(reshape(x))   becomes   reshape(x)"""
    if not isinstance(node.op, Reshape):
        return None
    (inner,) = node.inputs
    if inner.shape == node.shape:
        return inner
    if isinstance(inner.op, Reshape):
        inner.inputs[0].succeed(inner)
        return reshaped(inner.inputs[0], node.shape)
    return None


def merge_transposes(node: Node) -> Node | None:
    """permute(permute(x, p), q)   becomes   permute(x, p[q])"""
    inner = operand_if(node, Permute, Permute)
    if inner:
        return transposed(inner.inputs[0], [inner.op.perm[axis] for axis in node.op.perm])
    return None


def skip_broadcast_copy(node: Node) -> Node | None:
    """op(x, expand(y))   becomes   op(x, y), where the operator broadcasts y itself"""
    if not node.op.pointwise:
        return None
    for at, operand in enumerate(node.inputs):
        others = [*node.inputs[:at], *node.inputs[at + 1 :]]
        if isinstance(operand.op, Expand) and any(other.shape == node.shape for other in others):
            return node.op.on(*others[:at], operand.inputs[0], *others[at:])
    return None


def source_axis(view: Node, axis: int) -> int | None:
    """The axis of a reshape's operand that begins where `axis` of its result begins."""
    shape, before = view.inputs[0].shape, math.prod(view.shape[:axis])
    return next((at for at, size in enumerate(shape) if size > 1 and math.prod(shape[:at]) == before), None)


def activation_before_reshape(node: Node) -> Node | None:
    """f(reshape(x))   becomes   reshape(f(x)), which brings f next to the layer that it may fold into"""
    op, view = node.op, operand_if(node, (Affine, Clamp, Table), Reshape)
    if not view:
        return None
    (source,) = view.inputs
    if not view.is_private or not source.is_private or not source.inputs:
        return None
    if isinstance(op, Affine) and op.axis is not None:
        axis = source_axis(view, op.axis)
        if axis is None or source.shape[axis] != view.shape[op.axis]:
            return None
        shape = [-1 if at == axis else 1 for at in range(source.rank)]
        op = Affine(op.scale.reshape(shape), op.offset.reshape(shape))
    moved = op.on(source)
    moved.succeed(node)
    return reshaped(moved, node.shape)


def transpose_before_preparation(node: Node) -> Node | None:
    """conv(permute(pad(x)))   becomes   conv(pad(permute(x))), and likewise for a scale and offset"""
    if not isinstance(node.op, (Permute, Reshape)):
        return None
    (inner,) = node.inputs
    if node.exits or not inner.is_private or not isinstance(inner.op, (Pad, Affine)) or not _reaches_layer(node):
        return None
    if isinstance(node.op, Permute):
        perm = tuple(node.op.perm.index(axis) for axis in range(node.rank))
        return inner.op.permuted(perm).on(node.op.on(inner.inputs[0]))
    if isinstance(inner.op, Pad):
        before, size = math.prod(inner.shape[: inner.op.axis]), inner.shape[inner.op.axis]
        for axis in range(node.rank):
            if (math.prod(node.shape[:axis]), node.shape[axis]) == (before, size):
                shape = (*node.shape[:axis], inner.inputs[0].shape[inner.op.axis], *node.shape[axis + 1 :])
                return replace(inner.op, axis=axis).on(reshaped(inner.inputs[0], shape))
    return None


def _reaches_layer(node: Node) -> bool:
    return bool(node.users) and all(
        isinstance(user.op, Conv) or (isinstance(user.op, (Pad, Affine, Permute, Reshape)) and _reaches_layer(user))
        for user in node.users
    )


def slice_before_reshape(node: Node) -> Node | None:
    """slice(reshape(x))   becomes   reshape(slice(x)), when that lets a packed layer be split"""
    view = operand_if(node, Slice, Reshape)
    if not view or node.op.step != 1:
        return None
    (source,), axis = view.inputs, source_axis(view, node.op.axis)
    if axis is None or source.shape[axis] % view.shape[node.op.axis] or view.exits:
        return None
    if not all(isinstance(user.op, Slice) and user.op.axis == node.op.axis for user in view.users):
        return None
    unit = source.shape[axis] // view.shape[node.op.axis]
    return reshaped(Slice(axis, node.op.start * unit, node.op.count * unit).on(source), node.shape)


def merge_slices(node: Node) -> Node | None:
    """slice(slice(x))   becomes   slice(x), and a slice inside one part of a concatenation reads that part"""
    op = node.op
    if not isinstance(op, Slice):
        return None
    (inner,) = node.inputs
    if isinstance(inner.op, Slice) and inner.op.axis == op.axis:
        return Slice(op.axis, inner.op.start + op.start * inner.op.step, op.count, op.step * inner.op.step).on(
            *inner.inputs
        )
    if isinstance(inner.op, Concat) and inner.op.axis == op.axis:
        start = op.start
        for part in inner.inputs:
            if start >= 0 and start + (op.count - 1) * op.step < part.shape[op.axis]:
                return part if part.shape == node.shape else replace(op, start=start).on(part)
            start -= part.shape[op.axis]
    return None


def merge_concatenations(node: Node) -> Node | None:
    """cat(a, cat(b, c))   becomes   cat(a, b, c)"""
    if not isinstance(node.op, Concat):
        return None
    parts = [x.inputs if x.op == node.op and x.is_private and not x.has_hints else (x,) for x in node.inputs]
    return node.op.on(*(part for group in parts for part in group)) if any(len(group) > 1 for group in parts) else None


def whole_for_its_slices(node: Node) -> Node | None:
    """cat(x[:a], x[a:])   becomes   x"""
    if not isinstance(node.op, Concat) or not all(isinstance(part.op, Slice) for part in node.inputs):
        return None
    whole, start = node.inputs[0].inputs[0], 0
    for part in node.inputs:
        if part.inputs[0] is not whole or part.op != Slice(node.op.axis, start, part.op.count):
            return None
        start += part.op.count
    return whole if whole.shape == node.shape else None


RULES = (
    merge_reshapes,
    merge_transposes,
    merge_slices,
    whole_for_its_slices,
    merge_concatenations,
    skip_broadcast_copy,
    activation_before_reshape,
    transpose_before_preparation,
    slice_before_reshape,
)

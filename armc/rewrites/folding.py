"""Rules that fold work into a neighbour's weights, padding or scales."""

import math
from dataclasses import replace

from armc.ir.graph import Input, Node, constant
from armc.ops.arithmetic import Add, Affine, Clamp, Div, Divided, Mul, is_square
from armc.ops.convolution import Conv, ConvTranspose, Linear
from armc.ops.matmul import MatMul
from armc.ops.movement import Concat, Pad, Slice
from armc.ops.reductions import Sum
from armc.ops.tables import Table
from armc.ops.transposes import Permute, transposed
from armc.ops.views import Reshape, reshaped
from armc.rewrites.matching import operand_if

_MAX_STRETCH = 16


def normalizes_raw_readings(node: Node) -> bool:
    """Such a step may have to come before the input is quantized, so it is merged with no other."""
    return isinstance(node.op, Affine) and isinstance(node.inputs[0].op, Input) and node.op.stretch > _MAX_STRETCH


def _positive_factor(node: Node) -> float | None:
    op = node.op
    is_factor = isinstance(op, Affine) and op.axis is None and op.scale.item() > 0 and not op.offset.item()
    return op.scale.item() if is_factor else None


def _may_be_rounded(node: Node) -> bool:
    """Whether its last bit may decide something. Such steps mostly end as one table, so keeping them is free."""
    return any(
        isinstance(user.op, Table)
        or not user.is_float
        or (isinstance(user.op, (Affine, Clamp)) and _may_be_rounded(user))
        for user in node.users
    )


def merge_scales_and_offsets(node: Node) -> Node | None:
    """(x * a + b) * c + d   becomes   x * (a * c) + (b * c + d)"""
    if not isinstance(node.op, Affine):
        return None
    op, (inner,) = node.op, node.inputs
    if bool((op.scale == 1).all()) and not bool(op.offset.any()):
        return inner
    if not isinstance(inner.op, Affine) or not inner.is_private:
        return None
    if any(isinstance(each, Divided) and each.axis is None for each in (inner.op, op)) and _may_be_rounded(node):
        return None
    first, second = (
        [x.reshape(()) if each.axis is None else x for x in (each.scale, each.offset)] for each in (inner.op, op)
    )
    merged = Affine.of(first[0] * second[0], first[1] * second[0] + second[1])
    return merged.on(*inner.inputs) if merged else None


def constant_divisor_as_a_factor(node: Node) -> Node | None:
    """x / c   becomes   x * (1 / c)"""
    if not isinstance(node.op, Div) or not node.inputs[1].is_constant:
        return None
    return Mul().on(node.inputs[0], constant(node.inputs[1].example.reciprocal()))


def square_of_a_root(node: Node) -> Node | None:
    """sqrt(x) ** 2   becomes   x, as for the power of a complex number"""
    if not is_square(node) or node.op.factor != 1 or not isinstance(node.inputs[0].op, Table):
        return None
    root = node.inputs[0]
    return root.inputs[0] if root.op.name == "sqrt" else None


def merge_clamps(node: Node) -> Node | None:
    inner = operand_if(node, Clamp, Clamp)
    if not inner:
        return None
    op = node.op
    low, high = (min(max(end, op.low), op.high) for end in (inner.op.low, inner.op.high))
    return Clamp(low, high).on(*inner.inputs)


def scale_and_offset_into_the_layer_before(node: Node) -> Node | None:
    """conv(x, w, b) * s + t   becomes   conv(x, w * s, b * s + t), as for batch norm"""
    op, layer = node.op, operand_if(node, Affine, Conv)
    if not layer or not layer.is_private or not op.is_on_channels:
        return None
    if layer.op.has_free_weights:
        folded = layer.op.then_affine(op.scale.flatten(), op.offset.flatten())
    elif bool((op.scale == 1).all()):
        folded = replace(layer.op, bias=layer.op.bias + op.offset.flatten())
    else:
        return None
    return folded.on(*layer.inputs)


def scale_and_offset_into_the_layer_after(node: Node) -> Node | None:
    """conv(x * s + t, w, b)   becomes   conv(x, w * s, b + w . t), unless the padding would need the offset"""
    if not node.op.has_free_weights:
        return None
    seen = inner = node.inputs[0]
    if isinstance(seen.op, Reshape) and seen.inputs[0].is_private and seen.inputs[0].shape[-1:] == seen.shape[-1:]:
        (inner,) = seen.inputs
    op = inner.op
    if not isinstance(op, Affine) or not op.is_on_channels or seen.exits:
        return None
    if not all(user.op.has_free_weights for user in seen.users):
        return None
    if normalizes_raw_readings(inner):
        return None
    shifted = node.op
    if bool(op.offset.any()):
        if any(any(user.op.window.pad) or isinstance(user.op, ConvTranspose) for user in seen.users):
            return None
        shifted = node.op.after_offset(op.offset)
    return shifted.after_scale(op.scale).on(reshaped(inner.inputs[0], seen.shape))


def factor_into_the_scales(node: Node) -> Node | None:
    """A positive constant factor before or after a product or a sum costs nothing there."""
    factor, inner = _positive_factor(node), operand_if(node, Affine, (Mul, MatMul, Sum))
    if factor and inner and inner.is_private:
        return replace(inner.op, factor=inner.op.factor * factor).on(*inner.inputs)
    if isinstance(node.op, (Mul, MatMul, Sum)):
        for at, operand in enumerate(node.inputs):
            moves = [operand] if isinstance(operand.op, (Permute, Reshape)) else []
            source = operand.inputs[0] if moves else operand
            factor = _positive_factor(source)
            if factor:
                plain = moves[0].op.on(source.inputs[0]) if moves else source.inputs[0]
                return replace(node.op, factor=node.op.factor * factor).on(
                    *node.inputs[:at], plain, *node.inputs[at + 1 :]
                )
    return None


def padding_into_the_convolution(node: Node) -> Node | None:
    """conv(pad(x))   becomes   conv(x) with more padding of its own"""
    op, pad = node.op, operand_if(node, Conv, Pad)
    if not pad or type(op) is not Conv or pad.op.axis not in (1, 2):
        return None
    axis, amounts = pad.op.axis - 1, list(op.window.pad)
    amounts[2 * axis] += pad.op.before
    amounts[2 * axis + 1] += pad.op.after
    if max(amounts[2 * axis : 2 * axis + 2]) >= op.window.reach(axis, op.weight.shape[1 + axis]):
        return None
    return replace(op, window=replace(op.window, pad=tuple(amounts))).on(*pad.inputs)


def transpose_into_the_weights(node: Node) -> Node | None:
    """linear(flatten(permute(x)))   becomes   linear(flatten(x)) with its columns reordered"""
    view = operand_if(node, Linear, Reshape)
    if not view:
        return None
    (moved,) = view.inputs
    if not isinstance(moved.op, Permute) or not moved.is_private:
        return None
    if not all(isinstance(user.op, Linear) for user in view.users):
        return None
    perm = moved.op.perm
    first = next((at for at in range(moved.rank) if math.prod(moved.shape[at:]) == view.shape[-1]), None)
    if first is None or list(perm[first:]) == sorted(perm[first:]):
        return None
    order = sorted(range(moved.rank - first), key=lambda at: perm[first + at])
    weight = node.op.weight.reshape(-1, *moved.shape[first:]).permute(0, *(1 + at for at in order))
    rows = transposed(moved.inputs[0], [*perm[:first], *sorted(perm[first:])])
    return replace(node.op, weight=weight.reshape(node.op.weight.shape)).on(reshaped(rows, view.shape))


def packed_layer_split(node: Node) -> Node | None:
    """slice(f(conv(x, w)))   becomes   f(conv(x, slice(w))), so that each part has a scale and a place of its own"""
    op = node.op
    if not isinstance(op, Slice):
        return None
    layer = packed = node.inputs[0]
    if isinstance(packed.op, (Table, Clamp)) and packed.inputs[0].is_private:
        (layer,) = packed.inputs
    if not isinstance(layer.op, Conv) or layer.op.groups > 1 or packed.exits or layer.tie:
        return None
    parts = [user.op for user in packed.users]
    if not all(isinstance(part, Slice) and part.axis == layer.rank - 1 for part in parts):
        return None
    if sum(part.count for part in parts) > layer.shape[-1] or len(parts) > 16:
        return None
    part = layer.op.outputs(slice(op.start, op.start + (op.count - 1) * op.step + 1, op.step)).on(*layer.inputs)
    return part if packed is layer else packed.op.on(part)


def sum_without_padded_channels(node: Node) -> Node | None:
    """conv(x) + pad(y)   becomes   cat(conv(x)[:n] + y, conv(x)[n:]), whose layer is then split in two"""
    if not isinstance(node.op, Add):
        return None
    layer, pad = sorted(node.inputs, key=lambda x: isinstance(x.op, Pad))
    last = node.rank - 1
    if not isinstance(pad.op, Pad) or pad.op.axis != last or not pad.is_private or layer.shape != pad.shape:
        return None
    if not layer.op.has_free_weights or layer.op.groups > 1 or not layer.is_private or layer.tie:
        return None
    (shortcut,) = pad.inputs
    start, count = pad.op.before, shortcut.shape[last]
    parts = [Add().on(Slice(last, start, count).on(layer), shortcut)]
    if pad.op.before:
        parts.insert(0, Slice(last, 0, start).on(layer))
    if pad.op.after:
        parts.append(Slice(last, start + count, pad.op.after).on(layer))
    return Concat(last).on(*parts)


def weighted_sum_as_a_layer(node: Node) -> Node | None:
    """sum(x * w + b)   becomes   linear(x, w, sum(b)), over the last axis"""
    terms, last = operand_if(node, Sum, Affine), node.rank - 1
    if not terms or not terms.is_private or node.op.axes != (last,) or terms.op.axis != last:
        return None
    weight, bias = terms.op.scale.reshape(1, 1, 1, -1), terms.op.offset.sum().reshape(1)
    return Linear(weight * node.op.factor, bias * node.op.factor).on(*terms.inputs)


RULES = (
    merge_scales_and_offsets,
    merge_clamps,
    constant_divisor_as_a_factor,
    square_of_a_root,
    scale_and_offset_into_the_layer_before,
    scale_and_offset_into_the_layer_after,
    factor_into_the_scales,
    padding_into_the_convolution,
    transpose_into_the_weights,
    packed_layer_split,
    weighted_sum_as_a_layer,
)

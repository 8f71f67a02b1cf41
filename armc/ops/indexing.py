"""Reads and writes at indices. Constant indices become slices; computed ones, GATHER and SCATTER."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from armc.core.errors import Refusal, Untraceable, at_most
from armc.core.qparams import INT8, INT32, QParams
from armc.ir.graph import Lowering, Node, Op, Scaling, Traced, wide
from armc.ops.convolution import along, dense
from armc.ops.kernels import ACCUMULATORS, ConvParams
from armc.ops.logic import compare, select
from armc.ops.movement import slice_, take
from armc.ops.registry import converts, declare
from armc.ops.views import blank
from armc.targets import Target
from armc.tosa import build
from armc.tosa.autotuner import Form
from armc.tosa.dialect import Value

aten = torch.ops.aten
MAX_PRODUCT_WORK = 2**18
_WORTH_A_TRIAL = 4096  # elements
_MOST_COMPARISONS = 2**16  # with no SCATTER, each row is compared with each index


@dataclass(frozen=True)
class Gather(Op):
    """Rows of values [batch, rows, depth] at indices [batch, count]."""

    scaling, moves_data = Scaling.BLEND, True  # not PICK: a row that calibration never read still has to fit
    is_lookup = True

    def evaluate(self, values: Tensor, indices: Tensor) -> Tensor:
        if len(values) == 1:
            return values.squeeze(0).index_select(0, indices.flatten().long()).unsqueeze(0)
        return values.gather(1, indices.long().unsqueeze(2).expand(-1, -1, values.shape[2]))

    def lower(self, ctx: Lowering, node: Node, values: Value, indices: Value) -> Value:
        if ctx.target.has_gather:
            return _on_numbers("GATHER", values, _within(indices, values.shape[1]))
        # With no GATHER, a row of zeros and a one picks a row out of a product. That reads the whole table.
        (batch, rows, depth), count = values.shape, indices.shape[1]
        is_table = values.op == "CONST" and batch == 1
        work = max(values.size * (1 + count // 64), 8 * count * rows) if is_table else values.size * count
        if values.dtype != "int8" or work > MAX_PRODUCT_WORK:
            cost = (
                f"about {work:,} cycles, over the limit of {MAX_PRODUCT_WORK:,}"
                if values.dtype == "int8"
                else "int8 values"
            )
            advice = "look the rows up in the firmware and pass them in, or use an Ethos-U85"
            raise Refusal(f"{ctx.target.name} has no GATHER, and a product in its place needs {cost}", advice)
        one_hot = _one_hot(ctx, build.reshape(_within(indices, rows), (batch, count, 1)), rows)
        if is_table:
            weight = values.attrs["values"][0].T.reshape(depth, 1, 1, rows)
            return build.relabel(dense(ctx, one_hot, ConvParams.exact(weight, 1, INT8)), values.qparams)
        return build.requantize(
            Value("MATMUL", [one_hot, values], QParams("int32", values.qparams.scale)), values.qparams
        )


@dataclass(frozen=True)
class Scatter(Op):
    """Values [batch, rows, depth] with the rows at indices [1, count] replaced. Negative ones count from the end."""

    scaling, moves_data = Scaling.JOIN, True

    def evaluate(self, values: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        result: Tensor = aten.index_put.default(values, [None, indices.flatten().long()], updates)
        return result

    def carried(self, node: Node) -> Sequence[Node]:
        return node.inputs[::2]

    def lower(self, ctx: Lowering, node: Node, values: Value, indices: Value, updates: Value) -> Value:
        values, updates = (build.requantize(x, node.qparams) for x in (values, updates))
        indices, (batch, rows, _), count = build.requantize(indices, INT32), values.shape, indices.shape[1]
        if ctx.target.has_gather and count <= rows:
            negative = build.requantize(compare(ctx, "GREATER", build.scalar(0, indices), indices), INT32)
            wrapped = Value("ADD", [indices, Value("MUL", [negative, build.scalar(rows, indices)], INT32)], INT32)
            forms: dict[str, Form] = {"scatter": _scattered}
            if ctx.target.npu and node.is_float and values.size >= _WORTH_A_TRIAL:
                forms["write as a selection"] = functools.partial(_selected, ctx)
            return ctx.choose(forms, values, _within(wrapped, rows), updates)

        at_most("the number of rows times that of computed indices", rows * count, _MOST_COMPARISONS)
        ramps = build.constant(np.stack([np.arange(rows), np.arange(rows) - rows], 1)[..., None], INT32)
        hits = build.requantize(compare(ctx, "EQUAL", ramps, build.reshape(indices, (1, 1, count))), INT8)
        one_hot = build.elementwise("ADD", [build.narrow(hits, 1, side, 1) for side in (0, 1)], INT8)
        one_hot = build.reshape(one_hot, (1, rows, count))
        if count > 2 and values.dtype == "int8" and not ctx.target.has_bool:
            product = Value(
                "MATMUL", [build.concat([one_hot] * batch, 0), updates], QParams("int32", node.qparams.scale)
            )
            return select(
                ctx, Value("REDUCE_MAX", [one_hot], INT8, axis=2), build.requantize(product, node.qparams), values
            )
        at_most("the number of rows written at computed indices", count, 64)
        for at in range(count):
            mask = build.narrow(one_hot, 2, at, 1)
            mask = build.requantize(mask, ctx.truth)
            values = select(ctx, mask, build.narrow(updates, 1, at, 1), values)
        return values


def _scattered(values: Value, indices: Value, updates: Value) -> Value:
    return _on_numbers("SCATTER", values, build.concat([indices] * values.shape[0], 0), updates)


def _selected(ctx: Lowering, values: Value, indices: Value, updates: Value) -> Value:
    """SCATTER copies the rows that stay one element at a time, which is slow in DRAM."""
    (batch, rows, _), count = values.shape, indices.shape[1]
    ramp = build.constant(np.arange(rows).reshape(1, rows, 1), INT32)
    hits = compare(ctx, "EQUAL", ramp, build.reshape(indices, (1, 1, count)))
    if count == 1:
        return select(ctx, hits, updates, values)
    one_hot = build.concat([build.requantize(hits, QParams(values.dtype))] * batch, 0)
    sums = Value("MATMUL", [one_hot, updates], QParams(ACCUMULATORS[values.dtype], values.qparams.scale))
    is_written = build.requantize(Value("REDUCE_MAX", [build.requantize(hits, INT8)], INT8, axis=2), ctx.truth)
    return select(ctx, is_written, build.rescale(sums, 1, values.qparams), values)


def _within(indices: Value, rows: int) -> Value:
    """The NPU checks no bounds, so an index past the end would reach other tensors' memory."""
    indices = build.requantize(indices, INT32)
    if indices.op == "CONST":
        return indices
    raised = Value("MAXIMUM", [indices, build.scalar(0, indices)], INT32)
    return Value("MINIMUM", [raised, build.scalar(rows - 1, indices)], INT32)


def _one_hot(ctx: Lowering, indices: Value, rows: int) -> Value:
    ramp = np.arange(rows)

    def by_convolution(x: Value) -> Value:  # Vela stores a whole int32 tensor when both operands broadcast
        kernel = ConvParams(np.ones((rows, 1, 1, 1)), np.ones(rows), -ramp, INT8)
        distances = dense(ctx, build.requantize(x, QParams("int16")), kernel)
        return build.lookup(distances, np.arange(-128, 128) == 0, INT8)

    forms: dict[str, Form] = {"comparison": lambda x: compare(ctx, "EQUAL", x, build.constant(ramp[None, None], INT32))}
    if rows <= 2**15:
        forms["one-hot rows as a convolution"] = by_convolution
    return ctx.choose(forms, indices)


def _on_numbers(op: str, values: Value, *rest: Value) -> Value:
    if values.dtype != "bool":
        return Value(op, [values, *rest], values.qparams)
    operands = [build.requantize(x, INT8) if x.dtype == "bool" else x for x in (values, *rest)]
    return Value("CAST", [Value(op, operands, INT8)], values.qparams)


def _read_limits(target: Target) -> str:
    return (
        "" if target.has_gather else f"computed indices only into int8 tables of up to {MAX_PRODUCT_WORK // 1024} KiB"
    )


def _rows(x: Tensor, dim: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:dim]), x.shape[dim], math.prod(x.shape[dim + 1 :]))


@converts("index_select", _read_limits)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not x.dim():
        return x.clone()
    dim = dim % x.dim()
    if not isinstance(index, Traced):
        try:
            return take(x, dim, index.flatten().tolist())
        except Refusal:
            if x.is_floating_point() and x.shape[dim] * index.numel() <= 2**20:
                return along(x, dim, torch.eye(x.shape[dim])[index.flatten()])
    rows = x.movedim(dim, 0)
    picked = Gather()(rows.reshape(1, len(rows), -1), index.reshape(1, -1))
    return picked.reshape(-1, *rows.shape[1:]).movedim(0, dim)


@converts("as_strided as_strided_copy", _read_limits)
def as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], start: int | None = None) -> Tensor:
    return index_select(x.flatten(), 0, torch.arange(x.numel()).as_strided(size, stride, start).flatten()).reshape(size)


@converts("embedding", _read_limits)
def embedding(table: Tensor, indices: Tensor, *_: Any, **__: Any) -> Tensor:
    return index_select(table, 0, indices.flatten()).reshape(*indices.shape, table.shape[1])


@converts("embedding_bag", _read_limits)
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _: bool = False,
    mode: int = 0,
    __: bool = False,
    weights: Tensor | None = None,
    has_end: bool = False,
    padding: int | None = None,
) -> Any:
    bags = len(offsets) - 1 if has_end else len(offsets)
    rows = embedding(table, indices) if weights is None else embedding(table, indices) * weights[:, None]
    if (
        not isinstance(offsets, Traced)
        and padding is None
        and torch.equal(offsets * bags, torch.arange(len(offsets)) * len(indices))
    ):
        return (torch.sum, torch.mean, torch.amax)[mode](rows.unflatten(0, (bags, -1)), 1), *[offsets[:0]] * 3
    places, starts = torch.arange(len(indices)), offsets[:bags, None]
    ends = F.pad(offsets[:bags], (0, 1), value=len(indices))[1:, None]
    inside = (places >= starts) & (places < ends)
    if padding is not None:
        inside = inside & (indices != padding % len(table))
    if mode == 2:
        pooled = torch.where(inside[..., None], rows, rows.amin(0)).amax(1) * inside.any(1, keepdim=True)
    elif has_end and padding is None:
        # Only this sum of PyTorch's stops at the last offset. Its counts and its maxima run to the last index.
        pooled = (inside & (places < offsets[bags:])).float() @ rows
    else:
        pooled = inside.float() @ rows
    if mode == 1:
        pooled = pooled / wide(inside.sum(1, keepdim=True).clamp(min=1).float())
    return pooled, *[places[:0]] * 3


@converts("gather", _read_limits)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if not isinstance(x, Traced) and x.unique().numel() == 1:  # such as a text encoder's token types
        return x.flatten()[0].expand(index.shape)
    shape, x, index = index.shape, torch.atleast_1d(x), torch.atleast_1d(index)
    dim = dim % x.dim()
    for axis in set(range(x.dim())) - {dim}:
        x = slice_(x, axis, 0, index.shape[axis])
    x, index = x.movedim(dim, -1), index.movedim(dim, -1)
    if isinstance(index, Traced):
        picked = Gather()(x.reshape(-1, x.shape[-1], 1), index.reshape(-1, index.shape[-1]))
    elif bool((index == index.flatten(0, -1)[: index.shape[-1]]).all()):
        picked = index_select(x, -1, index.flatten()[: index.shape[-1]])
    else:
        starts = torch.arange(0, x.numel(), x.shape[-1]).reshape(*index.shape[:-1], 1)
        picked = index_select(x.flatten(), 0, (starts + index).flatten())
    return picked.reshape(index.shape).movedim(-1, dim).reshape(shape)


def _linear_index(x: Tensor, indices: Sequence[Tensor | None], wrap_single: bool) -> tuple[list[int], Tensor]:
    """The axes that advanced indexing touches, and one index into their product."""
    expanded: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            if isinstance(index, Traced):
                raise Untraceable("a computed boolean index makes the shape depend on the data; use torch.where")
            expanded += index.nonzero().unbind(1)
        else:
            expanded.append(index)
    used = {axis: index for axis, index in enumerate(expanded) if index is not None}
    first = next(iter(used.values()))
    if len(used) == 1 and not wrap_single and isinstance(first, Traced):
        return list(used), first
    terms = []
    for axis, index in used.items():
        stride = math.prod(x.shape[later] for later in used if later > axis)
        index = index + (index < 0) * x.shape[axis]
        terms.append(index if stride == 1 else index * stride)
    return list(used), sum(terms[1:], terms[0])


def _is_run(axes: list[int]) -> bool:
    return axes == list(range(axes[0], axes[-1] + 1))


@converts("index _unsafe_index", _read_limits)
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    axes, linear = _linear_index(x, indices, wrap_single=True)
    first = axes[0] if _is_run(axes) else 0
    x = x.movedim(axes, list(range(first, first + len(axes)))).flatten(first, first + len(axes) - 1)
    return index_select(x, first, linear.flatten()).reshape(*x.shape[:first], *linear.shape, *x.shape[first + 1 :])


@converts("index_put _unsafe_index_put", "computed indices must not repeat, unless it accumulates")
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    if len(indices) == 1 and indices[0] is not None and indices[0].dtype == torch.bool and values.numel() == 1:
        mask = indices[0].reshape(*indices[0].shape, *[1] * (x.dim() - indices[0].dim()))
        return torch.where(mask, x + values.reshape(()), x) if accumulate else x.masked_fill(mask, values.reshape(()))
    axes, linear = _linear_index(x, indices, wrap_single=accumulate)
    first = axes[0] if _is_run(axes) else 0
    places = list(range(first, first + len(axes)))
    moved = x.movedim(axes, places)
    flat = moved.flatten(first, places[-1])
    if not linear.numel():
        return x.clone()
    updates = aten.copy(
        blank(x).new_zeros(()).expand(*flat.shape[:first], *linear.shape, *flat.shape[first + 1 :]), values
    )
    rows = _rows(flat, first)
    updates = updates.reshape(len(rows), linear.numel(), -1)
    if accumulate:
        written = rows + _sums_by_row(updates, linear.flatten(), rows.shape[1])
    elif isinstance(linear, Traced):
        written = Scatter()(rows, linear.reshape(1, -1), updates)
    else:
        sources = torch.arange(rows.shape[1])
        sources[linear.flatten()] = rows.shape[1] + torch.arange(linear.numel())
        written = index_select(torch.cat([rows, updates], 1), 1, sources)
    return written.reshape(moved.shape).movedim(places, axes)


def _sums_by_row(updates: Tensor, indices: Tensor, rows: int) -> Tensor:
    """Of updates [batch, count, depth]: for each row, the sum of those whose index it is."""
    is_product = updates.is_floating_point()
    at_most("the number of rows times that of updates", rows * (len(indices) if is_product else updates.numel()), 2**20)
    hits = (torch.arange(rows)[:, None] == indices).to(updates.dtype)
    return hits @ updates if is_product else (hits[..., None] * updates[:, None]).sum(2).to(updates.dtype)


@converts("index_copy", "computed indices must not repeat")
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if not x.dim():
        return source.reshape(())
    return index_put(x, [*[None] * (dim % x.dim()), index.reshape(-1)], source)


@converts("one_hot", "with num_classes given")
def one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise Untraceable("one_hot without num_classes makes the shape depend on the data")
    return (x.unsqueeze(-1) == torch.arange(num_classes)).long()


declare("index_add", __name__)
declare("take_along_dim", __name__, _read_limits)
declare("repeat_interleave", __name__, "by a constant count")

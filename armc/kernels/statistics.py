"""The portable kernels that reduce or scan along axes: sums, extremes, softmax and top-k."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from armc.c.arrays import Array, block, converted, loops, number, offset_of, operand, require_floats, result, use_math
from armc.c.arrays import row_major_strides as strides_of
from armc.c.code import Code
from armc.c.syntax import c_type
from armc.kernels.portable import portable
from armc.schedule import Tensor

Axes = int | Sequence[int] | None


class _Reduction:
    """The loops over the axes that are kept, and inside them those over the axes that are reduced."""

    def __init__(self, c: Code, x: Tensor, axes: Axes) -> None:
        """No axes are all of them."""
        rank = len(x.shape)
        listed = [axes] if isinstance(axes, int) else axes or range(rank)
        reduced = {axis % rank for axis in listed} if rank else set()
        self.c, self.counters = c, [f"i{axis}" for axis in range(rank)]
        self.kept = {f"i{axis}": length for axis, length in enumerate(x.shape) if axis not in reduced}
        self.reduced = {f"i{axis}": length for axis, length in enumerate(x.shape) if axis in reduced}
        self.count = math.prod(self.reduced.values())
        self.element = operand(c, "x", x)[self.counters]
        self.position = offset_of(list(self.reduced), strides_of(list(self.reduced.values())))

    def result(self, name: str, out: Tensor) -> str:
        return result(self.c, name, out, list(self.kept.values()))[list(self.kept)]

    @contextlib.contextmanager
    def rows(self) -> Iterator[None]:
        with loops(self.c, self.kept):
            yield

    def for_each(self, *lines: str) -> None:
        with loops(self.c, self.reduced):
            self.c.add(*lines)


def _accumulator(c: Code, out: Tensor) -> str:
    """Whole numbers wrap around. PyTorch takes floats in another order."""
    c.is_exact &= out.dtype != "float32"
    return "float" if out.dtype == "float32" else "uint64_t"


@portable("aten::sum.IntList_out")
def _sum(c: Code, x: Tensor, axes: Axes, *rest: Any) -> None:
    _accumulate(c, x, axes, rest[-1], "+=", 0)


@portable("aten::prod.int_out")
def _product(c: Code, x: Tensor, axis: Axes, *rest: Any) -> None:
    _accumulate(c, x, axis, rest[-1], "*=", 1)


@portable("aten::prod.out")
def _product_of_all(c: Code, x: Tensor, *rest: Any) -> None:
    _accumulate(c, x, None, rest[-1], "*=", 1)


@portable("aten::mean.out")
def _mean(c: Code, x: Tensor, axes: Axes, *rest: Any) -> None:
    _accumulate(c, x, axes, rest[-1], "+=", 0, is_mean=True)


@portable("aten::mean.dtype_out")
def _mean_of_all(c: Code, x: Tensor, *rest: Any) -> None:
    _mean(c, x, None, rest[-1])


def _accumulate(c: Code, x: Tensor, axes: Axes, out: Tensor, update: str, start: int, *, is_mean: bool = False) -> None:
    reduction, kind = _Reduction(c, x, axes), _accumulator(c, out)
    target = reduction.result("out", out)
    with reduction.rows():
        c.add(f"{kind} total = {start};")
        reduction.for_each(f"total {update} ({kind}){converted(reduction.element, out.dtype)};")
        total = f"total / {number(c, reduction.count, 'float32')}" if is_mean else "total"
        c.add(f"{target} = {converted(total, out.dtype)};")


@portable("aten::any.out", "aten::any.dims_out", "aten::any.all_out")
def _any(c: Code, x: Tensor, *rest: Any) -> None:
    *options, out = rest
    reduction = _Reduction(c, x, options[0] if options else None)
    target = reduction.result("out", out)
    with reduction.rows():
        c.add(f"{target} = 0;")
        reduction.for_each(f"{target} |= {reduction.element} != 0;")


@portable("aten::var.correction_out")
def _variance(c: Code, x: Tensor, axes: Axes, correction: float | None, _: bool, *results: Tensor) -> None:
    """A second result is the mean."""
    require_floats(x)
    c.is_exact = False
    reduction = _Reduction(c, x, axes)
    targets = [reduction.result(name, out) for name, out in zip(("variances", "means"), results, strict=False)]
    degrees = max(reduction.count - (1 if correction is None else correction), 0)
    with reduction.rows():
        c.add("float mean = 0.0f, squares = 0.0f;")
        reduction.for_each(f"mean += {reduction.element};")
        c.add(f"mean /= {number(c, reduction.count, 'float32')};")
        reduction.for_each(f"float deviation = {reduction.element} - mean;", "squares += deviation * deviation;")
        for target, value in zip(targets, (f"squares / {number(c, degrees, 'float32')}", "mean"), strict=False):
            c.add(f"{target} = {value};")


portable("aten::var_mean.correction_out")(_variance)


@portable("aten::var.out")
def _unbiased_variance(c: Code, x: Tensor, axes: Axes, is_unbiased: bool, keeps_axes: bool, out: Tensor) -> None:
    _variance(c, x, axes, int(is_unbiased), keeps_axes, out)


def beats(value: str, rival: str, dtype: str, *, largest: bool) -> str:
    """The C for whether a value is strictly further out. A NaN is further out than any number."""
    ordered = f"{value} {'>' if largest else '<'} {rival}"
    return f"{ordered} || ({value} != {value} && {rival} == {rival})" if dtype == "float32" else ordered


def _extreme(largest: bool, c: Code, x: Tensor, axes: Axes, values: Tensor | None, indices: Tensor | None) -> None:
    """Of equal values, the first counts."""
    reduction = _Reduction(c, x, axes)
    stores = []
    if values:
        stores.append(f"{reduction.result('values', values)} = best;")
    if indices:
        stores.append(f"{reduction.result('indices', indices)} = best_at;")
    with reduction.rows():
        c.add(f"{c_type(x.dtype)} best = 0;", "int32_t best_at = -1;")
        reduction.for_each(
            f"const {c_type(x.dtype)} value = {reduction.element};",
            f"if (best_at < 0 || {beats('value', 'best', x.dtype, largest=largest)}) {{",
            "    best = value;",
            f"    best_at = {reduction.position};",
            "}",
        )
        c.add(*stores)


def _register_extremes(name: str, largest: bool) -> None:
    extreme = functools.partial(_extreme, largest)
    portable(f"aten::a{name}.out")(lambda c, x, axes, _, out: extreme(c, x, axes, out, None))
    portable(f"aten::arg{name}.out")(lambda c, x, axis, _, out: extreme(c, x, axis, None, out))
    portable(f"aten::{name}.unary_out")(lambda c, x, out: extreme(c, x, None, out, None))
    portable(f"aten::{name}.dim_{name}")(lambda c, x, axis, _, *results: extreme(c, x, axis, *results))


_register_extremes("max", largest=True)
_register_extremes("min", largest=False)


@portable("aten::_softmax.out")
def _softmax(c: Code, x: Tensor, axis: int, _: bool, out: Tensor, *, takes_log: bool = False) -> None:
    require_floats(x, out)
    use_math(c, "expf")
    c.is_exact = False
    reduction = _Reduction(c, x, axis)
    element, target = reduction.element, result(c, "out", out)[reduction.counters]
    with reduction.rows():
        c.add("float largest = -INFINITY, total = 0.0f;")
        reduction.for_each(f"largest = {element} > largest ? {element} : largest;")
        reduction.for_each(f"total += {target} = expf({element} - largest);")
        if takes_log:
            use_math(c, "logf")
            c.add("total = logf(total);")
            reduction.for_each(f"{target} = {element} - largest - total;")
        else:
            reduction.for_each(f"{target} /= total;")


portable("aten::_log_softmax.out")(functools.partial(_softmax, takes_log=True))


@portable("aten::cumsum.out")
def _cumulative_sum(c: Code, x: Tensor, axis: int, _: int | None, out: Tensor) -> None:
    reduction, kind = _Reduction(c, x, axis), _accumulator(c, out)
    target = result(c, "out", out)[reduction.counters]
    with reduction.rows():
        c.add(f"{kind} total = 0;")
        reduction.for_each(
            f"total += ({kind}){converted(reduction.element, out.dtype)};",
            f"{target} = {converted('total', out.dtype)};",
        )


@portable("aten::cummin.out")
def _cumulative_minimum(c: Code, x: Tensor, axis: int, values: Tensor, indices: Tensor) -> None:
    """Of equal values, the last counts."""
    reduction = _Reduction(c, x, axis)
    least, places = (result(c, name, each)[reduction.counters] for name, each in (("values", values), ("at", indices)))
    with reduction.rows():
        c.add(f"{c_type(x.dtype)} best = 0;", "int32_t best_at = -1;")
        reduction.for_each(
            f"const {c_type(x.dtype)} value = {reduction.element};",
            f"if (best_at < 0 || !({beats('best', 'value', x.dtype, largest=False)})) {{",
            "    best = value;",
            f"    best_at = {reduction.position};",
            "}",
            f"{least} = best;",
            f"{places} = best_at;",
        )


def _stable_top_k(x: np.ndarray, k: int, axis: int, largest: bool, *_: Any) -> list[np.ndarray]:
    """PyTorch leaves the order of equal values open, and quantized values are often equal."""
    x = np.atleast_1d(x)
    if largest:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    indices = order.take(range(k), axis)
    return [np.take_along_axis(x, indices, axis), indices]


@portable("aten::topk.values", reference=_stable_top_k)
def _top_k(c: Code, x: Tensor, k: int, axis: int, largest: bool, _: bool, values: Tensor, indices: Tensor) -> None:
    """Each value is inserted among the best so far, so it needs no scratch."""
    outer, count, inner = x.around(axis)
    source = operand(c, "x", x, (outer, count, inner))
    best, places = result(c, "values", values, (outer, k, inner)), result(c, "indices", indices, (outer, k, inner))

    def at(array: Array, rank: str) -> str:
        return array["i", rank, "n"]

    above = at(best, "rank - 1")
    larger, smaller = ("value", above) if largest else (above, "value")
    with loops(c, {"i": outer, "n": inner, "j": count}):
        c.add(f"const {c_type(x.dtype)} value = {at(source, 'j')};", f"int32_t rank = j < {k} ? j : {k};")
        moves_up = f"rank > 0 && ({beats(larger, smaller, x.dtype, largest=True)})"
        with block(c, f"for (; {moves_up}; rank--)"), block(c, f"if (rank < {k})"):
            c.add(f"{at(best, 'rank')} = {above};", f"{at(places, 'rank')} = {at(places, 'rank - 1')};")
        with block(c, f"if (rank < {k})"):
            c.add(f"{at(best, 'rank')} = value;", f"{at(places, 'rank')} = j;")

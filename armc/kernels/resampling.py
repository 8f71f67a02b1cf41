"""The portable kernels that pool, resize or warp pictures, which are [batch, channels, height, width]."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from armc.c.arrays import block, loops, number, operand, require_floats, result, use_math
from armc.c.code import Code, Inexpressible
from armc.c.syntax import c_type
from armc.kernels.portable import portable
from armc.kernels.statistics import beats
from armc.schedule import Tensor

Taps = tuple[int, np.ndarray]  # the first place that a result reads along an axis, and the weights from there on


def _planes(x: Tensor) -> tuple[int, ...]:
    return math.prod(x.shape[:-2]), *x.shape[-2:]


def _along(values: list[int], axis: int) -> int:
    """One number stands for both axes."""
    return values[axis % len(values)]


def _filter(c: Code, x: Tensor, out: Tensor, taps_of: Callable[[int, int], Taps]) -> None:
    """Each result is a weighted sum of a rectangle. `taps_of` takes the axis, 0 or 1, and the result's place on it."""
    require_floats(x, out)
    c.is_exact = False
    source, target = operand(c, "x", x, _planes(x)), result(c, "out", out, _planes(out))
    places, weights, lengths = [], [], {}
    for axis, (name, place, tap) in enumerate((("row", "i", "u"), ("column", "j", "v"))):
        starts, matrix = _tables([taps_of(axis, at) for at in range(out.shape[axis - 2])], x.shape[axis - 2])
        places.append(f"{operand(c, f'first_{name}', Tensor.constant(starts))[place]} + {tap}")
        weights.append(operand(c, f"{name}_weights", Tensor.constant(matrix))[place, tap])
        lengths[tap] = matrix.shape[1]
    with loops(c, dict(zip("nij", _planes(out), strict=True))):
        c.add("float total = 0.0f;")
        with loops(c, lengths):
            c.add(f"const float weight = {' * '.join(weights)};", "if (weight != 0.0f)")
            c.add(f"    total += weight * {source['n', *places]};")
        c.add(f"{target['n', 'i', 'j']} = total;")


def _tables(taps: list[Taps], length: int) -> tuple[np.ndarray, np.ndarray]:
    """All get as many weights as the longest has, and stay inside the axis."""
    count = max(len(weights) for _, weights in taps)
    starts, matrix = np.zeros(len(taps), np.int32), np.zeros((len(taps), count), np.float32)
    for at, (first, weights) in enumerate(taps):
        starts[at] = min(first, length - count)
        matrix[at, first - starts[at] :][: len(weights)] = weights
    return starts, matrix


@portable("aten::_adaptive_avg_pool2d.out")
def _adaptive_average_pool(c: Code, x: Tensor, _: list[int], out: Tensor) -> None:
    def taps_of(axis: int, at: int) -> Taps:
        length, results = x.shape[axis - 2], out.shape[axis - 2]
        first, stop = at * length // results, -(-(at + 1) * length // results)
        return first, np.full(stop - first, 1 / (stop - first))

    _filter(c, x, out, taps_of)


@portable("aten::avg_pool2d.out")
def _average_pool(c: Code, x: Tensor, taps: list[int], stride: list[int], padding: list[int], *rest: Any) -> None:
    _, counts_padding, divisor, out = rest

    def taps_of(axis: int, at: int) -> Taps:
        length, pad = x.shape[axis - 2], _along(padding, axis)
        start = at * _along(stride or taps, axis) - pad
        end = min(start + _along(taps, axis), length + pad)
        first, stop = max(start, 0), min(end, length)
        count = end - start if counts_padding else stop - first
        if divisor:
            count = divisor if axis else 1
        return first, np.full(stop - first, 1 / count)

    _filter(c, x, out, taps_of)


def _step(length: int, results: int, aligns_corners: bool, factor: float | None) -> float:
    """Between the places that neighbouring results read. PyTorch holds it in float32."""
    if aligns_corners:
        return float(np.float32((length - 1) / (results - 1))) if results > 1 else 0.0
    return float(np.float32(1 / factor if factor else length / results))


@portable("aten::upsample_bilinear2d.vec_out")
def _bilinear(c: Code, x: Tensor, _: Any, aligns_corners: bool, factors: list[float] | None, out: Tensor) -> None:
    def taps_of(axis: int, at: int) -> Taps:
        length, results = x.shape[axis - 2], out.shape[axis - 2]
        if length == results:
            return at, np.ones(1)
        step = _step(length, results, aligns_corners, factors[axis] if factors else None)
        place = step * at if aligns_corners else max(step * (at + 0.5) - 0.5, 0)
        first = min(int(place), length - 1)
        return first, np.array([first + 1 - place, place - first]) if first < length - 1 else np.ones(1)

    _filter(c, x, out, taps_of)


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(1 - distance, 0))


def _cubic(distance: np.ndarray) -> np.ndarray:
    """Keys's, with a = -0.5."""
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return np.select([distance < 1, distance < 2], [near, far], 0)


def _antialiased(curve: Callable[[np.ndarray], np.ndarray], radius: int, c: Code, x: Tensor, *rest: Any) -> None:
    _, aligns_corners, *factors, out = rest

    def taps_of(axis: int, at: int) -> Taps:
        length, results = x.shape[axis - 2], out.shape[axis - 2]
        if length == results:
            return at, np.ones(1)
        step = _step(length, results, aligns_corners, factors[axis])
        centre, stretch = step * (at + 0.5), max(step, 1)
        first, stop = max(int(centre - radius * stretch + 0.5), 0), min(int(centre + radius * stretch + 0.5), length)
        weights = curve(np.abs(np.arange(first, stop) + 0.5 - centre) / stretch)
        return first, weights / weights.sum()

    _filter(c, x, out, taps_of)


portable("aten::_upsample_bilinear2d_aa.out")(functools.partial(_antialiased, _triangle, 1))
portable("aten::_upsample_bicubic2d_aa.out")(functools.partial(_antialiased, _cubic, 2))


@portable("aten::max_pool2d_with_indices.out")
def _max_pool(c: Code, x: Tensor, taps: list[int], stride: list[int], padding: list[int], *rest: Any) -> None:
    dilation, _, values, indices = rest
    planes, height, width = _planes(x)
    source = operand(c, "x", x, (planes, height * width))
    largest, places = result(c, "values", values, _planes(values)), result(c, "indices", indices, _planes(values))
    with loops(c, dict(zip("nij", _planes(values), strict=True))):
        c.add(f"{c_type(x.dtype)} best = 0;", "int32_t best_at = -1;")
        with loops(c, {"u": _along(taps, 0), "v": _along(taps, 1)}):
            for axis, (name, place, tap) in enumerate((("row", "i", "u"), ("column", "j", "v"))):
                step, pad, gap = (_along(each, axis) for each in (stride or taps, padding, dilation))
                c.add(f"const int32_t {name} = {place} * {step} - {pad} + {tap} * {gap};")
            with block(c, f"if (row >= 0 && row < {height} && column >= 0 && column < {width})"):
                c.add(f"const {c_type(x.dtype)} value = {source['n', f'row * {width} + column']};")
                with block(c, f"if (best_at < 0 || {beats('value', 'best', x.dtype, largest=True)})"):
                    c.add("best = value;", f"best_at = row * {width} + column;")
        c.add(f"{largest['n', 'i', 'j']} = best;", f"{places['n', 'i', 'j']} = best_at;")


_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)

_GRID_SAMPLING = """\
/* From -1 and 1 at the picture's ends to a place in pixels. */
static inline float grid_place(float at, float length, int aligns_corners)
{
    return aligns_corners ? (at + 1.0f) / 2.0f * (length - 1.0f) : ((at + 1.0f) * length - 1.0f) / 2.0f;
}

/* Padding 0 gives zeros, 1 repeats the border and 2 reflects. */
static inline float grid_padded(float at, float length, int padding, int aligns_corners)
{
    float start = aligns_corners ? 0.0f : -0.5f, span = aligns_corners ? length - 1.0f : length;
    if (padding == 2 && span > 0.0f)
        at = start + span - fabsf(fmodf(fabsf(at - start), 2.0f * span) - span);
    if (padding)
        at = at > length - 1.0f ? length - 1.0f : at > 0.0f ? at : 0.0f;
    return at;
}

/* Of a tap at this distance. Mode 0 is bilinear, 1 takes the nearest and 2 is bicubic. */
static inline float grid_weight(float distance, int mode)
{
    distance = fabsf(distance);
    if (mode != 2)
        return mode ? 1.0f : 1.0f - distance;
    if (distance <= 1.0f)
        return (1.25f * distance - 2.25f) * distance * distance + 1.0f;
    return ((-0.75f * distance + 3.75f) * distance - 6.0f) * distance + 3.0f;
}"""


@portable("aten::grid_sampler_2d.out")
def _grid_sample(c: Code, x: Tensor, grid: Tensor, mode: int, padding: int, aligns_corners: bool, out: Tensor) -> None:
    require_floats(x, grid)
    if mode not in (_BILINEAR, _NEAREST, _BICUBIC) or padding not in (_ZEROS, _BORDER, _REFLECTION):
        raise Inexpressible("its mode is unknown")
    use_math(c, "fmodf")
    c.helper(_GRID_SAMPLING)
    c.is_exact = False
    source, points, target = operand(c, "x", x), operand(c, "grid", grid), result(c, "out", out)
    lengths = {"row": number(c, x.shape[2], "float32"), "column": number(c, x.shape[3], "float32")}
    count, corners = {_BILINEAR: 2, _NEAREST: 1, _BICUBIC: 4}[mode], int(aligns_corners)

    def padded(place: str, name: str) -> str:
        return f"grid_padded({place}, {lengths[name]}, {padding}, {corners})"

    with loops(c, {"n": out.shape[0], "i": out.shape[2], "j": out.shape[3]}):
        for name, coordinate in (("row", "1"), ("column", "0")):
            place = f"grid_place({points['n', 'i', 'j', coordinate]}, {lengths[name]}, {corners})"
            c.add(f"const float at_{name} = {place if mode == _BICUBIC else padded(place, name)};")
            first = f"rintf(at_{name})" if mode == _NEAREST else f"floorf(at_{name}) - {count // 2 - 1}.0f"
            c.add(f"const float first_{name} = {first};")
        with loops(c, {"k": out.shape[1]}):
            c.add(f"{target['n', 'k', 'i', 'j']} = 0.0f;")
        with loops(c, {"u": count, "v": count}):
            c.add("float row = first_row + (float)u, column = first_column + (float)v;")
            c.add(f"const float weight = grid_weight(row - at_row, {mode}) * grid_weight(column - at_column, {mode});")
            if mode == _BICUBIC:  # it pads each tap, and not the point
                c.add(*(f"{name} = {padded(name, name)};" for name in lengths))
            is_inside = " && ".join(f"{name} >= 0.0f && {name} < {length}" for name, length in lengths.items())
            with block(c, f"if ({is_inside})"), loops(c, {"k": out.shape[1]}):
                pixel = source["n", "k", "(int32_t)row", "(int32_t)column"]
                c.add(f"{target['n', 'k', 'i', 'j']} += weight * {pixel};")

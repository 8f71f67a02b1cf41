"""ONNX's operators on single values, shapes and indices, in plain torch.

A function takes the node's inputs by position and its attributes by name. Where a later opset turned an attribute
into an input, one parameter serves for both.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor

from armc.core.errors import Untraceable
from armc.ir.graph import Traced
from armc.readers import common_layers
from armc.readers.network import constant_value, constant_values, require

Function = TypeVar("Function", bound=Callable[..., Any])
Integers = Tensor | Sequence[int]

OPERATORS: dict[str, dict[int, Callable[..., Any]]] = {"If": {}}  # by name, and then by the opset that brought each
_TYPES: dict[int, torch.dtype] = {
    **dict.fromkeys((TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE), torch.float32),
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}
_WEIGHT_TYPES: dict[int, torch.dtype] = {TensorProto.INT4: torch.int8, TensorProto.UINT4: torch.uint8}


def reads(name: str, since: int = 1) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.setdefault(name, {})[since] = function
        return function

    return register


def function_for(name: str, opset: int) -> Callable[..., Any]:
    return OPERATORS[name][max(since for since in OPERATORS[name] if since <= opset)]


def torch_type(code: int, *, is_stored: bool = False) -> torch.dtype:
    """Every float is computed in float32."""
    known = _TYPES | _WEIGHT_TYPES if is_stored else _TYPES
    if code not in known:
        raise Untraceable(f"armc takes no tensors of type {TensorProto.DataType.Name(code).lower()}")
    return known[code]


# Functions of each value

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{
        name: getattr(torch, name.lower())
        for name in [
            "Abs",
            "Acos",
            "Acosh",
            "Asin",
            "Asinh",
            "Atan",
            "Atanh",
            "Ceil",
            "Cos",
            "Cosh",
            "Erf",
            "Exp",
            "Floor",
            "IsNaN",
            "Log",
            "Neg",
            "Reciprocal",
            "Relu",
            "Round",
            "Sigmoid",
            "Sign",
            "Sin",
            "Sinh",
            "Sqrt",
            "Tan",
            "Tanh",
        ]
    },
    "BitwiseNot": torch.bitwise_not,
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "Mish": F.mish,
    "Not": torch.logical_not,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "MatMul": torch.matmul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "Pow": common_layers.power,
    "PRelu": common_layers.prelu,
    "Sub": torch.sub,
    "Sum": torch.add,
    "Xor": torch.logical_xor,
}


def _of_one(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)  # torch's own functions have no signature to hold the attributes against


def _of_several(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: functools.reduce(function, operands)


OPERATORS |= {name: {1: _of_one(function)} for name, function in _UNARY.items()}
OPERATORS |= {name: {1: _of_several(function)} for name, function in _BINARY.items()}


@reads("Mean")
def mean(*operands: Tensor) -> Tensor:
    return functools.reduce(torch.add, operands) / len(operands)


@reads("Div")
def div(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


@reads("Mod")
def mod(x: Tensor, y: Tensor, fmod: int = 0) -> Tensor:
    return torch.fmod(x, y) if fmod else torch.remainder(x, y)


@reads("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)


@reads("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if low is None and high is None:
        return x
    if isinstance(low, Traced) or isinstance(high, Traced):
        return torch.clamp(x, low, high)
    ends = [None if end is None else constant_value(end, "limit") for end in (low, high)]
    return torch.clamp(x, *ends)


@reads("LeakyRelu")
def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@reads("ThresholdedRelu")
def thresholded_relu(x: Tensor, alpha: float = 1) -> Tensor:
    return F.threshold(x, alpha, 0)


@reads("Elu")
def elu(x: Tensor, alpha: float = 1) -> Tensor:
    return F.elu(x, alpha)


@reads("Celu")
def celu(x: Tensor, alpha: float = 1) -> Tensor:
    return F.celu(x, alpha)


@reads("Selu")
def selu(x: Tensor, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return F.elu(x, alpha) * gamma


@reads("Gelu")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@reads("Swish")
def swish(x: Tensor, alpha: float = 1) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


@reads("HardSigmoid")
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5:
        return F.hardsigmoid(x)
    return (x * alpha + beta).clamp(0, 1)


@reads("Dropout")
def dropout(x: Tensor, ratio: Any = None, training_mode: Tensor | None = None, seed: int = 0) -> Sequence[Tensor]:
    require(training_mode is None or not constant_value(training_mode, "mode"), "it is in training mode")
    return x, torch.ones(x.shape, dtype=torch.bool)


@reads("Cast")
def cast(x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The last two attributes are for 8-bit floats alone."""
    return x.to(torch_type(to))


@reads("CastLike")
def cast_like(x: Tensor, other: Tensor, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(other.dtype)


# Constants and shapes


@reads("Constant")
def constant(
    value: Tensor | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Tensor:
    (given,) = (each for each in (value, value_float, value_floats, value_int, value_ints) if each is not None)
    return torch.as_tensor(given, dtype=None if value_ints is None else torch.int64)


@reads("ConstantOfShape")
def constant_of_shape(shape: Tensor, value: Tensor | None = None) -> Tensor:
    value = torch.zeros(1) if value is None else value
    return torch.full(constant_values(shape, "shape"), value.item(), dtype=value.dtype)


@reads("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, last, step = (constant_value(each, "range") for each in (start, limit, delta))
    return (first + torch.arange(max(math.ceil((last - first) / step), 0)) * step).to(start.dtype)


@reads("Shape")
def shape_of(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@reads("Size")
def size_of(x: Tensor) -> Tensor:
    return torch.tensor(x.numel())


@reads("Reshape")
def reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    sizes = constant_values(shape, "shape")
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(sizes)])


@reads("Flatten")
def flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@reads("Squeeze")
def squeeze(x: Tensor, axes: Integers | None = None) -> Tensor:
    if axes is None:
        return x.squeeze()
    dims = constant_values(axes, "axes")
    require(all(x.shape[dim] == 1 for dim in dims), f"an axis that it drops from {list(x.shape)} is longer than 1")
    return x.squeeze(dims)


@reads("Unsqueeze")
def unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    dims = constant_values(axes, "axes")
    places = range(x.dim() + len(dims))
    for dim in sorted(places[dim] for dim in dims):
        x = x.unsqueeze(dim)
    return x


@reads("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.expand(torch.broadcast_shapes(x.shape, constant_values(shape, "shape")))


# Movement


@reads("Transpose")
def transpose(x: Tensor, perm: Sequence[int] | None = None) -> Tensor:
    return x.permute(list(reversed(range(x.dim()))) if perm is None else list(perm))


@reads("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@reads("Split")
def split(x: Tensor, split: Integers | None = None, axis: int = 0, *, num_outputs: int) -> Sequence[Tensor]:
    if split is None:
        return x.split(math.ceil(x.shape[axis] / num_outputs), axis)
    return x.split(constant_values(split, "split"), axis)


@reads("Slice")
def slice_(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    firsts, lasts = constant_values(starts, "start"), constant_values(ends, "end")
    dims = range(len(firsts)) if axes is None else constant_values(axes, "axes")
    strides = [1] * len(firsts) if steps is None else constant_values(steps, "step")
    for dim, first, last, stride in zip(dims, firsts, lasts, strides, strict=True):
        x = common_layers.sliced(x, dim, slice(max(first, -x.shape[dim]), last, stride))
    return x


@reads("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(constant_values(repeats, "repeats"))


@reads("Pad")
def pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, mode: str = "constant"
) -> Tensor:
    require(mode in ("constant", "reflect", "edge", "wrap"), f"its mode is {mode}")
    amounts = constant_values(pads, "padding")
    dims = range(x.dim()) if axes is None else constant_values(axes, "axes")
    ends = [(0, 0)] * x.dim()
    for dim, before, after in zip(dims, amounts[: len(dims)], amounts[len(dims) :], strict=True):
        ends[dim] = before, after
    fill = 0 if value is None or not value.numel() else constant_value(value, "value")
    return common_layers.pad(x, ends, mode, fill)


@reads("DepthToSpace")
def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    return F.pixel_shuffle(x, blocksize) if mode == "CRD" else common_layers.depth_to_space(x, blocksize)


@reads("SpaceToDepth")
def space_to_depth(x: Tensor, blocksize: int) -> Tensor:
    return common_layers.space_to_depth(x, blocksize)


@reads("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else constant_value(k, "diagonal")
    return x.triu(diagonal) if upper else x.tril(diagonal)


# Indices


def _from_the_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


@reads("Gather")
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return common_layers.gather(x, indices, axis)


@reads("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_the_start(indices, x.shape[axis]))


@reads("GatherND")
def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    require(not batch_dims, "it has batch_dims")
    return common_layers.gather_nd(x, indices)


@reads("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none") -> Tensor:
    require(reduction in ("none", "add"), f"it reduces by {reduction}")
    scatter = torch.scatter_add if reduction == "add" else torch.scatter
    return scatter(x, axis, _from_the_start(indices, x.shape[axis]), updates)


@reads("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    require(reduction in ("none", "add"), f"it reduces by {reduction}")
    places = indices.reshape(-1, indices.shape[-1])
    updates = updates.reshape(len(places), *x.shape[indices.shape[-1] :])
    box = _as_box(places, x.shape) if reduction == "none" else None
    if box is None:
        return x.index_put(places.unbind(1), updates, accumulate=reduction == "add")
    return _written(x, box, updates.reshape(*map(len, box), *updates.shape[1:]))


def _as_box(places: Tensor, shape: Sequence[int]) -> list[range] | None:
    """torch.onnx writes `x[:, a:b] = y` as a list of every place in that box."""
    if isinstance(places, Traced) or not places.numel():
        return None
    box = [range(first, last + 1) for first, last in zip(places[0].tolist(), places[-1].tolist(), strict=True)]
    is_inside = all(each.start >= 0 and each.stop <= size for each, size in zip(box, shape, strict=False))
    if not is_inside or math.prod(map(len, box)) != len(places):
        return None
    listed = torch.cartesian_prod(*(torch.arange(each.start, each.stop) for each in box))
    return box if torch.equal(listed.reshape(places.shape), places) else None


def _written(x: Tensor, box: Sequence[range], updates: Tensor, dim: int = 0) -> Tensor:
    if dim == len(box):
        return updates
    part = box[dim]
    inner = _written(x.narrow(dim, part.start, len(part)), box, updates, dim + 1)
    return x.slice_scatter(inner, dim, part.start, part.stop)


@reads("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    count = int(constant_value(depth, "depth"))
    is_hot = _from_the_start(indices.long(), count).unsqueeze(-1) == torch.arange(count)
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)


# Reductions

_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "ReduceL1": lambda x, dims: x.abs().sum(dims, keepdim=True),
    "ReduceL2": lambda x, dims: x.square().sum(dims, keepdim=True).sqrt(),
    "ReduceLogSum": lambda x, dims: x.sum(dims, keepdim=True).log(),
    "ReduceLogSumExp": lambda x, dims: x.logsumexp(dims, keepdim=True),
    "ReduceMax": lambda x, dims: x.amax(dims, keepdim=True),
    "ReduceMean": lambda x, dims: x.mean(dims, keepdim=True),
    "ReduceMin": lambda x, dims: x.amin(dims, keepdim=True),
    "ReduceProd": lambda x, dims: functools.reduce(lambda rest, dim: rest.prod(dim, keepdim=True), dims, x),
    "ReduceSum": lambda x, dims: x.sum(dims, keepdim=True),
    "ReduceSumSquare": lambda x, dims: x.square().sum(dims, keepdim=True),
}


def _reduction(reduce: Callable[[Tensor, list[int]], Tensor]) -> Callable[..., Tensor]:
    def function(x: Tensor, axes: Integers | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        dims = [] if axes is None else constant_values(axes, "axes")
        if not dims and noop_with_empty_axes:  # a square or a logarithm still applies
            return reduce(x.unsqueeze(0), [0]).squeeze(0).to(x.dtype)
        dims = dims or list(range(x.dim()))
        result = reduce(x, dims).to(x.dtype)
        return result if keepdims else result.squeeze(dims)

    return function


def _place_of(extreme: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - extreme(x.flip(axis), axis, bool(keepdims))
        return extreme(x, axis, bool(keepdims))

    return function


OPERATORS |= {name: {1: _reduction(reduce)} for name, reduce in _REDUCTIONS.items()}
OPERATORS |= {"ArgMax": {1: _place_of(torch.argmax)}, "ArgMin": {1: _place_of(torch.argmin)}}


@reads("CumSum")
def cumulative_sum(x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return common_layers.cumulative_sum(x, constant_value(axis, "axis"), bool(exclusive), bool(reverse))


@reads("TopK")
def top_k(x: Tensor, k: Tensor, axis: int = -1, largest: int = 1, sorted: int = 1) -> Sequence[Tensor]:
    return common_layers.top_k(x, constant_value(k, "k"), axis, bool(largest))


@reads("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)

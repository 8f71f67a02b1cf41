"""Functions of one value. However many operators spell one out, it is a single lookup in a table."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from armc.core.errors import Refusal
from armc.core.qparams import INT16, INT32, QParams
from armc.core.torch_private import OpOverload
from armc.ir.graph import Lowering, Node, Traced
from armc.ir.interfaces import ChannelWise
from armc.ir.planned import Range
from armc.ops.registry import CONVERSIONS, declare
from armc.tosa import build
from armc.tosa.dialect import Value
from armc.tosa.integers import as_small_float, small_float_values

# What TOSA computes in float. On a float target, every other function is written with these.
_FLOAT_OPERATORS = ("exp", "log", "tanh", "sigmoid", "erf", "sin", "cos", "rsqrt", "reciprocal", "floor", "ceil", "abs")
_KNOTS = np.arange(-32768, 32769, 128)
ZOOM = 32
_MOST_LEVELS = 64


@dataclass(frozen=True, eq=False)
class Table(ChannelWise):
    function: Callable[[Tensor], Tensor]
    name: str | None = None  # of the ATen operator, unless it stands for several
    domain: Range | None = None  # what its operand cannot leave, whatever the input
    pointwise = True

    def evaluate(self, x: Tensor) -> Tensor:
        return self.function(x)

    def keeps_channels_apart(self, node: Node) -> bool:
        return True

    def channel_ranges(self, node: Node, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """From points as dense as a table's."""
        values = self.function(torch.lerp(low, high, torch.linspace(0, 1, len(_KNOTS))[:, None]))
        return values.amin(0), values.amax(0)

    def lower(self, ctx: Lowering, node: Node, x: Value) -> Value:
        if not x.qparams.is_float:
            return tabulate(ctx, x, self.function, node.qparams, node.inputs[0], self.domain, node.plan.tolerance)
        if not self.name or self.name not in _FLOAT_OPERATORS:
            raise Refusal(f"TOSA has no float operator for {self.name}")
        return build.unary(self.name.upper(), x, x.qparams)


def sample(function: Callable[[Tensor], Tensor], points: np.ndarray) -> np.ndarray:
    """The function at sorted points. Where it is undefined, the nearest defined value stands in."""
    values = function(torch.from_numpy(points).float()).double().numpy().reshape(-1)
    defined = np.flatnonzero(~np.isnan(values))
    if not len(defined):
        return np.zeros_like(values)
    return np.asarray(values[defined[np.searchsorted(defined, np.arange(len(values))).clip(max=len(defined) - 1)]])


def table_entries(function: Callable[[Tensor], Tensor], x: QParams, out: QParams) -> np.ndarray:
    return out.encode(sample(function, x.decode(np.arange(-128, 128))))


def tabulate(
    ctx: Lowering,
    x: Value,
    function: Callable[[Tensor], Tensor],
    out: QParams,
    source: Node,
    domain: Range | None = None,
    tolerance: float = 0.0,
) -> Value:
    if x.dtype == out.dtype == "int8":
        return build.lookup(x, table_entries(function, x.qparams, out), out)
    fine = out if out.dtype == "int16" else QParams.covering(*out.bounds, "int16")
    if x.dtype == "int32":  # a power, whose table is as fine at 1 as at 2**30
        table = fine.encode(sample(function, x.qparams.decode(small_float_values(_KNOTS)))).astype(np.int64)
        lookup = build.lookup if ctx.target.has_int16 else _gathered
        return build.requantize(lookup(as_small_float(x), _limit_slopes(table), fine), out)
    zooms = [ZOOM] if x.dtype == "int16" else []
    if x.dtype == "int16" and _is_staircase(function, x.qparams):
        # Straight pieces would give values between its levels, so the operand is rounded to the nearest knot.
        # The copy keeps the two rescales from being merged into none.
        knots = build.copied(build.requantize(x, QParams("int16", x.qparams.scale * 128)))
        zooms, x = [], build.requantize(knots, x.qparams)
    x = build.as_int16(x)  # each code lands on a knot
    operand = x.qparams

    def exact(codes: np.ndarray) -> np.ndarray:
        return fine.encode(sample(function, operand.decode(codes))).astype(np.int64)

    tables = {1: _limit_slopes(exact(_KNOTS))}
    low, high = source.bounds or _plausible_range(source)
    for zoom in zooms:
        # 1/x and its kin bend too fast near zero for 512 straight pieces. A further table, zoomed in, adds the rest.
        near = _KNOTS / zoom
        missed = exact(near) - sum(np.interp(near * each, _KNOTS, table) for each, table in tables.items())
        reached = (near * operand.scale >= low) & (near * operand.scale <= high)
        allowed = np.maximum(np.abs(exact(near)) / 256, max(2 * out.scale, tolerance) / fine.scale)
        if np.any(np.abs(missed[reached]) > allowed[reached]):
            tables[zoom] = _limit_slopes(INT16.encode(missed).astype(np.int64))
    parts = []
    for zoom, table in tables.items():
        codes = build.requantize(x, QParams("int16", operand.scale / zoom))
        reads = domain and _entries_read(domain, codes.qparams)
        parts.append(build.lookup(codes, table, fine, reads) if ctx.target.has_int16 else _gathered(codes, table, fine))
    return build.requantize(
        functools.reduce(lambda total, part: build.elementwise("ADD", [total, part], fine), parts), out
    )


def _is_staircase(function: Callable[[Tensor], Tensor], x: QParams) -> bool:
    """Whether it takes only a few values, as a comparison does."""
    levels = np.unique(sample(function, x.decode(np.arange(-32768, 32768, 16))))
    return 1 < len(levels) <= _MOST_LEVELS


def _entries_read(domain: Range, x: QParams) -> range:
    low, high = (x.encode(domain) - _KNOTS[0]) / 128
    return range(math.floor(low), math.ceil(high) + 1)


def _plausible_range(node: Node) -> tuple[float, float]:
    low, high = node.plan.seen or node.qparams.bounds
    return min(low, low / 4), max(high, high / 4)


def _limit_slopes(codes: np.ndarray) -> np.ndarray:
    """The step between two entries must fit int16 too. Only a pole is that steep."""
    codes = codes.copy()
    for at in np.flatnonzero(np.abs(np.diff(codes)) > 32767):
        pole = at if abs(codes[at]) >= abs(codes[at + 1]) and at != len(codes) // 2 - 1 else at + 1
        codes[pole] = 0
    return np.maximum(codes, -32767)


def _gathered(x: Value, table: np.ndarray, out: QParams) -> Value:
    """An int16 TABLE needs TOSA's int16 extension. This is the same arithmetic without it."""

    def apply(op: str, x: Value, other: Value | int) -> Value:
        return build.elementwise(op, [x, build.scalar(other, x) if isinstance(other, int) else other], INT32)

    codes = apply("ADD", build.rescale(x, 1, INT32), 32768)
    index = build.reshape(apply("ARITHMETIC_RIGHT_SHIFT", codes, 7), (1, -1))
    base, slope = (
        build.reshape(Value("GATHER", [build.raw_constant(each.reshape(1, -1, 1), INT32), index], INT32), x.shape)
        for each in (table[:-1] * 128, np.diff(table))
    )
    return build.rescale(apply("ADD", base, apply("MUL", slope, apply("BITWISE_AND", codes, 127))), 2**-7, out)


def as_table(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], *, quantized: bool) -> Tensor | None:
    """Any pointwise operator from one float tensor, and scalars, to floats."""
    name = func.overloadpacket.__name__
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    traced = [each for each in tensors if isinstance(each, Traced)]
    listed = name in CONVERSIONS and CONVERSIONS[name].is_table
    if not (listed or torch.Tag.pointwise in func.tags) or torch.Tag.nondeterministic_seeded in func.tags:
        return None
    if len(traced) != 1 or not any(each is traced[0] for each in args):
        return None
    x, place = traced[0], next(n for n, each in enumerate(args) if each is traced[0])
    if any(each is not x and (each.numel() != 1 or each.dim() > x.dim()) for each in tensors):
        return None
    others = [None if each is x else each.reshape(()) if isinstance(each, Tensor) else each for each in args]

    def function(values: Tensor) -> Any:
        return func(*others[:place], values, *others[place + 1 :], **kwargs)

    probe = function(torch.ones(1, dtype=x.dtype))
    if not isinstance(probe, Tensor) or not probe.is_floating_point():
        return None
    if not quantized and name not in _FLOAT_OPERATORS:
        return _IN_FLOAT[name](x.float(), **kwargs) if name in _IN_FLOAT and place == 0 else None
    return Table(function, name)(x.float())


def _round(x: Tensor, decimals: int = 0) -> Tensor:
    """Halves go to the even neighbour."""
    x = x * 10.0**decimals
    up = torch.floor(x + 0.5)
    return torch.where(up - x == 0.5, 2 * torch.floor(up / 2), up) / 10.0**decimals


_IN_FLOAT: dict[str, Callable[..., Tensor]] = {
    "round": _round,
    "sqrt": lambda x: torch.rsqrt(x).reciprocal(),
    "exp2": lambda x: torch.exp(x * np.log(2)),
    "expm1": lambda x: torch.exp(x) - 1,
    "log2": lambda x: torch.log(x) / np.log(2),
    "log10": lambda x: torch.log(x) / np.log(10),
    "log1p": lambda x: torch.log(x + 1),
    "sinh": lambda x: (torch.exp(x) - torch.exp(-x)) / 2,
    "cosh": lambda x: (torch.exp(x) + torch.exp(-x)) / 2,
    "tan": lambda x: torch.sin(x) / torch.cos(x),
    "asinh": lambda x: torch.sign(x) * torch.log(x.abs() + torch.sqrt(x * x + 1)),
    "acosh": lambda x: torch.log(x + torch.sqrt(x * x - 1)),
    "atanh": lambda x: torch.log((1 + x) / (1 - x)) / 2,
    "erfc": lambda x: 1 - torch.erf(x),
    "sign": lambda x: (x > 0).float() - (x < 0).float(),
    "trunc": lambda x: torch.where(x < 0, torch.ceil(x), torch.floor(x)),
}


declare(
    "sigmoid tanh gelu silu mish elu selu celu leaky_relu hardsigmoid hardswish softplus log_sigmoid logit hardshrink "
    "softshrink threshold exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal erf erfc tan sinh cosh "
    "asinh acosh atanh round frac sign",
    __name__,
    is_table=True,
)
declare("asin acos atan erfinv", __name__, lambda target: "quantized only" if target.has_float else "", is_table=True)

"""Kernels with int16 on one side or both. ExecuTorch has none like them, so only the C calls these.

Most end alike: code = clamp((sum * multiplier + offset) >> shift), in 64 bits. The offset holds the bias, the zero
points and the half that rounds.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from armc import codegen
from armc.c.code import Code
from armc.codegen.routines import c_routine, rounded_up
from armc.kernels.call import Kernel, Overlap
from armc.schedule import Tensor

Read = Callable[[Tensor], np.ndarray]

# Rough figures for the instructions of the compiled C, by the family of the core.
_FINISH = {"scalar": 95, "DSP": 24, "MVE": 20}  # from a sum to a stored code
_PRODUCT_IN_A_DOT = {"scalar": 5.2, "DSP": 2.2, "MVE": 0.5}
_PLAIN_PRODUCT = {"scalar": 14, "DSP": 6, "MVE": 5}
_CALL_OF_A_DOT, _GATHERED_VALUE, _TAP, _LOOK_UP = 16, 5, 14, 18
_DOT_STEP = 8  # a dot product takes so many values at a time

_DOT = """\
#if {condition}
#include <{header}>
#endif
/* Of a multiple of 8 values. */
static int64_t dot16(const any_int16_t *x, const int8_t *weights, int32_t count)
{{
    int64_t sum = 0;
    for (; count > 0; count -= 8, x += 8, weights += 8) {{
#if {condition}
        {statements}
#else
        sum += {portable};
#endif
    }}
    return sum;
}}"""
_DOT_LOOPS = {
    "scalar": {"condition": "0", "header": "stdint.h", "statements": ""},
    "DSP": {
        "condition": "defined(__ARM_FEATURE_SIMD32)",
        "header": "arm_acle.h",
        "statements": """typedef int32_t __attribute__((may_alias)) word;
        const word *pairs = (const word *)(const void *)x, *fours = (const word *)(const void *)weights;
        sum = __smlald(pairs[0], __sxtb16(fours[0]), sum);
        sum = __smlald(pairs[1], __sxtb16(fours[0] >> 8), sum);
        sum = __smlald(pairs[2], __sxtb16(fours[1]), sum);
        sum = __smlald(pairs[3], __sxtb16(fours[1] >> 8), sum);""",
    },
    "MVE": {
        "condition": "defined(__ARM_FEATURE_MVE)",
        "header": "arm_mve.h",
        "statements": """__asm volatile("" ::: "memory"); /* the load's type does not say that it reads the column */
        sum = vmlaldavaq_s16(sum, vldrhq_s16(x), vldrbq_s16(weights));""",
    },
}


def _use_dot(c: Code, weights: np.ndarray) -> np.ndarray:
    """Defines `dot16`, and gives the rows of weights as it takes them. Their zeros meet what the column held before."""
    weights = np.pad(weights, [(0, 0), (0, -weights.shape[1] % _DOT_STEP)])
    order = [0, 2, 1, 3, 4, 6, 5, 7] if c.family == "DSP" else list(range(_DOT_STEP))  # as SXTB16 takes words apart
    portable = " + ".join(f"x[{at}] * weights[{order.index(at)}]" for at in range(_DOT_STEP))
    c.aliasing("int16")
    c.helper(_DOT.format(**_DOT_LOOPS[c.family or "scalar"], portable=portable))
    return weights.reshape(-1, _DOT_STEP)[:, order]


def _finished(sums: np.ndarray, shift: int, out: Tensor) -> list[np.ndarray]:
    limits = np.iinfo(out.dtype)
    return [np.clip(sums >> shift, limits.min, limits.max).astype(out.dtype)]


def _clamped(variable: str, dtype: str) -> str:
    limits = np.iinfo(dtype)
    return f"{variable} < {limits.min} ? {limits.min} : {variable} > {limits.max} ? {limits.max} : {variable}"


class _Wide(Kernel):
    def estimate(self, family: str) -> float:
        """Of the instructions of its C."""
        raise NotImplementedError

    def instructions(self, family: str) -> int:
        return round(self.estimate(family))

    def _call(self, c: Code, comment: str, body: str, **arguments: np.ndarray | int) -> None:
        """Layers whose bodies are alike share a function. Its parameters are the tensors, and then the arguments."""
        tensors = {name: getattr(self, name) for name in ("x", "y", "out", "scratch") if hasattr(self, name)}
        kinds = {name: c.aliasing(tensor.dtype) for name, tensor in tensors.items()}
        kinds |= {name: f"const {kind}" for name, kind in kinds.items() if name in ("x", "y")}
        parameters = [f"{kind} *{name}" for name, kind in kinds.items()]
        values: list[codegen.Constant | int] = []
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                parameters.append(f"const {value.dtype.name}_t *{name}")
                values.append(codegen.Constant(name, f"{value.dtype.name}_t", value.tobytes()))
            else:
                parameters.append(f"{'int64_t' if name == 'offset' else 'int32_t'} {name}")
                values.append(value)
        stem = self.operator.removeprefix("armc::")
        routine = c_routine(stem, comment, parameters, body, self.estimate(c.family or "DSP"))
        kernel = codegen.Kernel(routine, tuple(values))
        c.call_generated(kernel, *(c.pointer(kinds[name], tensor) for name, tensor in tensors.items()))
        c.spend(kernel.cost)

    def _stored(self, c: Code, value: str) -> str:
        """The C that saturates a value of 64 bits to the result's type."""
        dtype = self.out.dtype
        c.helper(
            f"static inline {dtype}_t saturated_{dtype}(int64_t value)\n{{\n"
            f"    return ({dtype}_t)({_clamped('value', dtype)});\n}}"
        )
        return f"saturated_{dtype}({value})"


def _windows(
    x: np.ndarray, out: Tensor, taps: Sequence[int], stride: list[int], padding: list[int], dilation: Sequence[int]
) -> Iterator[np.ndarray]:
    """For each tap, row by row, what it reads for every pixel of the result. The padding is zero."""
    spans = [(out.shape[1 + axis] - 1) * stride[axis] + 1 for axis in (0, 1)]
    ends = [spans[axis] + (taps[axis] - 1) * dilation[axis] - padding[axis] for axis in (0, 1)]
    padded = np.pad(x, [(0, 0), *((padding[axis], max(ends[axis] - x.shape[1 + axis], 0)) for axis in (0, 1)), (0, 0)])
    for row, column in np.ndindex(*taps):
        top, left = row * dilation[0], column * dilation[1]
        yield padded[:, top : top + spans[0] : stride[0], left : left + spans[1] : stride[1]]


def _for_each_window(
    call: "WideConvolution | WidePool", taps: Sequence[int], dilation: Sequence[int], groups: int, *parts: str
) -> str:
    """The C of the loops. The parts come before a window, for each of its taps, and after it.

    For a tap, `at` is the place in x of the first channel of the group, unless it is not `is_inside`.
    """
    before, each_tap, after = parts
    (_, height, width, channels), (batch, rows, columns, _) = call.x.shape, call.out.shape
    return f"""
        for (int32_t n = 0; n < {batch}; n++, x += {height * width * channels})
        for (int32_t i = 0; i < {rows}; i++)
        for (int32_t j = 0; j < {columns}; j++)
        for (int32_t group = 0; group < {groups}; group++) {{
            {before}
            for (int32_t u = 0; u < {taps[0]}; u++)
            for (int32_t v = 0; v < {taps[1]}; v++) {{
                const int32_t row = i * {call.stride[0]} + u * {dilation[0]} - {call.padding[0]};
                const int32_t column = j * {call.stride[1]} + v * {dilation[1]} - {call.padding[1]};
                const int is_inside = row >= 0 && row < {height} && column >= 0 && column < {width};
                const int32_t at = (row * {width} + column) * {channels} + group * {channels // groups};
                {each_tap}
            }}
            {after}
        }}"""


@dataclass(eq=False)
class WideConvolution(_Wide):
    """Plain, grouped or depthwise, with int8 weights. A linear layer is one with a single tap."""

    NAME = "armc::wide_convolution.out"

    x: Tensor
    weights: Tensor  # outputs, height, width, inputs of a group
    stride: list[int]
    padding: list[int]  # above and to the left. The result's shape implies the rest
    dilation: list[int]
    input_zero_point: int
    multipliers: Tensor
    offsets: Tensor
    shift: int
    scratch: Tensor
    out: Tensor

    @property
    def _groups(self) -> int:
        return self.x.shape[3] // self.weights.shape[3]

    @property
    def _is_depthwise(self) -> bool:
        return self.weights.shape[3] == 1 and self.weights.shape[0] == self._groups

    @property
    def _column_length(self) -> int:
        return rounded_up(self.weights.size // self.weights.shape[0], _DOT_STEP)

    def prepare(self, family: str) -> None:
        self.scratch = Tensor("int16", (0 if self._is_depthwise else self._column_length,))

    def estimate(self, family: str) -> float:
        taps, windows = math.prod(self.weights.shape[1:3]), math.prod(self.out.shape[:3]) * self._groups
        if self._is_depthwise:
            return self.out.size * (taps * (_TAP + _PLAIN_PRODUCT[family]) + _FINISH[family])
        gathering = taps * _TAP + self._column_length * _GATHERED_VALUE
        dot = _CALL_OF_A_DOT + self._column_length * _PRODUCT_IN_A_DOT[family]
        return windows * gathering + self.out.size * (dot + _FINISH[family])

    def reference(self, read: Read) -> list[np.ndarray]:
        """In float64, which holds these sums exactly and has the faster products."""
        outputs, *taps, depth = self.weights.shape
        by_tap = self.weights.values.reshape(self._groups, -1, math.prod(taps), depth).transpose(2, 0, 3, 1)
        centred = read(self.x).astype(np.float64) - self.input_zero_point
        windows = _windows(centred, self.out, taps, self.stride, self.padding, self.dilation)
        sums = np.zeros((self._groups, math.prod(self.out.shape[:3]), outputs // self._groups))
        for codes, weights in zip(windows, by_tap, strict=True):
            sums += codes.reshape(-1, self._groups, depth).swapaxes(0, 1) @ weights.astype(np.float64)
        whole = sums.swapaxes(0, 1).reshape(-1, outputs).astype(np.int64)
        return _finished(whole * self.multipliers.values + self.offsets.values, self.shift, self.out)

    def write_c(self, c: Code) -> None:
        outputs, *taps, depth = self.weights.shape
        weights, length, each_group = self.weights.values, self._column_length, outputs // self._groups
        if self._is_depthwise:
            parts = (
                "int64_t sum = 0;",
                f"if (is_inside) sum += (x[at] - zero_point) * weights[(group * {taps[0]} + u) * {taps[1]} + v];",
                f"*out++ = {self._stored(c, '(sum * multipliers[group] + offsets[group]) >> shift')};",
            )
        else:
            weights = _use_dot(c, weights.reshape(outputs, -1))
            total = f"dot16(scratch, weights + k * {length}, {length}) * multipliers[k] + offsets[k]"
            parts = (
                "any_int16_t *next = scratch;",
                f"for (int32_t k = 0; k < {depth}; k++) *next++ = (int16_t)(is_inside ? x[at + k] - zero_point : 0);",
                f"for (int32_t k = group * {each_group}; k < (group + 1) * {each_group}; k++)\n"
                f"                *out++ = {self._stored(c, f'({total}) >> shift')};",
            )
        self._call(
            c,
            f"A convolution from {self.x.dtype} to {self.out.dtype}.",
            _for_each_window(self, taps, self.dilation, self._groups, *parts),
            weights=weights,
            multipliers=self.multipliers.values,
            offsets=self.offsets.values,
            zero_point=self.input_zero_point,
            shift=self.shift,
        )


@dataclass(eq=False)
class WidePool(_Wide):
    """The largest value of each window, or its mean without the padding, whose ties round up."""

    NAME = "armc::wide_pool.out"

    x: Tensor
    taps: list[int]
    stride: list[int]
    padding: list[int]
    takes_largest: bool
    out: Tensor

    def estimate(self, family: str) -> float:
        return self.out.size * (math.prod(self.taps) * (_TAP + 2) + (0 if self.takes_largest else _FINISH[family]))

    def reference(self, read: Read) -> list[np.ndarray]:
        lifted = read(self.x).astype(np.int64) + 2**15  # so that the padding is the least of all
        values, inside = (
            np.stack(list(_windows(each, self.out, self.taps, self.stride, self.padding, (1, 1))))
            for each in (lifted, np.ones_like(lifted))
        )
        counts = np.maximum(inside.sum(0), 1)
        pooled = values.max(0) if self.takes_largest else (values.sum(0) + counts // 2) // counts
        return _finished(pooled - 2**15, 0, self.out)

    def write_c(self, c: Code) -> None:
        if self.takes_largest:
            parts = "int32_t best = -32768;", "if (is_inside && x[at] > best) best = x[at];", "*out++ = (int16_t)best;"
        else:
            kind = "uint32_t" if math.prod(self.taps) < 2**16 else "uint64_t"
            parts = (
                f"{kind} sum = 0, count = 0;",
                f"if (is_inside) sum += ({kind})(x[at] + 32768), count++;",
                "*out++ = (int16_t)((count ? (int32_t)((sum + count / 2) / count) : 0) - 32768);",
            )
        self._call(c, "A pool of int16.", _for_each_window(self, self.taps, (1, 1), self.x.shape[3], *parts))


@dataclass(eq=False)
class WideMatMul(_Wide):
    """Each row of x with each row of y, for a batch of both."""

    NAME = "armc::wide_matmul.out"

    x: Tensor
    x_zero_point: int
    y: Tensor
    y_zero_point: int
    multiplier: int
    offset: int
    shift: int
    out: Tensor

    def estimate(self, family: str) -> float:
        return self.out.size * (self.x.shape[2] * (_PLAIN_PRODUCT[family] + 2) + _FINISH[family])

    def reference(self, read: Read) -> list[np.ndarray]:
        left, right = read(self.x).astype(np.float64), read(self.y).astype(np.float64)
        sums = ((left - self.x_zero_point) @ (right - self.y_zero_point).swapaxes(1, 2)).astype(np.int64)
        return _finished(sums * self.multiplier + self.offset, self.shift, self.out)

    def write_c(self, c: Code) -> None:
        (batch, rows, depth), columns = self.x.shape, self.y.shape[1]
        body = f"""
            for (int32_t n = 0; n < {batch}; n++, y += {columns * depth})
            for (int32_t i = 0; i < {rows}; i++, x += {depth})
            for (int32_t j = 0; j < {columns}; j++) {{
                int64_t sum = 0;
                for (int32_t k = 0; k < {depth}; k++)
                    sum += (x[k] - x_zero) * (y[j * {depth} + k] - y_zero);
                *out++ = {self._stored(c, "(sum * multiplier + offset) >> shift")};
            }}"""
        zeros = {"x_zero": self.x_zero_point, "y_zero": self.y_zero_point}
        rescale = {"multiplier": self.multiplier, "offset": self.offset, "shift": self.shift}
        self._call(c, "A product of matrices.", body, **zeros, **rescale)


class _Elementwise(_Wide):
    """A second operand may be one row, which serves every row of the first."""

    def estimate(self, family: str) -> float:
        return self.out.size * (_FINISH[family] + (len(self.operands) - 1) * _PLAIN_PRODUCT[family])

    def overlaps(self) -> list[Overlap]:
        whole = [x for x in self.operands if x.size == self.out.size]
        return [Overlap(self.out, x, max(self.out.nbytes - x.nbytes, 0)) for x in whole]

    def _rows(self, read: Read) -> list[np.ndarray]:
        return [read(x).astype(np.int64).reshape(-1, self.operands[-1].size) for x in self.operands]

    def _by_rows(self, c: Code, total: str) -> str:
        row = self.operands[-1].size
        return f"""
            for (int32_t i = 0; i < {self.out.size // row}; i++, x += {row})
                for (int32_t k = 0; k < {row}; k++)
                    *out++ = {self._stored(c, f"({total} + offset) >> shift")};"""


@dataclass(eq=False)
class WideAdd(_Elementwise):
    NAME = "armc::wide_add.out"

    x: Tensor
    x_multiplier: int
    y: Tensor
    y_multiplier: int
    offset: int
    shift: int
    out: Tensor

    def reference(self, read: Read) -> list[np.ndarray]:
        x, y = self._rows(read)
        return _finished(x * self.x_multiplier + y * self.y_multiplier + self.offset, self.shift, self.out)

    def write_c(self, c: Code) -> None:
        body = self._by_rows(c, "(int64_t)x[k] * x_multiplier + (int64_t)y[k] * y_multiplier")
        multipliers = {"x_multiplier": self.x_multiplier, "y_multiplier": self.y_multiplier}
        self._call(c, "A sum of two tensors.", body, **multipliers, offset=self.offset, shift=self.shift)


@dataclass(eq=False)
class WideMultiply(_Elementwise):
    NAME = "armc::wide_multiply.out"

    x: Tensor
    x_zero_point: int
    y: Tensor
    y_zero_point: int
    multiplier: int
    offset: int
    shift: int
    out: Tensor

    def reference(self, read: Read) -> list[np.ndarray]:
        x, y = self._rows(read)
        products = (x - self.x_zero_point) * (y - self.y_zero_point)
        return _finished(products * self.multiplier + self.offset, self.shift, self.out)

    def write_c(self, c: Code) -> None:
        body = self._by_rows(c, "(int64_t)((x[k] - x_zero) * (y[k] - y_zero)) * multiplier")
        zeros = {"x_zero": self.x_zero_point, "y_zero": self.y_zero_point}
        rescale = {"multiplier": self.multiplier, "offset": self.offset, "shift": self.shift}
        self._call(c, "A product of two tensors.", body, **zeros, **rescale)


@dataclass(eq=False)
class WideAffine(_Elementwise):
    """A multiplier and an offset for each channel of [outer, channels, inner], and then a clamp."""

    NAME = "armc::wide_affine.out"

    x: Tensor
    multipliers: Tensor
    offsets: Tensor
    shift: int
    low: int
    high: int
    out: Tensor

    def reference(self, read: Read) -> list[np.ndarray]:
        sums = read(self.x).astype(np.int64) * self.multipliers.values[:, None] + self.offsets.values[:, None]
        return _finished(np.clip(sums >> self.shift, self.low, self.high), 0, self.out)

    def write_c(self, c: Code) -> None:
        outer, channels, inner = self.x.shape
        body = f"""
            for (int32_t i = 0; i < {outer}; i++)
            for (int32_t k = 0; k < {channels}; k++)
            for (int32_t j = 0; j < {inner}; j++) {{
                const int64_t code = ((int64_t)*x++ * multipliers[k] + offsets[k]) >> shift;
                *out++ = ({self.out.dtype}_t)(code < low ? low : code > high ? high : code);
            }}"""
        rescale = {"multipliers": self.multipliers.values, "offsets": self.offsets.values}
        self._call(
            c, "Scales and shifts each channel.", body, **rescale, shift=self.shift, low=self.low, high=self.high
        )


@dataclass(eq=False)
class WideTable(_Elementwise):
    """It interpolates between entries, which stand for evenly spaced codes from the least to one past the largest."""

    NAME = "armc::wide_table.out"

    x: Tensor
    table: Tensor  # int32, in steps of int16, or in 256ths of a step of int8
    out: Tensor

    @property
    def _bits(self) -> tuple[int, int]:
        """Those of a code that lie between two entries, and those of an entry that lie below a step of the result."""
        return np.iinfo(self.x.dtype).bits - (self.table.size - 1).bit_length() + 1, 16 - np.iinfo(self.out.dtype).bits

    def estimate(self, family: str) -> float:
        return self.out.size * _LOOK_UP

    def reference(self, read: Read) -> list[np.ndarray]:
        (between, below), table = self._bits, self.table.values.astype(np.int64)
        at, rest = np.divmod(read(self.x).astype(np.int64) - np.iinfo(self.x.dtype).min, 2**between)
        sums = (table[at] << between) + (table[at + 1] - table[at]) * rest + 2 ** (between + below) // 2
        return _finished(sums, between + below, self.out)

    def write_c(self, c: Code) -> None:
        between, below = self._bits
        body = f"""
            for (int32_t i = 0; i < {self.x.size}; i++) {{
                const int32_t place = x[i] + {-np.iinfo(self.x.dtype).min}, *entry = table + (place >> {between});
                int32_t code = entry[0] * {2**between} + (entry[1] - entry[0]) * (place & {2**between - 1});
                code = (code + {2 ** (between + below) // 2}) >> {between + below};
                out[i] = ({self.out.dtype}_t)({_clamped("code", self.out.dtype)});
            }}"""
        self._call(c, "Interpolates in a table.", body, table=self.table.values)

"""Loops and typed arrays, for kernels whose C is a plain loop nest."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from armc.c.code import Code, Inexpressible
from armc.c.syntax import c_type, literal
from armc.c.views import View
from armc.schedule import SCALAR_TYPES, Tensor

NUMBER_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float32")
_LIBRARY_FUNCTION_BYTES = 1200  # of a function of newlib's libm, with what it calls, on average

_PRODUCT = """\
/* Rounded by itself, whatever the compiler would fuse it with. */
static inline float product(float a, float b)
{
    volatile float rounded = a * b;
    return rounded;
}"""


@dataclass(frozen=True)
class Array:
    """`array["i", "j + 1"]` is the C for that element."""

    name: str
    strides: tuple[int, ...]  # in elements

    def __getitem__(self, indices: str | Sequence[str]) -> str:
        return f"{self.name}[{offset_of([indices] if isinstance(indices, str) else indices, self.strides)}]"


def offset_of(indices: Sequence[str], strides: Sequence[int]) -> str:
    terms = []
    for index, stride in zip(indices, strides, strict=True):
        factor = index if index.isidentifier() else f"({index})"
        terms.append(factor if stride == 1 else f"{stride} * {factor}")
    return " + ".join(terms) or "0"


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def operand(c: Code, name: str, tensor: Tensor, shape: Sequence[int] | None = None) -> Array:
    """Declares a pointer to a tensor that is read. With `shape`, its elements are taken in rows of other lengths."""
    return _declare(c, f"const {c.aliasing(tensor.dtype)}", name, tensor, shape)


def result(c: Code, name: str, tensor: Tensor, shape: Sequence[int] | None = None) -> Array:
    return _declare(c, c.aliasing(tensor.dtype), name, tensor, shape)


def _declare(c: Code, kind: str, name: str, tensor: Tensor, shape: Sequence[int] | None) -> Array:
    if tensor.dtype not in NUMBER_TYPES:
        raise Inexpressible(f"it works on {tensor.dtype}")
    c.declare(f"{kind} *{name} = {c.pointer(kind, tensor)};")
    view = View.of(tensor, None if shape is None or tuple(shape) == tensor.shape else shape)
    return Array(name, tuple(stride // SCALAR_TYPES[tensor.dtype][1] for _, stride in view.axes))


@contextlib.contextmanager
def block(c: Code, head: str = "") -> Iterator[None]:
    """Braces around the lines that are added meanwhile."""
    start = len(c.lines)
    yield
    c.lines[start:] = [f"{head} {{".lstrip(), *(f"    {line}" for line in c.lines[start:]), "}"]


@contextlib.contextmanager
def loops(c: Code, lengths: Mapping[str, int]) -> Iterator[None]:
    """One loop for each counter, the first outermost. What they take depends too much on the core for an estimate."""
    c.cost = None
    with contextlib.ExitStack() as stack:
        for counter, length in lengths.items():
            c.add()
            stack.enter_context(block(c, f"for (int32_t {counter} = 0; {counter} < {length}; {counter}++)"))
        if not lengths:
            stack.enter_context(block(c))
        yield


def number(c: Code, value: float, dtype: str) -> str:
    """A literal of that type."""
    if dtype != "float32":
        least_int64 = "(-INT64_MAX - 1)"  # whose digits alone would overflow
        return least_int64 if int(value) <= -(2**63) else literal(int(value))
    if math.isnan(value) or abs(value) > 3.4028235e38:
        use_math(c)
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"
    text = literal(float(value) if abs(value) > 1e-45 else 0.0)
    return f"({text})" if value < 0 else text


def converted(value: str, dtype: str) -> str:
    return f"({value}) != 0" if dtype == "bool" else f"({c_type(dtype)})({value})"


def use_math(c: Code, function: str | None = None) -> None:
    c.uses_math = True
    c.helper("#include <math.h>")
    if function and function not in c.functions:
        c.functions.add(function)
        c.estimated_bytes += _LIBRARY_FUNCTION_BYTES


def use_product(c: Code) -> None:
    c.helper(_PRODUCT)


def require_floats(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor and tensor.dtype != "float32":
            raise Inexpressible(f"it works on {tensor.dtype}")

"""The portable kernels that work element by element. Each is a formula of C, with the operands a, b, c and d."""

import functools
import re
from collections.abc import Sequence

from armc.c.arrays import NUMBER_TYPES, converted, loops, number, operand, result, use_math, use_product
from armc.c.code import Code, Inexpressible
from armc.c.syntax import c_type
from armc.c.views import View, for_each
from armc.codegen import Cost
from armc.kernels.portable import portable
from armc.schedule import Tensor

Operand = Tensor | float | int | bool
# Every library gives the same bits for these. Its other functions may round in their own way.
_EXACT_FUNCTIONS = {"ceilf", "copysignf", "fabsf", "floorf", "fmodf", "rintf", "truncf"}

_INSTRUCTIONS_FOR_EACH_TENSOR = 2

_FLOORED_FLOATS = """\
static inline float floored_remainder(float a, float b)
{
    float rest = fmodf(a, b);
    return rest != 0.0f && (rest < 0.0f) != (b < 0.0f) ? rest + b : rest;
}

/* The quotient that goes with that remainder, which floorf(a / b) is not always. */
static inline float floored_quotient(float a, float b)
{
    float rest = fmodf(a, b), whole = rintf((a - rest) / b);
    if (b == 0.0f || a / b == 0.0f)
        return a / b;
    return rest != 0.0f && (rest < 0.0f) != (b < 0.0f) ? whole - 1.0f : whole;
}"""


def compute(c: Code, out: Tensor, operands: Sequence[Operand], floats: str | None, integers: str | None) -> None:
    """In `integers`, T is the type that they are computed in, and U its unsigned twin, in which sums wrap around."""
    dtype = _common_type([out, *operands])
    formula = floats if dtype == "float32" else integers
    if formula is None:
        raise Inexpressible(f"it works on {dtype}")
    formula = re.sub(r"\bU\b", f"u{dtype}_t", re.sub(r"\bT\b", f"{dtype}_t", formula))
    _use_functions(c, formula)
    tensors = [each for each in operands if isinstance(each, Tensor)]

    def statements(addresses: list[str]) -> list[str]:
        lines, supply = [], iter(addresses[1:])
        for name, each in zip("abcd", operands, strict=False):
            value = c.load(each.dtype, next(supply)) if isinstance(each, Tensor) else number(c, each, dtype)
            if isinstance(each, Tensor) and each.dtype != dtype:
                value = converted(value, dtype)
            lines.append(f"const {c_type(dtype)} {name} = {value};")
        return [*lines, c.store(out.dtype, addresses[0], converted(formula, out.dtype))]

    # What a library's function, a division or a float without an FPU takes depends on the values.
    is_soft_float = dtype == "float32" and c.family == "scalar"
    is_predictable = not is_soft_float and not re.search(r"\w\(|[/%]", formula.replace("product(", "("))
    cost = Cost.of_c(_INSTRUCTIONS_FOR_EACH_TENSOR * (1 + len(tensors))) if is_predictable else None
    # From the last element to the first, so that the result may start after an operand that it overwrites.
    for_each(c, [View.of(x).broadcast(out.shape).reversed() for x in (out, *tensors)], statements, cost)


def _common_type(operands: Sequence[Operand]) -> str:
    dtypes = set()
    for each in operands:
        if isinstance(each, Tensor):
            if each.dtype not in NUMBER_TYPES:
                raise Inexpressible(f"it works on {each.dtype}")
            dtypes.add(each.dtype)
        elif isinstance(each, float):
            dtypes.add("float32")
        elif abs(each) >= 2**31:
            dtypes.add("int64")
    return next((dtype for dtype in ("float32", "int64") if dtype in dtypes), "int32")


def _use_functions(c: Code, formula: str) -> None:
    for function in re.findall(r"\b(\w+)\(", formula):
        if function == "product":
            use_product(c)
        elif function.startswith("floored_"):
            use_math(c, "fmodf")
            c.helper(_FLOORED_FLOATS)
        else:
            use_math(c, function)
            c.is_exact &= function in _EXACT_FUNCTIONS


def _write_formula(floats: str | None, integers: str | None, c: Code, *args: Operand) -> None:
    *operands, out = args
    assert isinstance(out, Tensor)
    compute(c, out, operands, floats, integers)


def formula(names: str, floats: str | None, integers: str | None = None) -> None:
    """For kernels whose arguments are all operands. `names` lists them, without `aten::`."""
    register = portable(*(f"aten::{name}" for name in names.split()), is_elementwise=True)
    register(functools.partial(_write_formula, floats, integers))


for _name in (
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan", "tanh"),
    *("erf", "exp", "expm1", "log", "log10", "log1p", "log2", "sqrt"),
):
    formula(f"{_name}.out", f"{_name}f(a)")
for _name, _function in (("ceil", "ceilf"), ("floor", "floorf"), ("round", "rintf"), ("trunc", "truncf")):
    formula(f"{_name}.out", f"{_function}(a)", "a")
for _name, _sign in (("eq", "=="), ("ne", "!="), ("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">=")):
    formula(f"{_name}.Tensor_out {_name}.Scalar_out", f"a {_sign} b", f"a {_sign} b")
for _name, _sign in (("and", "&"), ("or", "|"), ("xor", "^")):
    formula(f"bitwise_{_name}.Tensor_out bitwise_{_name}.Scalar_out", None, f"a {_sign} b")
    formula(f"logical_{_name}.out", f"(a != 0) {_sign} (b != 0)", f"(a != 0) {_sign} (b != 0)")

_INTEGER_QUOTIENT = "b == 0 ? 0 : b == -1 ? (T)(0 - (U)a) : a / b"
_INTEGER_REMAINDER = "b == 0 || b == -1 ? 0 : a % b"
_FLOORED_QUOTIENT = f"{_INTEGER_QUOTIENT} - (a % b != 0 && (a < 0) != (b < 0))"

formula("abs.out", "a < 0 ? -a : a + 0.0f", "a < 0 ? 0 - (U)a : (U)a")
formula("neg.out", "-a", "0 - (U)a")
formula("sign.out", "(a > 0) - (a < 0)", "(a > 0) - (a < 0)")
formula("reciprocal.out", "1.0f / a")
formula("rsqrt.out", "1.0f / sqrtf(a)")
formula("isnan.out", "a != a", "a & 0")
formula("isinf.out", "a == a && a - a != 0", "a & 0")
formula("logical_not.out", "a == 0", "a == 0")
formula("relu.out", "a < 0 ? 0 : a", "a < 0 ? 0 : a")
formula("sigmoid.out", "1.0f / (1.0f + expf(-a))")
formula("leaky_relu.out", "a > 0 ? a : product(a, b)")
formula("elu.out", "a > 0 ? a * c : expm1f(a * d) * b * c")
formula("hardtanh.out", "a < b ? b : a > c ? c : a", "a < b ? b : a > c ? c : a")
formula("mul.out mul.Scalar_out", "product(a, b)", "(U)a * (U)b")
formula("div.out div.Scalar_out", "a / b")
formula("floor_divide.out", "floored_quotient(a, b)", _FLOORED_QUOTIENT)
formula("fmod.Tensor_out fmod.Scalar_out", "fmodf(a, b)", _INTEGER_REMAINDER)
formula(
    "remainder.Tensor_out remainder.Scalar_out",
    "floored_remainder(a, b)",
    f"{_INTEGER_REMAINDER} + (a % b != 0 && (a < 0) != (b < 0) ? b : 0)",
)
formula("atan2.out", "atan2f(a, b)")
formula("maximum.out", "a > b || a != a ? a : b", "a > b ? a : b")
formula("minimum.out", "a < b || a != a ? a : b", "a < b ? a : b")
formula("where.self_out", "a != 0 ? b : c", "a ? b : c")
formula("masked_fill.Scalar_out", "b != 0 ? c : a", "b ? c : a")
formula(
    "bitwise_left_shift.Tensor_out bitwise_left_shift.Tensor_Scalar_out", None, "(U)b < 8 * sizeof a ? (U)a << b : 0"
)
formula(
    "bitwise_right_shift.Tensor_out bitwise_right_shift.Tensor_Scalar_out",
    None,
    "a >> ((U)b < 8 * sizeof a ? b : (T)(8 * sizeof a - 1))",
)


@portable("aten::add.out", "aten::add.Scalar_out", is_elementwise=True)
def _add(c: Code, x: Operand, y: Operand, alpha: float, out: Tensor) -> None:
    if alpha == 1:
        compute(c, out, [x, y], "a + b", "(U)a + (U)b")
    else:
        c.is_exact &= out.dtype != "float32"  # PyTorch may fuse the product
        compute(c, out, [x, y, alpha], "a + c * b", "(U)a + (U)c * (U)b")


@portable("aten::sub.out", "aten::sub.Scalar_out", is_elementwise=True)
def _subtract(c: Code, x: Operand, y: Operand, alpha: float, out: Tensor) -> None:
    if alpha == 1:
        compute(c, out, [x, y], "a - b", "(U)a - (U)b")
    else:
        _add(c, x, y, -alpha, out)


@portable("aten::rsub.Scalar_out", is_elementwise=True)
def _subtract_from(c: Code, x: Tensor, y: float, alpha: float, out: Tensor) -> None:
    _subtract(c, y, x, alpha, out)


@portable("aten::div.out_mode", "aten::div.Scalar_mode_out", is_elementwise=True)
def _divide(c: Code, x: Tensor, y: Operand, rounding: str | None, out: Tensor) -> None:
    if rounding == "floor":
        compute(c, out, [x, y], "floored_quotient(a, b)", _FLOORED_QUOTIENT)
    elif rounding == "trunc":
        compute(c, out, [x, y], "truncf(a / b)", _INTEGER_QUOTIENT)
    else:
        compute(c, out, [x, y], "a / b", None)


@portable("aten::pow.Tensor_Scalar_out", "aten::pow.Tensor_Tensor_out", "aten::pow.Scalar_out", is_elementwise=True)
def _power(c: Code, x: Operand, exponent: Operand, out: Tensor) -> None:
    if exponent == 2:
        compute(c, out, [x], "product(a, a)", "(U)a * (U)a")
    elif out.dtype != "float32" and isinstance(exponent, int) and 0 < exponent < 64:
        compute(c, out, [x], None, " * ".join("(U)a" for _ in range(exponent)))
    else:
        compute(c, out, [x, exponent], "powf(a, b)", None)


@portable("aten::bitwise_not.out", is_elementwise=True)
def _not(c: Code, x: Tensor, out: Tensor) -> None:
    compute(c, out, [x], None, "!a" if x.dtype == "bool" else "~a")


@portable("aten::clamp.out", "aten::clamp.Tensor_out", is_elementwise=True)
def _clamp(c: Code, x: Tensor, low: Operand | None, high: Operand | None, out: Tensor) -> None:
    if low is not None and high is not None:
        operands, text = [x, low, high], "a < b ? (b > c ? c : b) : a > c ? c : a"
    elif low is not None:
        operands, text = [x, low], "a < b ? b : a"
    elif high is not None:
        operands, text = [x, high], "a > b ? b : a"
    else:
        operands, text = [x], "a"
    compute(c, out, operands, text, text)


@portable("aten::gelu.out", is_elementwise=True)
def _gelu(c: Code, x: Tensor, approximation: str, out: Tensor) -> None:
    curve = "tanhf(0.797884561f * (a + 0.044715f * a * a * a))" if approximation == "tanh" else "erff(0.707106781f * a)"
    compute(c, out, [x], f"0.5f * a * (1.0f + {curve})", None)


@portable("aten::logit.out", is_elementwise=True)
def _logit(c: Code, x: Tensor, margin: float | None, out: Tensor) -> None:
    if margin is None:
        compute(c, out, [x], "logf(a / (1.0f - a))", None)
    else:
        share = "(a < b ? b : a > c ? c : a)"
        compute(c, out, [x, margin, 1 - margin], f"logf({share} / (1.0f - {share}))", None)


@portable("aten::glu.out")
def _gated(c: Code, x: Tensor, axis: int, out: Tensor) -> None:
    outer, half, inner = out.around(axis)
    values, gated = operand(c, "x", x, (outer, 2, half * inner)), result(c, "out", out, (outer, half * inner))
    use_math(c, "expf")
    c.is_exact = False
    with loops(c, {"i": outer, "k": half * inner}):
        c.add(f"{gated['i', 'k']} = {values['i', '0', 'k']} / (1.0f + expf(-{values['i', '1', 'k']}));")


@portable("aten::tril.out")
def _lower_triangle(c: Code, x: Tensor, diagonal: int, out: Tensor) -> None:
    shape = (x.around(-2)[0], *x.shape[-2:])
    whole, kept = operand(c, "x", x, shape), result(c, "out", out, shape)
    with loops(c, dict(zip("nij", shape, strict=True))):
        c.add(f"{kept['n', 'i', 'j']} = j - i <= {diagonal} ? {whole['n', 'i', 'j']} : 0;")


@portable("aten::bucketize.Tensor_out")
def _bucketize(c: Code, x: Tensor, boundaries: Tensor, _: bool, is_right: bool, out: Tensor) -> None:
    values, edges = operand(c, "x", x, [x.size]), operand(c, "edges", boundaries)
    buckets = result(c, "out", out, [x.size])
    with loops(c, {"i": x.size}):
        c.add("int32_t below = 0;")
        with loops(c, {"j": boundaries.size}):
            c.add(f"below += !({edges['j']} {'>' if is_right else '>='} {values['i']});")
        c.add(f"{buckets['i']} = below;")

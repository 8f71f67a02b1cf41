"""Quantizing and dequantizing. Both work in place: the one that narrows runs forwards, and the other backwards."""

from typing import Any

import numpy as np

from armc.firmware.code import Code, Inexpressible, kernel
from armc.firmware.syntax import c_type
from armc.pte.program import Tensor

_SPACES = ("cortex_m", "quantized_decomposed")
_HELIUM_STORES = {"int8": "vstrbq_p_s32((int8_t *)", "uint8": "vstrbq_p_s32((int8_t *)", "int16": "vstrhq_p_s32("}

_HELIUM = """\
#if defined(__ARM_FEATURE_MVE) && (__ARM_FEATURE_MVE & 2)
#include <arm_mve.h>
#define HAS_HELIUM_FLOAT
#endif"""

_QUANTIZE = """\
/* Rounds to the nearest code, and ties to the even one. `low` and `high` count from the zero point. */
static void quantize_{dtype}(any_{type} *codes, const any_float *reals, int32_t count, float steps_per_unit,
    int32_t zero_point, int32_t low, int32_t high)
{{
#ifdef HAS_HELIUM_FLOAT
    /* GCC takes a predicated load or store for one element, and would move other accesses past it. */
    __asm volatile("" ::: "memory");
    for (; count > 0; count -= 4, reals += 4, codes += 4) {{
        mve_pred16_t lanes = vctp32q((uint32_t)count);
        int32x4_t steps = vcvtnq_s32_f32(vmulq_n_f32(vldrwq_z_f32(reals, lanes), steps_per_unit));
        steps = vminq_s32(vmaxq_s32(steps, vdupq_n_s32(low)), vdupq_n_s32(high));
        {store}codes, vaddq_n_s32(steps, zero_point), lanes);
        __asm volatile("" ::: "memory");
    }}
#else
    const float least = (float)low, most = (float)high;
    for (int32_t i = 0; i < count; i++) {{
        union {{ float real; int32_t bits; }} sum;
        float steps = reals[i] * steps_per_unit;
        steps = steps < least ? least : steps <= most ? steps : steps > most ? most : 0.0f; /* NaN is last */
        sum.real = steps + 12582912.0f; /* 1.5 * 2^23, beside which only whole numbers are left */
        codes[i] = ({type})(sum.bits - 0x4b400000 + zero_point);
    }}
#endif
}}"""

_DEQUANTIZE = """\
static void dequantize_{dtype}(any_float *reals, const any_{type} *codes, int32_t count, float scale,
    int32_t zero_point)
{{
    while (count--)
        reals[count] = (float)(codes[count] - zero_point) * scale;
}}"""


def aliasing(c: Code, dtype: str) -> str:
    """The type for elements in the arena, whose bytes hold one type after another."""
    c.helper(f"typedef {c_type(dtype)} __attribute__((may_alias)) any_{c_type(dtype)};")
    return f"any_{c_type(dtype)}"


def _pointers(c: Code, out: Tensor, x: Tensor) -> list[str]:
    if sorted([x.dtype, out.dtype], key=_HELIUM_STORES.__contains__) not in (["float32", n] for n in _HELIUM_STORES):
        raise Inexpressible(f"it converts {x.dtype} to {out.dtype}")
    if (x.shape, x.dim_order) != (out.shape, out.dim_order):
        raise Inexpressible("it changes the layout too")
    return [c.pointer(aliasing(c, out.dtype), out), c.pointer(f"const {aliasing(c, x.dtype)}", x)]


@kernel(*(f"{space}::quantize_per_tensor.out" for space in _SPACES), is_conversion=True)
def _quantize(c: Code, x: Tensor, scale: float, zero: int, low: int, high: int, _: int, out: Tensor) -> None:
    pointers = _pointers(c, out, x)
    c.helper(_HELIUM)
    c.helper(_QUANTIZE.format(dtype=out.dtype, type=c_type(out.dtype), store=_HELIUM_STORES[out.dtype]))
    c.call(f"quantize_{out.dtype}", *pointers, x.nbytes // 4, as_float32(1 / scale), zero, low - zero, high - zero)


@kernel(*(f"{space}::dequantize_per_tensor.out" for space in _SPACES), is_conversion=True)
def _dequantize(c: Code, x: Tensor, scale: float, zero: int, *rest: Any) -> None:
    out = rest[-1]
    pointers = _pointers(c, out, x)
    c.helper(_DEQUANTIZE.format(dtype=x.dtype, type=c_type(x.dtype)))
    c.call(f"dequantize_{x.dtype}", *pointers, out.nbytes // 4, as_float32(scale), zero)


def as_float32(value: float) -> float:
    """Rounded here, nine digits spell it exactly."""
    if not abs(value) <= np.finfo(np.float32).max:
        raise Inexpressible(f"its factor is {value}")
    return float(np.float32(value))

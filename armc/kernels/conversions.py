"""Quantizing and dequantizing. Both work in place: the one that narrows runs forwards, and the other backwards."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from armc.c.code import Code, Inexpressible
from armc.c.syntax import as_float32, c_type
from armc.codegen import Cost
from armc.kernels.call import Kernel, Overlap
from armc.kernels.loops import Loops, loop
from armc.schedule import Tensor

_HELIUM_STORES = {"int8": "vstrbq_p_s32((int8_t *)", "uint8": "vstrbq_p_s32((int8_t *)", "int16": "vstrhq_p_s32("}

# Rough figures for each element, by the family of the core. The scalar ones have no FPU.
_QUANTIZE_COSTS = {"scalar": Cost(330, 470), "DSP": Cost(17, 22), "MVE": Cost(2.3, 4.5)}
_DEQUANTIZE_COSTS = {"scalar": Cost(170, 240), "DSP": Cost(8, 11), "MVE": Cost(8, 10)}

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
#if defined(__clang__) && defined(__ARM_FEATURE_MVE)
    /* Clang 14 turns a known power of two into a fixed-point VCVT, which it then encodes wrongly. */
    volatile float unknown = scale;
    scale = unknown;
#endif
    while (count--)
        reals[count] = (float)(codes[count] - zero_point) * scale;
}}"""


@dataclass(eq=False)
class _Conversion(Kernel):
    x: Tensor
    scale: float
    zero_point: int
    low: int
    high: int
    scalar_type: int  # of the quantized side

    @property
    def only_converts(self) -> bool:
        return self.x.dim_order == self.out.dim_order

    def _in_order_of_result(self, read: Callable[[Tensor], np.ndarray]) -> np.ndarray:
        """The operand, as float32."""
        axes = range(len(self.x.shape))
        row_major = read(self.x).transpose(np.argsort(self.x.dim_order or axes).tolist())
        return row_major.transpose(self.out.dim_order or axes).astype(np.float32)

    def _pointers(self, c: Code, reals: Tensor, codes: Tensor) -> tuple[str, str]:
        if reals.dtype != "float32" or codes.dtype not in _HELIUM_STORES:
            raise Inexpressible(f"it converts {self.x.dtype} to {self.out.dtype}")
        if (reals.shape, reals.dim_order) != (codes.shape, codes.dim_order):
            raise Inexpressible("it changes the layout too")
        return c.pointer(c.aliasing(self.out.dtype), self.out), c.pointer(f"const {c.aliasing(self.x.dtype)}", self.x)


@dataclass(eq=False)
class Quantize(_Conversion):
    NAME = "cortex_m::quantize_per_tensor.out"

    out: Tensor

    def loops(self, family: str) -> Loops | None:
        return f"quantize to {self.out.dtype}", loop(self.x.size, 16, 8)

    def reference(self, read: Callable[[Tensor], np.ndarray]) -> list[np.ndarray]:
        steps = np.rint(self._in_order_of_result(read) * np.float32(1 / self.scale))
        return [np.clip(np.nan_to_num(steps) + self.zero_point, self.low, self.high)]

    def overlaps(self) -> list[Overlap]:
        return [Overlap(self.out, self.x)]

    def write_c(self, c: Code) -> None:
        pointers, dtype, zero = self._pointers(c, self.x, self.out), self.out.dtype, self.zero_point
        c.helper(_HELIUM)
        c.helper(_QUANTIZE.format(dtype=dtype, type=c_type(dtype), store=_HELIUM_STORES[dtype]))
        steps_per_unit = as_float32(1 / self.scale)
        c.call(f"quantize_{dtype}", *pointers, self.x.size, steps_per_unit, zero, self.low - zero, self.high - zero)
        c.spend(_QUANTIZE_COSTS[c.family or "DSP"] * self.x.size)


class PortableQuantize(Quantize):
    NAME = "quantized_decomposed::quantize_per_tensor.out"

    def loops(self, family: str) -> None:
        return None


class _Dequantize(_Conversion):
    def reference(self, read: Callable[[Tensor], np.ndarray]) -> list[np.ndarray]:
        return [(self._in_order_of_result(read) - np.float32(self.zero_point)) * np.float32(self.scale)]

    def overlaps(self) -> list[Overlap]:
        return [Overlap(self.x, self.out)]

    def write_c(self, c: Code) -> None:
        pointers, dtype = self._pointers(c, self.out, self.x), self.x.dtype
        c.helper(_DEQUANTIZE.format(dtype=dtype, type=c_type(dtype)))
        c.call(f"dequantize_{dtype}", *pointers, self.x.size, as_float32(self.scale), self.zero_point)
        c.spend(_DEQUANTIZE_COSTS[c.family or "DSP"] * self.x.size)


@dataclass(eq=False)
class Dequantize(_Dequantize):
    NAME = "cortex_m::dequantize_per_tensor.out"

    out: Tensor

    def loops(self, family: str) -> Loops:
        return f"dequantize from {self.x.dtype}", loop(self.x.size, 16, 8)


@dataclass(eq=False)
class PortableDequantize(_Dequantize):
    NAME = "quantized_decomposed::dequantize_per_tensor.out"

    out_scalar_type: int | None
    out: Tensor

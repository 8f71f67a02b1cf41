"""How a tensor's real values are stored."""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

# Narrower ranges hold only float noise, and would push the rescale factors out of their 62-bit reach.
SMALLEST_SCALE = 2.0**-40


@dataclass(frozen=True)
class QParams:
    """real = (code - zero_point) * scale. Floats, integers and booleans are stored as they are."""

    dtype: str
    scale: float = 1.0
    zero_point: int = 0

    @staticmethod
    def covering(low: float, high: float, dtype: str = "int8") -> "QParams":
        """The finest scale, and a zero point, that hold `low`, `high` and zero. Only int8 has a zero point."""
        low, high = min(low, 0.0), max(high, 0.0)
        if low == high:
            low, high = -1.0, 1.0
        if dtype == "int16":
            return QParams(dtype, _as_float32(max(-low, high) / 32767))
        below = min(max(round(255 * -low / (high - low)), int(low < 0)), 255 - int(high > 0))
        scale = max(-low / below if below else 0.0, high / (255 - below) if below < 255 else 0.0)
        return QParams(dtype, _as_float32(scale), below - 128)

    @property
    def is_float(self) -> bool:
        return self.dtype == "float32"

    @property
    def is_narrow(self) -> bool:
        return self.dtype in ("int8", "int16")

    @property
    def storage(self) -> np.dtype:
        return np.dtype("int64" if self.dtype == "int48" else self.dtype)

    @property
    def limits(self) -> tuple[int, int]:
        limits = np.iinfo(self.storage)
        return int(limits.min), int(limits.max)

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = self.limits
        return (low - self.zero_point) * self.scale, (high - self.zero_point) * self.scale

    def encode(self, real: npt.ArrayLike) -> np.ndarray:
        if self.dtype in ("float32", "bool"):
            return np.asarray(real).astype(self.storage)
        steps = np.nan_to_num(np.asarray(real, np.float64), posinf=1e200, neginf=-1e200) / self.scale
        return np.asarray(np.clip(np.rint(steps) + self.zero_point, *self.limits)).astype(self.storage)

    def decode(self, codes: npt.ArrayLike) -> np.ndarray:
        return (np.asarray(codes, np.float64) - self.zero_point) * self.scale

    def __str__(self) -> str:
        plain = self.scale == 1 and not self.zero_point
        return self.dtype if plain else f"{self.dtype}(scale={self.scale:.6g}, zero={self.zero_point})"


FLOAT, BOOL = QParams("float32"), QParams("bool")
INT8, INT16, INT32 = QParams("int8"), QParams("int16"), QParams("int32")


def _as_float32(scale: float) -> float:
    """The quantize kernels work in float32, so both sides of a boundary get the same number."""
    return float(np.float32(max(scale, SMALLEST_SCALE)))


def fixed_point(factor: float, bits: int = 31) -> tuple[int, int]:
    """The multiplier and right shift for which factor = multiplier / 2**shift."""
    if factor == 0:
        return 0, bits
    mantissa, exponent = math.frexp(factor)
    multiplier = round(mantissa * 2**bits)
    if multiplier == 2**bits:
        multiplier, exponent = multiplier // 2, exponent + 1
    return multiplier, bits - exponent

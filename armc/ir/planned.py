"""What a quantization plan says of one tensor."""

import math
from dataclasses import dataclass

from armc.core.errors import Refusal
from armc.core.qparams import QParams

Range = tuple[float, float]


@dataclass(frozen=True)
class TensorPlan:
    qparams: QParams
    seen: Range | None = None  # in calibration
    bounds: Range | None = None  # known without calibration
    is_whole: bool = False  # it is a float that holds whole numbers alone
    is_mask: bool = False  # it may hold minus infinity or the like, which must saturate
    refusal: Refusal | None = None  # why no integer kernel may compute it
    has_nan: bool = False
    tolerance: float = 0.0  # the error that computing it may add, where that is more than its rounding

    @property
    def as_int8(self) -> QParams:
        """For a product that cannot read it in 16 bits."""
        is_finite = self.seen and not self.has_nan and all(map(math.isfinite, self.seen))
        return QParams.covering(*self.bounds or (self.seen if self.seen and is_finite else self.qparams.bounds))

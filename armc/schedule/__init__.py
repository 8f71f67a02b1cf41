"""What the back end gives: for each method, the steps that run and the buffers that they use.

The .pte and the C are two printers of a schedule, and `pte/reader.py` makes one from a file again.
"""

from armc.schedule.steps import MAX_ITERATIONS, Delegate, DelegateCall, Jump, Role, Schedule, Step
from armc.schedule.tensors import ALIGNMENT, DTYPES, SCALAR_TYPES, SHARED_ARENA, Storage, Tensor, aligned

__all__ = [
    "ALIGNMENT",
    "DTYPES",
    "MAX_ITERATIONS",
    "SCALAR_TYPES",
    "SHARED_ARENA",
    "Delegate",
    "DelegateCall",
    "Jump",
    "Role",
    "Schedule",
    "Step",
    "Storage",
    "Tensor",
    "aligned",
]

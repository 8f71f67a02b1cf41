"""Moved to `armc.kernels.loops`."""

from armc.kernels.loops import FITTED_CORES  # noqa: F401

"""Compile PyTorch models to ExecuTorch programs for Arm's Ethos-U NPUs and Cortex-M cores.

Importing this package does not import torch; `compile` does.
"""

from armc.api import Program, compile, load, read_report
from armc.core.errors import ArmcError, UsageError
from armc.core.version import VERSION as __version__
from armc.facts.report import Report

__all__ = ["ArmcError", "Program", "Report", "UsageError", "__version__", "compile", "load", "read_report"]

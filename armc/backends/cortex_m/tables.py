"""Functions of one tensor, and changes of grid."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from armc.backends.cortex_m.kernels import Codes, Kernels, substitutes
from armc.core.qparams import Quant
from armc.ir.graph import Node
from armc.ops.arithmetic import Clamp
from armc.ops.prequantized import Regrid
from armc.ops.tables import Table, table_codes


def lookup(k: Kernels, x: Codes, function: Callable[[torch.Tensor], torch.Tensor], out: Quant) -> Codes:
    table = table_codes(function, x.quant, out)
    if np.array_equal(table, np.arange(-128, 128)):
        return replace(x, quant=out)
    return k.call("quantized_activation", [x, table], x.shape, out)


def regrid(k: Kernels, x: Codes, out: Quant) -> Codes:
    return x if x.quant == out else lookup(k, x, torch.clone, out)


def negated(k: Kernels, x: Codes) -> Codes:
    """On the mirror image of its grid, so nothing is rounded."""
    return lookup(k, x, torch.neg, replace(x.quant, zero_point=-1 - x.quant.zero_point))


@substitutes(Table, Clamp, Regrid, kernel="quantized_activation", serves="any function of one tensor")
def _activation(k: Kernels, node: Node, x: Codes) -> Codes:
    return lookup(k, x, node.op.evaluate, node.quant)

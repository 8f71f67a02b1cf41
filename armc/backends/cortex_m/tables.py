"""Functions of one tensor, and changes of scale and zero point."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from armc.backends.cortex_m import wide
from armc.backends.cortex_m.kernels import Kernels, Quantized, result, substitutes
from armc.core.errors import Refusal
from armc.core.qparams import QParams
from armc.ir.graph import Node
from armc.kernels import elementwise
from armc.ops.arithmetic import Clamp
from armc.ops.prequantized import Requantize
from armc.ops.tables import Table, table_entries
from armc.schedule import Tensor


def lookup(k: Kernels, x: Quantized, function: Callable[[torch.Tensor], torch.Tensor], out: QParams) -> Quantized:
    if wide.is_wide(x, out):
        return wide.lookup(k, x, function, out)
    table = table_entries(function, x.qparams, out)
    if np.array_equal(table, np.arange(-128, 128)):
        return replace(x, qparams=out)
    return k.call(elementwise.Table(x.tensor, Tensor.constant(table), result(x.shape)), out)


def requantize(k: Kernels, x: Quantized, out: QParams) -> Quantized:
    if x.qparams == out:
        return x
    return wide.affine(k, x, 1, 0, out) if wide.is_wide(x, out) else lookup(k, x, torch.clone, out)


def negated(k: Kernels, x: Quantized) -> Quantized:
    """On the mirror image of its range, so nothing is rounded."""
    return lookup(k, x, torch.neg, replace(x.qparams, zero_point=-1 - x.qparams.zero_point))


def converted_bytes(k: Kernels, node: Node, x: Tensor) -> Tensor:
    """Quantizes to uint8 or dequantizes from it. The kernel reads and writes those bytes as if they were int8."""
    (source,), codes = node.inputs, np.arange(-128, 128, dtype=np.int8)
    if (node if node.is_float else source).qparams.dtype != "int8":
        raise Refusal("a table turns only int8 into uint8 and back")
    if node.is_float:
        table = node.qparams.encode(node.op.evaluate(torch.from_numpy(codes.view(np.uint8))).numpy())
    else:
        table = node.op.evaluate(torch.from_numpy(source.qparams.decode(codes))).numpy().view(np.int8)
    kernel = elementwise.Table(Tensor("int8", x.shape, x.storage), Tensor.constant(table), result(x.shape))
    out = k.call(kernel, node.qparams).tensor
    return out if node.is_float else Tensor("uint8", out.shape, out.storage)


@substitutes(Table, Clamp, Requantize, kernel="quantized_activation", serves="any function of one tensor")
def _activation(k: Kernels, node: Node, x: Quantized) -> Quantized:
    if wide.is_wide(x, node.qparams) and not isinstance(node.op, Table):
        low, high = node.op.evaluate(torch.tensor([-math.inf, math.inf])).tolist()
        return wide.affine(k, x, 1, 0, node.qparams, (low, high))
    return lookup(k, x, node.op.evaluate, node.qparams)

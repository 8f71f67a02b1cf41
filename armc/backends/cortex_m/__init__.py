"""Integer kernels for primitives: one table of substitutions. Tensors between them have their channels last.

CMSIS-NN, at commit dbf45dbf, gets some shapes wrong. This is what armc does for each:

- a transposed convolution: plain convolutions and a join
- a convolution of one row whose last samples no window reads: presents it as a column
- a convolution over more than 65,535 positions, or 32,767 if depthwise: runs it in pieces
- padding that holds a whole window: pads first
- a transpose that outgrows 16-bit offsets: gives it a third axis
- an average whose window is longer than its padded axis: shortens the window
- a window of over 65,535 values, or a softmax over more than 8,191: leaves it on a portable kernel
"""

from collections.abc import Sequence

from armc.backends.cortex_m import arithmetic, layers, reductions  # noqa: F401  (they fill the table)
from armc.backends.cortex_m.kernels import SUBSTITUTIONS, Kernels, Quantized
from armc.backends.cortex_m.tables import converted_bytes, requantize
from armc.core.errors import Refusal
from armc.ir.graph import Node
from armc.ops.prequantized import Dequantize, Quantize
from armc.schedule import Tensor


def substitute(k: Kernels, node: Node, operands: Sequence[Tensor]) -> Tensor:
    """The driver. Raises Refusal if no kernel fits."""
    if isinstance(node.op, (Quantize, Dequantize)) and node.op.qparams.dtype == "uint8":
        return converted_bytes(k, node, *operands)
    if type(node.op) not in SUBSTITUTIONS:
        raise Refusal("there is no integer kernel for it")
    if not all(each.is_float and each.qparams.is_narrow for each in (node, *node.inputs)):
        raise Refusal("the integer kernels take quantized tensors, and not booleans or whole numbers")
    codes = [Quantized(tensor, x.qparams) for tensor, x in zip(operands, node.inputs, strict=True)]
    result = SUBSTITUTIONS[type(node.op)][0](k, node, *codes)
    return requantize(k, result, node.qparams).view(*node.shape).tensor

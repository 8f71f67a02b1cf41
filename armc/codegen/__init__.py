"""Generates C kernels for Cortex-M cores, each specialised to one layer.

A kernel is a few C loops around routines in assembly, and each of those has a twin in portable C.

    layers, reference         what is asked for, and what it must give
    routines                  what comes back, and how C is written
    assembly, families        how assembly is written and priced, for Thumb, DSP and Helium
    rescaling                 from sums to codes
    convolution, windows      the loops over a picture
    dense/, depthwise/        the products for a few pixels, by family; tiles and weight_order serve both
    spectra, spectrum_*       Fourier transforms of sound

Each other kind of layer has a file of its own.
"""

from collections.abc import Callable
from typing import Any

from armc.codegen import convolution, copying, elementwise, layers, matmul, pooling, softmax
from armc.codegen.assembly import Family
from armc.codegen.families import FAMILIES
from armc.codegen.reference import reference
from armc.codegen.routines import Constant, Cost, Kernel, Routine

__all__ = ["Constant", "Cost", "Kernel", "Routine", "generate", "layers", "reference"]

_GENERATORS: dict[type, Callable[[Any, Family], Kernel]] = {
    layers.Convolution: convolution.convolution,
    layers.MaxPool: pooling.max_pool,
    layers.AveragePool: pooling.average_pool,
    layers.Sum: pooling.channel_sums,
    layers.MatMul: matmul.matmul,
    layers.Add: elementwise.add,
    layers.Multiply: elementwise.multiply,
    layers.Divide: elementwise.divide,
    layers.Extreme: elementwise.extreme,
    layers.LookUp: elementwise.look_up,
    layers.Softmax: softmax.softmax,
    layers.Copy: copying.copy,
}


def generate(layer: layers.Layer, family: str) -> Kernel:
    """`family` is "scalar", "DSP" or "MVE", as a core names it."""
    return _GENERATORS[type(layer)](layer, FAMILIES[family])

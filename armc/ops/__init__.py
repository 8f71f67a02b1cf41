"""One file for each family of operators: how it is decomposed, quantized and lowered, side by side."""

from armc.ops import (
    arithmetic,
    attention,
    convolution,
    indexing,
    logic,
    matmul,
    movement,
    normalization,
    pooling,
    prequantized,
    recurrent,
    reductions,
    resizing,
    tables,
    transposes,
    views,
)

__all__ = [
    "arithmetic",
    "attention",
    "convolution",
    "indexing",
    "logic",
    "matmul",
    "movement",
    "normalization",
    "pooling",
    "prequantized",
    "recurrent",
    "reductions",
    "resizing",
    "tables",
    "transposes",
    "views",
]

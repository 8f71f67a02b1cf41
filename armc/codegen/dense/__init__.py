"""The inner loops of a plain convolution or a linear layer: a few pixels by all channels.

`stage` gathers each pixel's window into scratch, in the form in which the family multiplies it. `multiply` then reads
all weights once. So the output can overwrite what has been staged.
"""

import functools

from armc.codegen.assembly import Family
from armc.codegen.dense.dsp import DspTile
from armc.codegen.dense.helium import HeliumTile
from armc.codegen.dense.thumb import ThumbTile
from armc.codegen.dense.tile import DenseTile

DENSE_TILES: dict[Family, type[DenseTile]] = {tile.family: tile for tile in (ThumbTile, DspTile, HeliumTile)}
stage_routine = functools.lru_cache(maxsize=1024)(DenseTile.stage)
multiply_routine = functools.lru_cache(maxsize=1024)(DenseTile.multiply)

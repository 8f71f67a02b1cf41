"""The inner loops of a depthwise convolution: a few neighbouring pixels of one row, channel after channel."""

import functools

from armc.codegen.assembly import Family
from armc.codegen.depthwise.dsp import DspTile
from armc.codegen.depthwise.helium import HeliumTile
from armc.codegen.depthwise.thumb import ThumbTile
from armc.codegen.depthwise.tile import DepthwiseTile

DEPTHWISE_TILES: dict[Family, type[DepthwiseTile]] = {tile.family: tile for tile in (ThumbTile, DspTile, HeliumTile)}
depthwise_routine = functools.lru_cache(maxsize=1024)(DepthwiseTile.routine)

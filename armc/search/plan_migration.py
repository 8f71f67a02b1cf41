"""Carries a saved plan's decisions over to today's graph, where an earlier armc built some modules in another way.

A tensor's name begins with its module's, as in `gru:Linear#2`. A module whose tensors are as they were keeps its
decisions. In any other, what was decided for some of its tensors now holds for all of them.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from armc.search.recipe import LayerRecipe, Recipe


@dataclass
class PlannedTensor:
    name: str
    shape: str
    weights: float | None = None  # a sum that tells these from others, whatever the last bit of each

    def has_weights_of(self, other: "PlannedTensor") -> bool:
        return math.isclose(self.weights or 0, other.weights or 0, rel_tol=2e-6)


class Migration(NamedTuple):
    recipe: Recipe
    rebuilt: list[str]  # the modules that have other tensors now


_ByModule = dict[str, list[PlannedTensor]]


def migrated(recipe: Recipe, before: Sequence[PlannedTensor], now: Sequence[PlannedTensor]) -> Migration | None:
    """None if the plan is for another model."""
    old, new = _by_module(before), _by_module(now)
    rebuilt = [module for module in old | new if _outline(old.get(module, [])) != _outline(new.get(module, []))]
    if not rebuilt or not _is_same_model(old, new, rebuilt):
        return None

    def carried(names: list[str]) -> list[str]:
        touched = dict.fromkeys(module for module in map(_module_of, names) if module in rebuilt)
        kept = [name for name in names if _module_of(name) not in rebuilt]
        return kept + [tensor.name for module in touched for tensor in new.get(module, [])]

    layers: dict[str, LayerRecipe] = {}
    for module in (module for module in new if module in old):
        layers |= _layers(recipe, old[module], new[module])
    narrow = [name for name in recipe.int8 if _module_of(name) not in rebuilt]
    tiles = recipe.bands if recipe.bands and _module_of(recipe.bands.until) not in rebuilt else None
    wide, on_cpu = carried(recipe.int16), carried(recipe.cpu)
    recipe = replace(recipe, int16=wide, cpu=on_cpu, int8=narrow, bands=tiles, layers=layers)
    return Migration(recipe, [module for module in rebuilt if module])


def _module_of(name: str) -> str:
    return name.rpartition(":")[0]


def _by_module(tensors: Sequence[PlannedTensor]) -> _ByModule:
    modules = defaultdict[str, list[PlannedTensor]](list)
    for tensor in tensors:
        modules[_module_of(tensor.name)].append(tensor)
    return dict(modules)


def _outline(tensors: Sequence[PlannedTensor]) -> list[tuple[str, str]]:
    return [(tensor.name, tensor.shape) for tensor in tensors]


def _with_weights(tensors: Sequence[PlannedTensor]) -> list[PlannedTensor]:
    return [tensor for tensor in tensors if tensor.weights is not None]


def _is_same_model(old: _ByModule, new: _ByModule, rebuilt: list[str]) -> bool:
    """It has the same first input, and the weights of some layer. A rewrite may fold others into their neighbours."""
    first_before, first_now = (next(iter(modules.values()), []) for modules in (old, new))
    if _outline(first_before[:1]) != _outline(first_now[:1]):
        return False
    pairs = [
        pair
        for module in old
        if module not in rebuilt
        for pair in zip(_with_weights(old[module]), _with_weights(new[module]), strict=False)
    ]
    return not pairs or any(before.has_weights_of(now) for before, now in pairs)


def _layers(recipe: Recipe, before: list[PlannedTensor], now: list[PlannedTensor]) -> dict[str, LayerRecipe]:
    """For one module. A layer with other weights gets the module's finest step, and keeps all its channels."""
    decided = [(tensor, recipe.layers[tensor.name]) for tensor in before if tensor.name in recipe.layers]
    finest = min((layer.step for _, layer in decided), default=0.0)
    layers = {}
    for tensor in _with_weights(now):
        own = [layer for earlier, layer in decided if earlier.has_weights_of(tensor)]
        if own:
            layers[tensor.name] = own[0]
        elif finest:
            layers[tensor.name] = LayerRecipe(finest)
    return layers

"""The TOML file of --save-plan and --plan."""

import dataclasses
import itertools
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
import torch

from armc.core.errors import ArmcError, did_you_mean
from armc.facts import typed
from armc.ir.module import Module
from armc.report import words
from armc.search.plan_migration import PlannedTensor, migrated
from armc.search.recipe import LayerRecipe, Recipe

VERSION = 1
# Raise it with any rewrite that changes which tensors a model has. Plans from before are then migrated.
GRAPH_REVISION = 2
_HEADER = """The decisions of armc's --minimize. Build them again with --plan, from the same calibration samples.
`step` is the typical step of a layer's weights, `removed` are channels of its results, and `sparse` is 2:4.
`model` tells which model this is for."""


@dataclass
class _File:
    version: int
    target: str
    decisions: Recipe
    model: list[PlannedTensor]
    graph_revision: int = 1


class SavedPlan(NamedTuple):
    recipe: Recipe
    is_older: bool  # an earlier armc wrote it
    rebuilt: list[str]  # the modules and operators that it built in another way


def _tensors(module: Module) -> list[PlannedTensor]:
    found = []
    for node in (node for node in module.nodes() if not node.is_constant):
        found.append(PlannedTensor(node.name, words.shape(node.shape)))
        if node.op.has_free_weights:
            weights = torch.cat([node.op.weight.flatten(), node.op.bias]).double()
            marks = torch.arange(len(weights)) * 0.6180339887 % 1
            found[-1].weights = float(f"{float((weights * marks + weights.abs()).sum()):.7g}")
    return found


def as_text(recipe: Recipe, module: Module, target: str) -> str:
    def said(value: Any) -> dict[str, Any]:
        """Without what is as it would be anyway."""
        blank = vars(type(value)()) if isinstance(value, (Recipe, LayerRecipe)) else {}
        return {key: each for key, each in dataclasses.asdict(value).items() if each != blank.get(key)}

    document, model = tomlkit.document(), tomlkit.array()
    for line in _HEADER.splitlines():
        document.add(tomlkit.comment(line))
    decisions = said(recipe) | {"layers": {name: said(layer) for name, layer in recipe.layers.items()}}
    model.extend(map(said, _tensors(module)))
    document.update(version=VERSION, graph_revision=GRAPH_REVISION, target=target)
    document.update(decisions=decisions, model={"tensors": model.multiline(True)})
    return tomlkit.dumps(document)


def read(path: Path, module: Module, target: str) -> SavedPlan:
    try:
        content = tomllib.loads(path.read_text("utf-8-sig"))
        version, model = content.get("version"), content.get("model")
        if isinstance(version, int) and version > VERSION:
            raise ArmcError(f"a later armc wrote {path}: it is version {version}, and this one reads {VERSION}")
        if not isinstance(model, dict) or "decisions" not in content:
            raise ValueError("it needs the tables [decisions] and [model] that --save-plan writes")
        saved = typed.load(_File, content | {"model": model.get("tensors")})
        _refuse_unknown_keys(content["decisions"], Recipe)
        for layer in content["decisions"].get("layers", {}).values():
            _refuse_unknown_keys(layer, LayerRecipe)
    except OSError as error:
        raise ArmcError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ArmcError(f"{path} is not UTF-8 text, as a plan must be") from error
    except ValueError as error:
        raise ArmcError(f"{path} is no plan: {error}") from error
    if saved.target != target:
        raise ArmcError(f"{path} is a plan for {saved.target}, and not for {target}")
    tensors, is_older = _tensors(module), saved.graph_revision < GRAPH_REVISION
    differences = (_difference(planned, found) for planned, found in itertools.zip_longest(saved.model, tensors))
    difference = next(filter(None, differences), None)
    if not difference:
        return SavedPlan(saved.decisions, is_older, [])
    migration = migrated(saved.decisions, saved.model, tensors) if is_older else None
    if not migration:
        raise ArmcError(f"{path} is a plan for another model: {difference}. Run --minimize again.")
    return SavedPlan(migration.recipe, is_older, migration.rebuilt)


def _refuse_unknown_keys(table: dict[str, Any], kind: type) -> None:
    known = [each.name for each in dataclasses.fields(kind)]
    for key in (key for key in table if key not in known):
        raise ValueError(f"there is no decision {key}.{did_you_mean(key, known)}")


def _difference(planned: PlannedTensor | None, found: PlannedTensor | None) -> str | None:
    if not planned or not found or planned.name != found.name:
        return (
            f"it has {planned.name if planned else 'no more'} where this one has {found.name if found else 'no more'}"
        )
    if planned.shape != found.shape:
        return f"{found.name} is {planned.shape} there, and {found.shape} here"
    return None if planned.has_weights_of(found) else f"{found.name} has other weights"

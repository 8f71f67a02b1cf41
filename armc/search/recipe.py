"""The decisions of a search as one value, and as the TOML file of --save-plan and --plan."""

import dataclasses
import itertools
import math
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit
import torch

from armc.core.errors import ArmcError, did_you_mean
from armc.facts import typed
from armc.ir.module import Module
from armc.report import words

VERSION = 1
_HEADER = """The decisions of armc's --minimize. Build them again with --plan, from the same calibration samples.
`step` is the typical step of a layer's weights, `removed` are channels of its results, and `sparse` is 2:4.
`model` tells which model this is for."""


@dataclass
class LayerRecipe:
    step: float = 0.0  # the median over its channels, each of which gets a step by its sensitivity
    removed: list[int] = field(default_factory=list)
    sparse: bool = False


@dataclass
class RowTiles:
    until: str  # the first stage, up to this tensor, runs on one tile of rows after the other
    count: int


@dataclass
class Recipe:
    """Layers and tensors go by their nodes' names."""

    fitted: bool = False  # whether weights are fitted to the samples, and not only rounded
    compensated: bool = False  # whether rounded weights make up for each other, which fitted ones always do
    int16: list[str] = field(default_factory=list)
    int8: list[str] = field(default_factory=list)  # tensors that would have 16 bits by default
    groups: dict[str, list[int]] = field(default_factory=dict)  # where a layer's sorted channels are cut
    cpu: list[str] = field(default_factory=list)
    plain_forms: bool = False
    fast_decoder: bool | None = None
    sram_limit: int | None = None  # of the schedule
    scratch_goal: int | None = None  # which the schedule keeps to if that is cheap
    bands: RowTiles | None = None  # the name is part of the format of saved plans
    layers: dict[str, LayerRecipe] = field(default_factory=dict)

    @property
    def numerics(self) -> str:
        """The same for recipes that give the same results."""
        return repr((self.fitted, self.compensated, self.int16, self.int8, self.cpu, self.layers))


@dataclass
class _Tensor:
    name: str
    shape: str
    weights: float | None = None  # a sum that tells these from others, whatever the last bit of each


@dataclass
class _File:
    version: int
    target: str
    decisions: Recipe
    model: list[_Tensor]


def _tensors(module: Module) -> list[_Tensor]:
    found = []
    for node in (node for node in module.nodes() if not node.is_constant):
        found.append(_Tensor(node.name, words.shape(node.shape)))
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
    document.update(version=VERSION, target=target, decisions=decisions, model={"tensors": model.multiline(True)})
    return tomlkit.dumps(document)


def read(path: Path, module: Module, target: str) -> Recipe:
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
    for planned, found in itertools.zip_longest(saved.model, _tensors(module)):
        difference = _difference(planned, found)
        if difference:
            raise ArmcError(f"{path} is a plan for another model: {difference}. Run --minimize again.")
    return saved.decisions


def _refuse_unknown_keys(table: dict[str, Any], kind: type) -> None:
    known = [each.name for each in dataclasses.fields(kind)]
    for key in (key for key in table if key not in known):
        raise ValueError(f"there is no decision {key}.{did_you_mean(key, known)}")


def _difference(planned: _Tensor | None, found: _Tensor | None) -> str | None:
    if not planned or not found or planned.name != found.name:
        return (
            f"it has {planned.name if planned else 'no more'} where this one has {found.name if found else 'no more'}"
        )
    if planned.shape != found.shape:
        return f"{found.name} is {planned.shape} there, and {found.shape} here"
    is_same = math.isclose(planned.weights or 0, found.weights or 0, rel_tol=2e-6)
    return None if is_same else f"{found.name} has other weights"

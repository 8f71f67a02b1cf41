"""A plan that a release saved opens in every later one."""

import runpy
from pathlib import Path

import pytest

import armc
from armc.search.plan_migration import PlannedTensor, migrated
from armc.search.recipe import LayerRecipe, Recipe, RowTiles
from tests.support import build

DATA = Path(__file__).parents[1] / "data"


def planned(names):
    samples = {"calibrations": names["CalibrationInputs"], "tests": names["TestInputs"]}
    return build(names["ModelUnderTest"], None, plan=DATA / "plan-v1.toml", **samples)


def test_the_plan_of_a_release_keeps_its_decisions_and_its_accuracy():
    built = planned(runpy.run_path(str(DATA / "planned_model.py")))
    rows = {row.layer: row for row in built.program.report.traded.layers}
    assert built.is_whole and built.snr_db > 25
    assert rows.keys() == {"first", "second", "gru", "head"} and rows["first"].channels == [64, 48]
    assert any("built gru in another way" in note for note in built.program.report.notes)


def test_it_is_still_refused_for_other_weights():
    names = runpy.run_path(str(DATA / "planned_model.py"))
    for weights in names["ModelUnderTest"].parameters():
        weights.data *= 1.01
    with pytest.raises(armc.ArmcError, match="a plan for another model"):
        planned(names)


def test_what_was_decided_for_a_part_of_a_rebuilt_module_holds_for_all_of_it():
    common = [PlannedTensor("x:Input", "1x8"), PlannedTensor("stem:Linear", "1x8", 3.0)]
    before = [*common, PlannedTensor("cell:Linear", "1x4", 1.0), PlannedTensor("cell:Linear#2", "1x4", 2.0)]
    now = [*common, PlannedTensor("cell:Linear", "1x8", 3.5), PlannedTensor("cell:Slice", "1x4")]
    layers = {
        "stem:Linear": LayerRecipe(0.5, [1]),
        "cell:Linear": LayerRecipe(0.2, [0]),
        "cell:Linear#2": LayerRecipe(0.1),
    }
    recipe = Recipe(int16=["x:Input", "cell:Linear#2"], bands=RowTiles("cell:Linear", 2), layers=layers)
    assert migrated(recipe, before, now) == (
        Recipe(
            int16=["x:Input", "cell:Linear", "cell:Slice"],
            layers={"stem:Linear": LayerRecipe(0.5, [1]), "cell:Linear": LayerRecipe(0.1)},
        ),
        ["cell"],
    )

"""The figures that the manual gives for the small benchmark models are those of today's code."""

import re
import runpy
from pathlib import Path

import pytest

import armc
from benchmarks.__main__ import figures_of
from tests.support import NPUS

ROOT = Path(__file__).parents[1]


def stated(target, name):
    table = (ROOT / "docs/benchmarks.md").read_text().partition(f"\n| {target} |")[2]
    cells = re.search(rf"^\| {name} \|(.*)", table, re.MULTILINE)[1].split("|")
    return [float(cell.split("/")[0].replace(",", "")) for cell in cells[:4]]


@pytest.mark.parametrize("target", NPUS)
@pytest.mark.parametrize("name", ["keyword CNN", "dilated TCN", "GRU, 12 steps", "encoder layer"])
def test_cycles_scratch_flash_and_accuracy_are_as_stated(name, target, monkeypatch):
    monkeypatch.setenv("BENCHMARK_MODEL", name)
    names = runpy.run_path(str(ROOT / "benchmarks/models.py"))
    module, samples = names["ModelUnderTest"], names["CalibrationInputs"]
    program = armc.compile(module, names["ModelInputs"], target, calibration=samples, verify=False)
    found, (*costs, snr) = figures_of(program.data, program.tosa, target, names), stated(target, name)
    # Another kind of processor may round calibration differently.
    assert [found["cycles"], found["scratch"], found["flash"]] == pytest.approx(costs, rel=0.005)
    assert found["snr_db"] == pytest.approx(snr, abs=0.3)

"""Advice is what the user gets by following it, and flags name whatever the report shows."""

import shlex

import pytest
import torch
from torch import nn

import armc
from armc.report.page import html_page
from tests.support import M55, U55, Function

torch.manual_seed(0)
X = torch.randn(8, 8, 16)


def _cancels(layer, x):
    hidden = layer(x)
    loud = hidden + 5000 * x.roll(1, 0)  # too loud even for 16 bits
    return loud - 5000 * x.roll(1, 0)


MODEL = Function(_cancels, nn.Linear(16, 16))


def compiled(model=MODEL, target=U55, **options):
    return armc.compile(model, X[0], target, calibration=X, **options).report


def following(flags):
    words = shlex.split(flags)
    return {"int16": True} if words == ["--int16"] else {words[0][2:].replace("-", "_"): words[1::2]}


@pytest.mark.parametrize("target", [U55, M55])
def test_advice_gives_what_it_says(target):
    report = compiled(target=target, explain_error=True)
    best, *others = report.main.advice
    assert best.helps and best.snr_db > 20 > report.main.accuracy.snr_db
    assert f"{best.flags} gives {best.snr_db:.1f} dB, for " in report.warnings[0] and best.flags in html_page(
        report, "m"
    )
    for advice in (best, others[-1]):
        method = compiled(target=target, **following(advice.flags)).main
        found = method.accuracy.snr_db, method.npu_cycles, method.cpu_instructions, method.memory.sram_bytes
        assert found == (advice.snr_db, advice.npu_cycles, advice.cpu_instructions, advice.sram_bytes)


def test_a_flag_that_does_not_help_is_not_advised():
    report = compiled(nn.Linear(16, 4), test_inputs=50 * X)
    assert [(each.flags, each.helps) for each in report.main.advice] == [("--int16", False)]
    assert "--int16 does not mend it" in report.warnings[-1]
    assert not compiled(nn.Linear(16, 4)).main.advice


def test_flags_name_operators_lines_and_inputs():
    def left_out(pattern):
        return [each.operator for each in compiled(cpu_layer=pattern, verify=False).main.undelegated_operators]

    rows = compiled(explain_error=True, verify=False).main.layer_errors
    line = next(each.source for each in rows if each.operator == "sub")
    assert left_out("sub") == ["sub"] and left_out(line) == ["roll", "mul", "sub"]
    (name,) = (each.operator for each in rows if not each.source)
    model = Function(lambda layer, x: layer(x), nn.Linear(16, 4))
    assert compiled(model, int16_layer=name).main.accuracy.snr_db > compiled(model).main.accuracy.snr_db + 1


def test_a_modules_name_does_not_name_an_operator_too():
    model = nn.Sequential()
    model.linear, model.head = nn.Linear(16, 16), nn.Linear(16, 4)
    assert [each.module for each in compiled(model, cpu_layer="linear").main.undelegated_operators] == ["linear"]

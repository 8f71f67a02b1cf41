import functools
import re

import pytest
import torch
from torch import nn

import armc
from armc.report.page import html_page
from tests.search.digits import CALIBRATION, TESTS, compiled
from tests.support import M55, TOSA_INT, U55, U85, Function, build


@functools.cache
def default(target=U55):
    return compiled(target, strip=True, verify=False)


@functools.cache
def least_flash():
    return compiled(minimize="flash", min_snr=22, strip=True)


def passes(program):
    return all(gate.passed for gate in program.report.gates)


def test_flash_is_halved_within_the_floor():
    program = least_flash()
    method = program.report.main
    assert passes(program) and method.fully_delegated and method.delegates[0].checked_inputs
    assert len(program.data) < 0.5 * len(default().data)
    assert 22 <= method.accuracy.snr_db < 26  # the margin is not so wide as to waste the floor


def test_the_report_tells_what_was_traded_and_tried():
    report = least_flash().report
    assert report.traded.after.flash_bytes == report.program_bytes < report.traded.before.flash_bytes / 2
    widest = next(layer for layer in report.traded.layers if layer.layer == "2")
    assert widest.weight_bits[1] < 5 < 6 < widest.weight_bits[0] and widest.channels[1] % 8 == 0
    (chosen,) = (each for each in report.search.builds if each.is_chosen)
    assert chosen.figures.flash_bytes == min(x.figures.flash_bytes for x in report.search.builds if x.keeps_floor)
    assert abs(chosen.snr_db - report.main.accuracy.snr_db) < 1.5
    assert html_page(report, "digits").count("<circle") == len(report.search.builds)


def test_test_samples_never_change_the_bytes():
    other = compiled(tests=(TESTS[0][:3] * 0.5, TESTS[1][:3]), minimize="flash", min_snr=22, strip=True)
    assert other.data == least_flash().data and other.plan == least_flash().plan


def test_a_plan_gives_the_same_bytes_with_no_search(tmp_path):
    path = tmp_path / "digits.toml"
    path.write_text(least_flash().plan.replace("\n", "\r\n"), "utf-8-sig", newline="")
    again = compiled(plan=path, strip=True, verify=False)
    assert again.data == least_flash().data and again.report.search is None
    assert again.report.traded == least_flash().report.traded


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"1x2x2x48", "1x2x2x40", "another model: 2:Conv is 1x2x2x40 there, and 1x2x2x48 here"),
        (r"weights = ", "weights = 1", "another model: 0:Conv has other weights"),
        (r'name = "4:Conv"', 'name = "head:Conv"', "it has head:Conv where this one has 4:Conv"),
        (r"ethos-u55-128", "ethos-u85-256", "is a plan for ethos-u85-256"),
        (r"step =", "steps =", "no decision steps. Did you mean step"),
        (r"step = \S+", 'step = "fine"', "is no plan: step has str in place of float"),
        (r"step = ", "step = -", "cannot have the step -"),
        (r"step = ", "sparse = true\nstep = ", "cannot be sparse"),
        (r'layers."2:Conv"', 'layers."3:Conv"', "3:Conv is not in the model"),
        (r"version = 1", "version = 2", "a later armc"),
        (r"\[model\]", "[model", "is no plan"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(tmp_path, old, new, message):
    (tmp_path / "p.toml").write_text(re.sub(old, new, least_flash().plan, count=1))
    with pytest.raises(armc.ArmcError, match=re.escape(message)):
        compiled(plan=tmp_path / "p.toml", verify=False)


def test_cycles_on_the_u85_fall_by_sparsity_and_channels():
    program = compiled(U85, minimize="cycles", max_drop=2)
    assert passes(program) and program.report.main.npu_cycles < 0.85 * default(U85).report.main.npu_cycles
    assert any("2:4 sparse" in layer.changes for layer in program.report.traded.layers)


def test_a_cortex_m_loses_channels_and_keeps_its_weights_fine(tmp_path):
    program = compiled(M55, minimize="flash", min_agreement=97, verify_samples=40)
    layers = program.report.traded.layers
    assert passes(program) and all(layer.weight_bits[1] > 5.5 for layer in layers)
    assert program.report.traded.after.flash_bytes < 0.8 * len(default(M55).data)
    program.save(tmp_path / "m.pte")
    assert armc.read_report(tmp_path / "m.pte").traded == program.report.traded


def test_a_budget_out_of_reach_keeps_the_floor_and_says_what_would_meet_it():
    limit = int(0.85 * len(least_flash().data))
    report = compiled(minimize="cycles", min_snr=22, max_flash=limit, strip=True, verify_samples=40).report
    gates = {gate.flag: gate for gate in report.gates}
    assert gates["--min-snr"].passed and limit < gates["--max-flash"].value < 1.3 * limit
    assert 5 < float(re.search(r"would be met at ([\d.]+) dB", gates["--max-flash"].message)[1]) < 23


def test_a_metric_is_judged_on_calibration_labels():
    def likelihood(logits, labels):
        return logits.softmax(1).gather(1, labels[:, None]).mean()

    with pytest.raises(armc.ArmcError, match="give CalibrationLabels"):
        compiled(minimize="flash", max_drop=1, metric=likelihood)
    program = compiled(minimize="flash", max_drop=1, metric=likelihood, calibration_labels=CALIBRATION[1], strip=True)
    assert passes(program) and len(program.data) < 0.7 * len(default().data)


def magnified(first, second, third, x):
    """The small difference of two large tensors is all that needs more bits."""
    y = third(x).relu()
    return second(y + 40 * (first(y) - first(y * 0.98)))


def difference_model():
    return Function(magnified, nn.Linear(32, 32, bias=False), nn.Linear(32, 8), nn.Linear(64, 32))


def test_int16_goes_to_the_tensors_that_need_it():
    model, samples = difference_model(), [(torch.randn(16, 64),) for _ in range(32)]
    narrow, wide = (build(model, None, U85, calibrations=samples, tests=samples[:2], int16=x) for x in (False, True))
    found = build(model, (16, 64), U85, calibrations=samples, minimize="cycles", min_snr=35, verify=True)
    assert narrow.snr_db < 32 and found.snr_db >= 35 and found.is_whole
    assert found.method.npu_cycles < wide.method.npu_cycles
    assert any("int16" in layer.changes for layer in found.program.report.traded.layers)


@pytest.mark.parametrize("whole", [False, True])
def test_the_cpu_comes_last_and_never_against_the_gate(whole):
    options = {"minimize": "flash", "min_snr": 50, "require_full_delegation": whole, "verify": True}
    found = build(difference_model(), (16, 64), M55, calibrations=32, **options)
    assert found.method.fully_delegated == whole == (found.snr_db < 50) != passes(found.program)
    assert whole == any("no build that is sure to keep the limits" in each for each in found.program.report.warnings)
    assert whole or found.method.delegated_operators


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (U55, {"minimize": "flash"}, "needs a floor"),
        (U55, {"minimize": "flahs", "min_snr": 20}, "Did you mean flash"),
        (U55, {"minimize": "flash", "min_snr": 20, "verify": False}, "drop --no-verify"),
        (U55, {"minimize": "flash", "min_snr": 20, "plan": "p.toml"}, "no search"),
        (M55, {"minimize": "cycles", "min_snr": 20}, "cycles are unknown"),
        (TOSA_INT, {"minimize": "sram", "min_snr": 20}, "SRAM is unknown"),
        ("TOSA-1.0+FP", {"minimize": "flash", "min_snr": 20}, "add --int"),
    ],
)
def test_wrong_usage(target, options, message):
    with pytest.raises(armc.UsageError, match=message):
        armc.compile(nn.ReLU(), torch.ones(1, 4), target, **options)


def test_too_few_samples_are_an_error():
    with pytest.raises(armc.ArmcError, match=r"16 calibration samples or more.*there are 15"):
        compiled(minimize="flash", min_snr=20, calibration=CALIBRATION[0][:15])


class Triggered(nn.Module):
    def __init__(self):
        super().__init__()
        self.ear, self.large, self.small = nn.Linear(32, 32), nn.Linear(32, 64), nn.Linear(32, 64)
        self.register_buffer("level", torch.zeros(1, 32))

    def forward(self, x):
        self.level.copy_(self.level / 2 + self.ear(x).tanh())
        return torch.cond(x[0, 0] > 0, lambda y: self.large(y).relu(), lambda y: self.small(y), (self.level + x,))


def test_branches_and_state_are_searched_too():
    def sample():
        return (torch.cat([torch.randn(1, 1).sign(), torch.randn(1, 31)], 1),)

    found = build(Triggered(), sample, calibrations=96, tests=16, minimize="flash", min_snr=20, verify=True)
    assert 20 <= found.snr_db < 25 and found.method.fully_delegated
    assert {layer.layer for layer in found.program.report.traded.layers} == {"ear", "large", "small"}


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32, bias=False)
        self.register_buffer("last", torch.zeros(1, 32))

    def forward(self, x):
        result = self.layer(x + self.last / 4)
        self.last.copy_(x)
        return result


def test_with_state_an_easy_judging_sequence_does_not_decide_alone():
    loud = [(torch.rand(1, 32) * 2 - 1,) for _ in range(32)]
    quiet = [(x / 10 if at else x * 2,) for at, (x,) in enumerate(loud)]
    options = {"calibration_sequences": [quiet, loud], "test_inputs": quiet, "minimize": "flash", "min_snr": 16}
    report = armc.compile(Echo(), loud[0], U55, **options).report
    assert report.main.accuracy.snr_db >= 16 and report.traded.after.flash_bytes < report.traded.before.flash_bytes


def test_near_copies_of_a_few_scenes_get_no_trades():
    model = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 8))
    frames = [(scene + 0.03 * torch.randn(1, 64),) for scene in torch.randn(4, 1, 64) for _ in range(16)]
    found = build(model, (1, 64), calibrations=frames, tests=64, minimize="flash", min_snr=25, verify=True)
    assert found.snr_db > 20 and not found.program.report.traded.layers
    assert "near copies of only 4" in found.program.report.warnings[0]


def test_a_plan_that_was_saved_under_a_loose_limit_on_sram_meets_a_tight_one(tmp_path):
    model = nn.Sequential(nn.Conv2d(4, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.ReLU(), nn.Conv2d(32, 4, 3))
    options = {"calibrations": [(torch.randn(1, 4, 24, 24),) for _ in range(16)], "verify": True}
    least = build(model, (1, 4, 24, 24), max_sram=1, **options).program.report.memory.sram_bytes
    plan = build(model, (1, 4, 24, 24), minimize="flash", min_snr=30, max_sram="1M", **options).program.plan
    (tmp_path / "plan.toml").write_text(plan)
    assert passes(build(model, (1, 4, 24, 24), plan=tmp_path / "plan.toml", max_sram=least + 1024, **options).program)

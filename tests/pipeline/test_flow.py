"""torch.cond and torch.while_loop as jumps."""

import functools

import pytest
import torch
from torch import nn

import armc
from armc.cli import status_of
from armc.options import Options
from armc.pte import reader
from armc.quantization.planning import plan
from armc.quantization.simulator import Batches, Simulator
from armc.quantization.simulator import snr_db as simulated_snr_db
from armc.report.page import html_page
from armc.schedule import Jump
from tests.backends.runtime import run_in_runtime, vulkan_environment
from tests.pipeline.test_plans import calibrated
from tests.support import M55, TOSA_FP, U55, U85, Function, build, snr_db


class Wake(nn.Module):
    """A large network that runs only for a bright picture, between two layers that always run."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 4, 1)
        self.large = nn.Sequential(nn.Conv2d(16, 32, 3, 1, 1), nn.ReLU(), nn.Conv2d(32, 16, 3, 1, 1))

    def forward(self, x):
        return self.head(torch.cond(x.mean() > 0, lambda y: self.large(y), lambda y: y, (self.stem(x),)))


LINE = f"test_flow.py:{Wake.forward.__code__.co_firstlineno + 1}"


class Steps(nn.Module):
    """A recurrence over as many rows as its second input says, with a branch inside, and state around it."""

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(8, 8)
        self.register_buffer("last", torch.zeros(1, 8))

    def forward(self, x, count):
        def body(at, a, b):
            row = x.index_select(0, at[None])
            new = torch.cond(at < 2, lambda: self.cell(a + row).tanh(), lambda: row, ())
            return at + 1, b.clone(), new

        start = torch.zeros((), dtype=torch.int64), self.last.clone(), torch.ones(1, 8)
        _, a, b = torch.while_loop(lambda at, a, b: at < count, body, start)
        self.last.copy_(b)
        return a


def pictures(count):
    return [(torch.randn(1, 3, 12, 12) + (-1) ** n,) for n in range(count)]


def rows(count):
    return [(torch.randn(4, 8), torch.tensor(n % 5)) for n in range(count)]


@functools.cache
def built(kind, target, **options):
    torch.manual_seed(2)
    samples = pictures if kind is Wake else rows
    return build(kind(), samples, target, calibrations=samples(40), tests=samples(6), **options)


@pytest.mark.parametrize("target", [U55, U85])
def test_a_branch_that_is_not_taken_costs_nothing(target, tmp_path, capsys):
    result = built(Wake, target)
    method = result.method
    assert result.snr_db > 28 and method.fully_delegated and not method.cpu_operators
    before, inside, *after = (each.npu_cycles for each in method.delegates)
    assert [(each.name, each.source) for each in method.branches] == [(x, LINE) for x in ("true", "false")]
    assert (method.branches[0].npu_cycles, method.npu_cycles) == (inside, before + inside + after[-1])
    assert method.least_npu_cycles == before + sum(after) < method.npu_cycles / 2
    assert sum(count for name, count in method.edge_operators.items() if "quantize" in name) == 2
    assert result.operators["TRANSPOSE"] <= 2 and "large.0" in [layer.module for layer in method.layers]
    result.program.save(path := tmp_path / "m.pte")
    assert status_of(["report", str(path), "--max-cycles", str(method.npu_cycles - 1)]) == 3
    assert f"{inside:,}" in capsys.readouterr().out and f"{inside:,}" in html_page(result.program.report, "m")


@pytest.mark.parametrize("target", [U55, M55])
def test_a_loop_carries_its_variables_and_stores_its_weights_once(target):
    result = built(Steps, target)
    loop, taken, other = result.method.branches
    assert result.snr_db > 25 and (loop.name, loop.most_trips, taken.most_trips) == ("loop", 4, None)
    assert not result.method.repeated_weights and [x.name for x in result.method.state] == ["last"]
    if target == U55:
        assert not result.method.cpu_operators and loop.npu_cycles > max(taken.npu_cycles, other.npu_cycles)
        assert result.method.npu_cycles == result.method.least_npu_cycles + 4 * loop.npu_cycles
    else:
        assert result.method.cpu_instructions > 4 * loop.cpu_instructions > 0


def test_the_real_runtime_takes_the_same_jumps(tmp_path):
    environment, program, calls = vulkan_environment(), built(Steps, "vgf", int8=True).program, rows(6)
    results, loaded = run_in_runtime({"m": (program.data, calls)}, tmp_path, environment), armc.load(program)
    torch.testing.assert_close(results["m"], [loaded.run("forward", *x) for x in calls], rtol=0, atol=0)


def test_a_python_counter_picks_rows_in_float_with_no_calibration():
    def total(x):
        return torch.while_loop(lambda at, y: at < 3, lambda at, y: (at + 1, y * 2 + x[at]), (0, torch.zeros(5)))[1]

    program, x = armc.compile(Function(total), torch.randn(4, 5), TOSA_FP), torch.randn(4, 5)
    assert snr_db(4 * x[0] + 2 * x[1] + x[2], armc.load(program).run("forward", x)[0]) > 100
    assert sum(isinstance(step, Jump) for step in reader.read(program.data)[0].steps) == 2


def test_a_layer_in_a_branch_can_stay_on_the_cpu():
    result = built(Wake, U55, cpu_layer="large.2")
    assert result.snr_db > 28 and [each.module for each in result.method.undelegated_operators] == ["large.2"]


def test_the_simulator_sends_each_sample_of_a_batch_its_own_way():
    def halved(x):
        count = torch.zeros((), dtype=torch.int32)
        x = torch.cond(x[0] > 0, lambda: x.abs(), lambda: torch.ones(6), ())
        return torch.while_loop(lambda n, y: (y.sum() > 2) & (n < 9), lambda n, y: (n + 1, y / 2), (count, x))[1]

    options, samples = Options(U55, int8=True), [(torch.ones(6) * n,) for n in (0.1, -1, 4, 0.5, -3, 2)]
    calibration = calibrated(Function(halved), samples, options)
    batches = Batches(calibration.module, samples)
    expected = batches.run(calibration.module)
    torch.testing.assert_close(expected["forward", 0][:, 0], torch.tensor([0.1, *[0.25] * 5]))
    actual = batches.run(calibration.module, Simulator(plan(calibration, options), options.resolved_target))
    assert 20 < simulated_snr_db(expected, actual) < 100


def test_a_branch_that_no_sample_takes_is_an_error():
    with pytest.raises(armc.ArmcError, match=rf"no calibration sample takes the false branch of cond \({LINE}"):
        armc.compile(Wake(), pictures(1)[0], U55, calibration=pictures(4)[::2])


def test_a_branch_that_no_test_sample_takes_gets_a_warning():
    report = armc.compile(Wake(), pictures(1)[0], U55, calibration=pictures(16), test_inputs=pictures(6)[1::2]).report
    assert report.main.accuracy.samples_by_branch == [0, 3]
    assert f"the true branch at {LINE} was not verified" in report.warnings[-1]


def test_a_loop_that_rounding_keeps_from_ending_is_an_error(monkeypatch):
    monkeypatch.setattr("armc.runtime.executor.MAX_ITERATIONS", 50)
    monkeypatch.setattr("armc.ir.walk.MAX_ITERATIONS", 50)
    grow = Function(lambda x: torch.while_loop(lambda y: y.sum() < 100, lambda y: (y * 4,), (x,))[0])
    with pytest.raises(armc.ArmcError, match="has not ended after 50"):
        armc.compile(grow, torch.full((1,), 1e-4), U55)

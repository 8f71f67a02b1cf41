"""Counters are exact, loops end, and the paths that the program takes are held against PyTorch's."""

import pytest
import torch
from torch import nn

import armc
from tests.support import M55, U55, Function, build


def counted(step, limit):
    def run(layer, x):
        def body(t, count, y):
            return t + step, count + 1, layer(y).tanh()

        start = torch.zeros(()), torch.zeros((), dtype=torch.int32), x
        return torch.while_loop(lambda t, count, y: t < limit, body, start)

    return Function(run, nn.Linear(4, 4))


@pytest.mark.parametrize(
    ("target", "step", "limit", "iterations"), [(U55, 1, 10, 10), (M55, 2, 20, 10), (U55, 0.01, 1, 101)]
)
def test_a_float_counter_makes_as_many_iterations_as_in_pytorch(target, step, limit, iterations):
    result = build(counted(step, limit), (1, 4), target, calibrations=3, tests=1)
    assert result.actual[1] == result.expected[1] == iterations
    torch.testing.assert_close(result.actual[0], result.expected[0])
    assert bool(result.method.undelegated_operators) == (step < 1) or target == M55
    assert not result.program.report.warnings


def test_a_float_input_may_say_how_far_to_count():
    def run(limit):
        return torch.while_loop(lambda t: t < limit, lambda t: (t + 1,), (torch.zeros(()),))

    limits = [(torch.tensor(float(n)),) for n in range(1, 8)]
    result = build(run, [], calibrations=limits, tests=limits)
    assert result.actual[0].tolist() == list(range(1, 8)) and result.method.fully_delegated


class Clock(nn.Module):
    def __init__(self, step, dtype):
        super().__init__()
        self.step, self.calls = step, nn.Buffer(torch.zeros(1, dtype=dtype))

    def forward(self, x):
        return self.step(self.calls, x)


@pytest.mark.parametrize(("step", "period"), [(1, 10), (0.1, 0.8)])
def test_a_float_buffer_counts_exactly(step, period):
    def tick(calls, x):
        is_due = calls + step >= period
        calls.copy_(torch.where(is_due, 0, calls + step))
        return is_due

    count = round(period / step) + 3
    result = build(Clock(tick, torch.float32), (1,), calibrations=count, tests=count)
    assert torch.equal(result.actual[0], result.expected[0]) and result.expected[0].sum() == 1


def test_a_float_counter_reaches_a_limit_that_calibration_did_not():
    result = build(Clock(lambda calls, x: calls.add_(1) > 280, torch.float32), (1,), calibrations=4, tests=282)
    assert result.actual[0].sum() == 2 and result.method.fully_delegated


@pytest.mark.parametrize(
    ("step", "is_growing"),
    [
        (lambda calls, x: x * (calls.add_(1) / 100).clamp(max=1), True),
        (lambda calls, x: x * calls.add_(1).clamp(max=70) / 70, True),
        (lambda calls, x: x * (calls.add_(1) % 4), False),
    ],
)
def test_a_float_that_follows_an_integer_clock_is_watched(step, is_growing):
    warnings = build(Clock(step, torch.int64), (8,), calibrations=32).program.report.warnings
    assert any("the state calls is still growing" in each for each in warnings) == is_growing


def test_a_loop_with_no_counter_gets_a_warning_and_an_end(monkeypatch):
    monkeypatch.setattr("armc.frontend.control.MAX_ITERATIONS", 20)
    grow = Function(lambda x: torch.while_loop(lambda y: y.amax() < 1, lambda y: (y * 2,), (x,))[0])
    result = build(grow, (4,), calibrations=[(torch.rand(4) / 2,) for _ in range(4)], tests=[(torch.rand(4),)])
    assert "no counter bounds while_loop" in result.program.report.warnings[0] and result.method.fully_delegated
    assert not armc.load(result.program).run("forward", torch.zeros(4))[0].any()

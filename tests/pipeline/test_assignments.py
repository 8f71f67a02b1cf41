"""State that a model writes by assignment, shares between modules, or hides from the trace."""

import copy

import pytest
import torch
from torch import nn

import armc
from tests.support import TOSA_FP, Function


def assert_same_calls(model, calls, state):
    program = armc.compile(model, target=TOSA_FP, methods=dict(calls), calibration=calls, verify=False)
    assert {each.name for method in program.report.methods for each in method.state} == state
    loaded, reference = armc.load(program), copy.deepcopy(model)
    for name, inputs in calls:
        with torch.compiler.set_stance("force_eager"):
            expected = getattr(reference, name)(*inputs)
        torch.testing.assert_close(loaded.run(name, *inputs), [] if expected is None else [expected])


class Delay(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.before = nn.Buffer(torch.zeros(4)), nn.Buffer(torch.zeros(4))

    def forward(self, x):
        oldest = self.before
        self.before, self.last = self.last, x
        return oldest


class Delays(nn.Module):
    def __init__(self):
        super().__init__()
        self.delay, self.total = Delay(), nn.Buffer(torch.zeros(4))
        self.again = nn.Sequential(self.delay)

    def forward(self, x):
        self.total = self.total + x
        self.total *= 0.5
        return self.again(self.delay(x) + 1) + self.total

    def clear(self):
        self.total = torch.zeros_like(self.total)
        self.delay.last = self.delay.last * 0.5


def test_assignments_in_methods_and_in_a_submodule_with_two_names():
    steps = [("forward", (torch.randn(4),)) for _ in range(3)]
    assert_same_calls(Delays(), [*steps, ("clear", ()), *steps], {"total", "delay.last", "delay.before"})


def test_one_buffer_in_two_modules_is_one_state():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Module(), nn.Module()
            self.a.h = self.b.h = nn.Buffer(torch.zeros(4))

        def forward(self, x):
            self.b.h.mul_(0.5).add_(x)
            return self.a.h * 2

    assert_same_calls(Shared(), [("forward", (torch.randn(4),)) for _ in range(3)], {"a.h"})


class Keeps(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.calls, self.h = step, 0, nn.Buffer(torch.zeros(4))
        self.register_buffer("lazy", None)

    def forward(self, x):
        self.calls += 1
        return self.step(self, x)


def _grows(self, x):
    self.h = torch.cat([self.h, x])
    return self.h.sum()


def _through_data(self, x):
    self.h.data = self.h + 1e-3 * x
    return x + self.h


def _lazily(self, x):
    self.lazy = x if self.lazy is None else self.lazy + 1e-3 * x
    return self.lazy


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (_grows, "the buffer 0.h is 4 float32, and the model assigns 8 float32"),
        (_through_data, "keeps state in .*self.0.h"),
        (_lazily, "keeps state in .*self.0.lazy"),
        (lambda self, x: x * (1 if self.calls > 600 else 0.1), "keeps state in self.0.calls"),
        (lambda self, x: x * (1 if self.calls % 7001 else 0), "keeps state in self.0.calls"),
        (lambda self, x: x * (0 if 900 < self.calls / 2 < 950 else 1), "keeps state in self.0.calls"),
    ],
)
def test_state_that_the_program_cannot_keep_is_refused(step, message):
    with pytest.raises(armc.ArmcError, match=message):
        armc.compile(nn.Sequential(Keeps(step)), torch.ones(4), TOSA_FP, verify=False)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_size_limit_holds_in_a_branch_whether_the_example_takes_it_or_not(sign):
    def huge(x):
        return torch.cond(x.sum() > 0, lambda: x.repeat(2**20, 2**20).mean(), lambda: x.mean(), ())

    with pytest.raises(armc.ArmcError, match=r"repeat.*268,435,456 at the most"):
        armc.compile(Function(huge), sign * torch.ones(1, 1), TOSA_FP)


def test_a_buffer_may_be_a_view_with_no_stride():
    model = nn.Identity()
    model.gain = nn.Buffer(torch.ones(()).expand(1))
    assert not armc.compile(model, torch.ones(1), TOSA_FP, verify=False).report.main.state


def test_buffers_count_as_weights():
    model = nn.Identity()
    model.table = nn.Buffer(torch.zeros(1).expand(2**30))
    with pytest.raises(armc.ArmcError, match="1,073,741,824 weights"):
        armc.compile(model, torch.ones(1), TOSA_FP)

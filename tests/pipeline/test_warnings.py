"""What a good figure would hide: each is a warning or a refusal, and its harmless twin is neither."""

import numpy as np
import pytest
import torch
from torch import nn

import armc
from tests.support import M55, TOSA_FP, U55, Function

torch.manual_seed(0)
X = 2 + torch.randn(32, 8)


def warnings_of(model, samples=X, target=U55, **options):
    example = samples[:1] if isinstance(samples, torch.Tensor) else samples[0]
    report = armc.compile(
        model, example, target, calibration=samples, **{"verify": False, "strict": True, **options}
    ).report
    assert report.gates[0].passed == (not report.warnings)
    return report.warnings


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (X.index_put((torch.tensor(5), torch.tensor(3)), torch.tensor(-9999.0)), "sample 5 is wild"),
        (X[:1].repeat(9, 1), "all 9 calibration samples are equal"),
        (X[:1], "one sample alone"),
        (X * torch.logspace(-3, 0, 32)[:, None], None),  # from a whisper to a shout
    ],
)
def test_samples_that_mislead_calibration(samples, message):
    assert [message in each for each in warnings_of(nn.Linear(8, 4), samples)] == [True] * bool(message)


class Keeps(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        vars(self).update(attributes, step=step)

    def forward(self, x):
        return self.step(self, x)


def _running_mean(self, x):
    self.mean = 0.9999 * self.mean + 0.0001 * x
    return x - self.mean


def _history(self, x):
    self.frames.append(x)
    return x + self.frames[-4:][0]


def _first_frame(self, x):
    self.first = x if self.first is None else self.first
    return x - self.first


def _warm_up(self, x):
    self.calls += 1
    return x * (2 if self.calls > 20 else 1)


@pytest.mark.parametrize(
    ("step", "name", "initial"),
    [
        (_running_mean, "mean", torch.zeros(8)),
        (_history, "frames", []),
        (_first_frame, "first", None),
        (_warm_up, "calls", 0),
    ],
)
def test_state_outside_a_buffer_is_refused_even_on_one_sample(step, name, initial):
    with pytest.raises(armc.ArmcError, match=f"keeps state in self.0.{name},"):
        armc.compile(nn.Sequential(Keeps(step, **{name: initial})), X[:1], TOSA_FP)


def test_state_outside_the_module_is_refused():
    drift = np.zeros(1)

    def step(x):
        return x + float(np.add(drift, 1e-4, out=drift)[0])

    with pytest.raises(armc.ArmcError, match="two results for one input"):
        armc.compile(Function(step), X[:1], TOSA_FP)


def test_an_attribute_that_caches_a_constant_or_keeps_a_result_is_no_state():
    def step(self, x):
        if self.window is None:
            self.window = torch.hann_window(x.shape[-1])
        self.calls, self.last = self.calls + 1, x * self.window
        return self.last

    assert not warnings_of(Keeps(step, window=None, calls=0), verify=True)


class Mean(nn.Module):
    def __init__(self, rate, start=0.0):
        super().__init__()
        self.rate, self.mean = rate, nn.Buffer(torch.full((1, 8), start))

    def forward(self, x):
        return x - self.mean.lerp_(x, self.rate)


def test_state_that_is_still_growing_or_leaves_its_range():
    (warning,) = warnings_of(Mean(0.001))
    assert "the state mean is still growing" in warning
    assert "still growing" in warnings_of(Mean(0.001, start=-1.0), -X)[0]
    assert not warnings_of(Mean(0.2)) and not warnings_of(Mean(0.001, start=2.0))
    assert "leave the calibrated range" in warnings_of(Mean(0.2), test_inputs=X + 5, verify=True)[0]


def test_a_cache_that_fills_up_is_neither_growing_nor_hidden():
    def step(self, x):
        self.last = self.rows.index_copy_(0, self.at, x).mean(0)
        self.at += 1
        return self.last

    model = Keeps(step)
    model.rows, model.at = nn.Buffer(torch.zeros(32, 8)), nn.Buffer(torch.zeros(1, dtype=torch.int64))
    assert not warnings_of(model)


def test_repeated_write_indices():
    def samples(rows):
        return [(torch.randn(4, 4), torch.tensor(rows), torch.randn(3, 4)) for _ in range(4)]

    model = Function(lambda x, rows, values: x.index_put((rows,), values))
    assert not warnings_of(model, samples([2, 0, 1]))
    assert "writes one place twice" in warnings_of(model, samples([2, 0, -2]))[0]
    assert "writes one place twice" in warnings_of(model, samples([2, 0, 1]), test_inputs=samples([1, 1, 0]))[0]


def test_a_free_dimension_is_warned_of_unless_the_user_fixes_it():
    saved = torch.export.export(nn.Linear(8, 4), (X[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    (warning,) = armc.compile(saved, None, TOSA_FP).report.warnings
    assert "fixed axis 0 of input at 2" in warning
    assert not armc.compile(saved, X[:1], TOSA_FP).report.warnings


def test_a_tensor_past_the_limit_is_refused_before_it_is_allocated():
    with pytest.raises(armc.ArmcError, match=r"upsample_nearest2d \(.*\) has 64,000,000,000,000 elements"):
        armc.compile(nn.Upsample(scale_factor=1e6), torch.ones(1, 1, 8, 8), TOSA_FP)


def test_an_infinite_result_with_no_kernel_gets_a_whole_sentence():
    with pytest.raises(
        armc.ArmcError, match=r"no integer can hold, and ExecuTorch has no CPU kernel for it\.\n.*clamp"
    ):
        armc.compile(Function(torch.erfinv), torch.tensor([-1.0, 0.5]), U55)


def test_damage_to_a_cortex_m_programs_weights_is_noticed(tmp_path):
    layer = nn.Linear(8, 4)
    layer.weight.data = torch.full((4, 8), 0.5)
    data = armc.compile(layer, X[:1], M55, calibration=X).data
    (path := tmp_path / "m.pte").write_bytes(data)
    assert armc.read_report(path).main.weights_sha256
    path.write_bytes(data.replace(b"\x7f" * 32, b"\x7e" + b"\x7f" * 31))
    with pytest.raises(armc.ArmcError, match="its weights differ"):
        armc.read_report(path)

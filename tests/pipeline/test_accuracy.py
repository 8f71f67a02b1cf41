"""What is done for accuracy, measured on samples that calibration did not see, and what is said when it is poor."""

import numpy as np
import pytest
import torch
from torch import nn

import armc
from armc.quantization import equalize, observers, weights
from armc.quantization.observers import Observer
from armc.quantization.ranges import best_range
from armc.search.precision import Precision
from tests.support import U55, Function, build

IMAGE = (1, 8, 10, 10)


@pytest.fixture
def rules_only(monkeypatch):
    """The plain int8 plan, with nothing widened by measurement."""
    monkeypatch.setattr(Precision, "best", lambda self: self.plain)


def test_equalization_rescues_quiet_channels(monkeypatch, rules_only):
    model = nn.Sequential(nn.Conv2d(8, 16, 1, bias=False), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16, bias=False))
    loudness = torch.logspace(0, -2, 16).view(-1, 1, 1, 1)
    model[0].weight.data *= loudness
    model[2].weight.data /= loudness
    equalized = build(model, IMAGE)
    monkeypatch.setattr(equalize, "_factors", lambda *_: None)
    assert "weight equalization" in equalized.method.rewrites
    assert equalized.snr_db > build(model, IMAGE).snr_db + 10


def test_equalization_leaves_headroom_to_channels_that_few_samples_excite(monkeypatch, rules_only):
    model = nn.Sequential(nn.Conv2d(8, 128, 1), nn.ReLU(), nn.Conv2d(128, 16, 1, bias=False))
    model[0].weight.data /= model[0].weight.data.norm(dim=1, keepdim=True)
    model[0].bias.data[1:], model[0].bias.data[0], model[2].weight.data[:, 0] = -3, 1, 0
    calibration, tests = ([(torch.randn(IMAGE),) for _ in range(count)] for count in (16, 32))

    def snr():
        return build(model, IMAGE, calibrations=calibration, tests=tests).snr_db

    cautious = snr()
    monkeypatch.setattr(observers, "_DOUBT", 0)
    trusting = snr()
    monkeypatch.setattr(equalize, "_factors", lambda *_: None)
    assert cautious > snr() - 1 > trusting + 5


def test_bias_correction_removes_the_mean_of_the_rounding(monkeypatch):
    layer = nn.Linear(256, 32)
    layer.bias.data = -10 * layer.weight.data.sum(1)

    def snr():
        return build(layer, lambda: (10 + torch.randn(8, 256),), int16=True).snr_db

    corrected = snr()
    monkeypatch.setattr(weights, "_inside", lambda node: 0.0)
    assert corrected > snr() + 10


def _observed(samples):
    seen = Observer(histogram=True)
    for sample in samples:
        seen.observe(sample)
    return seen


def test_ranges_clip_rare_extremes_and_flat_tails_and_leave_room_for_louder_samples():
    everything = (-np.inf, np.inf)
    normal = _observed(torch.randn(8, 100_000))
    assert 3.5 < best_range([normal], everything)[1] < 4.3 < normal.high
    assert best_range([normal], everything, may_clip=False)[1] >= normal.high
    assert best_range([normal], everything, lambda x: np.maximum(x, -1))[0] == pytest.approx(-1, abs=0.15)
    varied = _observed(torch.rand(4, 1000) * torch.tensor([[1.0], [1.3], [0.8], [1.6]]))
    assert best_range([varied], everything)[1] > varied.high * 1.05


def test_test_samples_never_change_what_is_compiled():
    model, samples = nn.Conv2d(8, 8, 3), torch.randn(8, *IMAGE[1:])
    programs = [
        armc.compile(model, samples[:1], U55, calibration=samples, test_inputs=k * samples, strip=True) for k in (1, 5)
    ]
    assert programs[0].data == programs[1].data
    assert not programs[0].report.warnings
    leaves, poor = programs[1].report.warnings
    assert "leave the calibrated range: the input" in leaves and "is poor" in poor


def _report_with_one_output_scale(model, **options):
    samples = torch.randn(16, *IMAGE[1:])
    formats = {"output_format": {"0": "int8"}, "verify": False}
    return armc.compile(model, samples[:1], U55, calibration=samples, **formats, **options).report


def test_scores_beside_boxes_in_an_integer_output_are_warned_of():
    def head(factor):
        return Function(
            lambda boxes, scores, x: torch.cat([boxes(x) * factor, scores(x).sigmoid()], 1),
            nn.Conv2d(8, 4, 1),
            nn.Conv2d(8, 6, 1),
        )

    ruined, fine = (_report_with_one_output_scale(head(factor)) for factor in (100, 1))
    assert not fine.warnings
    (warning,) = ruined.warnings
    assert "cat (test_accuracy.py:" in warning and "very different ranges" in warning


@pytest.mark.parametrize(("layer", "size"), [("0", 30), ("2", 1000), ("4", 30), ("6", 1000)])
def test_explain_error_names_an_outlier_and_ranks_by_measurement(layer, size):
    model = nn.Sequential(
        nn.Conv2d(8, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 16, 1),
    )
    weight = model.get_submodule(layer).weight.data
    weight[3, 2, 0, 0] = size * weight.abs().max()
    errors = _report_with_one_output_scale(model, explain_error=True).main.layer_errors
    assert {each.module: each.outlier_ratio for each in errors if each.outlier_ratio} == {
        layer: pytest.approx(size, rel=0.1)
    }
    assert [each.snr_db for each in errors] == sorted(each.snr_db for each in errors)
    if layer == "6":  # its loud channel leaves the other outputs a step or two, which a pooled ratio would hide
        assert errors[0].module == "6" and errors[0].snr_db < 25


def test_explain_error_finds_the_harmful_layer_and_its_flag_helps(rules_only):
    class Offset(nn.Module):
        def forward(self, x, y):
            return x + 50 * y

    parts = nn.Linear(16, 16), Offset(), nn.Linear(16, 16)
    model = Function(lambda first, offset, last, x: last(offset(first(x), x.roll(1, 0)) - 50 * x.roll(1, 0)), *parts)

    def built(**options):
        torch.manual_seed(0)
        return build(model, (8, 16), **options)

    plain = built(explain_error=True)
    assert plain.method.layer_errors[0].advice == "--int16-layer parts.1"
    assert built(int16_layer="parts.1").snr_db > plain.snr_db + 2


def test_harmless_outliers_in_several_layers_do_not_hide_the_harmful_layer():
    class Offset(nn.Module):
        def forward(self, x, y):
            return x + 500 * y

    first, last = nn.Linear(16, 16), nn.Linear(16, 16)
    first.weight.data[3, 2], last.weight.data[5, 1] = 1.5, 2
    model = Function(lambda a, offset, b, x: b(offset(a(x), x.roll(1, 0)) - 500 * x.roll(1, 0)), first, Offset(), last)
    errors = build(model, (8, 16), explain_error=True).method.layer_errors
    assert {each.module for each in errors if each.outlier_ratio} == {"parts.0", "parts.2"}
    assert errors[0].module == "parts.1"


def test_a_norm_keeps_16_bits_until_its_gain_has_turned_a_loud_channel_down():
    layer, norm = nn.Linear(16, 256), nn.LayerNorm(256)
    layer.weight.data[0] *= 30
    norm.weight.data[0] = 0.02
    widened = build(nn.Sequential(layer, norm), (8, 16))
    assert widened.is_whole and widened.snr_db > 38


@pytest.mark.parametrize(
    ("mean", "deviation", "left_out"),
    [([300, 0, 50], [5, 1, 10], []), ([1013] * 3, [12] * 3, []), ([1013, 20, 0], [12, 5, 0.01], ["sub"])],
)
def test_raw_readings_are_not_rounded_to_8_bits_before_they_are_normalised(mean, deviation, left_out):
    mean, deviation = torch.tensor(mean), torch.tensor(deviation)
    model = Function(lambda layer, x: layer((x - mean) / deviation), nn.Linear(3, 16))
    built = build(model, lambda: (mean + deviation * torch.randn(16, 3),))
    assert [each.operator for each in built.method.undelegated_operators] == left_out
    assert built.snr_db > 30


def _scores_and_mask():
    return torch.stack([torch.randperm(16) / 7 for _ in range(8)]), torch.rand(8, 16) > 0.7


def test_argmax_passes_over_masked_scores():
    built = build(lambda x, mask: x.masked_fill(mask, -1e9).argmax(-1), _scores_and_mask)
    assert built.is_whole and torch.equal(built.actual[0], built.expected[0])


@pytest.mark.parametrize(("fill", "reason"), [(-1e9, "no scale holds both"), (-np.inf, "infinite values")])
def test_a_mask_that_is_returned_does_not_swamp_the_scores_beside_it(fill, reason):
    built = build(lambda x, mask: x.tanh().masked_fill(mask, fill), _scores_and_mask)
    (left_out,) = built.method.undelegated_operators
    assert left_out.operator == "masked_fill" and reason in left_out.reason
    torch.testing.assert_close(built.actual[0], built.expected[0], atol=0.02, rtol=0)

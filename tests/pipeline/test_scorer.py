"""Which axis holds classes, what chance is, and when labels outrank decibels."""

import pytest
import torch
from torch import nn

import armc
from armc.data.parts import Parts
from armc.data.tasks import OwnMetric
from tests.support import M55, TOSA_FP, Function


def judged(model, samples, target=TOSA_FP, **options):
    return armc.compile(model.eval(), samples[:1], target, calibration=samples, **options).report


def identity(width):
    layer = nn.Linear(width, width, bias=False)
    nn.init.eye_(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("model", "shape", "options", "axis"),
    [
        (nn.Conv1d(8, 10, 5), (8, 6), {}, 1),  # (batch, classes, time)
        (nn.Linear(8, 10), (6, 8), {}, 2),  # (batch, time, classes)
        (nn.Sequential(nn.Linear(8, 10), nn.Softmax(1)), (6, 8), {}, 1),
        (nn.Conv1d(8, 10, 5), (8, 6), {"output_format": {"output_0": "classes=-1"}}, 2),
        (nn.Linear(8, 4), (8,), {"output_format": {"output_0": "classes=none"}}, None),
        (nn.Conv1d(2, 1, 5), (2, 60), {}, None),  # a waveform
        (nn.Conv2d(3, 3, 1), (3, 6, 6), {}, None),  # a picture
    ],
)
def test_agreement_is_taken_only_along_classes(model, shape, options, axis):
    (output,) = judged(model, torch.randn(2, *shape), **options).main.accuracy.outputs
    assert (output.class_axis, output.top1_agreement) == (axis, None if axis is None else 1)


def test_labels_tell_the_classes_from_a_box():
    model, x = Function(lambda box, kind, x: (box(x), kind(x)), nn.Linear(8, 4), nn.Linear(8, 10)), torch.randn(40, 8)
    accuracy = judged(model, x, calibration_labels=model(x)[1].argmax(1)).main.accuracy
    assert [output.class_axis for output in accuracy.outputs] == [None, 1]
    assert [output.keeps_score for output in accuracy.outputs] == [None, True]


def test_one_probability_is_scored_as_two_classes():
    x = torch.randn(40, 1)
    labels = (x[:, 0] > 0).long()
    labels[:4] = 1 - labels[:4]
    assert judged(nn.Sigmoid(), x, calibration_labels=labels).main.accuracy.task.program == 0.9


def accuracy_of(outputs, labels):
    return (outputs.argmax(1) == labels).float().mean()


@pytest.mark.parametrize("metric", [None, accuracy_of])
@pytest.mark.parametrize(
    ("labels", "is_at_chance"),
    [(torch.arange(64) % 4, True), (torch.arange(64) // 16, False)],
)
def test_max_drop_fails_where_the_float_model_is_at_chance(labels, is_at_chance, metric):
    x = torch.eye(4).repeat_interleave(16, 0) + 0.05 * torch.randn(64, 4)
    report = judged(identity(4), x, test_inputs=x, test_labels=labels, max_drop=1, metric=metric)
    assert report.gates[0].passed != is_at_chance
    assert any("no better than chance" in warning for warning in report.warnings) == is_at_chance


def test_chance_allows_for_rare_classes_and_for_one_class():
    x = torch.eye(2)[[0] * 49 + [1]] + 0.05 * torch.randn(50, 2)
    for labels, is_at_chance in (([0] * 49 + [1], False), ([0] * 50, False), ([1] + [0] * 49, True)):
        assert judged(identity(2), x, calibration_labels=labels).main.accuracy.task.is_at_chance == is_at_chance
    assert not judged(identity(2), x, calibration_labels=[-100] * 50, max_drop=1).gates[0].passed


def test_labels_outrank_decibels_both_ways():
    x = torch.eye(4).repeat(32, 1) + 0.1 * torch.randn(128, 4)
    labels, coarse = x.argmax(1), {"output_format": {"output_0": "int8,scale=0.5"}, "target": M55}
    kept = judged(identity(4), x, calibration_labels=labels, **coarse)
    assert kept.main.accuracy.snr_db < 20 and kept.main.accuracy.task.drop <= 1 and not kept.warnings
    # Scores that nearly tie: the figure is fine, and the answers are lost.
    tied = torch.randn(128, 1) + x / 1000
    lost = judged(identity(4), tied, M55, calibration_labels=labels)
    assert lost.main.accuracy.snr_db > 30 and not lost.is_sound and "is poor" in lost.warnings[0]
    worst = lost.main.accuracy.worst_samples[0]
    assert worst.label == worst.float_model == str(int(labels[worst.number])) != worst.program


@pytest.mark.parametrize(("wrong", "is_kept"), [(1, True), (4, False)])
def test_one_sample_does_not_decide_a_metrics_verdict(wrong, is_kept):
    labels = torch.arange(16) % 4
    answers = [torch.eye(4)[labels], torch.eye(4)[labels + (torch.arange(16) < wrong) * (1 - 2 * (labels % 2))]]
    kept = [[([row[None]], label) for row, label in zip(side, labels, strict=True)] for side in answers]
    assert OwnMetric(accuracy_of, ["output_0"]).compare(*kept).is_kept == is_kept


@pytest.mark.parametrize(("peak", "ruin"), [(30, "most samples poor"), (1, None)])
def test_a_poor_median_is_found_under_a_good_pooled_figure(peak, ruin):
    parts = Parts()
    for number in range(16):
        signal = torch.randn(1, 256) * (1 if number else peak)
        parts.add(signal, signal + torch.randn(1, 256) * (0.18 if ruin else 0.095))
    found = parts.ruin(list(range(16)))
    assert parts.snr_db > 20 and (ruin in found if ruin else found is None)


@pytest.mark.parametrize(("in_decibels", "is_kept"), [(True, None), (False, False)])
def test_a_metric_that_no_integer_build_could_keep_leaves_the_verdict_to_the_decibels(in_decibels, is_kept):
    def metric(outputs, labels):
        errors = (outputs - labels).square()
        return -10 * errors.mean().clamp(min=1e-10).log10() if in_decibels else (errors < 1e-4).float().mean()

    exact = torch.randn(20, 1, 50)
    kept = ([([x + level * torch.randn(1, 50)], x) for x in exact] for level in (0, 0.02))
    assert OwnMetric(metric, ["output_0"]).compare(*kept).is_kept == is_kept

"""Labels, Metric, and the figures for the parts of an output."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import armc
from armc.data.parts import Parts
from armc.search.precision import Precision
from tests.support import TOSA_FP, U55, Function, executor_of, snr_db

torch.manual_seed(0)
MODEL, X = nn.Linear(8, 5), torch.randn(42, 8)
LABELS = MODEL(X).argmax(1).detach()
LABELS[:6] = (LABELS[:6] + 1) % 5


def scored(batch=1, target=TOSA_FP, **options):
    return armc.compile(MODEL, X[:batch], target, calibration=X, **options)


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (1, {"calibration_labels": LABELS.tolist()}),
        (4, {"test_inputs": X, "test_labels": LABELS.numpy()}),
        (1, {"test_inputs": [((x[None],), int(y)) for x, y in zip(X, LABELS, strict=True)]}),
        (2, {"test_inputs": DataLoader(TensorDataset(X, LABELS), batch_size=8)}),
        (1, {"test_inputs": {"features": X, "y_test": LABELS}}),
    ],
)
def test_labels_in_any_form_give_top_1(batch, options):
    task = scored(batch, **options).report.main.accuracy.task
    assert (task.metric, task.float_model, task.program) == ("top-1", 36 / 42, 36 / 42)


def test_the_gates_run_every_sample_and_judge_the_program(tmp_path, monkeypatch):
    monkeypatch.setattr("armc.verification.verify.WORK", 1)
    tests = X * torch.tensor([20.0, *[1] * 7]) + 2  # far beyond calibration
    labels = MODEL(tests).argmax(1)
    program = scored(target=U55, test_inputs=tests, test_labels=labels, max_drop=1, min_agreement=99)
    run = executor_of(program)
    right = sum(int(run([x[None]])[0].argmax() == y) for x, y in zip(tests, labels, strict=True)) / 42
    accuracy = program.report.main.accuracy
    assert (accuracy.samples, accuracy.task.float_model, accuracy.task.program) == (42, 1, right) and right < 0.9
    assert [gate.passed for gate in program.report.gates] == [False, False]
    program.save(tmp_path / "m.pte")
    report = armc.read_report(tmp_path / "m.pte", max_drop=100.1 - 100 * right, min_agreement=100 * right - 0.1)
    assert [gate.passed for gate in report.gates] == [True, True]


def test_a_metric_gets_all_outputs_and_labels_joined():
    targets = MODEL(X).detach() + 0.5

    def closeness(outputs, labels):
        assert outputs.shape == labels.shape == (42, 5)
        return 1 - (outputs - labels).abs().mean()

    for batch in (1, 4):
        task = scored(batch, calibration_labels=targets, metric=closeness).report.main.accuracy.task
        assert (task.metric, task.program) == ("Metric", pytest.approx(0.5))
    with pytest.raises(armc.ArmcError, match="one finite number"):
        scored(calibration_labels=targets, metric=lambda outputs, labels: outputs)


def test_labels_that_do_not_fit_are_named():
    with pytest.raises(armc.ArmcError, match="TestLabels holds 41 labels, and there are 42 samples"):
        scored(test_inputs=X, test_labels=LABELS[1:])
    report = scored(calibration_labels=LABELS + 1, max_drop=1).report
    assert "labels run from 1 to 5, and the classes from 0 to 4" in report.warnings[0]
    assert not report.gates[0].passed and report.main.accuracy.task is None


@pytest.mark.parametrize("labels", [torch.arange(42) % 2, torch.arange(42) // 21])
def test_a_few_samples_are_taken_from_all_the_classes(labels):
    task = scored(calibration_labels=labels, verify_samples=6).report.main.accuracy.task
    assert [(each.name, each.samples) for each in task.classes] == [("0", 3), ("1", 3)]


def _rounded(values, step=None):
    step = step or float(values.max().clamp(min=0) - values.min().clamp(max=0)) / 255
    parts = Parts()
    for row in values:
        parts.add(row[None], (row[None] / step).round() * step)
    return parts


@pytest.mark.parametrize(
    ("make", "ruin"),
    [
        (lambda x: x * torch.tensor([2000, *[1] * 9]), "and 8 more ruined"),
        (lambda x: x + torch.tensor([2000, *[0] * 9]), "and 9 more ruined"),
        (lambda x: torch.cat([320 * x[:, :8].sigmoid(), x[:, 8:].sigmoid()], 1), "and 1 more ruined"),
        (lambda x: x[:, :3] + torch.tensor([1000, -1000, 500]), "and 2 more ruined"),
        (lambda x: x + 1013, "its variation ruined"),
        (lambda x: x * torch.tensor([5000, *[1] * 63])[:, None], "most samples ruined"),
        (lambda x: x, None),
        (lambda x: (5 * x - 3 * torch.arange(10)).softmax(1), None),  # rare classes
        (lambda x: x / 1000 + torch.linspace(-1, 1.01, 10), None),  # logits that hardly depend on the input
        (lambda x: (x - torch.arange(10) / 3).relu(), None),
        (lambda x: x * torch.tensor([0.001, *[1] * 63])[:, None], None),  # one silent sample
    ],
)
def test_a_ruined_part_is_found_under_a_good_figure(make, ruin):
    parts = _rounded(make(torch.randn(64, 10)))
    found = parts.ruin(list(range(64)))
    assert parts.snr_db > 20 and (ruin in found if ruin else found is None)


def test_empty_bins_of_a_spectrum_are_not_ruined_but_scores_beside_boxes_are():
    x = torch.randn(64, 84)
    assert _rounded(x * torch.tensor([1] * 60 + [1e-5] * 24)).ruin(list(range(64))) is None
    detections = torch.cat([640 * x[:, :4].sigmoid(), (2 * x[:, 4:] - 5).sigmoid()], 1)
    assert "more ruined" in _rounded(detections).ruin(list(range(64)))


def test_a_few_classes_may_tip_over_but_rare_flags_may_not_be_lost():
    def judged(function):
        x = torch.randn(4, 64, 10)
        x[:, :2, 0], x[:, :2, 9] = 4, 4.0001
        report = armc.compile(Function(function), x[:1], U55, calibration=x).report
        (output,) = report.main.accuracy.outputs
        assert output.snr_db < 20 and output.top1_agreement > 0.9
        return report

    assert not judged(lambda x: x.argmax(-1)).warnings
    assert "is poor" in judged(lambda x: (x[..., 9] > x[..., 0]) & (x[..., 0] > 3.5)).warnings[0]


def test_the_figures_of_the_parts():
    parts, expected = Parts(), torch.tensor([[[11.0, 9]], [[9, 11]]])
    for wanted, error in zip(expected, torch.tensor([[[0.0, 0]], [[0, 0.1]]]), strict=True):
        parts.add(wanted, wanted + error)
    assert parts.centred_snr_db == pytest.approx(10 * np.log10(4 / 0.01), abs=0.01)
    assert parts.worst_sample == parts.worst_channel == (pytest.approx(10 * np.log10(202 / 0.01), abs=0.01), 1)


def test_rows_that_topk_chose_are_compared_as_sets(monkeypatch):
    def best(boxes, scores, x):
        values, at = scores(x)[..., 0].sigmoid().topk(10)
        return boxes(x).gather(1, at[..., None].expand(-1, -1, 4)), values

    model, x = Function(best, nn.Linear(8, 4), nn.Linear(8, 1)), torch.randn(8, 256, 8)
    monkeypatch.setattr(Precision, "best", lambda precision: precision.plain)  # in 16 bits, no scores tie
    program = armc.compile(model, x[:1], U55, calibration=x)
    boxes, run = program.report.main.accuracy.outputs[0], executor_of(program)
    in_order = snr_db(model(x)[0].detach(), torch.cat([run([each[None]])[0] for each in x]))
    assert in_order < 15 and boxes.snr_db > 30 and 0.85 < boxes.rows_in_common <= 1


def test_verification_reads_the_state_however_costly_a_call_is(monkeypatch):
    from tests.pipeline.test_state import Stream

    monkeypatch.setattr("armc.verification.verify.WORK", 1)
    report = armc.compile(Stream(), torch.randn(1, 6, 1), TOSA_FP, calibration=torch.randn(5, 6, 1)).report
    assert report.main.accuracy.samples == 5

"""Choices that only the whole region can make, and what the neighbours of an operator spare it."""

import pytest
import torch
from torch import nn

import armc
from armc.backends import context
from armc.search.precision import Precision
from tests.backends.test_vela_settings import assert_stock_vela_agrees, flags_of
from tests.ops.test_operators import norm
from tests.support import NPUS, U55, U85, Function, build, executor_of, snr_db


def scratch(built):
    return built.method.delegates[0].scratch_bytes


def with_and_without_trials(monkeypatch, model, shape, target):
    samples = [(torch.randn(shape),) for _ in range(4)]
    monkeypatch.setattr(Precision, "best", lambda precision: precision.plain)  # or the costs would change the bits
    tried = build(model, shape, target, calibrations=samples, tests=samples[:1])
    monkeypatch.setattr(context, "_RATION", 0)
    untried = build(model, shape, target, calibrations=samples, tests=samples[:1])
    assert torch.equal(tried.actual[0], untried.actual[0])
    return tried, untried


def test_one_channel_is_copied_into_rows_where_much_is_computed_from_it(monkeypatch):
    model = Function(lambda x: (x[..., 0] * x[..., 1] + x[..., 0]) * x[..., 1])
    tried, untried = with_and_without_trials(monkeypatch, model, (1, 32, 32, 2), U85)
    assert "channel copied into rows" in tried.method.rewrites and scratch(tried) < scratch(untried) / 2


def test_sram_that_gains_nothing_is_not_taken(monkeypatch, tmp_path):
    model = nn.Sequential(norm(8), nn.Conv2d(8, 16, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2), norm(16))
    tried, untried = with_and_without_trials(monkeypatch, model, (1, 8, 16, 16), U55)
    assert scratch(tried) < 0.9 * scratch(untried) and tried.method.npu_cycles <= untried.method.npu_cycles
    assert_stock_vela_agrees(tried, tmp_path)


def test_the_u85_keeps_to_an_arena_by_giving_up_chaining(tmp_path):
    branch = nn.Sequential(
        nn.Conv2d(16, 64, 1), nn.ReLU6(), nn.Conv2d(64, 64, 3, 1, 1, groups=64), nn.Conv2d(64, 16, 1)
    )
    block = Function(lambda stem, branch, x: (y := stem(x)) + branch(y), nn.Conv2d(16, 16, 1), branch)
    model = Function(lambda block, x: block(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), block)
    built = build(model, (1, 48, 48, 16), U85, calibrations=2, tests=1, arena_cache_size=120_000)
    assert scratch(built) <= 120_000 and "--disable-chaining" in flags_of(built)
    assert_stock_vela_agrees(built, tmp_path)


@pytest.mark.parametrize(("target", "padding"), [(U55, 0), (U85, 0), (U55, 1), (U85, 1)])
def test_a_cameras_bytes_cost_little_or_nothing(target, padding):
    model, pixels = nn.Conv2d(3, 16, 2 + padding, 2, padding), torch.randint(256, (1, 3, 48, 48), dtype=torch.uint8)
    signed, unsigned = (
        armc.compile(model, pixels / 255, target, input_format={"0": f"{dtype},nhwc"}, nhwc_io=True)
        for dtype in ("int8", "uint8")
    )
    copy = 0.4 * pixels.numel() if (target, padding) == (U85, 1) else 0  # Vela's own takes 0.55 cycles a byte
    assert unsigned.report.main.npu_cycles <= 1.1 * signed.report.main.npu_cycles + copy
    (result,) = executor_of(unsigned, by_reference_model=True)([pixels.permute(0, 2, 3, 1).contiguous()])
    assert snr_db(model(pixels / 255).detach().permute(0, 2, 3, 1), result) > 38


@pytest.mark.parametrize("target", NPUS)
def test_a_tensor_that_one_reader_reshapes_is_not_copied_for_the_other(target, tmp_path):
    model = Function(
        lambda first, layer, x: (y := first(x)) + layer(y), nn.Conv1d(32, 32, 1), nn.Conv1d(32, 32, 3, 1, 4, 4)
    )
    built = build(model, (1, 32, 128), target, intermediates=tmp_path)
    assert "dilation as interleaved convolutions" in built.method.rewrites and built.snr_db > 33
    assert "MemoryCopy" not in (tmp_path / "delegate-0.vela.csv").read_text()

"""Vela picks one form, and may pick another tomorrow. So each one is forced in turn, and checked."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armc.core.errors import Refusal
from armc.tosa.autotuner import Autotuner
from tests.support import U55, U85, build

ROWS = {
    "width folded into depth": (lambda: nn.Conv2d(3, 16, (3, 5), 2, (1, 2)), (1, 3, 18, 21), 0),
    "width folded into depth, 4": (lambda: nn.Conv2d(1, 8, 3, 1, 1), (1, 1, 9, 4), 0),
    "taps gathered into depth": (lambda: nn.Conv2d(1, 64, (7, 4), (2, 3), (5, 1)), (1, 1, 19, 12), 0),
    "taps gathered into depth, (4, 2)": (lambda: nn.Conv2d(1, 64, (4, 7), (3, 2), (1, 5)), (1, 1, 12, 19), 0),
    "taps gathered into depth, (3, 3)": (lambda: nn.Conv2d(2, 40, 3, 1, (0, 1)), (2, 2, 6, 7), 0),
    "transpose as part of a copy": (lambda: lambda x: x.mT, (2, 20, 36), 0),
    "extreme by halves and then": (lambda: lambda x: x.amax(-1), (3, 5, 75), 0),
    "stride as space-to-depth": (lambda: nn.Conv2d(4, 8, (5, 7), (4, 5), (2, 1)), (2, 4, 8, 19), 0),
    "stride as subsampling": (lambda: nn.Conv2d(8, 8, 5, (4, 6), 2, groups=8), (1, 8, 15, 22), 0),
    "dilation as interleaved convolutions": (lambda: nn.Conv2d(8, 8, 3, 1, (2, 5), (3, 4)), (1, 8, 17, 14), 0),
    "dilation as zeros": (lambda: nn.Conv2d(3, 4, (3, 2), 2, (3, 1), (3, 5)), (1, 3, 12, 13), 0),
    "channels reordered": (lambda: lambda x: x.permute(0, 3, 1, 4, 2), (3, 4, 5, 2, 2), 0),
    "groups as dense convolutions": (lambda: nn.Conv2d(20, 40, 3, groups=10), (1, 20, 6, 6), 0),
    "transposed convolution as depth-to-space": (
        lambda: nn.ConvTranspose2d(8, 4, (5, 3), 2, (3, 1), (1, 0)),
        (1, 8, 6, 7),
        0,
    ),
    "transpose by convolution": (lambda: lambda x: x.transpose(1, 2), (2, 3, 128), 0),
    "transpose in tiles": (lambda: lambda x: x.t(), (5, 144), 0),
    "transpose by slices": (lambda: lambda x: x.transpose(1, 2), (2, 3, 4, 5), 0),
    "transpose in steps": (lambda: lambda x: x.permute(3, 1, 0, 4, 2), (2, 3, 4, 5, 6), 0),
    "reverse between transposes": (lambda: lambda x: x.flip(1), (5, 12), 0),
    "repeat by a broadcast addition": (lambda: lambda x: x.expand(4, 3, 5), (4, 1, 5), 0),
    "upsampling by repeats": (lambda: nn.Upsample(scale_factor=2), (1, 4, 5, 6), 0),
    "max pool by rows and then columns": (lambda: nn.MaxPool2d(5, 1, 2), (1, 16, 9, 8), 0),
    "extreme in two steps": (lambda: lambda x: x.amin(-1), (3, 5, 48), 0),
    "matmul of the transposes": (lambda: torch.matmul, [(2, 48, 48), (2, 48, 8)], 0),
    "constant copied to SRAM": (lambda: torch.randn(20, 20).sub, (3, 20, 20), 0),
    "matmul in parts": (lambda: torch.matmul, [(6, 32, 32), (6, 32, 8)], 0),
    "wide layers in slices of channels": (
        lambda: nn.Sequential(
            nn.Conv2d(16, 96, 1), nn.SiLU(), nn.Conv2d(96, 96, 3, 2, 1, groups=96), nn.Conv2d(96, 8, 1)
        ),
        (1, 16, 16, 16),
        0,
    ),
    # These round in other places than the plain form does.
    "sum in two steps": (lambda: lambda x: x.mean((1, 2)), (1, 6, 7, 16), 1),
    "sum as a convolution": (lambda: lambda x: x.sum(1), (16, 12, 2), 1),
    "bilinear as two matrices": (lambda: lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), (1, 4, 5, 6), 2),
    "scale and offset as a depthwise convolution": (
        lambda: lambda x: x * torch.tensor([[0.5], [-1], [2]]) + 1,
        (2, 3, 16),
        1,
    ),
    "argmax from the largest key": (lambda: lambda x: x.argmax(1), (4, 9), 0),
    "argmax from the maximum": (lambda: lambda x: x.argmax(1), (4, 9), 0),
}


@pytest.mark.parametrize("family", ROWS)
def test_every_form_gives_the_plain_forms_values(monkeypatch, family):
    make, shape, steps = ROWS[family]
    names, forced, original = [], [None], Autotuner._choose

    def choose(self, forms, *rest):
        if not any(name.startswith(family) for name in forms):
            return original(self, forms, *rest)
        names.extend(name for name in forms if name not in names)
        return forced[0] if forced[0] in forms else next(iter(forms)), []

    monkeypatch.setattr(Autotuner, "_choose", choose)

    def built_with(name):
        forced[0] = name
        torch.manual_seed(0)
        built = build(make(), shape, U55 if "matmul" in family else U85)
        assert built.is_whole, name
        return built

    plain = built_with(None)
    assert names, f"{family} was not offered"
    assert plain.snr_db > 28 or "argmax" in family
    step = float(plain.actual[0].unique().diff().min())
    for name in names[1:]:
        assert (built_with(name).actual[0] - plain.actual[0]).abs().max() <= 1.01 * steps * step, name


def test_the_choice_is_by_price_and_is_named_in_the_report():
    stem = build(nn.Conv2d(3, 16, 8, 8), (1, 3, 96, 96), U55)
    assert "stride as space-to-depth" in stem.method.rewrites and stem.method.npu_cycles < 60_000
    assert build(nn.Conv2d(32, 32, 3), (1, 32, 8, 8), U55, nhwc_io=False).method.rewrites == {}


def test_a_constant_is_not_read_from_flash_again_for_each_broadcast():
    built = build(torch.randn(20, 20).add, (8, 20, 20), U55)
    assert built.method.npu_cycles < 1.2 * build(torch.add, [(8, 20, 20), (20, 20)], U55).method.npu_cycles


def test_if_no_form_runs_the_first_ones_reason_is_given():
    def refuse(reason):
        def form():
            raise Refusal(reason)

        return form

    with pytest.raises(Refusal, match="first"):
        Autotuner()({"a": refuse("first"), "b": refuse("second")})

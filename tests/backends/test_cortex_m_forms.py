"""The forms of one piece of work on a Cortex-M: that they agree, and which of them armc chooses."""

import contextlib

import pytest
import torch
from torch import nn

from armc.backends.cortex_m import Kernels, substitute
from armc.backends.emitter import Emitter
from armc.core.errors import Refusal
from armc.pte import arenas
from armc.runtime.executor import Executor
from armc.schedule import Tensor
from armc.targets import find_core
from benchmarks.cortex_m.layers import random_layers
from tests.support import M55, build, calls

M4, M0 = "cortex-m4", "cortex-m0plus"


def _result(node, core, choice):
    class Forced(Kernels):
        def cheapest(self, forms, x):
            return forms[choice % len(forms)](self, x)

    method = (emitter := Emitter()).method
    method.inputs = [Tensor("int8", x.shape) for x in node.inputs]
    method.outputs = [substitute(Forced(emitter, find_core(core)), node, method.inputs)]
    arenas.plan(method)
    (codes,) = Executor(method, None)([torch.from_numpy(x.qparams.encode(x.example.numpy())) for x in node.inputs])
    return [(call.kernel, call.tensors[0].shape) for call in method.steps], codes


@pytest.mark.parametrize("core", [M55, M4])
def test_every_form_of_a_random_layer_gives_the_same_codes(core):
    with_a_choice = 0
    for node in random_layers(250):
        with contextlib.suppress(Refusal):
            (plain, expected), *others = (_result(node, core, choice) for choice in range(3))
            with_a_choice += any(other != plain for other, _ in others)
            assert all(torch.equal(codes, expected) for _, codes in others), (node.op, plain)
    assert with_a_choice > 30


@pytest.mark.parametrize("core", [M55, M4, M0])
def test_a_mean_over_a_picture_takes_no_scratch(core):
    layers = nn.Conv2d(1, 64, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    built = build(nn.Sequential(*layers), (1, 1, 25, 5), core)
    assert built.method.arena_bytes[0] <= 2 * 25 * 5 * 64 and built.snr_db > 35


def test_a_batch_of_depthwise_convolutions_is_one_tall_picture():
    built = build(nn.Conv2d(32, 32, 3, padding=1, groups=32), (4, 32, 8, 8), M55)
    ((x, *_),) = calls(built, "depthwise")
    assert x.shape == (1, 4 * 9, 8, 32) and built.snr_db > 30


@pytest.mark.parametrize(
    ("core", "channels", "kernel"), [(M55, 2, "quantized_conv2d"), (M0, 2, "depthwise"), (M55, 32, "depthwise")]
)
def test_a_long_filter_over_few_channels_avoids_heliums_depthwise_scratch(core, channels, kernel):
    built = build(nn.Conv1d(channels, channels, 31, groups=channels), (1, channels, 500), core)
    assert len(calls(built, kernel)) == 1 and built.snr_db > 30


@pytest.mark.parametrize(("rows", "kernel"), [(1, "quantized_linear"), (64, "quantized_conv2d")])
def test_a_linear_layer_over_many_rows_is_a_convolution(rows, kernel):
    layer = nn.Linear(64, 32)
    layer.weight.data /= layer.weight.abs().amax(1, keepdim=True)  # so that one scale suits every channel
    built = build(layer, (rows, 64), M4, calibrations=64)
    assert len(calls(built, kernel)) == 1 and built.snr_db > 30


def test_the_largest_of_each_short_row_is_taken_across_channels():
    built = build(lambda x: x.amax(1), (256, 10), M55)
    assert calls(built, "max_pool")[0][0].shape == (1, 1, 10, 256) and built.snr_db > 30


@pytest.mark.parametrize("divisor", [2, torch.tensor([1.0, 2, 3, 4])], ids=["one", "for each channel"])
def test_a_division_by_a_constant_stays_in_int8(divisor):
    built = build(lambda x: x / divisor, (8, 4), M4)
    assert built.method.fully_delegated and built.snr_db > 30

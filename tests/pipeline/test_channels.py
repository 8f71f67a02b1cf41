"""Channels are removed where that provably changes nothing, and nowhere else."""

import pytest
import torch
from torch import nn

from armc.options import Options
from armc.quantization.channels import channel_links, narrowed
from armc.quantization.idle_channels import without_idle_channels
from tests.pipeline.test_plans import calibrated, samples_of
from tests.support import M55, U55, Function, build

SHAPE, WIDTH, IDLE = (1, 4, 8, 8), 32, slice(3, 19)


def block(activation=nn.ReLU, reader=None):
    layers = [nn.Conv2d(4, WIDTH, 1), activation(), nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH), activation()]
    model = nn.Sequential(*layers, reader or nn.Conv2d(WIDTH, 8, 1)).requires_grad_(False)
    model[2].bias.uniform_(0.5, 1)
    return model


def widths(model, samples=None):
    options = Options(U55, int8=True)
    calibration, _ = without_idle_channels(calibrated(model, samples or samples_of(SHAPE), options), options)
    return [link.width for link in channel_links(calibration.module)]


def dead(model):
    model[0].bias[IDLE] = -12


def faded(model):
    model[0].weight[IDLE] *= 1e-12
    model[0].bias[IDLE] = 0


def unread(model):
    model[4].weight[:, IDLE] *= 1e-9


@pytest.mark.parametrize(("activation", "target"), [(nn.ReLU, M55), (nn.Hardswish, U55)])
@pytest.mark.parametrize("silence", [dead, faded, unread])
def test_idle_channels_go_and_their_constants_stay(silence, activation, target):
    silence(model := block(activation))
    assert widths(model) == [16]
    built = build(model, SHAPE, target)
    assert built.method.rewrites["idle channels removed"] == 1 and built.snr_db > 33


def test_a_channel_that_is_only_quiet_in_calibration_stays():
    model = block()
    model[0].weight[IDLE] = torch.tensor([1.0, -1, 0, 0]).reshape(4, 1, 1)
    model[0].bias[IDLE] = -0.1
    grey = [(torch.randn(1, 1, 8, 8).expand(SHAPE),) for _ in range(16)]
    assert not any(model[:2](*sample)[:, IDLE].any() for sample in grey)
    assert widths(model, grey) == [WIDTH]


def test_a_constant_is_none_to_a_layer_that_pads_it():
    model = block()
    model[0].weight[IDLE], model[0].bias[IDLE] = 0, 1
    model[2].weight.abs_()
    assert widths(model) == [WIDTH]
    for reader in (nn.Conv2d(WIDTH, 8, 3, padding=1), nn.ConvTranspose2d(WIDTH, 8, 3, 2)):
        dead(model := block(reader=reader))
        assert widths(model) == [WIDTH]
        model[2].bias[IDLE] = -1
        assert widths(model) == [16]


def test_many_faint_channels_count_together():
    model = nn.Sequential(nn.Linear(4, 4096), nn.ReLU(), nn.Linear(4096, 1)).requires_grad_(False)
    model[2].weight.fill_(1e-4)[0, :8] = 1
    assert 3500 < widths(model, samples_of((8, 4)))[0] < 4096


def test_a_tensor_that_leaves_keeps_its_channels():
    dead(model := block())
    assert widths(Function(lambda model, x: (y := model[:4](x), model[4](y)), model)) == []


def test_a_layer_that_is_applied_twice_stays_one_layer():
    dead(model := block())
    assert widths(Function(lambda model, x: model(x) * model(x.flip(2)), model)) == [WIDTH, WIDTH]


def test_a_narrowed_module_reads_the_mean_of_each_channel_that_went():
    model = nn.Sequential(nn.Conv2d(4, WIDTH, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 5))
    samples, kept = samples_of(SHAPE), torch.tensor([1, 2, 30])
    calibration = calibrated(model, samples, Options(U55, int8=True))
    before, (link,) = calibration.module.as_text(), channel_links(calibration.module)
    module = narrowed(calibration, {link.name: kept}).module
    features = model[:4](torch.cat([x for (x,) in samples]))
    expected = model[4](features.mean(0).repeat(len(samples), 1).index_copy(1, kept, features[:, kept]))
    torch.testing.assert_close(torch.cat([y for (y,) in module.run(samples)]), expected)
    assert calibration.module.as_text() == before and channel_links(module)[0].width == 3

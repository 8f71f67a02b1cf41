"""A default build keeps its accuracy: the simulator finds where 8 bits harm it, and what is worth mending."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

from armc.quantization.draft import Overrides
from armc.quantization.noise import Noise
from armc.quantization.planning import plan
from armc.search import worth
from armc.search.coarsening import coarsening
from armc.search.precision import Precision
from armc.targets import find_target
from armc.targets.cost import Cost
from tests.search import uneven
from tests.support import M55, U55, U85, Function, build

default = functools.cache(uneven.compiled)


def only_rules():
    return mock.patch.object(Precision, "best", lambda self: self.plain)


@functools.cache
def plain(target):
    with only_rules():
        return uneven.compiled(target, verify_samples=40)


@pytest.mark.parametrize("target", [U55, M55])
def test_a_trained_network_with_uneven_channels_keeps_its_accuracy(target):
    before, after = plain(target).report, default(target).report
    assert before.main.accuracy.snr_db < 15 and after.main.accuracy.snr_db > 22
    assert after.main.fully_delegated and not after.warnings
    assert after.main.widened.grouped_layers
    if target == U55:
        assert after.main.npu_cycles < 1.5 * before.main.npu_cycles


def test_the_report_says_what_was_widened_and_its_cost():
    widened = default(U55).report.main.widened
    growth = default(U55).report.main.npu_cycles / plain(U55).report.main.npu_cycles - 1
    assert widened.growth["cycles"] == pytest.approx(growth, abs=0.001)
    assert "groups of channels in 2 layers" in str(widened) and f"{growth:+.0%} cycles" in str(widened)


def test_other_tests_and_limits_that_the_default_build_meets_change_nothing():
    report = default(U55).report
    limits = {"max_cycles": report.main.npu_cycles, "max_flash": report.memory.flash_bytes, "min_snr": 20}
    assert uneven.compiled(U55, tests=2, **limits).data == default(U55).data


def test_a_limit_on_accuracy_spends_until_it_is_met():
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.Tanh())))
    samples = [(torch.randn(1, 16, 12, 12),) for _ in range(20)]
    before = build(model, None, calibrations=samples[:16], tests=samples[16:])
    after = build(model, None, calibrations=samples[:16], tests=samples[16:], min_snr=before.snr_db + 4)
    assert after.snr_db > before.snr_db + 4 and after.method.npu_cycles > before.method.npu_cycles


def test_a_budget_is_not_met_by_a_ruined_build():
    report = uneven.compiled(M55, max_flash=plain(M55).report.memory.flash_bytes + 16, verify=False).report
    assert [gate.flag for gate in report.failed_gates] == ["--max-flash"]
    assert report.main.widened.snr_db[1] > 20


def test_a_model_that_8_bits_serve_stays_as_it_is():
    built = build(nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 1)), (1, 8, 10, 10))
    assert built.method.widened is None and built.snr_db > 30


def test_a_forecast_is_not_lost_in_its_level():
    def forecast(layer, x):
        mean = x.mean(1, keepdim=True)
        return layer(x - mean) + mean

    def series():
        return (20 + 180 * torch.rand(1) + torch.randn(1, 16),)

    built = build(Function(forecast, nn.Linear(16, 5)), series, tests=16)
    change, error = built.expected[0].var(-1).mean(), (built.expected[0] - built.actual[0]).square().mean()
    assert built.is_whole and change > 100 * error


def test_a_score_of_healthy_samples_has_room_for_a_fault():
    level = torch.linspace(-20, -55, 64)
    model = Function(lambda x: (x - level).square().mean(1))
    faults = [(level + 1.25 * torch.randn(1, 64),) for _ in range(4)]
    built = build(model, lambda: (level + 0.5 * torch.randn(1, 64),), calibrations=32, tests=faults)
    assert built.expected[0].mean() > 5 * 0.5**2 and (built.actual[0] > 0.9 * built.expected[0]).all()


@pytest.mark.parametrize("target", [U55, U85])
def test_a_comparison_in_16_bits_gives_0_or_1(target):
    model = Function(lambda layer, x: (layer(3 * x) > 1).float(), nn.Linear(16, 512))
    built = build(model, (1, 16), target, tests=16, int16=True)
    assert built.actual[0].unique().tolist() == [0, 1]
    assert (built.actual[0] == built.expected[0]).float().mean() > 0.99


def test_a_range_ends_where_its_sigmoid_is_flat():
    model = nn.Sequential(nn.Linear(16, 256), nn.Sigmoid())
    model[0].weight.data[0] *= 4000
    with only_rules():
        assert build(model, (1, 16), calibrations=64, tests=8).snr_db > 35


def test_samples_that_blow_up_an_inner_tensor_are_left_out_by_name():
    def blows_up(first, second, x):
        hidden = first(x)
        return second(hidden + 3000 * (x.mean(1, keepdim=True) - 0.8).relu() * hidden)

    samples = [(torch.rand(1, 32) * 2 - 1,) for _ in range(24)]
    for number in (5, 17):
        samples[number] = (torch.ones(1, 32),)
    model = Function(blows_up, nn.Linear(32, 32), nn.Linear(32, 8))
    built = build(model, lambda: (torch.rand(1, 32) * 2 - 1,), calibrations=samples, tests=8)
    assert built.snr_db > 28
    assert any("left out 2 calibration samples: 5, 17." in each for each in built.program.report.warnings)


def test_equalization_leaves_room_for_a_feature_that_calibration_finds_quiet():
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
    model[0].weight.data[16:] *= 0.01
    model[0].weight.data[16:, 0], model[0].bias.data[16:] = 0.3, 0
    samples = [(torch.randn(1, 16) * torch.tensor([0.01] + [1] * 15),) for _ in range(128)]
    assert build(model, (1, 16), calibrations=samples, tests=32).snr_db > 33


def test_equal_weights_in_different_shapes_are_different_layers():
    wide, tall = nn.Conv2d(1, 8, (1, 3), padding="same"), nn.Conv2d(1, 8, (3, 1), padding="same")
    tall.weight.data, tall.bias.data = wide.weight.data.transpose(2, 3).clone(), wide.bias.data.clone()
    model = Function(lambda first, second, x: first(x) + second(x), wide, tall)
    assert build(model, (1, 1, 8, 8), minimize="flash", min_snr=25, verify=True).snr_db > 25


def test_a_plan_keeps_its_groups(tmp_path):
    found = uneven.compiled(M55, tests=2, minimize="flash", min_snr=12)
    (tmp_path / "plan.toml").write_text(found.plan)
    assert "[decisions.groups]" in found.plan
    assert uneven.compiled(M55, plan=tmp_path / "plan.toml", verify=False).data == found.data


def test_energy_over_its_running_mean_holds_for_quiet_sound_and_silence():
    window, bank = torch.hann_window(64), torch.eye(8).repeat_interleave(4, 1)

    def pcen(audio):
        spectrum = torch.stft(audio, 64, 64, window=window, center=False, return_complex=True)
        energy = bank @ (spectrum.abs() ** 2)[:, :32]
        smooth = [energy[..., 0]]
        for frame in energy.unbind(2)[1:]:
            smooth.append(0.9 * smooth[-1] + 0.1 * frame)
        return (energy / (1e-6 + torch.stack(smooth, 2)) ** 0.98 + 2) ** 0.5 - 2**0.5

    def sound(level_db):
        return ((torch.randn(1, 256) * 10 ** (level_db / 20) * 32768).round() / 32768,)

    samples = [sound(level) for level in range(-15, -66, -3)]
    built = build(pcen, None, calibrations=samples, tests=[sound(-20), sound(-60), (torch.zeros(1, 256),)])
    assert built.is_whole and built.snr_db > 25 and built.actual[0][2].abs().max() < 0.02


def wide_layers():
    model = nn.Sequential(nn.Linear(128, 256), nn.Tanh(), nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 64))
    for layer in model[::2]:
        nn.init.normal_(layer.weight, std=0.05)  # as trained weights are. Evenly spread ones do not compress.
    return model


def test_weights_are_no_finer_than_the_outputs_can_show():
    model, samples = wide_layers(), [(torch.randn(8, 128),) for _ in range(48)]
    coarse = build(model, None, calibrations=samples[:16], tests=samples[16:])
    with only_rules():
        fine = build(model, None, calibrations=samples[:16], tests=samples[16:])
    assert "coarser weights" in coarse.method.rewrites and coarse.is_whole
    assert len(coarse.program.data) < 0.985 * len(fine.program.data) and coarse.snr_db > fine.snr_db - 0.5


@pytest.mark.parametrize(("count", "options"), [(8, {}), (16, {"int16": True}), (16, {"target": M55})])
def test_weights_stay_fine_for_few_samples_for_16_bits_and_where_nothing_compresses_them(count, options):
    assert "coarser weights" not in build(wide_layers(), (8, 128), calibrations=count, **options).method.rewrites


@pytest.mark.parametrize("target", [U55, M55])
def test_samples_that_a_softmax_is_sure_of_do_not_hide_the_error_of_its_logits(target, monkeypatch):
    noises = []
    monkeypatch.setattr(Precision, "best", lambda self: noises.append(self.plain.noise) or self.plain)
    layers = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 2))
    layers[2].weight.data *= 200
    sure = [(x,) for x in torch.randn(200, 1, 16) if layers(x).softmax(1).max() == 1][:32]
    for model in (layers, nn.Sequential(layers, nn.Softmax(1))):
        build(model, (1, 16), target, calibrations=sure)
    assert noises[1] > noises[0] / 2 > 0


def uneven_stem(then, gains):
    """Its quiet channels count as much as its loud ones, and a Hardswish keeps equalization from them."""
    stem = nn.Conv2d(3, 16, 3, padding=1, bias=False)
    stem.weight.data *= gains[:, None, None, None]
    then.weight.data /= gains[:, None, None, None] if then.groups > 1 else gains[:, None, None]
    return nn.Sequential(stem, nn.Hardswish()), then


def test_a_stem_of_one_block_of_channels_is_cut_in_two():
    gains = torch.tensor([0.01, 50]).repeat(8)
    model = nn.Sequential(*uneven_stem(nn.Conv2d(16, 16, 3, groups=16, bias=False), gains), nn.Conv2d(16, 8, 1))
    built = build(model, (1, 3, 24, 24), tests=4)
    assert built.is_whole and built.method.widened.grouped_layers and built.snr_db > 30
    assert built.operators["DEPTHWISE_CONV2D"] == 2


def test_16_bits_in_a_stem_take_no_sram_from_its_skip_connection():
    stem, down = uneven_stem(nn.Conv2d(16, 16, 2, 2, bias=False), torch.tensor([1.0, 25]).repeat(8))
    middle = (layer for _ in range(2) for layer in (nn.Conv2d(16, 16, 9, padding=4, bias=False), nn.LeakyReLU(0.9)))
    body = nn.Sequential(down, *middle, nn.Upsample(scale_factor=2))

    def u_net(stem, body, head, x):
        skip = stem(x)
        return head(100 * body(skip) + skip / 100)

    model, samples = Function(u_net, stem, body, nn.Conv2d(16, 1, 1)), [(torch.randn(1, 3, 64, 64),) for _ in range(18)]
    after = build(model, None, calibrations=samples[:16], tests=samples[16:])
    with only_rules():
        before = build(model, None, calibrations=samples[:16], tests=samples[16:])
    assert after.is_whole and after.operators["CONV2D"] == before.operators["CONV2D"] + 1
    assert after.snr_db > before.snr_db + 6
    assert after.method.delegates[0].scratch_bytes < before.method.delegates[0].scratch_bytes + 64 * 64 * 16


def test_coarser_weights_never_take_more_flash():
    """Vela's encoder spends half a bit more on weights that are a little coarser than these."""
    layer = nn.Linear(512, 128)
    layer.weight.data = torch.distributions.StudentT(8).sample((128, 512))
    found = []

    def sizes(self):
        shares = self.meter.shares(self.plain.plan)
        for growth in (0, 0.5, 1):
            steps = coarsening(self.plain.plan, shares, growth * shares.of_weights).steps
            planned = plan(self.plain.calibration, self.options, Overrides(weight_steps=steps))
            found.append(replace(self.plain, plan=planned).cost.flash)
        return self.plain

    with mock.patch.object(Precision, "best", sizes):
        build(layer, (4, 512))
    assert found == sorted(found, reverse=True)


def test_16_bit_gates_share_their_tables():
    model = nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(8, 8), nn.Tanh())))
    for number, layer in enumerate(model[::2]):
        layer.weight.data *= 1 + number / 2
    built = build(model, (16, 8), min_snr=45, strip=True)
    assert built.is_whole and built.operators["TABLE"] == 6 and built.snr_db > 43
    assert len(built.program.data) < 5 * 2048


def test_rows_that_topk_swaps_do_not_count_as_noise(monkeypatch):
    def best_boxes(boxes, scores, x):
        best, at = scores(x)[..., 0].topk(10)
        return boxes(x).gather(1, at[..., None].expand(-1, -1, 4)), best

    noises = []
    monkeypatch.setattr(Precision, "best", lambda self: noises.append(self.plain.noise) or self.plain)
    built = build(Function(best_boxes, nn.Linear(8, 4), nn.Linear(8, 1)), (1, 256, 8), U85, verify=True)
    assert noises[0] < 10 ** (-25 / 10) and built.method.accuracy.snr_db > 30


def test_a_join_of_slices_is_widened_with_their_source():
    first, second = nn.Linear(8, 32), nn.Linear(90, 4)

    def neighbours(first, second, x):
        y = first(x)
        return second(torch.cat([y[:, :-2], y[:, 1:-1], y[:, 2:]], 1))

    units = []

    def keep_units(self):
        units.extend({name.rpartition(":")[2].partition("#")[0] for name in x.names} for x in self.ladder.widenings)
        return self.plain

    with mock.patch.object(Precision, "best", keep_units):
        build(Function(neighbours, first, second), (16, 8))
    assert [unit >= {"Linear", "Slice"} for unit in units if "Concat" in unit] == [True]


def test_16_bits_for_an_embedding_table_are_priced_with_its_flash():
    model = nn.Sequential(nn.Embedding(20_000, 16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
    found = []

    def keep_widenings(self):
        found.extend(self.ladder.widenings)
        return self.plain

    samples = [(torch.randint(20_000, (1, 8)),) for _ in range(9)]
    with mock.patch.object(Precision, "best", keep_widenings):
        build(model, None, calibrations=samples[:8], tests=samples[8:])
    assert "Gather" in found[-1].names[0] and found[-1].price > 10 * max(each.price for each in found[:-1])


def test_a_ruined_build_is_worth_curing_at_half_as_much_again():
    plain, cured = Cost(10_000_000, 800_000, 1_000_000), Cost(15_000_000, 1_100_000, 1_000_000)
    cure = worth.measured_harm(10**-3) + worth.price_of(cured, plain, find_target(U55))
    assert worth.measured_harm(10**-2) < cure < worth.measured_harm(10**-1.2)


def test_a_build_that_stays_poor_is_not_worth_more_for_its_decibels():
    gain = worth.measured_harm(10**-1.2) - worth.measured_harm(10**-1.5)
    assert gain == pytest.approx(worth.harm(10**-1.2) - worth.harm(10**-1.5))


def test_a_lucky_measurement_of_the_plain_plan_does_not_stop_the_search():
    calibrated = Precision._calibrated

    def with_luck(self, module, samples):
        candidate, meter = calibrated(self, module, samples)
        candidate.measured = Noise(10**-2.3, 10**-2.3)
        return candidate, meter

    with mock.patch.object(Precision, "_calibrated", with_luck):
        report = uneven.compiled(U55).report
    assert report.main.accuracy.snr_db > 22

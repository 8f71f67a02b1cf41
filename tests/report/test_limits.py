import torch
from rich.console import Console
from torch import nn

import armc
from armc.report import terminal
from armc.report.page import html_page
from tests.support import U55, U85, Function


def compiled(module, shape, target=U55, **options):
    torch.manual_seed(0)
    samples = [(torch.randn(shape),) for _ in range(4)]
    return armc.compile(module, samples[0], target, calibration=samples, verify_samples=1, **options).report


def test_a_model_that_waits_for_flash_is_told_what_sram_would_give():
    layer = nn.Linear(256, 256)
    report, in_sram = (compiled(layer, (1, 256), memory_mode=mode, strip=True) for mode in (None, "Sram_Only"))
    (costly,) = [each for each in report.main.layers if each.npu_cycles]
    assert (costly.bound, costly.floor_cycles, report.main.floor_cycles) == ("weight fetch", 512, 512)
    assert report.main.delegates[0].cycles_by_use["weight fetch"] > 0.7 * report.main.npu_cycles
    better = report.main.best_setting
    assert (better.flags, better.npu_cycles) == ("--memory-mode Sram_Only", in_sram.main.npu_cycles)
    assert better.sram_bytes == in_sram.memory.sram_bytes
    for view in (terminal.render(report, "m.pte", Console(width=120)), html_page(report, "m.pte")):
        assert f"With --memory-mode Sram_Only: {better.npu_cycles:,} cycles" in view and "weight fetch" in view


def test_each_layer_has_its_own_bound():
    report = compiled(Function(lambda conv, x: conv(x) * x, nn.Conv2d(32, 32, 3, 1, 1)), (1, 32, 32, 32), nhwc_io=True)
    found = {each.operator: (each.bound, each.floor_cycles) for each in report.main.layers if each.npu_cycles}
    assert found == {"conv2d": ("MACs", 32**4 * 9 // 128), "mul": ("elementwise", 0)}
    assert report.main.best_setting.flags == "--target ethos-u55-256"


def test_the_waits_for_the_weight_decoder_stand_beside_the_total_of_vela():
    layer = nn.Linear(512, 512)
    layer.weight.data = layer.weight.data * (torch.rand(512, 512) < 0.01)  # so few that decoding outlasts fetching
    report = compiled(layer, (1, 512), U85)
    method = report.main
    assert method.corrected_npu_cycles == method.npu_cycles + method.delegates[0].decoder_wait_cycles
    assert method.corrected_npu_cycles > 1.1 * method.npu_cycles
    assert f"leaves out: {method.corrected_npu_cycles:,} cycles" in terminal.render(report, "m.pte", Console(width=120))


def test_a_shallow_layer_is_bound_by_its_outputs():
    report = compiled(nn.Sequential(nn.Conv2d(16, 96, 1), nn.SiLU()), (1, 16, 32, 32), nhwc_io=True)
    (layer,) = [each for each in report.main.layers if each.floor_cycles]
    assert layer.bound == "outputs" and layer.npu_cycles > 4 * layer.floor_cycles


def test_the_operations_that_vela_adds_count_for_their_operator():
    report = compiled(Function(lambda x: (x.argmax(-1).to(torch.uint8), x.tanh())), (2, 100))
    costliest = max(report.main.layers, key=lambda layer: layer.npu_cycles or 0)
    assert costliest.operator == "argmax"
    assert {layer.operator for layer in report.main.layers} == {"argmax", "to", "tanh"}

"""What each step of a schedule is for, and the figures that follow from that."""

import pytest
import torch
from torch import nn

import armc
from armc.pte import reader, writer
from tests.firmware.toolchains import Host, written
from tests.support import U55, Function

M4 = "cortex-m4"


def power_spectrum():
    """It leaves the NPU as its root, and the CPU squares it."""
    window = torch.hann_window(64)
    tones = [(torch.sin(torch.arange(256.0) * (0.2 + n / 10))[None] + torch.randn(1, 256) / 100,) for n in range(4)]
    return Function(lambda x: torch.stft(x, 64, 32, window=window, return_complex=True).abs() ** 2), tones, {}


def square_on_the_cpu():
    """The very same kernel, at the same place."""

    class Square(nn.Module):
        def forward(self, x):
            return x * x

    return nn.Sequential(nn.Linear(8, 8), Square()), [(torch.randn(1, 8),) for _ in range(4)], {"cpu_layer": ["1"]}


@pytest.mark.parametrize(("make", "is_whole"), [(power_spectrum, True), (square_on_the_cpu, False)])
def test_every_verdict_on_full_delegation_agrees_stripped_or_not(make, is_whole, tmp_path):
    model, samples, options = make()
    program = armc.compile(model, samples[0], U55, calibration=samples, strip=True, max_cycles=10**9, **options)
    program.save(tmp_path / "model.pte")
    for method in (program.report.main, armc.read_report(tmp_path / "model.pte").main):
        assert "aten::mul.out" in method.kernels
        assert method.fully_delegated == (not method.cpu_operators) == is_whole
    assert any("--max-cycles" in warning for warning in program.report.warnings) != is_whole
    assert Host(written(program, tmp_path), program.data).library.model_self_test() == 0


def test_a_cortex_ms_layers_have_instructions_and_memory():
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3)), torch.rand(1, 3, 16, 16)
    method = armc.compile(model, x, M4, int_io=True, nhwc_io=True, verify=False).report.main
    first, second = (layer for layer in method.layers if layer.operator == "conv2d")
    assert first.cpu_instructions + second.cpu_instructions == method.cpu_instructions
    assert 0 < first.cpu_instructions < second.cpu_instructions
    assert 14 * 14 * 8 <= first.sram_bytes < second.sram_bytes <= method.arena_bytes[0]


def test_a_build_is_priced_with_no_file_written_or_read(monkeypatch):
    used = []
    for module, name in ((writer, "write"), (reader, "read")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, name=name, f=original: used.append(name) or f(*args))
    model = nn.Sequential(nn.Conv2d(4, 32, 1), nn.ReLU(), nn.Conv2d(32, 4, 3))
    report = armc.compile(model, torch.rand(1, 4, 24, 24), U55, max_sram=1, verify=False).report
    assert report.main.is_least_sram and used == ["write", "read"]


@pytest.mark.parametrize("image", ["uint8,nhwc", "uint8,nhwc,mean=0.4:0.5:0.6,std=0.25"])
def test_a_cameras_bytes_stay_integers_on_a_cortex_m(image, tmp_path):
    torch.manual_seed(0)
    model, pictures = nn.Conv2d(3, 8, 3, 2, 1), [(torch.rand(1, 3, 16, 16),) for _ in range(8)]
    formats = {"input_format": {"input": image}, "output_format": {"output_0": "uint8"}}
    program = armc.compile(model, pictures[0], M4, calibration=pictures, **formats)
    method = program.report.main
    assert [port.dtype for port in (*method.inputs, *method.outputs)] == ["uint8", "uint8"]
    assert method.fully_delegated and method.accuracy.snr_db > 30
    assert not any("quantize_per_tensor" in kernel or kernel.startswith("aten::") for kernel in method.kernels)

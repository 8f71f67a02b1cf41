import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import armc
from armc.pte import ethos_u, reader
from armc.targets import TARGETS, find_target
from armc.targets.vela import configure
from tests.support import U55, U85, build

VENDOR_INI = Path(__file__).parents[1] / "data" / "vendor.ini"


def cnn():
    return nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 8, 3))


def without_weights():
    return nn.MaxPool2d(2)


@pytest.mark.parametrize(
    ("make", "target"), [*((cnn, each.name) for each in TARGETS if each.npu), (without_weights, U55)]
)
def test_the_stock_vela_command_gives_the_same_blob(make, target, tmp_path):
    built = build(make(), (1, 3, 16, 16), target)
    assert built.is_whole and built.snr_db > 30
    (delegate,) = reader.read(built.program.data)[0].delegates
    (tmp_path / "m.tosa").write_bytes(built.program.tosa[0])
    flags = delegate.specs["compile_flags"].decode().split()
    subprocess.run(
        [sys.executable, "-m", "ethosu.vela", *flags, "m.tosa"], cwd=tmp_path, check=True, capture_output=True
    )
    stock, blocks = np.load(tmp_path / "output" / "m_vela.npz"), ethos_u.unpack(delegate.blob)
    assert list(blocks) == [
        "vela_bin_stream",
        "cmd_data",
        "weight_data",
        "scratch_size",
        "inputs",
        "outputs",
        "vela_end_stream",
    ]
    assert all(stock[name].tobytes() == blocks[name] for name in ("cmd_data", "weight_data"))
    assert ethos_u.scratch_size(delegate.blob) == stock["scratch_shape"][0]
    assert built.program.data.index(bytes(delegate.blob)) % 16 == 0


@pytest.mark.parametrize(
    ("target", "options", "memories"),
    [
        (U55, {}, {"program": "flash", "arena": "sram", "scratch": "sram"}),
        (U85, {}, {"program": "sram", "arena": "sram", "scratch": "sram"}),
        ("ethos-u65-256", {}, {"program": "dram", "arena": "dram", "scratch": "dram", "fast_scratch": "sram"}),
        (
            U55,
            {"config": VENDOR_INI, "system_config": "Board", "memory_mode": "Sram_Only"},
            {"program": "flash", "arena": "sram", "scratch": "sram"},
        ),
    ],
)
def test_placement_follows_the_modes_keys_and_not_its_name(target, options, memories):
    report = armc.compile(cnn(), torch.randn(1, 3, 16, 16), target, **options).report
    assert {use.name: use.memory for use in report.main.memory.uses} == memories
    assert report.system.clock_hz == (160e6 if options else 500e6 if target == U55 else 1e9)


@pytest.mark.parametrize(
    ("names", "message"),
    [((None, None), "needs --system-config. It has: Board"), (("Board", "Sram_Onyl"), "Did you mean Sram_Only")],
)
def test_a_vendors_sections_are_listed(names, message):
    with pytest.raises(armc.UsageError, match=message):
        configure(find_target(U55), VENDOR_INI, *names)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_ini_file_saved_on_windows(tmp_path, encoding):
    (tmp_path / "vendor.ini").write_bytes(VENDOR_INI.read_text().replace("\n", " \r\n").encode(encoding))
    assert (
        len({configure(find_target(U55), path, "Board", "Sram_Only") for path in (VENDOR_INI, tmp_path / "vendor.ini")})
        == 1
    )


def test_max_sram_is_a_goal_and_then_a_gate():
    model = nn.Sequential(nn.Conv2d(8, 64, 3, 1, 1), nn.ReLU(), nn.Conv2d(64, 8, 3, 1, 1))

    def compiled(limit):
        report = armc.compile(
            model, torch.randn(1, 8, 48, 48), U55, max_sram=limit, int_io=True, nhwc_io=True, verify=False
        ).report
        return report.main.memory.sram_bytes, report.gates[0]

    fastest, _ = compiled("1M")
    fitted, gate = compiled(fastest * 2 // 3)
    assert gate.passed and fitted <= fastest * 2 // 3
    least, gate = compiled(1000)
    assert not gate.passed and least <= fitted and "least" in gate.message and "conv2d" in gate.message
    assert compiled(least)[1].passed

"""The settings that armc chooses for Vela: each is chosen by cost, and stock Vela repeats it from the flags."""

import csv
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from armc.pte import ethos_u, reader
from armc.targets import find_target
from armc.targets.vela import configure
from tests.support import U55, U85, build

VENDOR = Path(__file__).parents[1] / "data/vendor.ini"


def flags_of(built):
    (delegate,) = reader.read(built.program.data)[0].delegates
    return delegate.specs["compile_flags"].decode().split()


def assert_stock_vela_agrees(built, folder):
    (folder / "m.tosa").write_bytes(built.program.tosa[0])
    command = [sys.executable, "-m", "ethosu.vela", *flags_of(built), "m.tosa"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    stock = np.load(folder / "output" / "m_vela.npz")
    blocks = ethos_u.unpack(reader.read(built.program.data)[0].delegates[0].blob)
    assert all(stock[name].tobytes() == blocks[name] for name in ("cmd_data", "weight_data"))


def both_decoders(built):
    vela = configure(find_target(U85))
    return [replace(vela, fast_decoder=fast).compile(built.program.tosa[0]) for fast in (True, False)]


def test_weights_that_are_read_many_times_are_stored_compactly(tmp_path):
    layer = nn.Conv2d(32, 32, 3)
    nn.init.normal_(layer.weight, 0, 0.1)
    built = build(layer, (1, 32, 16, 16), U85)
    fast, compact = both_decoders(built)
    assert compact.corrected_cycles == fast.corrected_cycles and len(compact.weights) < len(fast.weights)
    assert "--disable-fwd" in flags_of(built) and built.snr_db > 30
    assert_stock_vela_agrees(built, tmp_path)


def test_weights_that_are_read_once_keep_the_fast_decoder():
    layer = nn.Linear(256, 256)
    nn.init.normal_(layer.weight, 0, 0.1)
    built = build(layer, (1, 256), U85)
    fast, compact = both_decoders(built)
    assert compact.cycles <= fast.cycles, "Vela's own total hides the difference"
    assert compact.corrected_cycles >= 256 * 256 // 8 > 1.3 * fast.corrected_cycles
    assert "--disable-fwd" not in flags_of(built) and built.method.npu_cycles == fast.cycles


def test_the_u55_has_no_decoder_to_choose():
    assert not any("disable" in flag for flag in flags_of(build(nn.Conv2d(32, 32, 3), (1, 32, 8, 8), U55)))


def test_the_width_of_a_port_goes_by_the_npu_and_not_by_the_systems_name(tmp_path):
    built = build(nn.Linear(256, 256), (1, 256), U55, config=VENDOR, system_config="Board", memory_mode="Base")
    (tmp_path / "m.tosa").write_bytes(built.program.tosa[0])

    def stock_cycles(name):
        (tmp_path / "board.ini").write_text(VENDOR.read_text().replace("Board", name))
        flags = [f"--config={tmp_path}/board.ini", f"--system-config={name}", "--memory-mode=Base"]
        command = [sys.executable, "-m", "ethosu.vela", f"--accelerator-config={U55}", *flags, "m.tosa"]
        subprocess.run([*command, "--output-format=raw"], cwd=tmp_path, check=True, capture_output=True)
        (summary,) = csv.DictReader((tmp_path / f"output/m_summary_{name}.csv").read_text().splitlines())
        return float(summary["cycles_total"])

    assert built.method.npu_cycles == stock_cycles("Ethos_U55_Board") > 1.8 * stock_cycles("Board")
    assert built.program.report.system.system_config == "Board"

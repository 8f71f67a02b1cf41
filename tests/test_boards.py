"""--board: what it sets, what overrides it, and how the report speaks of it."""

import csv
import functools
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import armc
from armc import cli
from armc.options import Options
from armc.targets import board_files
from tests.firmware.toolchains import compiled, sections, written

OWN = """
title = "Mine <b>"
target = "ethos-u55-128"
npu_mhz = 125
core = "cortex-m55"
core_mhz = 250
guessed = ["Far", "core_mhz"]
memories = [
    { name = "Bank", kind = "sram", kib = %s },
    { name = "Near", kind = "flash", kib = %s },
    { name = "Far", kind = "flash", kib = %s },
]
weights = [
    { memory = "Near", section = "near" },
    { memory = "Far", system_config = "Ethos_U55_Deep_Embedded", section = "far" },
]
"""
MLOPS = """
cbuild-mlops:
  processor:
    type: Cortex-M55
  npu:
    type: Ethos-U55
    macs: 256
  vela:
    ini: .cmsis/vendor.ini
    options: --accelerator-config ethos-u55-256 --system-config Board --memory-mode=Base
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    return lambda line: (cli.status_of(shlex.split(line)), " ".join("".join(capfd.readouterr()).split()))


def compiled_for(board, **options):
    """About 32 KiB of weights, and 1 KiB of tensors."""
    torch.manual_seed(0)
    return armc.compile(nn.Linear(128, 256), torch.randn(1, 128), board=board, **{"verify": False} | options)


@functools.cache
def on_himax():
    return compiled_for("himax-we2", verify=True)


def used(program):
    return {each.name: each.used_bytes for each in program.report.board.memories if each.used_bytes}


@pytest.mark.parametrize("name", board_files.names())
def test_each_board_is_shown_with_its_sources_and_each_of_its_places_is_valid(name, command):
    board, options = board_files.find_board(name), Options(board=name)
    status, said = command(f"boards {name}")
    assert status == 0 and "source of memories" in said and (not board.guessed or "(guessed)" in said)
    assert said.count("or else in") == max(len(board.weights) - 1, 0) and board.steps
    assert options.core.name == board.core and options.max_sram >= 256 * 1024
    if options.vela:
        assert options.vela.clock_hz == board.npu_mhz * 1e6 and "config" in board.sources
        assert (options.vela.system_config, options.vela.memory_mode) == (board.system_config, board.memory_mode)


def test_the_cycles_are_stock_velas_for_the_vendors_figures_and_the_true_width_of_the_port(tmp_path):
    program, ini = on_himax(), (board_files.FOLDER / "himax.ini").read_text()
    (tmp_path / "m.tosa").write_bytes(program.tosa[0])
    (tmp_path / "vendor.ini").write_text(ini.replace("My_Sys_Cfg", "Ethos_U55_Himax"))
    flags = "--accelerator-config=ethos-u55-64 --system-config=Ethos_U55_Himax --memory-mode=Shared_Sram"
    vela = [sys.executable, "-m", "ethosu.vela", *flags.split(), f"--config={tmp_path}/vendor.ini", "m.tosa"]
    subprocess.run([*vela, "--output-format=raw"], cwd=tmp_path, check=True, capture_output=True)
    (summary,) = csv.DictReader((tmp_path / "output/m_summary_Ethos_U55_Himax.csv").read_text().splitlines())
    assert program.report.main.npu_cycles == float(summary["cycles_total"])
    assert program.report.main.npu_milliseconds == pytest.approx(program.report.main.npu_cycles / 400_000)


def test_the_report_speaks_of_the_board_from_the_file_alone_and_mentions_a_faster_place(command):
    program = on_himax()
    assert used(program) == {"external flash": len(program.data), "SRAM": program.report.memory.sram_bytes}
    assert [gate.passed for gate in program.report.gates] == [True]
    program.save("m.pte")
    status, said = command("report m.pte --json m.json --html m.html")
    assert status == 0 and "Yes, on Himax" in said and "of 16.00 MiB" in said and "--memory-mode Sram_Only" in said
    assert json.loads(Path("m.json").read_text())["board"]["name"] == "himax-we2"
    assert "external flash" in Path("m.html").read_text()
    status, said = command("report m.pte --board nuvoton-m55m1")
    assert status == 3 and "for ethos-u55-64, and nuvoton-m55m1 has ethos-u55-256" in said


def test_weights_go_to_the_next_place_with_room_and_with_none_the_gate_fails(command):
    Path("own.toml").write_text(OWN % (16, 16, 64))
    program = compiled_for("own.toml", verify=True)
    assert list(used(program)) == ["Far", "Bank"] and not program.report.failed_gates
    assert program.report.system.system_config == "Ethos_U55_Deep_Embedded" and program.report.system.clock_hz == 125e6
    assert program.report.main.best_setting is None, "the weights would not fit the SRAM"
    assert "no room in Near" in program.report.notes[0] and '"far"' in written(program, Path("c")).read_text()
    assert 'section("far")' in program.header()
    program.save("m.pte")
    status, said = command("report m.pte --board own.toml --html m.html")
    assert status == 0 and "of 64.0 KiB (guessed)" in said and "Guessed for this board: the core's clock" in said
    assert "Mine &lt;b&gt;" in Path("m.html").read_text()
    Path("own.toml").write_text(OWN % (16, 16, 20))
    status, said = command("report m.pte --board own.toml")
    assert status == 3 and "No, on Mine" in said and "bytes of Far, over the 20,480" in said
    assert command("report m.pte --board own.toml --max-flash 1M")[0] == 0
    assert [gate.limit for gate in compiled_for("own.toml").report.failed_gates] == [16 * 1024]


def test_a_core_alone_gets_milliseconds_at_its_clock(command):
    program = compiled_for("nrf52840")
    milliseconds = program.report.board.cpu_milliseconds["forward"]
    assert milliseconds == pytest.approx(program.report.main.cpu_cycles / 64_000)
    program.save("m.pte")
    status, said = command("report m.pte --board stm32h743")
    assert status == 0 and "At 480 MHz (guessed)" in said
    assert command("report m.pte --board rp2040")[0] == 3


def test_a_size_of_zero_sets_no_limit(command):
    Path("own.toml").write_text(OWN % (0, 0, 0))
    program = compiled_for("own.toml")
    assert list(used(program)) == ["Near", "Bank"] and program.report.gates == []


def test_the_manuals_board_is_valid(tmp_path):
    manual = (Path(__file__).parents[1] / "docs/boards.md").read_text()
    (tmp_path / "camera.toml").write_text(manual.partition("```toml")[2].partition("```")[0])
    options = Options(board=tmp_path / "camera.toml")
    assert (options.setup.weights.name, options.max_sram, options.vela.clock_hz) == ("MRAM", 512 * 1024, 250e6)


def test_flags_override_the_board():
    def settings(board, **flags):
        setup = Options(board=board, **flags).setup
        return setup.vela.system_config, setup.vela.clock_hz / 1e6, setup.weights.name, setup.place.section

    assert settings("alif-e7-hp") == ("RTSS_HP_SRAM_MRAM", 400, "MRAM", "nn_model")
    assert settings("alif-e7-hp", system_config="RTSS_HP_SRAM_OSPI")[2:] == ("OSPI flash", "nn_model_ext_flash")
    assert settings("alif-e7-hp", system_config="RTSS_HE_SRAM_MRAM")[1:3] == (160, "MRAM")
    assert settings("openmv-ae3", memory_mode="Sram_Only")[2:] == ("SRAM", None)
    assert settings("corstone-300", target="ethos-u65-256")[:3] == ("Ethos_U65_High_End", 1000, "DRAM")
    assert settings("nuvoton-m55m1", config="Arm/vela.ini", system_config="Ethos_U55_Deep_Embedded")[1] == 200
    assert Options(board="synaptics-sr110").vela.weight_memory == "sram", "whatever its system calls that port"
    assert Options(board="himax-we2", cpu="none", max_sram="8K").core is None
    on_core = Options(board="psoc-edge-e84", target="cortex-m55")
    assert on_core.vela is None and on_core.setup.weights.name == "external flash"


@pytest.mark.parametrize("toolchain", ["gcc", "clang"])
def test_the_c_has_the_boards_sections_and_steps(toolchain, tmp_path):
    """This SDK has one section for both the weights and the arena."""
    source = written(compiled_for("psoc-edge-e84"), tmp_path)
    assert sections(compiled(source, "cortex-m55", toolchain=toolchain))[".cy_socmem_data"] > 30_000
    readme = (tmp_path / "README.md").read_text()
    assert "read from its SDK, and were not run" in readme and "`proj_cm55`" in readme and "| SoCMEM |" in readme


def test_cmsis_toolboxs_file_gives_the_target_and_velas_settings(tmp_path):
    (tmp_path / ".cmsis").mkdir()
    (tmp_path / ".cmsis/vendor.ini").write_bytes((Path(__file__).parent / "data/vendor.ini").read_bytes())
    file = tmp_path / "app.cbuild-mlops.yml"
    file.write_text(MLOPS)
    options = Options(board=file)
    assert (options.target, options.core.name, options.max_sram) == ("ethos-u55-256", "cortex-m55", None)
    assert (options.vela.system_config, options.vela.memory_mode, options.vela.clock_hz) == ("Board", "Base", 160e6)
    file.write_text(MLOPS.replace("=Base", "=Base --optimise Size"))
    assert "also gives Vela --optimise" in Options(board=file).setup.place.notes
    file.write_text(MLOPS.partition("  npu:")[0].replace("M55", "M0+"))
    assert Options(board=file).target == "cortex-m0plus"


@pytest.mark.parametrize(
    ("board", "text", "cause"),
    [
        ("himax-we", None, "Did you mean himax-we2?"),
        ("pico", None, "Did you mean rp2040 or rp2350?"),
        ("b.toml", None, "cannot read the board"),
        ("b.toml", "title = 'x'", "b.toml: target is missing"),
        ("b.toml", "target = 'vgf'", "vgf is neither"),
        ("b.toml", "target = 'cortex-m4'\ncore_mhs = 1", "no key core_mhs. Did you mean core_mhz?"),
        ("b.toml", OWN % (1, "'2M'", 1), "memories.kib takes a number"),
        ("b.toml", OWN.replace('"Near", section', '"near", section') % (1, 1, 1), "the memories are: Bank, Near, Far"),
        ("b.toml", OWN.replace('"far"', "'a\"b'") % (1, 1, 1), "no linker section name"),
        ("b.yml", "solution: {}", "has no `cbuild-mlops:`"),
        ("b.yml", "a: [", "is not YAML"),
    ],
)
def test_a_faulty_board_is_refused_with_its_cause(board, text, cause, command):
    if text:
        Path(board).write_text(text)
    status, said = command(f"compile model.py --int --board {board}")
    assert status in (1, 2) and cause in said, said

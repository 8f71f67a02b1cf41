"""Settings files, --strict, --against, and model files that are more than one plain script."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.test_cli import HEAD, INT, LINEAR, _in_scratch_folder, armc_  # noqa: F401

CALIBRATED = LINEAR + "CalibrationInputs = torch.randn(64, 4)\n"
SETTINGS = """target = "ethos-u55-128"
int = true
calibration = "x.npy"
max-sram = "64K"
max-cycles = 2_000_000
no-verify = true
config = "Arm/vela.ini"
output = "m.pte"

[output-format]
output_0 = "int8"
"""


@pytest.fixture
def command(armc_):  # noqa: F811
    return armc_


def test_a_settings_file_is_the_flags_however_it_is_saved(command):
    Path("m.py").write_text(LINEAR)
    Path("ci").mkdir()
    np.save("ci/x.npy", np.random.default_rng(0).normal(size=(16, 4)))
    flags = ["--calibration", "ci/x.npy", "--max-sram", "64K", "--no-verify", "--output-format", "output_0=int8"]
    assert command("compile", "m.py", *INT, *flags)[0] == 0
    Path("ci/s.toml").write_text(SETTINGS.replace("max-sram", "max_sram"), "utf-8-sig", newline="\r\n")
    assert command("compile", "m.py", "--settings", "ci/s.toml")[0] == 0
    assert Path("ci/m.pte").read_bytes() == Path("m.pte").read_bytes()
    assert command("report", "m.pte", "--settings", "ci/s.toml")[0] == 0
    assert command("report", "m.pte", "--max-sram", "1", "--settings", "ci/s.toml")[0] == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-srm = 1", "s.toml: there is no flag max-srm. Did you mean max-sram?"),
        ("max-sram = 64K", "is not TOML"),
        ("min-snr = 'high'", "s.toml: min-snr: 'high' is not a valid float"),
        ("output = ['a', 'b']", "it takes one value"),
        ("verify = true\nno-verify = true", "set already"),
        ("[compile]\nint = true", "in no section"),
        ("json = 's.toml'", "would overwrite"),
        ("require-full-delegation = ''", "its value is empty"),
        ("test-inputs = ''", "its value is empty"),
        ("max-growth = 5", "add --against"),
        ("min-agreement = 0.99", "is a percentage"),
    ],
)
def test_wrong_settings(command, text, message):
    Path("m.py").write_text(LINEAR)
    Path("s.toml").write_text(text)
    status, _, err = command("compile", "m.py", *INT, "--settings", "s.toml")
    assert status == 2 and message in err


def test_strict_growth_and_changes_of_interface(command):
    Path("m.py").write_text(CALIBRATED)
    Path("big.py").write_text(HEAD + "ModelUnderTest, ModelInputs = nn.Linear(4, 300), torch.randn(2, 4)")
    assert command("compile", "m.py", *INT, "--strict")[0] == 0
    assert command("report", "m.pte", "--against", "m.pte", "--max-growth", "0")[0] == 0
    status, out, err = command("compile", "big.py", *INT, "--strict", "--against", "m.pte", "--max-growth", "5%")
    assert status == 3 and "--strict: 1 warning" in err and "--max-growth: bytes of SRAM went from" in err
    assert "output 0 was output_0 float32 2x3, and is output_0 float32 2x300" in " ".join(out.split())
    assert command("report", "big.pte", "--strict")[0] == 3


def test_run_quantizes_float_samples_for_an_integer_input(command):
    Path("m.py").write_text(CALIBRATED)
    (port,) = json.loads(command("compile", "m.py", *INT, "--int-io", "--json", "-")[1])["methods"][0]["inputs"]
    np.save("reals.npy", reals := np.random.default_rng(0).uniform(-1, 1, (3, 2, 4)))
    np.save("codes.npy", codes := (np.rint(reals / port["scale"]) + port["zero_point"]).astype(np.int8))
    np.save("float_codes.npy", codes.astype(np.float32))
    for name in ("reals", "codes", "float_codes"):
        assert command("run", "m.pte", "-i", f"{name}.npy", "-o", f"{name}.npz")[0] == 0
        assert np.array_equal(np.load(f"{name}.npz")["output_0"], np.load("reals.npz")["output_0"])


def test_a_model_file_in_a_package_that_changes_to_its_own_folder(command):
    Path("shop/nets").mkdir(parents=True)
    Path("shop/__init__.py").touch()
    Path("shop/sizes.py").write_text("WIDTH = 4")
    torch.save(torch.randn(8, 4), "shop/nets/own.pt")
    np.save("tests.npy", np.ones((6, 4)))
    Path("shop/nets/m.py").write_text(
        "import os\nfrom ..sizes import WIDTH\nos.chdir(os.path.dirname(__file__))\n"
        + LINEAR.replace("Linear(4", "Linear(WIDTH")
        + "CalibrationInputs = lambda: torch.load('own.pt')"
    )
    start = os.getcwd()
    status, out, _ = command("compile", "shop/nets/m.py", *INT, "--test-inputs", "tests.npy")
    assert status == 0 and "3 of 3 test" in out and os.getcwd() == start and Path("m.pte").exists()


def test_limits_and_inputs_are_guarded_before_any_work(command):
    Path("m.py").write_text("raise KeyError")
    assert "300,000,000 elements" in command("compile", "m.py", *INT, "--inputs", "1x300000000")[2]
    Path("board.ini").write_bytes((Path(__file__).parent / "data/vendor.ini").read_bytes())
    status, _, err = command(
        "compile",
        "m.py",
        *INT,
        "--config",
        "board.ini",
        "--system-config",
        "Board",
        "--memory-mode",
        "Sram_Only",
        "--json",
        "./board.ini",
    )
    assert status == 2 and "would overwrite" in err

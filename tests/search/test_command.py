import re

from armc import cli
from tests.support import U55


def test_the_command_saves_a_plan_and_builds_from_it(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(
        "import torch\nfrom torch import nn\n"
        "ModelUnderTest = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16))\n"
        "CalibrationInputs = torch.randn(64, 64)\nModelInputs = CalibrationInputs[:1]\n"
    )
    command = ["compile", "m.py", "-t", U55, "--int"]
    search = ["--minimize", "flash", "--min-snr", "15", "--strict", "--save-plan", "p.toml"]
    assert cli.status_of([*command, *search]) == 0
    shown = capfd.readouterr()
    assert "What was traded?" in shown.out and "Searching: build 2" in shown.err
    assert re.search(r"^  0  [\d.]+ > [\d.]+ bits, [\d,]+ > [\d,]+ weight bytes", shown.out, re.MULTILINE)
    assert cli.status_of([*command, "--plan", "p.toml", "-o", "again.pte"]) == 0
    assert (tmp_path / "again.pte").read_bytes() == (tmp_path / "m.pte").read_bytes()
    assert "is poor" in capfd.readouterr().err  # nothing says here that so little is enough
    assert cli.status_of([*command, "--save-plan", "p.toml"]) == 2
    assert cli.status_of([*command, "--plan", "p.toml", "-o", "p.toml"]) == 2

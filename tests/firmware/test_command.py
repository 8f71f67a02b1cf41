"""`--firmware` as users give it, and the manual's steps."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import armc
from armc import cli
from armc.kernels import portable
from tests.firmware.test_ethos_u import cnn
from tests.firmware.toolchains import compiled, run, vendor, written
from tests.support import U55, Function

ROOT = Path(__file__).parents[2]
FILES = ["CMakeLists.txt", "README.md", "example", "example/main.c", "model.c", "model.h"]


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs armc in a folder that holds cnn.pte, and gives its status and what it said."""
    monkeypatch.chdir(tmp_path)
    cnn()[0].save("cnn.pte")
    return lambda line: (cli.status_of(shlex.split(line)), " ".join("".join(capfd.readouterr()).split()))


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def test_the_manual_leads_to_an_image_that_runs(command):
    shutil.copytree(ROOT / "examples", "examples")
    steps = (ROOT / "docs/firmware.md").read_text().partition("## From a model to a running image")[2].split("\n## ")[0]
    _, *blocks = re.findall(r"```sh\n(.*?)```", steps, re.DOTALL)  # the first one installs the tools
    for line in "".join(blocks).splitlines():
        if line.startswith("armc "):
            assert command(line.removeprefix("armc "))[0] == 0
        else:
            printed = run("sh", "-c", line)
    (shown,) = re.findall(r"```text\n(.*?)```", steps, re.DOTALL)
    assert "self-test: passed" in shown and printed.startswith(shown) and "the estimate is" in printed


def test_report_writes_the_same_c_with_the_same_self_test(command):
    assert command("report cnn.pte --firmware new/folder --json new/report.json")[0] == 0
    assert listing("new/folder") == FILES
    text = Path("new/folder/model.c").read_text()
    assert text == written(cnn()[0], Path("compiled")).read_text() and "status = model_forward()" in text
    report = json.loads(Path("new/report.json").read_text())
    assert report["firmware"]["sram_bytes"] == cnn()[0].report.firmware.sram_bytes


def test_the_users_files_and_edits_are_kept(command):
    Path("out").mkdir()
    for name in ("README.md", "board.c"):
        Path("out", name).write_text("mine")
    status, said = command("report cnn.pte --firmware out")
    assert status == 0 and "README.md is left as it is" in said
    build, main, source = Path("out/CMakeLists.txt"), Path("out/example/main.c"), Path("out/model.c")
    unedited = main.read_bytes()
    main.write_bytes(unedited.replace(b"\n", b"\r\n"))  # as a checkout may leave it
    for path in (build, source):
        path.write_text(path.read_text() + "mine")
    status, said = command("report cnn.pte --firmware out")
    assert status == 0 and "CMakeLists.txt is left as it is, since it was edited" in said and "main.c" not in said
    assert main.read_bytes() == unedited and not source.read_text().endswith("mine")
    assert command("report cnn.pte --firmware out --header-name wake --header-section .flash")[0] == 0
    assert '#define WAKE_CONSTANTS_SECTION ".flash"' in Path("out/wake.c").read_text()
    assert all(Path("out", name).read_text().endswith("mine") for name in ("README.md", "board.c", "CMakeLists.txt"))
    assert main.read_bytes() == unedited


@pytest.mark.parametrize(("name", "flags"), [("model.c", ""), ("model.h", ""), ("main.c", "--header-name main")])
def test_a_file_of_the_users_under_the_programs_name_is_refused(command, name, flags):
    Path(name).write_text("/* mine, though begun from a file\n * Written by armc for model.c */")
    status, said = command(f"report cnn.pte --firmware . {flags}")
    assert status == 1 and f"would replace {name}" in said
    assert "mine" in Path(name).read_text() and set(os.listdir()) == {"cnn.pte", name}


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("report cnn.pte --firmware cnn.pte", 1, "cnn.pte is a file"),
        ("report cnn.pte --firmware -", 2, "takes a folder"),
        ("report cnn.pte --firmware out --header out/model.h", 2, "named twice"),
        ("report cnn.pte --firmware out --json out", 1, "it is a folder"),
        ("report cnn.pte --firmware out --header-name 9lives", 2, "no C identifier"),
        ("report cnn.pte --firmware out --header-name string", 2, "would hide the header string.h"),
        ("report cnn.pte --firmware out/deep --json /dev/full", 1, "cannot write /dev/full"),
        ("compile net.py -t vgf --firmware out", 2, "for Ethos-U and Cortex-M"),
    ],
)
def test_a_failure_names_its_cause_and_writes_nothing(command, line, status, cause):
    result, said = command(line)
    assert (result, cause in said, os.listdir()) == (status, True, ["cnn.pte"]), said


def test_a_kernel_with_no_c_form_is_an_error_that_names_its_layer(command, monkeypatch):
    monkeypatch.delitem(portable.FORMS, "aten::topk.values")  # each kernel that armc itself calls has one

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.best = nn.Embedding(4, 8), Function(lambda x: x.topk(2).values)

        def forward(self, token):
            return self.best(self.table(token))

    program = armc.compile(Net(), torch.tensor([1]), "cortex-m4", verify=False)
    program.save("cnn.pte")
    status, said = command("report cnn.pte --firmware out")
    error = said.partition("error:")[2]
    assert status == 1 and "topk (best, test_command.py:" in error and "--header" in error and "embedding" not in error
    assert program.report.firmware is None and os.listdir() == ["cnn.pte"]


def test_a_stripped_file_says_what_it_lacks(command):
    program = armc.compile(nn.Linear(4, 4), torch.ones(1, 4), "cortex-m4", strip=True, verify=False)
    assert "int model_forward(void)" in written(program, Path("out")).read_text()
    program.save("stripped.pte")
    status, said = command("report stripped.pte --firmware out")
    assert status == 1 and "which family of cores" in said and "without --strip" in said


def test_the_gates_judge_the_form_that_is_written(command):
    report = cnn()[0].report
    limits = f"--max-sram {report.firmware.sram_bytes} --max-flash {report.firmware.flash_bytes}"
    assert report.firmware.sram_bytes < report.main.memory.sram_bytes
    status, said = command(f"report cnn.pte {limits}")
    assert status == 3 and "As C with no runtime (--firmware): flash" in said
    assert command(f"report cnn.pte {limits} --firmware out")[0] == 0
    status, said = command(f"report cnn.pte --max-sram {report.firmware.sram_bytes - 1} --firmware again")
    assert status == 3 and "bytes of SRAM as C, over the limit" in said and listing("again") == FILES


def test_a_schedule_that_fits_as_c_is_not_slowed_down():
    fastest = cnn()[0].report
    fitted = cnn(max_sram=fastest.firmware.sram_bytes, as_firmware=True)[0].report
    assert fitted.gates[0].passed and not fitted.main.is_least_sram
    assert fitted.main.delegates == fastest.main.delegates


def test_users_names_stay_names(tmp_path):
    names = ["*/ #error ??/", "größe", "gr_e", "X", "x", "x_count", '"\\\n']
    program = armc.compile(Function(lambda x: {name: x * n for n, name in enumerate(names, 2)}), torch.ones(1, 4), U55)
    source = written(program, tmp_path)
    assert len(set(re.findall(r"const float \*(\w+)\(void\);", source.with_suffix(".h").read_text()))) == len(names)
    compiled(source)
    includes = f"-I{tmp_path}", f"-I{vendor('ethos-u-core-driver')}/include"
    compiled(tmp_path / "example/main.c", None, *includes, "-DNPU_IS_INITIALISED")

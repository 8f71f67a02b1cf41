import io
import json
import os
import shutil
import subprocess
from collections import OrderedDict
from pathlib import Path

import jsonschema
import pytest
import torch
from rich.console import Console
from torch import nn

import armc
from armc.facts import record
from armc.report import terminal
from armc.report.page import html_page
from tests.pipeline.test_state import Stream
from tests.support import M55, TOSA_FP, U55, Function

ROOT = Path(__file__).parents[2]
NASTY = '[red]</td><script>alert(1)</script>*/"??/\x1b[2J'


@pytest.fixture(scope="module")
def nasty():
    torch.manual_seed(0)
    layers = {NASTY: nn.Linear(8, 32), f"{NASTY}k": Function(lambda x: {NASTY: x.topk(4).values.tanh()})}
    return armc.compile(
        nn.Sequential(OrderedDict(layers)), torch.randn(4, 8), U55, explain_error=True, int_io=True, max_flash=1
    )


def rendered(report, width=80):
    return terminal.render(report, "model.pte", Console(file=io.StringIO(), width=width))


def test_the_terminal_answers_five_questions_in_80_columns_and_names_stay_text(nasty):
    text = rendered(nasty.report)
    questions = [
        "Is it all on the NPU?  No",
        "Does it fit?",
        "How fast?",
        "Is it still right?",
        "How do I call it?",
        "Gates  1 of 1 failed",
    ]
    assert sorted(questions, key=text.index) == questions
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text
    assert "[red]</td>" in text and "test_views.py:" in text and "has no operator for topk" in text


@pytest.mark.parametrize(
    ("target", "question"), [(M55, "on integer kernels?  Yes"), (TOSA_FP, "on the delegate?  Yes")]
)
def test_every_target_has_a_report_that_fits_the_schema(nasty, target, question):
    report = armc.compile(Stream(), torch.randn(1, 6, 1), target).report
    assert question in rendered(report)
    schema = json.loads((ROOT / "docs" / "report.schema.json").read_text())
    for each in (report, nasty.report):
        jsonschema.validate(json.loads(each.to_json()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**json.loads(report.to_json()), "methods": [{}]}, schema)


def test_the_page_shows_its_four_views_in_a_browser_and_names_stay_text(nasty, tmp_path):
    page = html_page(nasty.report, NASTY)
    assert "<script" not in page and "http" not in page
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    (tmp_path / "page.html").write_text(page)
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    flags += [f"--user-data-dir={tmp_path}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
    dom = subprocess.run(
        [browser, *flags, "--dump-dom", (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert all(
        f"<h2>{title}</h2>" in dom for title in ("Graph", "Cycles per layer", "Memory over time", "Error per layer")
    )
    assert 'class="portable"></rect>' in dom and 'class="npu"></rect>' in dom
    assert "&lt;script&gt;" in dom and "<script" not in dom


@pytest.mark.parametrize("compiler", [["gcc", "-std=c99", "-xc"], ["g++", "-std=c++11", "-xc++"]])
def test_two_headers_compile_into_one_program(nasty, tmp_path, compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"{compiler[0]} is not installed")
    stream = armc.compile(Stream(), torch.randn(1, 6, 1), U55, calibration=torch.randn(8, 6, 1))
    (tmp_path / "a.h").write_text(nasty.header("rank_pte"))
    (tmp_path / "b.h").write_text(stream.header("kws", ".rodata.model"))
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "a.h"\n#include "b.h"\n#include "a.h"\n'
        "int main(void) { int shape[] = KWS_INPUT0_SHAPE; RANK_INPUT0_TYPE x = RANK_INPUT0_ZERO_POINT;\n"
        'fprintf(stderr, "%s|%s|%d|%d|%d|%.6g|%d|%d", RANK_OUTPUT0_NAME, KWS_TARGET,'
        " (int)((uintptr_t)kws % 16), shape[1], x,"
        " RANK_INPUT0_SCALE, KWS_ARENA_SIZE + KWS_SCRATCH_SIZE, (int8_t)kws_state1_reset[0]);\n"
        "return fwrite(kws, 1, KWS_PTE_SIZE, stdout) != sizeof kws; }\n"
    )
    subprocess.run([*compiler, "-Wall", "-Wextra", "-Werror", "-pedantic", "main.c"], cwd=tmp_path, check=True)
    done = subprocess.run(tmp_path / "a.out", capture_output=True, check=True)
    port, method = nasty.report.main.inputs[0], stream.report.main
    assert done.stdout == stream.data
    figures = 0, 6, port.zero_point, f"{port.scale:.6g}", method.memory.sram_bytes, method.state[1].zero_point
    assert done.stderr.decode().split("|") == [NASTY, U55, *map(str, figures)]


@pytest.mark.parametrize("version", range(1, record.VERSION + 1))
def test_a_program_of_each_record_version_still_opens_whole(version):
    def within(old, new):
        if isinstance(old, dict):
            return all(within(value, new[key]) for key, value in old.items())
        return len(old) == len(new) and all(map(within, old, new)) if isinstance(old, list) else old == new

    path = ROOT / "tests" / "data" / f"record-v{version}.pte"
    assert within(json.loads(path.with_suffix(".json").read_text()), json.loads(armc.read_report(path).to_json()))

"""The manual holds: its commands run, and what is made from the code is current. Run this file to rewrite that."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import click
import numpy as np
import pytest
import torch
from torch import nn

import armc
from armc import cli
from armc.facts import report as model
from armc.facts import typed
from armc.kernels import arithmetic, portable
from armc.ops import registry
from armc.pipeline import catalog
from armc.pte import reader
from armc.schedule import Schedule
from tests.firmware.portable_calls import in_c
from tests.support import build

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def generated_files():
    title = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"armc report, schema_version {model.SCHEMA_VERSION}",
    }
    operators = ROOT / "docs/operators.md"
    before, _, after = re.split("<!-- (?:generated|end) -->\n", operators.read_text())
    return {
        ROOT / "docs/report.schema.json": json.dumps(title | typed.schema(model.Report), indent=1) + "\n",
        operators: f"{before}<!-- generated -->\n{catalog.markdown_tables()}<!-- end -->\n{after}",
    }


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def test_generated_pages_are_current():
    assert [path.name for path, text in generated_files().items() if path.read_text() != text] == []


def test_every_flag_and_link_is_there():
    text = "".join(page.read_text() for page in PAGES)
    options = [
        each for command in cli.main.commands.values() for each in command.params if isinstance(each, click.Option)
    ]
    assert [
        option.name for option in options if not any(f"{flag}" in text for flag in option.opts if flag[1] == "-")
    ] == []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ], anchor


@pytest.mark.usefixtures("checkout")
def test_the_commands_that_are_shown_run_and_the_readme_shows_the_real_report(capfd):
    commands = [part.strip() for page in PAGES for block in blocks(page, "sh") for part in re.split("&&|\n", block)]
    printed = []
    for command in (command for command in commands if command.startswith("armc ")):
        assert cli.status_of(shlex.split(command)[1:]) == 0, command
        printed.append(capfd.readouterr().out)

    def outline(report):  # the figures may move in their last digits from one processor to another
        return re.sub(r"[\d.,\u2588 ]+", " ", report)

    assert len(printed) >= 3 and outline(blocks(PAGES[0], "text")[0]) in map(outline, printed)


@pytest.mark.usefixtures("checkout")
def test_the_python_example_runs():
    (example,) = blocks(ROOT / "docs/commands.md", "python")
    exec(example, {})
    assert armc.read_report("model.pte").main.fully_delegated


def test_the_example_of_a_new_operator_works():
    example = blocks(ROOT / "docs/architecture.md", "python")[0]
    with mock.patch.dict(registry.CONVERSIONS):
        registry.CONVERSIONS.pop("dist", None)
        exec(example, {"converts": registry.converts, "Tensor": torch.Tensor, "__name__": "armc.ops.reductions"})
        added = registry.CONVERSIONS["dist"]
        registry.CONVERSIONS["dist"] = replace(added, function=(spy := mock.Mock(wraps=added.function)))
        built = build(torch.dist, [(4, 8), (4, 8)])
    assert spy.called and built.is_whole and built.snr_db > 30


def test_the_example_of_a_new_kernel_works(tmp_path):
    example, x = blocks(ROOT / "docs/architecture.md", "python")[1], torch.randn(3, 5)
    with mock.patch.dict(portable.FORMS):
        del portable.FORMS["aten::leaky_relu.out"]
        exec(example, dict(vars(arithmetic)))
        ((_, expected, in_the_c, _),) = in_c([(torch.ops.aten.leaky_relu.default, x, 0.2)], tmp_path).results
    np.testing.assert_array_equal(in_the_c, expected)


def test_the_example_of_a_new_writer_works():
    names = {"Schedule": Schedule}
    exec(blocks(ROOT / "docs/architecture.md", "python")[2], names)
    quantize_run_dequantize = reader.read(build(nn.Linear(4, 4), [(1, 4)]).program.data)[0]
    assert names["as_graphviz"](quantize_run_dequantize) == "digraph { 0 -> 1; 1 -> 2; }"


def test_the_whole_applications_compile(tmp_path):
    for source in blocks(ROOT / "docs/programs.md", "python"):
        (tmp_path / "m.py").write_text(source)
        command = ["compile", str(tmp_path / "m.py"), "-o", str(tmp_path / "m.pte"), "-t", "ethos-u55-128", "--int"]
        assert cli.status_of([*command, "--require-full-delegation", "--min-snr", "25"]) == 0


DIGITS_MODEL = """
import torch
from torch import nn

class Digits(nn.Module):
    def __init__(self):
        super().__init__()
        stem = nn.Conv2d(1, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
        self.features = nn.Sequential(*stem, nn.Conv2d(16, 32, 3, 1, 1), nn.ReLU())
        self.head = nn.Linear(512, 10)

    def forward(self, image):
        return self.head(self.features(image).flatten(1))

class TopThree(Digits):
    def forward(self, image):
        return super().forward(image).topk(3).values

def trained(kind=Digits):
    model = kind()
    model.load_state_dict(torch.load("weights.pt"))
    return model

def with_topk():
    return trained(TopThree)
"""


@pytest.mark.usefixtures("checkout")
def test_a_trained_model_goes_through_the_ci_script():
    from sklearn.datasets import load_digits

    digits, names = load_digits(), {}
    images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    Path("digits.py").write_text(DIGITS_MODEL)
    exec(DIGITS_MODEL, names)
    network = names["Digits"]()
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    for batch in torch.randint(1300, (200, 64)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimiser.step()
    assert (network.eval()(images[1300:]).argmax(1) == labels[1300:]).float().mean() > 0.9
    torch.save(network.state_dict(), "weights.pt")
    Path("samples").mkdir()
    for index in range(100):
        np.save(f"samples/{index}.npy", digits.images[index] / 16)
    np.save("held_out.npy", images[1300:])

    def ci(name, *flags):
        command = [
            "examples/ci.sh",
            f"digits.py:{name}",
            "--inputs",
            "1x1x8x8",
            "--calibration",
            "samples",
            "--test-inputs",
            "held_out.npy",
        ]
        return subprocess.run([*command, *flags], capture_output=True, text=True)

    done = ci("trained", "--verify-samples", "497")
    accuracy = armc.read_report("build/model.pte").main.accuracy
    assert done.returncode == 0, done.stderr
    assert accuracy.samples == 497 and accuracy.outputs[0].top1_agreement >= 0.99
    if shutil.which("cc"):
        subprocess.run(["cc", "-fsyntax-only", "-Wall", "-Werror", "-xc", "build/model.h"], check=True)
    done = ci("with_topk", "--verify-samples", "4")
    assert done.returncode == 3 and "--require-full-delegation: 1 operator left out: topk" in done.stderr


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)

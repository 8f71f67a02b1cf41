import errno
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import armc
from armc.cli import status_of
from armc.options import parse_count, parse_size
from tests.support import U55, snr_db

ROOT = Path(__file__).parents[1]
ARMC = [sys.executable, "-m", "armc"]
INT = ["-t", U55, "--int"]
HEAD = "import torch\nfrom torch import nn\n"
LINEAR = HEAD + "ModelUnderTest = nn.Linear(4, 3)\nModelInputs = torch.randn(2, 4)\n"


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def armc_(capfd):
    def run(*arguments):
        capfd.readouterr()
        # armc silences descriptors 1 and 2. pytest's own streams, and torch's log on them, go around those.
        with redirect_stdout(sys.__stdout__), redirect_stderr(sys.__stderr__):
            logging.disable(logging.WARNING)
            status = status_of(list(map(str, arguments)))
            logging.disable(logging.NOTSET)
        out, err = capfd.readouterr()
        return status, out, "".join(line for line in err.splitlines(True) if " s] " not in line)

    return run


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "there is no file m.py"),
        (HEAD + "\nraise KeyError('oops')", "m.py:4: the model file raised: KeyError: 'oops'"),
        (HEAD + "def f(:", "m.py:3: the model file raised: SyntaxError"),
        (HEAD + "raise SystemExit(0)", "m.py:3: the model file raised: SystemExit"),
        (HEAD + "net = nn.ReLU()", "defines no ModelUnderTest. Pick one with m.py:NAME, from: net"),
        (HEAD + "ModelUnderTest = nn.ReLU()", "defines no ModelInputs"),
        (HEAD + "ModelUnderTest, ModelInputs = 3, torch.ones(1)", "is a int, not a torch.nn.Module"),
        (LINEAR + "ModelInputs = torch.ones(2, 5)", "failed on its inputs: RuntimeError: addmm: mat1 and mat2 shapes"),
        (LINEAR + "ModelUnderTest.bias.data[1] = torch.nan", "bias holds NaN in 1 of its 3"),
        (LINEAR + "CalibrationInputs = [(ModelInputs,), (ModelInputs * torch.nan,)]", "CalibrationInputs[1] holds NaN"),
        (LINEAR + "CalibrationInputs = []", "CalibrationInputs holds no samples"),
        (LINEAR + "TestInputs = (1 / 0 for _ in 'a')", "m.py:5: TestInputs raised: ZeroDivisionError"),
        (
            LINEAR
            + "class M(nn.Module):\n def forward(self, x):\n  return x if x.sum() > 0 else -x\nModelUnderTest = M()",
            "m.py:7: the model's control flow",
        ),
    ],
)
def test_a_failure_gives_its_cause_in_a_few_lines_and_keeps_the_older_output(armc_, source, message):
    if source:
        Path("m.py").write_text(source)
    Path("m.pte").write_text("older")
    status, out, err = armc_("compile", "m.py", *INT)
    assert (status, out) == (1, "") and message in err and len(err.splitlines()) <= 3
    assert Path("m.pte").read_text() == "older" and {path.name for path in Path().iterdir()} <= {"m.py", "m.pte"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-t", "ethos-u55-127", "--int"], "Did you mean ethos-u55-128?"),
        (["-t", U55], "add --int"),
        (["-t", "TOSA-1.0+FP", "--int"], "float target"),
        (["-t", "TOSA-1.0+INT", "--int16"], "int16"),
        ([*INT, "--calibratoin", "x"], "--calibration"),
        ([*INT, "--max-sram", "lots"], "not a size"),
        ([*INT, "--max-cycles", "many"], "not a count"),
        ([*INT, "--inputs", "1by3"], "1x3x224x224"),
        ([*INT, "--memory_mode", "Shared_SRAM"], "Did you mean Shared_Sram?"),
        ([*INT, "--input-format", "x=unit8"], "Did you mean uint8?"),
        ([*INT, "--input-format", "x=uint8,mean=127.5"], "divide both by 255"),
        ([*INT, "--state", "h"], "IN=OUT"),
        ([*INT, "--cpu", "m56"], "unknown core"),
        ([*INT, "-o", "m.py"], "would overwrite"),
        ([*INT, "--header", "m.h", "--header-name", "2fast"], "no C identifier"),
    ],
)
def test_wrong_usage(armc_, arguments, message):
    Path("m.py").write_text(LINEAR)
    status, _, err = armc_("compile", "m.py", *arguments)
    assert status == 2 and message in err


def test_sizes_and_counts():
    assert [parse_size(text) for text in ("512K", "2MiB", "1.5 mb", "4096", "1_000")] == [
        2**19,
        2**21,
        3 * 2**19,
        4096,
        1000,
    ]
    assert [parse_count(text) for text in ("2M", "2e6", "2,000,000")] == [2_000_000] * 3


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "it is empty"), (b"\0\0\0\0TOSA", "a TOSA file"), (None, "truncated")]
)
def test_report_of_a_foreign_or_truncated_file(armc_, content, message):
    Path("x.pte").write_bytes((ROOT / "tests/data/record-v1.pte").read_bytes()[:-9] if content is None else content)
    status, _, err = armc_("report", "x.pte")
    assert status == 1 and message in err and len(err.splitlines()) == 1


def test_an_unwritable_output_or_a_full_disk(armc_, monkeypatch):
    Path("m.py").write_text(LINEAR)
    assert armc_("compile", "m.py", *INT, "-o", "none/m.pte")[::2] == (
        1,
        "error: cannot write none/m.pte: there is no folder none\n",
    )
    Path("m.pte").write_text("older")
    calls = []

    def fsync(_):
        calls.append(1)
        if len(calls) > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    status, _, err = armc_("compile", "m.py", *INT, "--json", "m.json")
    assert status == 1 and "No space left" in err
    assert Path("m.pte").read_text() == "older" and sorted(os.listdir()) == ["m.pte", "m.py"]


def test_every_kind_of_model_file_gives_the_same_program(armc_):
    Path("layers.py").write_text(
        HEAD + "class Net(nn.Sequential):\n def __init__(self):\n  torch.manual_seed(1)\n"
        "  super().__init__(nn.Linear(4, 3), nn.ReLU())"
    )
    Path("m.py").write_text(
        "import torch\nfrom layers import Net\ndef make(): return Net()\nnet = Net()\nprint('noise')"
    )
    sys.path.insert(0, os.getcwd())
    from layers import Net

    torch.save(Net(), "whole.pt")
    torch.save(Net().state_dict(), "weights.pt")
    torch.export.save(torch.export.export(Net(), (torch.ones(2, 4),)), "m.pt2")
    np.save("x.npy", np.random.default_rng(0).normal(size=(16, 4)))
    programs = set()
    for model in ("m.py:Net", "m.py:make", "m.py:net", "whole.pt", "m.pt2"):
        status, out, _ = armc_(
            "compile", model, *INT, "--inputs", "2x4", "--calibration", "x.npy", "-o", "m.pte", "--strip", "--json", "-"
        )
        assert status == 0 and json.loads(out)["methods"][0]["fully_delegated"]
        programs.add(Path("m.pte").read_bytes())
    assert len(programs) == 1
    assert "state dict" in armc_("compile", "weights.pt", *INT, "--inputs", "2x4")[2]
    assert armc_("compile", "m.pt2", "-t", U55)[0] == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_program_saved_in_training_mode_or_half_precision(armc_, dtype):
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.ReLU()).to(dtype)
    torch.export.save(torch.export.export(model.train(), (torch.randn(2, 2, 6, 6).to(dtype),)), "m.pt2")
    assert armc_("compile", "m.pt2", *INT)[0] == 0
    method = armc.read_report("m.pte").main
    assert method.fully_delegated and not method.state and method.accuracy.snr_db > 30
    assert [layer.operator for layer in method.layers if layer.npu_cycles] == ["conv2d"]


def test_gates_and_what_changed(armc_):
    for name in ("small_cnn", "cpu_operator"):
        assert armc_("compile", ROOT / "examples" / f"{name}.py", *INT, "--verify-samples", 2)[0] == 0
    method = armc.read_report("small_cnn.pte").main
    limits = {
        "--max-sram": method.memory.sram_bytes,
        "--max-flash": method.memory.flash_bytes,
        "--max-cycles": method.npu_cycles,
    }
    for flag, figure in limits.items():
        assert (
            armc_(
                "report", "small_cnn.pte", flag, figure, "--require-full-delegation", "--max-dram", 0, "--min-snr", 20
            )[0]
            == 0
        )
        status, _, err = armc_("report", "small_cnn.pte", flag, figure - 1)
        assert status == 3 and f"{figure:,}" in err and f"{figure - 1:,}" in err
    assert "leaves out 1 CPU operator" in armc_("report", "cpu_operator.pte", "--max-cycles", "1M")[2]
    status, out, _ = armc_(
        "report", "cpu_operator.pte", "--against", "small_cnn.pte", "--require-full-delegation", "--json", "-"
    )
    comparison = json.loads(out)["comparison"]
    assert (status, comparison["moved_to_cpu"]) == (3, ["topk"])
    assert {"name": "delegates", "old": 1, "new": 2, "method": None} in comparison["changes"]
    assert "off the CPU  topk" in armc_("report", "small_cnn.pte", "--against", "cpu_operator.pte")[1]

    assert (
        armc_(
            "compile",
            ROOT / "examples/small_cnn.py",
            *INT,
            "--strip",
            "--no-verify",
            "--min-snr",
            1,
            "--json",
            "r.json",
        )[0]
        == 3
    )
    assert Path("r.json").exists() and Path("small_cnn.pte").stat().st_size < method.memory.flash_bytes - 500
    status, _, err = armc_("report", "small_cnn.pte", "--max-cycles", "1G", "--max-sram", "1M")
    assert status == 3 and "unknown" in err and "--max-sram" not in err


@pytest.mark.parametrize(
    "flags", [INT, [*INT, "--strip"], ["-t", "tosa-1.0+fp"], ["-t", "cortex-m4", "--int"]], ids=str
)
def test_run(armc_, flags):
    Path("m.py").write_text(LINEAR + "CalibrationInputs = torch.randn(64, 4)\ntorch.save(ModelUnderTest, 'm.pt')")
    assert armc_("compile", "m.py", *flags, "--intermediates", "steps")[0] == 0
    np.save("x.npy", x := np.random.default_rng(0).uniform(-1, 1, (5, 2, 4)))
    assert armc_("run", "m.pte", "--input", "x.npy", "-o", "y.npz", "--intermediates", "steps")[0] == 0
    expected = torch.load("m.pt", weights_only=False)(torch.from_numpy(x).float()).detach()
    assert snr_db(expected, torch.from_numpy(np.load("y.npz")["output_0"])) > 30
    assert Path("m.tosa").exists() == ("tosa-1.0+fp" in flags)
    assert armc_("run", "m.pte", "--input", "x.npy", "-o", "alone.npz")[0] == 0
    assert np.array_equal(np.load("alone.npz")["output_0"], np.load("y.npz")["output_0"])


def test_run_takes_only_the_graph_that_a_vgf_delegate_was_converted_from(armc_):
    Path("m.py").write_text(LINEAR)
    np.save("x.npy", np.ones((2, 4)))
    assert armc_("compile", "m.py", "-t", "vgf", "--intermediates", "steps")[0] == 0
    assert armc_("run", "m.pte", "--input", "x.npy", "--intermediates", "steps")[0] == 0
    assert armc_("run", "m.pte", "--input", "x.npy")[0] == 2
    assert armc_("compile", "m.py", "-t", "vgf", "--int", "--intermediates", "steps", "-o", "other.pte")[0] == 0
    assert "holds no .tosa file that" in armc_("run", "m.pte", "--input", "x.npy", "--intermediates", "steps")[2]


def test_ops_lists_each_targets_limits(armc_):
    u55, u85, m55 = (" ".join(armc_("ops", "-t", name)[1].split()) for name in (U55, "ETHOS-U85-256", "cortex-m55"))
    assert "conv2d" in u55 and "booleans only" in u55 and "booleans only" not in u85 and "quantized_add" in m55


def test_two_compiles_at_once_from_two_folders_give_the_same_bytes(tmp_path):
    for name in ("a", "b/c"):
        Path(name).mkdir(parents=True)
        shutil.copy(ROOT / "examples/cpu_operator.py", name)
    commands = [
        ([*ARMC, "compile", "a/cpu_operator.py", "-o", "1.pte"], "."),
        ([*ARMC, "compile", "cpu_operator.py", "-o", "../../2.pte"], "b/c"),
    ]
    runs = [
        subprocess.Popen([*command, *INT], cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for command, cwd in commands
    ]
    for run in runs:
        out, err = run.communicate()
        assert run.returncode == 0 and "\x1b" not in out + err and all(" s] " in line for line in err.splitlines())
    assert Path("1.pte").read_bytes() == Path("2.pte").read_bytes()
    assert str(tmp_path) not in armc.read_report("1.pte").to_json()


def test_calibration_ignores_the_callers_thread_count():  # float sums, and so the bytes, depend on it
    counts, before = set(), torch.get_num_threads()

    def samples():
        counts.add(torch.get_num_threads())
        yield torch.ones(1, 4)

    for threads in (3, 5, before):
        torch.set_num_threads(threads)
        armc.compile(nn.Linear(4, 2), (torch.ones(1, 4),), U55, calibration=samples(), verify=False)
        assert torch.get_num_threads() == threads
    assert counts == {1}


def helpers_at_work(pid):
    children = []
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            children += map(int, (thread / "children").read_text().split())
    return [child for child in children if "tosa_reference_model" in Path(f"/proc/{child}/maps").read_text()]


@pytest.mark.skipif(not Path("/proc").exists(), reason="finds processes through /proc")
@pytest.mark.parametrize("accident", ["interrupt", "crash"])
def test_an_accident_leaves_the_older_output_and_no_process_or_file(tmp_path, accident):
    Path("tmp").mkdir()
    Path("m.py").write_text(
        HEAD + "ModelUnderTest = nn.Conv2d(64, 64, 3)\nModelInputs = torch.randn(1, 64, 64, 64)\n"
        "TestInputs = [ModelInputs] * 200"
    )
    Path("m.pte").write_text("older")
    # For this target every sample runs in a helper, so armc notices whenever one dies.
    command = [*ARMC, "compile", "m.py", "-t", "TOSA-1.0+INT", "--int", "--verify-samples", "200"]
    run = subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        # Importing torch.export makes an empty folder for PyTorch's own cache, by default in TMPDIR.
        env=os.environ | {"TMPDIR": str(tmp_path / "tmp"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "tmp")},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )
    assert any("Verifying" in line for line in run.stderr)
    while not (helpers := helpers_at_work(run.pid)):
        assert run.poll() is None
        time.sleep(0.01)
    for pid in [run.pid] if accident == "interrupt" else helpers:
        os.kill(pid, signal.SIGINT if accident == "interrupt" else signal.SIGSEGV)
    err = run.communicate()[1]
    assert (run.returncode, len(err.strip().splitlines())) == (130 if accident == "interrupt" else 1, 1), err
    assert not any(Path(f"/proc/{pid}").exists() for pid in helpers)
    assert (
        Path("m.pte").read_text() == "older"
        and sorted(os.listdir()) == ["m.pte", "m.py", "tmp"]
        and not os.listdir("tmp")
    )

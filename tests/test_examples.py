"""The manual's worked examples, command by command."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import armc
from armc.cli import status_of

ROOT = Path(__file__).parents[1]


def commands_of(example):
    blocks = re.findall(r"```console\n(.*?)```", (ROOT / "docs/examples.md").read_text(), re.DOTALL)
    commands = "".join(blocks).replace("\\\n", "").splitlines()
    return [command for command in commands if example in command]


@pytest.mark.parametrize("example", ["camera", "microphone", "sensor"])
def test_from_sample_files_to_firmware(example, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    train, compile_it, *build_and_run = commands_of(example)
    subprocess.run(train, shell=True, check=True)
    assert status_of([*shlex.split(compile_it)[1:], "--strict", "--require-full-delegation"]) == 0

    method = armc.read_report(f"{example}.pte").main
    assert method.accuracy.task.program > 0.9 and method.accuracy.snr_db > 25
    if example == "camera":
        header = Path("build/camera/c/model.h").read_text()
        assert all(name in header for name in ("model_input_image", "MODEL_INPUT_IMAGE_COUNT", "model_output_0"))
        assert armc.read_report("build/camera/model_vela.tflite").main.npu_cycles == method.npu_cycles
        return
    assert method.real_time.calls_per_second == 50 and method.real_time.share < 1
    if not all(map(shutil.which, ("cmake", "arm-none-eabi-gcc", "qemu-system-arm"))):
        pytest.skip("CMake, GCC for Arm or QEMU is not installed")
    for command in build_and_run:
        done = subprocess.run(command, shell=True, check=True, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.stdout.startswith("self-test: passed")

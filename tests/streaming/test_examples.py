"""The manual's two commands, from files as a recorder and a logger write them to an image under QEMU."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import armc
from armc.cli import status_of
from tests.firmware.toolchains import on_board

ROOT = Path(__file__).parents[2]


def write_clips():
    Path("clips").mkdir()
    noise, time = np.random.default_rng(0), np.arange(16000) / 16000
    for number, hertz in enumerate((300, 1100)):
        sound = 0.3 * np.sin(2 * np.pi * hertz * time * (1 + time)) + 0.02 * noise.normal(size=len(time))
        soundfile.write(f"clips/{number}.wav", sound, 16000, "PCM_16")


def write_log():
    rows = np.random.default_rng(0).normal(size=(130, 3))
    lines = [f"{0.02 * at:.2f},{x:.3f},{y:.3f},{z:.3f},21.5" for at, (x, y, z) in enumerate(rows)]
    Path("walk.csv").write_text("\r\n".join(["time,ax,ay,az,temperature", *lines, ""]))


@pytest.mark.parametrize(("name", "write_files"), [("microphone", write_clips), ("sensor", write_log)])
def test_from_the_user_s_files_to_a_streaming_image(name, write_files, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/streaming", tmp_path / "examples/streaming")
    monkeypatch.chdir(tmp_path)
    write_files()
    (command,) = re.findall(rf"^armc (compile \S+{name}.py .*)", (ROOT / "docs/streaming.md").read_text(), re.MULTILINE)
    assert status_of([*shlex.split(command), "--strict", "--min-snr", "28", "--require-full-delegation"]) == 0
    method, program = armc.read_report(f"{name}.pte").main, armc.load(f"{name}.pte")
    assert method.real_time.calls_per_second == 50 and method.real_time.share < 1
    (port,) = method.inputs
    calls = [(torch.randn(port.shape) * (3000 if port.scale else 1)).to(getattr(torch, port.dtype)) for _ in range(6)]
    status, results = on_board(tmp_path / "build/model/model.c", "cortex-m4", [[frames] for frames in calls])
    assert (status, results) == (0, b"".join(program.run("forward", x)[0].numpy().tobytes() for x in calls))

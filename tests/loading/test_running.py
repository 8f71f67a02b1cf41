"""`armc run` reads files as `compile` did."""

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from torch import nn

import armc
from armc.core.remarks import Remarks
from armc.verification.running import run_file
from tests.support import TOSA_FP, U55, Function

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)
CHW = torch.tensor(PIXELS).permute(2, 0, 1)[None].float()


def runner(folder, example, calibration, target=TOSA_FP, **options):
    """Of a program that halves its input, so what it gives shows what it was fed."""
    program = armc.compile(Function(lambda x: x / 2), example, target, calibration=calibration, verify=False, **options)
    program.save(folder / "m.pte")
    return lambda path: 2 * torch.tensor(run_file(folder / "m.pte", [], [path], None, Remarks())["output_0"])


@pytest.mark.parametrize(
    ("example", "spec", "target"),
    [
        (CHW / 127.5 - 1, "float32", TOSA_FP),
        (CHW / 127.5 - 1, "uint8", U55),
        (CHW, "int8,scale=1,zero_point=-128,nhwc", U55),
        (CHW / 63.75 - 2, "mean=0.5,std=0.25", TOSA_FP),
    ],
)
def test_pictures_and_bytes_get_the_range_of_the_compile(tmp_path, example, spec, target):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    np.save(tmp_path / "a.npy", PIXELS if "nhwc" in spec else CHW.byte())
    run = runner(tmp_path, example, tmp_path / "a.png", target, input_format={"input": spec})
    step = float(example.max() - example.min()) / 255  # by which the input and the output may each be off
    for name in ("a.png", "a.npy"):
        torch.testing.assert_close(run(tmp_path / name), example, rtol=0, atol=2 * step if target == U55 else 1e-5)


def test_sound_gets_the_rate_and_the_scale_of_the_compile(tmp_path):
    for rate in (8000, 24000):
        soundfile.write(tmp_path / f"{rate}.wav", 0.5 * np.sin(2000 * np.arange(rate // 20) / rate), rate)
    run = runner(tmp_path, 3000 * torch.randn(1, 100), tmp_path / "8000.wav")
    expected = 16384 * torch.sin(torch.arange(100, 300) / 4).reshape(2, 1, 100)
    torch.testing.assert_close(run(tmp_path / "24000.wav")[1:3], expected, rtol=0, atol=50)


def test_tables_get_the_columns_of_the_compile(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n3,4\n5,6\n")
    (tmp_path / "b.csv").write_text("volts,y,x\n9,2,1\n9,4,3\n9,6,5\n")
    run = runner(tmp_path, torch.randn(1, 2, 3), tmp_path / "a.csv")
    assert run(tmp_path / "b.csv").tolist() == [[[1, 3, 5], [2, 4, 6]]]


def test_what_it_cannot_read_the_same_way_is_refused(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    with pytest.raises(armc.ArmcError, match="compiled with Preprocess"):
        runner(tmp_path, CHW, tmp_path / "a.png", preprocess=lambda path: CHW)(tmp_path / "a.png")
    np.save(tmp_path / "a.npy", (CHW - 128).char())
    with pytest.raises(armc.ArmcError, match="holds int8, and the model takes"):
        runner(tmp_path, CHW, CHW, U55, input_format={"input": "uint8"})(tmp_path / "a.npy")


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 1))

    def forward(self, x):
        return self.total.add_(x) * 1


def test_each_recording_starts_from_the_initial_state(tmp_path):
    (tmp_path / "logs").mkdir()
    for name in "ab":
        (tmp_path / "logs" / f"{name}.csv").write_text("x\n3\n1\n")
    armc.compile(Total(), torch.ones(1, 1), TOSA_FP, verify=False).save(tmp_path / "m.pte")
    (totals,) = run_file(tmp_path / "m.pte", [], [tmp_path / "logs"], None, Remarks()).values()
    assert totals.ravel().tolist() == [3, 4, 3, 4]

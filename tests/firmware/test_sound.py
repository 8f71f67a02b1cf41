"""Front ends for sound on a Cortex-M: one kernel from the samples to the logarithms, however they are spelt."""

from collections import Counter

import pytest
import torch
from torch import nn

import armc
from armc.pte import reader
from tests.firmware.toolchains import on_board, written
from tests.ops.test_audio import BANDS, TRANSFORMS, WINDOW, sound, stft
from tests.support import Function, build, snr_db

M4, PCM = "cortex-m4", {"input_format": {"input": "int16,scale=1/32768"}}


def kernels(program):
    return Counter(step.operator for step in reader.read(program.data)[0].steps)


def codes(x):
    return (x * 32768).short()


def power(x):
    return stft(x).abs() ** 2


FRONT_ENDS = {
    "log mel": lambda x: (power(x).mT @ BANDS.T + 1e-6).log(),
    "decibels": lambda x: 10 * (BANDS @ power(x)).clamp(min=1e-10).log10(),
    "magnitude": lambda x: (BANDS @ stft(x).abs()).log1p(),
    "parts": lambda x: (BANDS @ sum(part**2 for part in torch.view_as_real(stft(x)).unbind(-1)) + 1e-6).log2(),
    "rfft of a window": lambda x: (
        torch.view_as_real(torch.fft.rfft(x.view(4, 256) * WINDOW)).square().sum(-1) + 1e-6
    ).log(),
    "some bins and frames": lambda x: (BANDS[:, 1:] @ power(x)[:, 1:, :-1] + 1e-6).log(),
    "a gain": lambda x: (power(x * 32768) + 1).log(),
    "no logarithm": lambda x: BANDS @ power(x),
}


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_a_front_end_is_one_kernel_and_right_for_quiet_sound(name):
    program = armc.compile(Function(FRONT_ENDS[name]), sound(), M4, calibration=[sound()], verify=False, **PCM)
    assert kernels(program)["armc::spectrogram"] == 1 and program.report.main.fully_delegated
    assert program.report.firmware.flash_bytes < 12_000
    for (x,) in (sound(), sound(0.03)):
        expected, (actual,) = FRONT_ENDS[name](x), armc.load(program).run("forward", codes(x))
        assert snr_db(expected - expected.mean(), actual - expected.mean()) > 45


def test_what_is_no_logarithm_follows_in_float():
    built = build(lambda x: (BANDS @ power(x) + 1e-9) ** 0.3, sound, M4, calibrations=4, tests=[sound(0.03)])
    assert kernels(built.program)["armc::spectrogram"] == 1 and built.snr_db > 50


def test_a_filter_before_the_transform_has_16_bits():
    def emphasized(x):
        return FRONT_ENDS["log mel"](x[:, 1:] - 0.97 * x[:, :-1])

    assert build(emphasized, sound, M4, calibrations=2, tests=[sound(0.03)]).snr_db > 35


@pytest.mark.parametrize("name", ["rfft", "filter", "ifft", "stft"])
def test_any_transform_is_an_fft(name):
    built = build(TRANSFORMS[name], (4, 64), M4)
    assert {"armc::fourier_transform", "armc::spectrogram"} & set(kernels(built.program)) and built.snr_db > 28
    assert built.program.report.firmware.flash_bytes < 12_000


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.tail = nn.Buffer(torch.zeros(1, 96))

    def forward(self, pcm):
        x = torch.cat([self.tail, pcm], 1)
        self.tail.copy_(x[:, -96:])
        spectrum = torch.stft(x, 256, window=WINDOW, center=False, return_complex=True)
        return (spectrum.abs().square()[..., 0] @ BANDS.T + 1e-9).log()


@pytest.mark.parametrize(("core", "options"), [(M4, PCM), ("cortex-m0plus", {**PCM, "int_io": True}), (M4, {})])
def test_a_stream_keeps_its_samples_exact_and_its_c_equals_the_host(core, options, tmp_path):
    clip = torch.cat([sound()[0], sound(0.02)[0]], 1)[:, :1920].view(-1, 1, 160)
    program = armc.compile(Stream(), clip[0], core, calibration=clip, **options)
    method = program.report.main
    assert method.state[0].dtype == ("int16" if options else "float32") and method.fully_delegated
    assert method.accuracy.snr_db > 40 and method.cpu_instructions < (30_000 if core == M4 else 70_000)
    if core != M4:
        assert not [name for name in kernels(program) if "quantize" in name]  # so it needs no float arithmetic
    samples, run = [(codes(x) if options else x,) for x in clip], armc.load(program)
    expected = b"".join(run.run("forward", *sample)[0].numpy().tobytes() for sample in samples)
    assert on_board(written(program, tmp_path), core, samples) == (0, expected)

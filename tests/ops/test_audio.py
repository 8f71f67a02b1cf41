"""Fourier transforms, complex arithmetic and the front ends that are made of them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import armc
from tests.support import M55, NPUS, TOSA_FP, U55, U85, Function, build, snr_db

WINDOW = torch.hann_window(256)
_EDGES, _BINS = 2 * 64 ** torch.linspace(0, 1, 22)[:, None], torch.arange(129.0)
BANDS = torch.minimum(*((_BINS - end) / (_EDGES[1:-1] - end) for end in (_EDGES[:-2], _EDGES[2:]))).clamp(min=0)


def sound(gain=1.0):
    """A vowel that swells, over faint noise, in 16-bit steps."""
    time, harmonics = torch.arange(1024), torch.arange(1, 9)[:, None]
    vowel = (torch.sin(time * harmonics * (0.05 + 0.05 * torch.rand(1))) / harmonics**2).sum(0)
    signal = 0.5 * vowel * torch.linspace(0.1, 1, 1024) + 0.003 * torch.randn(1, 1024)
    return ((signal * gain * 2**15).round() / 2**15,)


def stft(x):
    return torch.stft(x, 256, 128, window=WINDOW, return_complex=True)


def mel_decibels(x):
    """As torchaudio's MelSpectrogram and AmplitudeToDB spell it."""
    mel = torch.matmul(stft(x).abs().pow(2.0).transpose(-1, -2), BANDS.T).transpose(-1, -2)
    decibels = 10 * torch.log10(mel.clamp(min=1e-10))
    return torch.max(decibels, decibels.amax() - 80)


def each_sample_db(built):
    return [snr_db(a - a.mean(), b - a.mean()) for a, b in zip(built.expected[0], built.actual[0], strict=True)]


TRANSFORMS = {
    "rfft": lambda x: torch.view_as_real(torch.fft.rfft(x)),
    "padded fft of another axis": lambda x: torch.fft.fft(x, 7, 0, "ortho").imag,
    "filter": lambda x: torch.fft.irfft(torch.fft.rfft(x) * torch.polar(torch.ones(33), torch.arange(33.0))),
    "correlation": lambda x: torch.fft.irfft((z := torch.fft.rfft(x)) * z.flip(0).conj(), 63),
    "two axes": lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2j + 1),
    "ifft": lambda x: torch.fft.ifft(torch.complex(x, x.tanh())).real,
    "stft": lambda x: torch.stft(
        x, 32, 6, 20, torch.hann_window(20), False, normalized=True, return_complex=True
    ).abs(),
}


@pytest.mark.parametrize("target", [U55, U85, TOSA_FP])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(name, target):
    built = build(TRANSFORMS[name], (4, 64), target)
    assert built.is_whole and built.snr_db > (90 if target == TOSA_FP else 28)


@pytest.mark.parametrize("target", [*NPUS, M55])
def test_decibels_are_right_for_sound_30_db_quieter_than_calibration(target):
    built = build(mel_decibels, sound, target, tests=[sound(), sound(0.03), sound(0)])
    assert built.is_whole == (target != M55) and min(each_sample_db(built)[:2]) > 30
    assert (built.actual[0][2] + 100).abs().max() < 0.1  # silence


def test_a_spectrum_of_noise_is_whole_and_takes_less_flash_than_a_dense_product():
    built = build(lambda x: stft(x).abs() ** 2, (1, 1024))
    assert built.is_whole and built.snr_db > 35
    assert built.method.memory.flash_bytes < 256 * 258 / 2


def test_a_power_that_is_mostly_faint_leaves_as_its_root():
    built = build(lambda x: stft(x).abs() ** 2, sound, tests=[sound(), sound(0.1)])
    assert built.is_whole and built.method.edge_operators["aten::mul"] == 1
    assert min(each_sample_db(built)) > 35


@pytest.mark.parametrize("target", NPUS)
def test_a_mask_between_stft_and_istft(target):
    def enhance(layer, x):
        return torch.istft((z := stft(x)) * layer(z.abs()).sigmoid(), 256, 128, window=WINDOW)

    built = build(Function(enhance, nn.Conv1d(129, 129, 1)), sound, target)
    assert built.is_whole and built.snr_db > 30


def test_a_transform_that_is_written_as_a_convolution_keeps_its_faint_bins():
    def magnitudes(x):
        turns = torch.fft.rfft(torch.eye(256)).T * WINDOW
        spectrum = F.conv1d(x[:, None], torch.cat([turns.real, turns.imag])[:, None], stride=128)
        return (spectrum[:, :129] ** 2 + spectrum[:, 129:] ** 2).sqrt()

    built = build(magnitudes, sound, tests=[sound(), sound(0.03)])
    assert built.is_whole and min(each_sample_db(built)) > 30


ROOTS = {
    "powers": lambda x, y: (x**2 + y**2).sqrt(),
    "hypot": torch.hypot,
    "epsilon": lambda x, y: (x * x + y * y + 1e-12).pow(0.5),
    "broadcast": lambda x, y: torch.hypot(x, y[0]),
    "transposed": lambda x, y: ((x * x).view(4, 64).T + y * y).sqrt(),
    "mean": lambda x, y: torch.stack([x, y], -1).square().mean(-1).sqrt(),
}


@pytest.mark.parametrize(("name", "target"), list(zip(ROOTS, NPUS * 3, strict=True)))
def test_the_root_of_a_sum_of_squares_is_as_fine_as_its_operands(name, target):
    def sample(gain=1.0):
        return tuple(gain * 10 ** (-3 * torch.rand(64, 4)) * torch.randn(2, 64, 4))

    built = build(ROOTS[name], sample, target, tests=[sample(1 / 30)], int16=True)
    assert built.is_whole and built.snr_db > 30


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.fft.rfft(x, 8192).abs(), "8,192 points"),
        (lambda x: torch.fft.rfft(x).prod().real, "no form of it for complex numbers"),
        (lambda x: torch.stft(x, 64, window=x[0], return_complex=True).abs(), "keep it in a buffer"),
    ],
)
def test_what_has_no_form_is_an_error_with_its_line(function, cause):
    with pytest.raises(armc.ArmcError, match=rf"(?s)test_audio.py:\d+.*{cause}"):
        build(function, (1, 64))

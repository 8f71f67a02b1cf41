"""The fixed-point FFT: its reference against floats, and its C against its reference."""

import numpy as np
import pytest
import torch

from armc.backends.spectra import spectrogram_layer, transform_layer
from armc.codegen import spectra, spectrum_reference
from armc.codegen.families import FAMILIES
from armc.codegen.spectrum_layers import Transform
from armc.core.qparams import FLOAT, QParams
from armc.ops.fourier import Fourier
from armc.ops.spectra import FastTransform, Spectrogram
from tests.codegen import sweep
from tests.ops.test_audio import BANDS
from tests.support import snr_db

PCM = QParams("int16", 2**-15)


def fourier(points, length=None, sign=-1, bins=None, input_parts=1, output_parts=2):
    window = np.hamming(length or points)
    return Fourier(points, sign, window, bins or points // 2 + 1, input_parts, output_parts)


def mel(**steps):
    return Spectrogram(fourier(256), 100, range(129), filters=BANDS, **steps)


def log(x):
    return (x + 1e-9).log()


# Each has the operator, the length of its operand's rows, the qparams of that and of its result, and its least dB.
CASES = {
    "radix 4": (FastTransform(fourier(512), None), 512, PCM, FLOAT, 80),
    "radix 5": (FastTransform(fourier(400), 160), 720, FLOAT, FLOAT, 80),
    "radix 3": (FastTransform(fourier(480), None), 480, FLOAT, FLOAT, 80),
    "a prime": (FastTransform(fourier(37), None), 37, PCM, FLOAT, 80),
    "two points": (FastTransform(fourier(2), None), 2, FLOAT, FLOAT, 80),
    "padded, with both sides": (FastTransform(fourier(24, 17, bins=24), None), 17, PCM, FLOAT, 80),
    "complex": (FastTransform(fourier(12, bins=12, input_parts=2), None), 24, FLOAT, FLOAT, 80),
    "inverse to real": (FastTransform(fourier(64, 33, 1, 64, 2, 1), None), 66, FLOAT, FLOAT, 80),
    "power": (Spectrogram(fourier(48), 7, range(2, 20)), 70, FLOAT, FLOAT, 75),
    "filtered magnitude": (mel(is_magnitude=True), 456, PCM, FLOAT, 70),
    "log mel": (mel(logarithm=log), 456, PCM, FLOAT, 55),
    "log mel of floats": (mel(logarithm=torch.log1p, is_magnitude=True), 456, FLOAT, FLOAT, 45),
    "log mel in 8 bits": (mel(logarithm=log), 456, PCM, QParams("int8", 0.125, 40), 38),
    "log mel in 16 bits": (mel(logarithm=log), 456, PCM, QParams("int16", 0.001), 55),
}


def signals(length):
    """A tone over noise, the same 60 dB down, a square wave and a level at full scale, and silence."""
    tone = 0.7 * torch.sin(0.3 * torch.arange(length)) + 0.01 * torch.randn(length)
    square = (torch.sin(torch.arange(length) * torch.pi / 4 + 0.1).sign() - 2**-15).clamp(min=-1)
    rows = torch.stack([tone, tone / 1000, square, -torch.ones(length), torch.zeros(length)])
    return (rows * 2**15).round() / 2**15


def layer_and_input(name):
    op, length, qparams, out, _ = CASES[name]
    x = signals(length)
    if isinstance(op, FastTransform):
        return transform_layer(op, x.shape, qparams), x, qparams.encode(x.numpy())
    return spectrogram_layer(op, x.shape, qparams, out), x, qparams.encode(x.numpy())


def reference(layer, stored):
    return (spectrum_reference.transform if isinstance(layer, Transform) else spectrum_reference.spectrogram)(
        layer, stored
    )


def in_an_arena(layer, stored, family):
    """With guard bytes between its input, its result, its scratch and its constants."""
    kernel = (spectra.transform if isinstance(layer, Transform) else spectra.spectrogram)(layer, FAMILIES[family])
    parts = [stored.tobytes(), reference(layer, stored).tobytes(), bytes(kernel.scratch_bytes)]
    parts += [constant.data for constant in kernel.arguments]
    starts = np.cumsum([32, *(len(part) + 32 - len(part) % 4 for part in parts)])
    after, is_checked = np.full(starts[-1], 85, np.int8), np.ones(starts[-1], bool)
    for start, part in zip(starts, parts, strict=False):
        after[start : start + len(part)] = np.frombuffer(part, np.int8)
    before = after.copy()
    before[starts[1] : starts[3]] = 85
    is_checked[starts[2] : starts[2] + kernel.scratch_bytes] = False
    return sweep.Case(layer, kernel, [f"(void *)(arena + {start})" for start in starts[:-1]], before, after, is_checked)


@pytest.mark.parametrize("name", CASES)
def test_quiet_frames_are_as_exact_as_loud_ones(name):
    (op, _, _, out, least_db), (layer, x, stored) = CASES[name], layer_and_input(name)
    expected = op.evaluate(x)
    actual = torch.tensor(out.decode(reference(layer, stored))).reshape(expected.shape)
    # RowTiles that hold none of a pure signal hold rounding errors alone, in float too.
    for row in range(4 if isinstance(op, FastTransform) else 2 if op.logarithm else 3):
        assert snr_db(expected[row], actual[row]) > least_db
    torch.testing.assert_close(actual[4].float(), expected[4], rtol=0, atol=out.scale / 2 if out.is_narrow else 1e-4)


@pytest.mark.parametrize(
    ("family", "toolchain", "flags"),
    [
        ("scalar", "gcc", ["-O2"]),
        ("DSP", "gcc", ["-O2"]),
        ("MVE", "clang", ["-O3"]),
        (None, "gcc", ["-O0", "-fsanitize=undefined", "-fno-sanitize-recover"]),
    ],
)
def test_the_c_gives_the_references_bytes_in_the_estimated_time(family, toolchain, flags, tmp_path):
    cases = [in_an_arena(layer, stored, family or "DSP") for layer, _, stored in map(layer_and_input, CASES)]
    wrong, counts = sweep.run(cases, tmp_path, sweep.CORES.get(family), *flags, toolchain=toolchain)
    assert [name for name, case in zip(CASES, cases, strict=True) if any(case is x for x in wrong)] == []
    if family in ("scalar", "DSP"):
        large = [pair for pair in zip(cases, counts, strict=True) if pair[0].layer.framing.points >= 256]
        assert [case.kernel.cost.instructions / count for case, count in large] == [pytest.approx(1, abs=0.15)] * 8

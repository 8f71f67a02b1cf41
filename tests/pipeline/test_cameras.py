"""The input formats `bgr` and `rgb565`."""

import functools

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import armc
from armc.core.remarks import Remarks
from armc.verification.running import run_file
from tests.firmware.toolchains import Host, written
from tests.support import U55, Function, snr_db, tosa_operators

MEAN, STD = torch.tensor([0.6, 0.4, 0.2]).view(3, 1, 1), torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1)
NORMALISED = "mean=0.6:0.4:0.2,std=0.2:0.3:0.4"
PICTURES = np.random.default_rng(0).integers(0, 256, (9, 8, 8, 3), dtype=np.uint8)


@functools.cache
def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 3))


def as_the_model_takes(pictures):
    return (torch.tensor(pictures).movedim(-1, 1) / 255 - MEAN) / STD


def rgb565(pictures):
    """Each colour as the nearest of its levels."""
    red, green, blue = np.moveaxis(np.round(pictures / 255 * [31, 63, 31]).astype(np.uint16), -1, 0)
    return red << 11 | green << 5 | blue


def colours_of(words):
    return np.stack([words >> 11, words >> 5 & 63, words & 31], -1) / [31, 63, 31] * 255


@functools.cache
def compiled(format, target=U55, **options):
    samples = list(as_the_model_takes(PICTURES[1:]).split(1))
    formats = {"0": f"{format},{NORMALISED}"}
    return armc.compile(network(), samples[0], target, calibration=samples, input_format=formats, **options)


def test_blue_first_costs_nothing():
    plain, bgr = compiled("uint8,nhwc"), compiled("uint8,nhwc,bgr")
    assert tosa_operators(bgr.tosa[0]) == tosa_operators(plain.tosa[0]) and bgr.report.main.inputs[0].pixels == "bgr"
    found = armc.load(bgr).run("forward", PICTURES[:1, ..., ::-1].copy())[0]
    assert snr_db(network()(as_the_model_takes(PICTURES[:1])), found) > 25


def test_blue_first_reaches_a_model_that_starts_with_no_convolution():
    x = torch.rand(1, 3, 4, 4)
    program = armc.compile(Function(lambda x: x.mean((2, 3))), x, U55, input_format={"0": "bgr"})
    assert snr_db(x.mean((2, 3)), armc.load(program).run("forward", x.flip(1))[0]) > 30


@pytest.mark.parametrize(("target", "options"), [(U55, {}), (U55, {"int16": True}), ("cortex-m4", {})], ids=str)
def test_rgb565_is_unpacked_by_the_program_and_by_its_c(target, options, tmp_path):
    program, words = compiled("rgb565", target, **options), rgb565(PICTURES[:1])
    port, pairs = program.report.main.inputs[0], words.astype("<u2").view(np.uint8).reshape(1, 8, 8, 2)
    assert (port.dtype, port.shape) == ("uint8", [1, 8, 8, 2]) and program.report.main.fully_delegated
    found = armc.load(program).run("forward", pairs)[0]
    assert snr_db(network()(as_the_model_takes(colours_of(words)).float()), found) > 25
    np.testing.assert_equal(Host(written(program, tmp_path), program.data)([words])[0], found.numpy())


def test_rgb565_keeps_colours_that_calibration_did_not_see_and_the_examples_range():
    dark = [torch.rand(1, 3, 8, 8) * 60 for _ in range(4)]
    words = rgb565(PICTURES[:1])
    program = armc.compile(
        Function(lambda x: x / 2),
        dark[0],
        U55,
        calibration=dark,
        input_format={"0": "rgb565"},
        output_format={"0": "uint8,nhwc,scale=0.5"},
    )
    found = armc.load(program).run("forward", words.view(np.uint8).reshape(1, 8, 8, 2))[0]
    assert np.abs(found.numpy() - colours_of(words)).max() <= 1.5


@pytest.mark.parametrize("format", ["uint8,nhwc,bgr", "rgb565"])
def test_a_picture_and_the_cameras_bytes_of_it_are_read_alike(format, tmp_path):
    program = compiled(format)
    program.save(tmp_path / "m.pte")
    frames = rgb565(PICTURES) if format == "rgb565" else PICTURES[..., ::-1].copy()
    Image.fromarray(PICTURES[0]).save(tmp_path / "x.png")
    np.save(tmp_path / "x.npy", frames[:1])
    picture, array = (run_file(tmp_path / "m.pte", [], [tmp_path / x], None, Remarks()) for x in ("x.png", "x.npy"))
    np.testing.assert_equal(picture, array)
    formats = {"0": f"{format},{NORMALISED}"}
    again = armc.compile(network(), torch.zeros(1, 3, 8, 8), U55, calibration=frames[1:], input_format=formats)
    assert again.report.main.accuracy.snr_db == pytest.approx(program.report.main.accuracy.snr_db, abs=0.1)
    assert (
        snr_db(
            *(
                armc.load(x).run("forward", np.zeros(x.report.main.inputs[0].shape, np.uint8))[0]
                for x in (program, again)
            )
        )
        > 40
    )


@pytest.mark.parametrize(
    ("example", "format", "cause"),
    [
        (torch.rand(1, 1, 8, 8), "bgr", "for float pictures of three channels"),
        (torch.rand(1, 3, 8, 8), "rgb565,int8", "takes no other type"),
        (torch.linspace(-2, 2, 192).view(1, 3, 8, 8), "rgb565", "Add the model's mean and std"),
    ],
)
def test_a_format_that_does_not_suit_is_refused(example, format, cause):
    with pytest.raises(armc.ArmcError, match=cause):
        armc.compile(nn.ReLU(), example, U55, input_format={"0": format})

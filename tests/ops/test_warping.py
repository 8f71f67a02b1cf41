"""grid_sample, with places inside and outside the picture."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import U85, build


@pytest.mark.parametrize(
    ("mode", "padding", "align_corners"),
    [
        ("bilinear", "zeros", True),
        ("bilinear", "border", False),
        ("nearest", "zeros", False),
        ("nearest", "border", True),
    ],
)
def test_each_mode(mode, padding, align_corners):
    def sample():
        """The places are int8 codes already, so that none is rounded to another pixel."""
        places = torch.randint(-128, 128, (2, 12, 10, 2))
        places[0, 0, 0] = torch.tensor([-128, 127])
        return 1 + torch.randn(2, 3, 5, 7), places / 90.3

    built = build(lambda x, at: F.grid_sample(x, at, mode, padding, align_corners), sample, U85)
    assert built.is_whole and built.operators["GATHER"] == (4 if mode == "bilinear" else 1)
    assert built.snr_db > 28


def test_a_small_picture_needs_little_scratch():
    def sample():
        return torch.rand(1, 3, 32, 32), 2 * torch.rand(1, 32, 32, 2) - 1

    built = build(lambda x, at: F.grid_sample(x, at, align_corners=True), sample, U85, calibrations=4, tests=1)
    assert built.method.delegates[0].scratch_bytes <= 200_000

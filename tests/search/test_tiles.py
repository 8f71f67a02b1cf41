"""Under --max-sram, a large tensor that is reduced at once runs in tiles."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import U55, U85, build


@pytest.mark.parametrize(("target", "mode"), [(U55, "bilinear"), (U85, "bilinear"), (U85, "nearest")])
def test_upsampled_scores_are_never_whole(target, mode):
    def model(x):
        return F.interpolate(x, scale_factor=6, mode=mode).amax(1)

    limit = 32 * 48 * 48  # the upsampled scores alone
    built = build(model, (1, 32, 8, 8), target, calibrations=8, tests=[(torch.randn(1, 32, 8, 8),)], max_sram=limit)
    assert built.is_whole and built.snr_db > 30 and built.program.report.memory.sram_bytes <= limit
    assert any("tiles of rows" in name for name in built.method.rewrites)

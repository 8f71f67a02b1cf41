"""--max-sram on a Cortex-M."""

import numpy as np
import torch
from torch import nn

import armc
from tests.firmware.toolchains import Host, written


def expanding(inputs, outputs):
    wide = 6 * inputs
    return [
        nn.Conv2d(inputs, wide, 1),
        nn.ReLU6(),
        nn.Conv2d(wide, wide, 3, 2, 1, groups=wide),
        nn.ReLU6(),
        nn.Conv2d(wide, outputs, 1),
    ]


def test_expanding_layers_run_in_tiles_until_the_limit_is_met(tmp_path):
    torch.manual_seed(0)
    model, samples = nn.Sequential(*expanding(4, 8), *expanding(8, 8)), [(torch.randn(1, 4, 32, 32),) for _ in range(4)]

    def compiled(**options):
        settings = {"int_io": True, "nhwc_io": True, "as_firmware": True, "verify": False}
        return armc.compile(model, samples[0], "cortex-m4", calibration=samples, **settings, **options)

    whole = compiled()
    limit = whole.report.firmware.sram_bytes // 2
    tiled, least = compiled(max_sram=limit), compiled(max_sram=1)
    assert least.report.firmware.sram_bytes <= tiled.report.firmware.sram_bytes <= limit
    assert least.report.main.is_least_sram and not tiled.report.main.is_least_sram
    assert 1 < tiled.report.main.cpu_instructions / whole.report.main.cpu_instructions < 1.5
    codes = torch.randint(-128, 128, (1, 32, 32, 4), dtype=torch.int8)
    expected = [x.numpy() for x in armc.load(whole).run("forward", codes)]
    np.testing.assert_equal(Host(written(tiled, tmp_path), tiled.data)([codes]), expected)

import torch
from torch import nn

import armc
from tests.support import U55, U85, executor_of


class Stem(nn.Module):
    """A wide first stage with a skip connection, which Vela's stripes cannot shrink."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=2, dilation=2)
        self.pool, self.last = nn.MaxPool2d(3, 2, 1), nn.Conv2d(16, 8, 3, 2)

    def forward(self, x):
        x = self.first(x).relu()
        return self.last(self.pool(x + self.second(x)))


def compiled(model, samples, target, **options):
    return armc.compile(model, samples[:1], target, calibration=samples, int_io=True, nhwc_io=True, **options)


def test_tiles_of_rows_save_sram_and_change_no_value(tmp_path):
    model, samples = Stem().eval(), torch.rand(16, 3, 38, 32)
    found = compiled(model, samples, U55, minimize="sram", min_snr=30, verify_samples=2)
    assert "tiles of rows" in found.report.traded.schedule[-2]

    def built(target, without=()):
        lines = [line for line in found.plan.replace(U55, target).splitlines() if not line.startswith(without)]
        (tmp_path / "plan.toml").write_text("\n".join(lines))
        return compiled(model, samples, target, plan=tmp_path / "plan.toml", verify=False)

    whole = built(U55, without=("[decisions.bands]", "until", "count", "sram_limit"))
    assert found.report.main.delegates[0].scratch_bytes < 0.8 * whole.report.main.delegates[0].scratch_bytes
    pixels = torch.randint(-128, 128, (1, 38, 32, 3), dtype=torch.int8)
    for tiled in (found, built(U85)):
        assert torch.equal(executor_of(tiled)([pixels])[0], executor_of(whole)([pixels])[0])

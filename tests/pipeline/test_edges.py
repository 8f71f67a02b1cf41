import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import armc
from armc.pte import reader
from tests.support import M55, NPUS, U55, Function, executor_of, snr_db, tosa_operators

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
CAMERA = "uint8,nhwc,mean=0.485:0.456:0.406,std=0.229:0.224:0.225"


def frames(count):
    return torch.randint(256, (count, 10, 12, 3), dtype=torch.uint8)


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("target", [*NPUS, M55])
def test_a_camera_frame_goes_straight_in_and_borders_are_right(target, padding):
    conv, frame = nn.Conv2d(3, 8, 3, 1, padding), frames(1)
    program = armc.compile(
        conv, torch.zeros(1, 3, 10, 12), target, calibration=frames(32).numpy(), input_format={"input": CAMERA}
    )
    (port,) = program.report.main.inputs
    assert (port.dtype, port.shape, port.layout, port.zero_point) == ("uint8", [1, 10, 12, 3], "nhwc", 0)
    assert port.scale == pytest.approx(1 / 255)
    expected, (actual,) = conv(((frame / 255 - MEAN) / STD).permute(0, 3, 1, 2)).detach(), executor_of(program)([frame])
    assert snr_db(expected, actual) > 33 and snr_db(expected[..., 0], actual[..., 0]) > 33
    if target != M55:
        assert not program.report.main.cpu_operators and list(program.report.main.edge_operators) == [
            "cortex_m::dequantize_per_tensor"
        ]
        assert tosa_operators(program.tosa[0])["DEPTHWISE_CONV2D"] == padding


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_integer_nhwc_edges_need_no_kernel_and_survive_strip(dtype):
    conv, samples = nn.Conv2d(16, 16, 3), torch.randn(16, 16, 6, 6)
    formats = {"input_format": {"0": dtype}, "output_format": {"output_0": dtype}, "nhwc_io": True}
    program = armc.compile(conv, samples[:1], U55, calibration=samples, strip=True, **formats)
    method = program.report.main
    assert method.kernels == [] and tosa_operators(program.tosa[0])["TRANSPOSE"] == 0
    constants = {each.name: each.outputs[0] for each in reader.read(program.data)[1:]}
    assert list(constants) == ["input0_scale", "input0_zp", "output0_scale", "output0_zp"]
    limits = torch.iinfo(getattr(torch, dtype))
    codes = (
        (samples[:1].permute(0, 2, 3, 1) / constants["input0_scale"] + constants["input0_zp"])
        .round()
        .clamp(limits.min, limits.max)
    )
    (stored,) = executor_of(program)([codes])
    assert stored.dtype == getattr(torch, dtype)
    assert (
        snr_db(
            conv(samples[:1]).detach().permute(0, 2, 3, 1),
            (stored.float() - constants["output0_zp"]) * constants["output0_scale"],
        )
        > 33
    )


@pytest.mark.parametrize("target", NPUS)
def test_a_model_that_takes_uint8_itself(target):
    model = Function(lambda conv, x: conv(x.permute(0, 3, 1, 2).float() / 255), nn.Conv2d(3, 4, 3))
    method = armc.compile(model, frames(1), target, calibration=frames(16)).report.main
    assert not method.cpu_operators and method.accuracy.snr_db > 35


@dataclasses.dataclass
class Detections:
    boxes: torch.Tensor
    scores: torch.Tensor


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop = nn.Linear(4, 4), nn.Dropout()

    def forward(self, x, *, gain, twice=False, unused=None):
        y = self.drop(self.layer(x)) * gain
        return {"found": Detections(y * 2 if twice else y, y.sigmoid()), "nothing": None}


def test_keywords_containers_training_mode_and_half_precision():
    model = Keywords().half().train()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    samples = [{"gain": np.random.default_rng(n).random(1), "x": torch.randn(2, 4)} for n in range(32)]
    inputs = {"x": torch.randn(2, 4).half(), "gain": torch.ones(1), "twice": True}
    method = armc.compile(model, inputs, U55, calibration=samples).report.main
    assert [port.name for port in (*method.inputs, *method.outputs)] == ["x", "gain", "found_boxes", "found_scores"]
    assert method.fully_delegated and method.accuracy.snr_db > 30
    assert model.training and all(
        value.dtype == torch.half and torch.equal(value, before[name]) for name, value in model.state_dict().items()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_format": {"inptu": "uint8"}}, "Did you mean input"),
        ({"input_format": {"input": "nhwc"}}, "four axes"),
        ({"input_format": {"input": "uint8,mean=0.1:0.2:0.3"}}, "one for each channel"),
        ({"state": {"input": 0}}, "2x5 float32, and the input input is 2x4"),
        ({"max_srma": 4}, "Did you mean max_sram"),
    ],
)
def test_wrong_edges_are_usage_errors(options, message):
    with pytest.raises(armc.UsageError, match=message):
        armc.compile(nn.Linear(4, 5), torch.ones(2, 4), U55, **options)

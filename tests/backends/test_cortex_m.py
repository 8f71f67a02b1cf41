import pytest
import torch
import torch.nn.functional as F
from torch import nn

from armc.pte import reader
from tests.support import M55, Function, build, calls

IMAGE = (1, 8, 9, 10)
ROWS = [
    (lambda: nn.Conv2d(8, 4, 3, 2, 1), IMAGE, "quantized_conv2d_nhwc"),
    (lambda: nn.Conv2d(8, 4, 2, padding="same"), IMAGE, "pad"),
    (lambda: nn.Conv1d(8, 4, 3, padding=2, dilation=2), (1, 8, 20), "quantized_conv2d_nhwc"),
    (lambda: nn.Conv2d(16, 32, 3, groups=16), (1, 16, 9, 10), "quantized_depthwise_conv2d_nhwc"),
    (lambda: nn.Conv2d(32, 32, 3, groups=2), (2, 32, 6, 6), "quantized_conv2d_nhwc"),
    (lambda: nn.ConvTranspose2d(8, 4, 3, 2, 1, 1), IMAGE, "quantized_conv2d_nhwc"),
    (lambda: nn.Linear(64, 8), (3, 64), "quantized_linear"),
    (lambda: torch.matmul, [(2, 5, 8), (2, 8, 6)], "quantized_batch_matmul"),
    (lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True), IMAGE, "quantized_max_pool2d_nhwc"),
    (lambda: nn.AvgPool2d(2, ceil_mode=True), IMAGE, "quantized_avg_pool2d_nhwc"),
    (lambda: lambda x: x.mean((1, 2)), (4, 3, 3, 8), "quantized_conv2d_nhwc"),
    (lambda: lambda x: x.amin(1), IMAGE, "quantized_max_pool2d_nhwc"),
    (lambda: lambda x, y: x + 3 * y, [IMAGE] * 2, "quantized_add"),
    (lambda: torch.sub, [IMAGE, (1, 8, 1, 10)], "quantized_add"),
    (lambda: torch.mul, [(1, 5, 6, 8), (1, 1, 1, 8)], "quantized_mul"),
    (lambda: lambda x, y: x / (y.sigmoid() + 1), [IMAGE] * 2, "quantized_div"),
    (lambda: torch.minimum, [IMAGE] * 2, "minimum"),
    (lambda: torch.maximum, [IMAGE] * 2, "maximum"),
    (lambda: nn.SiLU(), IMAGE, "quantized_activation"),
    (lambda: nn.Softmax(1), IMAGE, "softmax"),
    (lambda: lambda x: F.pad(x.tanh(), (1, 2)), IMAGE, "pad"),
    (lambda: lambda x: x.tanh().permute(2, 0, 3, 1), IMAGE, "transpose"),
]


@pytest.mark.parametrize(("make", "shape", "kernel"), ROWS, ids=[row[2] for row in ROWS])
def test_kernel(make, shape, kernel):
    built = build(make(), shape, M55, calibrations=32)
    assert built.method.fully_delegated and f"cortex_m::{kernel}" in built.method.cpu_operators
    assert built.snr_db > 29


@pytest.mark.parametrize(("core", "family"), [(M55, "MVE"), ("cortex-m4", "DSP"), ("Cortex-M0+", "scalar")])
def test_a_cnn_stays_int8_and_channels_last_and_is_tied_to_its_family(core, family):
    layers = (
        nn.Conv2d(3, 16, 3, 1, 1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 16, 3),
        nn.Flatten(),
        nn.Linear(64, 10),
    )
    built = build(nn.Sequential(*layers), (1, 3, 8, 8), core, calibrations=64, tests=8)
    assert built.program.report.core_family == family and built.snr_db > 25
    assert built.method.edge_operators == {"cortex_m::quantize_per_tensor": 1, "cortex_m::dequantize_per_tensor": 1}
    assert built.method.cpu_operators["cortex_m::transpose"] == 1
    ((_, _, bias, kernel_sum, *_),) = calls(built, "linear")
    assert (bias is None, kernel_sum is None) == (family == "MVE", family != "MVE")
    # CMSIS-NN's im2col buffer for 3x3x3 taps: four rows of 16-byte lanes with Helium, or else two of int16.
    assert calls(built, "conv2d")[0][-3].nbytes == (4 * 32 if family == "MVE" else 2 * 28 * 2)


def test_every_call_matches_the_kernels_schema():
    import executorch.backends.cortex_m.ops.operators  # noqa: F401

    kinds = {"Tensor": "Tensor", "int": "int", "float": "float", "bool": "bool", "List[int]": "list"}
    for make, shape, _ in ROWS:
        for call in reader.read(build(make(), shape, M55, calibrations=1, tests=1).program.data)[0].steps:
            space, name, overload = call.kernel.replace("::", ".").split(".")
            formals = getattr(getattr(getattr(torch.ops, space), name), overload)._schema.arguments
            assert len(call.args) == len(formals) + 1
            for formal, value in zip(formals, call.args, strict=False):
                assert type(value).__name__ == kinds.get(str(formal.type), type(value).__name__), (name, formal.name)


def test_what_stays_portable_says_why():
    built = build(Function(lambda norm, layer, x: layer(norm(x)), nn.LayerNorm(16), nn.Linear(16, 16)), (4, 16), M55)
    (left,) = built.method.undelegated_operators
    assert (left.operator, left.runs_on) == ("layer_norm", "portable") and "8 bits" in left.reason
    assert built.snr_db > 30

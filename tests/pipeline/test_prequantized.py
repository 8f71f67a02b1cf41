"""Models that PT2E has quantized already, after training or during it."""

import pytest
import torch
from torch import nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

import armc
from armc.cli import status_of
from tests.support import M55, U55, U85, executor_of

aten = torch.ops.aten


class Layers(Quantizer):
    """Annotates convolutions and linear layers only, so the softmax after them needs a range from armc."""

    def __init__(self, dtype, limits, trains):
        observer, by_channel = pt2e.MinMaxObserver, pt2e.PerChannelMinMaxObserver
        if trains:
            observer = pt2e.FakeQuantize.with_args(observer=pt2e.MovingAverageMinMaxObserver)
            by_channel = pt2e.FakeQuantize.with_args(observer=pt2e.MovingAveragePerChannelMinMaxObserver)
        self.activation = QuantizationSpec(dtype, observer, *limits, torch.per_tensor_affine)
        self.weight = QuantizationSpec(torch.int8, by_channel, -127, 127, torch.per_channel_symmetric, 0)

    def annotate(self, model):
        for node in model.graph.nodes:
            if node.target in (aten.conv2d.default, aten.linear.default):
                inputs = {node.args[0]: self.activation, node.args[1]: self.weight}
                node.meta["quantization_annotation"] = QuantizationAnnotation(inputs, self.activation, _annotated=True)
        return model

    def validate(self, model):
        pass


@pytest.mark.parametrize(
    ("target", "dtype", "limits", "trains"),
    [
        (U55, torch.int8, (-128, 127), False),
        (U85, torch.uint8, (0, 255), False),
        (U55, torch.int8, (-127, 127), True),
        (M55, torch.int8, (-128, 127), True),
    ],
)
def test_scales_are_kept(tmp_path, target, dtype, limits, trains):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 10)).eval()
    samples = torch.randn(16, 1, 3, 8, 8)
    graph = torch.export.export(model, (samples[0],)).module(check_guards=False)
    observed = (prepare_qat_pt2e if trains else prepare_pt2e)(graph, Layers(dtype, limits, trains))
    for sample in samples:
        observed(sample)
    quantized = convert_pt2e(observed)
    scales = [node.args[1] for node in quantized.graph.nodes if "dequantize_per_tensor" in str(node.target)]
    torch.export.save(torch.export.export(quantized, (samples[0],)), tmp_path / "q.pt2")

    assert status_of(["compile", str(tmp_path / "q.pt2"), "-t", target, "--int-io", "-o", str(tmp_path / "q.pte")]) == 0
    report = armc.read_report(tmp_path / "q.pte")
    assert report.main.fully_delegated and not report.warnings
    assert [report.main.inputs[0].scale, report.main.outputs[0].scale] == pytest.approx(
        [scales[0], scales[-1]], rel=1e-6
    )
    run = executor_of(armc.compile(torch.export.load(tmp_path / "q.pt2"), target=target))
    errors = torch.stack([run([x])[0] - quantized(x).detach() for x in samples]).abs() / scales[-1]
    assert errors.max() < 1.01 and errors.mean() < 0.15  # PT2E simulates in float, with a float bias

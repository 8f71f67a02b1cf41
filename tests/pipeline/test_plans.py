"""One calibration, many plans and builds: nothing that one of them decides is left behind in the graph."""

import pytest
import torch
from torch import nn

import armc
from armc.backends.builds import build as build_module
from armc.backends.place import costs_for
from armc.frontend import edges
from armc.frontend.decompose import decompose
from armc.frontend.export import export
from armc.frontend.model import Model
from armc.options import Options
from armc.pte import writer
from armc.quantization.applying import apply
from armc.quantization.calibration import calibrate
from armc.quantization.draft import Overrides
from armc.quantization.planning import plan
from armc.quantization.simulator import Batches, Simulator, snr_db
from armc.rewrites.simplify import simplify
from tests.support import M55, U55, U85, Function


def calibrated(model, samples, options):
    with torch.no_grad():
        module = decompose(export(Model.of(model.eval(), samples[0])), options, quantized=True, warn=pytest.fail)
        simplify(module.methods[0], options.resolved_target, quantized=True)
        edges.mark_stored_tensors(module.methods[0], samples)
        return calibrate(module.freeze(), samples, options)


def small_cnn():
    return nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.Tanh(), nn.Conv2d(16, 4, 1))


def samples_of(shape, count=16):
    return [(torch.randn(shape),) for _ in range(count)]


def wide_names(planned):
    return {node.name for node, tensor in planned.tensors.items() if tensor.qparams.dtype != "int8"}


def test_the_same_overrides_give_the_same_bytes_whatever_came_between():
    options = Options(U55, int8=True)
    calibration, costs = calibrated(small_cnn(), samples_of((1, 3, 32, 32)), options), costs_for(options)
    before = calibration.module.as_text()

    def built(overrides, choices):
        result = build_module(apply(plan(calibration, options, overrides)), options, costs, choices)
        return writer.write(result.packaged(options)), result

    coarse = Overrides(weight_steps={"2:Conv": torch.full((16,), 0.02)})
    first, result = built(coarse, {})
    site, form = next((site, form) for site, form in result.choices.items() if site.owner == "0:Conv")
    assert form != "convolution"
    second, other = built(Overrides(bits={"2:Conv": 16}), {site: "convolution"})
    assert other.choices[site] == "convolution" and "int16" in other.module.as_text()
    assert second != first and built(coarse, {})[0] == first
    assert len(first) < len(built(Overrides(), {})[0])
    assert calibration.module.as_text() == before
    with pytest.raises(AssertionError, match="frozen"):
        calibration.module.methods[0].graph.replace(*calibration.module.nodes()[:2])


def test_an_override_beats_a_preference_and_not_a_constraint():
    mask, options = torch.full((8, 8), -torch.inf).triu(1), Options(U85, int8=True)
    calibration = calibrated(Function(lambda x: (x.tanh() + mask).softmax(-1)), samples_of((8, 8)), options)
    default = plan(calibration, options)
    narrowed = plan(calibration, options, Overrides(bits=dict.fromkeys(wide_names(default), 8)))
    masks = {node.name for node, tensor in default.tensors.items() if tensor.is_mask}
    assert masks and masks <= wide_names(narrowed) < wide_names(default)
    assert not any(name.endswith(":Sum") for name in wide_names(narrowed))


def test_asking_for_16_bits_in_one_layer_takes_none_from_another():
    def block(first, second, norm, x):
        return norm(x.tanh() + first(x) + second(x))

    model = Function(block, nn.Linear(64, 64), nn.Linear(64, 64), nn.LayerNorm(64))
    samples = [(torch.randn(8, 64) * torch.logspace(-1, 1, 8)[:, None],) for _ in range(8)]
    calibration = calibrated(model, samples, Options(U85, int8=True))
    default, asked = (wide_names(plan(calibration, Options(U85, int8=True, int16_layer=x))) for x in ((), "parts.2"))
    assert "parts.0:Linear" in default and default <= asked


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(8, 16)
        self.register_buffer("hidden", torch.zeros(1, 16))

    def forward(self, x):
        self.hidden.copy_(self.cell(x, self.hidden))
        return self.hidden * 2


@pytest.mark.parametrize(
    ("make", "shape", "target", "int16"),
    [
        (small_cnn, (1, 3, 32, 32), U55, False),
        (small_cnn, (1, 3, 32, 32), M55, False),
        (Streaming, (1, 8), U85, False),
        (lambda: nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), (1, 8, 32), U55, False),
        (lambda: nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), (1, 8, 32), U55, True),
        (lambda: Function(lambda m, x: m(x).topk(3).values.relu(), nn.Linear(8, 4)), (16, 8), U55, False),
    ],
)
def test_the_simulator_predicts_the_verified_figure(make, shape, target, int16):
    model, samples, tests = make(), samples_of(shape), samples_of(shape)
    options = Options(target, int8=True, int16=int16)
    planned = plan(calibrated(model, samples, options), options)
    batches = Batches(planned.module, tests)
    predicted = snr_db(
        *(batches.run(planned.module, step) for step in (None, Simulator(planned, options.resolved_target)))
    )
    program = armc.compile(model, samples[0], target, calibration=samples, test_inputs=tests, int16=int16)
    assert predicted == pytest.approx(program.report.main.accuracy.outputs[0].snr_db, abs=0.7)


def test_a_module_that_is_placed_again_as_for_max_sram_keeps_its_table_in_int8():
    options, samples = Options(U55, int8=True), [(torch.randint(70_000, (4,)),) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(70_000, 8), nn.Linear(8, 8))
    module = apply(plan(calibrated(model, samples, options), options))
    first, second = (build_module(module, options, None, optimize=optimize) for optimize in (True, False))
    assert first.refusals and first.placements[0].on_quantized == second.placements[0].on_quantized != set()
    assert len(writer.write(second.packaged(options))) < 2 * 70_000 * 8


def test_explain_error_starts_each_sequence_from_the_initial_state():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)
            self.register_buffer("rows", torch.zeros(3, 4))
            self.register_buffer("at", torch.zeros(1, dtype=torch.int64))

        def forward(self, x):
            self.rows.index_copy_(0, self.at, self.layer(x))
            self.at.add_(1)
            return self.rows.sum(0)

    sequences = [samples_of((1, 4), 3) for _ in range(4)]
    program = armc.compile(Cache(), sequences[0][0], U85, calibration_sequences=sequences, explain_error=True)
    assert min(each.snr_db for each in program.report.main.layer_errors) > 25

import pytest
import torch
from torch import nn

import armc
from armc import native
from armc.targets.vela import Vela
from tests.support import NPUS, U55, Function, build, tosa_operators


def ranker():
    return Function(lambda before, after, x: after(before(x).topk(8).values), nn.Linear(32, 100), nn.Linear(8, 4))


@pytest.mark.parametrize("target", NPUS)
def test_a_cpu_operator_leaves_its_neighbours_on_the_npu(target):
    built = build(ranker(), (4, 32), target, calibrations=32)
    (left,) = built.method.undelegated_operators
    assert (left.operator, left.source.partition(":")[0]) == ("topk", "test_placement.py")
    assert built.method.cpu_operators == {"aten::topk": 1} and built.method.delegated_operators == {"linear": 2}
    assert len(built.method.delegates) == 2 and built.snr_db > 30


def test_indices_from_the_cpu_go_back_to_the_npu():
    built = build(lambda x, y: y.gather(1, x.topk(3).indices).tanh() + 1, [(4, 9)] * 2, NPUS[1])
    assert built.method.cpu_operators == {"aten::topk": 1} and built.snr_db > 30


def test_parallel_branches_around_a_cpu_operator_make_no_cycle():
    built = build(lambda x: (y := x.tanh()).topk(8).values.sigmoid() + y, (3, 8))
    assert len(built.method.delegates) == 2 and built.snr_db > 30


def test_a_region_that_only_moves_data_is_no_delegate():
    built = build(lambda x: x.t().topk(2).values.flip(0), (3, 8))
    assert not built.method.delegates and built.snr_db > 100


@pytest.mark.parametrize(("cpu", "space"), [(None, "cortex_m"), ("none", "quantized_decomposed")])
def test_edges_use_the_kernels_that_firmware_links(cpu, space):
    built = build(nn.Linear(8, 8), (2, 8), cpu=cpu)
    assert built.method.kernels == [f"{space}::dequantize_per_tensor.out", f"{space}::quantize_per_tensor.out"]


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(4, 4, 3, 1, 1),
        nn.BatchNorm2d(4),
        nn.Softmax(1),
        nn.LayerNorm(6),
        nn.Linear(6, 6),
        nn.MaxPool2d(1),
        nn.GELU(),
    ],
    ids=str,
)
def test_cpu_layer_stays_in_float(layer):
    built = build(
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.Sequential(layer), nn.Conv2d(4, 4, 1)), (1, 4, 6, 6), cpu_layer="1"
    )
    assert {(each.module, each.reason.split()[0]) for each in built.method.undelegated_operators} == {
        ("1.0", "--cpu-layer")
    }
    assert len(built.method.delegates) == 2 and built.snr_db > 30


def test_int16_layer_widens_only_its_own():
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    plain, wide = (build(model, (8, 16), int_io=False, int16_layer=layers) for layers in ([], ["[12]"]))
    assert wide.is_whole and wide.snr_db > plain.snr_db + 2
    with pytest.raises(armc.UsageError, match="matches no module"):
        build(model, (8, 16), int16_layer="nothing")


def test_large_int64_values_are_not_narrowed():
    built = build(lambda x: x * 3 + 1, lambda: (torch.randint(2**40, (5,)),))
    assert "int32" in built.method.undelegated_operators[0].reason
    assert torch.equal(built.actual[0], built.expected[0])


def test_an_infinite_result_is_computed_on_the_cpu():
    built = build(lambda x: x.masked_fill(torch.eye(4).bool(), -torch.inf), (4, 4))
    assert "infinite" in built.method.undelegated_operators[0].reason
    assert torch.equal(built.actual[0], built.expected[0])


def _reject(monkeypatch, operator, error):
    compile_tosa = Vela.compile

    def choosy(self, tosa, **options):
        if tosa_operators(tosa)[operator]:
            raise error
        return compile_tosa(self, tosa, **options)

    monkeypatch.setattr(Vela, "compile", choosy)


@pytest.mark.parametrize("error", [native.NativeError("not today"), native.NativeCrash("it crashed with status -11")])
@pytest.mark.parametrize(("cpu", "kernel"), [(None, "aten::tanh"), ("cortex-m55", "cortex_m::quantized_activation")])
def test_what_vela_rejects_is_found_and_moved(monkeypatch, error, cpu, kernel):
    _reject(monkeypatch, "TABLE", error)
    built = build(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), (4, 8), U55, cpu=cpu)
    (left,) = built.method.undelegated_operators
    assert (left.module, left.reason, left.runs_on) == (
        "1",
        f"Vela rejects it: {error}",
        "cmsis-nn" if cpu else "portable",
    )
    assert built.method.cpu_operators == {kernel: 1} and built.snr_db > 30


def test_a_vela_that_always_crashes_is_an_error(monkeypatch):
    def crash(*_, **__):
        raise native.NativeCrash("it crashed with status -6")

    monkeypatch.setattr(Vela, "compile", crash)
    with pytest.raises(armc.ArmcError, match="Vela does not work"):
        build(nn.Linear(8, 8), (4, 8))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x if x.sum() > 0 else -x, "depends on a tensor's data"),
        (lambda x: x[x > 0], "depend"),
        (lambda x: x * x.max().item(), r"\.item\(\)"),
        (lambda x: x.mode().values, "mode"),
        (lambda x: x + torch.randn(4, 4), "random"),
        (lambda x: x.slice_scatter(x, 0, 1), "slice"),
        (lambda x: x.slice_scatter(x, 0, step=0), "step"),
    ],
)
def test_what_cannot_be_compiled_names_the_cause_and_the_line(function, cause):
    with pytest.raises(armc.ArmcError, match=rf"(?s)^test_placement.py:\d+: .*{cause}"):
        build(function, (4, 4))


def test_a_complex_output_is_refused_with_its_remedy():
    with pytest.raises(armc.ArmcError, match=r"output_0 is complex.*view_as_real"):
        build(lambda x: torch.fft.rfft(x), (4, 64))

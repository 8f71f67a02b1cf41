import pytest
import torch
from torch import nn

import armc
from armc.pte import reader
from tests.support import M55, NPUS, TOSA_FP, U55, U85, build, executor_of, snr_db


class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frames", torch.rand(1, 8, 16))

    def forward(self, frame, slot):
        self.frames.index_copy_(1, slot, frame)
        return self.frames * 1.0


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.cell = nn.Conv1d(6, 16, 3), nn.GRUCell(16, 16)
        self.register_buffer("history", torch.zeros(1, 6, 2))
        self.register_buffer("hidden", torch.zeros(1, 16))

    def forward(self, frame):
        window = torch.cat([self.history, frame], 2)
        self.history.copy_(window[..., 1:])
        self.hidden = self.cell(self.conv(window).relu().flatten(1), self.hidden)
        return self.hidden


class Explicit(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 8)

    def forward(self, x, h):
        h = self.cell(x, h)
        return 2 * h, h


class Previous(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(1, 8))
        self.register_buffer("before", torch.zeros(1, 8))

    def forward(self, x):
        change, oldest = x - self.last, self.before
        self.before, self.last = self.last, x
        return change, oldest[:, :4]


@pytest.mark.parametrize("target", NPUS)
def test_an_input_or_a_buffer_may_be_assigned_to_a_buffer(target):
    built = build(Previous(), (1, 8), target, calibrations=32, tests=6)
    assert built.is_whole and built.snr_db > 30 and len(built.method.state) == 2


def write(slot=None):
    return torch.rand(1, 1, 16), torch.randint(8, (1,)) if slot is None else torch.tensor([slot])


@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.parametrize("target", NPUS)
def test_kept_values_start_right_and_never_drift(target, fold):
    ring = Ring()
    initial = ring.frames.clone()
    built = build(ring, write, target, tests=[write(slot % 3) for slot in range(20)], fold_quantize=fold)
    assert built.is_whole and built.snr_db > 40
    kept = built.actual[0][:, :, 3:]
    assert torch.equal(kept, kept[:1].expand_as(kept))
    assert torch.equal(ring.frames, initial)
    assert [(port.name, port.dtype) for port in built.method.state] == [("frames", "int8" if fold else "float32")]
    assert [tensor.name for tensor in reader.read(built.program.data)[0].state] == ["frames"]
    assert built.method.edge_operators["cortex_m::quantize_per_tensor"] == (1 if fold else 2)
    assert built.operators["SCATTER"] == (target == U85)


@pytest.mark.parametrize(("target", "changed"), [(U55, []), (U85, [7])])
def test_a_position_out_of_range_is_ignored_on_the_u55_and_clamped_on_the_u85(target, changed):
    run = executor_of(build(Ring(), write, target).program)
    (before,), (after,) = run(write(0)), run(write(50))
    assert (before != after).any(-1).flatten().nonzero().flatten().tolist() == changed


@pytest.mark.parametrize(("target", "fold"), [(U55, True), (U85, False), (M55, True), (TOSA_FP, True)])
def test_streaming_model(target, fold):
    built = build(Stream(), (1, 6, 1), target, calibrations=64, tests=30, fold_quantize=fold)
    assert built.method.fully_delegated and built.snr_db > 25


def test_a_counter_and_a_ring_position_stay_on_the_u55():
    class Counting(Ring):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.tensor([5]))

        def forward(self, frame):
            self.count.add_(1)
            return super().forward(frame, self.count % 8)

    built = build(Counting(), (1, 1, 16), U55, tests=12)
    assert built.is_whole and built.snr_db > 30


def test_buffers_that_swap_and_old_state_as_an_output():
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("first", torch.ones(4))
            self.register_buffer("second", -torch.ones(4))

        def forward(self, x):
            oldest = self.second.clone()
            self.second.copy_(self.first)
            self.first.copy_(x)
            return oldest

    for fold in (True, False):
        assert build(Delay(), (4,), tests=6, calibrations=64, fold_quantize=fold).snr_db > 30


def test_state_flag_and_sequences():
    model, zero = Explicit(), torch.zeros(1, 8)
    sequences = [[(torch.randn(1, 4),) for _ in range(10)] for _ in range(6)]
    tests = [(torch.randn(1, 4),) for _ in range(12)]
    program = armc.compile(
        model, (tests[0][0], zero), U55, state={"h": 1}, calibration_sequences=sequences, test_inputs=tests
    )
    method = program.report.main
    assert [[port.name for port in side] for side in (method.inputs, method.outputs, method.state)] == [
        ["x"],
        ["output_0"],
        ["h"],
    ]
    run, h, pairs = executor_of(program), zero, []
    for (x,) in tests:
        y, h = model(x, h)
        pairs.append((y.detach(), run([x])[0]))
    measured = snr_db(*map(torch.stack, zip(*pairs, strict=True)))
    assert measured > 25 and method.accuracy.snr_db == pytest.approx(measured, abs=0.01)


def test_sequences_reset_the_state():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1))

        def forward(self, x):
            return self.total.add_(x) * 1.0

    ones = [(torch.ones(1),)] * 4
    program = armc.compile(Total(), ones[0], U55, calibration_sequences=[ones] * 50)
    assert program.report.main.state[0].scale < 8 / 255


def test_state_that_export_cannot_see_is_an_error():
    class Hidden(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    with pytest.raises(armc.ArmcError, match="register_buffer"):
        armc.compile(Hidden(), torch.ones(4), U55)


@pytest.mark.parametrize("target", NPUS)
def test_llama_decode_step_with_a_static_cache(target):
    from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)).eval()
    llama.generation_config = GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": 16}
    )
    step = TorchExportableModuleWithStaticCache(llama, batch_size=1, max_cache_len=16)

    def steps():
        return [{"input_ids": torch.randint(64, (1, 1)), "cache_position": torch.tensor([at])} for at in range(16)]

    method = armc.compile(
        step, steps()[0], target, calibration_sequences=[steps(), steps()], test_inputs=steps()
    ).report.main
    assert method.fully_delegated
    assert len(method.delegates) == 1 and method.accuracy.snr_db > 22
    assert [port.dtype for port in method.state].count("int8") == 2

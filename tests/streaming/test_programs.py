"""Streams as whole programs: quantized, verified against the unchanged model, and described."""

import pytest
import torch
from torch import nn

import armc
from armc.report.page import html_page
from tests.streaming.support import causal, mean_over_time, over_time, same, wanted_and_found
from tests.support import U55, U85, Function, build, snr_db


def clips(count, length=16):
    return [(torch.randn(1, 8, length),) for _ in range(count)]


def run_over(program, recording):
    loaded, (streamed,) = armc.load(program), program.report.main.stream.inputs
    return [loaded.run("forward", frames.contiguous()) for frames in recording.split(streamed.step, streamed.axis)]


@pytest.mark.parametrize("target", [U55, "cortex-m4"])
def test_a_stream_is_as_accurate_as_the_whole_model_and_is_verified_on_a_recording(target):
    model, calibration = nn.Sequential(same(8), same(8), over_time(nn.GRU(8, 8))).eval(), clips(12, 8)
    whole = build(model, [], target, calibrations=calibration, tests=clips(8, 8))
    (recording,) = clips(1, 40)[0]
    options = {"calibration": calibration, "test_inputs": [recording], "input_format": {"input": "rate=100"}}
    program = armc.compile(model, calibration[0], target, stream={"input": "2:2"}, **options)
    method = program.report.main
    ((wanted, found),) = wanted_and_found(model, method.stream, recording, run_over(program, recording))
    assert snr_db(wanted, found) > whole.snr_db - 1.5 and method.fully_delegated
    assert method.accuracy.samples == 19 and method.accuracy.snr_db == pytest.approx(snr_db(wanted, found), abs=0.01)
    assert "#define MODEL_OUTPUT0_DELAY 2" in program.header() and "a delay of 2 frames" in html_page(
        program.report, ""
    )
    cost = method.corrected_npu_cycles or method.cpu_cycles
    assert method.real_time.share == pytest.approx(50 * cost / method.real_time.clock_hz)


def test_a_classifier_is_scored_once_for_each_clip_and_warns_if_it_cannot_keep_up():
    model, tests = nn.Sequential(same(8), mean_over_time(), nn.Linear(8, 3)).eval(), clips(6, 15)
    labels = [int(model(*clip).argmax()) for clip in tests]
    options = {"calibration": clips(8, 15), "test_inputs": tests, "test_labels": labels}
    program = armc.compile(
        model, tests[0], "cortex-m0plus", stream={"input": "2:2"}, input_format={"input": "rate=200000"}, **options
    )
    method = program.report.main
    assert (method.accuracy.samples, method.accuracy.task.float_model) == (6, 1) and method.accuracy.snr_db > 30
    assert {each.operator for each in method.stream.recomputed if each.cpu_instructions} >= {"conv1d", "mean"}
    assert any("cannot keep up in real time" in each for each in program.report.warnings)


def test_two_streamed_inputs_and_one_that_is_not_in_the_firmware_s_layout():
    def mix(conv, near, far, gain):
        return conv(nn.functional.pad(near - far, (0, 0, 2, 0))) * gain

    def sample():
        return torch.randn(1, 3, 8, 4), torch.randn(1, 3, 8, 4), 1 + torch.rand(1, 1, 1, 1)

    model, samples = Function(mix, nn.Conv2d(3, 4, (3, 1))), [sample() for _ in range(8)]
    program = armc.compile(model, samples[0], U55, calibration=samples, stream={"0": "2:2", "1": "2:2"}, nhwc_io=True)
    method = program.report.main
    assert [port.shape for port in (*method.inputs[:2], *method.outputs)] == [[1, 2, 4, 3], [1, 2, 4, 3], [1, 2, 4, 4]]
    assert method.accuracy.snr_db > 30 and "#define MODEL_INPUT0_TIME_AXIS 1" in program.header()


def test_a_model_of_fixed_length_is_verified_window_by_window():
    model = Function(lambda conv, x: conv(x.view(1, 8, 16)), causal(8, 3))
    options = {"calibration": clips(4), "test_inputs": clips(1, 48), "stream": {"input": "2:4"}}
    method = armc.compile(model, clips(1)[0], U55, **options).report.main
    assert method.stream.outputs[0].follows == "recording" and method.accuracy.samples == 12
    assert method.accuracy.snr_db > 30


def test_weights_are_equalized_across_the_state():
    first, second = nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 3, groups=8)
    with torch.no_grad():
        for tensor in (first.weight, first.bias):
            tensor[1:] /= 100
        second.weight[1:] *= 100
    options = {"calibration": clips(8), "stream": {"input": "2:4"}}
    method = armc.compile(nn.Sequential(first, nn.ReLU(), second), clips(1)[0], U55, **options).report.main
    assert method.rewrites["weight equalization"] == 1 and method.accuracy.snr_db > 30


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.past = nn.Conv1d(8, 8, 5), nn.Buffer(torch.randn(1, 8, 4))

    def forward(self, x):
        frames = torch.cat([self.past, x], 2)
        self.past.copy_(frames[..., 1:])
        return self.conv(frames)


def test_state_of_a_model_that_is_streamed_by_hand_is_channels_last():
    result = build(ByHand(), (1, 8, 1), U85, calibrations=32, tests=6)
    assert result.snr_db > 30 and not result.operators["TRANSPOSE"]
    assert [(state.shape, state.layout) for state in result.method.state] == [([1, 4, 8], "axes 0,2,1")]
    with pytest.raises(armc.UsageError, match="this model has some already: past"):
        armc.compile(ByHand(), torch.randn(1, 8, 1), U85, stream={"x": "1:1"})


def test_state_from_the_flag_is_laid_out_too_and_still_verified():
    def step(conv, x, past):
        frames = torch.cat([past, x], 2)
        return conv(frames), frames[..., 1:]

    examples, samples = (torch.randn(1, 8, 1), torch.randn(1, 8, 4)), clips(24, 1)
    model = Function(step, nn.Conv1d(8, 8, 5))
    method = armc.compile(model, examples, U85, calibration=samples, state={"1": 1}).report.main
    assert method.state[0].layout == "axes 0,2,1" and method.accuracy.snr_db > 30

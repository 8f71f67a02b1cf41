"""The float graph of one call gives the model's own results, and does only the work that it must."""

import random

import pytest
import torch
from torch import nn

import armc
from armc.ops.convolution import Conv
from tests.streaming.support import causal, float_stream, mean_over_time, over_time, same, unet, wanted_and_found
from tests.support import M55, TOSA_FP, U85, Function

WINDOW = torch.hann_window(16)


def spectrum(x, center=True):
    return torch.stft(x, 16, 4, window=WINDOW, center=center, return_complex=True)


def streamed(model, shape, step, axis=-1, target=TOSA_FP):
    """Checks the values over three windows."""
    module = float_stream(model, torch.randn(shape), {"input": f"{axis}:{step}"}, target)
    longer = list(shape)
    longer[axis] = 3 * shape[axis] // step * step
    recording, (method,) = torch.randn(longer), module.methods
    results = list(module.run([frames] for frames in recording.split(step, axis)))
    for wanted, found in wanted_and_found(model, method.stream, recording, results):
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    return method


def products(method):
    return sum(node.op.products(node) for node in method.graph.nodes())


def chomped():
    return Function(lambda conv, x: conv(x)[..., :-4] + x, nn.Conv1d(4, 4, 3, padding=4, dilation=2))


ON_A_RECORDING = {
    "causal": (lambda: nn.Sequential(causal(4, 3), nn.ReLU(), causal(4, 3, 4)), (1, 4, 24), 1, 0),
    "chomped, with a skip": (chomped, (1, 4, 24), 2, 0),
    "look-ahead": (lambda: nn.Sequential(same(4), same(4, 5), same(4)), (1, 4, 24), 3, 4),
    "strides": (lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.MaxPool1d(2), nn.Conv1d(4, 4, 3, 2)), (1, 4, 25), 4, 1),
    "down and up": (unet, (1, 4, 24), 2, 5),
    "GRU after look-ahead": (lambda: nn.Sequential(same(4, 5), over_time(nn.GRU(4, 5, 2))), (1, 4, 8), 3, 2),
    "LSTM": (lambda: over_time(nn.LSTM(4, 5)), (1, 4, 6), 1, 0),
    "padding, then a bias": (
        lambda: nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 3)),
        (1, 4, 9),
        1,
        0,
    ),
    "one channel, padded twice": (
        lambda: nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(1, 2, 3, padding=1)),
        (1, 1, 12),
        2,
        0,
    ),
    "STFT": (lambda: Function(lambda x: spectrum(x, center=False).abs()), (1, 96), 8, 3),
    "STFT and back": (lambda: Function(lambda x: torch.istft(spectrum(x) / 2, 16, 4, window=WINDOW)), (1, 96), 4, 12),
}


@pytest.mark.parametrize("name", ON_A_RECORDING)
def test_frames_are_those_of_the_whole_recording(name):
    make, shape, step, delay = ON_A_RECORDING[name]
    stream = streamed(make(), shape, step).stream
    assert [(each.follows, each.delay) for each in stream.outputs] == [("recording", delay)] and not stream.recomputed


def test_a_call_computes_one_frame_and_reads_only_the_taps_on_a_core():
    method = streamed(nn.Sequential(causal(4, 3), nn.ReLU(), causal(4, 3, 4)), (1, 4, 24), 1, target=M55)
    assert products(method) == 2 * 4 * 4 * 3 and [state.initial.shape[2] for state in method.states] == [2, 8]
    assert [node.inputs[0].size for node in method.graph.nodes() if isinstance(node.op, Conv)] == [12, 12]


@pytest.mark.parametrize("head", [nn.Identity, mean_over_time])
def test_a_long_history_of_which_little_is_read_is_a_ring_on_a_core(head):
    model = nn.Sequential(causal(256, 3, 20) if head is nn.Identity else same(256), head())
    assert [state.name.rpartition(".")[2] for state in streamed(model, (1, 256, 48), 3, target=M55).states[:2]] == [
        "ring",
        "rows",
    ]


def test_only_the_frames_that_depend_on_the_padding_are_computed_again():
    method = streamed(nn.Sequential(same(4), same(4), mean_over_time()), (1, 4, 40), 2)
    shares = {each.module: each.share_of_window for each in method.stream.recomputed}
    assert (shares["0.0"], shares["1.0"], shares["2"]) == (4 / 40, 6 / 40, 1)
    assert len(method.states) == 3 and method.stream.warm_up_calls == 19


def test_the_last_frame_of_a_causal_model_needs_no_other():
    method = streamed(
        Function(lambda net, x: net(x)[..., -1], nn.Sequential(causal(4, 3), causal(4, 3))), (1, 4, 24), 1
    )
    assert products(method) == 2 * 4 * 4 * 3 and method.stream.outputs[0].axis is None


POSITIONS = torch.randn(1, 4, 12)
ON_A_WINDOW = {
    "instance_norm": (lambda: nn.Sequential(same(4), nn.InstanceNorm1d(4), same(4)), 2),
    "add": (lambda: Function(lambda conv, x: (conv(x) + POSITIONS).amax(2), same(4)), None),
    "gru": (lambda: Function(lambda gru, x: gru(x.mT)[1], nn.GRU(4, 3, batch_first=True)), None),
    "rnn_tanh": (lambda: over_time(nn.RNN(4, 3, bidirectional=True)), 2),
}


@pytest.mark.parametrize("operator", ON_A_WINDOW)
def test_what_cannot_stream_is_named_and_gives_the_latest_window(operator):
    make, axis = ON_A_WINDOW[operator]
    stream = streamed(make(), (1, 4, 12), 2).stream
    assert [(each.follows, each.axis) for each in stream.outputs] == [("window", axis)]
    assert operator in [each.operator for each in stream.recomputed if each.share_of_window == 1]


def test_layers_after_a_norm_over_time_compute_only_the_frames_that_are_read():
    method = streamed(nn.Sequential(nn.InstanceNorm1d(4), nn.Conv1d(4, 4, 3)), (1, 4, 12), 2)
    assert products(method) == 2 * 4 * 4 * 3


def test_outputs_of_both_kinds():
    stream = streamed(Function(lambda conv, x: (conv(x), conv(x).amax(2)), same(4)), (1, 4, 12), 2).stream
    assert [each.follows for each in stream.outputs] == ["recording", "window"]


def random_layer(choose):
    taps, kind = choose.randint(1, 5), choose.randrange(7)
    before, after = choose.randrange(taps), choose.randrange(taps)
    if kind == 0:
        return nn.MaxPool1d(3, 2, choose.randrange(2)), 2
    if kind == 1:
        return nn.Sequential(
            nn.Conv1d(3, 3, taps, 2, before), nn.Tanh(), nn.ConvTranspose1d(3, 3, taps + 1, 2, after)
        ), 2
    if kind == 2:
        return nn.Conv1d(3, 3, taps, padding=before, padding_mode=choose.choice(["reflect", "replicate"])), 1
    if kind == 3:
        return nn.Conv1d(3, 3, taps, 2, before), 2
    dilation = choose.randint(1, 3)
    return nn.Sequential(nn.ConstantPad1d((before, after), 0), nn.Conv1d(3, 3, taps, dilation=dilation), nn.Tanh()), 1


@pytest.mark.parametrize("seed", range(12))
def test_random_stacks(seed):
    choose = random.Random(seed)
    layers, strides = zip(*(random_layer(choose) for _ in range(3)), strict=True)
    model = nn.Sequential(*layers, *([mean_over_time()] if seed % 2 else []))
    step = strides[0] * strides[1] * strides[2] * choose.randint(1, 3)
    streamed(model, (1, 3, choose.randint(100, 110)), step, target=choose.choice([M55, U85]))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"input": "2:3"}, "multiple of 4. The steps that work: 4, 8, 12 and so on, up to 24"),
        ({"input": "3:4"}, "there is no axis 3, since input is 1x4x24"),
        ({"input": "0:1"}, "axis 0 has one frame"),
        ({"input": "2:28"}, "from 1 to the window's 24 frames"),
        ({"input": "4"}, "such as input=2:4"),
        ({"inptu": "2:4"}, "Did you mean input"),
    ],
)
def test_a_request_that_cannot_be_met(spec, message):
    with pytest.raises(armc.UsageError, match=message):
        float_stream(nn.Sequential(nn.Conv1d(4, 4, 3, 2), nn.MaxPool1d(2)), torch.randn(1, 4, 24), spec)


def test_a_model_that_computes_with_its_length_is_refused():
    with pytest.raises(armc.ArmcError, match="differ from those that the model gives for a whole recording"):
        float_stream(Function(lambda x: x / x.shape[1] ** 0.5), torch.randn(1, 8), {"input": "1:1"})

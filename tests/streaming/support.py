"""Models that are trained on clips, and the check that a stream of one gives the model's own results."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

from armc.frontend.model import Model
from armc.options import Options
from armc.pipeline.journal import Journal
from armc.pipeline.preparing import prepare
from tests.support import TOSA_FP, Function


def float_stream(model, examples, stream, target=TOSA_FP, **options):
    """The float graph of one call."""
    options = Options(target, int8=target != TOSA_FP, stream=stream, **options)
    with contextlib.ExitStack() as files, torch.no_grad():
        return prepare(Model.of(model.eval(), examples), options, Journal(options), files).module


def wanted_and_found(model, stream, recording, results):
    """For each output: what the model gives for the recording, and the same frames or windows from the calls."""
    (streamed,) = stream.inputs
    axis, step, window = streamed.axis, streamed.step, streamed.window
    for index, output in enumerate(stream.outputs):
        found = [each[index] for each in results]
        with torch.no_grad():
            if output.follows == "recording":
                frames = torch.cat(found, output.axis)
                skipped = output.warm_up_calls * output.step if output.starts_on_zeros else output.delay
                count = frames.shape[output.axis] - skipped
                whole = tree_leaves(model(recording))[index]
                yield (
                    whole.narrow(output.axis, skipped - output.delay, count),
                    frames.narrow(output.axis, skipped, count),
                )
                continue
            ends = [step * (call + 1) for call in range(output.warm_up_calls, len(found))]
            wanted = [tree_leaves(model(recording.narrow(axis, end - window, window)))[index] for end in ends]
        if output.axis is not None:
            wanted = [each.narrow(output.axis, -output.step, output.step) for each in wanted]
        yield torch.stack(wanted), torch.stack(found[output.warm_up_calls :])


def causal(channels, taps, dilation=1):
    return nn.Sequential(
        nn.ConstantPad1d(((taps - 1) * dilation, 0), 0), nn.Conv1d(channels, channels, taps, dilation=dilation)
    )


def same(channels, taps=3, **options):
    return nn.Sequential(nn.Conv1d(channels, channels, taps, padding=taps // 2, **options), nn.ReLU())


def over_time(recurrent):
    """A recurrent layer on (batch, channels, time)."""
    return Function(lambda layer, x: layer(x.permute(2, 0, 1))[0].permute(1, 2, 0), recurrent)


def mean_over_time():
    return Function(lambda x: x.mean(tuple(range(2, x.dim()))))


def unet():
    def run(down, middle, up, x):
        return F.relu(up(middle(down(x)))) + x

    return Function(run, nn.Conv1d(4, 6, 4, 2, 1), same(6), nn.ConvTranspose1d(6, 4, 4, 2, 1))

"""The user's clips and recordings as a stream's calls. Each becomes a sequence of its own."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from armc.core.errors import UsageError
from armc.core.remarks import Remarks
from armc.core.words import plural
from armc.data.samples import Sample, Samples
from armc.facts.streams import Stream, StreamedInput
from armc.frontend.sample_sets import SampleSets
from armc.ir.module import Module
from armc.streaming.frames import resized

# Each call is a run of the graph, so a clip takes many times as long as it does whole.
_CALIBRATION_CALLS = 3000
_WINDOWS_IN_A_PART = 10  # of a recording that is too long to calibrate on whole
_LEAST_PARTS = 16


def as_calls(sets: SampleSets, module: Module, remarks: Remarks, open_files: contextlib.ExitStack) -> SampleSets:
    stream = module.methods[0].stream
    assert stream
    places = {at: each for at, slot in enumerate(sets.tests.slots) for each in stream.inputs if each.name == slot.name}
    calibration, tests = (open_files.enter_context(contextlib.closing(_empty(sets.tests, places))) for _ in range(2))
    has_labels = any(output.axis is None for output in stream.outputs)
    if not has_labels and any(label is not None for label in sets.tests.labels):
        remarks.note("the labels are not used, since each is of a whole clip and a call gives a few frames")
    for number, calls in _calibration_parts(sets.calibration, places, stream, remarks):
        _append(calibration, sets.calibration, number, calls, places, has_labels)
    for number, clip in enumerate(sets.tests):
        for calls in _test_parts(_length(clip, places), stream):
            _append(tests, sets.tests, number, calls, places, has_labels)
    return replace(sets, calibration=calibration, tests=tests)


def _empty(clips: Samples, places: dict[int, StreamedInput]) -> Samples:
    slots = list(clips.slots)
    for at, each in places.items():
        slots[at] = replace(slots[at], shape=resized(slots[at].shape, each.axis, each.step), time_axis=None)
    samples = Samples(slots)
    samples.classes = clips.classes
    return samples


def _length(clip: Sample, places: dict[int, StreamedInput]) -> int:
    """In calls. The last may not be full."""
    return min(math.ceil(clip[at].shape[each.axis] / each.step) for at, each in places.items())


def _calibration_parts(
    clips: Samples, places: dict[int, StreamedInput], stream: Stream, remarks: Remarks
) -> list[tuple[int, range]]:
    """Each clip's number, and the calls to make of it. The warm-up comes before the clip, so that all of it is seen."""
    longest = _WINDOWS_IN_A_PART * max(math.ceil(each.window / each.step) for each in stream.inputs)
    lengths = [_length(clip, places) for clip in clips]
    if sum(lengths) + len(lengths) * stream.warm_up_calls <= _CALIBRATION_CALLS:
        return [(number, range(-stream.warm_up_calls, length)) for number, length in enumerate(lengths)]
    parts = [
        (number, range(start - stream.warm_up_calls, min(start + longest, length)))
        for number, length in enumerate(lengths)
        for start in range(0, length, longest)
    ]
    count = max(len(parts) * _CALIBRATION_CALLS // sum(len(calls) for _, calls in parts), _LEAST_PARTS)
    if count >= len(parts):
        return parts
    first, streamed = next(iter(places.items()))
    peaks = [float(_frames(clips[number][first], streamed, calls).float().abs().max()) for number, calls in parts]
    by_peak = sorted(range(len(parts)), key=peaks.__getitem__)
    chosen = sorted(by_peak[round(share * (len(parts) - 1) / (count - 1))] for share in range(count))
    remarks.note(
        f"the stream is calibrated on {count:,} of {plural(len(parts), 'clip')}, from the smallest peak to the largest"
    )
    return [parts[at] for at in chosen]


def _test_parts(length: int, stream: Stream) -> Iterator[range]:
    """The calls to make of a clip that is `length` calls long, in one sequence or in several."""
    if all(output.follows == "window" for output in stream.outputs):
        yield range(min(length - stream.warm_up_calls - 1, 0), length)
        return
    in_a_window = stream.longest_verified_calls
    if in_a_window is None:
        yield range(max(length, stream.warm_up_calls + 1))
        return
    if in_a_window <= stream.warm_up_calls:
        raise UsageError(
            "--stream: the model takes only inputs of its example's length, and no call within one gives all of its "
            "outputs, so none can be verified. Take a step that divides the window, or a longer example."
        )
    for start in range(0, max(length - in_a_window, 0) + 1, in_a_window):
        yield range(start, start + in_a_window)


def _append(
    samples: Samples, clips: Samples, number: int, calls: range, places: dict[int, StreamedInput], has_labels: bool
) -> None:
    clip = clips[number]
    steps = {at: _frames(clip[at], each, calls).split(each.step, each.axis) for at, each in places.items()}
    samples.starts.add(len(samples))
    for call in range(len(calls)):
        tensors = [steps[at][call] if at in steps else tensor for at, tensor in enumerate(clip)]
        samples.append(tensors, clips.labels[number] if has_labels else None, clips.files[number])


def _frames(clip: Tensor, streamed: StreamedInput, calls: range) -> Tensor:
    """Beyond its ends the clip is mirrored, since a jump to silence or to another clip would widen the ranges.

    The last call ends where the clip does, so that the last window is the clip's own.
    """
    length = clip.shape[streamed.axis]
    missing = -length % streamed.step  # from the first call
    frames = torch.arange(calls.start * streamed.step, calls.stop * streamed.step) - missing
    frames %= 2 * length
    return clip.index_select(streamed.axis, torch.minimum(frames, 2 * length - 1 - frames))

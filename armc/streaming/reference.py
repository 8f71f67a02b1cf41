"""What a stream's calls should give, from the unchanged float model."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from armc.data.samples import Sample, Samples
from armc.facts.streams import Stream, StreamedInput
from armc.ir.module import Method
from armc.readers.source import Source
from armc.streaming.frames import resized


def stream_results(source: Source, method: Method, samples: Samples) -> Iterator[list[Tensor]]:
    """For each call, laid out as the program's outputs. A warm-up call gets an empty list."""
    stream = method.stream
    assert stream
    for sequence in samples.sequences:
        recording = _Recording(source, method, stream, [samples[number] for number in sequence])
        for call in range(len(sequence)):
            yield recording.results(call) if call >= stream.warm_up_calls else []


class _Recording:
    def __init__(self, source: Source, method: Method, stream: Stream, calls: Sequence[Sample]) -> None:
        self.method, self.stream, self.calls, self.model = method, stream, calls, source.original()
        by_name = {each.name: each for each in stream.inputs}
        self.streamed = {at: by_name[port.name] for at, port in enumerate(method.inputs) if port.name in by_name}
        self.frames = {at: torch.cat([call[at] for call in calls], each.axis) for at, each in self.streamed.items()}
        self.on_whole: list[Tensor] = []
        if any(output.follows == "recording" for output in stream.outputs):
            self.on_whole = self._run(0, {at: self._whole(self.frames[at], each) for at, each in self.streamed.items()})

    def results(self, call: int) -> list[Tensor]:
        on_window: list[Tensor] = []
        if any(output.follows == "window" for output in self.stream.outputs):
            window = {
                at: self.frames[at].narrow(each.axis, (call + 1) * each.step - each.window, each.window)
                for at, each in self.streamed.items()
            }
            on_window = self._run(call, window)
        results = []
        for index, (port, output) in enumerate(zip(self.method.outputs, self.stream.outputs, strict=True)):
            if output.axis is None or output.step is None:
                result = on_window[index]
            elif output.follows == "window":
                result = on_window[index].narrow(output.axis, -output.step, output.step)
            else:
                result = self.on_whole[index].narrow(output.axis, call * output.step - output.delay, output.step)
            results.append(port.from_model(result))
        return results

    def _run(self, call: int, frames: dict[int, Tensor]) -> list[Tensor]:
        inputs = [frames.get(at, tensor).contiguous() for at, tensor in enumerate(self.calls[call])]
        return self.model(self.method.name, inputs)

    def _whole(self, frames: Tensor, streamed: StreamedInput) -> Tensor:
        """With frames after its end, on which no call's result depends.

        A model of fixed length needs one window. Any other gets one more, which leaves the length the same remainder
        by its strides as the example has.
        """
        axis, missing = streamed.axis, streamed.window
        if self.stream.longest_verified_calls is not None:
            missing -= frames.shape[axis]
        last = frames.narrow(axis, -1, 1)
        return torch.cat([frames, last.expand(resized(tuple(frames.shape), axis, missing))], axis)

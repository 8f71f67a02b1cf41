"""The report's part on a program that runs on a stream: what --stream made of the model, and the load in real time."""

from dataclasses import dataclass, field


@dataclass
class StreamedInput:
    name: str
    axis: int  # of time, in the model's own layout
    step: int  # new frames in a call
    window: int  # frames in the model's example input


@dataclass
class StreamedOutput:
    name: str
    follows: str  # "recording": the model on all that was fed; "window": the model on the latest window
    axis: int | None  # of time, if it has one
    step: int | None  # new frames in a call
    delay: int  # frames by which it lags: frame `delay` of the stream is the model's first
    warm_up_calls: int  # the calls after a reset whose results are not yet all the model's
    starts_on_zeros: bool = False  # zeros stand in for padding of another kind before the recording's start


@dataclass
class RecomputedLayer:
    """An operator of the model that works on more than the new frames in each call."""

    operator: str
    module: str
    source: str
    reason: str
    share_of_window: float  # of its work on a whole window, which a call does
    npu_cycles: int | None = None
    cpu_instructions: int | None = None


@dataclass
class Stream:
    inputs: list[StreamedInput]
    outputs: list[StreamedOutput]
    longest_verified_calls: int | None = None  # in a sequence, where the float model takes only one length of input
    recomputed: list[RecomputedLayer] = field(default_factory=list)

    @property
    def warm_up_calls(self) -> int:
        return max(output.warm_up_calls for output in self.outputs)


@dataclass
class RealTime:
    """The time that the calls take, where an input's rate says how often they come."""

    calls_per_second: float
    unit: str  # "NPU" or "core"
    clock_hz: float
    share: float  # of the unit's time. A core's is a lower bound, since it leaves out the waits for memory.

"""Which samples calibrate, and which verify."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from armc.core.errors import ArmcError
from armc.data.samples import Samples, Slot, gather
from armc.frontend.model import Model, user_code


@dataclass(frozen=True)
class SampleSets:
    calibration: Samples
    tests: Samples
    source: str  # of the tests: "test", "calibration" or "example"
    has_examples_only: bool


def read_sample_sets(
    model: Model, slots: Sequence[Slot], stack: contextlib.ExitStack, note: Callable[[str], None]
) -> SampleSets:
    def read(sequences: Iterable[tuple[Any, str]]) -> Samples:
        return stack.enter_context(contextlib.closing(gather(slots, sequences, note, model.folder)))

    def sequences() -> Iterator[tuple[Any, str]]:
        if model.calibration is not None:
            yield model.calibration, "CalibrationInputs"
        with user_code("CalibrationSequences raised", model.folder):
            given = model.calibration_sequences
            for index, sequence in enumerate(() if given is None else given() if callable(given) else given):
                yield sequence, f"CalibrationSequences[{index}]"

    examples = tuple(model.tensors)
    has_none = model.calibration is None and model.calibration_sequences is None
    calibration = read([([examples], "ModelInputs")] if has_none else sequences())
    if not len(calibration):
        raise ArmcError("CalibrationSequences holds no samples")
    if model.tests is not None:
        return SampleSets(calibration, read([(model.tests, "TestInputs")]), "test", has_none)
    return SampleSets(calibration, calibration, "example" if has_none else "calibration", has_none)

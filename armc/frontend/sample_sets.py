"""Which samples calibrate, which verify, and by what score."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from armc.core.errors import ArmcError
from armc.core.sources import user_code
from armc.data import labels, screening
from armc.data.calls import CallReader
from armc.data.reader import Reader
from armc.data.samples import Samples
from armc.data.slots import Slot
from armc.facts.inputs import FileReading
from armc.frontend.model import Model


@dataclass(frozen=True)
class SampleSets:
    calibration: Samples
    tests: Samples
    source: str  # of the tests: "test", "calibration" or "example"
    has_examples_only: bool
    readings: dict[tuple[str, str], FileReading] = field(default_factory=dict)  # by method and input


def read_sample_sets(model: Model, slots: Mapping[str, Sequence[Slot]], stack: contextlib.ExitStack) -> SampleSets:
    readers = {name: _reader(model, name, each) for name, each in slots.items()}
    reader = CallReader(readers, model.folder) if model.has_named_samples else readers["forward"]

    def read(kind: str, sequences: Iterable[tuple[Any, str]], given_labels: Any = None) -> Samples:
        with contextlib.chdir(model.working_folder) if model.working_folder else contextlib.nullcontext():
            samples = reader.read(sequences, (given_labels, f"{kind.title()}Labels"))
        stack.callback(samples.close)
        if not len(samples):
            raise ArmcError("CalibrationSequences holds no samples")
        for own in filter(len, map(samples.of, slots)):
            for warning in screening.check_pixel_range(own, kind):
                model.remarks.warn(warning)
        return samples

    def sequences() -> Iterator[tuple[Any, str]]:
        if model.calibration is not None:
            yield model.calibration, "CalibrationInputs"
        with user_code("CalibrationSequences raised", model.folder):
            given = model.calibration_sequences
            for index, sequence in enumerate(() if given is None else given() if callable(given) else given):
                yield sequence, f"CalibrationSequences[{index}]"

    has_none = model.calibration is None and model.calibration_sequences is None
    if has_none:
        calls = [(name, tuple(example.tensors)) for name, example in model.examples.items()]
        calibration = read("calibration", [(calls if model.has_named_samples else [calls[0][1]], "ModelInputs")])
    else:
        calibration = read("calibration", sequences(), model.calibration_labels)
    for name in (name for name in slots if not calibration.numbers_of(name)):
        inputs = "inputs" if readers[name].slots else "()"
        raise ArmcError(f"no calibration sample calls {name}, so its ranges are unknown: add ({name!r}, {inputs})")
    sets = SampleSets(calibration, calibration, "example" if has_none else "calibration", has_none)
    if model.tests is not None:
        sets = replace(sets, tests=read("test", [(model.tests, "TestInputs")], model.test_labels), source="test")
    if not model.metric:  # which gets the labels as they were given
        _number_words(sets, labels.column_and_classes([slot for each in slots.values() for slot in each])[1])
    for method, own in readers.items():
        own.say_what_was_done()
        sets.readings.update({(method, name): reading for name, reading in own.readings().items()})
    return sets


def _number_words(sets: SampleSets, classes: Sequence[str]) -> None:
    """In sorted order, unless the classes are given. The tests may lack some of the calibration samples' words."""
    words: dict[str, str] = {}
    for samples in dict.fromkeys([sets.calibration, sets.tests]):
        own = labels.words_in(samples)
        if own:
            words = {word.casefold(): word for word in sorted(own)} | words
            labels.number_words(samples, classes or sorted(words.values()))


def _reader(model: Model, method: str, slots: Sequence[Slot]) -> Reader:
    if model.has_real_examples:
        slots = [replace(slot, example=x) for slot, x in zip(slots, model.examples[method].tensors, strict=True)]
    return Reader(slots, model.remarks, model.folder, model.preprocess)

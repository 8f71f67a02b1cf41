"""Makes the cases of the C's self-test from the program alone, so that no sample of the user's goes into firmware.

Noise of the wrong strength saturates a network, and then damage to it changes no output. So noises of many strengths
are run on the host, and those are kept that take each branch and give outputs that the others do not.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from armc import native
from armc.core.errors import ArmcError
from armc.facts.report import MethodReport, Port, Report
from armc.firmware import project
from armc.firmware.self_test import Case
from armc.report.reading import schedules_in
from armc.runtime.delegates import runner_for
from armc.runtime.machine import load_methods
from armc.schedule import Schedule, Tensor

_PERIOD = 251  # elements of a pattern. A prime, so that it lines up with no row and no channel
_SPREADS = (1, 1 / 2, 1 / 4, 1 / 16)  # as shares of the input's range
_RUN_LENGTHS = (1, 4, 16)  # of equal neighbours, since pictures and sounds are smoother than white noise
_KEPT_CALLS = 4  # of each method, and more if it takes more to reach every branch
_MOST_TRIALS = 32  # of each method
_CYCLES_OF_TRIALS = 8_000_000  # an NPU's, for which the host takes a few seconds
_INSTRUCTIONS_PER_CYCLE = 32
_MOST_FAILURES = 4  # each may be a loop that ran to its limit


@dataclass(frozen=True)
class _Call:
    method: Schedule
    patterns: list[np.ndarray]


@dataclass(frozen=True, eq=False)
class _Trial:
    case: Case
    branches: set[tuple[str, int]]  # that it took


def firmware_files(
    data: bytes, report: Report, folder: Path, name: str, section: str | None, note: Callable[[str], None]
) -> dict[Path, bytes]:
    """The files of --firmware. A program with no C form is refused before it is run."""
    return project.files_of(data, report, folder, name, section, lambda: self_test_cases(data, report, note), note)


def self_test_cases(data: bytes, report: Report, note: Callable[[str], None]) -> list[Case]:
    by_name = {method.name: method for method in schedules_in(data)}
    methods = [by_name[facts.name] for facts in report.methods]
    with native.helpers():
        trials = _run(methods, _calls(methods, report.methods))
    if any(method.state for method in methods):
        kept = _long_enough_start(trials, _KEPT_CALLS * len(methods))
    else:
        kept = [trial for method in methods for trial in _most_telling(_of(method, trials))]
    for method in methods:
        _note_gaps(method, _of(method, kept), note)
    return [trial.case for trial in kept]


def _calls(methods: Sequence[Schedule], facts: Sequence[MethodReport]) -> list[_Call]:
    """Methods take turns. Each is called twice in a row, since only a second call shows that the state was kept."""
    cycles = sum((each.npu_cycles or 0) + (each.cpu_instructions or 0) // _INSTRUCTIONS_PER_CYCLE for each in facts)
    count = min(max(_CYCLES_OF_TRIALS // max(cycles, 1), _KEPT_CALLS), _MOST_TRIALS)
    random = np.random.default_rng(0)
    calls = []
    for turn in range(count // 2):
        for method, known in zip(methods, facts, strict=True):
            for number in (2 * turn, 2 * turn + 1):
                inputs = zip(known.inputs, method.inputs, strict=True)
                calls.append(_Call(method, [_pattern(port, tensor, number, random) for port, tensor in inputs]))
    return calls


def _pattern(port: Port, tensor: Tensor, number: int, random: np.random.Generator) -> np.ndarray:
    dtype, size = np.dtype(tensor.dtype), min(math.prod(tensor.shape), _PERIOD)
    low, high = _range_of(port, dtype)
    reach = _SPREADS[number % len(_SPREADS)] * (high - low) / 2
    is_centred = number // len(_SPREADS) % 2 == 0
    centre = np.clip(port.zero_point or 0, low + reach, high - reach) if is_centred else random.uniform(low, high)
    values = random.uniform(max(centre - reach, low), min(centre + reach, high), size)
    if size == _PERIOD:
        values = values.repeat(_RUN_LENGTHS[number % len(_RUN_LENGTHS)])[:size]
    return (values if dtype.kind == "f" else values.round()).astype(dtype)


def _range_of(port: Port, dtype: np.dtype) -> tuple[float, float]:
    if port.range and port.range[0] < port.range[1]:
        return port.range[0], port.range[1]
    if port.range:  # it was calibrated on one value, so its scale spans that and zero
        zero = port.zero_point or 0
        return min(port.range[0], zero), max(port.range[0], zero)
    if port.scale:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (-1, 1) if dtype.kind == "f" else (0, 1)  # a whole number may be an index


def _run(methods: Sequence[Schedule], calls: list[_Call]) -> list[_Trial]:
    """A call that fails is left out. It may have spoilt the state, so those before it are then run again."""
    runner_of = functools.cache(lambda delegate: runner_for(delegate, lambda _: b""))
    for _ in range(_MOST_FAILURES):
        executors, trials = load_methods(methods, runner_of), list[_Trial]()
        for call in calls:
            method, executor = call.method, executors[call.method.name]
            try:
                outputs = executor([_filled(*pair) for pair in zip(method.inputs, call.patterns, strict=True)])
            except ArmcError:
                break
            stored = [_as_stored(*pair) for pair in zip(method.outputs, outputs, strict=True)]
            taken = {(method.name, index) for index, is_taken in enumerate(executor.arms_taken) if is_taken}
            trials.append(_Trial(Case(method.name, call.patterns, stored), taken))
        if len(trials) == len(calls):
            break
        del calls[len(trials)]
    return trials


def _filled(tensor: Tensor, pattern: np.ndarray) -> torch.Tensor:
    order = tensor.dim_order or tuple(range(len(tensor.shape)))
    stored = np.resize(pattern, [tensor.shape[axis] for axis in order])
    return torch.from_numpy(stored.transpose([order.index(axis) for axis in range(len(order))]))


def _as_stored(tensor: Tensor, values: torch.Tensor) -> np.ndarray:
    return values.numpy().transpose(tensor.dim_order or range(len(tensor.shape))).ravel()


def _of(method: Schedule, trials: Sequence[_Trial]) -> list[_Trial]:
    return [trial for trial in trials if trial.case.method == method.name]


def _branches(trials: Sequence[_Trial]) -> set[tuple[str, int]]:
    return {branch for trial in trials for branch in trial.branches}


def _long_enough_start(trials: list[_Trial], count: int) -> list[_Trial]:
    """With state, each call builds on all those before it."""
    while _branches(trials[:count]) != _branches(trials):
        count += 1
    return trials[:count]


def _most_telling(trials: list[_Trial]) -> list[_Trial]:
    """A value that many trials share is saturated, so a trial counts by the values that are its own."""

    def rarity(trial: _Trial) -> float:
        total = 0.0
        for index, values in enumerate(trial.case.outputs):
            sharers = sum(other.case.outputs[index] == values for other in trials)
            total += float(np.sum(1 / np.maximum(sharers, 1))) / max(values.size, 1)
        return total

    ranked = sorted(trials, key=rarity, reverse=True)
    kept = ranked[:_KEPT_CALLS]
    for trial in ranked:
        if not trial.branches <= _branches(kept):
            kept.append(trial)
    return kept


def _note_gaps(method: Schedule, kept: Sequence[_Trial], note: Callable[[str], None]) -> None:
    results = {b"".join(values.tobytes() for values in trial.case.outputs) for trial in kept}
    missed = len(method.branches) - len(_branches(kept))
    if not kept:
        note(f"the self-test does not call {method.name}, which failed on the inputs that armc made")
    elif missed:
        note(f"the self-test misses {missed} of the {len(method.branches)} branches of {method.name}")
    elif method.inputs and method.outputs and len(results) == 1:
        note(f"the self-test shows little of {method.name}: all the inputs that armc made give the same outputs")

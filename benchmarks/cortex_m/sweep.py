"""Compares the real kernels with their Python references, on random calls."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from armc.kernels import Call, call_of
from armc.pte import writer
from armc.runtime.executor import Executor
from armc.schedule import Schedule, Storage, Tensor, aligned
from benchmarks.cortex_m.board import Board, BoardError
from benchmarks.cortex_m.layers import random_calls

_LEAST_SHAPES, _MOST_SHAPES = 500, 1000  # of each kernel, on each core
_CALLS_IN_A_RUN, _GUARD_BYTES, _MOST_LAYERS = 50, 256, 40_000


def _described(call: Call) -> str:
    def shown(arg: object) -> object:
        return list(map(shown, arg)) if isinstance(arg, list) else arg.shape if isinstance(arg, Tensor) else arg

    return f"{call.kernel} {shown(call.args[:-1])}"


def _geometry(call: Call) -> str:
    """Calls that differ only in their scales are one shape."""
    windows = [arg for arg in call.args if isinstance(arg, list) and len(arg) > 1 and isinstance(arg[0], int)]
    return f"{[(x.dtype, x.shape) for x in call.tensors]} {windows}"


def _distinct_calls(board: Board) -> dict[str, list[Call]]:
    found = defaultdict(dict)
    for call in random_calls(board.core, _MOST_LAYERS):
        if len(found[call.kernel]) < _MOST_SHAPES:
            found[call.kernel].setdefault(_geometry(call), call)
        elif min(map(len, found.values())) >= _LEAST_SHAPES:
            break
    return {kernel: list(shapes.values()) for kernel, shapes in sorted(found.items())}


def _apart(calls: Sequence[Call]) -> Schedule:
    """Each tensor gets bytes of its own, with a guard behind them. The whole arena is the input and the output."""
    size = _GUARD_BYTES

    def moved(arg: object, places: dict[Storage, Storage]) -> object:
        nonlocal size
        if isinstance(arg, list):
            return [moved(each, places) for each in arg]
        if not isinstance(arg, Tensor) or not arg.storage.arena:
            return arg
        if arg.storage not in places:
            places[arg.storage] = Storage(arena=1, offset=size)
            size += aligned(arg.nbytes) + _GUARD_BYTES
        return replace(arg, storage=places[arg.storage])

    calls = [call_of(call.kernel, moved(call.args, {})) for call in calls]
    arena = Tensor("int8", (size,))
    return Schedule("forward", [arena], [arena], calls, [0, size])


def _view(arena: np.ndarray, x: Tensor) -> np.ndarray:
    return arena[x.storage.offset : x.storage.offset + x.nbytes].view(x.dtype)


def _steps_off(board: Board, calls: Sequence[Call]) -> Iterator[float]:
    """For each call, the most by which a result differs. It is infinite if the call fails or writes elsewhere."""
    method, rng = _apart(calls), np.random.default_rng(0)
    before = rng.integers(-128, 128, method.arenas[1], np.int8)
    for call in method.steps:
        if (x := call.tensors[0]).dtype == "float32":  # a third of them saturate
            _view(before, x)[:] = rng.uniform(-1.5, 1.5, math.prod(x.shape)) * call.args[4] * call.args[1]
    expected = Executor(method, None)([torch.from_numpy(before)])[0].numpy()
    try:
        actual = np.frombuffer(board.outputs(writer.write([method]), before.tobytes()), np.int8).copy()
    except BoardError:
        actual = ~expected
    differences = []
    for call in method.steps:
        result = call.tensors[-1]
        step = call.args[1] if result.dtype == "float32" else 1
        differences.append(np.abs(_view(actual, result).astype(float) - _view(expected, result)).max() / step)
        for written in (result, *(x for x in call.tensors if x.dtype == "uint8" and x.storage.arena)):
            _view(actual, written)[:] = _view(expected, written)
    if np.array_equal(actual, expected):
        yield from differences
    elif len(calls) == 1:
        yield math.inf
    else:
        for call in calls:
            yield from _steps_off(board, [call])


def sweep(board: Board) -> int:
    """The number of calls that are more than one step off."""
    faults = 0
    for kernel, calls in _distinct_calls(board).items():
        assert len(calls) >= _LEAST_SHAPES, f"too few shapes of {kernel} were drawn"
        tally = Counter()
        for start in range(0, len(calls), _CALLS_IN_A_RUN):
            run = calls[start : start + _CALLS_IN_A_RUN]
            for call, steps in zip(run, _steps_off(board, run), strict=True):
                tally["exact" if not steps else "within a step" if steps <= 1 else "wrong"] += 1
                if not steps <= 1:
                    print(f"  {steps:g} steps off: {_described(call)}")
        faults += tally["wrong"]
        print(f"{board.core.name:14}{kernel:48}", ", ".join(f"{n} {name}" for name, n in tally.items()), flush=True)
    return faults

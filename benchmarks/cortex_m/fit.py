"""Fits the costs of the kernels' loops to QEMU's counts, and checks the estimate on whole programs."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

import armc
from armc.kernels import Call
from armc.kernels.loops import COSTS_FILE
from armc.pte import arenas, reader, writer
from armc.schedule import Schedule, Tensor
from benchmarks.cortex_m.board import Board
from benchmarks.cortex_m.layers import random_calls

_CALLS_FOR_EACH_LOOP, _LEAST_CALLS, _LAYERS = 8, 60, 12000
_HELD_OUT = 5  # one call in so many only checks the fit


def _sample(method: Schedule) -> bytes:
    """Values within each input's range: without an FPU, the work of quantizing depends on them."""
    rng = np.random.default_rng(0)

    def values(x: Tensor) -> np.ndarray:
        steps = rng.normal(0, 40, math.prod(x.shape)).clip(-127, 127)
        readers = (call for call in method.steps if call.tensors[0].storage is x.storage)
        return steps * next(readers).args[1] if x.dtype == "float32" else steps

    return b"".join(values(x).astype(x.dtype).tobytes() for x in method.inputs)


def _count(board: Board, call: Call) -> int:
    inputs = [x for x in dict.fromkeys(call.reads) if not x.is_constant]
    method = Schedule("forward", inputs, call.writes[-1:], [call])
    arenas.plan(method)
    return board.instructions(writer.write([method]), _sample(method))


def _costs(board: Board) -> dict[str, list[float]]:
    """For each path, the costs with the least relative error, none of them negative."""
    core, shares = board.core, defaultdict(list)
    for call in random_calls(core, _LAYERS):
        path, turns = call.loops(core.family)
        if len(shares[path]) < max(_CALLS_FOR_EACH_LOOP * len(turns), _LEAST_CALLS):
            shares[path].append(np.array(turns) / _count(board, call))
    costs = {}
    for path, rows in sorted(shares.items()):
        fitted = np.delete(rows, np.s_[::_HELD_OUT], axis=0)
        costs[path] = [round(cost, 2) for cost in nnls(fitted, np.ones(len(fitted)), maxiter=10000)[0]]
        errors = np.abs(np.array(rows[::_HELD_OUT]) @ costs[path] - 1)
        print(f"{core.name:14}{path:24}{len(rows):4} calls, off by {errors.mean():5.1%}, at most {errors.max():5.1%}")
    return costs


def fit(boards: Sequence[Board]) -> None:
    families = []
    for board in boards:
        paths = [f'  "{path}": {json.dumps(costs)}' for path, costs in _costs(board).items()]
        families.append(f' "{board.core.family}": {{\n' + ",\n".join(paths) + "\n }")
    COSTS_FILE.write_text("{\n" + ",\n".join(families) + "\n}\n")


def check(boards: Sequence[Board], program: Path) -> None:
    report, data = armc.read_report(program), program.read_bytes()
    (board,) = (each for each in boards if each.core.family == report.core_family)
    estimate, count = report.main.pte_instructions, board.instructions(data, _sample(reader.read(data)[0]))
    print(f"{program.name:32}{count:12,} counted,{estimate:12,} estimated: {estimate / count - 1:+.1%}")

"""Each kernel's reference on the host, which its C must equal, against ExecuTorch's own reference."""

from collections import Counter

import numpy as np
import pytest
import torch

from armc.kernels import KERNELS, Kernel, Portable
from armc.pte import arenas
from armc.runtime.executor import Executor
from armc.schedule import Schedule
from armc.targets import find_core
from benchmarks.cortex_m.layers import random_calls

# ExecuTorch's references for these work in float, and round otherwise than its kernels on a core.
IN_FLOAT = ("avg_pool", "quantized_div", "softmax")


def results_of(call, operands, arrays):
    schedule = Schedule("forward", operands, call.writes[-1:], [call])
    arenas.plan(schedule)
    return Executor(schedule, None)([torch.from_numpy(x) for x in arrays])[0].numpy().astype(float)


@pytest.mark.parametrize("core", ["cortex-m0plus", "cortex-m55"])
def test_random_calls_give_executorchs_results(core):
    chance, seen = np.random.default_rng(0), Counter()
    every_kernel = {name for name in KERNELS if name.startswith("cortex_m::")}
    for call in random_calls(find_core(core), 1000):
        if seen.keys() == every_kernel:
            break
        if not isinstance(call, Kernel) or seen[call.kernel] >= 10:
            continue
        operands = [x for x in dict.fromkeys(call.reads) if not x.is_constant]
        arrays = [chance.uniform(-128, 128, x.shape).astype(x.dtype) for x in operands]
        if "quantized_div" in call.kernel:
            arrays[1][arrays[1] == call.y_zero_point] ^= 1
        ours, theirs = (results_of(each, operands, arrays) for each in (call, Portable(call.kernel, call.args)))
        steps = 1 if any(name in call.kernel for name in IN_FLOAT) else 0
        assert np.abs(ours - theirs).max() <= steps, call
        seen[call.kernel] += 1
    assert seen.keys() == every_kernel

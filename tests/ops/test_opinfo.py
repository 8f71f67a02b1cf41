import random

import pytest

from armc.ops.registry import CONVERSIONS
from tests.ops.opinfo import ROWS, samples
from tests.steps import outcome
from tests.support import NPUS

CPU, NPU, REFUSED = "on the CPU", "delegated", "refused"
# What becomes of the seeded sample on the U55 and the U85, where both do not take it whole.
NOT_DELEGATED = {
    "index_put-float32": [REFUSED, REFUSED],
    "F.max_pool1d-float32": [CPU, CPU],
    "F.adaptive_max_pool2d-float32": [CPU, CPU],
    "F.scaled_dot_product_attention-float32": [REFUSED, REFUSED],
    "addcdiv-float32": [REFUSED, REFUSED],
    "msort-float32": [CPU, CPU],
    "kthvalue-float32": [CPU, CPU],
    "sort-int64": [CPU, CPU],
    "div-int64": [CPU, NPU],
    "floor_divide-int64": [CPU, NPU],
    "remainder-int64": [CPU, NPU],
    "fmod-int64": [CPU, NPU],
    "bitwise_and-int64": [CPU, NPU],
    "bitwise_or-int64": [CPU, NPU],
    "bitwise_xor-int64": [CPU, NPU],
    "gather-int64": [CPU, NPU],
}


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_a_seeded_sample_is_right_and_runs_where_it_did(row):
    module, inputs = random.Random(str(row)).choice(samples(row))
    outcomes = [outcome(module, inputs, target, row.steps) for target in NPUS]
    assert outcomes == NOT_DELEGATED.get(str(row), [NPU, NPU])


def test_every_listed_operator_exists():
    import torch
    import torch.ao.quantization.fx._decomposed

    assert [
        name
        for name in CONVERSIONS
        if not hasattr(torch.ops.aten, name) and not hasattr(torch.ops.quantized_decomposed, name)
    ] == []

import random

import pytest

from armc.ops.registry import CONVERSIONS
from tests.ops.opinfo import ROWS, samples
from tests.steps import outcome
from tests.support import NPUS


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_a_seeded_sample_is_right_or_refused(row):
    module, inputs = random.Random(str(row)).choice(samples(row))
    outcomes = [outcome(module, inputs, target, row.steps) for target in NPUS]
    assert outcomes != ["delegated", "on the CPU"], "the U85 does all that the U55 does"


def test_every_listed_operator_exists():
    import torch
    import torch.ao.quantization.fx._decomposed

    assert [
        name
        for name in CONVERSIONS
        if not hasattr(torch.ops.aten, name) and not hasattr(torch.ops.quantized_decomposed, name)
    ] == []

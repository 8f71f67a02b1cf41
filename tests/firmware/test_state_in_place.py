"""The C updates a state in its own bytes where it can, and gives the host's values either way."""

import numpy as np
import pytest
import torch
from torch import nn

import armc
from tests.firmware.toolchains import Host, written

ROWS, DEPTH = 64, 32


class Kept(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.layer = step, nn.Linear(DEPTH, DEPTH)
        self.register_buffer("rows", torch.zeros(1, ROWS, DEPTH))
        self.register_buffer("other", torch.zeros(1, ROWS, DEPTH))

    def forward(self, x, at):
        return self.step(self, self.layer(x), at)


def ring(model, row, at):
    old = model.rows.index_select(1, at)
    model.rows.index_copy_(1, at, row)
    return old + row


def shift(model, row, _):
    model.rows.copy_(torch.cat([model.rows[:, 1:], row], 1))
    return model.rows[:, 0] + model.rows[:, -2]


def decay(model, row, _):
    model.rows.copy_(model.rows.tanh())
    model.other.copy_(model.other + row)
    return model.other[:, 0]


def old_value_is_read_last(model, row, at):
    new = model.rows.index_copy(1, at, row)
    result = (new * model.rows).sum(1) + new[:, 1]
    model.rows.copy_(new)
    return result


def swapped(model, row, _):
    rows, other = model.other + row, torch.cat([model.rows[:, 1:], row], 1)
    result = model.rows[:, -1] + model.other[:, 0]
    model.rows.copy_(rows)
    model.other.copy_(other)
    return result


def shifted_the_other_way(model, row, _):
    model.rows.copy_(torch.cat([row, model.rows[:, :-1]], 1))
    return model.rows[:, 2]


@pytest.mark.parametrize(
    ("step", "is_in_place"),
    [
        (ring, True),
        (shift, True),
        *((x, False) for x in (decay, old_value_is_read_last, swapped, shifted_the_other_way)),
    ],
)
def test_the_c_gives_the_hosts_bytes_call_after_call(step, is_in_place, tmp_path):
    torch.manual_seed(0)
    calls = [(torch.randn(1, 1, DEPTH), torch.tensor([n % 3])) for n in range(8)]
    program = armc.compile(Kept(step), calls[0], "cortex-m4", calibration_sequences=[calls], verify=False)
    host, loaded = Host(written(program, tmp_path), program.data), armc.load(program)
    for inputs in calls:
        np.testing.assert_equal(host(inputs), [x.numpy() for x in loaded.run("forward", *inputs)])
    if is_in_place:
        (arena,) = (use.bytes for use in program.report.firmware.uses if use.name == "arena")
        assert program.report.main.fully_delegated and arena < ROWS * DEPTH / 4

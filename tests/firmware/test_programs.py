"""The C for programs with several methods, and with branches."""

import re

import numpy as np
import pytest
import torch

import armc
from tests.firmware.toolchains import Host, written
from tests.pipeline import test_flow, test_methods
from tests.support import U55, Function

M0 = "cortex-m0plus"


@pytest.mark.parametrize("target", [U55, M0])
def test_methods_share_their_state(target, tmp_path):
    program = test_methods.compiled(target)[1]
    host, loaded = Host(written(program, tmp_path), program.data), armc.load(program)
    names = [method.name for method in program.report.methods]
    assert list(host.pointers)[: len(names)] == [f"model_{name}" for name in names]
    assert host.pointers["model_step"] == (["model_step_input_x"], ["model_step_output_0"])
    for start_again in (lambda: 0, host.library.model_self_test):
        assert start_again() == 0
        loaded.reset()
        for name, inputs in [("peek", ()), *test_methods.calls()]:
            np.testing.assert_equal(host(inputs, names.index(name)), [x.numpy() for x in loaded.run(name, *inputs)])


@pytest.mark.parametrize("target", [U55, M0])
@pytest.mark.parametrize(("kind", "samples"), [(test_flow.Wake, test_flow.pictures), (test_flow.Steps, test_flow.rows)])
def test_each_branch_and_each_trip_of_a_loop_gives_the_hosts_bytes(kind, samples, target, tmp_path):
    program = test_flow.built(kind, target).program
    host, loaded = Host(written(program, tmp_path), program.data), armc.load(program)
    for inputs in samples(5):
        np.testing.assert_equal(host(inputs), [x.numpy() for x in loaded.run("forward", *inputs)])


def test_a_loop_that_does_not_end_is_an_error_and_the_next_call_is_sound(tmp_path):
    def halve(x):
        return torch.while_loop(lambda x: x[0] > 1, lambda x: (x // 2 + x[1:] // 2 + x[1:] % 2,), (x,))[0]

    ends, endless = torch.tensor([40, 0], dtype=torch.int32), torch.tensor([40, 9], dtype=torch.int32)
    program = armc.compile(Function(halve), (ends,), M0)
    source = written(program, tmp_path)
    host = Host(source, program.data)
    error = re.search(r"MODEL_ERROR_LOOP = (\d+)", source.with_suffix(".h").read_text())[1]
    assert host.status([endless]) == int(error)
    assert host([ends])[0].tolist() == [1, 0]

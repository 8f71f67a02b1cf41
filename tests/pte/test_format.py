"""The writer and the reader, each against ExecuTorch's own."""

import itertools
import random
import zlib

import numpy as np
import pytest
import torch
from torch import nn

import armc
from armc.facts import record
from armc.pte import arenas, reader, writer
from armc.report.page import html_page
from armc.report.reading import report_of
from armc.runtime.executor import Executor
from armc.schedule import Schedule, Tensor
from tests.pipeline.test_state import Ring, write
from tests.support import U55, Function, executor_of


@pytest.fixture(scope="module")
def program():
    torch.manual_seed(0)
    model = Function(lambda ring, x, at: ring(x, at).topk(3).values.cumsum(-1).atan2(torch.ones(3)), Ring())
    return armc.compile(model, write(), U55, calibration=[write() for _ in range(8)], explain_error=True)


def _agree(data):
    from executorch.exir import schema
    from executorch.exir._serialize._program import deserialize_pte_binary

    plans = deserialize_pte_binary(data).program.execution_plan
    for plan, method in zip(plans, reader.read(data), strict=True):
        assert (plan.name, plan.non_const_buffer_sizes, len(plan.delegates)) == (
            method.name,
            method.arenas,
            len(method.delegates),
        )
        for theirs, ours in zip((each.instr_args for each in plan.chains[0].instructions), method.steps, strict=True):
            if isinstance(theirs, schema.KernelCall):
                operator = plan.operators[theirs.op_index]
                assert ours.kernel == f"{operator.name}.{operator.overload}".rstrip(".")
            args = ours.args if isinstance(theirs, schema.KernelCall) else ours.tensors
            for value, own in zip((plan.values[at].val for at in theirs.args), args, strict=True):
                assert isinstance(value, schema.Tensor) == isinstance(own, Tensor)
                if isinstance(own, Tensor):
                    offset = value.allocation_info.memory_offset if value.allocation_info else 0
                    assert (tuple(value.sizes), offset) == (own.shape, own.storage.offset)


def test_executorch_reads_what_armc_writes(program):
    _agree(program.data)


def test_the_size_of_a_file_is_known_without_writing_it(program):
    schedules = reader.read(program.data)
    for count in range(1, len(schedules) + 1):
        for part in (schedules[:count], schedules[-count:]):
            assert writer.size_of(part) == len(writer.write(part))


def test_armc_reads_and_runs_what_executorch_writes():
    from executorch.exir import to_edge

    model, x = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2)), torch.randn(1, 2, 4, 4)
    data = to_edge(torch.export.export(model, (x,))).to_executorch().buffer
    _agree(data)
    method = report_of(data).main
    assert not method.fully_delegated and method.cpu_operators["aten::convolution"] == 1
    assert (method.undelegated_operators, method.accuracy, method.npu_cycles) == (None, None, None)
    torch.testing.assert_close(Executor(reader.read(data)[0], pytest.fail)([x])[0], model(x).detach())


def test_executorch_reads_the_bundle_whose_outputs_are_those_of_verification(program):
    from executorch.devtools.bundled_program.serialize import deserialize_from_flatbuffer_to_bundled_program

    data = program.bundle()
    bundle, run = deserialize_from_flatbuffer_to_bundled_program(data), executor_of(program)
    assert bytes(bundle.program) == program.data and data.index(program.data) % 16 == 0
    (suite,) = bundle.method_test_suites
    assert len(suite.test_cases) == 4 and program.test_vectors.tolerance > 0
    for case in suite.test_cases:
        x, at, y = (
            np.frombuffer(bytes(each.val.data), kind).copy()
            for each, kind in zip([*case.inputs, *case.expected_outputs], "fqf", strict=True)
        )
        assert np.array_equal(run([torch.from_numpy(x), torch.from_numpy(at)])[0].flatten(), y)
    assert report_of(data).main == report_of(program.data).main


def test_any_damage_gives_one_line_or_a_report(program):
    rng, errors = random.Random(0), 0
    for trial in range(3000):
        data = bytearray(program.data)
        if trial % 4 == 0:
            del data[rng.randrange(len(data)) :]
        for _ in range(rng.choice([1, 1, 4, 30]) * bool(trial % 4)):
            at = rng.randrange(len(data) - 4)
            data[at : at + 4] = rng.choice(
                [
                    b"\xff\xff\xff\x7f",
                    b"\xff" * 4,
                    bytes(4),
                    rng.randbytes(4),
                    bytes([data[at] ^ 1]) + data[at + 1 : at + 4],
                ]
            )
        try:
            report = report_of(bytes(data))
            assert trial % 4, "a truncated file was taken for whole"
            assert report.to_json() and html_page(report, "")
        except armc.ArmcError as error:
            errors += 1
            assert "\n" not in str(error)
    assert errors > 1500


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" " * (record.MAX_BYTES + 1), "over the limit"),
        (b"[" * 100_000, "cannot be read"),
        (b'{"version": 99}', "a later armc"),
        (b'{"version": 1}', "cannot be read"),
    ],
    ids=["bomb", "deep", "later", "incomplete"],
)
def test_a_bad_record_is_refused(program, content, message):
    data = writer.write([reader.read(program.data)[0], Schedule.constant(record.METHOD, zlib.compress(content))])
    with pytest.raises(armc.ArmcError, match=message):
        report_of(data)


def test_tensors_that_are_live_together_never_overlap(monkeypatch):
    def branches(x):
        early, other = x.topk(8).values, x.atan2(x + 1)
        return (other.topk(8).values.atan2(other) + 1).topk(8).values.atan2(early), early

    planned, original = [], arenas.plan  # a reader cannot tell two tensors at one address from two views of one
    monkeypatch.setattr(arenas, "plan", lambda method: planned.append(method) or original(method))
    armc.compile(Function(branches), torch.rand(8, 8), U55, verify=False)
    (method,) = planned
    uses = [method.inputs, *(each.tensors for each in method.steps), method.outputs]
    lives = {}
    for time, tensors in enumerate(uses):
        for x in (x for x in tensors if x.storage.arena):
            first, _, size = lives.get(x.storage, (time, time, 0))
            lives[x.storage] = first, time, max(size, x.nbytes)
    pairs = list(itertools.combinations(lives.items(), 2))
    together = [(a, b) for a, b in pairs if a[1][0] <= b[1][1] and b[1][0] <= a[1][1]]
    for (a, (*_, a_size)), (b, (*_, b_size)) in together:
        assert a.offset + a_size <= b.offset or b.offset + b_size <= a.offset
    assert len(together) < len(pairs) and method.arenas[1] < sum(size for *_, size in lives.values())

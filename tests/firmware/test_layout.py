"""Random programs, played out byte by byte in the arena that the layout gives them."""

import random
from dataclasses import dataclass

import numpy as np
import pytest

from armc.c_writer.layout import lay_out
from armc.c_writer.npu_jobs import job_of
from armc.kernels.call import Overlap
from armc.kernels.portable import Portable
from armc.pte import arenas, ethos_u, reader, writer
from armc.schedule import Delegate, DelegateCall, Jump, Schedule, Storage, Tensor, aligned


@dataclass(eq=False)
class Overwriting(Portable):
    lead: int

    def overlaps(self):
        return [Overlap(self.writes[0], self.reads[0], self.lead)]


def npu_job(rng, reads, writes):
    sides, scratch = [], 0
    for tensors in (reads, writes):
        ports, at = [None] * len(tensors), 0
        for index in rng.sample(range(len(tensors)), len(tensors)):
            at += 16 * rng.choice([0, 0, 1, 9])
            ports[index] = [tensors[index].nbytes, *[1] * 6, at, 1]
            at = aligned(at + tensors[index].nbytes)
        sides.append(ports)
        scratch = max(scratch, at)
    blob = ethos_u.pack(b"", b"", scratch + rng.choice([0, 100]), *sides)
    return DelegateCall(Delegate("EthosUBackend", blob, {}), reads, writes)


def random_program(rng, kinds=("kernel", "overwriting", "npu")):
    """The schedule, and its steps in the order in which they run."""

    def fresh(count):
        return [Tensor("int8", (rng.choice([4, 16, 40, 64, 200]),)) for _ in range(count)]

    known = fresh(rng.randint(1, 3))
    schedule = Schedule("forward", list(known))
    for _ in range(rng.randint(1, 8)):
        kind = rng.choice(kinds)
        reads = [rng.choice(known[-4:]) for _ in range(rng.randint(1, 3))]
        reads = [x.view((1, *x.shape)) if rng.random() < 0.3 else x for x in reads]
        writes = fresh(1 if kind == "overwriting" else rng.randint(1, 2))
        if kind == "npu":
            schedule.steps.append(npu_job(rng, reads, writes))
        elif kind == "overwriting":
            schedule.steps.append(Overwriting("kernel", [*reads, writes], rng.choice([0, 5, 32])))
        else:
            schedule.steps.append(Portable("kernel", [*reads, writes]))
        known += writes
    schedule.outputs = rng.sample(known, 2)
    path = list(schedule.steps)
    if rng.random() < 0.5:  # some steps run twice
        top, end = sorted(rng.sample(range(len(path) + 1), 2))
        schedule.steps.insert(end, Jump(Tensor("bool", (), Storage(b"\0")), top))
        path[end:end] = path[top:end]
    return schedule, path


@pytest.mark.parametrize("seed", range(3))
def test_no_value_is_overwritten_before_its_last_use(seed):
    rng = random.Random(seed)
    for _ in range(150):
        play(*random_program(rng))


def play(schedule, path):
    layout = lay_out([schedule], {})
    arena, numbers = np.zeros(layout.size, int), {storage: 1000 * n for n, storage in enumerate(layout.offsets, 1)}

    def place(tensor, at=None):
        at = layout.offsets[tensor.storage] if at is None else at
        assert at % 16 == 0 and at + tensor.nbytes <= layout.size
        return arena[at : at + tensor.nbytes]

    def content(tensor):
        return numbers[tensor.storage] + np.arange(tensor.nbytes)

    def holds(tensor, at=None):
        return np.array_equal(place(tensor, at), content(tensor))

    for tensor in schedule.inputs:
        place(tensor)[:] = content(tensor)
    for step in path:
        assert all(map(holds, step.reads))
        if isinstance(step, DelegateCall):
            job = job_of(step)
            for tensor, port in zip(step.inputs, job.inputs, strict=True):
                place(tensor, port)[:] = place(tensor).copy()
            assert all(map(holds, step.inputs, job.inputs))
            arena[: job.scratch_bytes] = -1
            for tensor, port in zip(step.outputs, job.outputs, strict=True):
                place(tensor, port)[:] = content(tensor)
            for tensor, port in zip(step.outputs, job.outputs, strict=True):
                place(tensor)[:] = place(tensor, port).copy()
            continue
        for tensor in step.writes:
            place(tensor)[:] = content(tensor)
        for at, tensor in enumerate(step.reads):
            if not holds(tensor):
                assert at == 0 and layout.offsets[step.writes[0].storage] + step.lead <= layout.offsets[tensor.storage]
    assert all(map(holds, schedule.outputs))


def test_the_importer_finds_the_buffers_that_the_compiler_had():
    def buffers(schedule):
        numbers = {}
        tensors = [*schedule.inputs, *(x for step in schedule.steps for x in step.tensors), *schedule.outputs]
        return [numbers.setdefault(x.storage, len(numbers)) for x in tensors]

    rng = random.Random(0)
    for _ in range(100):
        schedule, _ = random_program(rng, ("kernel", "npu"))
        arenas.plan(schedule)
        assert buffers(reader.read(writer.write([schedule]))[0]) == buffers(schedule)


def test_a_chain_that_overwrites_its_inputs_needs_little_more_than_its_widest_tensor():
    """As in a MobileNet: the third layer doubles its input, so that has to lie in the upper half of its output."""
    tensors = [Tensor("int8", (size,)) for size in (27648, 18432, 18432, 36864, 9216, 18432)]
    leads = [800, 400, 18448, 800, 9232]
    steps = [Overwriting("layer", [x, out], lead) for x, out, lead in zip(tensors, tensors[1:], leads, strict=False)]
    assert lay_out([Schedule("forward", tensors[:1], tensors[-1:], steps)], {}).size < 38_000


def test_filling_an_input_spares_an_output_that_may_be_fed_back():
    x, h, gates, new_h = (Tensor("int8", (size,)) for size in (32, 64, 192, 64))
    steps = [Portable("layer", [x, h, gates]), Portable("layer", [gates, new_h])]
    offsets = lay_out([Schedule("forward", [x, h], [new_h], steps)], {}).offsets
    for tensor in (x, h):
        low, high = sorted((tensor, new_h), key=lambda each: offsets[each.storage])
        assert offsets[low.storage] + low.nbytes <= offsets[high.storage]

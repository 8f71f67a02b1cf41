"""Random programs, played out byte by byte in the arena that the layout gives them."""

import random

import numpy as np
import pytest

from armc.firmware import jumps
from armc.firmware.layout import lay_out
from armc.firmware.lives import Step
from armc.pte import memory
from armc.pte.program import Delegate, Instruction, Method, Storage, Tensor, aligned


def random_ports(rng, tensors):
    offsets, at = {}, 0
    for index in rng.sample(range(len(tensors)), len(tensors)):
        offsets[index] = at + 16 * rng.choice([0, 0, 1, 9])
        at = aligned(offsets[index] + tensors[index].nbytes)
    return [offsets[index] for index in range(len(tensors))], at


def random_program(rng):
    def fresh(count):
        return [Tensor("int8", (rng.choice([4, 16, 40, 64, 200]),)) for _ in range(count)]

    known, steps = fresh(rng.randint(1, 3)), []
    method = Method("forward", list(known))
    for _ in range(rng.randint(1, 8)):
        kind = rng.choice(["kernel", "conversion", "npu"])
        reads = [rng.choice(known[-4:]) for _ in range(1 if kind == "conversion" else rng.randint(1, 3))]
        reads = [x.view((1, *x.shape)) if rng.random() < 0.3 else x for x in reads]
        step = Step(reads, fresh(1 if kind == "conversion" else rng.randint(1, 2)), is_conversion=kind == "conversion")
        if kind == "npu":
            (inputs, top), (outputs, other_top) = random_ports(rng, reads), random_ports(rng, step.writes)
            step.ports, step.scratch = inputs + outputs, max(top, other_top) + rng.choice([0, 100])
        delegate = Delegate("EthosUBackend", b"", {}) if kind == "npu" else None
        method.instructions.append(Instruction(None, [*reads, *step.writes], delegate))
        steps.append(step)
        known += step.writes
    method.outputs = rng.sample(known, 2)
    path = list(steps)
    if rng.random() < 0.5:  # some steps run twice
        top, end = sorted(rng.sample(range(len(steps) + 1), 2))
        method.instructions.insert(
            end, jump := Instruction(None, [Tensor("bool", (), Storage(b"\0"))], destination=top)
        )
        steps.insert(end, jumps.step_of(jump, top, end))
        path[end:end] = path[top:end]
    memory.plan(method)
    values = {x: x.storage for x in method.tensors if x.storage.arena}
    for tensor in values:  # as after reading a .pte, which keeps only the addresses
        tensor.storage = Storage(None, 1, tensor.storage.offset)
    first, last = Step([], method.inputs), Step(method.outputs, [])
    return method, [first, *steps, last], [first, *path, last], values


@pytest.mark.parametrize("seed", range(4))
def test_no_value_is_overwritten_before_its_last_use(seed):
    rng = random.Random(seed)
    for _ in range(150):
        play(*random_program(rng))


def play(method, steps, path, values):
    layout = lay_out([method], [steps])
    arena, numbers = np.zeros(layout.size, int), {value: 1000 * n for n, value in enumerate(values.values(), 1)}

    def place(tensor, at=None):
        at = layout.offsets[tensor] if at is None else at
        assert at % 16 == 0 and at + tensor.nbytes <= layout.size
        return arena[at : at + tensor.nbytes]

    def content(tensor):
        return numbers[values[tensor]] + np.arange(tensor.nbytes)

    def holds(tensors, offsets):
        return all(np.array_equal(place(x, at), content(x)) for x, at in zip(tensors, offsets, strict=False))

    for step in path:
        homes = [layout.offsets[x] for x in step.reads]
        if step.ports:
            for tensor, port in zip(step.reads, step.ports, strict=False):
                place(tensor, port)[:] = place(tensor).copy()
            assert holds(step.reads, step.ports)
            arena[: step.scratch] = -1
            outputs = list(zip(step.writes, step.ports[len(step.reads) :], strict=True))
            for tensor, port in outputs:
                place(tensor, port)[:] = content(tensor)
            for tensor, port in outputs:
                place(tensor)[:] = place(tensor, port).copy()
            continue
        assert holds(step.reads, homes)
        for tensor in step.writes:
            place(tensor)[:] = content(tensor)
        if not holds(step.reads, homes):
            narrow, wide = sorted([*step.reads, *step.writes], key=lambda x: x.nbytes)
            assert step.is_conversion and layout.offsets[narrow] <= layout.offsets[wide]

"""Compiles a module, and gives tests both its structure and its values."""

import copy
import math
from collections import Counter
from dataclasses import dataclass

import torch
import tosa_serializer
from torch import nn
from torch.utils._pytree import tree_leaves

import armc
from armc.kernels import Call
from armc.pte import reader
from armc.pte.flat import Buffer, Table
from armc.runtime.delegates import ReferenceModel, runner_for
from armc.runtime.executor import Executor

U55, U85, M55, TOSA_INT, TOSA_FP = "ethos-u55-128", "ethos-u85-256", "cortex-m55", "TOSA-1.0+INT", "TOSA-1.0+FP"
NPUS = (U55, U85)


class Function(nn.Module):
    """A function of the inputs, with any modules or constants that it needs as its first arguments."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def tosa_operators(tosa):
    """Counted in the serialized file, less the constants."""
    buffer = Buffer(memoryview(tosa), 64 * len(tosa))
    block = Table(buffer, buffer.follow(0)).tables(1)[0].tables(1)[0]
    names = Counter(tosa_serializer.Op(operator.number(0, "I")).name for operator in block.tables(1))
    return Counter({name: count for name, count in names.items() if not name.startswith("CONST")})


def executor_of(program, *, by_reference_model=False):
    method = reader.read(program.data)[0]
    tosa_of = dict(zip(method.delegates, program.tosa, strict=True)).__getitem__
    if by_reference_model:
        return Executor(method, lambda delegate: ReferenceModel(tosa_of(delegate)))
    return Executor(method, lambda delegate: runner_for(delegate, tosa_of))


def calls(built, name):
    """The arguments of each call of a kernel with this in its name."""
    steps = reader.read(built.program.data)[0].steps
    return [step.args for step in steps if isinstance(step, Call) and name in step.kernel]


def snr_db(expected, actual):
    signal, noise = expected.double().square().sum(), (expected.double() - actual.double()).square().sum()
    return 10 * math.log10(max(signal, 1e-30) / noise) if noise else math.inf


@dataclass
class Built:
    program: armc.Program
    expected: list  # for each output, stacked over the test samples
    actual: list

    @property
    def method(self):
        return self.program.report.main

    @property
    def operators(self):
        return sum(map(tosa_operators, self.program.tosa), Counter())

    @property
    def is_whole(self):
        return len(self.method.delegates) == 1 and not self.method.cpu_operators and self.method.fully_delegated

    @property
    def snr_db(self):
        return min(snr_db(*pair) for pair in zip(self.expected, self.actual, strict=True))


def build(module, sample, target=U55, *, calibrations=16, tests=2, **options):
    """`sample` is a shape, a list of shapes, or a function that gives one call's inputs. Tests are unseen samples."""
    module = module.eval() if isinstance(module, nn.Module) else Function(module)
    if not callable(sample):
        shapes = sample if isinstance(sample, list) else [sample]

        def sample():
            return tuple(torch.randn(shape) for shape in shapes)

    calibration = [sample() for _ in range(calibrations)] if isinstance(calibrations, int) else calibrations
    tests = [sample() for _ in range(tests)] if isinstance(tests, int) else tests
    program = armc.compile(module, calibration[0], target, calibration=calibration, **{"verify": False, **options})
    run, reference = executor_of(program), copy.deepcopy(module)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # or torch.cond compiles its branches
        expected = [[x.clone() for x in tree_leaves(reference(*copy.deepcopy(inputs)))] for inputs in tests]
    actual = [run(inputs) for inputs in tests]
    if target.startswith("ethos"):  # which holds the interpreter and the quick evaluator to Arm's own model
        by_reference = executor_of(program, by_reference_model=True)(tests[0])
        torch.testing.assert_close(actual[0], by_reference, rtol=0, atol=0, equal_nan=True)
    for ours, theirs in zip(actual[0], expected[0], strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    return Built(program, *([torch.stack(each) for each in zip(*side, strict=True)] for side in (expected, actual)))

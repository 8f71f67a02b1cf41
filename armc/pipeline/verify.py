"""Verify: run the serialized program on the host, and compare it with the user's float model."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from armc import native
from armc.data.samples import Sample, Samples
from armc.frontend.export import Exported, Reference
from armc.frontend.sample_sets import SampleSets
from armc.ir.graph import Node
from armc.ir.module import Network
from armc.ops.convolution import Conv
from armc.ops.matmul import MatMul
from armc.pte.bundle import TestVectors
from armc.pte.program import Delegate, Method
from armc.report.model import Accuracy, OutputAccuracy
from armc.runtime.delegates import Runner, runner_for
from armc.runtime.ethos_u import Interpreter
from armc.runtime.executor import Executor

# In multiply-accumulates, of which the reference model does about half a billion in a second.
WORK = 2_000_000_000
MAX_SAMPLES = 512
EXACT_DB = 200.0
KEPT_CASES = 4
# A core's quantize kernel may round an input one step away from the host's, and a later layer may widen that.
TOLERATED_STEPS = 2

Call = tuple[list[Tensor], list[Tensor]]  # inputs and outputs, as the program sees them


class Error:
    """Of one output, over any number of samples."""

    def __init__(self) -> None:
        self.signal = self.noise = self.largest = 0.0
        self.rows = self.agreeing = 0

    def add(self, expected: Tensor, actual: Tensor) -> None:
        expected, actual = expected.double(), actual.double()
        same = (expected == actual) | (expected.isnan() & actual.isnan())
        difference = (expected - actual).masked_fill(same, 0).nan_to_num(1e30, 1e30, 1e30).abs()
        self.signal += float(expected.nan_to_num(0, 0, 0).square().sum())
        self.noise += float(difference.square().sum())
        self.largest = max(self.largest, float(difference.max()) if difference.numel() else 0)
        if math.prod(expected.shape[2:]) == 1 < expected.dim():
            expected, actual = expected.flatten(1), actual.flatten(1)
        if expected.dim() in (1, 2) and expected.shape[-1] > 1:
            self.rows += expected.numel() // expected.shape[-1]
            self.agreeing += int((expected.argmax(-1) == actual.argmax(-1)).sum())

    @property
    def snr_db(self) -> float:
        ratio = 10 * math.log10(max(self.signal, 1e-30) / self.noise) if self.noise else EXACT_DB
        return round(min(max(ratio, -EXACT_DB), EXACT_DB), 2)


def products(node: Node) -> int:
    if isinstance(node.op, Conv):
        return node.size * node.op.weight[0].numel()
    return node.size * node.inputs[0].shape[-1] if isinstance(node.op, MatMul) else 0


def affordable_samples(network: Network, npu_operations: int = 0) -> int:
    def work(node: Node) -> int:
        weights = node.op.weight.numel() if isinstance(node.op, Conv) else 0
        return products(node) + 30 * node.size + 20 * weights + 100_000

    return max(1, min(MAX_SAMPLES, WORK // (sum(map(work, network.graph.nodes())) + 50_000 * npu_operations)))


def float_results(exported: Exported, network: Network, samples: Samples | Sequence[Sample]) -> Iterator[list[Tensor]]:
    """What the user's own module gives for each sample, laid out as the program's outputs."""
    examples = exported.model.tensors
    starts = {0, *getattr(samples, "starts", ())}
    for index, sample in enumerate(samples):
        if index in starts:
            reference, carried = (
                Reference(exported.module, exported.model),
                {at: examples[at] for at in network.loops.values()},
            )
        supply = iter(sample)
        results = reference([carried[at] if at in carried else next(supply) for at in range(len(examples))])
        carried = {at: results[output] for output, at in network.loops.items()}
        kept = [result for output, result in enumerate(results) if output not in network.loops]
        yield [port.from_model(result) for port, result in zip(network.outputs, kept, strict=True)]


def _run(
    method: Method, runner_of: Callable[[Delegate], Runner], network: Network, samples: Samples, count: int
) -> Iterator[Call]:
    def call(executor: Executor, sample: Sample) -> Call:
        inputs = [port.encode(port.from_model(tensor)) for port, tensor in zip(network.inputs, sample, strict=True)]
        return inputs, executor(inputs)

    chosen = itertools.islice(samples, count)
    if network.states or not method.delegates:
        for index, sample in enumerate(chosen):
            if index in samples.starts:
                executor = Executor(method, runner_of)
            yield call(executor, sample)
    while batch := list(itertools.islice(chosen, 4 * native.HELPERS)):
        yield from native.in_parallel(lambda sample: call(Executor(method, runner_of), sample), batch)


def verify(
    method: Method, tosa: Sequence[bytes], exported: Exported, network: Network, samples: SampleSets, count: int | None
) -> tuple[Accuracy, TestVectors]:
    tosa_of = dict(zip(method.delegates, tosa, strict=True)).__getitem__
    runners = {delegate: runner_for(delegate, tosa_of) for delegate in method.delegates}
    operations = sum(len(each.operations) for each in runners.values() if isinstance(each, Interpreter))
    count = min(count or affordable_samples(network, operations), len(samples.tests))
    tests, errors = samples.tests, [Error() for _ in network.outputs]
    cases: list[tuple[list[np.ndarray], list[np.ndarray]]] = []
    kept = min(KEPT_CASES, *(tests.starts - {0} if network.states else ()), count)  # a board cannot reset between cases
    calls = zip(
        _run(method, runners.__getitem__, network, tests, count), float_results(exported, network, tests), strict=False
    )
    for (inputs, outputs), expected in calls:
        if len(cases) < kept:
            cases.append(([x.numpy() for x in inputs], [x.numpy() for x in outputs]))
        for error, port, wanted, stored in zip(errors, network.outputs, expected, outputs, strict=True):
            error.add(wanted, port.decode(stored))
    results, steps = [], [1e-4]
    for error, port, node in zip(errors, network.outputs, network.graph.outputs, strict=False):
        agreement = error.agreeing / error.rows if error.rows and (node.is_float or port.qparams) else None
        results.append(OutputAccuracy(port.name, error.snr_db, error.largest, agreement))
        steps.append(1 if port.qparams else node.qparams.scale if node.is_float and node.qparams.is_narrow else 0)
    return Accuracy(count, len(tests), samples.source, results), TestVectors(cases, TOLERATED_STEPS * max(steps))

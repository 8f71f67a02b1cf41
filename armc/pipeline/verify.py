"""Verify: run the serialized program on the host, and compare it with the user's float model."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from armc import native
from armc.data.parts import Parts
from armc.data.samples import Sample, Samples
from armc.data.scores import Error, Task, Unscorable
from armc.frontend.export import Exported, Reference
from armc.frontend.sample_sets import SampleSets, task_for
from armc.ir.graph import Node
from armc.ir.module import Network
from armc.ops.convolution import Conv
from armc.ops.matmul import MatMul
from armc.pipeline.chosen_rows import find_chosen_rows
from armc.pte.bundle import TestVectors
from armc.pte.program import Delegate, Method
from armc.report.model import POOR_DB, Accuracy, OutputAccuracy, TaskScore
from armc.runtime.delegates import Runner, runner_for
from armc.runtime.ethos_u import Interpreter
from armc.runtime.executor import Executor

__all__ = ["Error"]

# In multiply-accumulates, of which the reference model does about half a billion in a second.
WORK = 2_000_000_000
MAX_SAMPLES = 512
MIN_CALLS_WITH_STATE = 8  # the first call reads nothing that the program wrote
KEPT_CASES = 4
# A core's quantize kernel may round an input one step away from the host's, and a later layer may widen that.
TOLERATED_STEPS = 2

Call = tuple[list[Tensor], list[Tensor]]  # inputs and outputs, as the program sees them


def products(node: Node) -> int:
    if isinstance(node.op, Conv):
        return node.size * node.op.weight[0].numel()
    return node.size * node.inputs[0].shape[-1] if isinstance(node.op, MatMul) else 0


def affordable_samples(network: Network, npu_operations: int = 0) -> int:
    def work(node: Node) -> int:
        weights = node.op.weight.numel() if isinstance(node.op, Conv) else 0
        return products(node) + 30 * node.size + 20 * weights + 100_000

    least = MIN_CALLS_WITH_STATE if network.states else 1
    return max(least, min(MAX_SAMPLES, WORK // (sum(map(work, network.graph.nodes())) + 50_000 * npu_operations)))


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


def _run(method: Method, runner_of: Callable[[Delegate], Runner], network: Network, samples: Samples) -> Iterator[Call]:
    def call(executor: Executor, sample: Sample) -> Call:
        inputs = [port.encode(port.from_model(tensor)) for port, tensor in zip(network.inputs, sample, strict=True)]
        return inputs, executor(inputs)

    chosen = iter(samples)
    if network.states or not method.delegates:
        for index, sample in enumerate(chosen):
            if index in samples.starts:
                executor = Executor(method, runner_of)
            yield call(executor, sample)
    while batch := list(itertools.islice(chosen, 4 * native.HELPERS)):
        yield from native.in_parallel(lambda sample: call(Executor(method, runner_of), sample), batch)


def verify(
    method: Method,
    tosa: Sequence[bytes],
    exported: Exported,
    network: Network,
    samples: SampleSets,
    count: int | None,
    counter: Callable[[int, int], None] = lambda done, total: None,
) -> tuple[Accuracy, TestVectors]:
    tosa_of = dict(zip(method.delegates, tosa, strict=True)).__getitem__
    runners = {delegate: runner_for(delegate, tosa_of) for delegate in method.delegates}
    operations = sum(len(each.operations) for each in runners.values() if isinstance(each, Interpreter))
    count = min(count or affordable_samples(network, operations), len(samples.tests))
    # Labelled samples often come sorted by class.
    stride = len(samples.tests) if samples.tests.is_labelled and not network.states else count
    numbers = [n * stride // count for n in range(count)]
    tests, judge = samples.tests.select(numbers), _Judge(exported, network, samples)
    cases: list[tuple[list[np.ndarray], list[np.ndarray]]] = []
    kept = min(KEPT_CASES, *(tests.starts - {0} if network.states else ()), count)  # a board cannot reset between cases
    calls = _run(method, runners.__getitem__, network, tests)
    for at, ((inputs, outputs), expected) in enumerate(
        zip(calls, float_results(exported, network, tests), strict=True)
    ):
        if len(cases) < kept:
            cases.append(([x.numpy() for x in inputs], [x.numpy() for x in outputs]))
        judge.add(expected, [port.decode(x) for port, x in zip(network.outputs, outputs, strict=True)], numbers[at])
        counter(at + 1, count)
    steps = [
        1 if port.qparams else node.qparams.scale if node.is_float and node.qparams.is_narrow else 0
        for port, node in zip(network.outputs, network.graph.outputs, strict=False)
    ]
    return judge.accuracy(), TestVectors(cases, TOLERATED_STEPS * max([1e-4, *steps]))


class _Judge:
    """Takes the float model's outputs and the program's, one sample at a time."""

    def __init__(self, exported: Exported, network: Network, samples: SampleSets) -> None:
        self.model, self.ports, self.samples = exported.model, network.outputs, samples
        self.parts = [Parts() for _ in self.ports]
        self.chosen_rows = find_chosen_rows(exported.program, list(network.loops))
        self.numbers: list[int] = []
        self.task: Task | None = None
        self.kept: tuple[list[object], list[object]] = ([], [])

    def add(self, expected: list[Tensor], actual: list[Tensor], number: int) -> None:
        expected, actual = (
            [port.in_model_layout(x) for port, x in zip(self.ports, side, strict=True)] for side in (expected, actual)
        )
        if not self.numbers:
            self._choose_task(expected)
        self.numbers.append(number)
        if self.task:
            for kept, outputs in zip(self.kept, (expected, actual), strict=True):
                kept.append(self.task.keep(list(outputs), self.samples.tests.labels[number]))
        for rows in self.chosen_rows:
            rows.align(expected, actual)
        for parts, *pair in zip(self.parts, expected, actual, strict=True):
            parts.add(*pair)

    def _choose_task(self, examples: list[Tensor]) -> None:
        model, tests = self.model, self.samples.tests
        try:
            self.task = task_for(model, tests, [port.name for port in self.ports], examples)
        except Unscorable as reason:
            named = model.test_labels if self.samples.source == "test" else model.calibration_labels
            if model.metric:
                model.remarks.warn(f"Metric is not used: {reason}")
            elif any(label is not None for label in tests.labels):
                say = model.remarks.note if named is None else model.remarks.warn
                say(f"there is no top-1: {reason}. For another score, define Metric(outputs, labels).")

    def accuracy(self) -> Accuracy:
        outputs = list(map(self._output, range(len(self.ports))))
        score = TaskScore(self.task.name, *map(self.task.total, self.kept)) if self.task else None
        return Accuracy(len(self.numbers), len(self.samples.tests), self.samples.source, outputs, score)

    def _output(self, index: int) -> OutputAccuracy:
        parts = self.parts[index]
        found = OutputAccuracy(
            self.ports[index].name, parts.snr_db, parts.largest, parts.agreement, parts.centred_snr_db
        )
        if worst := parts.worst_sample:
            found.worst_sample_snr_db, found.worst_sample = worst[0], self.numbers[worst[1]]
        found.worst_channel_snr_db, found.worst_channel = parts.worst_channel or (None, None)
        if rows := next((each for each in self.chosen_rows if index in each.axes), None):
            found.top1_agreement, found.rows_in_common = None, rows.common / rows.rows
        elif parts.snr_db >= POOR_DB:
            found.ruined = parts.ruin(self.numbers)
        return found

"""Verify: run the serialized program on the host, and compare it with the user's float model."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from armc import native
from armc.data.parts import Parts
from armc.data.samples import Sample, Samples
from armc.data.scores import Task, Unscorable
from armc.frontend.export import Exported, Reference
from armc.frontend.sample_sets import SampleSets, task_for
from armc.ir.graph import Node
from armc.ir.module import Method, Module
from armc.ops.convolution import Conv
from armc.pipeline.chosen_rows import find_chosen_rows
from armc.pte import program
from armc.pte.bundle import TestVectors
from armc.report.model import POOR_DB, Accuracy, OutputAccuracy, TaskScore
from armc.runtime.delegates import Runner, runner_for
from armc.runtime.ethos_u import Interpreter
from armc.runtime.executor import Executor
from armc.runtime.machine import load_methods

# In multiply-accumulates, of which the reference model does about half a billion in a second.
WORK = 2_000_000_000
MAX_SAMPLES = 512
MIN_CALLS_WITH_STATE = 8  # the first call reads nothing that the program wrote
KEPT_CASES = 4
# A core's quantize kernel may round an input one step away from the host's, and a later layer may widen that.
TOLERATED_STEPS = 2


class Call(NamedTuple):
    inputs: list[Tensor]  # as the program sees them
    outputs: list[Tensor]
    arms: list[bool]  # whether it took each


def affordable_samples(module: Module, npu_operations: int = 0) -> int:
    def work(node: Node) -> int:
        weights = node.op.weight.numel() if isinstance(node.op, Conv) else 0
        return node.op.products(node) + 30 * node.size + 20 * weights + 100_000

    least = MIN_CALLS_WITH_STATE if module.states else 1
    each_call = (sum(map(work, module.nodes())) + 50_000 * npu_operations) // len(module.methods)
    return max(least, min(MAX_SAMPLES, WORK // each_call))


def float_results(exported: Exported, module: Module, samples: Samples | Sequence[Sample]) -> Iterator[list[Tensor]]:
    """What the user's own module gives for each sample, laid out as the program's outputs."""
    starts = {0, *getattr(samples, "starts", ())}
    for index, sample in enumerate(samples):
        if index in starts:
            reference = Reference(exported.module, exported.model)
            carried = {name: state.initial for name, state in module.states.items()}
        method, supply = module.method_for(sample), iter(sample)
        looped = dict(zip(method.loops.values(), method.states[len(method.states) - len(method.loops) :], strict=True))
        count = len(sample) + len(looped)
        results = reference(
            method.name, [carried[looped[at].name] if at in looped else next(supply) for at in range(count)]
        )
        carried |= {looped[at].name: results[output] for output, at in method.loops.items()}
        kept = [result for output, result in enumerate(results) if output not in method.loops]
        yield [port.from_model(result) for port, result in zip(method.outputs, kept, strict=True)]


def _run(
    written: Sequence[program.Method], runner_of: Callable[[program.Delegate], Runner], module: Module, samples: Samples
) -> Iterator[Call]:
    def call(executors: Mapping[str, Executor], sample: Sample) -> Call:
        method = module.method_for(sample)
        inputs = [port.encode(port.from_model(tensor)) for port, tensor in zip(method.inputs, sample, strict=True)]
        executor = executors[method.name]
        return Call(inputs, executor(inputs), executor.arms_taken)

    chosen = iter(samples)
    if module.states or not any(method.delegates for method in written):
        for index, sample in enumerate(chosen):
            if index in samples.starts:
                executors = load_methods(written, runner_of)
            yield call(executors, sample)
    while batch := list(itertools.islice(chosen, 4 * native.HELPERS)):
        yield from native.in_parallel(lambda sample: call(load_methods(written, runner_of), sample), batch)


def _runners(written: Sequence[program.Method], tosa: Sequence[bytes]) -> dict[program.Delegate, Runner]:
    tosa_of = dict(zip((each for method in written for each in method.delegates), tosa, strict=True))
    return {delegate: runner_for(delegate, tosa_of.__getitem__) for delegate in tosa_of}


def executed(
    written: Sequence[program.Method], tosa: Sequence[bytes], module: Module, samples: Samples
) -> Iterator[tuple[str, list[Tensor]]]:
    """For each sample, the method that it calls and the program's outputs as real numbers."""
    written = written[: len(module.methods)]
    for sample, call in zip(samples, _run(written, _runners(written, tosa).__getitem__, module, samples), strict=True):
        method = module.method_for(sample)
        yield method.name, [port.decode(x) for port, x in zip(method.outputs, call.outputs, strict=True)]


def _chosen(module: Module, tests: Samples, count: int) -> list[int]:
    """About `count` samples, and more if it takes more to reach each method."""
    firsts = [number for method in module.methods for number in tests.numbers_of(method.name)[:1]]
    if module.states:
        return list(range(max(count, max(firsts) + 1)))
    stride = len(tests) if tests.is_labelled else count  # labelled samples often come sorted by class
    return sorted({*firsts, *(n * stride // count for n in range(count))})


def _test_cases(module: Module, tests: Samples, chosen: Sequence[int]) -> list[int]:
    """A board runs them method after method, and cannot reset the state between them."""
    cases: list[int] = []
    for method in module.methods:
        own = sorted(set(tests.numbers_of(method.name)).intersection(chosen))[:KEPT_CASES]
        cases += [n for n in own if not module.states or not any(own[0] < start <= n for start in tests.starts)]
    return cases


def verify(
    written: Sequence[program.Method],
    tosa: Sequence[bytes],
    exported: Exported,
    module: Module,
    samples: SampleSets,
    count: int | None,
    counter: Callable[[int, int], None] = lambda done, total: None,
) -> tuple[list[Accuracy | None], TestVectors]:
    """The accuracy of each method that a sample calls."""
    written = written[: len(module.methods)]
    runners = _runners(written, tosa)
    operations = sum(len(each.operations) for each in runners.values() if isinstance(each, Interpreter))
    numbers = _chosen(module, samples.tests, min(count or affordable_samples(module, operations), len(samples.tests)))
    tests, cases = samples.tests.select(numbers), _test_cases(module, samples.tests, numbers)
    judges = {method.name: _Judge(exported, method, samples) for method in module.methods}
    calls, kept = _run(written, runners.__getitem__, module, tests), []
    for at, (call, expected) in enumerate(zip(calls, float_results(exported, module, tests), strict=True)):
        method = module.method_for(tests[at])
        kept += [call] * (at < len(cases))
        actual = [port.decode(x) for port, x in zip(method.outputs, call.outputs, strict=True)]
        judges[method.name].add(expected, actual, numbers[at])
        judges[method.name].arms.append(call.arms)
        counter(at + 1, len(numbers))
    on_board = samples.tests.select(cases)
    if cases != numbers[: len(cases)]:
        on_board.starts = {0}
        kept = list(_run(written, runners.__getitem__, module, on_board))
    vectors = TestVectors(
        [([x.numpy() for x in inputs], [x.numpy() for x in outputs]) for inputs, outputs, _ in kept],
        TOLERATED_STEPS * max([1e-4, *(step for method in module.methods for step in _output_steps(method))]),
        [module.method_for(sample).name for sample in on_board],
    )
    return [judge.accuracy() if judge.numbers else None for judge in judges.values()], vectors


def _output_steps(method: Method) -> Iterator[float]:
    for port, node in zip(method.outputs, method.graph.outputs, strict=False):
        yield 1 if port.qparams else node.qparams.scale if node.is_float and node.qparams.is_narrow else 0


class _Judge:
    """Takes the float model's outputs and the program's, one sample at a time."""

    def __init__(self, exported: Exported, method: Method, samples: SampleSets) -> None:
        self.model, self.ports, self.samples = exported.model, method.outputs, samples
        self.own_tests = samples.tests.of(method.name)
        self.parts = [Parts() for _ in self.ports]
        self.chosen_rows = find_chosen_rows(exported.programs[method.name], list(method.loops))
        self.numbers: list[int] = []
        self.arms: list[list[bool]] = []
        self.task: Task | None = None
        self.kept: tuple[list[object], list[object]] = ([], [])

    def add(self, expected: list[Tensor], actual: list[Tensor], number: int) -> None:
        expected, actual = (
            [port.in_model_layout(x) for port, x in zip(self.ports, side, strict=True)] for side in (expected, actual)
        )
        if not self.numbers and self.ports:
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
        model, tests = self.model, self.own_tests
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
        by_branch = [sum(taken) for taken in zip(*self.arms, strict=True)]
        return Accuracy(len(self.numbers), len(self.own_tests), self.samples.source, outputs, score, by_branch)

    def _output(self, index: int) -> OutputAccuracy:
        parts = self.parts[index]
        found = OutputAccuracy(
            self.ports[index].name, parts.snr_db, parts.largest, parts.agreement, parts.centred_snr_db
        )
        found.holds_integers = not parts.is_float
        if worst := parts.worst_sample:
            found.worst_sample_snr_db, found.worst_sample = worst[0], self.numbers[worst[1]]
        found.worst_channel_snr_db, found.worst_channel = parts.worst_channel or (None, None)
        if rows := next((each for each in self.chosen_rows if index in each.axes), None):
            found.top1_agreement, found.rows_in_common = None, rows.common / rows.rows
        elif parts.snr_db >= POOR_DB:
            found.ruined = parts.ruin(self.numbers)
        return found

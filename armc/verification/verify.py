"""Verify: run the serialized program on the host, and compare it with the user's float model."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from armc import native
from armc.data import sampling
from armc.data.samples import Sample, Samples
from armc.facts.accuracy import Accuracy
from armc.frontend.sample_sets import SampleSets
from armc.ir.graph import Node
from armc.ir.module import Method, Module
from armc.ops.convolution import Conv
from armc.pte.bundle import TestVectors
from armc.readers.source import Source
from armc.runtime.delegates import Runner, runner_for
from armc.runtime.ethos_u import Interpreter
from armc.runtime.executor import Executor
from armc.runtime.machine import load_methods
from armc.schedule import Delegate, Schedule
from armc.search.fitting_set import branch_tags
from armc.streaming.reference import stream_results
from armc.verification.branches import samples_astray
from armc.verification.judging import Judge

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
    branch_counts: list[int]  # how often it entered each


def affordable_samples(module: Module, npu_operations: int = 0) -> int:
    def work(node: Node) -> int:
        weights = node.op.weight.numel() if isinstance(node.op, Conv) else 0
        return node.op.products(node) + 30 * node.size + 20 * weights + 100_000

    least = MIN_CALLS_WITH_STATE if module.states else 1
    each_call = (sum(map(work, module.nodes())) + 50_000 * npu_operations) // len(module.methods)
    return max(least, min(MAX_SAMPLES, WORK // each_call))


def float_results(source: Source, module: Module, samples: Samples | Sequence[Sample]) -> Iterator[list[Tensor]]:
    """What the user's own module gives for each sample, laid out as the program's outputs."""
    if module.methods[0].stream and isinstance(samples, Samples):
        yield from stream_results(source, module.methods[0], samples)
        return
    starts = {0, *getattr(samples, "starts", ())}
    for index, sample in enumerate(samples):
        if index in starts:
            reference = source.original()
            carried = {name: state.initial_in_model_layout for name, state in module.states.items()}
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
    written: Sequence[Schedule], runner_of: Callable[[Delegate], Runner], module: Module, samples: Samples
) -> Iterator[Call]:
    def call(executors: Mapping[str, Executor], sample: Sample) -> Call:
        method = module.method_for(sample)
        inputs = [port.encode(port.from_model(tensor)) for port, tensor in zip(method.inputs, sample, strict=True)]
        executor = executors[method.name]
        return Call(inputs, executor(inputs), executor.branch_counts)

    chosen = iter(samples)
    if module.states or not any(method.delegates for method in written):
        for index, sample in enumerate(chosen):
            if index in samples.starts:
                executors = load_methods(written, runner_of)
            yield call(executors, sample)
    while batch := list(itertools.islice(chosen, 4 * native.HELPERS)):
        yield from native.in_parallel(lambda sample: call(load_methods(written, runner_of), sample), batch)


def _runners(written: Sequence[Schedule], tosa: Sequence[bytes]) -> dict[Delegate, Runner]:
    tosa_of = dict(zip((each for method in written for each in method.delegates), tosa, strict=True))
    return {delegate: runner_for(delegate, tosa_of.__getitem__) for delegate in tosa_of}


def executed(
    written: Sequence[Schedule], tosa: Sequence[bytes], module: Module, samples: Samples
) -> Iterator[tuple[str, list[Tensor]]]:
    """For each sample, the method that it calls and the program's outputs as real numbers."""
    written = written[: len(module.methods)]
    for sample, call in zip(samples, _run(written, _runners(written, tosa).__getitem__, module, samples), strict=True):
        method = module.method_for(sample)
        yield method.name, [port.decode(x) for port, x in zip(method.outputs, call.outputs, strict=True)]


def _tests_to_run(module: Module, tests: Samples, count: int | None, npu_operations: int) -> Samples:
    """`count` is of the calls that are scored."""
    available = len(tests.past(module.warm_up_calls))
    if not count:
        count = affordable_samples(module, npu_operations) * available // len(tests)
        count = max(count, MIN_CALLS_WITH_STATE if module.states else 1)
    if count >= available:
        return tests
    tags = branch_tags(module, tests)
    return sampling.spread(tests, count, has_state=bool(module.states), tags=tags, warm_up=module.warm_up_calls)


def verify(
    written: Sequence[Schedule],
    tosa: Sequence[bytes],
    source: Source,
    module: Module,
    samples: SampleSets,
    count: int | None,
    counter: Callable[[int, int], None],
    *,
    float_module: Module,
) -> tuple[list[Accuracy | None], TestVectors]:
    """The accuracy of each method that a sample calls."""
    written = written[: len(module.methods)]
    runners = _runners(written, tosa)
    operations = sum(len(each.operations) for each in runners.values() if isinstance(each, Interpreter))
    tests = _tests_to_run(float_module, samples.tests, count, operations)
    scored = set(tests.past(module.warm_up_calls))
    judges = {method.name: Judge(source.model, float_module, method, samples) for method in float_module.methods}
    calls = _run(written, runners.__getitem__, module, tests)
    first_calls, branch_counts = [], []
    for at, (call, expected) in enumerate(zip(calls, float_results(source, module, tests), strict=True)):
        method = module.method_for(tests[at])
        branch_counts.append(call.branch_counts)
        if at < KEPT_CASES:
            first_calls.append(call)
        if at in scored:
            actual = [port.decode(x) for port, x in zip(method.outputs, call.outputs, strict=True)]
            judges[method.name].add(expected, actual, tests.numbers[at], tests.labels[at])
            judges[method.name].branches_taken.append([count > 0 for count in call.branch_counts])
        counter(at + 1, len(tests))
    astray = samples_astray(float_module, module, tests, branch_counts)
    accuracies = [judge.accuracy(astray[name]) if judge.numbers else None for name, judge in judges.items()]
    return accuracies, _test_vectors(written, runners, module, tests, first_calls)


def _test_vectors(
    written: Sequence[Schedule],
    runners: Mapping[Delegate, Runner],
    module: Module,
    tests: Samples,
    first_calls: Sequence[Call],
) -> TestVectors:
    """A board runs them method after method, and cannot reset the state between them."""
    cases: list[int] = []
    for method in module.methods:
        own = tests.numbers_of(method.name)[:KEPT_CASES]
        cases += [at for at in own if not module.states or not any(own[0] < start <= at for start in tests.starts)]
    on_board = tests.select(cases)
    on_board.starts = {0}
    calls = first_calls[: len(cases)]
    if cases != list(range(len(calls))):
        calls = list(_run(written, runners.__getitem__, module, on_board))
    return TestVectors(
        [([x.numpy() for x in call.inputs], [x.numpy() for x in call.outputs]) for call in calls],
        TOLERATED_STEPS * max([1e-4, *(step for method in module.methods for step in _output_steps(method))]),
        [module.method_for(sample).name for sample in on_board],
    )


def _output_steps(method: Method) -> Iterator[float]:
    for port, node in zip(method.outputs, method.graph.outputs, strict=False):
        if port.qparams:
            yield 1
        elif node.is_float and node.qparams.is_narrow:
            yield node.qparams.scale

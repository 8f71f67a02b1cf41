"""Verify: run the serialized program on the host, and compare it with the user's float model."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from armc import native
from armc.loading.samples import Sample, Samples
from armc.ops.base import Node
from armc.ops.convolution import Conv
from armc.ops.matmul import MatMul
from armc.pipeline.export import Exported, Reference
from armc.pipeline.network import Network
from armc.pte.executor import Executor
from armc.pte.program import Delegate, Method
from armc.report.model import Accuracy, OutputAccuracy

# In multiply-accumulates of the reference model, which does about half a billion in a second.
WORK = 2_000_000_000
MAX_SAMPLES = 512
EXACT_DB = 200.0


@dataclass
class Case:
    """One call, as the program sees it."""

    inputs: list[Tensor]
    outputs: list[Tensor]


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
        if expected.dim() in (1, 2) and expected.shape[-1] > 1:
            self.rows += expected.numel() // expected.shape[-1]
            self.agreeing += int((expected.argmax(-1) == actual.argmax(-1)).sum())

    @property
    def snr_db(self) -> float:
        ratio = 10 * math.log10(max(self.signal, 1e-30) / self.noise) if self.noise else EXACT_DB
        return round(min(max(ratio, -EXACT_DB), EXACT_DB), 2)


def affordable_samples(network: Network) -> int:
    def work(node: Node) -> int:
        depth = (
            node.op.weight[0].numel()
            if isinstance(node.op, Conv)
            else node.inputs[0].shape[-1]
            if isinstance(node.op, MatMul)
            else 0
        )
        weights = node.op.weight.numel() if isinstance(node.op, Conv) else 0
        return node.size * (depth + 30) + 20 * weights + 100_000

    return max(1, min(MAX_SAMPLES, WORK // sum(work(node) for node in network.graph.nodes())))


def float_results(exported: Exported, network: Network, samples: Samples | Sequence[Sample]) -> Iterator[list[Tensor]]:
    """What the user's own module gives for each sample, laid out as the program's outputs."""
    examples = [leaf for leaf in exported.leaves if isinstance(leaf, Tensor)]
    starts = {0, *getattr(samples, "starts", ())}
    for index, sample in enumerate(samples):
        if index in starts:
            reference, carried = Reference(exported), {at: examples[at] for at in network.loops.values()}
        supply = iter(sample)
        results = reference([carried[at] if at in carried else next(supply) for at in range(len(examples))])
        carried = {at: results[output] for output, at in network.loops.items()}
        kept = [result for output, result in enumerate(results) if output not in network.loops]
        yield [port.from_model(result) for port, result in zip(network.outputs, kept, strict=True)]


def run_program(
    method: Method, tosa: Mapping[str, bytes], network: Network, samples: Samples, count: int
) -> Iterator[Case]:
    """`tosa` is by the hash of each delegate's blob."""

    def tosa_of(delegate: Delegate) -> bytes:
        return tosa[hashlib.sha256(delegate.blob).hexdigest()]

    def call(executor: Executor, sample: Sample) -> Case:
        inputs = [port.encode(port.from_model(tensor)) for port, tensor in zip(network.inputs, sample, strict=True)]
        return Case(inputs, executor(inputs))

    chosen = itertools.islice(samples, count)
    if network.states or not method.delegates:
        for index, sample in enumerate(chosen):
            if index in samples.starts:
                executor = Executor(method, tosa_of)
            yield call(executor, sample)
    while batch := list(itertools.islice(chosen, 4 * native.HELPERS)):
        yield from native.in_parallel(lambda sample: call(Executor(method, tosa_of), sample), batch)


def verify(
    cases: Iterator[Case],
    exported: Exported,
    network: Network,
    samples: Samples,
    source: str,
    keep: Callable[[Case], None],
) -> Accuracy:
    errors, count = [Error() for _ in network.outputs], 0
    for case, expected in zip(cases, float_results(exported, network, samples), strict=False):
        count += 1
        keep(case)
        for error, port, wanted, stored in zip(errors, network.outputs, expected, case.outputs, strict=True):
            error.add(wanted, port.decode(stored))
    outputs = []
    for error, port, node in zip(errors, network.outputs, network.graph.outputs, strict=False):
        is_classifier = error.rows and (node.is_float or port.quant)
        outputs.append(
            OutputAccuracy(
                port.name, error.snr_db, error.largest, error.agreeing / error.rows if is_classifier else None
            )
        )
    return Accuracy(count, len(samples), source, outputs)

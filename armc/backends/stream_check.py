"""Holds a command stream to the hardware's rules, and to its TOSA graph bit for bit. Vela may break either."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from armc.core.dag import Graph
from armc.core.errors import Refusal
from armc.core.qparams import QParams
from armc.core.words import plural
from armc.ir.graph import Node
from armc.runtime.ethos_u import Interpreter
from armc.runtime.ethos_u.stream import StreamFault
from armc.tosa.dialect import Value
from armc.tosa.evaluate import Unpredictable, evaluate

Case = tuple[list[np.ndarray], list[np.ndarray]]  # a graph's inputs and outputs

# A few inputs and outputs could agree by chance, so graphs with little work get more cases.
_MOST_CASES, _ELEMENTS_FOR_ALL_CASES = 8, 2_000_000


class Miscompiled(Refusal):
    def __init__(self, fault: object) -> None:
        super().__init__(f"Vela miscompiles it: {fault}", "write it with other operators or shapes")


def check_stream(blob: bytes | memoryview, fast_scratch: int, graph: Graph[Value], sources: Sequence[Node]) -> int:
    """Gives the number of inputs that were tried. `sources` are the tensors of the model that the graph takes."""
    with ThreadPoolExecutor(1) as beside:  # while the helpers decode the weights
        loading = beside.submit(Interpreter, blob, fast_scratch)
        cases = _cases(graph, sources)
    try:
        interpreter = loading.result()
        interpreter.check_rules()
        for inputs, outputs in cases:
            _compare(interpreter(inputs), outputs)
    except StreamFault as fault:
        raise Miscompiled(fault) from fault
    return len(cases)


def _compare(results: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    for raw, expected in zip(results, outputs, strict=True):
        if raw.tobytes() != expected.tobytes():
            steps = np.abs(
                raw.view(np.uint8 if expected.dtype == bool else expected.dtype) - expected.ravel().astype(int)
            )
            raise Miscompiled(f"its command stream is up to {plural(int(steps.max()), 'step')} from its TOSA graph")


def _cases(graph: Graph[Value], sources: Sequence[Node]) -> list[Case]:
    elements = sum(node.size for node in graph.nodes() if node.op != "RESHAPE")
    wanted, cases, fault = min(max(_ELEMENTS_FOR_ALL_CASES // elements, 2), _MOST_CASES), [], None
    for inputs in _probes(graph, sources):
        try:
            cases.append((inputs, evaluate(graph, inputs)))
        except Unpredictable as error:
            fault = error
        if len(cases) == wanted:
            break
    if not cases:
        raise Refusal(f"TOSA does not define its result on the example inputs: {fault}")
    return cases


def _probes(graph: Graph[Value], sources: Sequence[Node]) -> Iterator[list[np.ndarray]]:
    """Noise, as an example may leave state empty and masks open; and the example, as noise may saturate everything.

    Random indices may repeat, which TOSA forbids, so every second probe keeps the example's integers.
    """
    random = np.random.default_rng(0)

    def probe(port: Value, source: Node, number: int) -> np.ndarray:
        example = source.example.numpy()
        qparams = QParams("uint8") if port.dtype == "uint8" else port.qparams  # whose codes are the values themselves
        if number == 1 or (number % 2 and not source.is_float and example.dtype != bool):
            return qparams.encode(example).reshape(port.shape)
        if example.dtype == bool:
            return qparams.encode(random.random(port.shape) < 0.6)
        if not source.is_float:
            low, high = source.plan.seen or (example.min(), example.max())
            return qparams.encode(random.integers(int(low), int(high), port.shape, endpoint=True))
        share_of_range = 1 if number % 3 == 2 else 0.3
        return qparams.encode(share_of_range * random.uniform(*qparams.bounds, port.shape))

    for number in range(2 * _MOST_CASES):
        yield [probe(port, source, number) for port, source in zip(graph.inputs, sources, strict=True)]

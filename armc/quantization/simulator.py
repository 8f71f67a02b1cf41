"""What a plan does to the results, predicted in torch on many samples at a time, with nothing compiled.

It rounds weights and tensors as the plan says. It leaves out the last bit of a rescale, the straight pieces of an
int16 table, and the roundings inside one operator's form.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from armc.core.qparams import QParams
from armc.data.samples import Sample
from armc.ir.graph import Node, Op, Scaling, Step
from armc.ir.module import Method, Module
from armc.ir.walk import walk
from armc.ops.convolution import Linear
from armc.ops.prequantized import fake_quantize
from armc.quantization.planning import Plan
from armc.targets import Target

_ELEMENTS = 2**20  # of a batch's largest tensor, which then stays in the cache
Outputs = dict[tuple[str, int], Tensor]  # by method and number, with a row for each call of that method
StateValues = Mapping[str, Tensor]


@dataclass(frozen=True)
class _Batch:
    method: str
    calls: list[int]
    sequences: list[int]
    inputs: list[Tensor]


class Batches:
    """Samples stacked for a module and its copies. With state, a batch holds one step of several sequences."""

    def __init__(
        self, module: Module, samples: Iterable[Sample], limit: int | None = None, starts: Sequence[StateValues] = ()
    ) -> None:
        """`starts` holds the state with which each sequence begins, if that is not the module's initial state."""
        self.starts = starts
        size = max(_ELEMENTS // max(node.size for node in module.nodes() if not node.is_constant), 1)
        groups: dict[tuple[int, str], list[tuple[int, int, list[Tensor]]]] = {}
        self.sequences = self.count = step = 0
        for is_start, method, inputs in itertools.islice(module.calls(samples), limit):
            step = 0 if is_start or not module.states else step + 1
            self.sequences += is_start
            groups.setdefault((step, method.name), []).append((self.count, self.sequences - 1, inputs))
            self.count += 1
        self.batches = []
        for (_, name), group in sorted(groups.items()):
            for start in range(0, len(group), size):
                calls, sequences, rows = zip(*group[start : start + size], strict=True)
                stacked = [torch.stack(column) for column in zip(*rows, strict=True)]
                self.batches.append(_Batch(name, list(calls), list(sequences), stacked))

    def each(self, module: Module, step: Step) -> Iterator[tuple[Method, list[int], list[Tensor]]]:
        """For each batch: its method, the numbers of its samples, and its outputs."""
        methods = {method.name: method for method in module.methods}
        state = {name: [each.initial] * self.sequences for name, each in module.states.items()}
        if self.starts:
            state = {name: [start[name] for start in self.starts] for name in state}
        for batch in self.batches:
            method = methods[batch.method]
            kept = [state[each.name] for each in method.states]
            old = [torch.stack([values[at] for at in batch.sequences]) for values in kept]
            results = [
                result.expand(len(batch.calls), *node.shape) if node.is_constant else result
                for node, result in zip(
                    method.graph.outputs, walk(method.graph, [*batch.inputs, *old], step, len(batch.calls)), strict=True
                )
            ]
            for values, new in zip(kept, results[len(method.outputs) :], strict=True):
                for at, value in zip(batch.sequences, new, strict=True):
                    values[at] = value
            yield method, batch.calls, results[: len(method.outputs)]

    def run(self, module: Module, step: Step | None = None) -> Outputs:
        """In float, unless `step` computes the nodes otherwise."""
        parts: dict[tuple[str, int], list[tuple[list[int], Tensor]]] = {}
        for method, calls, results in self.each(module, step or in_float):
            for number, result in enumerate(results):
                parts.setdefault((method.name, number), []).append((calls, result))
        return {
            key: torch.cat([result for _, result in found])[
                torch.tensor([n for calls, _ in found for n in calls]).argsort()
            ]
            for key, found in parts.items()
        }


def in_float(node: Node, operands: Sequence[Tensor], op: Op | None = None) -> Tensor:
    """One node on a batch, with `op` in the place of its own."""
    if not node.inputs:
        return operands[0]
    op = op or node.op
    function: Callable[..., Tensor] = op.evaluate
    axes = tuple(None if x.is_constant else 0 for x in node.inputs)
    if 0 not in axes:  # such as a constant that is written to a state
        return function(*operands)[None]
    if isinstance(op, Linear) or (op.pointwise and all(x.rank == node.rank for x in node.inputs)):
        return function(*operands)  # these take a further axis in front as they are, which is quicker than vmap
    count = len(operands[axes.index(0)])
    if count > 1:
        # An operator that reads its operands' values, such as a portable kernel's, raises this.
        with contextlib.suppress(RuntimeError):
            return torch.vmap(function, axes)(*operands)
    results = []
    for row in range(count):
        results.append(function(*(x if axis is None else x[row] for x, axis in zip(operands, axes, strict=True))))
    return torch.stack(results) if count > 1 else results[0][None]


class Simulator:
    """A step for `Batches.run`. Only the `rounded` nodes are quantized, and only the `layers`; by default, all."""

    def __init__(
        self,
        plan: Plan,
        target: Target,
        rounded: Container[Node] | None = None,
        layers: Mapping[Node, Op] | None = None,
    ) -> None:
        self.tensors, self.target = plan.tensors, target
        self.rounded = plan.tensors if rounded is None else rounded
        self.layers: Mapping[Node, Op] = plan.layers if layers is None else layers
        self.on_cpu = {node for node, tensor in plan.tensors.items() if tensor.refusal}
        self.unrounded: set[Node] = set()  # until an integer kernel reads them
        stored = {node for method in plan.module.methods for port, node in method.port_nodes if port.format.dtype}
        for node in plan.tensors:
            is_cpu_view = node.op.is_view and self.unrounded.issuperset(node.inputs)
            if node not in stored and (node in self.on_cpu or not node.inputs or is_cpu_view):
                self.unrounded.add(node)

    def __call__(self, node: Node, operands: list[Tensor]) -> Tensor:
        if node.inputs and node not in self.unrounded:
            operands = self.operands(node, operands)
        result = in_float(node, operands, None if node in self.on_cpu else self.layers.get(node))
        keeps_steps = node.op.scaling is Scaling.PICK and node.inputs[0] in self.rounded
        return (
            result if node in self.unrounded or keeps_steps else self._round(node, result, self.tensors[node].qparams)
        )

    def operands(self, node: Node, values: Sequence[Tensor]) -> list[Tensor]:
        """As an integer kernel reads them."""
        read = []
        for x, value in zip(node.inputs, values, strict=True):
            tensor = self.tensors[x]
            is_joined = x.is_constant and node.op.scaling is Scaling.JOIN
            if x in self.unrounded and not is_joined:
                value = self._round(node if x.is_constant else x, value, tensor.qparams)
            if tensor.qparams.dtype == "int16" and not node.op.reads_int16(self.target):
                value = self._round(node, value, tensor.as_int8)
            read.append(value)
        return read

    def _round(self, owner: Node, value: Tensor, qparams: QParams) -> Tensor:
        is_rounded = owner in self.rounded and value.is_floating_point() and not qparams.is_float
        return fake_quantize(value, qparams) if is_rounded else value


def squares(expected: Tensor, actual: Tensor) -> tuple[Tensor, Tensor]:
    """Of the signal and of the error."""
    expected, actual = expected.double(), actual.double()
    same = (expected == actual) | (expected.isnan() & actual.isnan())
    return expected.nan_to_num(0, 0, 0).square(), (expected - actual).masked_fill(same, 0).nan_to_num(
        1e30, 1e30, 1e30
    ).square()


def snr_db(expected: Outputs, actual: Outputs) -> float:
    """Of the worst output, pooled as verification pools it."""
    sums = ([float(each.sum()) for each in squares(wanted, actual[key])] for key, wanted in expected.items())
    return min((10 * math.log10(max(signal, 1e-30) / noise) for signal, noise in sums if noise), default=math.inf)

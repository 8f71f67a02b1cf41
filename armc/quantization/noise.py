"""How much noise a plan puts on the outputs, and which tensors and weights it comes from.

Noise is the power of the error over the power of what the user reads, so 0.01 is 20 dB. The simulator measures the
total. One backward pass shares it out: a rounding error times the gradient at its tensor is its effect on the outputs.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from armc.data import sampling
from armc.data.samples import Samples
from armc.ir.graph import Node, Scaling, Step
from armc.ir.module import Module
from armc.ops.arithmetic import Mul
from armc.ops.normalization import Softmax
from armc.ops.prequantized import fake_quantize
from armc.ops.tables import Table
from armc.quantization.masks import is_softmax_shift
from armc.quantization.planning import Plan
from armc.quantization.rankings import Rankings, is_ranking
from armc.quantization.simulator import Batches, Simulator, StateValues, in_float, squares
from armc.quantization.threads import side_by_side
from armc.targets import Target

# The calls that judge: as many as have this many values in all their tensors, within these limits.
_VALUES, _FEWEST_CALLS, _MOST_CALLS, _MOST_CALLS_WITH_STATE = 2**26, 12, 48, 256
# The backward pass keeps a chunk's values. It is larger where many small operators would take Python's time.
_VALUES_OF_A_CHUNK, _LEAST_VALUES_OF_AN_OPERATOR = 2**23, 2**13
# With state, calls run in stretches side by side. Each step of a stretch takes Python's time for every operator.
_OPERATOR_CALLS, _SHORTEST_STRETCH, _LONGEST_STRETCH = 4000, 4, 32
_STANDARD_ERRORS = 3
_FEWEST_VALUES = 4  # of one sample's output, for a variance of its own

Key = tuple[str, int]  # a method, and the number of one of its judged tensors
Judged = dict[Key, Tensor]  # with a row for each call


class Noise(NamedTuple):
    mean: float
    most: float  # that other samples may show, which is far more where a few calls have most of it

    @property
    def least(self) -> float:
        """As many decibels under the mean as `most` is over it."""
        return self.mean**2 / self.most if self.most else 0.0


@dataclass
class Shares:
    """By the names of nodes: the noise that each channel of the last axis causes."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    # The noise that an error of variance 1 in each of a channel's values would cause.
    sensitivities: dict[str, Tensor] = field(default_factory=dict)

    def add(self, other: "Shares") -> None:
        pairs = (self.tensors, other.tensors), (self.weights, other.weights), (self.sensitivities, other.sensitivities)
        for totals, parts in pairs:
            for name, part in parts.items():
                totals[name] = part + totals.get(name, 0)

    def of_rounding(self, nodes: Iterable[Node]) -> float:
        """These tensors' part of the noise."""
        return sum(float(self.tensors[node.name].sum()) for node in nodes if node.name in self.tensors)

    @property
    def total(self) -> float:
        return self.of_tensors + self.of_weights

    @property
    def of_tensors(self) -> float:
        return sum(float(noise.sum()) for noise in self.tensors.values())

    @property
    def of_weights(self) -> float:
        return sum(float(noise.sum()) for noise in self.weights.values())


class NoiseMeter:
    """For plans of a module, and of any rewrite of it that gives the same outputs."""

    def __init__(self, module: Module, samples: Samples, target: Target) -> None:
        self.target = target
        self._chunks = _chunks(module, samples)
        self._rankings = {chunk: Rankings() for chunk in self._chunks}
        self._expected = side_by_side(
            lambda chunk: _judged(chunk, module, self._rankings[chunk].recording(in_float)), self._chunks
        )
        self._row_weights = _row_weights(self._expected)

    @property
    def level(self) -> float:
        """Times by which every output's plain power exceeds that of what the user reads in it.

        Zero for probabilities, whose decibels are high wherever the model is sure.
        """
        outputs = (rows for expected in self._expected for rows in expected.values())
        if any(map(_are_probabilities, outputs)):
            return 0.0
        powers = defaultdict[Key, float](float)
        for expected, weights in zip(self._expected, self._row_weights, strict=True):
            for key, rows in expected.items():
                powers[key] += float(rows.double().nan_to_num(0, 0, 0).square().sum(1) @ weights[key])
        return min(powers.values(), default=1.0)

    def total(self, plan: Plan) -> Noise:
        """Of the worst output."""
        parts = defaultdict[Key, list[Tensor]](list)
        simulator = Simulator(plan, self.target)
        simulated = side_by_side(
            lambda chunk: _judged(chunk, plan.module, self._rankings[chunk].replaying(simulator)), self._chunks
        )
        for found, expected, weights in zip(simulated, self._expected, self._row_weights, strict=True):
            for key, actual in found.items():
                _, errors = squares(expected[key], actual)
                parts[key].append(errors.sum(1) * weights[key])
        mean = most = 0.0
        for calls in map(torch.cat, parts.values()):
            standard_error = float(calls.std(correction=0)) * len(calls) ** 0.5
            mean = max(mean, float(calls.sum()))
            most = max(most, float(calls.sum()) + _STANDARD_ERRORS * standard_error)
        return Noise(mean, most)

    def shares(self, plan: Plan) -> Shares:
        """Summed over the outputs. What no gradient reaches is left out."""
        total = Shares()
        for shares in side_by_side(functools.partial(self._shares_in, plan), range(len(self._chunks))):
            total.add(shares)
        return total

    def _shares_in(self, plan: Plan, chunk: int) -> Shares:
        shares, random = Shares(), torch.Generator().manual_seed(chunk)
        # Autograd raises this for the rare operator that has no derivative. The simulator alone then judges.
        with contextlib.suppress(RuntimeError):
            with torch.enable_grad(), WithCopies():
                projection = torch.zeros(())
                # The square of a sum with random signs is, on average, the sum of the squares.
                for key, rows in _judged(self._chunks[chunk], plan.module, _sharing_step(plan, shares)).items():
                    signs = torch.randint(2, rows.shape, generator=random) * 2 - 1
                    sums = (rows.nan_to_num(0, 0, 0) * signs).sum(1)
                    projection = projection + sums @ self._row_weights[chunk][key].sqrt().float()
            if projection.requires_grad:
                projection.backward()
        return shares


class WithCopies(TorchFunctionMode):
    """Constants that were folded while tracing are inference tensors, which autograd takes only as copies."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        copies = [x.clone() if isinstance(x, Tensor) and x.is_inference() else x for x in args]
        return func(*copies, **kwargs or {})


def _sharing_step(plan: Plan, shares: Shares) -> Step:
    """Computes in float, and leaves hooks by which the backward pass adds to the shares."""

    def add(totals: dict[str, Tensor], node: Node, rows: Tensor) -> None:
        totals[node.name] = rows.nan_to_num(0, 0, 0).sum(0) + totals.get(node.name, 0)

    def step(node: Node, operands: list[Tensor]) -> Tensor:
        result = in_float(node, operands)
        if not _is_rounded(plan, node):
            return result
        value = result.detach()
        result = result.view_as(result) if result.requires_grad else value.clone().requires_grad_()

        def share_out(gradient: Tensor) -> Tensor:
            gradient = gradient.nan_to_num(0, 0, 0)  # as that of a root at zero
            # The errors of one channel are added up before they are squared, since neighbours often err alike.
            error = fake_quantize(value, plan.tensors[node].qparams) - value
            add(shares.tensors, node, _by_channel(node, gradient * error).square())
            add(shares.sensitivities, node, _by_channel(node, gradient.square()))
            if node in plan.layers and not plan.tensors[node].refusal:
                exact, rounded = node.op, plan.layers[node]
                errors = replace(exact, weight=rounded.weight - exact.weight, bias=rounded.bias - exact.bias)
                add(shares.weights, node, _by_channel(node, gradient * in_float(node, operands, errors)).square())
            return gradient

        result.register_hook(share_out)
        return result

    return step


def _by_channel(node: Node, values: Tensor) -> Tensor:
    """The sum for each sample and channel."""
    return values.reshape(len(values), -1, node.shape[-1] if node.rank else 1).sum(1)


def _is_rounded(plan: Plan, node: Node) -> bool:
    """Whether its values are rounded here, and not merely handed on."""
    tensor = plan.tensors[node]
    if not node.is_float or not node.size or tensor.is_mask:
        return False
    if tensor.refusal:
        return plan.is_quantized(node)
    if node.op.scaling is Scaling.PICK:
        return False
    if node.op.scaling is Scaling.JOIN:
        return any(plan.tensors[x].qparams != tensor.qparams for x in node.op.carried(node) if not x.is_constant)
    return True


def _judged_nodes(output: Node) -> list[Node]:
    """A class, a count or a flag is judged by the floats that decide it, which show an error before it tips over."""
    found, stack, visited = [], [output], {output}
    while stack:
        node = stack.pop()
        if node.is_constant or not node.size:
            continue
        if node.is_float:
            found += [node, *_logits(node)]
        elif not node.op.is_gate:
            stack += [x for x in node.inputs if x not in visited]
            visited.update(node.inputs)
    return found


def _logits(node: Node) -> list[Node]:
    """Of a softmax. Samples that the model is sure of hide their error, which a doubtful one will show."""
    node = node.unmoved
    if isinstance(node.op, Softmax):
        return [node.inputs[0]]
    if isinstance(node.op, Mul) and isinstance(node.inputs[0].op, Table):
        shifted = node.inputs[0].inputs[0]
        if is_softmax_shift(shifted):
            return [shifted.inputs[0]]
    return []


def _judged(chunk: Batches, module: Module, step: Step) -> Judged:
    keys: dict[Node, Key] = {}
    for method in module.methods:
        outputs = [*method.graph.outputs[: len(method.outputs)], *filter(is_ranking, method.graph.nodes())]
        nodes = dict.fromkeys(node for output in outputs for node in _judged_nodes(output))
        keys |= {node: (method.name, number) for number, node in enumerate(nodes)}
    rows = defaultdict[Key, list[Tensor]](list)

    def keeping(node: Node, operands: list[Tensor]) -> Tensor:
        result = step(node, operands)
        if node in keys:
            rows[keys[node]].append(result.reshape(len(result), -1))
        return result

    chunk.run(module, keeping)
    return {key: torch.cat(parts) for key, parts in rows.items()}


def _row_weights(expected: list[Judged]) -> list[Judged]:
    """For each call: what the sum of its squared errors is multiplied by."""
    weights: list[Judged] = [{} for _ in expected]
    for key in dict.fromkeys(key for chunk in expected for key in chunk):
        holders = [number for number, chunk in enumerate(expected) if key in chunk]
        rows = torch.cat([expected[number][key] for number in holders]).double().nan_to_num(0, 0, 0)
        parts = (1 / (_powers(rows) * rows.numel())).split([len(expected[number][key]) for number in holders])
        for number, part in zip(holders, parts, strict=True):
            weights[number][key] = part
    return weights


def _powers(rows: Tensor) -> Tensor:
    """For each call, the power of what the user reads in its output.

    That is how the values differ from each other, since a level that they share carries nothing. Each call counts
    alike, however loud, but a quieter call than the median one need not be finer than that.
    """
    mean_square = float(rows.square().mean()) or 1.0
    pooled = float(rows.var(correction=0))
    if pooled < 1e-10 * mean_square:  # it never varies
        return torch.full((len(rows),), mean_square, dtype=rows.dtype)
    own = rows.var(1, correction=0)
    if rows.shape[1] < _FEWEST_VALUES or _are_probabilities(rows) or own.median() < 1e-6 * pooled:
        return torch.full((len(rows),), pooled, dtype=rows.dtype)
    return own.clamp(min=float(own.median()))


def _are_probabilities(rows: Tensor) -> bool:
    return bool(rows.min() >= 0 and rows.max() <= 1)


def _chunks(module: Module, samples: Samples) -> list[Batches]:
    """An even spread of the samples, in parts that a backward pass can hold."""
    nodes = [node for node in module.nodes() if not node.is_constant]
    values = max(sum(node.size for node in nodes), 1)
    calls = min(max(_VALUES // values, _FEWEST_CALLS), _MOST_CALLS_WITH_STATE if module.states else _MOST_CALLS)
    if module.states:
        length = min(max(_OPERATOR_CALLS // len(nodes), _SHORTEST_STRETCH), _LONGEST_STRETCH, calls)
        stretches = _stretches(samples, module.warm_up_calls, length, calls // length)
        states = list(_states_before(module, samples, stretches))
    else:
        samples = sampling.spread(samples, calls, has_state=False)
        length, stretches, states = 1, [range(at, at + 1) for at in range(len(samples))], []
    chunk_values = max(_VALUES_OF_A_CHUNK, _LEAST_VALUES_OF_AN_OPERATOR * len(nodes))
    size = max(chunk_values // (values * length), 1)
    chunks = []
    for first in range(0, len(stretches), size):
        own = stretches[first : first + size]
        part = samples.select(number for stretch in own for number in stretch)
        part.starts = {sum(map(len, own[:at])) for at in range(len(own))}
        chunks.append(Batches(module, part, starts=states[first : first + size]))
    return chunks


def _stretches(samples: Samples, warm_up: int, length: int, most: int) -> list[range]:
    every = [
        sequence[start : start + length]
        for sequence in samples.sequences
        for start in range(warm_up, len(sequence), length)
    ]
    count = min(len(every), most)
    return [every[number * len(every) // count] for number in range(count)]


def _states_before(module: Module, samples: Samples, stretches: list[range]) -> Iterator[StateValues]:
    """What the float model's state is when each stretch begins."""
    written = {write: name for name, uses in module.state_nodes.items() for _, write in uses}
    firsts, state = {stretch[0] for stretch in stretches}, dict[str, Tensor]()

    def note(node: Node, result: Tensor, _: list[Tensor]) -> Tensor:
        if node in written:
            state[written[node]] = result
        return result

    calls, starts = module.run(samples, note, visits_warm_up=True), {0, *samples.starts}
    for number in range(max(firsts, default=-1) + 1):
        if number in starts:
            state.update({name: each.initial for name, each in module.states.items()})
        if number in firsts:
            yield dict(state)
        next(calls)

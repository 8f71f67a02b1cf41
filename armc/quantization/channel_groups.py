"""A scale for each group of channels, between a layer and the depthwise layer after its activation.

Equalization cannot cross a Hardswish or a SiLU. So the channels are sorted by range, which only reorders weights, and
each group runs through a layer, a table and a depthwise layer of its own:

    project(table(depthwise(table(expand(x)))))
    project(concat(table(depthwise_0(table(expand_0(x)))), table(depthwise_1(table(expand_1(x)))), ...))
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from armc.data.samples import Sample
from armc.ir.graph import Node
from armc.ir.interfaces import keeps_channels_apart
from armc.ir.module import Module
from armc.ops.arithmetic import Clamp, Mul
from armc.ops.convolution import Conv
from armc.ops.movement import Concat
from armc.ops.tables import Table
from armc.quantization.calibration import Calibration
from armc.quantization.channels import mixes_channels
from armc.quantization.observers import observe
from armc.quantization.weights import applications

BLOCK = 16  # channels: the NPU stores and computes them in blocks of this many
_HALF_BLOCK = BLOCK // 2
MOST_GROUPS = 4
_HEADROOM = 1.5  # of all groups but the last: they hold the channels that happened to stay small in calibration


@dataclass(frozen=True)
class Chain:
    """The steps that can run by groups, and everything else that must take their order of channels."""

    steps: tuple[Node, ...]  # a layer, its table, a depthwise layer, and that layer's activation if it has one
    sorted_with: tuple[Node, ...]  # each tensor that has these channels, the steps too
    readers: tuple[Node, ...]  # the layers that mix them again

    @property
    def name(self) -> str:
        return self.steps[0].name

    @property
    def table(self) -> Node:
        return self.steps[1]


def find_chains(module: Module) -> list[Chain]:
    layers = [node for node in module.nodes() if node.op.has_free_weights]
    repeated = {node for alike in applications(layers) if len(alike) > 1 for node in alike}
    chains, taken = [], set[Node]()
    for layer in filter(mixes_channels, layers):
        steps = _steps_from(layer)
        chain = _with_surroundings(steps) if steps else None
        # A layer that is applied many times is stored once, which it no longer is if one application changes.
        if chain and repeated.isdisjoint((*chain.sorted_with, *chain.readers)) and taken.isdisjoint(chain.sorted_with):
            chains.append(chain)
            taken.update(chain.sorted_with)  # which can have only one order
    return chains


def _steps_from(layer: Node) -> list[Node]:
    steps = [layer]
    for kinds in (Table, Conv, (Table, Clamp)):
        user = steps[-1].users[0] if steps[-1].is_private else None
        if user is None or not isinstance(user.op, kinds) or not keeps_channels_apart(user):
            break
        steps.append(user)
    is_plain = not any(step.has_hints for step in steps)
    return steps if len(steps) >= 3 and is_plain and layer.shape[-1] > _HALF_BLOCK else []


def _with_surroundings(steps: list[Node]) -> Chain | None:
    """Follows the channels both ways, as through a squeeze-and-excite gate, until layers mix them."""
    members, readers, stack = dict[Node, None](), dict[Node, None](), [steps[0]]
    width = steps[0].shape[-1]
    while stack:
        node = stack.pop()
        if node in members:
            continue
        members[node] = None
        if node.exits or node.tie or node.shape[-1:] != (width,):
            return None
        if keeps_channels_apart(node) or isinstance(node.op, Mul):
            stack += node.inputs
        elif not mixes_channels(node):
            return None
        for user in node.users:
            if mixes_channels(user):
                readers[user] = None
            else:
                stack.append(user)
    return Chain(tuple(steps), tuple(members), tuple(readers))


def ranges_of(chain: Chain, calibration: Calibration) -> Tensor | None:
    """How far each channel of the table's result may reach on other samples than calibration's."""
    seen = calibration.seen[chain.table]
    if not seen.is_finite or not seen.channels or not seen.channels.has_ranges:
        return None
    channels = seen.channels
    return ((channels.high - channels.low) * channels.doubt).clamp(max=seen.high - min(seen.low, 0))


def possible_ends(width: int) -> list[int]:
    """Of a group. A layer of one block, as a stem often is, can only be cut into blocks that are half empty."""
    block = BLOCK if width > BLOCK else _HALF_BLOCK
    return [*range(block, width, block), width]


def best_cuts(ranges: Tensor, sensitivities: Tensor, count: int) -> tuple[list[int], float]:
    """Where to cut the sorted channels into `count` groups, and the share of the noise that then remains."""
    order = ranges.argsort(stable=True)
    squares = ranges[order].double().square().tolist()
    sums = [0.0, *sensitivities[order].double().cumsum(0).tolist()]
    width = len(order)
    # For each place that the groups so far can end at: their least noise, and their ends.
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for _ in range(count):
        longer = {}
        for end in possible_ends(width):
            options = [
                (noise + squares[end - 1] * (sums[end] - sums[start]), [*ends, end])
                for start, (noise, ends) in best.items()
                if start < end
            ]
            if options:
                longer[end] = min(options)
        best = longer
    noise, ends = best[width]
    return ends[:-1], noise / max(squares[-1] * sums[-1], 1e-300)


def in_groups(calibration: Calibration, cuts: Mapping[str, Sequence[int]], samples: Iterable[Sample]) -> Calibration:
    """`cuts` has, by a chain's name, the places in its sorted channels at which a new group begins."""
    chains = [chain for chain in find_chains(calibration.module) if chain.name in cuts]
    module = _sorted(calibration, chains)
    changed = {node.name for chain in chains for node in chain.sorted_with}
    small_ranges: list[Node] = []
    for method in module.methods:
        nodes = {node.name: node for node in method.graph.nodes()}
        for chain in (chain for chain in chains if chain.name in nodes):
            steps = [nodes[step.name] for step in chain.steps]
            groups = _by_groups(steps, cuts[chain.name])
            method.graph.replace(steps[-1], steps[-1].twin([group[-1] for group in groups], Concat(steps[-1].rank - 1)))
            small_ranges += [node for group in groups[:-1] for node in group[:2]]
            method.rewrites.append("a scale for each group of channels")
    module.freeze()
    known = {node.name: seen for node, seen in calibration.seen.items() if node.name not in changed}
    seen = observe(module, samples, set(module.nodes()), known=known)
    for node in small_ranges:
        seen[node].headroom = _HEADROOM
    return replace(calibration, module=module, seen=seen)


def _sorted(calibration: Calibration, chains: Sequence[Chain]) -> Module:
    """A copy that can be rewritten."""
    ops: dict[Node, Any] = {}
    orders: dict[Node, Tensor] = {}
    for chain in chains:
        ranges = ranges_of(chain, calibration)
        assert ranges is not None
        order = ranges.argsort(stable=True)
        for node in chain.sorted_with:
            orders[node] = order
            if not isinstance(node.op, Mul):
                ops[node] = ops.get(node, node.op).with_channels(order)
        for reader in chain.readers:
            ops[reader] = ops.get(reader, reader.op).with_inputs(order, torch.zeros(len(order)))

    def remake(node: Node, inputs: list[Node]) -> Node:
        twin = node.twin(inputs, ops.get(node))
        if node in orders:
            twin.example = node.example[..., orders[node]]
        return twin

    return calibration.module.copy(remake)


def _by_groups(steps: Sequence[Node], cuts: Sequence[int]) -> list[list[Node]]:
    """For each group, its own copy of the steps."""
    groups = []
    for start, stop in itertools.pairwise((0, *cuts, steps[0].shape[-1])):
        group, operand = [], steps[0].inputs[0]
        for step in steps:
            operand = step.twin([operand], step.op.with_channels(torch.arange(start, stop)))
            operand.name, operand.example = f"{step.name}[{start}:{stop}]", step.example[..., start:stop]
            group.append(operand)
        groups.append(group)
    return groups

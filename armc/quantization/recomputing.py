"""A layer that is computed twice: in 16 bits for the layer after it, and in 8 for readers much later.

A skip connection holds its tensor for most of a U-net, so 16 bits for all its readers would double the SRAM.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from armc.ir.graph import Node
from armc.ir.module import Module
from armc.quantization.calibration import Calibration

_MARK = " again"  # ends the name of a copy


@dataclass(frozen=True)
class Skip:
    steps: tuple[Node, ...]  # a layer, and its activation if it has one
    next_layer: Node  # the first of several readers

    @property
    def name(self) -> str:
        return self.steps[0].name


def find_skips(module: Module) -> list[Skip]:
    nodes = module.nodes()
    places = {node: place for place, node in enumerate(nodes)}
    skips = []
    for layer in (node for node in nodes if node.op.has_free_weights):
        steps = [layer]
        if layer.is_private and layer.users[0].op.pointwise and len(layer.users[0].inputs) == 1:
            steps.append(layer.users[0])
        readers = sorted(set(steps[-1].users), key=places.__getitem__)
        is_plain = not any(step.has_hints or step.tie for step in steps)
        if is_plain and len(readers) > 1 and readers[0].op.has_free_weights:
            skips.append(Skip(tuple(steps), readers[0]))
    return skips


def with_copies(calibration: Calibration, names: Collection[str]) -> Calibration:
    """The next layer of each skip that is named reads a copy of its steps."""
    module = calibration.module.copy()
    for skip in (skip for skip in find_skips(module) if skip.name in names):
        operand = skip.steps[0].inputs[0]
        for step in skip.steps:
            operand = step.twin([operand])
            operand.name += _MARK
        skip.next_layer.inputs = (operand,)
    for method in module.methods:
        method.graph.link()
    seen = {node.name: observer for node, observer in calibration.seen.items()}
    return replace(calibration, module=module.freeze(), seen={x: seen[original_name(x)] for x in module.nodes()})


def original_name(node: Node) -> str:
    return node.name.removesuffix(_MARK)


def is_copy(node: Node) -> bool:
    return node.name.endswith(_MARK)

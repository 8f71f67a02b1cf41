"""A plan in the making: what the passes of `planning` tell each other."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from armc.core.errors import Refusal
from armc.ir.graph import Node
from armc.ir.module import Module
from armc.ir.planned import Range
from armc.options import Options
from armc.quantization.observers import Observations
from armc.targets import Target


def has_cheap_int16(target: Target) -> bool:
    """Whether a rule may count on 16 bits. On a Cortex-M, only a flag or a measured gain spends them."""
    return target.has_int16 and not target.core


@dataclass(frozen=True)
class Overrides:
    """A caller's choices, by the names of nodes. They beat every preference, and no constraint."""

    bits: Mapping[str, int] = field(default_factory=dict)  # 8 or 16, for the node and all that share its scale
    weight_steps: Mapping[str, Tensor] = field(default_factory=dict)  # for each output channel, if its weights fit
    on_cpu: Mapping[str, Refusal] = field(default_factory=dict)


@dataclass
class Constraints:
    """What a right result depends on."""

    stored_as: dict[Node, str]  # the types that the user chose for inputs and outputs
    bounds: dict[Node, Range]
    refusals: dict[Node, Refusal]
    wide: set[Node] = field(default_factory=set)
    masks: set[Node] = field(default_factory=set)
    whole: set[Node] = field(default_factory=set)

    def refuse(self, nodes: Iterable[Node], refusal: Refusal) -> None:
        for node in nodes:
            self.refusals.setdefault(node, refusal)


class Draft:
    def __init__(self, module: Module, seen: Observations, options: Options, overrides: Overrides) -> None:
        self.module, self.nodes, self.seen, self.target = module, module.nodes(), seen, options.resolved_target
        ports = [pair for method in module.methods for pair in method.port_nodes]
        refusals = {node: node.op.refusal() or overrides.on_cpu.get(node.name) for node in self.nodes}
        self.hard = Constraints(
            {node: port.format.dtype.removeprefix("u") for port, node in ports if port.format.dtype},
            {node: node.bounds for node in self.nodes if node.bounds},
            {node: why for node, why in refusals.items() if why},
        )
        self.preferred_wide = {node for node in self.nodes if node.min_bits > 8}
        self.powers: set[Node] = set()  # sums of squares, whose quiet values matter as much as their loud ones
        self.features: set[Node] = set()  # from the logarithm of a power to an output
        self.distances: set[Node] = set()  # from a difference to an output that measures its size
        self.asked_narrow = {node for node in self.nodes if overrides.bits.get(node.name) == 8}
        self.widened = {node for node in self.nodes if overrides.bits.get(node.name) == 16}  # by measurement
        self.asked_wide = set(self.nodes if options.int16 else self.widened)
        for node in self.nodes:
            if any(origin.matching(options.int16_layer) for origin in node.origins):
                self.asked_wide.update((node, *node.inputs))
        self.asked_wide.update(x for x, origin in module.input_origins.items() if origin.matching(options.int16_layer))
        self.asked_wide -= self.asked_narrow

    def is_wide(self, node: Node) -> bool:
        return node in self.hard.wide or (node in self.preferred_wide and node not in self.asked_narrow)

    def has_hints(self, node: Node) -> bool:
        return self.is_wide(node) or node in self.hard.bounds

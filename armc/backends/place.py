"""Place and partition: every node goes to a delegate unless a trial of its lowering says why it cannot."""

import functools
from collections import defaultdict
from dataclasses import dataclass, field

from armc.backends import cortex_m, delegates
from armc.backends.emitter import Emitter
from armc.backends.lower import Refused, Region
from armc.backends.repair import build_region
from armc.core.dag import Graph
from armc.core.errors import ArmcError, Refusal
from armc.ir.graph import Lowering, Node
from armc.ops.movement import Pad
from armc.ops.portable import Portable, kernel_for
from armc.ops.prequantized import Dequantize, Quantize, Requantize
from armc.ops.views import Reshape
from armc.options import Options
from armc.pte.program import Tensor
from armc.targets import Core
from armc.tosa.autotuner import Autotuner


@dataclass
class Placement:
    steps: list[Region | Node]  # in the order in which they run
    on_cmsis: set[Node] = field(default_factory=set)
    on_quantized: set[Node] = field(default_factory=set)  # portable kernels that move int8 codes about

    @property
    def regions(self) -> list[Region]:
        return [step for step in self.steps if isinstance(step, Region) and step.compiled]


def is_view(node: Node) -> bool:
    """On the CPU these are another name for the same bytes, or the quantize step that an edge has anyway."""
    if isinstance(node.op, (Quantize, Dequantize)):
        return node.op.qparams.dtype != "uint8"
    return isinstance(node.op, (Reshape, Requantize))


def lowering_for(options: Options, *, optimize: bool = True) -> Lowering:
    price = functools.partial(delegates.price, options.vela) if options.vela else None
    return Lowering(options.resolved_target, Autotuner(price, optimize=optimize, npu=options.resolved_target.npu))


def place(graph: Graph[Node], options: Options, ctx: Lowering) -> Placement:
    for node in graph.nodes():
        if isinstance(node.op, Portable) and not kernel_for(node.op.call.func):
            raise ArmcError(
                f"{node.origins[0]} cannot be compiled: {node.refusal}, and ExecuTorch has no CPU kernel for it"
            )
    forced = {node for node in graph.nodes() if node.refusal}
    steps: list[Region | Node] = [node for node in graph.nodes() if node.inputs]
    while options.resolved_target.backend:
        try:
            steps = [
                build_region(ctx, options.vela, step) if isinstance(step, list) else step for step in _partition(graph)
            ]
            break
        except Refused as refused:
            for node, refusal in refused.refusals.items():
                node.refusal = refusal
    placement = Placement(steps)
    on_cpu = [step for step in steps if isinstance(step, Node) and step not in forced]
    misfits = {}
    for node in on_cpu:
        if options.core and (not is_view(node) or _changes_grid(node)):
            if misfit := _cmsis_refusal(node, options.core):
                misfits[node] = misfit
                node.refusal = node.refusal or (None if node.op.moves_data else misfit)
            else:
                placement.on_cmsis.add(node)
    for node in (node for node in on_cpu if node not in placement.on_cmsis):
        if _can_move_codes(node, placement):
            placement.on_quantized.add(node)
        elif not node.refusal:
            node.refusal = misfits.get(node)
    return placement


def _changes_grid(node: Node) -> bool:
    return isinstance(node.op, Requantize) and node.qparams != node.inputs[0].qparams and not node.inputs[0].refusal


def _partition(graph: Graph[Node]) -> list[list[Node] | Node]:
    """Rounds of CPU work and then one region. A node joins the earliest that it can, so none depends on a later one."""
    rounds: dict[Node, int] = {}
    on_cpu: dict[Node, bool] = {}
    for node in graph.nodes():
        sources = [x for x in node.inputs if not x.is_constant]
        on_cpu[node] = not sources or bool(node.refusal) or (is_view(node) and on_cpu[sources[0]])
        rounds[node] = max((rounds[x] + (on_cpu[node] and not on_cpu[x]) for x in sources), default=0)
    groups = defaultdict[tuple[int, bool], list[Node]](list)
    for node in (node for node in graph.nodes() if node.inputs):
        groups[rounds[node], not on_cpu[node]].append(node)
    steps: list[list[Node] | Node] = []
    for (_, is_region), nodes in sorted(groups.items()):
        beside_cpu = is_region and any(each.refusal for node in nodes for each in (*node.inputs, *node.users))
        if beside_cpu and all(node.op.moves_data for node in nodes):
            refusal = Refusal("it only moves data next to a CPU operator, which is not worth a delegate")
            raise Refused(dict.fromkeys(nodes, refusal))
        steps += [nodes] if is_region else nodes
    return steps


def _cmsis_refusal(node: Node, core: Core) -> Refusal | None:
    try:
        cortex_m.substitute(cortex_m.Kernels(Emitter(), core), node, [Tensor("int8", x.shape) for x in node.inputs])
    except Refusal as refusal:
        return refusal
    return None


def _can_move_codes(node: Node, placement: Placement) -> bool:
    """Worth it where the operands are quantized already, or where every reader wants them so."""

    def is_in_float(node: Node) -> bool:
        if isinstance(node.op, Reshape):
            return is_in_float(node.inputs[0])
        return not node.inputs or (
            bool(node.refusal) and node not in placement.on_cmsis and node not in placement.on_quantized
        )

    carried = node.op.carried(node)
    # Padding adds the real value zero, which a portable kernel would take for a code.
    if not node.op.moves_data or is_view(node) or isinstance(node.op, Pad) or not carried or not node.is_float:
        return False
    if not node.qparams.is_narrow or any(x.qparams != node.qparams for x in carried if not x.is_constant):
        return False
    is_wanted = not any(user.refusal and user not in placement.on_cmsis for user in node.users)
    is_wanted &= bool(node.users) or not any(x.inputs for x in carried)
    return is_wanted or not any(map(is_in_float, carried))

"""Place and partition: every node goes to a delegate unless a trial of its lowering says why it cannot."""

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from armc.backends import cortex_m, delegates
from armc.backends.emitter import Emitter
from armc.backends.lower import Refused, Region
from armc.backends.repair import build_region
from armc.core.dag import Graph
from armc.core.errors import ArmcError, AtTheEdge, Refusal
from armc.ir.flow import Block, Branch, Enter, Flow, made_by, structure
from armc.ir.graph import Lowering, Node
from armc.kernels import Call
from armc.ops.movement import Pad
from armc.ops.portable import Portable, kernel_for
from armc.ops.prequantized import Requantize
from armc.ops.views import Reshape
from armc.options import Options
from armc.schedule import Tensor
from armc.targets import Core, Target
from armc.tosa.autotuner import Autotuner, Choices, Costs


@dataclass(frozen=True)
class Boundary:
    """Where a branch, or the body of a loop, begins or ends."""

    flow: Flow
    branch: Branch
    opens: bool


@dataclass(frozen=True)
class Placement:
    steps: list[Region | Node | Boundary]  # in the order in which they run
    refusals: dict[Node, Refusal]  # why each of these is not where the user would want it
    on_kernels: set[Node] = field(default_factory=set)  # a Cortex-M's integer kernels
    only_in_c: set[Node] = field(default_factory=set)  # those among them whose kernels ExecuTorch lacks
    on_quantized: set[Node] = field(default_factory=set)  # portable kernels that move quantized values about

    @property
    def regions(self) -> list[Region]:
        return [step for step in self.steps if isinstance(step, Region) and step.compiled]

    @property
    def choices(self) -> Choices:
        return {site: form for region in self.regions for site, form in region.choices.items()}

    def falls_back(self, node: Node, target: Target) -> bool:
        """Whether a node that runs on the CPU was meant for a delegate, or on a Cortex-M to run in integers."""
        refusal = self.refusals.get(node)
        if not refusal or isinstance(refusal, AtTheEdge) or node.op.is_view:
            return False
        has_floats = any(each.is_float for each in (node, *node.inputs))
        return not target.core or (has_floats and node not in self.on_kernels and node not in self.on_quantized)


def costs_for(options: Options) -> Costs | None:
    return Costs(functools.partial(delegates.cost, options.vela)) if options.vela else None


def place(
    graph: Graph[Node],
    options: Options,
    costs: Costs | None,
    overrides: Choices | None = None,
    *,
    optimize: bool = True,
    checked: bool = True,
) -> Placement:
    """Of a graph to which a plan has been applied."""
    target = options.resolved_target
    ctx = Lowering(target, Autotuner(costs, overrides, optimize=optimize, npu=target.npu), checked)
    refusals = {node: node.plan.refusal for node in graph.nodes() if node.plan.refusal}
    for node, refusal in refusals.items():
        if isinstance(node.op, Portable) and not kernel_for(node.op.call.func):
            raise ArmcError(f"{node.origins[0]} cannot be compiled: {refusal}, and ExecuTorch has no CPU kernel for it")
    whole = structure(graph)
    steps = list(_flattened(whole, lambda block: block.steps))
    while target.backend:
        try:
            parts = list(_flattened(whole, functools.partial(_partition, refused=refusals)))
            steps = [build_region(ctx, options.vela, part) if isinstance(part, list) else part for part in parts]
            break
        except Refused as refused:
            refusals |= refused.refusals
    placement = Placement(steps, refusals)
    _choose_cpu_kernels(placement, options)
    return placement


def _flattened(block: Block, parts_of: Callable[[Block], Sequence[Any]]) -> Iterator[Any]:
    """The parts of a block, with those of each branch between its boundaries."""
    for part in parts_of(block):
        if not isinstance(part, Flow):
            yield part
            continue
        for branch, inner in part.branches.items():
            yield from (Boundary(part, branch, True), *_flattened(inner, parts_of), Boundary(part, branch, False))


def _choose_cpu_kernels(placement: Placement, options: Options) -> None:
    core, is_cortex_m = options.core, options.resolved_target.core is not None
    on_cpu = [step for step in placement.steps if isinstance(step, Node) and not step.plan.refusal]
    refusals, misfits = placement.refusals, {}
    for node in on_cpu:
        is_rescale = isinstance(node.op, Requantize) and node.qparams != node.inputs[0].qparams
        if core and (not node.op.is_view or (is_rescale and node.inputs[0] not in refusals)):
            try:
                calls = _kernel_calls(node, core, allows_int16=is_cortex_m)
            except Refusal as misfit:
                misfits[node] = misfit
                if not node.op.moves_data:
                    refusals.setdefault(node, misfit)
                continue
            placement.on_kernels.add(node)
            if any(call.is_only_in_c for call in calls):
                placement.only_in_c.add(node)
    for node in (node for node in on_cpu if node not in placement.on_kernels):
        if _can_stay_quantized(node, placement, requantizes=is_cortex_m):
            placement.on_quantized.add(node)
        elif node in misfits:
            refusals.setdefault(node, misfits[node])


def _partition(block: Block, refused: Container[Node]) -> list[list[Node] | Node | Flow]:
    """Rounds of CPU work and then one region. A node joins the earliest that it can, so none depends on a later one."""
    rounds: dict[Node, int] = {}
    delegated: set[Node] = set()
    groups = defaultdict[tuple[int, bool], list[Any]](list)
    for step in block.steps:
        sources = [x for x in step.inputs if not x.is_constant]
        on_cpu = isinstance(step, Flow) or not sources or step in refused
        if isinstance(step, Node) and step.op.is_view and not on_cpu:
            on_cpu = sources[0] not in delegated and not _rescales_past_gate(step, refused)
        number = max((rounds.get(x, 0) + (on_cpu and x in delegated) for x in sources), default=0)
        rounds |= dict.fromkeys(made_by(step), number)
        delegated.update(() if on_cpu else made_by(step))
        groups[number, not on_cpu].append(step)
    steps: list[list[Node] | Node | Flow] = []
    for (_, is_region), nodes in sorted(groups.items()):
        beside_cpu = is_region and any(each in refused for node in nodes for each in (*node.inputs, *node.users))
        if beside_cpu and all(node.op.moves_data for node in nodes):
            refusal = Refusal("it only moves data next to a CPU operator, which is not worth a delegate")
            raise Refused(dict.fromkeys(nodes, refusal))
        steps += [nodes] if is_region else nodes
    return steps


def _rescales_past_gate(node: Node, refused: Container[Node]) -> bool:
    """Whether quantized values change their scale, which the CPU could do only by way of floats."""
    origin = source = node.inputs[0]
    while isinstance(origin.op, Enter):
        (origin,) = origin.inputs
    is_quantized = origin not in refused and bool(origin.inputs or origin.op.is_gate)
    return source.op.is_gate and is_quantized and node.op == Requantize() and node.qparams != source.qparams


def _kernel_calls(node: Node, core: Core, *, allows_int16: bool) -> list[Call]:
    """A trial. Raises Refusal."""
    if not allows_int16 and any(each.qparams.dtype == "int16" for each in (node, *node.inputs)):
        raise Refusal("beside an NPU, the CPU's integer kernels take int8 and not int16")
    emitter = Emitter()
    operands = [Tensor(x.qparams.dtype if x.qparams.is_narrow else "int8", x.shape) for x in node.inputs]
    cortex_m.substitute(cortex_m.Kernels(emitter, core), node, operands)
    return [step for step in emitter.method.steps if isinstance(step, Call)]


def _can_stay_quantized(node: Node, placement: Placement, *, requantizes: bool) -> bool:
    """Worth it where the operands are quantized already, or where every reader wants them so."""

    def is_in_float(node: Node) -> bool:
        if isinstance(node.op, Reshape):
            return is_in_float(node.inputs[0])
        return not node.inputs or (
            node in placement.refusals and node not in placement.on_kernels and node not in placement.on_quantized
        )

    carried = node.op.carried(node)
    # Padding adds the real value zero, which a portable kernel would take for a quantized value.
    if not node.op.moves_data or node.op.is_view or isinstance(node.op, Pad) or not carried or not node.is_float:
        return False
    unlike = [x.qparams for x in carried if not x.is_constant and x.qparams != node.qparams]
    if not node.qparams.is_narrow or any(not (requantizes and qparams.is_narrow) for qparams in unlike):
        return False
    is_wanted = not any(user in placement.refusals and user not in placement.on_kernels for user in node.users)
    is_wanted &= bool(node.users) or not any(x.inputs for x in carried)
    return is_wanted or not any(map(is_in_float, carried))

"""The facts about a compiled method that go into its record."""

import hashlib
import math
from collections import Counter, defaultdict

import numpy as np

from armc.backends.emitter import dtype_name
from armc.backends.lower import Region
from armc.backends.place import Boundary, Placement
from armc.core.dag import EDGE, Origin
from armc.diagnostics.limits import bound_of, cycles_by_use
from armc.facts.report import Branch, Delegate, Facts, Layer, Port, Undelegated
from armc.ir import module as ir
from armc.ir.graph import Node
from armc.ops.views import Reshape
from armc.options import Options
from armc.schedule import Role, Schedule


def describe(method: ir.Method, placement: Placement, schedule: Schedule, options: Options) -> Facts:
    graph = method.graph
    units = _units(placement, options)
    fallbacks = {step.origin for step in schedule.steps if step.role == Role.FALLBACK}
    undelegated: dict[Origin, Undelegated] = {}
    only_movement = set(fallbacks)
    for node, unit in units.items():
        origin, refusal = next(iter(node.origins), EDGE), placement.refusals.get(node)
        if origin in fallbacks and refusal and placement.falls_back(node, options.resolved_target):
            place = origin.operator, origin.module, origin.source
            # A transpose beside a refused convolution is refused too, and has less to tell.
            if origin not in undelegated or (origin in only_movement and not node.op.moves_data):
                undelegated[origin] = Undelegated(*place, refusal.reason, refusal.advice, unit)
            if not node.op.moves_data:
                only_movement.discard(origin)
    done = {origin for node, unit in units.items() if unit != "portable" for origin in node.origins}
    delegated = Counter(origin.operator for origin in method.origins if origin in done and origin not in undelegated)
    forms = [name for region in placement.regions for name in region.rewrites]
    edges = len(method.inputs), len(method.outputs)
    return Facts(
        method.name,
        [_delegate(region) for region in placement.regions],
        dict(delegated.most_common()),
        list(undelegated.values()),
        _layers(method, placement, schedule, units),
        [_port(port, node) for port, node in zip(method.inputs, graph.inputs[: edges[0]], strict=True)],
        [_port(port, node) for port, node in zip(method.outputs, graph.outputs[: edges[1]], strict=True)],
        [_port(state, read) for state, (read, _) in zip(method.states, method.state_nodes, strict=True)],
        dict(Counter([*method.rewrites, *forms]).most_common()),
        branches=[_branch(step) for step in placement.steps if isinstance(step, Boundary) and step.opens],
        stream=method.stream,
    )


def _units(placement: Placement, options: Options) -> dict[Node, str]:
    units = {}
    for step in placement.steps:
        if isinstance(step, Region):
            units.update(dict.fromkeys(step.nodes, "npu" if options.vela else "delegate"))
        elif isinstance(step, Node):
            as_planned = options.resolved_target.core and (step in placement.on_quantized or step.op.is_view)
            units[step] = "cmsis-nn" if step in placement.on_kernels or as_planned else "portable"
    return units


def _branch(at: Boundary) -> Branch:
    fork = at.flow.fork
    iterations = at.flow.iteration.plan.seen if fork.is_loop else None
    return Branch(at.branch.name, fork.origin.module, fork.origin.source, int(iterations[1]) if iterations else None)


def _delegate(region: Region) -> Delegate:
    assert region.compiled
    delegate, vela = region.compiled.delegate, region.compiled.vela
    hashes = [hashlib.sha256(data).hexdigest() for data in (delegate.blob, region.tosa.data)]
    described = Delegate(delegate.backend, len(delegate.blob), sha256=hashes[0], tosa_sha256=hashes[1])
    if vela:
        described.scratch_bytes, described.fast_scratch_bytes = vela.scratch, vela.fast_scratch
        described.npu_cycles, described.checked_inputs = vela.cycles, region.checked_inputs
        described.decoder_wait_cycles, described.cycles_by_use = vela.decoder_waits, cycles_by_use(vela)
        described.floor_cycles = vela.settings.npu.cycles_for(sum(node.op.products(node) for node in region.nodes))
    return described


def _port(edge: ir.Port | ir.State, node: Node) -> Port:
    port = Port(edge.name, dtype_name(node.dtype), list(node.shape))
    if edge.qparams:
        port.scale, port.zero_point = edge.qparams.scale, edge.qparams.zero_point
    if isinstance(edge, ir.Port):
        port.range = _stored_range(edge, node) if edge.slot else None
        port.layout = "nhwc" if edge.format.nhwc else None
        port.pixels = edge.format.pixels
        port.mean, port.std = (list(values) if values else None for values in (edge.format.mean, edge.format.std))
    else:
        port.layout = edge.layout
    return port


def _stored_range(port: ir.Port, node: Node) -> list[float] | None:
    if not node.plan.seen or not all(map(math.isfinite, node.plan.seen)):
        return None
    ends = np.array(node.plan.seen)
    return [float(end) for end in (port.qparams.encode(ends) if port.qparams else ends)]


def _layers(method: ir.Method, placement: Placement, schedule: Schedule, units: dict[Node, str]) -> list[Layer]:
    places: dict[Origin, int] = {}
    layers: list[Layer] = []
    sources: dict[Node, set[int]] = {}
    products: Counter[int] = Counter()
    for node in method.graph.nodes():
        sources[node] = {place for x in node.inputs for place in sources[x]}
        if node in units and not isinstance(node.op, Reshape) and (node.origins or not node.op.is_view):
            origin = next(iter(node.origins), EDGE)
            place = places.setdefault(origin, len(layers))
            if place == len(layers):
                layers.append(Layer(origin.operator, origin.module, origin.source, units[node], []))
            layer = layers[place]
            layer.reads = sorted({*layer.reads, *sources[node]} - {place})
            layer.runs_on = units[node] if node in placement.refusals else layer.runs_on
            sources[node] = {place}
            products[place] += node.op.products(node)
    for at, step in enumerate(schedule.steps):
        if step.origin in places:
            layers[places[step.origin]].steps.append(at)
    bounds = defaultdict[int, Counter[str]](Counter)
    for region in placement.regions:
        vela = region.compiled.vela if region.compiled else None
        if vela:
            operators = {row["id"]: int(row["ext_key"]) for row in vela.tables.get("source", [])}
            for row in vela.tables.get("perf", []):
                value = region.tosa.operators[operators.get(row["source_id"], -1)]
                origin = next((each for each in (value.origins if value else ()) if each in places), EDGE)
                place = places.setdefault(origin, len(layers))
                if place == len(layers):
                    layers.append(Layer(origin.operator, "", "", "npu", []))
                layer = layers[place]
                bounds[place][bound_of(row, vela.settings) if products[place] else "elementwise"] += int(
                    row["op_cycles"]
                )
                layer.bound = bounds[place].most_common(1)[0][0]
                layer.floor_cycles = vela.settings.npu.cycles_for(products[place])
                layer.npu_cycles = (layer.npu_cycles or 0) + int(row["op_cycles"])
                layer.sram_bytes = max(layer.sram_bytes or 0, int(row["staging_usage"]))
    return layers

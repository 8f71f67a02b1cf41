"""Lower, legalize and emit: one region of primitives as a TOSA graph, and then as a delegate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from armc.backends.delegates import Compiled, compile_tosa
from armc.backends.stream_check import check_stream
from armc.core.dag import Graph, ordered
from armc.core.errors import InternalError, Refusal
from armc.core.qparams import INT8, QParams
from armc.ir.graph import Lowering, Node, Scaling
from armc.targets import Target
from armc.targets.vela import Vela
from armc.tosa import build
from armc.tosa.autotuner import Choices, Rival, Site
from armc.tosa.dialect import MAX_RANK, InvalidTosa, Value
from armc.tosa.rescales import legalize
from armc.tosa.serialize import Serialized, serialize
from armc.tosa.tuning import tune

# With this zero point and none after it, Vela can make the change of sign a part of the layer that reads it.
UNSIGNED = QParams("uint8", 1, 128)
# Copies of an operator's operands and of its result, across which Vela fuses nothing.
BARRIERS = {
    "barrier before a miscompiled operator": (True, False),
    "barrier after a miscompiled operator": (False, True),
    "barriers around a miscompiled operator": (True, True),
}


class Refused(Exception):
    def __init__(self, refusals: dict[Node, Refusal]) -> None:
        self.refusals = refusals


def port_dtype(node: Node) -> str:
    """The type in which a tensor enters or leaves a delegate."""
    return "uint8" if node.qparams == QParams("int8", 1, -128) and not node.is_float else node.qparams.dtype


@dataclass
class Region:
    nodes: list[Node]
    inputs: list[Node]
    results: dict[Node, Value]  # the output that holds each node that is read outside
    passed: dict[Node, Node]  # nodes that are only another view of an input
    graph: Graph[Value]
    tosa: Serialized
    rewrites: list[str]
    choices: Choices
    rivals: Mapping[Site, list[Rival]]
    compiled: Compiled | None = None  # None if it only hands its inputs on
    checked_inputs: int | None = None

    def compile(self, target: Target, vela: Vela | None) -> None:
        if self.graph.outputs:
            sizes = (
                [x.size * x.qparams.storage.itemsize for x in side] for side in (self.graph.inputs, self.graph.outputs)
            )
            self.compiled = compile_tosa(target, vela, self.tosa.data, *sizes)

    def check(self) -> None:
        """Raises Miscompiled."""
        if self.compiled and self.compiled.vela:
            blob, fast_scratch = self.compiled.delegate.blob, self.compiled.vela.fast_scratch
            self.checked_inputs = check_stream(blob, fast_scratch, self.graph, self.inputs)


def lower(ctx: Lowering, nodes: Sequence[Node]) -> Region:
    """Raises Refused for what the lowerings refuse, and Refusal for what only shows in the graph as a whole."""
    inside, values, ports = set(nodes), dict[Node, Value](), dict[Value, Node]()
    refusals, lowered = {}, set[Value]()
    ctx.choose.used, ctx.choose.chosen, ctx.choose.rivals = [], {}, {}
    for node in nodes:
        for x in node.inputs:
            if x not in values and not x.is_constant:
                port, values[x] = _entry(ctx, x)
                _note_readers(ctx, x, values[x])
                ports[port] = x
        try:
            value = _lowered(ctx, node, [_constant(x, node) if x.is_constant else values[x] for x in node.inputs])
            if (value.shape, value.qparams) != (node.shape or (1,), node.qparams):
                raise InvalidTosa(f"it gives {value.shape} {value.qparams}, not {node.shape} {node.qparams}")
        except Refusal as refusal:
            refusals[node], value = refusal, build.placeholder(node.shape, node.qparams)
        except InvalidTosa as fault:
            raise InternalError("lower", f"{', '.join(map(str, node.origins[:1]))}: {fault}") from fault
        values[node] = value
        _note_readers(ctx, node, value)
        for made in ordered([value], lowered):
            lowered.add(made)
            made.origins = node.origins
            if ctx.target.npu and made.op != "RESHAPE":
                for operand in made.inputs:
                    build.viewed(operand).read_as = build.viewed(operand).read_as or operand.shape
    if refusals:
        raise Refused(refusals)

    leaving = [node for node in nodes if node.exits or any(user not in inside for user in node.users)]
    graph = Graph(list(ports), [_exit(ctx, node, values[node]) for node in leaving])
    try:
        legalize(graph)
        if ctx.target.npu:
            tune(graph, ctx.choose, nodes[0].name)
    except InvalidTosa as fault:
        raise InternalError("legalize", fault) from fault
    # Tensors that are the same bytes cross the boundary once.
    outputs: dict[Value, Value] = {}
    for value in graph.outputs:
        if build.viewed(value).op != "INPUT":
            outputs.setdefault(
                build.viewed(value), Value("IDENTITY", [value], value.qparams) if value.op == "CONST" else value
            )
    results = {
        node: outputs.get(build.viewed(value), build.viewed(value))
        for node, value in zip(leaving, graph.outputs, strict=True)
    }
    used = set(ordered(outputs.values()))
    graph = Graph([port for port in ports if port in used], list(outputs.values()))
    passed = {node: ports[value] for node, value in results.items() if value in ports}
    return Region(
        list(nodes),
        [ports[port] for port in graph.inputs],
        results,
        passed,
        graph,
        serialize(graph),
        ctx.choose.used,
        ctx.choose.chosen,
        ctx.choose.rivals,
    )


def barrier_site(node: Node) -> Site:
    return Site(node.name, -1)


def _lowered(ctx: Lowering, node: Node, operands: list[Value]) -> Value:
    barrier, ctx.choose.next_site = ctx.choose.overrides.get(barrier_site(node)), Site(node.name, 0)
    before, after = BARRIERS.get(barrier or "", (False, False))
    if barrier:
        ctx.choose.used.append(barrier)
        ctx.choose.chosen[barrier_site(node)] = barrier
    value = node.op.lower(ctx, node, *(build.copied(x) if before and x.op != "CONST" else x for x in operands))
    return build.copied(value) if after else value


def _note_readers(ctx: Lowering, node: Node, value: Value) -> None:
    if len(set(node.users)) > 1:
        ctx.choose.shared.add(build.viewed(value))


def _entry(ctx: Lowering, node: Node) -> tuple[Value, Value]:
    shape = node.shape if node.rank <= MAX_RANK else (node.size,)
    if ctx.target.npu and node.rank != 4:  # other consumers of TOSA want the model's own shapes
        shape = build.four_axes(shape)
    if port_dtype(node) == "uint8":
        port = build.placeholder(shape, UNSIGNED)
        return port, build.reshape(build.rescale(port, 1, INT8), node.shape, node.qparams)
    port = build.placeholder(shape, node.qparams)
    return port, build.reshape(port, node.shape)


def _exit(ctx: Lowering, node: Node, value: Value) -> Value:
    value = build.as_produced(value) if ctx.target.npu or value.rank > MAX_RANK else value
    if port_dtype(node) != "uint8":
        return value
    unsigned = build.requantize(value, QParams("uint8"))
    build.viewed(unsigned).inherit(node.origins)  # the operator that gives uint8 pays for the change of sign
    return unsigned


def _constant(x: Node, user: Node) -> Value:
    is_joined = user.op.scaling is Scaling.JOIN and x in user.op.carried(user)
    return build.constant(x.example.numpy(), user.qparams if is_joined else x.qparams)

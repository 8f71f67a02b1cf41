"""A plan as the back ends read it: a copy of the module in which each node has its part of the plan."""

from collections.abc import Hashable
from dataclasses import replace

from armc.core.qparams import QParams
from armc.ir.graph import Input, Node
from armc.ir.module import Method, Module, Port, State
from armc.ir.planned import TensorPlan
from armc.ops.prequantized import Dequantize, Quantize
from armc.quantization.planning import Plan
from armc.quantization.recomputing import original_name
from armc.quantization.scales import integer_qparams


def apply(plan: Plan, *, fold_state: bool = True) -> Module:
    # A layer that runs in float keeps its float weights.
    layers = {node: layer for node, layer in plan.layers.items() if not plan.tensors[node].refusal}
    twins: dict[Hashable, Node] = {}

    def planned(node: Node, inputs: list[Node]) -> Node:
        """A layer is computed twice only if its copy has another scale."""
        twin = node.twin(inputs, layers.get(node), plan.tensors[node])
        return twins.setdefault((original_name(node), twin.qparams, *inputs), twin)

    module = plan.module.copy(planned)
    # State that operators on the CPU use in float gains nothing from being rounded.
    folded = {
        name
        for name, uses in module.state_nodes.items()
        if fold_state
        and all(node.qparams.is_narrow and node.is_float and not node.plan.refusal for use in uses for node in use)
    }
    for method in module.methods:
        _store_quantized(method, folded)
    return module.freeze()


def _store_quantized(method: Method, states: set[str]) -> None:
    """Integer inputs, outputs and state leave nothing for the CPU to convert."""
    graph = method.graph
    results: list[Port | State] = [*method.outputs, *method.states]
    for index, edge in enumerate(results):
        if edge.name in states if isinstance(edge, State) else edge.format.dtype:
            real = graph.outputs[index]
            read = method.state_nodes[index - len(method.outputs)][0] if isinstance(edge, State) else real
            op = Quantize(_stored_as(edge, read))
            example = op.evaluate(real.example)
            graph.outputs[index] = Node(op, [real], example, TensorPlan(integer_qparams(example.dtype)))
    graph.link()
    arguments: list[Port | State] = [*method.inputs, *method.states]
    for index, edge in enumerate(arguments):
        if edge.name in states if isinstance(edge, State) else edge.format.dtype:
            real = graph.inputs[index]
            qparams = _stored_as(edge, real)
            example = Quantize(qparams).evaluate(real.example)
            stored = Node(Input(edge.name), (), example, TensorPlan(integer_qparams(example.dtype)))
            plan = replace(real.plan, refusal=None)
            graph.replace(real, Node(Dequantize(qparams), [stored], real.example, plan))
            graph.inputs[index] = stored
            graph.link()


def _stored_as(edge: Port | State, node: Node) -> QParams:
    edge.qparams = node.qparams
    if isinstance(edge, Port) and edge.format.dtype == "uint8":
        edge.qparams = QParams("uint8", node.qparams.scale, node.qparams.zero_point + 128)
    return edge.qparams

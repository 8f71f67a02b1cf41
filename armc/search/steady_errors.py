"""Takes the steady part of the activations' rounding errors out of the next layer's bias.

Many pixels of a channel often hold one value, such as its bias after a ReLU. They all round the same way, and no
later mean averages that away. A new bias changes how the next tensor rounds, so the layers are corrected in order.
"""

from collections import Counter, defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from armc.data.samples import Samples
from armc.data.sampling import spread
from armc.ir.graph import Node
from armc.ir.module import Method
from armc.ir.walk import walk
from armc.ops.convolution import Conv
from armc.quantization.planning import Plan
from armc.quantization.simulator import Simulator, in_float
from armc.quantization.weights import applications
from armc.targets import Target

_VALUES, _FEWEST_SAMPLES, _MOST_SAMPLES = 2**23, 8, 48


def without_steady_errors(plan: Plan, samples: Samples, target: Target) -> Plan:
    """The plan itself for a model with state, branches or loops, whose samples cannot all run side by side."""
    module = plan.module
    if module.states or any(node.op.is_gate for node in module.nodes()):
        return plan
    values = max(sum(node.size for node in module.nodes() if node.inputs), 1)
    count = min(max(_VALUES // values, _FEWEST_SAMPLES), _MOST_SAMPLES)
    calls = defaultdict[str, list[list[Tensor]]](list)
    for _, method, inputs in module.calls(spread(samples, count, has_state=False)):
        calls[method.name].append(inputs)
    layers = dict(plan.layers)
    for method in module.methods:
        if len(calls[method.name]) >= _FEWEST_SAMPLES:
            _correct(plan, method, calls[method.name], layers, target)
    return plan if all(layers[node] is plan.layers[node] for node in layers) else replace(plan, layers=layers)


def _correct(plan: Plan, method: Method, calls: list[list[Tensor]], layers: dict[Node, Conv], target: Target) -> None:
    simulator = Simulator(plan, target, layers=layers)
    # A layer that is applied many times is stored once, which it no longer is with a bias for each application.
    correctable = {alike[0] for alike in applications(list(layers)) if len(alike) == 1 and _may_change(alike[0], plan)}
    unrounded: dict[Node, Tensor] = {}  # each tensor as it would be with no rounding since the last layer
    reads = Counter[Node]()

    def step(node: Node, operands: list[Tensor]) -> Tensor:
        exact = [unrounded.get(x, value) for x, value in zip(node.inputs, operands, strict=False)] or operands
        if node in correctable:
            layer = layers[node]
            errors = simulator.operands(node, operands)[0] - exact[0]
            effects = in_float(node, [errors], replace(layer, bias=torch.zeros_like(layer.bias)))
            layers[node] = replace(layer, bias=layer.bias - _steady_part(effects))
        result = simulator(node, operands)
        if node in layers:
            unrounded[node] = in_float(node, simulator.operands(node, operands), layers[node])
        elif node.is_float and all(x.is_float for x in node.inputs):
            unrounded[node] = in_float(node, exact)
        for x in node.inputs:
            reads[x] += 1
            if reads[x] == len(x.users):
                unrounded.pop(x, None)
        return result

    walk(method.graph, [torch.stack(column) for column in zip(*calls, strict=True)], step, len(calls))


def _may_change(node: Node, plan: Plan) -> bool:
    tensor, operand = plan.tensors[node], plan.tensors[node.inputs[0]]
    is_rounded = operand.qparams.dtype == "int8" and not tensor.refusal and not tensor.is_whole
    return node.op.has_free_weights and is_rounded and not node.inputs[0].is_constant


def _steady_part(effects: Tensor) -> Tensor:
    """Each channel's mean, shrunk as far as it may be the chance of these samples."""
    by_sample = effects.reshape(len(effects), -1, effects.shape[-1]).mean(1)
    mean, chance = by_sample.mean(0), by_sample.var(0) / len(by_sample)
    return (mean * (1 - 2 * chance / mean.square()).clamp(min=0)).nan_to_num(0, 0, 0)

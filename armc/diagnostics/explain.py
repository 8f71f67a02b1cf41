"""For --explain-error: the error that each layer adds, as the plan's simulator measures it."""

import math
import shlex
from collections import defaultdict
from dataclasses import replace

from armc.core.dag import EDGE, Origin
from armc.data.samples import Samples
from armc.facts.report import LayerError
from armc.ir.graph import Node, Scaling
from armc.ir.module import Module
from armc.ops.convolution import Conv
from armc.quantization.calibration import Calibration
from armc.quantization.planning import Plan
from armc.quantization.simulator import Batches, Outputs, Simulator, squares
from armc.quantization.weights import outlier_ratio
from armc.targets import Target

_OUTLIER = 5
_SAMPLES, _LAYERS = 8, 200
_QUIETEST = 0.01  # of the mean power: a channel under it, such as a rare class, counts as that loud


def layer_errors(
    original: Module, calibration: Calibration, plan: Plan, tests: Samples, count: int, target: Target
) -> list[LayerError]:
    """Quantize one layer at a time, its weights and its results, and measure the outputs."""
    module = plan.module
    batches = Batches(module, tests, min(max(count, 2), _SAMPLES * (4 if module.states else 1)))
    expected, groups, noises = batches.run(module), _rounding_groups(plan), {}
    for origin, nodes in groups.items():
        names = {node.name for node in nodes}
        layers = {x: op for x, op in plan.layers.items() if calibration.coarsened_by.get(x.name, x.name) in names}
        noises[origin] = _noise(module, expected, batches.run(module, Simulator(plan, target, nodes, layers)))
    outliers = {node.name: outlier_ratio(node.op) for node in original.nodes() if isinstance(node.op, Conv)}
    ranked = []
    for origin, noise in noises.items():
        outlier = max(outliers.get(node.name, 1) for node in groups[origin])
        figures = round(-10 * math.log10(noise), 1), round(noise / sum(noises.values()), 4)
        can_widen = target.has_int16 and any(plan.tensors[node].qparams.dtype == "int8" for node in groups[origin])
        place, advice = (origin.operator, origin.module, origin.source), _remedy(origin, can_widen)
        ranked.append(LayerError(*place, *figures, advice, round(outlier, 1) if outlier >= _OUTLIER else None))
    return sorted(ranked, key=lambda each: each.snr_db)[:_LAYERS]


def _noise(module: Module, expected: Outputs, actual: Outputs) -> float:
    """Of the worst output, relative to each channel's own power, since one loud channel would hide the others."""
    noise, ports = 1e-20, {method.name: method.outputs for method in module.methods}
    for (name, number), wanted in expected.items():
        axis = 2 if wanted.dim() == 5 and not ports[name][number].format.nhwc else -1
        powers = (
            each.movedim(axis, 0) if wanted.dim() > 1 else each[None] for each in squares(wanted, actual[name, number])
        )
        signal, error = (each.flatten(1).sum(1) for each in powers)
        noise = max(noise, float((error / signal.clamp(min=max(_QUIETEST * float(signal.mean()), 1e-30))).mean()))
    return min(noise, 1e20)


def _rounding_groups(plan: Plan) -> dict[Origin, set[Node]]:
    """The nodes that round, by the place in the model that the user would name."""
    groups, inputs = defaultdict[Origin, set[Node]](set), plan.module.input_origins
    for node, tensor in plan.tensors.items():
        if not node.is_float or tensor.refusal or node.op.scaling is Scaling.PICK or node.is_constant:
            continue
        carried = (plan.tensors[x].qparams for x in node.op.carried(node))
        if node.op.scaling is not Scaling.JOIN or any(qparams != tensor.qparams for qparams in carried):
            groups[replace(node.origins[0], index=0) if node.origins else inputs.get(node, EDGE)].add(node)
    return groups


def _remedy(origin: Origin, can_widen: bool) -> str:
    """The flag that names it. An input has no work to leave to the CPU."""
    name = origin.module or origin.source
    if not name:
        return shlex.join(["--int16-layer", origin.aliases[-1]]) if can_widen and origin.aliases else ""
    return shlex.join(["--int16-layer" if can_widen else "--cpu-layer", name])

"""Why is it wrong? Warnings that come by default, and the error that each layer adds."""

import itertools
import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from armc.core.dag import Origin
from armc.data.samples import Samples
from armc.ir.graph import Node, Scaling
from armc.ir.module import Network
from armc.ops.convolution import Conv
from armc.ops.movement import Concat
from armc.ops.prequantized import fake_quantize
from armc.options import Options
from armc.pipeline.verify import Error
from armc.report.model import POOR_DB, Accuracy, LayerError
from armc.report.words import plural
from armc.targets import Target

_FEW_STEPS = 12  # a part of a tensor that spans fewer of its codes has lost most of its meaning
_OVERSHOOT = 0.25  # of the calibrated range
_OUTLIER = 5
_EXPLAINED_SAMPLES, _EXPLAINED_LAYERS = 8, 200


def _where(node: Node) -> str:
    name = getattr(node.op, "name", "input")
    return str(node.origins[0]) if node.origins else "the input" if name == "input" else f"the input {name}"


def range_warnings(network: Network, tests: Samples | None, count: int) -> Iterator[str]:
    nodes = [node for node in network.graph.nodes() if node.is_float and node.qparams.is_narrow and not node.refusal]
    yield from itertools.islice(filter(None, map(_mixed_ranges, nodes)), 3)
    if tests is None:
        return
    watched = {node for node in nodes if node.statistics and node.statistics.counts is not None and not node.bounds}
    worst: dict[Node, tuple[float, float]] = {}
    watched |= {node for node in nodes if not node.inputs and not node.is_constant}

    def watch(node: Node, result: Tensor, _: list[Tensor]) -> Tensor:
        if node in watched and node.statistics:
            (seen_low, seen_high), (low, high) = node.statistics.range, map(float, torch.aminmax(result))
            floor, ceiling = min(seen_low, node.qparams.bounds[0]), max(seen_high, node.qparams.bounds[1])
            beyond = max(floor - low, high - ceiling) / (ceiling - floor)
            if beyond > max(_OVERSHOOT, worst.get(node, (0,))[0]):
                worst[node] = beyond, low if floor - low > high - ceiling else high
        return result

    for _ in itertools.islice(network.run(tests, watch), count):
        pass
    if node := next((node for node in nodes if node in worst), None):
        assert node.statistics
        low, high = node.statistics.range
        others = f", and {plural(len(worst) - 1, 'later tensor')} too" * (len(worst) > 1)
        yield (
            f"test samples leave the calibrated range: {_where(node)} reaches {worst[node][1]:.3g}, where calibration "
            f"saw {low:.3g} to {high:.3g}{others}. Such values are clipped: calibrate on samples like them."
        )


def _mixed_ranges(node: Node) -> str | None:
    if not isinstance(node.op, Concat):
        return None
    ranges = [x.statistics.range for x in node.inputs if x.statistics and not x.is_constant]
    spans = [(high - low, low, high) for low, high in ranges if high > low]
    if (
        len(spans) < 2
        or (steps := min(spans)[0] / node.qparams.scale) >= _FEW_STEPS
        or max(spans)[0] < 4 * min(spans)[0]
    ):
        return None
    (_, *small), (_, *large) = min(spans), max(spans)
    return (
        f"{_where(node)} joins parts of very different ranges, {small[0]:.3g} to {small[1]:.3g} and {large[0]:.3g} to "
        f"{large[1]:.3g}. The smaller keeps {max(round(steps), 1)} of the {node.qparams.dtype} steps, so it is ruined "
        "even if the overall error looks fine. Return the parts as separate outputs, or scale them alike."
    )


def accuracy_warnings(accuracy: Accuracy, options: Options) -> Iterator[str]:
    remedies = ["more samples for calibration"]
    if options.resolved_target.has_int16 and not options.int16:
        remedies.append("--int16")
    if not options.explain_error:
        remedies.append("--explain-error")
    advice = f"Try {', or '.join(remedies)}"
    for output in accuracy.outputs:
        if output.snr_db < POOR_DB:
            yield f"{output.name} is poor: {output.snr_db:.1f} dB against the float model. {advice}."


def layer_errors(
    network: Network, layers: Mapping[Node, Conv], tests: Samples, count: int, target: Target
) -> list[LayerError]:
    """Quantize one layer at a time in the float graph, its weights and its results, and measure the outputs."""
    groups = defaultdict[Origin, set[Node]](set)
    for node in network.graph.nodes():
        if node.is_float and not node.refusal and node.op.scaling is not Scaling.PICK and not node.is_constant:
            rounds = node.op.scaling is not Scaling.JOIN or any(
                x.qparams != node.qparams for x in node.op.carried(node)
            )
            if rounds:
                origin = node.origins[0] if node.origins else Origin(0, _where(node))
                groups[Origin(0, origin.operator, origin.module, origin.source)].add(node)
    samples = list(itertools.islice(tests, min(max(count, 2), _EXPLAINED_SAMPLES * (4 if network.states else 1))))
    expected = list(network.run(samples))
    noises = {}
    for origin, nodes in groups.items():

        def quantize_group(node: Node, result: Tensor, operands: list[Tensor], nodes: set[Node] = nodes) -> Tensor:
            if node in layers and not node.refusal and (node.blamed_on or node) in nodes:
                result = layers[node].evaluate(*operands)
            return fake_quantize(result, node.qparams) if node in nodes else result

        errors = [Error() for _ in network.outputs]
        for wanted, found in zip(expected, network.run(samples, quantize_group), strict=True):
            for error, *pair in zip(errors, wanted, found, strict=True):
                error.add(*pair)
        noises[origin] = 10 ** (-min((error.snr_db for error in errors), default=0) / 10)
    ranked = []
    for origin, noise in noises.items():
        outlier = max(node.outlier for node in groups[origin])
        figures = round(-10 * math.log10(noise), 1), round(noise / sum(noises.values()), 4)
        place, advice = (origin.operator, origin.module, origin.source), _remedy(origin, groups[origin], target)
        ranked.append(LayerError(*place, *figures, advice, round(outlier, 1) if outlier >= _OUTLIER else None))
    suspect = _lone_outlier(ranked)
    return sorted(ranked, key=lambda each: (each is not suspect, each.snr_db))[:_EXPLAINED_LAYERS]


def _lone_outlier(layers: list[LayerError]) -> LayerError | None:
    """An outlier swells the outputs too, so their ratio hides its harm. But many trained layers have a harmless one."""
    ratios = sorted((each.outlier_ratio or 0 for each in layers), reverse=True)
    runner_up = ratios[1] if len(ratios) > 1 else 0
    return next((each for each in layers if (each.outlier_ratio or 0) > 2 * runner_up), None)


def _remedy(origin: Origin, nodes: set[Node], target: Target) -> str:
    can_widen = target.has_int16 and any(node.qparams.dtype == "int8" for node in nodes)
    if not origin.module:
        return "--int16" if can_widen else ""
    return f"{'--int16-layer' if can_widen else '--cpu-layer'} {shlex.quote(origin.module)}"

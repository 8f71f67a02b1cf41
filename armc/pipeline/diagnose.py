"""Warnings that come by default: ranges that do not suit the samples, and poor results."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from armc.data.samples import Samples
from armc.ir.graph import Node
from armc.ops.movement import Concat
from armc.options import Options
from armc.quantization.observers import Observations
from armc.quantization.planning import Plan
from armc.report.model import POOR_DB, Accuracy, Facts
from armc.report.words import plural

_FEW_STEPS = 12  # a part of a tensor that spans fewer of its steps has lost most of its meaning
_OVERSHOOT = 0.25  # of the calibrated range


def where(node: Node) -> str:
    name = getattr(node.op, "name", "input")
    return str(node.origins[0]) if node.origins else "the input" if name == "input" else f"the input {name}"


def range_warnings(plan: Plan, seen: Observations, tests: Samples | None, count: int) -> Iterator[str]:
    nodes = [x for x, tensor in plan.tensors.items() if x.is_float and tensor.qparams.is_narrow and not tensor.refusal]
    yield from itertools.islice(filter(None, (_mixed_ranges(plan, seen, node) for node in nodes)), 3)
    if tests is None:
        return
    watched = {node for node in nodes if seen[node].counts is not None and not plan.tensors[node].bounds}
    worst: dict[Node, tuple[float, float]] = {}
    watched |= {node for node in nodes if not node.inputs and not node.is_constant}

    def watch(node: Node, result: Tensor, _: list[Tensor]) -> Tensor:
        if node in watched:
            (seen_low, seen_high), (low, high) = seen[node].range, map(float, torch.aminmax(result))
            least, most = plan.tensors[node].qparams.bounds
            floor, ceiling = min(seen_low, least), max(seen_high, most)
            beyond = max(floor - low, high - ceiling) / (ceiling - floor)
            if beyond > max(_OVERSHOOT, worst.get(node, (0,))[0]):
                worst[node] = beyond, low if floor - low > high - ceiling else high
        return result

    for _ in itertools.islice(plan.module.run(tests, watch), count):
        pass
    if node := next((node for node in nodes if node in worst), None):
        low, high = seen[node].range
        others = f", and {plural(len(worst) - 1, 'later tensor')} too" * (len(worst) > 1)
        yield (
            f"test samples leave the calibrated range: {where(node)} reaches {worst[node][1]:.3g}, where calibration "
            f"saw {low:.3g} to {high:.3g}{others}. Such values are clipped: calibrate on samples like them."
        )


def _mixed_ranges(plan: Plan, seen: Observations, node: Node) -> str | None:
    if not isinstance(node.op, Concat):
        return None
    ranges = [seen[x].range for x in node.inputs if not x.is_constant]
    qparams = plan.tensors[node].qparams
    spans = [(high - low, low, high) for low, high in ranges if high > low]
    if len(spans) < 2 or (steps := min(spans)[0] / qparams.scale) >= _FEW_STEPS or max(spans)[0] < 4 * min(spans)[0]:
        return None
    (_, *small), (_, *large) = min(spans), max(spans)
    return (
        f"{where(node)} joins parts of very different ranges, {small[0]:.3g} to {small[1]:.3g} and {large[0]:.3g} to "
        f"{large[1]:.3g}. The smaller keeps {max(round(steps), 1)} of the {qparams.dtype} steps, so it is ruined "
        "even if the overall error looks fine. Return the parts as separate outputs, or scale them alike."
    )


def verification_warnings(methods: Sequence[Facts], options: Options) -> Iterator[str]:
    for method in methods:
        if method.accuracy:
            prefix = f"{method.name}: " * (len(methods) > 1)
            yield from (prefix + warning for warning in accuracy_warnings(method.accuracy, options))
        else:
            yield f"no test sample calls {method.name}, so it was not verified"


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

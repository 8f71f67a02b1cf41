"""Warnings that come by default: ranges that do not suit the samples, and writes that collide."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from armc.core.dag import EDGE, Origin
from armc.core.words import plural
from armc.data import screening
from armc.data.samples import Samples
from armc.data.sampling import spread
from armc.data.scores import Error
from armc.facts.accuracy import POOR_DB
from armc.frontend.model import Model
from armc.frontend.sample_sets import SampleSets
from armc.ir.graph import Node
from armc.ir.module import Module
from armc.ops.indexing import Scatter
from armc.ops.movement import Concat
from armc.quantization.observers import Observations, running
from armc.quantization.planning import Plan

_FEW_STEPS = 12  # a part of a tensor that spans fewer of its steps has lost most of its meaning
_OVERSHOOT = 0.25  # of the calibrated range


def where(node: Node, module: Module) -> Origin:
    return node.origins[0] if node.origins else module.input_origins.get(node, EDGE)


def fixed_axes(model: Model) -> Iterator[str]:
    if model.fixed_axes:
        yield (
            f"the model has a free dimension, and a .pte has none: armc fixed {', '.join(model.fixed_axes)}, as in the "
            "saved example. Choose the shapes with --inputs."
        )


def sample_warnings(model: Model, module: Module, samples: SampleSets) -> Iterator[str]:
    if samples.has_examples_only:
        made_up = "" if model.has_real_examples else ", which are made up"
        yield f"calibrated on the example inputs alone{made_up}: give real samples with --calibration"
        return
    for method in module.methods:
        prefix = f"{method.name}: " if len(module.methods) > 1 else ""
        yield from (prefix + each for each in screening.calibration_warnings(samples.calibration.of(method.name)))


def _quantized(plan: Plan) -> list[Node]:
    return [x for x, tensor in plan.tensors.items() if x.is_float and tensor.qparams.is_narrow and not tensor.refusal]


def mixed_ranges(plan: Plan, seen: Observations) -> Iterator[str]:
    return itertools.islice(filter(None, (_mixed_ranges(plan, seen, node) for node in _quantized(plan))), 3)


def clipped_tests(plan: Plan, seen: Observations, tests: Samples, count: int) -> Iterator[str]:
    nodes = _quantized(plan)
    tests = spread(tests, count, has_state=bool(plan.module.states), warm_up=plan.module.warm_up_calls)
    watched = [
        x for x in nodes if not x.is_constant and (not x.inputs or (seen[x].counts is not None and not x.bounds))
    ]
    limits = {node: _limits(plan, seen, node) for node in watched}
    worst: dict[Node, tuple[float, float]] = {}
    strays: list[int] = []
    calls = 0

    def watch(node: Node, result: Tensor, _: list[Tensor]) -> Tensor:
        if node in limits:
            (floor, ceiling), (low, high) = limits[node], map(float, torch.aminmax(result))
            beyond = max(floor - low, high - ceiling) / (ceiling - floor)
            if beyond > _OVERSHOOT:
                worst[node] = max(worst.get(node, (0, 0)), (beyond, low if floor - low > high - ceiling else high))
                strays.append(calls)
        return result

    for _ in plan.module.run(tests, watch):
        calls += 1
    if not worst:
        return
    clipped = tests if plan.module.states else tests.select(sorted(set(strays)))
    if not _clipping_harms(plan.module, clipped, limits):
        return
    node = next(node for node in nodes if node in worst)
    low, high = seen[node].range
    others = f", and {plural(len(worst) - 1, 'later tensor')} too" if len(worst) > 1 else ""
    yield (
        f"test samples leave the calibrated range: {where(node, plan.module)} reaches {worst[node][1]:.3g}, where "
        f"calibration saw {low:.3g} to {high:.3g}{others}. Such values are clipped: calibrate on samples like them."
    )


def _limits(plan: Plan, seen: Observations, node: Node) -> tuple[float, float]:
    (low, high), (least, most) = seen[node].range, plan.tensors[node].qparams.bounds
    return min(low, least), max(high, most)


def _clipping_harms(module: Module, samples: Samples, limits: Mapping[Node, tuple[float, float]]) -> bool:
    """Most trained models have a rare peak somewhere, and lose nothing with it."""

    def clip(node: Node, result: Tensor, _: list[Tensor]) -> Tensor:
        return result.clamp(*limits[node]) if node in limits else result

    errors = defaultdict[tuple[str, int], Error](Error)
    for sample, *results in zip(samples, module.run(samples), module.run(samples, clip), strict=True):
        for at, pair in enumerate(zip(*results, strict=True)):
            errors[module.method_for(sample).name, at].add(*pair)
    return any(error.snr_db < POOR_DB for error in errors.values())


def repeated_indices(module: Module, sample_sets: Iterable[Samples]) -> Iterator[str]:
    writes = {node for node in module.nodes() if isinstance(node.op, Scatter) and node.inputs[1].size > 1}
    repeated: dict[Node, None] = {}

    def watch(node: Node, result: Tensor, operands: list[Tensor]) -> Tensor:
        if node in writes and len((operands[1] % node.shape[1]).unique()) < operands[1].numel():
            repeated[node] = None
        return result

    for samples in dict.fromkeys(sample_sets) if writes else ():
        with running("test"):
            deque(module.run(samples, watch), 0)
    for node in repeated:
        yield (
            f"{where(node, module)} writes one place twice in a call. PyTorch leaves open which value stays, "
            "and the program may give neither: make the indices differ."
        )


def _mixed_ranges(plan: Plan, seen: Observations, node: Node) -> str | None:
    if not isinstance(node.op, Concat):
        return None
    ranges = [seen[x].range for x in node.inputs if not x.is_constant]
    qparams = plan.tensors[node].qparams
    spans = [(high - low, low, high) for low, high in ranges if high > low]
    if len(spans) < 2:
        return None
    steps = min(spans)[0] / qparams.scale
    if steps >= _FEW_STEPS or max(spans)[0] < 4 * min(spans)[0]:
        return None
    (_, *small), (_, *large) = min(spans), max(spans)
    return (
        f"{where(node, plan.module)} joins parts of very different ranges, {small[0]:.3g} to {small[1]:.3g} and "
        f"{large[0]:.3g} to {large[1]:.3g}. The smaller keeps {max(round(steps), 1)} of the {qparams.dtype} steps, so "
        "it is ruined even if the overall error looks fine. Return the parts as separate outputs, or scale them alike."
    )

"""What a recipe traded in each layer, and what that bought, for the report."""

from collections import Counter
from collections.abc import Iterable

import torch

from armc.core.dag import EDGE
from armc.facts.report import Report
from armc.facts.trades import Figures, LayerTrade, Traded, Widened
from armc.ir.graph import Node
from armc.ops.convolution import Conv
from armc.quantization.planning import Plan
from armc.search.ladder import Candidate
from armc.search.recipe import Recipe
from armc.search.worth import decibels
from armc.targets.cost import Cost

Build = tuple[Plan, Report]


def traded(recipe: Recipe, before: Build, after: Build, figures: tuple[Figures, Figures]) -> Traded:
    old, new = ({node.name: node for node in plan.tensors} for plan, _ in (before, after))
    cycles, rows = [_cycles(report) for _, report in (before, after)], dict[str, LayerTrade]()
    for name, node in new.items():
        changes = []
        if name in recipe.layers and recipe.layers[name].sparse:
            changes.append("2:4 sparse")
        was, now = before[0].tensors[old[name]].qparams.dtype, after[0].tensors[node].qparams.dtype
        if name in recipe.cpu:
            changes.append("on the CPU")
        elif was != now and not node.is_constant and not node.op.is_view:
            changes.append(now)
        layers = [plan.layers[x] for (plan, _), x in ((before, old[name]), (after, node)) if x in plan.layers]
        is_smaller = bool(layers) and (name in recipe.layers or layers[0].weight.shape != layers[1].weight.shape)
        if changes or is_smaller:
            place = _place(node)
            row = rows.setdefault(place, LayerTrade(place))
            row.changes = list(dict.fromkeys([*row.changes, *changes]))
            row.npu_cycles = [each[place] for each in cycles] if place in cycles[1] else None
            if is_smaller and not row.channels:
                bits = list(map(_bits, layers))
                row.channels, row.weight_bits = [len(x.weight) for x in layers], [round(each, 1) for each in bits]
                row.weight_bytes = [round(n * x.weight.numel() / 8) for n, x in zip(bits, layers, strict=True)]
    schedule = []
    if recipe.plain_forms:
        schedule.append("layers in their plain forms, which take less flash")
    if recipe.bands:
        schedule.append(f"the layers up to {_place(new[recipe.bands.until])} in {recipe.bands.count} tiles of rows")
    if recipe.sram_limit == 0:
        schedule.append("the schedule with the least SRAM")
    return Traded(*figures, list(rows.values()), schedule)


def _place(node: Node) -> str:
    origin = next(iter(node.origins), None)
    return origin.module or origin.source or origin.operator if origin else node.name.partition(":")[0]


def _cycles(report: Report) -> Counter[str]:
    cycles = Counter[str]()
    for layer in (layer for method in report.methods for layer in method.layers if layer.npu_cycles):
        cycles[layer.name] += layer.npu_cycles or 0
    return cycles


def _bits(layer: Conv) -> float:
    """The entropy of a weight, which is about what the NPU's compression leaves of it."""
    assert layer.scales is not None
    codes = (layer.weight / layer.scales.reshape(-1, 1, 1, 1)).round().clamp(-128, 127).flatten().long()
    return float(torch.special.entr((codes + 128).bincount() / len(codes)).sum() / torch.tensor(2.0).log())


def widened(plain: Candidate, chosen: Candidate) -> Widened:
    """For a default build that is not the plain one."""
    recipe, module = chosen.recipe, chosen.plan.module
    nodes = {node.name: node for node in module.nodes()}
    origins = module.input_origins

    def layers(names: Iterable[str]) -> list[str]:
        places = (next(iter(node.origins), origins.get(node, EDGE)) for node in map(nodes.__getitem__, names))
        return list(dict.fromkeys(place.module or place.operator for place in places))

    weights = None
    if chosen.plan.layers and (recipe.fitted or recipe.compensated):
        weights = "fitted" if recipe.fitted else "compensated"
    options, growth = chosen.builder.options, {}
    if options.resolved_target.npu:
        growth = _growth(("cycles", "scratch", "flash"), plain.cost, chosen.cost)
    elif options.resolved_target.core:
        before, after = (each.cost_on_a_core(as_firmware=options.as_firmware) for each in (plain, chosen))
        growth = _growth(("instructions", "SRAM", "flash"), before, after)
    grouped = [name.rpartition(":")[0] for name in recipe.groups]
    return Widened(layers(recipe.int16), grouped, weights, [decibels(plain.noise), decibels(chosen.noise)], growth)


def _growth(names: tuple[str, str, str], before: Cost, after: Cost) -> dict[str, float]:
    return {name: round(new / old - 1, 3) for name, old, new in zip(names, before, after, strict=True) if old}

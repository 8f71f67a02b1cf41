"""Calibrate: everything that needs the samples, done once for any number of plans."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from armc.core.errors import ArmcError
from armc.data.samples import Sample
from armc.ir.flow import structure
from armc.ir.graph import Node
from armc.ir.module import Module
from armc.options import Options
from armc.quantization import equalize, widths
from armc.quantization.divisors import split_steep_gain
from armc.quantization.draft import Draft, Overrides, has_cheap_int16
from armc.quantization.logarithms import quotient_in_logarithms
from armc.quantization.loudness import level_frames
from armc.quantization.observers import Observations, observe
from armc.quantization.outputs import balance_outputs
from armc.quantization.powers import root_of_a_power
from armc.quantization.sharing import find_shared, root

_RULES = {
    "a quotient of powers in logarithms": quotient_in_logarithms,
    "division in two steps": split_steep_gain,
    "frames brought to full scale": level_frames,
}


@dataclass(frozen=True)
class Calibration:
    module: Module  # with its weights equalized
    seen: Observations
    coarsened_by: Mapping[str, str]  # for a layer whose weights equalization made coarser, the layer before it


def calibrate(module: Module, samples: Iterable[Sample], options: Options) -> Calibration:
    seen, ranged, links = _survey(module, samples, options)
    conditioned = _conditioned(module, seen, samples, options)
    if conditioned:
        module = conditioned
        seen, ranged, links = _survey(module, samples, options)
    equalized, coarsened_by = equalize.equalized(module, links, seen)
    if equalized is not module:
        names = {node.name for node in ranged}
        seen = observe(equalized, samples, {node for node in equalized.nodes() if node.name in names})
    return Calibration(equalized, seen, coarsened_by)


def _survey(
    module: Module, samples: Iterable[Sample], options: Options
) -> tuple[Observations, set[Node], list[equalize.Link]]:
    """Also gives the nodes whose ranges will be chosen, and the layers that may be equalized."""
    draft = Draft(module, {}, options, Overrides())
    widths.widen_statistics(draft)
    draft.preferred_wide |= draft.asked_wide
    ranged = {node for shared in find_shared(draft).values() for node in shared.observed}
    ranged |= {root(write.inputs[0]) for uses in module.state_nodes.values() for _, write in uses if write.is_float}
    links = equalize.find_links(draft)
    by_channel = {equalize.measured_step(link) for link in links} | equalize.first_operands(module)
    seen = observe(module, samples, ranged, by_channel)
    _require_every_branch(module, seen)
    return seen, ranged, links


def _conditioned(module: Module, seen: Observations, samples: Iterable[Sample], options: Options) -> Module | None:
    """The same function in other terms, if the samples show tensors that no one scale can hold."""
    twin, by_name = module.copy(), {node.name: observer for node, observer in seen.items()}
    changed = balance_outputs(module, twin, seen, samples, options.resolved_target)
    for method in twin.methods if has_cheap_int16(options.resolved_target) else ():
        for index, port in enumerate(method.outputs):
            new = None if port.format.dtype else root_of_a_power(method.graph.outputs[index], by_name)
            if new:
                method.graph.outputs[index], changed = new, True
                method.graph.link()
                method.rewrites.append("a power that leaves as its root")
        for name, rule in _RULES.items():
            for node in method.graph.nodes():
                new = rule(node, by_name) if node.is_live else None
                if new:
                    method.graph.replace(node, new)
                    method.rewrites.append(name)
                    changed = True
    return twin.freeze() if changed else None


def _require_every_branch(module: Module, seen: Observations) -> None:
    for flow in (flow for method in module.methods for flow in structure(method.graph).flows()):
        for branch in flow.branches:
            if branch.when not in seen[flow.condition].range:
                part = "the body" if flow.fork.is_loop else f"the {branch.name} branch"
                raise ArmcError(
                    f"no calibration sample takes {part} of {flow.fork.origin}, so its ranges are unknown: "
                    "add samples that do"
                )

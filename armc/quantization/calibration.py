"""Calibrate: everything that needs the samples, done once for any number of plans."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from armc.data.samples import Sample
from armc.ir.module import Module
from armc.options import Options
from armc.quantization import equalize, widths
from armc.quantization.draft import Draft, Overrides
from armc.quantization.observers import Observations, observe
from armc.quantization.sharing import find_shared, root


@dataclass(frozen=True)
class Calibration:
    module: Module  # with its weights equalized
    seen: Observations
    coarsened_by: Mapping[str, str]  # for a layer whose weights equalization made coarser, the layer before it


def calibrate(module: Module, samples: Iterable[Sample], options: Options) -> Calibration:
    draft = Draft(module, {}, options, Overrides())
    widths.widen_statistics(draft)
    draft.preferred_wide |= draft.asked_wide
    ranged = {node for shared in find_shared(draft).values() for node in shared.observed}
    ranged |= {root(write.inputs[0]) for uses in module.state_nodes.values() for _, write in uses if write.is_float}
    links = equalize.find_links(draft)
    seen = observe(module, samples, ranged, {equalize.measured_step(link) for link in links})
    equalized, coarsened_by = equalize.equalized(module, links, seen)
    if equalized is not module:
        names = {node.name for node in ranged}
        seen = observe(equalized, samples, {node for node in equalized.nodes() if node.name in names})
    return Calibration(equalized, seen, coarsened_by)

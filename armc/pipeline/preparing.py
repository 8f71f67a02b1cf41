"""The float stages: from the user's model to a frozen module of primitives, with its samples."""

import contextlib
from dataclasses import dataclass

from armc.data.slots import Slot
from armc.diagnostics import diagnose, repeats
from armc.diagnostics.hidden_state import refuse_hidden_state
from armc.frontend import edges, given_scales
from armc.frontend.model import Model
from armc.frontend.sample_sets import SampleSets, read_sample_sets
from armc.ir.module import Module
from armc.options import Options
from armc.pipeline.journal import Journal
from armc.readers.formats import read
from armc.readers.pytorch import TorchSource
from armc.readers.source import Source
from armc.rewrites.handed_on import copy_inputs_that_are_handed_on
from armc.rewrites.lookups import narrow_tables
from armc.rewrites.simplify import simplify
from armc.streaming.calls import as_calls
from armc.streaming.state_layout import lay_out_state
from armc.streaming.transform import stream_module
from armc.verification import branches, checks, verify


@dataclass(frozen=True)
class Prepared:
    source: Source
    module: Module  # frozen, and still in float
    samples: SampleSets
    quantized: bool  # whether the program is to compute in integers
    weights: repeats.Fingerprints


def prepare(model: Model, options: Options, journal: Journal, open_files: contextlib.ExitStack) -> Prepared:
    with journal.stage("export"):
        source = read(model)
        model = source.model  # a file's reader adds the example inputs
        journal.keep_graph("export", source.as_text)
    module, slots = _decomposed(source, options, journal)
    with journal.stage("samples"):
        samples = clips = read_sample_sets(model, slots, open_files)
        if options.stream:
            samples = as_calls(clips, module, model.remarks, open_files)
        if isinstance(source, TorchSource):
            refuse_hidden_state(source, module, samples.calibration, verify.affordable_samples(module))
        journal.warnings += diagnose.fixed_axes(model)
        journal.warnings += diagnose.repeated_indices(module, [samples.calibration, samples.tests])
        if options.quantized and not source.is_quantized:
            journal.warnings += diagnose.sample_warnings(model, module, clips)
            journal.warnings += branches.branch_sample_warnings(module, samples.calibration)
    return _simplified(source, module, samples, options, journal)


def prepare_again(prepared: Prepared, options: Options, journal: Journal) -> Prepared:
    """For other options, without exporting the model or reading its samples a second time."""
    module, _ = _decomposed(prepared.source, options, journal)
    return _simplified(prepared.source, module, prepared.samples, options, journal)


def _is_quantized(source: Source, options: Options) -> bool:
    if source.is_quantized:
        return options.resolved_target.has_int
    options.require_quantization()
    return options.quantized


def _decomposed(source: Source, options: Options, journal: Journal) -> tuple[Module, dict[str, list[Slot]]]:
    quantized = _is_quantized(source, options)
    with journal.stage("decompose"):
        module = source.trace(options, quantized=quantized, warn=journal.warnings.append)
        slots = edges.shape_edges(module, options, quantized=quantized)
        if options.stream:
            slots = stream_module(module, source, options, quantized=quantized)
        journal.keep_graph("decompose", module.as_text)
    return module, slots


def _simplified(source: Source, module: Module, samples: SampleSets, options: Options, journal: Journal) -> Prepared:
    quantized = _is_quantized(source, options)
    with journal.stage("simplify"):
        lay_out_state(module, options.resolved_target, quantized=quantized)
        for method in module.methods:
            simplify(method, options.resolved_target, quantized=quantized)
            if options.as_tflite:
                copy_inputs_that_are_handed_on(method)
            if quantized:
                edges.mark_stored_tensors(method, samples.calibration)
                given_scales.pin_scales(method, samples.calibration, int16=options.int16)
                if options.int16 and options.resolved_target.has_gather:
                    narrow_tables(method)
        module.freeze()
        journal.keep_graph("simplify", module.as_text)
        weights = repeats.fingerprints(module)
        checks.float_results_are_kept(source, module, samples.calibration)
    return Prepared(source, module, samples, quantized, weights)

"""Advice is tried before it is given: each remedy is compiled and verified, and shown with its gain and its cost."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from armc.core.errors import ArmcError
from armc.facts.report import Advice, LayerError, MethodReport, OutputAccuracy, Report
from armc.options import Options
from armc.report import words
from armc.report.gates import Gates

_NOISE_SHARE, _MAX_LAYERS = 0.9, 6  # of the noise, that the layers of one remedy should add between them
_MIN_GAIN_DB = 3
_COMMON_ROWS = 0.7


CompileWith = Callable[[Options, Gates], Report]  # gives a verified report, with the gates applied


def try_remedies(report: Report, options: Options, compile_with: Callable[[Options], Report]) -> list[list[Advice]]:
    """For each method: the remedies that help, the best first, and then those that do not."""
    tried: list[list[Advice]] = [[] for _ in report.methods]
    is_mended = report.is_sound
    for flags, changed in remedies(report.main.layer_errors, options):
        if is_mended and changed.cpu_layer != options.cpu_layer and any(tried):
            break  # the CPU is the last resort
        try:
            trial = compile_with(changed)
        except ArmcError:  # such as a layer that the CPU has no kernel for
            continue
        is_mended |= trial.is_sound
        for found, old, new in zip(tried, report.methods, trial.methods, strict=True):
            outcome = _outcome(flags, old, new)
            if outcome:
                found.append(outcome)
    return [sorted(found, key=lambda each: (not each.helps, -each.snr_db)) for found in tried]


def _outcome(flags: str, old: MethodReport, new: MethodReport) -> Advice | None:
    before, after = old.accuracy, new.accuracy
    if not before or not after or before.snr_db is None or after.snr_db is None:
        return None
    gains = after.snr_db > before.snr_db + _MIN_GAIN_DB
    return Advice(
        flags,
        gains or after.is_sound > before.is_sound,
        after.snr_db,
        after.task.program if after.task else None,
        new.npu_cycles,
        new.cpu_instructions,
        new.memory.sram_bytes,
        len(new.undelegated_operators or []),
    )


def remedies(errors: Sequence[LayerError], options: Options) -> Iterator[tuple[str, Options]]:
    """Widening one layer often only uncovers the next, so the worst few are tried together too."""
    if options.resolved_target.has_int16 and not options.int16:
        yield "--int16", replace(options, int16=True)
    worst = [each for at, each in enumerate(errors) if sum(x.share for x in errors[:at]) < _NOISE_SHARE][:_MAX_LAYERS]
    narrow = [shlex.split(each.advice)[1] for each in worst if each.advice.startswith("--int16-layer")]
    layers = [shlex.split(each.advice)[1] for each in worst if each.advice and (each.module or each.source)]
    for names in _first_and_all(narrow):
        yield _flags("--int16-layer", names), replace(options, int16_layer=[*options.int16_layer, *names])
    for names in _first_and_all(layers):
        yield _flags("--cpu-layer", names), replace(options, cpu_layer=[*options.cpu_layer, *names])


def _first_and_all(names: Sequence[str]) -> list[tuple[str, ...]]:
    return list(dict.fromkeys(tuple(dict.fromkeys(each)) for each in (names[:1], names) if each))


def _flags(flag: str, names: Sequence[str]) -> str:
    return shlex.join(word for name in names for word in (flag, name))


def _outputs(report: Report) -> Iterator[tuple[str, MethodReport, OutputAccuracy]]:
    for method in report.methods:
        for output in method.accuracy.outputs if method.accuracy else ():
            yield f"{method.name}: {output.name}" if len(report.methods) > 1 else output.name, method, output


def poor_outputs(report: Report, options: Options) -> Iterator[str]:
    for name, method, output in _outputs(report):
        if output.keeps_score is False and method.accuracy and method.accuracy.task:
            yield f"{name} is poor: {', and '.join(words.scores(method.accuracy.task))}. {_remedy(method, options)}"
        elif output.is_poor:
            yield f"{name} is poor: {output.snr_db:.1f} dB against the float model. {_remedy(method, options)}"


def faulty_parts(report: Report, options: Options) -> Iterator[str]:
    for method in (method for method in report.methods if not method.accuracy):
        yield f"no test sample calls {method.name}, so it was not verified"
    for method in report.methods:
        counts = method.accuracy.samples_by_branch if method.accuracy else []
        for branch in (branch for branch, count in zip(method.branches, counts, strict=False) if not count):
            part = "the loop" if branch.name == "loop" else f"the {branch.name} branch"
            yield f"{part} at {branch.source} was not verified: add test samples that take it, or --verify-samples"
    for name, method, output in _outputs(report):
        if output.ruined and not output.is_poor:
            yield f"{name} reads {output.snr_db:.1f} dB, but has {output.ruined}. {_remedy(method, options)}"
        elif not output.is_poor and output.rows_in_common is not None and output.rows_in_common < _COMMON_ROWS:
            yield f"{name} has only {output.rows_in_common:.0%} of its rows in common with the float model's."


def _remedy(method: MethodReport, options: Options) -> str:
    if options.follows_a_search:
        return "With a higher limit on accuracy, --minimize trades less."
    more = "" if options.explain_error else " --explain-error finds the layers at fault, and tries flags for them."
    if not method.advice:
        return f"Do the calibration samples cover these?{more}"
    best = method.advice[0]
    if best.helps:
        return f"{best.flags} gives {words.outcome(best, method)}."
    others = ", nor do the other flags that were tried" if len(method.advice) > 1 else ""
    return f"{best.flags} does not mend it{others}. Do the calibration samples cover these?{more}"

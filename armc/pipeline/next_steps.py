"""For each failed gate, the one change to the command that is known to pass it."""

import math
from dataclasses import replace
from typing import Any

from armc.core.errors import ArmcError
from armc.diagnostics.advice import CompileWith, remedies
from armc.facts.report import Gate, Report
from armc.options import Options
from armc.pipeline.choosing import Chosen
from armc.report.gates import Gates
from armc.search.steering import BUDGET_FLAGS
from armc.search.trials import RECORD_RESERVE

# For each limit on accuracy: its field of Gates, and how a measured value is rounded to a limit that it meets.
_ACCURACY_LIMITS = {
    "--min-snr": ("min_snr", math.floor),
    "--min-agreement": ("min_agreement", math.floor),
    "--max-drop": ("max_drop", math.ceil),
}


def next_steps(
    report: Report, chosen: Chosen, options: Options, gates: Gates, compile_with: CompileWith
) -> dict[str, str]:
    """By the gate's flag. `report` has had the gates applied."""
    steps = {}
    for flag in dict.fromkeys(gate.flag for gate in report.failed_gates):
        failed = [gate for gate in report.failed_gates if gate.flag == flag]
        if any(gate.value is None for gate in failed):
            continue  # its message says what is missing
        if flag in BUDGET_FLAGS:
            worst = max(failed, key=lambda gate: gate.value or 0)
            steps[flag] = _for_budget(worst, report, chosen, options)
        elif flag in _ACCURACY_LIMITS and not options.follows_a_search:
            step = _for_accuracy(failed, report, chosen, options, gates, compile_with)
            if step:
                steps[flag] = step
    return steps


def _for_budget(gate: Gate, report: Report, chosen: Chosen, options: Options) -> str:
    value = round(gate.value or 0)
    has_record = gate.flag == f"--max-{report.memory.uses[0].memory}" and not options.as_firmware
    record_bytes = (report.record_bytes or 0) if has_record else 0
    if value - record_bytes <= (gate.limit or 0):
        return "Next: --strip, which passes"
    saving = chosen.possible_savings.get(gate.flag, 0)
    reserve = RECORD_RESERVE if record_bytes else 0
    if saving > reserve:
        return f"Next: {gate.flag} {value - saving + reserve}, which the least build that is still sound passes"
    return f"Next: {gate.flag} {value}, which this build passes"


def _for_accuracy(
    failed: list[Gate], report: Report, chosen: Chosen, options: Options, gates: Gates, compile_with: CompileWith
) -> str | None:
    flag = failed[0].flag

    def passes(other_options: Options, other_gates: Gates) -> bool:
        try:
            trial = compile_with(other_options, other_gates)
        except ArmcError:
            return False
        was_failed = {gate.flag for gate in report.failed_gates} - {flag}
        return all(gate.flag in was_failed or gate.flag == "--strict" for gate in trial.failed_gates)

    for flags, other_options in remedies(report.main.layer_errors, options):
        if passes(other_options, gates):
            return f"Next: {flags}, which was compiled and passes"
    name, rounded = _ACCURACY_LIMITS[flag]
    values = [gate.value or 0 for gate in failed]
    limit = rounded(10 * (max(values) if flag == "--max-drop" else min(values))) / 10
    # A looser limit steers less, so a build that this limit steered is not the one that it would give.
    looser: dict[str, Any] = {name: limit}
    if not chosen.is_steered or passes(options, replace(gates, **looser)):
        return f"No flag that armc tried passes. Next: {flag} {limit:g}, which does"
    return None

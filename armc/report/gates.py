"""Limits that a CI job holds a program to. A gate on a figure that is unknown fails."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from armc.core.errors import UsageError
from armc.core.words import plural
from armc.facts.accuracy import Accuracy
from armc.facts.report import Comparison, Gate, MethodReport, Report
from armc.options import Path, parse_count, parse_number, parse_percent, parse_size
from armc.report import board_fit, words
from armc.targets.board import Board

_NO_LABELS = "there are no labels that fit. Give TestLabels, or use --min-agreement, which needs none"
_NO_CLASSES = "no output has classes. Name their axis with --output-format NAME=classes=AXIS"
_NOT_VERIFIED = "the program was not verified"
_COSTS = {
    "npu_cycles": "NPU cycles",
    "cpu_instructions": "CPU instructions",
    "sram_bytes": "bytes of SRAM",
    "dram_bytes": "bytes of DRAM",
    "flash_bytes": "bytes of flash",
}
_PARSERS: dict[str, Callable[[str], float]] = {
    "max_sram": parse_size,
    "max_dram": parse_size,
    "max_flash": parse_size,
    "max_cycles": parse_count,
    "min_snr": parse_number,
    "max_drop": parse_number,
    "min_agreement": parse_percent,
    "max_growth": parse_percent,
}


@dataclass(frozen=True)
class Gates:
    """Each limit may be given as its flag's text, such as "512K". It is a number from then on."""

    require_full_delegation: bool = False
    max_sram: int | None = None
    max_dram: int | None = None
    max_flash: int | None = None
    max_cycles: int | None = None
    min_snr: float | None = None
    max_drop: float | None = None
    min_agreement: float | None = None
    max_growth: float | None = None
    strict: bool = False
    board: Board | Path | None = None  # the program has to fit the memories of the report's board
    as_firmware: bool = False  # the memory gates judge the C of --firmware

    def __post_init__(self) -> None:
        for name, parse in _PARSERS.items():
            if getattr(self, name) is not None:
                try:
                    object.__setattr__(self, name, parse(getattr(self, name)))
                except UsageError as error:
                    raise UsageError(f"--{name.replace('_', '-')}: {error}") from None
        if self.min_agreement is not None and (0 < self.min_agreement < 1 or not 0 <= self.min_agreement <= 100):
            raise UsageError(f"--min-agreement is a percentage, such as 99, and not {self.min_agreement:g}")

    @property
    def has_floor(self) -> bool:
        """Whether there is a limit on accuracy."""
        return any(limit is not None for limit in (self.min_snr, self.max_drop, self.min_agreement))

    @property
    def memory_limits(self) -> dict[str, int | None]:
        return {"sram": self.max_sram, "dram": self.max_dram, "flash": self.max_flash}

    def apply(self, report: Report) -> None:
        if self.require_full_delegation:
            report.gates += _for_each(report, report.methods, lambda method: _delegation(report, method))
        report.gates += [*self._board_gates(report), *self._memory_gates(report)]
        if self.max_cycles is not None:
            report.gates += _cycle_gates(report, self.max_cycles)
        report.gates += self._accuracy_gates(report)
        if self.max_growth is not None and report.comparison:
            report.gates.append(_growth(report, report.comparison, self.max_growth))
        for gate in report.failed_gates:
            if report.search and gate.flag in report.search.shortfalls:
                gate.message += f". {report.search.shortfalls[gate.flag]}"
            if gate.flag in report.next_steps:
                gate.message += f". {report.next_steps[gate.flag]}"
        if self.strict:
            count = len(report.warnings)
            report.gates.append(Gate("--strict", not count, 0, count, plural(count, "warning")))

    def _board_gates(self, report: Report) -> Iterator[Gate]:
        if report.board:
            report.board = board_fit.judged(report, report.board, self.memory_limits, as_firmware=self.as_firmware)
        if report.board and self.board:
            yield from board_fit.memory_gates(
                report.board, self.memory_limits, _what_sets_sram(report, self.as_firmware)
            )

    def _memory_gates(self, report: Report) -> Iterator[Gate]:
        memory = report.memory_for(self.as_firmware)
        for kind, limit in self.memory_limits.items():
            if limit is None:
                continue
            what = f"bytes of {words.MEMORIES[kind]}"
            if self.as_firmware:
                what += " as C"
            gate = _at_most(f"--max-{kind}", memory.bytes_in(kind), limit, what)
            if kind == "sram" and not gate.passed and gate.value is not None:
                gate.message += _what_sets_sram(report, self.as_firmware)
            yield gate
        program_lies_in = report.memory.uses[0].memory
        if self.max_flash is not None and program_lies_in not in ("flash", None):
            where = words.MEMORIES.get(program_lies_in or "", program_lies_in)
            report.warnings.append(f"--max-flash counts nothing here: this memory mode runs the program from {where}")

    def _accuracy_gates(self, report: Report) -> Iterator[Gate]:
        min_snr, max_drop, min_agreement = self.min_snr, self.max_drop, self.min_agreement
        with_outputs = [method for method in report.methods if method.outputs]
        if min_snr is not None:
            yield from _for_each(report, with_outputs, lambda method: _snr(method.accuracy, min_snr))
        if max_drop is not None:
            scored = [method for method in with_outputs if not method.accuracy or method.accuracy.task]
            yield from _for_each(report, scored, lambda method: _drop(method.accuracy, max_drop))
        if min_agreement is not None:
            classifiers = [method for method in with_outputs if not method.accuracy or _agreements(method.accuracy)]
            yield from _for_each(report, classifiers, lambda method: _agreement(method.accuracy, min_agreement))


def _for_each(report: Report, methods: Sequence[MethodReport], check: Callable[[MethodReport], Gate]) -> Iterator[Gate]:
    """If the gate concerns no method, it fails for them all."""
    for method in methods or report.methods:
        gate = check(method)
        if len(report.methods) > 1:
            gate = replace(gate, message=f"{method.name}: {gate.message}")
        yield gate


def _delegation(report: Report, method: MethodReport) -> Gate:
    if method.fully_delegated:
        return Gate("--require-full-delegation", True, 0, 0, f"everything runs on {words.unit(report)}")
    names = [each.operator for each in method.undelegated_operators or []] or list(method.cpu_operators)
    message = f"{plural(len(names), 'operator')} left out: {', '.join(dict.fromkeys(names))}"
    return Gate("--require-full-delegation", False, 0, len(names), message)


def _cycle_gates(report: Report, limit: int) -> Iterator[Gate]:
    has_npu = words.unit(report) != words.INTEGER_KERNELS

    def cycles_of(method: MethodReport) -> int | None:
        return method.npu_cycles if has_npu else method.cpu_cycles

    what = "NPU cycles" if has_npu else "modelled cycles of the C"
    yield from _for_each(
        report, report.methods, lambda method: _at_most("--max-cycles", cycles_of(method), limit, what)
    )
    counted = [method for method in report.methods if cycles_of(method) is not None]
    if has_npu:
        on_cpu = sum(sum(method.cpu_operators.values()) for method in counted if not method.fully_delegated)
        if on_cpu:
            left_out = plural(on_cpu, "CPU operator")
            report.warnings.append(f"--max-cycles counts the NPU's cycles alone, and leaves out {left_out}")
    else:
        unestimated = {kernel: 1 for method in counted for kernel in method.unestimated_kernels}
        if unestimated:
            report.warnings.append(f"--max-cycles leaves out {', '.join(unestimated)}, for which there is no estimate")
    for method in counted:
        for branch in method.branches:
            if branch.name == "loop":
                iterations = plural(branch.most_trips or 1, "iteration")
                report.notes.append(
                    f"--max-cycles counts {iterations} of the loop at {branch.source}, the most that calibration saw"
                )


def _snr(accuracy: Accuracy | None, limit: float) -> Gate:
    if not accuracy or accuracy.snr_db is None:
        message = f"{_NOT_VERIFIED}, so its error is unknown; the limit is {limit:g} dB"
        return Gate("--min-snr", False, limit, None, message)
    snr = accuracy.snr_db
    return Gate("--min-snr", snr >= limit, limit, snr, f"{snr:.2f} dB; the limit is {limit:g} dB")


def _drop(accuracy: Accuracy | None, limit: float) -> Gate:
    if not accuracy or not accuracy.task:
        why = _NO_LABELS if accuracy else _NOT_VERIFIED
        return Gate("--max-drop", False, limit, None, f"the drop is unknown: {why}")
    task = accuracy.task
    if task.is_at_chance:
        why = f"the float model is no better than chance on {words.samples(accuracy)}"
        return Gate("--max-drop", False, limit, None, f"the drop says nothing: {why}")
    found = f"{task.metric} {'drops' if task.drop >= 0 else 'gains'} {abs(task.drop):.2f} points"
    message = f"{found} on {words.samples(accuracy)}; the limit is {limit:g}"
    return Gate("--max-drop", task.drop <= limit, limit, task.drop, message)


def _agreements(accuracy: Accuracy) -> list[tuple[float, str]]:
    return [(each.top1_agreement, each.name) for each in accuracy.outputs if each.top1_agreement is not None]


def _agreement(accuracy: Accuracy | None, limit: float) -> Gate:
    if not accuracy or not _agreements(accuracy):
        why = _NO_CLASSES if accuracy else _NOT_VERIFIED
        return Gate("--min-agreement", False, limit, None, f"the agreement is unknown: {why}")
    share, name = min(_agreements(accuracy))
    percent = round(100 * share, 4)
    message = f"{share:.2%} for {name} on {words.samples(accuracy)}; the limit is {limit:g}%"
    return Gate("--min-agreement", percent >= limit, limit, percent, message)


def _growth(report: Report, comparison: Comparison, limit: float) -> Gate:
    # A program has cycles or instructions, and may rightly lack the other.
    needed = {"sram_bytes", "dram_bytes", "flash_bytes"}
    if words.unit(report) == words.NPU:
        needed.add("npu_cycles")
    growths = []
    for change in comparison.changes:
        if change.name not in _COSTS:
            continue
        what = f"{_COSTS[change.name]} of {change.method}" if change.method else _COSTS[change.name]
        if change.old is not None and change.new is not None:
            story = f"{what} went from {change.old:,.0f} to {change.new:,.0f}"
            growths.append((_percent_growth(change.old, change.new), story))
        elif change.name in needed:
            return Gate("--max-growth", False, limit, None, f"the {what} are unknown for one of the files")
    if not growths:
        return Gate("--max-growth", False, limit, None, "the cycles and memory are unknown for these files")
    worst, message = max(growths)
    if worst == math.inf:
        return Gate("--max-growth", False, limit, None, f"{message}; the limit is {limit:g}%")
    message = f"{message} ({worst:+.1f}%)" if worst > 0 else "nothing grew"
    return Gate("--max-growth", worst <= limit, limit, worst, f"{message}; the limit is {limit:g}%")


def _percent_growth(old: float, new: float) -> float:
    if old:
        return round(100 * (new / old - 1), 4)
    return math.inf if new else 0


def _at_most(flag: str, value: int | None, limit: int, what: str) -> Gate:
    if value is None:
        return Gate(flag, False, limit, None, f"the {what} are unknown for this file; the limit is {limit:,}")
    side = "within" if value <= limit else "over"
    return Gate(flag, value <= limit, limit, value, f"{value:,} {what}, {side} the limit of {limit:,}")


def _what_sets_sram(report: Report, as_firmware: bool) -> str:
    method = max(report.methods, key=lambda each: each.memory.sram_bytes or 0)
    message = ""
    if method.is_least_sram:
        message += ". That is the least of any schedule that armc found"
    peak = max(method.layers, key=lambda layer: layer.sram_bytes_for(as_firmware) or 0, default=None)
    if peak and peak.sram_bytes_for(as_firmware):
        held = f"{peak.sram_bytes_for(as_firmware):,} bytes of {words.working_memory(method)}"
        message += f". The peak is at {peak.name} ({peak.operator}), with {held}"
    return message

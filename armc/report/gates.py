"""Limits that a CI job holds a program to. A gate on a figure that is unknown fails."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from armc.core.errors import UsageError
from armc.options import parse_size
from armc.report import words
from armc.report.model import Accuracy, Comparison, Gate, MethodReport, Report

_NO_LABELS = "there are no labels that fit. Give TestLabels, or use --min-agreement, which needs none"
_COSTS = {
    "npu_cycles": "NPU cycles",
    "cpu_instructions": "CPU instructions",
    "sram_bytes": "bytes of SRAM",
    "dram_bytes": "bytes of DRAM",
    "flash_bytes": "bytes of flash",
}


@dataclass(frozen=True)
class Gates:
    require_full_delegation: bool = False
    max_sram: int | str | None = None
    max_dram: int | str | None = None
    max_flash: int | str | None = None
    max_cycles: int | None = None
    min_snr: float | None = None
    max_drop: float | None = None
    min_agreement: float | None = None
    max_growth: float | None = None
    strict: bool = False
    as_firmware: bool = False  # the memory gates judge the C of --firmware

    def __post_init__(self) -> None:
        self._memory_limits()
        if self.min_snr is not None and not math.isfinite(self.min_snr):
            raise UsageError("--min-snr must be a number of decibels")
        for flag, limit in (("--max-drop", self.max_drop), ("--max-growth", self.max_growth)):
            if limit is not None and not math.isfinite(limit):
                raise UsageError(f"{flag} must be a number")
        if self.min_agreement is not None and (0 < self.min_agreement < 1 or not 0 <= self.min_agreement <= 100):
            raise UsageError(f"--min-agreement is a percentage, such as 99, and not {self.min_agreement:g}")

    @property
    def has_floor(self) -> bool:
        return any(floor is not None for floor in (self.min_snr, self.max_drop, self.min_agreement))

    def _memory_limits(self) -> dict[str, int]:
        given = {"sram": self.max_sram, "dram": self.max_dram, "flash": self.max_flash}
        return {memory: parse_size(limit) for memory, limit in given.items() if limit is not None}

    def apply(self, report: Report) -> None:
        report.gates += self._check(report)
        program = report.memory.uses[0]
        counted = [method for method in report.methods if method.npu_cycles is not None]
        if self.max_cycles is not None and (calls := sum(sum(each.cpu_operators.values()) for each in counted)):
            left = words.plural(calls, "CPU operator")
            report.warnings.append(f"--max-cycles counts the NPU's cycles alone, and leaves out {left}")
        for loop in (each for method in counted for each in method.branches if each.name == "loop"):
            trips = words.plural(loop.most_trips or 1, "trip")
            advice = f"--max-cycles counts {trips} of the loop at {loop.source}, the most that calibration saw"
            report.notes += [advice] * (self.max_cycles is not None)
        if self.max_flash is not None and program.memory not in ("flash", None):
            where = words.MEMORIES.get(program.memory or "", program.memory)
            report.warnings.append(f"--max-flash counts nothing here: this memory mode runs the program from {where}")
        if self.max_growth is not None and report.comparison:
            report.gates.append(_growth(report, report.comparison, self.max_growth))
        for gate in (gate for gate in report.gates if not gate.passed):
            if report.search and gate.flag in report.search.shortfalls:
                gate.message += f". {report.search.shortfalls[gate.flag]}"
        if self.strict:
            count = len(report.warnings)
            report.gates.append(Gate("--strict", not count, 0, count, words.plural(count, "warning")))

    def _check(self, report: Report) -> Iterator[Gate]:
        def each(methods: Sequence[MethodReport], check: Callable[[MethodReport], Gate]) -> Iterator[Gate]:
            """If the gate concerns no method, it fails for them all."""
            for method in methods or report.methods:
                gate = check(method)
                yield replace(gate, message=f"{method.name}: " * (len(report.methods) > 1) + gate.message)

        if self.require_full_delegation:
            yield from each(report.methods, lambda method: _delegation(report, method))
        for memory, limit in self._memory_limits().items():
            gate = _at_most(
                f"--max-{memory}",
                getattr(report.memory_for(self.as_firmware), f"{memory}_bytes"),
                limit,
                f"bytes of {words.MEMORIES[memory]}" + " as C" * self.as_firmware,
            )
            if memory == "sram" and not gate.passed and gate.value is not None:
                gate.message += _what_sets_sram(max(report.methods, key=lambda x: x.memory.sram_bytes or 0))
            yield gate
        if (cycles := self.max_cycles) is not None:
            yield from each(report.methods, lambda x: _at_most("--max-cycles", x.npu_cycles, cycles, "NPU cycles"))
        giving = [method for method in report.methods if method.outputs]
        if (snr := self.min_snr) is not None:
            yield from each(giving, lambda method: _snr(method.accuracy, snr))
        if (drop := self.max_drop) is not None:
            scored = [method for method in giving if not method.accuracy or method.accuracy.task]
            yield from each(scored, lambda method: _drop(method.accuracy, drop))
        if (agreement := self.min_agreement) is not None:
            ranking = [method for method in giving if not method.accuracy or _agreements(method.accuracy)]
            yield from each(ranking, lambda method: _agreement(method.accuracy, agreement))


def _delegation(report: Report, method: MethodReport) -> Gate:
    names = [each.operator for each in method.undelegated_operators or []] or list(method.cpu_operators)
    count = 0 if method.fully_delegated else len(names)
    left = f"{words.plural(count, 'operator')} left out: {', '.join(dict.fromkeys(names))}"
    message = f"everything runs on {words.unit(report)}" if method.fully_delegated else left
    return Gate("--require-full-delegation", method.fully_delegated, 0, count, message)


def _snr(accuracy: Accuracy | None, limit: float) -> Gate:
    snr = accuracy.snr_db if accuracy else None
    found = "the program was not verified, so its error is unknown" if snr is None else f"{snr:.2f} dB"
    return Gate("--min-snr", snr is not None and snr >= limit, limit, snr, f"{found}; the limit is {limit:g} dB")


def _drop(accuracy: Accuracy | None, limit: float) -> Gate:
    if not accuracy or not (task := accuracy.task):
        why = _NO_LABELS if accuracy else "the program was not verified"
        return Gate("--max-drop", False, limit, None, f"the drop is unknown: {why}")
    found = f"{task.metric} {'drops' if task.drop >= 0 else 'gains'} {abs(task.drop):.2f} points"
    message = f"{found} on {words.samples(accuracy)}; the limit is {limit:g}"
    return Gate("--max-drop", task.drop <= limit, limit, task.drop, message)


def _agreements(accuracy: Accuracy) -> list[tuple[float, str]]:
    return [(x.top1_agreement, x.name) for x in accuracy.outputs if x.top1_agreement is not None]


def _agreement(accuracy: Accuracy | None, limit: float) -> Gate:
    if not accuracy or not (shares := _agreements(accuracy)):
        why = "no output has classes" if accuracy else "the program was not verified"
        return Gate("--min-agreement", False, limit, None, f"the agreement is unknown: {why}")
    share, name = min(shares)
    message = f"{share:.2%} for {name} on {words.samples(accuracy)}; the limit is {limit:g}%"
    return Gate("--min-agreement", (percent := round(100 * share, 4)) >= limit, limit, percent, message)


def _growth(report: Report, comparison: Comparison, limit: float) -> Gate:
    growths = []
    for change in comparison.changes:
        if (what := _COSTS.get(change.name)) is None:
            continue
        what += f" of {change.method}" * bool(change.method)
        if change.old is not None and change.new is not None:
            percent = 100 * (change.new / change.old - 1) if change.old else math.inf if change.new else 0
            growths.append((round(percent, 4), f"{what} went from {change.old:,.0f} to {change.new:,.0f}"))
        elif change.name != "cpu_instructions" and (change.name != "npu_cycles" or words.unit(report) == "the NPU"):
            return Gate("--max-growth", False, limit, None, f"the {what} are unknown for one of the files")
    if not growths:
        return Gate("--max-growth", False, limit, None, "the cycles and memory are unknown for these files")
    worst, what = max(growths)
    message = f"{what if worst > 0 else 'nothing grew'}{f' ({worst:+.1f}%)' * (0 < worst < math.inf)}"
    value = worst if worst < math.inf else None
    return Gate("--max-growth", worst <= limit, limit, value, f"{message}; the limit is {limit:g}%")


def _at_most(flag: str, value: int | None, limit: int, what: str) -> Gate:
    if value is None:
        return Gate(flag, False, limit, None, f"the {what} are unknown for this file; the limit is {limit:,}")
    return Gate(
        flag,
        value <= limit,
        limit,
        value,
        f"{value:,} {what}, {'within' if value <= limit else 'over'} the limit of {limit:,}",
    )


def _what_sets_sram(method: MethodReport) -> str:
    peak = max(method.layers, key=lambda layer: layer.sram_bytes or 0, default=None)
    message = ". That is the least of any schedule that armc found" if method.is_least_sram else ""
    if peak and peak.sram_bytes:
        held = f"{peak.sram_bytes:,} bytes of {words.working_memory(method)}"
        message += f". The peak is at {peak.name} ({peak.operator}), with {held}"
    return message

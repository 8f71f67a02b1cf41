"""What changed between two programs."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from armc.facts.report import Change, Comparison, MethodReport, Port, Report
from armc.report import words

Figures = dict[str, float | None]


def compare(old: Report, new: Report, as_firmware: bool = False) -> Comparison:
    has_records = all(each.main.undelegated_operators is not None for each in (old, new))
    before, after = (sum((_on_cpu(x, has_records) for x in each.methods), Counter[str]()) for each in (old, new))
    earlier, later = ({method.name: method for method in each.methods} for each in (old, new))
    interface = [*_machine(old, new), *(f"the method {name} is gone" for name in earlier if name not in later)]
    interface += [f"the method {name} is new" for name in later if name not in earlier]
    pairs = [(earlier[name], later[name]) for name in later if name in earlier]
    named = {name: name if len(earlier | later) > 1 else None for name in later}
    for first, second in pairs:
        prefix = f"{second.name}: " if named[second.name] else ""
        interface += [prefix + change for change in _interface(first, second, has_records)]

    def of_methods(figures: Callable[[MethodReport], Figures]) -> list[Change]:
        return [change for a, b in pairs for change in _changes(figures(a), figures(b), named[b.name])]

    changes = [
        *of_methods(_work),
        *_changes(_sizes(old, as_firmware), _sizes(new, as_firmware), None),
        *of_methods(_scores),
    ]
    return Comparison(list((after - before).elements()), list((before - after).elements()), changes, interface)


def _changes(old: Figures, new: Figures, method: str | None) -> list[Change]:
    return [Change(name, old[name], new[name], method) for name in old]


def _interface(old: MethodReport, new: MethodReport, has_names: bool) -> Iterator[str]:
    """Firmware knows a tensor by its place. A file with no record has no names to compare."""
    for side, *ports in (
        ("input", old.inputs, new.inputs),
        ("output", old.outputs, new.outputs),
        ("state", old.state, new.state),
    ):
        for at, pair in enumerate(itertools.zip_longest(*ports)):
            before, after = (_port(port, has_names) if port else None for port in pair)
            if before != after:
                change = (
                    f"was {before}, and is {after}"
                    if before and after
                    else f"is new: {after}"
                    if after
                    else f"is gone: {before}"
                )
                yield f"{side} {at} {change}"
    added = sorted(set(new.kernels) - set(old.kernels))
    if added:
        yield f"it needs more kernels: {', '.join(added)}"


def _port(port: Port, has_names: bool) -> str:
    port = port if has_names else replace(port, name="", layout=None, mean=None, std=None)
    encoding = words.encoding(port)
    return " ".join(filter(None, (port.name, port.dtype, words.shape(port.shape), encoding and f"({encoding})")))


def _machine(old: Report, new: Report) -> Iterator[str]:
    settings = [
        {
            "target": each.target,
            "core family": each.core_family,
            "system": each.system and each.system.system_config,
            "memory mode": each.system and each.system.memory_mode,
        }
        for each in (old, new)
    ]
    for name, before in settings[0].items():
        after = settings[1][name]
        if before and after and before != after:
            yield f"the {name} was {before}, and is {after}"


def _on_cpu(method: MethodReport, has_records: bool) -> Counter[str]:
    """Lines are left out: an edit above an operator does not move it."""
    if not has_records:
        return Counter(method.cpu_operators)
    operators = method.undelegated_operators or []
    return Counter(f"{each.operator} in {each.module}" if each.module else each.operator for each in operators)


def _work(method: MethodReport) -> Figures:
    return {
        "delegates": len(method.delegates),
        "cpu_operators": sum(method.cpu_operators.values()),
        "npu_cycles": method.npu_cycles,
        "cpu_instructions": method.cpu_instructions,
    }


def _sizes(report: Report, as_firmware: bool) -> Figures:
    memory = report.memory_for(as_firmware)
    return {
        "sram_bytes": memory.sram_bytes,
        "dram_bytes": memory.dram_bytes,
        "flash_bytes": memory.flash_bytes,
        "program_bytes": report.program_bytes,
    }


def _scores(method: MethodReport) -> Figures:
    accuracy = method.accuracy
    return {
        "snr_db": accuracy.snr_db if accuracy else None,
        "task_score": round(100 * accuracy.task.program, 4) if accuracy and accuracy.task else None,
    }

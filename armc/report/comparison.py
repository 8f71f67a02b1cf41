"""What changed between two programs."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from armc.report import words
from armc.report.model import Change, Comparison, MethodReport, Port, Report


def compare(old: Report, new: Report, as_firmware: bool = False) -> Comparison:
    has_records = all(each.main.undelegated_operators is not None for each in (old, new))
    before, after = (_on_cpu(each.main, has_records) for each in (old, new))
    figures = [_figures(each, as_firmware) for each in (old, new)]
    changes = [Change(name, figures[0][name], figures[1][name]) for name in figures[0]]
    interface = [*_machine(old, new), *_interface(old.main, new.main, has_records)]
    return Comparison(list((after - before).elements()), list((before - after).elements()), changes, interface)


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
    if added := sorted(set(new.kernels) - set(old.kernels)):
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
        if before and (after := settings[1][name]) and before != after:
            yield f"the {name} was {before}, and is {after}"


def _on_cpu(method: MethodReport, has_records: bool) -> Counter[str]:
    """Lines are left out: an edit above an operator does not move it."""
    if not has_records:
        return Counter(method.cpu_operators)
    operators = method.undelegated_operators or []
    return Counter(f"{each.operator} in {each.module}" if each.module else each.operator for each in operators)


def _figures(report: Report, as_firmware: bool) -> dict[str, float | None]:
    method, memory = report.main, report.memory_for(report.main, as_firmware)
    return {
        "delegates": len(method.delegates),
        "cpu_operators": sum(method.cpu_operators.values()),
        "npu_cycles": method.npu_cycles,
        "cpu_instructions": method.cpu_instructions,
        "sram_bytes": memory.sram_bytes,
        "dram_bytes": memory.dram_bytes,
        "flash_bytes": memory.flash_bytes,
        "program_bytes": report.program_bytes,
        "snr_db": method.accuracy.snr_db if method.accuracy else None,
        "task_score": round(100 * method.accuracy.task.program, 4)
        if method.accuracy and method.accuracy.task
        else None,
    }

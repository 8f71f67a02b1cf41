"""What changed between two programs."""

from collections import Counter

from armc.report.model import Change, Comparison, MethodReport, Report


def compare(old: Report, new: Report) -> Comparison:
    has_records = all(each.main.undelegated_operators is not None for each in (old, new))
    before, after = (_on_cpu(each.main, has_records) for each in (old, new))
    figures = [_figures(each) for each in (old, new)]
    changes = [Change(name, figures[0][name], figures[1][name]) for name in figures[0]]
    return Comparison(list((after - before).elements()), list((before - after).elements()), changes)


def _on_cpu(method: MethodReport, has_records: bool) -> Counter[str]:
    """Lines are left out: an edit above an operator does not move it."""
    if not has_records:
        return Counter(method.cpu_operators)
    operators = method.undelegated_operators or []
    return Counter(f"{each.operator} in {each.module}" if each.module else each.operator for each in operators)


def _figures(report: Report) -> dict[str, float | None]:
    method = report.main
    return {
        "delegates": len(method.delegates),
        "cpu_operators": sum(method.cpu_operators.values()),
        "npu_cycles": method.npu_cycles,
        "cpu_instructions": method.cpu_instructions,
        "sram_bytes": method.memory.sram_bytes,
        "dram_bytes": method.memory.dram_bytes,
        "flash_bytes": method.memory.flash_bytes,
        "program_bytes": report.program_bytes,
        "snr_db": method.accuracy.snr_db if method.accuracy else None,
    }

"""The report for a terminal: a firmware engineer's five questions, in order. No name is ever read as markup."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Any

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from armc.report import words
from armc.report.model import Change, Comparison, MethodReport, Report
from armc.report.trades import Search, Traded

_LAYERS, _UNDELEGATED, _TRADES, _BAR = 5, 12, 32, 10
_FIGURES = {
    "delegates": "delegates",
    "cpu_operators": "CPU operators",
    "npu_cycles": "NPU cycles",
    "cpu_instructions": "CPU instructions",
    "sram_bytes": "SRAM bytes",
    "dram_bytes": "DRAM bytes",
    "flash_bytes": "flash bytes",
    "program_bytes": "program bytes",
    "snr_db": "signal to noise, dB",
    "task_score": "score on the labels, points",
}
_WHY_NO_ESTIMATE = {
    "the NPU": "the record would hold Vela's estimate",
    "CMSIS-NN kernels": "the record would name the family of cores",
}

Lines = Iterator[RenderableType]


def render(report: Report, name: str, console: Console) -> str:
    """As text with the console's colours, and with no spaces at the ends of its lines."""
    bar = "#" if console.options.ascii_only else "\u2588"
    facts = [report.target, report.precision, report.core_family and f"for {report.core_family} cores only"]
    parts: list[RenderableType] = [_text((name, "bold"), "  ", (", ".join(filter(None, facts)), "cyan"))]
    if not report.versions:
        parts.append(_text(("This file has no armc record, so what only its compiler knew is unknown.", "dim")))
    for method in report.methods:
        if len(report.methods) > 1:
            parts += ["", _text(("Method ", "dim"), (method.name, "bold"))]
        sections = (
            _placement(report, method),
            _memory(report) if len(report.methods) == 1 else (),
            _speed(report, method, bar),
            _accuracy(method, bar),
        )
        for section in (*sections, _calling(method)):
            parts += section
    if len(report.methods) > 1:
        parts += ["", _text(("All methods", "bold"), (", in the same arenas", "dim")), *_memory(report)]
    if report.traded:
        parts += _traded(report.traded, report.search)
    if report.comparison:
        parts += _comparison(report.comparison)
    if report.gates:
        failed = sum(not gate.passed for gate in report.gates)
        parts += _heading("Gates", f"{failed} of {len(report.gates)} failed." if failed else "All passed.", not failed)
        parts.append(
            _table([(("pass", "green") if g.passed else ("FAIL", "bold red"), g.flag, g.message) for g in report.gates])
        )
    with console.capture() as capture:
        for part in parts:
            console.print(part)
    return "".join(line.replace("\u00a0", " ").rstrip(" ") + "\n" for line in capture.get().splitlines())


def _text(*parts: str | tuple[str, str] | Text) -> Text:
    pairs = [(part, "") if isinstance(part, str) else part for part in parts]
    return Text.assemble(*(x if isinstance(x, Text) else (words.printable(x[0]), x[1]) for x in pairs))


def _heading(question: str, answer: str, good: bool | None = None) -> Lines:
    yield ""
    yield _text((question, "bold"), "  ", (answer, {True: "bold green", False: "bold yellow", None: ""}[good]))


def _line(*parts: str | tuple[str, str], indent: int = 2) -> RenderableType:
    return Padding(_text(*parts), (0, 0, 0, indent), expand=False)


def _table(rows: Sequence[Sequence[Any]], right: Sequence[int] = (), wraps: int = -1) -> RenderableType:
    """Only the column `wraps` gives way when the terminal is narrow."""
    table = Table.grid(padding=(0, 2))
    widths = {
        at: width for at, cells in enumerate(zip(*rows, strict=True)) if (width := max(len(_text(x)) for x in cells))
    }
    for column, width in widths.items():
        fixed = column != wraps % len(rows[0]) and width <= 28
        table.add_column(justify="right" if column in right else "left", no_wrap=fixed, overflow="fold")
    for row in rows:
        table.add_row(*(_text(row[column]) for column in widths))
    return Padding(table, (0, 0, 0, 2), expand=False)


def _placement(report: Report, method: MethodReport) -> Lines:
    unit, missed = words.unit(report), method.undelegated_operators
    delegates = words.plural(len(method.delegates), "delegate")
    if missed is None:
        left = words.plural(sum(method.cpu_operators.values()), "CPU operator")
        answer = f"{'Yes' if method.fully_delegated else 'No'}: {delegates}, {left}."
    else:
        done = sum((method.delegated_operators or {}).values())
        answer = (
            f"No: {len(missed):,} of {words.plural(done + len(missed), 'operator')} left out"
            if missed
            else f"Yes: {words.plural(done, 'operator')}"
        )
        answer += f", {delegates}." if method.delegates else "."
    yield from _heading(f"Is it all on {unit}?", answer, method.fully_delegated)
    rows = [
        (unit.removeprefix("the ").removesuffix(" kernels"), method.delegated_operators),
        (
            "portable" if report.core_family and not method.delegates else "CPU",
            Counter(each.operator for each in missed or []) if missed is not None else method.cpu_operators,
        ),
        (
            "edges",
            {name.partition("::")[2].removesuffix("_per_tensor"): n for name, n in method.edge_operators.items()},
        ),
    ]
    if shown := [((label, "dim"), words.counted(counts)) for label, counts in rows if counts]:
        yield _table(shown)
    alike = Counter(astuple(each) for each in missed or [])
    for (operator, module, source, reason, advice, runs_on), count in list(alike.items())[:_UNDELEGATED]:
        yield ""
        title = words.counted({operator: count}) + " (on CMSIS-NN)" * (runs_on == "cmsis-nn")
        yield _line((title, "bold yellow"), *(f"  {module}",) * bool(module), "  ", (source, "cyan"))
        yield _table([((label, "dim"), text) for label, text in (("  why", reason), ("  fix", advice)) if text])
    if len(alike) > _UNDELEGATED:
        yield _line((f"and {len(alike) - _UNDELEGATED} more, which --json and --html list", "dim"))


def _memory(report: Report) -> Lines:
    answer = words.totals(report.memory)
    yield from _heading("Does it fit?", answer[:1].upper() + answer[1:] + ".")
    notes = {
        "program": f"with a {words.size(report.record_bytes)} record (--strip)" if report.record_bytes else "",
        "arena": "inputs, outputs and CPU tensors",
        "state": "kept from call to call",
        "scratch": "the NPU's working memory",
        "fast_scratch": "ethosu_fast_scratch",
    }
    rows = [
        (
            use.name.replace("_", " "),
            "unknown" if use.bytes is None else f"{use.bytes:,} B",
            words.MEMORIES.get(use.memory or "", "unknown"),
            (notes[use.name], "dim"),
        )
        for use in report.memory.uses
    ]
    yield _table(rows, right=[1])
    if report.firmware:
        yield _line(f"As C with no runtime (--firmware): {words.totals(report.firmware)}.")
    for sentence in words.repeated_weights(report):
        yield _line((sentence, "dim"))


def _bars(rows: Sequence[tuple[str, str, str, float]], bar: str) -> RenderableType:
    longest = max(row[3] for row in rows) or 1
    cells = [
        (
            figure,
            (f"{share:.0%}", "dim"),
            (bar * max(round(_BAR * min(share / longest, 1)), 1), "cyan"),
            _text(name, "  ", (kind, "dim")),
        )
        for name, kind, figure, share in rows
    ]
    return _table(cells, right=[0, 1])


def _speed(report: Report, method: MethodReport, bar: str) -> Lines:
    system, cycles = report.system, method.npu_cycles
    if system and cycles is not None and method.npu_milliseconds is not None:
        yield from _heading("How fast?", f"About {cycles:,} NPU cycles, {method.npu_milliseconds:.3g} ms.")
        yield _line(
            (
                f"Vela's estimate at {system.clock_hz / 1e6:g} MHz for {system.system_config}, {system.memory_mode}.",
                "dim",
            )
        )
        yield from map(_line, words.limits(method))
        if method.cpu_instructions:
            yield _line(
                (f"The CPU adds {words.instructions(method)}. {words.basis_of_instructions(report, method)}", "dim")
            )
    elif method.cpu_instructions is not None and not method.delegates:
        yield from _heading("How fast?", f"{words.instructions(method).capitalize()}.")
        yield _line((words.basis_of_instructions(report, method), "dim"))
    else:
        why = _WHY_NO_ESTIMATE.get(words.unit(report), "there is no estimate for this target")
        yield from _heading("How fast?", f"Unknown: {why}.")
        if system:
            yield _line((f"Built for {system.system_config}, {system.memory_mode}.", "dim"))
    besides = ", and runs its own operators" * bool(method.cpu_operators and method.delegates)
    yield _line((f"The CPU copies {method.cpu_copy_bytes:,} B on each call{besides}.", "dim"))
    if method.branches:
        yield _line((words.paths(method), "dim"))
        yield _table(words.branches(method))
    costs: Counter[tuple[str, str]] = Counter()
    for layer, cost in words.layer_costs(method)[1]:
        costs[layer.name, layer.operator] += cost
    if total := costs.total():
        rows = []
        for (name, operator), cost in (+costs).most_common(_LAYERS):
            bound = words.bound([x for x in method.layers if (x.name, x.operator) == (name, operator)])
            rows.append((name, f"{operator}{': ' * bool(bound)}{bound}", f"{cost:,}", cost / total))
        yield _bars(rows, bar)
    if method.rewrites:
        yield _table([(("rewrites", "dim"), (words.counted(method.rewrites), "dim"))])


def _accuracy(method: MethodReport, bar: str) -> Lines:
    accuracy = method.accuracy
    if accuracy and not accuracy.outputs:
        yield from _heading("Is it still right?", "It has no output: it counts in those that read its state.")
    elif accuracy is None or (snr := accuracy.snr_db) is None:
        yield from _heading("Is it still right?", "Unknown: it was not verified.")
    else:
        answer = f"{words.decibels(snr).replace('exact', 'Exact')} against the float model"
        if accuracy.task:
            program, float_model = words.scores(accuracy.task)
            answer = f"{program} on {words.plural(accuracy.samples, 'sample')}; {float_model}"
        ruined = ", but a part is ruined" * any(output.ruined for output in accuracy.outputs)
        yield from _heading("Is it still right?", f"{answer[0].upper()}{answer[1:]}{ruined}.", accuracy.is_sound)
        for output in accuracy.outputs:
            figures = words.decibels(output.snr_db), f"largest error {output.max_error:.3g}", words.agreement(output)
            yield _table([(output.name, *figures)], wraps=0)
            if output.snr_db < 200 and (parts := words.parts(output)):
                yield _line((parts, "yellow" if output.ruined else "dim"), indent=4)
        yield _line((f"Run on the host {words.how_it_ran(method)}, on {words.samples(accuracy)}.", "dim"))
    if checked := words.stream_check(method):
        yield _line((checked, "dim"))
    if worst := method.layer_errors[: 2 * _LAYERS]:
        yield from _heading("Which layers add the error?", "Each quantized alone, worst first.")
        yield _bars(
            [(each.module or each.operator, each.source, words.decibels(each.snr_db), each.share) for each in worst],
            bar,
        )
        for each in (each for each in worst if each.outlier_ratio):
            yield _line((each.module or each.operator, "bold yellow"), f": {words.outlier(each)}.")
    if method.advice:
        answer = "Each was compiled and verified." if method.advice[0].helps else "None of the flags that were tried."
        yield from _heading("What helps?", answer)
        for advice in method.advice:
            style = "bold" if advice.helps else "dim"
            yield _line(("try  " if advice.helps else "not  ", "dim"), (advice.flags, style))
            yield _line((words.outcome(advice, method), "dim"), indent=7)


def _calling(method: MethodReport) -> Lines:
    takes = ", ".join(port.name for port in method.inputs)
    yield from _heading("How do I call it?", f"{method.name}({takes})")
    sides = (("input", method.inputs), ("output", method.outputs), ("state", method.state))
    rows = [
        ((side, "dim"), port.name, port.dtype, words.shape(port.shape), words.encoding(port))
        for side, ports in sides
        for port in ports
    ]
    if rows:
        yield _table(rows)
    yield _table([(("link  ", "dim"), ", ".join(method.kernels) or "no CPU kernel")])


def _traded(traded: Traded, search: Search | None) -> Lines:
    count = words.plural(len(traded.layers), "layer")
    yield from _heading("What was traded?", f"Changes to {count}." if traded.layers else "No accuracy.")
    for gain in (*traded.gains, *traded.schedule):
        yield _line(gain)
    shown = sorted(traded.layers, key=lambda each: -each.bytes_saved)[:_TRADES]
    if rows := [(each.layer, each.summary) for each in traded.layers if each in shown]:
        yield _table(rows)
    if len(traded.layers) > _TRADES:
        yield _line((f"and {len(traded.layers) - _TRADES} more, which --json and --html list", "dim"))
    if search:
        yield _line((search.method, "dim"))


def _comparison(comparison: Comparison) -> Lines:
    moved = len(comparison.moved_to_cpu)
    answer = f"{words.plural(moved, 'operator')} moved to the CPU." if moved else "Nothing moved to the CPU."
    answer += " The interface differs." * bool(comparison.interface)
    yield from _heading("What changed?", answer, not moved and not comparison.interface)
    lists = (("to the CPU", comparison.moved_to_cpu), ("off the CPU", comparison.moved_off_cpu))
    if rows := [((label, "dim"), words.counted(Counter(names))) for label, names in lists if names]:
        yield _table(rows)
    if comparison.interface:
        yield _table([(("interface", "bold yellow") if not at else "", x) for at, x in enumerate(comparison.interface)])
    changes = [_change(each) for each in comparison.changes if each.old or each.new]
    yield _table([("", ("old", "dim"), ("new", "dim"), ("change", "dim")), *changes], right=[1, 2, 3], wraps=0)


def _change(change: Change) -> tuple[Any, ...]:
    name = f"{change.method}: " * bool(change.method) + _FIGURES[change.name]
    digits = {"snr_db": 1, "task_score": 2}.get(change.name, 0)
    old, new = ("unknown" if value is None else f"{value:,.{digits}f}" for value in (change.old, change.new))
    if change.old is None or change.new is None or old == new:
        return name, old, new, ""
    delta = change.new - change.old
    share = f" ({delta / change.old:+.1%})" if change.old > 100 and not digits else ""
    return (
        name,
        old,
        new,
        (f"{delta:+,.{digits}f}{share}", "green" if (delta > 0) == bool(digits) else "yellow"),
    )

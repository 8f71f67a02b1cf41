"""The report for a terminal: a firmware engineer's five questions, in order."""

from collections import Counter
from dataclasses import astuple, dataclass

from rich.console import Console, RenderableType

from armc.core.words import plural
from armc.facts.accuracy import Accuracy
from armc.facts.report import EXACT_DB, Change, Comparison, MethodReport, Report, Undelegated
from armc.facts.trades import Search, Traded
from armc.report import board_views, classes, stream_views, words
from armc.report.terminal_parts import Bar, Lines, Styled, and_more, bar_chart, dim, heading, line, table, text

_MOST_LAYERS, _MOST_ERRORS, _MOST_LEFT_OUT, _MOST_TRADES = 5, 10, 12, 32
_CHANGED_FIGURES = {
    "delegates": "NPU jobs",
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
_MEMORY_USES = {
    "program": "weights and commands",
    "constants": "weights and commands",
    "code": "an estimate",
    "arena": "inputs, outputs and the tensors between",
    "state": "kept from call to call",
    "scratch": "the NPU's working memory",
    "fast_scratch": "the NPU's cache, ethosu_fast_scratch",
}


@dataclass(frozen=True)
class _View:
    report: Report
    as_firmware: bool  # the plain C ships, and not the .pte
    verbose: bool  # with the details that a user cannot act on
    ascii_only: bool


def render(report: Report, name: str, console: Console, *, as_firmware: bool = False, verbose: bool = False) -> str:
    """As text with the console's colours, and with no spaces at the ends of its lines."""
    view = _View(report, as_firmware and report.firmware is not None, verbose, console.options.ascii_only)
    with console.capture() as capture:
        for part in _whole(view, name):
            console.print(part)
    lines = capture.get().replace(words.UNBREAKABLE_SPACE, " ").splitlines()
    return "".join(each.rstrip(" ") + "\n" for each in lines)


def _whole(view: _View, name: str) -> Lines:
    report = view.report
    has_several_methods = len(report.methods) > 1
    yield _title(report, name)
    if not report.versions:
        yield text(dim("This file is stripped or another compiler's, so some figures are unknown."))
    for method in report.methods:
        if has_several_methods:
            yield ""
            yield text(dim("Method "), (method.name, "bold"))
        yield from _placement(view, method)
        if not has_several_methods:
            yield from _memory(view)
        yield from _speed(view, method)
        yield from stream_views.in_terminal(method)
        yield from _accuracy(view, method)
        yield from _layer_errors(view, method)
        yield from _advice(method)
        yield from _calling(view, method)
    if has_several_methods:
        yield ""
        yield text(("All methods", "bold"), dim(", which share their memory"))
        yield from _memory(view)
    if report.traded:
        yield from _traded(report.traded, report.search)
    if report.comparison:
        yield from _comparison(report.comparison)
    if report.gates:
        yield from _gates(report)


def _title(report: Report, name: str) -> RenderableType:
    facts = [report.board.name if report.board else None, report.target, report.precision]
    if report.core_family:
        facts.append(f"for {report.core_family} cores only")
    return text((name, "bold"), "  ", (", ".join(fact for fact in facts if fact), "cyan"))


def _placement(view: _View, method: MethodReport) -> Lines:
    report, unit = view.report, words.unit(view.report)
    yield from heading(f"Is it all on {unit}?", _placement_verdict(report, method), method.fully_delegated)
    left_out = method.undelegated_operators
    rows: dict[str, dict[str, int] | None] = {
        unit.removeprefix("the ").removesuffix(" kernels"): method.delegated_operators,
        "left out": method.cpu_operators if left_out is None else Counter(each.operator for each in left_out),
    }
    if left_out is None and method.fully_delegated:
        rows["CPU"] = rows.pop("left out")
    if view.verbose:
        rows["conversions"] = {name.partition("::")[2]: count for name, count in method.edge_operators.items()}
    shown = [(dim(label), words.counted(counts)) for label, counts in rows.items() if counts]
    if shown:
        yield table(shown)
    alike = Counter(astuple(each) for each in left_out or [])
    for fields, count in list(alike.items())[:_MOST_LEFT_OUT]:
        yield from _left_out(Undelegated(*fields), count)
    if len(alike) > _MOST_LEFT_OUT:
        yield and_more(len(alike) - _MOST_LEFT_OUT)


def _placement_verdict(report: Report, method: MethodReport) -> str:
    left_out = method.undelegated_operators
    if left_out is None:
        on_cpu = plural(sum(method.cpu_operators.values()), "CPU operator")
        return f"{'Yes' if method.fully_delegated else 'No'}: {words.jobs(report, method)}, {on_cpu}."
    placed = sum((method.delegated_operators or {}).values())
    if left_out:
        verdict = f"No: {len(left_out):,} of {plural(placed + len(left_out), 'operator')} left out"
    else:
        verdict = f"Yes: {plural(placed, 'operator')}"
    return f"{verdict}, {words.jobs(report, method)}." if method.delegates else f"{verdict}."


def _left_out(operator: Undelegated, count: int) -> Lines:
    title = words.counted({operator.operator: count})
    if operator.runs_on == "cmsis-nn":
        title += " (on the CPU's integer kernels)"
    module = f"  {operator.module}" if operator.module else ""
    yield ""
    yield line((title, "bold yellow"), module, "  ", (operator.source, "cyan"))
    explanation = {"  why": operator.reason, "  fix": operator.advice}
    yield table([(dim(label), sentence) for label, sentence in explanation.items() if sentence])


def _memory(view: _View) -> Lines:
    report = view.report
    memory = report.memory_for(view.as_firmware)
    totals = words.totals(memory)
    if report.board:
        yield from board_views.fit(report.board)
    else:
        if view.as_firmware or report.tflite:
            totals += ", as plain C" if view.as_firmware else ", as a .tflite"
        yield from heading("Does it fit?", words.sentence(totals))
    rows = []
    for use in memory.uses:
        size = "unknown" if use.bytes is None else f"{use.bytes:,} B"
        where = words.MEMORIES.get(use.memory or "", "unknown")
        if report.board:
            where = report.board.memory_of(use.name).name
        meaning = _MEMORY_USES.get(use.name, "")
        if use.name == "program" and report.record_bytes:
            meaning = f"{words.size(report.record_bytes)} less with --strip"
        rows.append((use.name.replace("_", " "), size, where, dim(meaning)))
    yield table(rows, right=[1])
    if report.firmware and not view.as_firmware:
        yield line(f"As C with no runtime (--firmware): {words.totals(report.firmware)}.")
    for sentence in words.repeated_weights(report):
        yield line(dim(sentence))


def _speed(view: _View, method: MethodReport) -> Lines:
    yield from _estimate(view, method)
    yield from board_views.cpu_time(view.report.board, method)
    if view.verbose and not view.as_firmware:
        yield line(dim(f"ExecuTorch's runtime copies {method.cpu_copy_bytes:,} B on each call."))
    if method.branches:
        yield line(dim(words.paths(method)))
        yield table(words.branches(method))
    bars = _costliest_layers(view, method)
    if bars:
        yield bar_chart(bars, ascii_only=view.ascii_only)
    if view.verbose and method.rewrites:
        yield table([(dim("rewrites"), dim(words.counted(method.rewrites)))])


def _estimate(view: _View, method: MethodReport) -> Lines:
    report, system = view.report, view.report.system
    settings = f"{system.system_config}, {system.memory_mode}" if system else ""
    if system and method.npu_cycles is not None and method.npu_milliseconds is not None:
        yield from heading("How fast?", f"About {method.npu_cycles:,} NPU cycles, {method.npu_milliseconds:.3g} ms.")
        yield line(dim(f"Vela's estimate at {system.clock_hz / 1e6:g} MHz for {settings}."))
        for sentence in words.limits(method, detailed=view.verbose):
            yield line(sentence)
        if method.cpu_instructions:
            basis = words.basis_of_instructions(report, method)
            yield line(dim(f"The CPU adds {words.instructions(method)}. {basis}"))
        elif method.cpu_operators:
            yield line(dim("The CPU's own operators come on top."))
    elif method.cpu_instructions is not None and not method.delegates:
        yield from heading("How fast?", words.sentence(words.instructions(method)))
        yield line(dim(words.basis_of_instructions(report, method)))
        if words.speed_of_pte(method) and not view.as_firmware:
            yield line(words.speed_of_pte(method))
    else:
        has_no_estimate = words.unit(report) == words.DELEGATE
        why = "there is no estimate for this target" if has_no_estimate else "this file does not hold the estimate"
        yield from heading("How fast?", f"Unknown: {why}.")
        if system:
            yield line(dim(f"Built for {settings}."))


def _costliest_layers(view: _View, method: MethodReport) -> list[Bar]:
    """A module that is called several times gets one bar."""
    costs = Counter[tuple[str, str]]()
    _, timed_layers = words.layer_costs(method)
    for layer, cost in timed_layers:
        costs[layer.name, layer.operator] += cost
    bars = []
    for (name, operator), cost in (+costs).most_common(_MOST_LAYERS):
        calls = [layer for layer in method.layers if (layer.name, layer.operator) == (name, operator)]
        bound = words.bound(calls, detailed=view.verbose)
        bars.append(Bar(name, f"{operator}: {bound}" if bound else operator, f"{cost:,}", cost / (+costs).total()))
    return bars


def _accuracy(view: _View, method: MethodReport) -> Lines:
    accuracy, question = method.accuracy, "Is it still right?"
    if accuracy is None:
        yield from heading(question, "Unknown: it was not verified.")
    elif not accuracy.outputs:
        yield from heading(question, "It has no output: it counts in those that read its state.")
    else:
        yield from heading(question, _accuracy_verdict(accuracy), accuracy.is_sound)
        for output in accuracy.outputs:
            figures = (
                words.decibels(output.snr_db),
                f"largest error {output.max_error:.3g}",
                words.agreement(output, method),
            )
            yield table([(output.name, *figures)], wraps=0)
            parts = words.weak_parts(output)
            if parts and output.snr_db < EXACT_DB and (view.verbose or output.ruined):
                yield line((parts, "yellow" if output.ruined else "dim"), indent=4)
        yield from classes.in_terminal(accuracy, verbose=view.verbose)
        yield line(dim(f"Run on the host {words.how_it_ran(method)}, on {words.samples(accuracy)}."))
    if method.widened:
        yield table([(dim("widened"), str(method.widened))])
    if view.verbose and words.stream_check(method):
        yield line(dim(words.stream_check(method)))


def _accuracy_verdict(accuracy: Accuracy) -> str:
    verdict = f"{words.decibels(accuracy.snr_db)} against the float model"
    if accuracy.task:
        program, float_model = words.scores(accuracy.task)
        verdict = f"{program} on {plural(accuracy.samples, 'sample')}; {float_model}"
    if any(output.ruined for output in accuracy.outputs):
        verdict += ", but a part is ruined"
    return words.sentence(verdict)


def _layer_errors(view: _View, method: MethodReport) -> Lines:
    worst = method.layer_errors[:_MOST_ERRORS]
    if not worst:
        return
    yield from heading("Which layers add the error?", "Each quantized alone, worst first.")
    bars = [Bar(each.module or each.operator, each.source, words.decibels(each.snr_db), each.share) for each in worst]
    yield bar_chart(bars, ascii_only=view.ascii_only)
    for layer in worst:
        if layer.outlier_ratio:
            yield line((layer.module or layer.operator, "bold yellow"), f": {words.outlier(layer)}.")


def _advice(method: MethodReport) -> Lines:
    if not method.advice:
        return
    answer = "Each was compiled and verified." if method.advice[0].helps else "None of the flags that were tried."
    yield from heading("What helps?", answer)
    for advice in method.advice:
        if advice.helps:
            yield line(dim("try      "), (advice.flags, "bold"))
        else:
            yield line(dim("no help  "), dim(advice.flags))
        yield line(dim(words.outcome(advice, method)), indent=11)


def _calling(view: _View, method: MethodReport) -> Lines:
    arguments = ", ".join(port.name for port in method.inputs)
    yield from heading("How do I call it?", f"{method.name}({arguments})")
    rows = [
        (dim(side), port.name, port.dtype, words.shape(port.shape), words.encoding(port)) for side, port in method.ports
    ]
    if rows:
        yield table(rows)
    if method.kernels and not view.as_firmware:
        yield line(dim(f"ExecuTorch's runtime needs these kernels: {', '.join(method.kernels)}"))


def _traded(traded: Traded, search: Search | None) -> Lines:
    answer = f"Changes to {plural(len(traded.layers), 'layer')}." if traded.layers else "No accuracy."
    yield from heading("What was traded?", answer)
    for gain in (*traded.gains, *traded.schedule):
        yield line(gain)
    largest = sorted(traded.layers, key=lambda each: -each.bytes_saved)[:_MOST_TRADES]
    if largest:
        yield table([(each.layer, each.summary) for each in traded.layers if each in largest])
    if len(traded.layers) > _MOST_TRADES:
        yield and_more(len(traded.layers) - _MOST_TRADES)
    if search:
        yield line(dim(search.method))


def _comparison(comparison: Comparison) -> Lines:
    moved = len(comparison.moved_to_cpu)
    answer = f"{plural(moved, 'operator')} moved to the CPU." if moved else "Nothing moved to the CPU."
    if comparison.interface:
        answer += " The interface differs."
    yield from heading("What changed?", answer, not moved and not comparison.interface)
    moves = {"to the CPU": comparison.moved_to_cpu, "off the CPU": comparison.moved_off_cpu}
    rows = [(dim(label), words.counted(Counter(names))) for label, names in moves.items() if names]
    if rows:
        yield table(rows)
    if comparison.interface:
        first, *others = comparison.interface
        yield table([(("interface", "bold yellow"), first), *(("", other) for other in others)])
    changes = [_change(change) for change in comparison.changes if change.old or change.new]
    yield table([("", dim("old"), dim("new"), dim("change")), *changes], right=[1, 2, 3], wraps=0)


def _change(change: Change) -> tuple[Styled, ...]:
    name = _CHANGED_FIGURES[change.name]
    if change.method:
        name = f"{change.method}: {name}"
    is_score = change.name in ("snr_db", "task_score")  # the others are costs, of which less is better
    digits = {"snr_db": 1, "task_score": 2}.get(change.name, 0)
    old, new = ("unknown" if value is None else f"{value:,.{digits}f}" for value in (change.old, change.new))
    if change.old is None or change.new is None or old == new:
        return name, old, new, ""
    growth = change.new - change.old
    shown = f"{growth:+,.{digits}f}"
    if not is_score and change.old > 100:
        shown += f" ({growth / change.old:+.1%})"
    is_better = growth > 0 if is_score else growth < 0
    return name, old, new, (shown, "green" if is_better else "yellow")


def _gates(report: Report) -> Lines:
    failed = len(report.failed_gates)
    yield from heading("Gates", f"{failed} of {len(report.gates)} failed." if failed else "All passed.", not failed)
    verdicts = {True: ("pass", "green"), False: ("FAIL", "bold red")}
    yield table([(verdicts[gate.passed], gate.flag, gate.message) for gate in report.gates])

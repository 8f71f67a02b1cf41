"""The report as one HTML page with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from armc.facts.accuracy import Accuracy
from armc.facts.report import Comparison, Layer, Memory, MethodReport, Report
from armc.facts.trades import LAYER_TITLES
from armc.report import board_views, charts, classes, stream_views, words
from armc.report.markup import Markup, bar, paragraphs, section, table, tag

_UNITS = {"npu": "NPU", "delegate": "delegate", "cmsis-nn": "integer CPU kernel", "portable": "general CPU kernel"}
_VERDICT_CLASSES = {True: "good", False: "bad", None: ""}


def html_page(report: Report, name: str, *, as_firmware: bool = False) -> str:
    """With `as_firmware`, the summary gives the memory of the plain C."""
    facts = [report.target, report.precision]
    if report.system:
        facts.append(f"{report.system.system_config}, {report.system.memory_mode}")
    body = [tag("h1", name), tag("p", " \u00b7 ".join(fact for fact in facts if fact))]
    for method in report.methods:
        if len(report.methods) > 1:
            body.append(tag("h1", method.name))
        body.append(_summary(report, method, report.memory_for(as_firmware)))
        if method is report.main:
            body += _verdicts(report)
            if report.board:
                body.append(board_views.page_section(report.board, report.methods))
        body += [*_placement(method), *_speed(method, as_firmware), *stream_views.on_page(method)]
        body += [*_accuracy(method), _calling(method)]
    body.append(_memory("Memory", report.memory))
    body += paragraphs(words.repeated_weights(report))
    if report.firmware:
        body.append(_memory("Memory as C, with --firmware", report.firmware))
    style = tag("style", Markup(Path(__file__).with_name("page.css").read_text()))
    head = tag("head", Markup('<meta charset="utf-8">'), tag("title", name), style)
    return "<!doctype html>\n" + tag("html", head, tag("body", *body), lang="en") + "\n"


def _card(question: str, answer: str, note: str, good: bool | None = None) -> Markup:
    verdict = tag("b", answer, class_=_VERDICT_CLASSES[good])
    return tag("div", tag("small", question), verdict, tag("small", note), class_="card")


def _summary(report: Report, method: MethodReport, memory: Memory) -> Markup:
    left_out = len(method.undelegated_operators or []) or sum(method.cpu_operators.values())
    placement = _card(
        f"Is it all on {words.unit(report)}?",
        "Yes" if method.fully_delegated else f"No: {left_out} left out",
        words.jobs(report, method) if method.delegates else "",
        method.fully_delegated,
    )
    fit = _card(
        "Does it fit?",
        f"SRAM {words.size(memory.sram_bytes)}",
        f"flash {words.size(memory.flash_bytes)}, DRAM {words.size(memory.dram_bytes)}",
    )
    return tag("div", placement, fit, _speed_card(report, method), _accuracy_card(method.accuracy), class_="cards")


def _speed_card(report: Report, method: MethodReport) -> Markup:
    question = "How fast?"
    if method.npu_milliseconds is not None:
        note = f"{method.npu_cycles:,} NPU cycles, by Vela's estimate"
        return _card(question, f"{method.npu_milliseconds:.3g} ms", note)
    if method.cpu_instructions is not None and not method.delegates:
        return _card(question, words.instructions(method), words.basis_of_instructions(report, method))
    return _card(question, "unknown", "")


def _accuracy_card(accuracy: Accuracy | None) -> Markup:
    question = "Is it still right?"
    if accuracy is None or accuracy.snr_db is None:
        return _card(question, "unknown", "it was not verified")
    if accuracy.task:
        program, float_model = words.scores(accuracy.task)
        return _card(question, program, f"{float_model}, on {words.samples(accuracy)}", accuracy.is_sound)
    return _card(question, words.decibels(accuracy.snr_db), "on the host, against the float model", accuracy.is_sound)


def _verdicts(report: Report) -> Iterator[Markup]:
    if report.gates:
        rows = []
        for gate in report.gates:
            verdict = tag("b", "pass" if gate.passed else "FAIL", class_=_VERDICT_CLASSES[gate.passed])
            rows.append((verdict, gate.flag, gate.message))
        yield section("Gates", table(("", "gate", "result"), rows))
    if report.warnings:
        yield section("Warnings", *paragraphs(report.warnings, class_="bad"))
    if report.search:
        yield section("Builds that were tried", tag("p", report.search.method), charts.search_chart(report.search))
    if report.traded:
        gains = paragraphs([*report.traded.gains, *report.traded.schedule])
        yield section("What was traded", *gains, table(LAYER_TITLES, (each.cells for each in report.traded.layers)))
    if report.comparison:
        yield _comparison(report.comparison)


def _comparison(comparison: Comparison) -> Markup:
    moves = {"Moved to the CPU": comparison.moved_to_cpu, "Moved off the CPU": comparison.moved_off_cpu}
    rows = []
    for change in comparison.changes:
        old, new = ("unknown" if value is None else f"{value:,}" for value in (change.old, change.new))
        rows.append((change.method or "", change.name, old, new))
    return section(
        "What changed",
        *paragraphs(f"{label}: {', '.join(names)}" for label, names in moves.items() if names),
        *paragraphs(comparison.interface, class_="bad"),
        table(("", "", "old", "new"), rows),
    )


def _placement(method: MethodReport) -> Iterator[Markup]:
    if method.undelegated_operators:
        rows = (
            (each.operator, each.module, each.source, each.reason, each.advice) for each in method.undelegated_operators
        )
        yield section("Left on the CPU", table(("operator", "module", "line", "why", "what to change"), rows))
    if method.layers:
        units = dict.fromkeys(layer.runs_on for layer in method.layers)
        legend = tag("p", *(tag("span", f"\u25a0 {_UNITS.get(unit, unit)} ", class_=unit) for unit in units))
        yield section("Graph", legend, tag("div", charts.layer_graph(method.layers), class_="scroll"))


def _speed(method: MethodReport, as_firmware: bool) -> Iterator[Markup]:
    if method.branches:
        yield section("Branches", tag("p", words.paths(method)), table(("", "line", "cost"), words.branches(method)))
    counted_in, timed_layers = words.layer_costs(method)
    if not timed_layers:
        return
    highest = max(cost for _, cost in timed_layers)
    names = _distinct_names([layer for layer, _ in timed_layers])
    rows = [
        (name, layer.operator, f"{cost:,}", bar(cost / highest), words.bound([layer], detailed=True))
        for name, (layer, cost) in zip(names, timed_layers, strict=True)
    ]
    yield section(
        f"{counted_in.capitalize()} per layer",
        *paragraphs(words.limits(method, detailed=True)),
        table(("layer", "operator", counted_in, "", "limited by" if method.delegates else ""), rows),
    )
    caption = tag("p", f"The {words.working_memory(method)} in use while each layer runs.")
    yield section("Memory over time", caption, charts.memory_over_time(timed_layers, counted_in, as_firmware))


def _distinct_names(layers: Sequence[Layer]) -> list[str]:
    """A line or a module that runs several times gets the number of each call."""
    calls = Counter((layer.name, layer.operator) for layer in layers)
    seen = Counter[tuple[str, str]]()
    names = []
    for layer in layers:
        key = layer.name, layer.operator
        seen[key] += 1
        names.append(f"{layer.name} (call {seen[key]})" if calls[key] > 1 else layer.name)
    return names


def _accuracy(method: MethodReport) -> Iterator[Markup]:
    if method.widened:
        yield section("What was widened", tag("p", str(method.widened)))
    if method.layer_errors:
        errors = [
            (
                each.module or each.operator,
                each.source,
                words.outlier(each),
                f"{each.snr_db:.1f} dB",
                each.advice,
                bar(each.share),
            )
            for each in method.layer_errors
        ]
        yield section(
            "Error per layer", table(("layer", "line", "", "quantized alone", "flag", "share of the noise"), errors)
        )
    else:
        yield section("Error per layer", tag("p", "Compile with --explain-error to measure it."))
    if method.advice:
        tried = [
            (advice.flags, "helps" if advice.helps else "does not help", words.outcome(advice, method))
            for advice in method.advice
        ]
        yield section("Flags that were tried", table(("flags", "", "result"), tried))
    if words.stream_check(method):
        yield section("Check of the NPU's commands", tag("p", words.stream_check(method)))
    if method.accuracy:
        outputs = [
            (
                each.name,
                words.decibels(each.snr_db),
                f"{each.max_error:.3g}",
                words.agreement(each, method),
                words.weak_parts(each),
            )
            for each in method.accuracy.outputs
        ]
        yield section("Error per output", table(("output", "signal to noise", "largest error", "", ""), outputs))
        yield from classes.on_page(method.accuracy)


def _calling(method: MethodReport) -> Markup:
    rows = [(side, port.name, port.dtype, words.shape(port.shape), words.encoding(port)) for side, port in method.ports]
    kernels = tag("p", "Kernels that ExecuTorch's runtime needs: ", ", ".join(method.kernels) or "none")
    return section("How to call it", table(("", "name", "type", "shape", ""), rows), kernels)


def _memory(title: str, memory: Memory) -> Markup:
    rows = [
        (use.name.replace("_", " "), words.size(use.bytes), words.MEMORIES.get(use.memory or "", "unknown"))
        for use in memory.uses
    ]
    return section(title, table(("", "size", "memory"), rows))

"""The report as one HTML page with no script and nothing to fetch. Text is escaped as elements are built."""

import html
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from armc.report import words
from armc.report.model import Accuracy, Layer, Memory, MethodReport, Report
from armc.report.trades import LAYER_TITLES, UNITS, Search

_UNITS = {"npu": "NPU", "delegate": "delegate", "cmsis-nn": "CMSIS-NN", "portable": "portable CPU kernel"}
_BOX_WIDTH, _BOX_HEIGHT, _GAP = 230, 26, 16


class _Markup(str):
    """Text that is escaped already."""


def _tag(name: str, *children: object, **attributes: object) -> _Markup:
    opening = "".join(f' {key.strip("_")}="{html.escape(str(value))}"' for key, value in attributes.items())
    inner = "".join(each if isinstance(each, _Markup) else html.escape(words.printable(str(each))) for each in children)
    return _Markup(f"<{name}{opening}>{inner}</{name}>")


def _table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> _Markup:
    lines = [_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows]
    return _tag("div", _tag("table", _tag("tr", *(_tag("th", title) for title in titles)), *lines), class_="scroll")


def _section(title: str, *children: object) -> _Markup:
    return _tag("section", _tag("h2", title), *children)


def _bar(share: float) -> _Markup:
    return _tag("span", class_="bar", style=f"width:{240 * min(max(share, 0), 1):.0f}px")


def html_page(report: Report, name: str) -> str:
    system = report.system
    facts = [report.target, report.precision, f"{system.system_config}, {system.memory_mode}" if system else None]
    body = [_tag("h1", name), _tag("p", " \u00b7 ".join(filter(None, facts)))]
    for method in report.methods:
        body += [_tag("h1", method.name)] * (len(report.methods) > 1)
        body += [_summary(report, method), *(_verdicts(report) if method is report.main else ()), *_details(method)]
    body.append(_memory("Memory", report.memory))
    body += [_tag("p", sentence) for sentence in words.repeated_weights(report)]
    if report.firmware:
        body.append(_memory("Memory as C, with --firmware", report.firmware))
    style = _tag("style", _Markup(Path(__file__).with_name("page.css").read_text()))
    head = _tag("head", _Markup('<meta charset="utf-8">'), _tag("title", name), style)
    return "<!doctype html>\n" + _tag("html", head, _tag("body", *body), lang="en") + "\n"


def _summary(report: Report, method: MethodReport) -> _Markup:
    def card(question: str, answer: str, note: str, good: bool | None = None) -> _Markup:
        verdict = _tag("b", answer, class_={True: "good", False: "bad", None: ""}[good])
        return _tag("div", _tag("small", question), verdict, _tag("small", note), class_="card")

    left = len(method.undelegated_operators or []) or sum(method.cpu_operators.values())
    whole = "Yes" if method.fully_delegated else f"No: {left} left out"
    memory = report.memory
    return _tag(
        "div",
        card(
            f"Is it all on {words.unit(report)}?",
            whole,
            words.plural(len(method.delegates), "delegate"),
            method.fully_delegated,
        ),
        card(
            "Does it fit?",
            f"SRAM {words.size(memory.sram_bytes)}",
            f"flash {words.size(memory.flash_bytes)}, DRAM {words.size(memory.dram_bytes)}",
        ),
        card("How fast?", *_speed(report, method)),
        card("Is it still right?", *_rightness(method.accuracy)),
        class_="cards",
    )


def _speed(report: Report, method: MethodReport) -> tuple[str, str]:
    if method.npu_milliseconds is not None:
        return f"{method.npu_milliseconds:.3g} ms", f"{method.npu_cycles:,} NPU cycles, by Vela's estimate"
    if method.cpu_instructions is not None and not method.delegates:
        return words.instructions(method), words.basis_of_instructions(report, method)
    return "unknown", ""


def _rightness(accuracy: Accuracy | None) -> tuple[str, str, bool | None]:
    if accuracy is None or accuracy.snr_db is None:
        return "unknown", "it was not verified", None
    if accuracy.task:
        program, float_model = words.scores(accuracy.task)
        return program, f"{float_model}, on {words.samples(accuracy)}", accuracy.is_sound
    return words.decibels(accuracy.snr_db), "on the host, against the float model", accuracy.is_sound


def _verdicts(report: Report) -> Iterator[_Markup]:
    if report.gates:
        rows = (
            (_tag("b", "pass" if g.passed else "FAIL", class_="good" if g.passed else "bad"), g.flag, g.message)
            for g in report.gates
        )
        yield _section("Gates", _table(("", "gate", "result"), rows))
    if report.warnings:
        yield _section("Warnings", *(_tag("p", warning, class_="bad") for warning in report.warnings))
    if search := report.search:
        legend = (
            ("npu", "within the floor and the budgets"),
            ("cmsis-nn", "over a budget"),
            ("portable", "under the floor"),
        )
        keys = _tag("p", *(_tag("span", f"\u25cf {meaning} ", class_=colour) for colour, meaning in legend))
        yield _section("Builds that were tried", _tag("p", search.method), keys, _search_chart(search))
    if traded := report.traded:
        gains = (_tag("p", gain) for gain in (*traded.gains, *traded.schedule))
        yield _section("What was traded", *gains, _table(LAYER_TITLES, (each.cells for each in traded.layers)))
    if changes := report.comparison:
        moved = (("Moved to the CPU: ", changes.moved_to_cpu), ("Moved off the CPU: ", changes.moved_off_cpu))
        figures = (
            (each.method or "", each.name, *("unknown" if x is None else f"{x:,}" for x in (each.old, each.new)))
            for each in changes.changes
        )
        yield _section(
            "What changed",
            *(_tag("p", label, ", ".join(names)) for label, names in moved if names),
            *(_tag("p", change, class_="bad") for change in changes.interface),
            _table(("", "", "old", "new"), figures),
        )


def _details(method: MethodReport) -> Iterator[_Markup]:
    if missed := method.undelegated_operators:
        rows = ((each.operator, each.module, each.source, each.reason, each.advice) for each in missed)
        yield _section("Left on the CPU", _table(("operator", "module", "line", "why", "what to change"), rows))
    if method.layers:
        used = dict.fromkeys(layer.runs_on for layer in method.layers)
        legend = _tag("p", *(_tag("span", f"\u25a0 {_UNITS.get(unit, unit)} ", class_=unit) for unit in used))
        yield _section("Graph", legend, _tag("div", _graph(method.layers), class_="scroll"))
    if method.branches:
        yield _section("Branches", _tag("p", words.paths(method)), _table(("", "line", "cost"), words.branches(method)))
    counted_in, timed = words.layer_costs(method)
    if timed:
        most = max(cost for _, cost in timed)
        costs = ((x.name, x.operator, f"{cost:,}", _bar(cost / most), words.bound([x])) for x, cost in timed)
        yield _section(
            f"{counted_in.capitalize()} per layer",
            *(_tag("p", sentence) for sentence in words.limits(method)),
            _table(("layer", "operator", counted_in, "", "bound" * bool(method.delegates)), costs),
        )
        caption = _tag("p", f"The {words.working_memory(method)} in use while each layer runs.")
        yield _section("Memory over time", caption, _memory_chart(timed, counted_in))
    errors = [
        (e.module or e.operator, e.source, words.outlier(e), f"{e.snr_db:.1f} dB", e.advice, _bar(e.share))
        for e in method.layer_errors
    ]
    hint = _tag("p", "Compile with --explain-error to measure it.")
    yield _section(
        "Error per layer",
        _table(("layer", "line", "", "quantized alone", "flag", "share of the noise"), errors) if errors else hint,
    )
    if tried := [(x.flags, "helps" if x.helps else "does not help", words.outcome(x, method)) for x in method.advice]:
        yield _section("Flags that were tried", _table(("flags", "", "result"), tried))
    if checked := words.stream_check(method):
        yield _section("Check of the NPU's commands", _tag("p", checked))
    if method.accuracy:
        outputs = (
            (x.name, words.decibels(x.snr_db), f"{x.max_error:.3g}", words.agreement(x), words.parts(x))
            for x in method.accuracy.outputs
        )
        yield _section("Error per output", _table(("output", "signal to noise", "largest error", "", ""), outputs))
    sides = (("input", method.inputs), ("output", method.outputs), ("state", method.state))
    ports = ((side, x.name, x.dtype, words.shape(x.shape), words.encoding(x)) for side, each in sides for x in each)
    yield _section(
        "How to call it",
        _table(("", "name", "type", "shape", ""), ports),
        _tag("p", "Link: ", ", ".join(method.kernels) or "no CPU kernel"),
    )


def _memory(title: str, memory: Memory) -> _Markup:
    uses = (
        (use.name.replace("_", " "), words.size(use.bytes), words.MEMORIES.get(use.memory or "", "unknown"))
        for use in memory.uses
    )
    return _section(title, _table(("", "size", "memory"), uses))


def _graph(layers: Sequence[Layer]) -> _Markup:
    """Each layer lies one row under the lowest layer that it reads."""
    rows: list[int] = []
    filled: Counter[int] = Counter()
    corners = []
    for at, layer in enumerate(layers):
        rows.append(row := max((rows[source] + 1 for source in layer.reads if source < at), default=0))
        corners.append((40 + filled[row] * (_BOX_WIDTH + _GAP), 4 + row * (_BOX_HEIGHT + _GAP)))
        filled[row] += 1
    edges, boxes = [], []
    for layer, row, (x, y) in zip(layers, rows, corners, strict=True):
        for source in layer.reads:
            left, top = corners[source]
            if rows[source] == row - 1:
                path = f"M{left + _BOX_WIDTH / 2} {top + _BOX_HEIGHT} L{x + _BOX_WIDTH / 2} {y}"
            else:  # through the gaps between the layers
                lane, start, end = left - _GAP / 2 + 3 * (source % 3 - 1), top + _BOX_HEIGHT / 2, y - _GAP / 2
                path = f"M{left} {start} H{lane} V{end} H{x + 16} V{y}"
            edges.append(_tag("path", d=path, class_="edge"))
        label = f"{layer.operator}  {layer.module or layer.source}"
        box = _tag("rect", x=x, y=y, width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=5, class_=layer.runs_on)
        text = _tag(
            "text", label if len(label) <= 34 else f"{label[:14]}\u2026{label[-19:]}", x=x + _BOX_WIDTH / 2, y=y + 17
        )
        boxes.append(
            _tag("g", _tag("title", f"{layer.operator} {layer.module} {layer.source}"), box, text, class_="node")
        )
    width, height = 80 + max(filled.values()) * (_BOX_WIDTH + _GAP), len(filled) * (_BOX_HEIGHT + _GAP)
    return _tag("svg", *edges, *boxes, width=width, height=height)


def _memory_chart(timed: Sequence[tuple[Layer, int]], counted_in: str) -> _Markup:
    total = sum(abs(cost) for _, cost in timed)
    peak = max(max(layer.sram_bytes or 0 for layer, _ in timed), 1)
    left, bars = 80.0, []
    for layer, cost in timed:
        width, height = 900 * abs(cost) / total, 160 * (layer.sram_bytes or 0) / peak
        note = _tag("title", f"{layer.name}: {words.size(layer.sram_bytes)}")
        bars.append(
            _tag(
                "rect",
                note,
                x=f"{left:.1f}",
                y=f"{170 - height:.1f}",
                width=f"{max(width - 1, 0.5):.1f}",
                height=f"{height:.1f}",
                class_=layer.runs_on,
            )
        )
        left += width
    labels = ((words.size(peak), 0, 20), ("0", 0, 170), ("0", 80, 188), (f"{total:,} {counted_in}", 840, 188))
    return _tag("svg", *bars, *(_tag("text", text, x=x, y=y) for text, x, y in labels), viewBox="0 0 1000 195")


def _search_chart(search: Search) -> _Markup:
    """Accuracy against the figure that was minimized. The chosen build is the large one."""
    points = [(each.figures.of(search.figure), min(each.snr_db, 100)) for each in search.builds]
    costs, ratios = zip(*points, strict=True)
    most, low, high = max(*costs, 1), 5 * (min(ratios) // 5), 5 * (max(ratios) // 5 + 1)
    marks = [_tag("path", d="M70 15 V235 H970", class_="edge")]
    for quarter in range(5):
        marks.append(_tag("text", f"{most * quarter // 4:,}", x=60 + 210 * quarter, y=252))
        marks.append(_tag("text", f"{low + (high - low) * quarter / 4:.1f} dB", x=10, y=239 - 54 * quarter))
    marks.append(_tag("text", UNITS.get(search.figure, ""), x=460, y=272))
    for each, (cost, snr) in zip(search.builds, points, strict=True):
        colour = "portable" if not each.keeps_floor else "npu" if each.meets_budgets else "cmsis-nn"
        x, y = f"{70 + 840 * cost / most:.1f}", f"{235 - 216 * (snr - low) / (high - low):.1f}"
        note = _tag("title", f"{cost:,} at {words.decibels(each.snr_db)}")
        marks.append(_tag("circle", note, cx=x, cy=y, r=9 if each.is_chosen else 4, class_=colour))
    return _tag("svg", *marks, viewBox="0 0 1000 280")

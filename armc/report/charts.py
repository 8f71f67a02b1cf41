"""The page's drawings, as SVG."""

from collections import Counter
from collections.abc import Sequence

from armc.facts.report import Layer
from armc.facts.trades import UNITS, Search, TriedBuild
from armc.report import words
from armc.report.markup import Markup, tag

_BOX_WIDTH, _BOX_HEIGHT, _GAP = 230, 26, 16
_LONGEST_LABEL = 34


def layer_graph(layers: Sequence[Layer]) -> Markup:
    """Each layer lies one row under the lowest layer that it reads."""
    rows: list[int] = []
    corners = []
    boxes_in_row = Counter[int]()
    for index, layer in enumerate(layers):
        row = max((rows[source] + 1 for source in layer.reads if source < index), default=0)
        rows.append(row)
        corners.append((40 + boxes_in_row[row] * (_BOX_WIDTH + _GAP), 4 + row * (_BOX_HEIGHT + _GAP)))
        boxes_in_row[row] += 1
    edges, boxes = [], []
    for layer, row, (x, y) in zip(layers, rows, corners, strict=True):
        for source in layer.reads:
            left, top = corners[source]
            if rows[source] == row - 1:
                path = f"M{left + _BOX_WIDTH / 2} {top + _BOX_HEIGHT} L{x + _BOX_WIDTH / 2} {y}"
            else:  # through the gaps between the layers
                lane = left - _GAP / 2 + 3 * (source % 3 - 1)
                path = f"M{left} {top + _BOX_HEIGHT / 2} H{lane} V{y - _GAP / 2} H{x + 16} V{y}"
            edges.append(tag("path", d=path, class_="edge"))
        boxes.append(_layer_box(layer, x, y))
    width = 80 + max(boxes_in_row.values()) * (_BOX_WIDTH + _GAP)
    return tag("svg", *edges, *boxes, width=width, height=len(boxes_in_row) * (_BOX_HEIGHT + _GAP))


def _layer_box(layer: Layer, x: int, y: int) -> Markup:
    label = f"{layer.operator}  {layer.module or layer.source}"
    if len(label) > _LONGEST_LABEL:
        label = f"{label[:14]}\u2026{label[-19:]}"
    return tag(
        "g",
        tag("title", f"{layer.operator} {layer.module} {layer.source}"),
        tag("rect", x=x, y=y, width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=5, class_=layer.runs_on),
        tag("text", label, x=x + _BOX_WIDTH / 2, y=y + 17),
        class_="node",
    )


def memory_over_time(timed_layers: Sequence[tuple[Layer, int]], counted_in: str, as_firmware: bool) -> Markup:
    total = sum(abs(cost) for _, cost in timed_layers)
    peak = max(1, *(layer.sram_bytes_for(as_firmware) or 0 for layer, _ in timed_layers))
    left, bars = 80.0, []
    for layer, cost in timed_layers:
        in_use = layer.sram_bytes_for(as_firmware)
        width, height = 900 * abs(cost) / total, 160 * (in_use or 0) / peak
        bars.append(
            tag(
                "rect",
                tag("title", f"{layer.name}: {words.size(in_use)}"),
                x=f"{left:.1f}",
                y=f"{170 - height:.1f}",
                width=f"{max(width - 1, 0.5):.1f}",
                height=f"{height:.1f}",
                class_=layer.runs_on,
            )
        )
        left += width
    labels = ((words.size(peak), 0, 20), ("0", 0, 170), ("0", 80, 188), (f"{total:,} {counted_in}", 840, 188))
    return tag("svg", *bars, *(tag("text", label, x=x, y=y) for label, x, y in labels), viewBox="0 0 1000 195")


def search_chart(search: Search) -> Markup:
    """Accuracy against the figure that was minimized. The chosen build is the large one."""
    costs = [build.figures.of(search.figure) for build in search.builds]
    ratios = [min(build.snr_db, 100) for build in search.builds]
    highest_cost = max(*costs, 1)
    low, high = 5 * (min(ratios) // 5), 5 * (max(ratios) // 5 + 1)
    marks = [tag("path", d="M70 15 V235 H970", class_="edge")]
    for quarter in range(5):
        marks.append(tag("text", f"{highest_cost * quarter // 4:,}", x=60 + 210 * quarter, y=252))
        marks.append(tag("text", f"{low + (high - low) * quarter / 4:.1f} dB", x=10, y=239 - 54 * quarter))
    marks.append(tag("text", UNITS.get(search.figure, ""), x=460, y=272))
    for build, cost, snr in zip(search.builds, costs, ratios, strict=True):
        x, y = f"{70 + 840 * cost / highest_cost:.1f}", f"{235 - 216 * (snr - low) / (high - low):.1f}"
        note = tag("title", f"{cost:,} at {words.decibels(build.snr_db)}")
        marks.append(tag("circle", note, cx=x, cy=y, r=9 if build.is_chosen else 4, class_=_colour_of(build)))
    legend = {"npu": "within every limit", "cmsis-nn": "too large or too slow", "portable": "not accurate enough"}
    keys = tag("p", *(tag("span", f"\u25cf {meaning} ", class_=colour) for colour, meaning in legend.items()))
    return tag("div", keys, tag("svg", *marks, viewBox="0 0 1000 280"))


def _colour_of(build: TriedBuild) -> str:
    """The style sheet names its three colours after where a layer runs."""
    if not build.keeps_floor:
        return "portable"
    return "npu" if build.meets_budgets else "cmsis-nn"

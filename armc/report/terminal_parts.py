"""Headings, lines and tables for the terminal's report. No name is ever read as markup."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from armc.core.words import printable

Lines = Iterator[RenderableType]
Styled = str | tuple[str, str] | Text  # a pair is text and its style

_LONGEST_BAR = 10
_WIDEST_FIXED_COLUMN = 28


class Bar(NamedTuple):
    name: str
    kind: str
    figure: str
    share: float


def dim(words: str) -> Styled:
    return words, "dim"


def text(*parts: Styled) -> Text:
    joined = Text()
    for part in parts:
        if isinstance(part, Text):
            joined.append(part)
        elif isinstance(part, str):
            joined.append(printable(part))
        else:
            joined.append(printable(part[0]), part[1])
    return joined


def heading(question: str, answer: str, good: bool | None = None) -> Lines:
    style = {True: "bold green", False: "bold yellow", None: ""}[good]
    yield ""
    yield text((question, "bold"), "  ", (answer, style))


def line(*parts: Styled, indent: int = 2) -> RenderableType:
    return Padding(text(*parts), (0, 0, 0, indent), expand=False)


def table(rows: Sequence[Sequence[Styled]], right: Sequence[int] = (), wraps: int = -1) -> RenderableType:
    """Empty columns are left out. Only the column `wraps` gives way when the terminal is narrow."""
    grid = Table.grid(padding=(0, 2))
    wraps %= len(rows[0])
    shown = []
    for column, cells in enumerate(zip(*rows, strict=True)):
        width = max(len(text(cell)) for cell in cells)
        if width:
            shown.append(column)
            is_fixed = column != wraps and width <= _WIDEST_FIXED_COLUMN
            grid.add_column(justify="right" if column in right else "left", no_wrap=is_fixed, overflow="fold")
    for row in rows:
        grid.add_row(*(text(row[column]) for column in shown))
    return Padding(grid, (0, 0, 0, 2), expand=False)


def bar_chart(bars: Sequence[Bar], *, ascii_only: bool) -> RenderableType:
    block = "#" if ascii_only else "\u2588"
    largest = max(bar.share for bar in bars) or 1
    rows = []
    for bar in bars:
        length = max(round(_LONGEST_BAR * min(bar.share / largest, 1)), 1)
        label = text(bar.name, "  ", dim(bar.kind))
        rows.append((bar.figure, dim(f"{bar.share:.0%}"), (block * length, "cyan"), label))
    return table(rows, right=[0, 1])


def and_more(count: int) -> RenderableType:
    return line(dim(f"and {count} more, which --json and --html list"))

"""A board in the terminal's report and on the page, and `armc boards`."""

from collections.abc import Iterator
from dataclasses import replace

from rich.text import Text

from armc.facts.board import BoardMemory, OnBoard
from armc.facts.report import MethodReport
from armc.report import markup, words
from armc.report.terminal_parts import Lines, dim, heading, line, table, text
from armc.targets import find_target
from armc.targets.board import Board, Memory, set_up

_GUESSED = " (guessed)"
_FIGURES = {
    "target": "the NPU's size",
    "npu_mhz": "the NPU's clock",
    "core": "the core",
    "core_mhz": "the core's clock",
    "sections": "the linker sections",
}


def verdict(board: OnBoard) -> str:
    if all(memory.bytes is None for memory in board.memories):
        return f"Unknown: {board.name} gives no memory's size."
    return f"{'Yes' if board.fits else 'No'}, on {board.title}."


def _rows(board: OnBoard) -> Iterator[tuple[BoardMemory, str, str, str]]:
    """What is used of each memory, its size, and the share."""
    for memory in board.memories:
        if memory.used_bytes == 0:
            continue
        size, share = "", ""
        if memory.bytes:
            size = f"of {words.size(memory.bytes)}{_GUESSED if memory.name in board.guessed else ''}"
        if memory.bytes and memory.used_bytes is not None:
            share = f"{memory.used_bytes / memory.bytes:.1%}"
        yield memory, words.size(memory.used_bytes), size, share


def _remarks(board: OnBoard) -> Iterator[str]:
    guesses = [figure for key, figure in _FIGURES.items() if key in board.guessed]
    if guesses:
        yield f"Guessed for this board: {', '.join(guesses)}."
    if board.notes:
        yield board.notes


def fit(board: OnBoard) -> Lines:
    is_known = any(memory.bytes for memory in board.memories)
    yield from heading("Does it fit?", verdict(board), board.fits if is_known else None)
    rows = []
    for memory, used, size, share in _rows(board):
        rows.append(((memory.name, "bold"), used, size, (share, "green" if memory.fits else "bold red")))
    if rows:
        yield table(rows, right=[1, 3], wraps=0)
    for remark in _remarks(board):
        yield line(dim(remark))


def _cpu_times(board: OnBoard, method: MethodReport) -> Iterator[str]:
    if method.name in board.cpu_milliseconds:
        clock = f"{board.core_mhz:g} MHz{_GUESSED if 'core_mhz' in board.guessed else ''}"
        milliseconds = board.cpu_milliseconds[method.name]
        yield f"At {clock}, the core's work in {method.name} takes about {milliseconds:,.4g} ms as plain C."


def cpu_time(board: OnBoard | None, method: MethodReport) -> Lines:
    if board:
        yield from map(line, _cpu_times(board, method))


def page_section(board: OnBoard, methods: list[MethodReport]) -> markup.Markup:
    rows = []
    for memory, used, size, share in _rows(board):
        bar = markup.bar((memory.used_bytes or 0) / memory.bytes) if memory.bytes else ""
        rows.append((memory.name, used, size, share, bar))
    times = [sentence for method in methods for sentence in _cpu_times(board, method)]
    return markup.section(
        board.title,
        markup.table(("memory", "used", "", "share", ""), rows),
        *markup.paragraphs([*times, *_remarks(board)]),
    )


def summary(board: Board) -> tuple[str, str, str]:
    """A row of the list of boards."""
    return board.name, board.target, board.title


def details(board: Board) -> list[tuple[Text, Text]]:
    """Each of its figures, and where they come from."""

    def marked(key: str, figure: str) -> str:
        return figure + _GUESSED if key in board.guessed else figure

    def clocked(part: str, name: str, clock: str, mhz: float | None) -> str:
        return marked(part, name) + (f" at {marked(clock, f'{mhz:g} MHz')}" if mhz else "")

    def size(memory: Memory) -> str:
        return marked(memory.name, words.size(int(1024 * memory.kib)) if memory.kib else "no known limit")

    target = find_target(board.target)
    rows = [("title", board.title), ("notes", board.notes)]
    if target.npu:
        rows.append(("NPU", clocked("target", target.name, "npu_mhz", board.npu_mhz)))
    if board.core or target.core:
        rows.append(("core", clocked("core", board.core or target.name, "core_mhz", board.core_mhz)))
    rows += [(memory.name, size(memory)) for memory in board.memories]
    if board.firmware_kib:
        rows.append(("firmware image", words.size(int(1024 * board.firmware_kib))))
    first = set_up(board, target)
    for number, place in enumerate([first.place, *first.later_places]):
        setup = set_up(replace(board, weights=[place]), target)
        parts = [setup.weights.name]
        if setup.vela:
            parts.append(f"{setup.vela.system_config}, {setup.vela.memory_mode}")
        if place.section:
            parts.append(marked("sections", f"section {place.section}"))
        rows.append(("or else in" if number else "weights in", "; ".join(parts)))
    for use, section in vars(board.sections).items():
        rows.append((f"{use.replace('_', ' ')} section", marked("sections", section) if section else ""))
    rows.append(("runtime", marked("runtime", board.runtime)))
    rows += [(f"step {number}", step) for number, step in enumerate(board.steps, 1)]
    rows += [(f"source of {key}", source) for key, source in board.sources.items()]
    rows.append(("file", str(board.path)))
    return [(text(label), text(value)) for label, value in rows if value]

"""What the command line shows while it works, and what it keeps off the screen."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TextIO

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from armc.core.words import printable

_BAR = 20
_STEPS = {
    "load": "Loading PyTorch and the model",
    "export": "Exporting",
    "decompose": "Decomposing",
    "samples": "Reading samples",
    "simplify": "Simplifying",
    "quantize": "Calibrating",
    "search": "Searching",
    "fit": "Fitting the weights",
    "explain": "Measuring each layer's error",
    "lower": "Lowering and compiling",
    "package": "Packaging",
    "settings": "Trying other settings of the NPU",
    "verify": "Verifying on the host",
    "advise": "Trying other flags",
}


def console_for(stream: TextIO) -> Console:
    is_terminal = stream.isatty()
    colours: Literal["auto"] | None = "auto" if is_terminal and not os.environ.get("NO_COLOR") else None
    width = None if is_terminal or "COLUMNS" in os.environ else 80
    return Console(
        file=stream,
        force_terminal=is_terminal,
        color_system=colours,
        width=width,
        markup=False,
        emoji=False,
        highlight=False,
    )


def say(kind: str, message: str) -> None:
    style = {"error": "bold red", "gate failed": "bold red", "warning": "bold yellow"}.get(kind, "dim")
    lines = "\n  ".join(map(printable, message.split("\n")))
    console = console_for(sys.stderr)
    # In a log, a message stays on one line, for grep.
    console.print(Text.assemble((f"{kind}: ", style), lines), soft_wrap=not console.is_terminal)


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str | Text]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column, title in enumerate(titles):
        table.add_column(title, overflow="fold", style="cyan" if column == 0 else None)
    for row in rows:
        table.add_row(*row)
    console_for(sys.stdout).print(table)


class Progress:
    """A spinner on a terminal. In a log, a line for each step."""

    def __init__(self, screen: TextIO, *, animated: bool) -> None:
        self.console, self.start = console_for(screen), time.monotonic()
        self.spinner = Spinner("dots") if animated else None
        self._begun: set[str] = set()

    def display(self) -> contextlib.AbstractContextManager[object]:
        if not self.spinner:
            return contextlib.nullcontext()
        return Live(self.spinner, console=self.console, transient=True, redirect_stdout=False, redirect_stderr=False)

    def __call__(self, step: str) -> None:
        if self.spinner or step not in self._begun:  # a stage may be entered again, which is no news in a log
            self._show(_STEPS[step], "...")
        self._begun.add(step)

    def trial(self, outcome: str) -> None:
        self._show(f"{_STEPS['search']}: {outcome}")

    def _show(self, text: str, ending: str = "") -> None:
        if self.spinner:
            self.spinner.update(text=Text(text + ending, "dim"))
        else:
            self._log(text)

    def counter(self, *, logged: bool) -> Callable[[int, int], None]:
        """A bar for the samples that are verified. If `logged`, a log gets a line of it for each tenth."""

        def show(done: int, total: int) -> None:
            filled = _BAR * done // total
            text = f"{_STEPS['verify']} [{'#' * filled:.<{_BAR}}] {done:,}/{total:,}"
            if self.spinner:
                self.spinner.update(text=Text(text, "dim"))
            elif logged and 10 * done // total > 10 * (done - 1) // total:
                self._log(text)

        return show

    def _log(self, text: str) -> None:
        self.console.print(f"[{time.monotonic() - self.start:5.1f} s] {text}")


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        stream.flush()


@contextlib.contextmanager
def working(*, verbose: bool) -> Iterator[Progress]:
    """Whatever libraries and the model print goes nowhere, or with -v to standard error: never into the report."""
    _flush()
    saved = {number: os.dup(number) for number in (1, 2)}
    screen = os.fdopen(os.dup(2), "w", buffering=1, errors="replace")
    progress = Progress(screen, animated=screen.isatty() and not verbose)
    if verbose:
        os.environ["ARMC_VERBOSE"] = "1"
    try:
        with screen, open(os.devnull, "w") as void, progress.display():
            for number in saved:
                os.dup2((screen if verbose else void).fileno(), number)
            try:
                yield progress
            finally:
                _flush()
    finally:
        for number, copy in saved.items():
            os.dup2(copy, number)
            os.close(copy)

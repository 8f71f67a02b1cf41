"""What one compile tells as it goes: its progress, its warnings, and the graphs for --intermediates."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from armc.backends.builds import Build
from armc.core import files
from armc.core.errors import ArmcError, InternalError, first_line
from armc.options import Options
from armc.tosa import dialect


@dataclass
class Journal:
    options: Options
    warnings: list[str] = field(default_factory=list)  # these go into the program's record
    intermediates: dict[str, bytes] = field(default_factory=dict)  # by file name

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Shows the stage as progress, and blames it for any exception that was not meant for the user."""
        self.options.progress(name)
        try:
            yield
        except (ArmcError, OSError, MemoryError):
            raise
        except Exception as error:
            raise InternalError(name, f"{type(error).__name__}: {first_line(error)}") from error

    def keep_graph(self, stage: str, as_text: Callable[[], str]) -> None:
        if self.options.intermediates:
            self.intermediates[f"{len(self.intermediates)}-{stage}.txt"] = as_text().encode()

    def keep_delegates(self, built: Build) -> None:
        if not self.options.intermediates:
            return
        for index, region in enumerate(built.regions):
            self.intermediates[f"delegate-{index}.tosa"] = region.tosa.data
            self.intermediates[f"delegate-{index}.txt"] = dialect.as_text(region.graph).encode()
            if region.compiled and region.compiled.vela:
                operations = region.compiled.vela.tables.get("perf", [])
                self.intermediates[f"delegate-{index}.vela.bin"] = bytes(region.compiled.delegate.blob)
                self.intermediates[f"delegate-{index}.vela.csv"] = _as_csv(operations).encode()

    def write_intermediates(self, note: Callable[[str], None]) -> None:
        """After a failure too: that is when they are wanted most."""
        if not self.options.intermediates:
            return
        is_complete = any(name.endswith("-place.txt") for name in self.intermediates)
        files.write_folder(Path(self.options.intermediates), self.intermediates, note, remove_stale=is_complete)


def _as_csv(rows: list[dict[str, str]]) -> str:
    if not rows:
        return ""
    lines = [",".join(rows[0].keys())] + [",".join(row.values()) for row in rows]
    return "\n".join(lines) + "\n"

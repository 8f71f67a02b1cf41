"""The forms in which `compile` and `report` give a report, and the program."""

import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from armc.c import syntax
from armc.core import files
from armc.core.errors import ArmcError, UsageError
from armc.facts.report import Report
from armc.firmware import header, project
from armc.report import terminal
from armc.report.console import console_for, say
from armc.report.page import html_page


@dataclass
class Outputs:
    json_path: Path | None
    html_path: Path | None
    firmware: Path | None
    header_path: Path | None
    header_name: str | None
    header_section: str | None
    verbose: bool

    @staticmethod
    def take_from(flags: dict[str, Any]) -> "Outputs":
        """Removes its own flags, which leaves those that the Python API takes."""
        outputs = Outputs(*(flags.pop(each.name) for each in fields(Outputs)))
        syntax.check_names(outputs.header_name, outputs.header_section)
        if (outputs.header_name or outputs.header_section) and not (outputs.header_path or outputs.firmware):
            raise UsageError("--header-name and --header-section need --header FILE.h or --firmware DIR")
        if outputs.firmware == files.STANDARD_OUTPUT:
            raise UsageError("--firmware writes several files, so it takes a folder")
        if outputs.firmware:
            project.check_folder(outputs.firmware, outputs.prefix)
        flags["as_firmware"] = bool(outputs.firmware)
        return outputs

    @property
    def prefix(self) -> str:
        """Of the names in the C. Beside a header, the name that the user gave is that of its array."""
        name = self.header_name or ""
        if self.header_path:
            name = name.removesuffix("_pte")
        return name or "model"

    @property
    def folders(self) -> list[Path]:
        return project.folders_in(self.firmware) if self.firmware else []

    @property
    def paths(self) -> list[Path | None]:
        sources = project.paths_in(self.firmware, self.prefix).values() if self.firmware else ()
        return [self.json_path, self.html_path, self.header_path, *sources]

    def write(self, report: Report, data: bytes, program: Path, others: dict[Path, bytes]) -> None:
        """Writes every file, `others` among them, and prints the report."""
        written = dict(others)
        if self.firmware:
            from armc.verification.self_test_cases import firmware_files  # it runs the program, which takes torch

            try:
                note = report.notes.append
                written |= firmware_files(data, report, self.firmware, self.prefix, self.header_section, note)
            except ArmcError:
                self._print(report, program)  # it shows which layers are at fault
                raise
        texts = self._texts(report, data, program)
        piped = texts.pop(files.STANDARD_OUTPUT, None)
        written |= {path: text.encode(errors="replace") for path, text in texts.items()}
        files.write_whole(written, self.folders)
        self._print(report, program, piped)

    def _texts(self, report: Report, data: bytes, program: Path) -> dict[Path, str]:
        texts = {}
        if self.json_path:
            texts[self.json_path] = report.to_json()
        if self.html_path:
            texts[self.html_path] = html_page(report, program.name, as_firmware=bool(self.firmware))
        if self.header_path:
            name = self.header_name or syntax.identifier(self.header_path.stem).removesuffix("_pte") + "_pte"
            texts[self.header_path] = header.c_header(data, report, name, self.header_section)
        return texts

    def _print(self, report: Report, program: Path, piped: str | None = None) -> None:
        if piped is None:
            console = console_for(sys.stdout)
            piped = terminal.render(
                report, str(program), console, as_firmware=bool(self.firmware), verbose=self.verbose
            )
        sys.stdout.write(piped)
        sys.stdout.flush()
        for note in report.notes:
            say("note", note)
        for warning in report.warnings:
            say("warning", warning)
        for gate in report.failed_gates:
            say("gate failed", f"{gate.flag}: {gate.message}")

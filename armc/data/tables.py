"""CSV and TSV files, as loggers and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import numpy as np

from armc.core.errors import ArmcError, did_you_mean
from armc.core.remarks import Remarks
from armc.core.words import plural

TABLES = (".csv", ".tsv")
MAX_TABLE_BYTES = 2**26
_DELIMITERS = ("\t", ";", ",", " ")  # a comma may also be a decimal mark, so it comes after those that go with one
_FIRST_ROWS = 200  # which show the table's form
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_UNIT = re.compile(r"\s*[(\[].*[)\]]$")


class Row(NamedTuple):
    line: int
    cells: list[str]
    is_comment: bool


@dataclass(frozen=True)
class Table:
    where: str
    header: list[str] | None
    rows: list[Row]  # all of one width
    delimiter: str

    @property
    def names(self) -> list[str]:
        """A column with no name goes by its number, from 1."""
        header = self.header or [""] * len(self.rows[0].cells)
        return [name or str(at + 1) for at, name in enumerate(header)]

    def find(self, name: str) -> int:
        """By its name, in any case and with or without its unit, or else by its number."""
        for spelling in (str.casefold, plain_name):
            matches = [at for at, own in enumerate(self.names) if spelling(own) == spelling(name)]
            if len(matches) > 1:
                raise ArmcError(f"{self.where} has {len(matches)} columns named {name}: give columns by their numbers")
            if matches:
                return matches[0]
        if name.isdecimal() and 1 <= int(name) <= len(self.names):
            return int(name) - 1
        hint = did_you_mean(name, self.names)
        raise ArmcError(f"{self.where} has no column {name}.{hint} It has: {', '.join(self.names)}")

    def holds_numbers(self, column: int) -> bool:
        return _holds_numbers(self.rows, column)

    def words(self, column: int) -> list[str]:
        for row in self.rows:
            if not row.cells[column]:
                raise self._bad_cell(row, column)
        return [row.cells[column] for row in self.rows]

    def numbers(self, columns: list[int]) -> np.ndarray:
        """With a row for each of the table's."""
        for row in self.rows:
            for column in columns:
                if not _NUMBER.fullmatch(row.cells[column]):
                    raise self._bad_cell(row, column)
        cells = [row.cells[column] for row in self.rows for column in columns]
        self._check_commas(cells)
        return np.array([float(cell.replace(",", ".")) for cell in cells]).reshape(len(self.rows), len(columns))

    def _check_commas(self, cells: list[str]) -> None:
        with_comma = [cell for cell in cells if "," in cell]
        has_points = any("." in cell for cell in cells)
        may_be_thousands = self.delimiter != ";" and all(map(_THOUSANDS.fullmatch, with_comma))
        if with_comma and (has_points or may_be_thousands):
            raise ArmcError(
                f"{self.where} has numbers such as {with_comma[0]}, where the comma may mark decimals or thousands: "
                "save it with decimal points and no thousands separator"
            )

    def _bad_cell(self, row: Row, column: int) -> ArmcError:
        cell = row.cells[column]
        fault = f"holds {cell[:40]!r}, which is no number" if cell else "is empty"
        if _NUMBER.fullmatch(re.sub(r"[.,\s']", "", cell)):
            fault += ": save it with no thousands separator"
        return ArmcError(f"{self.where}, line {row.line}: the column {self.names[column]} {fault}")


def plain_name(name: str) -> str:
    """From "Accel X (m/s²)" to "accelx"."""
    return re.sub(r"[\W_]", "", _UNIT.sub("", name)).casefold()


def read_table(path: Path, where: str, remarks: Remarks) -> Table:
    text = _text(path, where)
    delimiter = next((each for each in _DELIMITERS if _usual_width(_rows(text, each, where, _FIRST_ROWS)) > 1), ",")
    rows = _rows(text, delimiter, where)
    if not rows:
        raise ArmcError(f"{where} holds no rows")
    width = _usual_width(rows[:_FIRST_ROWS])
    header, start = _header(rows, width)
    if header is None and start and not rows[start - 1].is_comment:
        raise _ragged(where, rows[start - 1], width)
    passed = start - 1 if header else start
    if passed:
        remarks.note(f"passed over {plural(passed, 'line')} of text before the rows of a table")
    # A logger writes its header again when it starts anew, and half a row when its power goes.
    rows = [row for row in rows[start:] if row.cells != header]
    if len(rows) > 1 and len(rows[-1].cells) < width and not text.endswith(("\n", "\r")):
        remarks.note(f"passed over the last line of {where}, which is cut short")
        rows.pop()
    if not rows:
        raise ArmcError(f"{where} holds a header, and no rows")
    width = max(width, len(header or ()))
    for row in rows:
        if len(row.cells) > width:
            raise _ragged(where, row, width)
        row.cells.extend([""] * (width - len(row.cells)))
    return Table(where, header, rows, delimiter)


def _text(path: Path, where: str) -> str:
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise ArmcError(f"{where} is over {MAX_TABLE_BYTES >> 20} MiB: cut it into shorter files")
        data = path.read_bytes()
    except OSError as error:
        raise ArmcError(f"cannot read {where}: {error.strerror}") from error
    text = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if text is None or "\0" in str(text):
        raise ArmcError(f"cannot read {where}: it is not text. Save it as CSV, in UTF-8")
    return str(text)


def _rows(text: str, delimiter: str, where: str, most: int | None = None) -> list[Row]:
    """Without blank lines, and without the empty cells at the end of a row."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows: list[Row] = []
    has_begun = False
    try:
        for raw in reader:
            cells = [cell.strip().removesuffix(";").replace("\N{MINUS SIGN}", "-") for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            is_comment = bool(cells) and cells[0].startswith("#")
            if is_comment and has_begun:
                continue
            has_begun |= not is_comment and any(map(_NUMBER.fullmatch, cells))
            if is_comment:  # NumPy writes the header so
                cells[0] = cells[0].lstrip("# ")
                cells = cells[1:] if delimiter == " " and not cells[0] else cells
            if cells:
                rows.append(Row(reader.line_num, cells, is_comment))
            if len(rows) == most:
                break
    except csv.Error as error:
        raise ArmcError(f"cannot read {where}, line {reader.line_num}: {error}") from error
    return rows


def _usual_width(rows: list[Row]) -> int:
    """A tie goes to the later rows, since remarks come first."""
    widths = Counter(len(row.cells) for row in reversed(rows) if not row.is_comment)
    return widths.most_common(1)[0][0] if widths else 0


def _holds_numbers(rows: list[Row], column: int) -> bool:
    cells = [row.cells[column] for row in rows[:_FIRST_ROWS] if column < len(row.cells) and row.cells[column]]
    return 2 * sum(1 for cell in cells if _NUMBER.fullmatch(cell)) >= max(len(cells), 1)


def _header(rows: list[Row], width: int) -> tuple[list[str] | None, int]:
    """And the place of the first row of data. Remarks may come before the header, and units after it."""
    full = [row for row in rows[:_FIRST_ROWS] if len(row.cells) >= width and not row.is_comment]
    numeric = [column for column in range(width) if _holds_numbers(full, column)]
    if len(rows) > 1 and _is_numbered_header(rows[0].cells, rows[1].cells):
        return rows[0].cells, 1

    def is_data(row: Row) -> bool:
        if row.is_comment or len(row.cells) < width:
            return False
        return not numeric or 2 * sum(1 for column in numeric if _NUMBER.fullmatch(row.cells[column])) > len(numeric)

    start = next((at for at, row in enumerate(rows) if is_data(row)), len(rows))
    above = [row for row in rows[:start] if len(row.cells) == width or (len(row.cells) > width and not row.is_comment)]
    header = max(above, key=lambda row: (not row.is_comment, sum(map(bool, row.cells))), default=None)
    return (header.cells if header else None), start


def _is_numbered_header(first: list[str], second: list[str]) -> bool:
    """As pandas writes for columns with no names: 0, 1, 2, after an empty cell if it writes its index."""
    names = first[1:] if not first[0] else first
    if len(names) < 2 or names != [str(number) for number in range(len(names))]:
        return False
    return not first[0] or not all(cell.lstrip("-").isdecimal() for cell in second)


def _ragged(where: str, row: Row, width: int) -> ArmcError:
    return ArmcError(
        f"{where}, line {row.line}: it has {plural(len(row.cells), 'cell')}, where most lines have {width}. "
        "Are commas both decimal marks and separators?"
    )

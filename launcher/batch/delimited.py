"""CSV and TSV, as spreadsheets save them. The header is the row that has the columns which the caller needs.

That also settles the separator, so nothing is guessed from the cells. A row that does not fit the header ends the read.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from launcher.batch.records import LONGEST_ROW, Cells, Columns, column, folded
from models.errors import UserError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for one column, whose commas and semicolons are text
_HEAD_LINES = 100  # among which the header is
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's


@dataclass(frozen=True)
class _Header:
    cells: list[str]
    first_line: int  # from 0
    end_line: int
    separator: str

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Delimited:
    def __init__(self, path: Path, columns: Columns, warn: Callable[[str], None]) -> None:
        self._path, self._columns, self._warn = path, columns, warn
        self._quoted = True
        csv.field_size_limit(max(LONGEST_ROW, csv.field_size_limit()))

    def rows(self, lines: Iterator[str]) -> Iterator[Cells]:
        head = list(islice(lines, _HEAD_LINES))
        if not "".join(head).strip():
            return
        header = self._header(head)
        above = [line for line in head[: header.first_line] if line.strip(f"{_SEPARATORS} \r\n")]
        if above and not _SEPARATOR_LINE.fullmatch("".join(above)):
            self._warn(f"input={self._path} has its header on line {header.first_line + 1}. What is above is skipped.")
        names, width, titles = self._names(header), None, _bare(header.cells)
        least = max(at for at, cell in enumerate(header.cells, 1) if cell.strip())
        for line, cells in self._body(chain(head[header.end_line :], lines), header, head[header.first_line]):
            if not "".join(cells).strip():
                continue
            if header.filled > 1 and sorted(_bare(cells)) == sorted(titles):
                if _bare(cells) != titles:
                    raise UserError(f"Line {line} of {self._path} repeats the header in another order. Use one order.")
                self._warn(f"input={self._path} repeats its header, as joined files do. The repeats are skipped.")
                continue
            # Some programs end each row, or only the header, with a separator. The first row shows which.
            if len(cells) < least or "".join(cells[len(names) :]).strip():
                raise self._misfit(line, len(cells), f"the header has {len(names)}", header)
            if len(cells) != (width := width or len(cells)):
                raise self._misfit(line, len(cells), f"the rows above have {width}", header)
            named = zip(names, header.cells, cells, strict=False)
            yield Cells((name, cell) for name, title, cell in named if title.strip() or cell.strip())

    def settle_quotes(self, lines: Iterator[str]) -> None:
        """Spreadsheets quote the cells of a TSV file, and most programs do not. Only the whole file shows which."""
        tabs: set[int] = set()

        def counted() -> Iterator[str]:
            for line in lines:
                tabs.update([line.count("\t")] if line.strip() else [])
                yield line

        try:
            spanning = sum("\n" in cell and "\t" in cell for row in self.rows(counted()) for cell in row.values())
        except _BadQuotes as error:
            if error.separator != "\t":
                raise
            self._unquote(f"The quotes on line {error.line} of {self._path} enclose no cell")
        else:
            if spanning and len(tabs) == 1:  # each line is a whole row, so two stray quotes have paired up
                self._unquote(f"Two quotes in {self._path} enclose whole rows")

    def _unquote(self, cause: str) -> None:
        self._quoted = False
        self._warn(f"{cause}, so all are read as text.")

    def _header(self, head: list[str]) -> _Header:
        told = _SEPARATOR_LINE.fullmatch(head[0])
        rows = [row for separator in (told[1] if told else _SEPARATORS) for row in _rows_in(head, separator)]
        rows.sort(key=lambda row: (row.first_line, -len(row.cells)))
        if not (fitting := [row for row in rows if not self._columns.missing(_bare(row.cells))]):
            raise self._no_header(head, rows)
        header = next((row for row in fitting if _is_title_of(fitting[0], row, rows)), fitting[0])
        if _is_data(header, fitting, rows):
            raise self._no_header(head, [row for row in rows if row.first_line < header.first_line])
        return replace(header, separator=_NO_SEPARATOR) if len(header.cells) == 1 else header

    def _no_header(self, head: list[str], rows: list[_Header]) -> UserError:
        if re.match(r'\s*\[?\s*\{\s*"', "".join(head[:3])):
            return UserError(f"input={self._path} holds JSON, not a table. End its name in .jsonl or .json.")
        # The likeliest header, for the message: a row with some of the columns, or else the first of the usual width.
        widths = [(row.separator, len(row.cells)) for row in rows]
        likeliest = max(
            rows,
            key=lambda row: (
                -len(self._columns.missing(_bare(row.cells))),
                row.filled > 1 and widths.count((row.separator, len(row.cells))),
            ),
            default=None,
        )
        names = _bare(likeliest.cells) if likeliest else []
        if twice := [name for name in self._columns.names if list(map(folded, names)).count(folded(name)) > 1]:
            return self._twice(twice[0])
        return UserError(f"input={self._path} {self._columns.complaint(names)}")

    def _names(self, header: _Header) -> list[str]:
        """A column with no name, or with an earlier one's, is named by its place."""
        names: dict[str, None] = {}
        needed = {column(name, tuple(_bare(header.cells))) for name in self._columns.names}
        for at, name in enumerate(map(str.strip, header.cells), 1):
            if name in names and name in needed:
                raise self._twice(name)
            names[name if name and name not in names else f"{name} (column {at})".strip()] = None
        return list(names)

    def _body(self, lines: Iterable[str], header: _Header, header_line: str) -> Iterator[tuple[int, list[str]]]:
        spaced = header.separator + " " in header_line and not re.search(
            re.escape(header.separator) + r"\S", header_line
        )
        quoting: Any = csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE
        reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=spaced, strict=True, quoting=quoting)
        line = header.end_line + 1
        try:
            for cells in reader:
                yield line, cells
                line = header.end_line + reader.line_num + 1
        except csv.Error as error:
            raise _BadQuotes(self._path, line, header.separator, error) from None

    def _twice(self, name: str) -> UserError:
        return UserError(f"input={self._path} has two columns named {name!r}. Rename one.")

    def _misfit(self, line: int, count: int, others: str, header: _Header) -> UserError:
        return UserError(
            f"Line {line} of {self._path} has {count} cell{'s' * (count > 1)}, and {others}. Give each row a cell for "
            f"each column, and put double quotes around a cell that holds {header.separator!r} or a line break."
        )


class _BadQuotes(UserError):
    def __init__(self, path: Path, line: int, separator: str, cause: csv.Error) -> None:
        super().__init__(
            f"The row on line {line} of {path} has a quote that does not close its cell "
            f"({str(cause).replace(_NO_SEPARATOR, ',')}). Put double quotes around the whole cell, and write each "
            'one inside it as "".'
        )
        self.line, self.separator = line, separator


def _rows_in(head: list[str], separator: str) -> Iterator[_Header]:
    reader, start = csv.reader(head, delimiter=separator, skipinitialspace=True), 0
    with suppress(csv.Error):
        for cells in reader:
            if "".join(cells).strip().strip(_SEPARATORS):
                yield _Header(cells, start, reader.line_num, separator)
            start = reader.line_num


def _is_title_of(first: _Header, row: _Header, rows: list[_Header]) -> bool:
    """A title, or a row of group names, may hold a column's name too. Then a fuller `row` below it is the header."""
    if row.first_line < first.end_line or row.filled <= first.filled or not first.cells[0].strip():
        return False
    between = [other for other in rows if first.end_line <= other.first_line < row.first_line]
    below = {
        len(other.cells) for other in rows if other.separator == row.separator and other.first_line >= row.end_line
    }
    return not between or (first.filled == 1 and below == {len(row.cells)})


def _is_data(row: _Header, fitting: list[_Header], rows: list[_Header]) -> bool:
    """Whether a missing column's name is only a cell's value, as `text` may be in a column `type`."""
    above = [other for other in rows if other.separator == row.separator and other.end_line == row.first_line]
    if not any(len(other.cells) == len(row.cells) and other.filled >= row.filled > 1 for other in above):
        return False
    alike = (other for other in fitting if other.separator == row.separator)
    return row.cells[0].strip().isdigit() or any(_bare(other.cells) != _bare(row.cells) for other in alike)


def _bare(cells: list[str]) -> list[str]:
    """The cells as column names. After a byte-order mark, as in joined files, csv leaves a cell's quotes in place."""
    names = (cell[1:].strip('"') if cell.startswith("\ufeff") else cell for cell in cells)
    return [name for name in map(str.strip, names) if name]

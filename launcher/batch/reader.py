"""The rows of an input file, one at a time. The end of its name says what format it has."""

import hashlib
import json
import logging
import os
import select
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple, TextIO, cast

from launcher.batch.delimited import Delimited
from launcher.batch.json_rows import JsonList, json_lines, parse
from launcher.batch.records import LONGEST_ROW, Columns, Unreadable
from models.errors import UserError

log = logging.getLogger(__name__)

_FORMATS = "The name of a table or a list must end in .csv, .tsv, .parquet or .json."
_OTHER_FILES = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV UTF-8, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV UTF-8",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"PAR1": "a Parquet file. End its name in .parquet",
}
_MOST_NAMES = 1000  # of columns, kept for a message


class _Record(NamedTuple):
    text: str  # for the digest
    row: Callable[[], object]  # parses it, which counting need not do


class Reader:
    def __init__(self, path: Path, columns: Columns) -> None:
        """Reads a file through, to find its faults before any model is loaded. A pipe can be read only once."""
        self._path, self._columns, self._suffix = path, columns, path.suffix.lower()
        self._table = Delimited(path, columns, cache(partial(log.warning, "%s")))
        self._file: TextIO | None = None
        self._state: tuple[int, ...] = ()  # the file's inode, size and time, when it last had `digest`
        self.count: int | None = None
        self.digest: str | None = None
        if path.is_fifo() or path.is_char_device():
            return
        with self._opened() as file:
            self._state = _state(file)
            self._check_kind(_start(file))
            if self._suffix in (".csv", ".tsv"):
                self._table.settle_quotes(self._lines(file))
        self.count, self.digest = self._survey()
        if self.count:
            self._check_columns()
        else:
            log.warning("input=%s has no rows.", path)

    def __iter__(self) -> Iterator[object]:
        """Each row, or an `Unreadable` in its place. A file that has changed since it was counted gives no more."""
        with self._opened() as file:
            self._file = file
            try:
                for index, record in enumerate(self._records(file)):
                    self._check_unchanged(file)
                    row = record.row()
                    if self.count is None and not index and isinstance(row, Unreadable) and "{" not in record.text:
                        raise UserError(f"{row.error} A pipe carries JSON Lines, so give a table as a file.")
                    yield row
            except (UserError, UnicodeDecodeError):
                self._check_unchanged(file)
                raise
            finally:
                self._file = None
            self._check_unchanged(file)

    def would_wait(self) -> bool:
        """Whether a pipe's writer has paused, perhaps for the answers to its rows so far."""
        return self.count is None and self._file is not None and not select.select([self._file], [], [], 0)[0]

    def _survey(self) -> tuple[int, str]:
        """The number of rows, and a digest that does not depend on how their lines were saved."""
        count, digest = 0, hashlib.sha256()
        with self._opened() as file:
            for record in self._records(file):
                count += 1
                digest.update(record.text.encode() + b"\n")
        return count, digest.hexdigest()

    def _check_kind(self, start: bytes) -> None:
        for magic, what in _OTHER_FILES.items():
            if start.startswith(magic) and (magic, self._suffix) != (b"PAR1", ".parquet"):
                raise UserError(f"input={self._path} is {what}.")

    def _check_columns(self) -> None:
        """Refuses a file in which no row has the needed columns. A single row without them fails by itself, later."""
        found: dict[str, None] = {}
        unreadable = None
        for row in self:
            if isinstance(row, str) and self._columns.or_text:
                return
            if isinstance(row, Unreadable):
                unreadable = unreadable or row
            elif isinstance(row, dict):
                if (self._suffix, self.count) == (".json", 1) and _is_by_column(row):
                    raise UserError(
                        f"input={self._path} holds a table by column. Make it a list of rows, as pandas does with "
                        "to_json(orient='records')."
                    )
                found |= dict.fromkeys(row if len(found) < _MOST_NAMES else ())
                if not (self._columns.missing(row) and self._columns.missing(found)):
                    return
        if found:
            raise UserError(f"input={self._path} {self._columns.complaint(found)}")
        cause = unreadable.error if unreadable else 'A row must be an object, such as {"prompt": "Hello"}.'
        raise UserError(f"input={self._path} has no row that can be read. {cause} {_FORMATS}")

    def _check_unchanged(self, file: TextIO) -> None:
        if self.digest is not None and (state := _state(file)) != self._state:
            try:
                same = self._survey()[1] == self.digest
            except UserError:
                same = False
            if not same:
                raise UserError(f"input={self._path} changed during the run. Put it back as it was, and run again.")
            self._state = state

    def _records(self, file: TextIO) -> Iterator[_Record]:
        if self._suffix == ".parquet":
            from launcher.batch.parquet import parquet_rows  # pyarrow is slow to import

            return (_Record(json.dumps(row), partial(_same, row)) for row in parquet_rows(file.buffer, self._path))
        if self._suffix in (".csv", ".tsv"):
            rows = self._table.rows(self._lines(file))
            return (_Record(json.dumps(row), partial(_same, row)) for row in rows)
        is_list = self._suffix == ".json" and _start(file).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
        texts = JsonList(file, self._path) if is_list else json_lines(self._lines(file), self._path)
        return (_Record(text, partial(parse, text, line, self._path)) for line, text in texts)

    def _lines(self, file: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_ROW + 1), ""), 1):
            if len(line) > LONGEST_ROW:
                raise UserError(f"Line {number} of {self._path} is over {LONGEST_ROW} characters. Shorten it.")
            yield line

    @contextmanager
    def _opened(self) -> Iterator[TextIO]:
        path = self._path
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                yield file
        except UnicodeDecodeError as error:
            raise UserError(
                f"input={path} is not UTF-8 text ({error.reason}). Save it as UTF-8, in a spreadsheet as CSV UTF-8."
            ) from error
        except OSError as error:
            raise UserError(f"Cannot read input={path}: {error.strerror}. Check the path.") from error


def _is_by_column(row: dict[str, object]) -> bool:
    """Whether it is a whole table stored by column, as pandas writes one. A real row's lists hold messages or ids."""
    numbered = [cells for cells in row.values() if isinstance(cells, dict) and "".join(cells).isdigit()]
    lists = [cells for cells in row.values() if isinstance(cells, list) and cells]
    has_texts = any(isinstance(cells[0], str | list) for cells in lists)
    return bool(row) and (len(numbered) == len(row) or (has_texts and len(lists) == len(row)))


def _start(file: TextIO) -> bytes:
    return cast(BufferedReader, file.buffer).peek()


def _same(row: object) -> object:
    return row


def _state(file: TextIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns

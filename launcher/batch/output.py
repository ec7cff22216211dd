"""JSON Lines out: rows arrive in any order, and are written in that of the input."""

import json
import logging
from pathlib import Path
from typing import Any, TextIO

from models.changes import Appender

log = logging.getLogger(__name__)

_ERRORS_SHOWN = 5
# JSON lets these stand as they are, but many readers would end the line there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Output:
    def __init__(self, file: TextIO) -> None:
        self.file = file
        self._appender: Appender | None = None
        self.written = 0
        self.waiting: dict[int, dict[str, Any]] = {}  # for an earlier row, by index
        self._failed = 0

    def watch(self, path: Path, remedy: str) -> None:
        """From now on, any change to the file but our own ends the run."""
        self._appender = Appender(self.file, path, remedy)

    def check(self, read_back: bool = False) -> None:
        if self._appender is not None:
            self._appender.check(read_back)

    def has(self, index: int) -> bool:
        return index < self.written or index in self.waiting

    def put(self, index: int, row: dict[str, Any]) -> None:
        if not self.has(index):
            self.waiting[index] = row
            self._write_ready()

    def status(self) -> int:
        """The exit status, once every row is written: 1 if any failed."""
        self.check(read_back=True)
        if self._failed > _ERRORS_SHOWN:
            log.error("%d more rows failed. Each has its error in the output.", self._failed - _ERRORS_SHOWN)
        return int(self._failed > 0)

    def _write_ready(self) -> None:
        while (row := self.waiting.pop(self.written, None)) is not None:
            (self._appender or self.file).write(json.dumps(row, ensure_ascii=False).translate(_LINE_BREAKS) + "\n")
            self.file.flush()
            self._count(row)

    def _count(self, row: dict[str, Any]) -> None:
        self.written += 1
        if (error := row.get("error")) is not None:
            self._failed += 1
            if self._failed <= _ERRORS_SHOWN:
                log.error(
                    "Row %r: %s",
                    row.get("custom_id", row["id"]),
                    error["message"] if isinstance(error, dict) else error,
                )

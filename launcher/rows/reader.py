"""JSON Lines in, one line at a time."""

import logging
import select
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from pydantic_core import from_json

from launcher.rows.prompts import Prompt, prompts_from
from models.errors import UserError

log = logging.getLogger(__name__)

LONGEST_LINE = 1 << 25  # characters


class Reader:
    def __init__(self, path: Path) -> None:
        """Counting also finds an unreadable file before any model is loaded. A pipe can be read only once."""
        self._path = path
        self._file: TextIO | None = None
        self.count = None if path.is_fifo() or path.is_char_device() else sum(1 for _ in self._lines())
        if self.count == 0:
            log.warning("input=%s has no rows.", path)

    def __iter__(self) -> Iterator[Prompt]:
        return prompts_from(self._parse(number, line) for number, line in self._lines())

    def would_wait(self) -> bool:
        """Whether a pipe's writer has paused, perhaps for the answers to its rows so far."""
        return self.count is None and self._file is not None and not select.select([self._file], [], [], 0)[0]

    def _parse(self, number: int, line: str) -> object:
        try:
            return from_json(line, allow_inf_nan=False)
        except ValueError as error:
            cause = str(error).replace(" at line 1 column ", " at column ")
            return UserError(f"Line {number} of {self._path} is not JSON: {cause}. Put one object on each line.")

    def _lines(self) -> Iterator[tuple[int, str]]:
        path = self._path
        try:
            with path.open(encoding="utf-8") as file:
                self._file = file
                for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
                    if len(line) > LONGEST_LINE:
                        raise UserError(f"Line {number} of {path} is over {LONGEST_LINE} characters. Shorten it.")
                    # Files that were joined have a byte-order mark on later lines too.
                    line = line.lstrip("\ufeff").strip()
                    if number == 1 and line in ("[", "{"):
                        raise UserError(f"input={path} is indented JSON, not JSON Lines. Put one object on each line.")
                    if line:
                        yield number, line
        except UnicodeDecodeError as error:
            raise UserError(f"input={path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
        except OSError as error:
            raise UserError(f"Cannot read input={path}: {error.strerror}. Check the path.") from error
        finally:
            self._file = None

"""JSON Lines in, one line at a time."""

import logging
from collections.abc import Iterator
from pathlib import Path

from pydantic_core import from_json

from launcher.rows.prompts import ROW_FIELDS, Prompt
from models.errors import UserError

log = logging.getLogger(__name__)

LONGEST_LINE = 1 << 25  # characters


def count_rows(path: Path) -> int | None:
    """Also finds an unreadable file before any model is loaded. A pipe can be read only once, and gives None."""
    return None if path.is_fifo() or path.is_char_device() else sum(1 for _ in _lines(path))


def read_rows(path: Path) -> Iterator[Prompt]:
    warned = False
    for index, (number, line) in enumerate(_lines(path)):
        try:
            row = from_json(line, allow_inf_nan=False)
        except ValueError as error:
            cause = str(error).replace(" at line 1 column ", " at column ")
            yield Prompt(index, error=f"Line {number} of {path} is not JSON: {cause}. Put one object on each line.")
            continue
        if not warned and isinstance(row, dict) and (extra := sorted(row.keys() - ROW_FIELDS)):
            log.warning("Ignoring the field %r in line %d of %s, and any other extra field.", extra[0], number, path)
            warned = True
        yield Prompt.from_row(row, index)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8") as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
                if len(line) > LONGEST_LINE:
                    raise UserError(f"Line {number} of {path} is over {LONGEST_LINE} characters. Shorten it.")
                # Files that were joined have a byte-order mark on later lines too.
                if line := line.lstrip("\ufeff").strip():
                    yield number, line
    except UnicodeDecodeError as error:
        raise UserError(f"input={path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read input={path}: {error.strerror}. Check the path.") from error

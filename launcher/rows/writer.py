"""The files that a run writes. They are checked before the model loads, and never replaced unasked."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TextIO

from models.errors import UserError

_LARGEST_REPORT = 1 << 24  # bytes


def check_destination(key: str, path: Path, may_replace: bool) -> None:
    with _writing(key, path):
        if path.is_dir():
            raise UserError(f"{key}={path} is a folder. Name a file.")
        if not path.parent.is_dir():
            raise UserError(f"The folder of {key}={path} does not exist. Make it first.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UserError(f"Cannot write {key}={path}: permission denied. Name another file.")
        if path.is_file() and path.stat().st_size and not may_replace:
            raise UserError(f"{key}={path} already exists. Name another file, or pass overwrite=true.")


def is_report(path: Path) -> bool:
    """An earlier run's figures are the one thing that a run replaces without being told to."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return path.is_file() and path.stat().st_size < _LARGEST_REPORT and "load_s" in json.loads(path.read_bytes())
    return False


def write_report(path: Path, report: dict[str, Any]) -> None:
    with _writing("report", path):
        path.write_text(json.dumps(report, indent=2) + "\n")


@contextmanager
def open_output(path: Path | None) -> Iterator[TextIO]:
    with (
        _writing("output", path or "standard output"),
        nullcontext(sys.stdout) if path is None else path.open("w", encoding="utf-8") as file,
    ):
        yield file


def write_row(file: TextIO, row: dict[str, Any]) -> None:
    print(json.dumps(row, ensure_ascii=False).translate(_LINE_BREAKS), file=file, flush=True)


# JSON lets these stand as they are, but many readers would end the line there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


@contextmanager
def _writing(key: str, path: Path | str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(
            f"Cannot write {key}={path}: {error.strerror}. Free some space, or name another file."
        ) from error

"""The files that a run names. They are checked before the model loads, and never replaced unasked."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from launcher.settings import Config
from models.errors import UserError

_LARGEST_REPORT = 1 << 24  # bytes


class Paths:
    def __init__(self, config: Config) -> None:
        self._overwrite = config.overwrite
        named: dict[str, Path] = {}
        owners: dict[str, str] = {}
        for key in ("model", "input", "output", "report"):
            if text := getattr(config, key):
                named[key] = path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises on an unknown user)
                with _using(key, path):
                    if not path.is_char_device() and (other := owners.setdefault(os.path.realpath(path), key)) != key:
                        raise UserError(f"{other}= and {key}= are the same file, {path}. Name another.")
        self.input, self.output, self.report = named.get("input"), named.get("output"), named.get("report")
        if self.output is not None:
            _check("output", self.output, self._overwrite)
        if self.report is not None:
            _check("report", self.report, self._overwrite or _is_report(self.report))

    @contextmanager
    def open_output(self) -> Iterator[TextIO]:
        with _using("output", self.output or "/dev/stdout"):
            if self.output is None:
                yield sys.stdout
                return
            _check("output", self.output, self._overwrite)  # again, since a load can take hours
            with self.output.open("w" if self.output.exists() else "x", encoding="utf-8") as file:
                yield file

    def write_report(self, report: dict[str, Any]) -> None:
        if self.report is not None:
            with _using("report", self.report):
                self.report.write_text(json.dumps(report, indent=2) + "\n")


def _check(key: str, path: Path, may_replace: bool) -> None:
    with _using(key, path):
        if path.is_dir():
            raise UserError(f"{key}={path} is a folder. Name a file.")
        if not path.parent.is_dir():
            raise UserError(f"The folder of {key}={path} does not exist. Make it first.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UserError(f"Cannot write {key}={path}: permission denied. Name another file.")
        if path.is_file() and path.stat().st_size and not may_replace:
            raise UserError(f"{key}={path} already exists. Name another file, or pass overwrite=true.")


def _is_report(path: Path) -> bool:
    """An earlier run's figures are the one thing that a run replaces without being told to."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return path.is_file() and path.stat().st_size < _LARGEST_REPORT and "load_s" in json.loads(path.read_bytes())
    return False


@contextmanager
def _using(key: str, path: Path | str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"Cannot use {key}={path}: {error.strerror}. Put that right, or name another file.") from error

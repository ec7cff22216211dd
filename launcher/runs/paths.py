"""The files that a run names. They are checked before the model loads, and never replaced unasked."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from launcher.batch.journal import Journal, journal_path
from launcher.batch.output import Output
from launcher.settings import Config, Form, keys_of
from models.disk import lock, user_path
from models.errors import UserError

TRACE_START = '{"otherData": {"ggufrun_trace": '
_LARGEST_REPORT = 1 << 24  # bytes


class Paths:
    def __init__(self, config: Config, may_resume: bool = False) -> None:
        self._overwrite = config.overwrite
        named: dict[str, Path] = {}
        owners: dict[str, str] = {}
        for key in ("model", "chat_template", "input", *keys_of(Form.OUTPUT)):
            if (text := getattr(config, key)) and isinstance(text, str):
                named[key] = path = user_path(text)
                with _using(key, path):
                    if not path.is_char_device() and (other := owners.setdefault(os.path.realpath(path), key)) != key:
                        raise UserError(f"{other}= and {key}= are the same file, {path}. Name another.")
        self.input, self.output, self.report, self.trace = map(named.get, ("input", "output", "report", "trace"))
        self.sbatch, self.resumable = named.get("sbatch"), False
        if self.output is not None:
            if str(journal := journal_path(self.output)) in owners:
                raise UserError(
                    f"{owners[str(journal)]}={journal} is where output= keeps its progress. Name another file."
                )
            self.resumable = may_resume and _is_lasting(self.output) and os.access(journal.parent, os.W_OK)
            self.check_output()
        if self.report is not None:
            _check("report", self.report, self._overwrite or _is_report(self.report))
        if self.trace is not None:
            _check("trace", self.trace, self._overwrite or _is_trace(self.trace))
        if self.sbatch is not None:
            _check("sbatch", self.sbatch, self._overwrite)

    def check_output(self) -> None:
        """Checks that the output may be written. Call it again just before writing, since a load can take hours."""
        assert self.output is not None
        _check("output", self.output, self._overwrite or self.resumable)

    def using(self, key: str) -> AbstractContextManager[None]:
        """Turns an `OSError` into a `UserError` that names `key` and its file."""
        return _using(key, getattr(self, key) or "/dev/stdout")

    @contextmanager
    def open_output(self) -> Iterator[Output]:
        """Opens the output, emptied and locked against other runs. Without `output=` it is standard output."""
        with self.using("output"):
            if self.output is None:
                yield Output(sys.stdout)
                return
            self.check_output()
            if not _is_lasting(self.output):
                with self.output.open("w", encoding="utf-8") as file:
                    yield Output(file)
                return
            with self.claim_output() as file:
                Journal(self.output).discard()
                file.truncate(0)
                output = Output(file)
                output.watch(self.output, "Run the command again, and leave the file alone until it ends.")
                yield output

    @contextmanager
    def claim_output(self) -> Iterator[TextIO]:
        """Opens the output for appending, as it is. It is locked until the block ends or the process dies."""
        path = self.output
        assert path is not None
        with self.using("output"):
            is_new, file = not os.path.lexists(path), path.open("a+", encoding="utf-8")
        try:
            lock(file, f"Another job is writing output={path}. Wait for it to end, or name another file.")
            if is_new:  # whoever deletes an output means to start afresh
                Journal(path).discard()
            try:
                yield file
            except BaseException:
                with suppress(OSError):  # a run that never began leaves nothing
                    if is_new and not path.stat().st_size and not journal_path(path).exists():
                        path.unlink()
                raise
        finally:
            with self.using("output"):
                file.close()

    def write_report(self, report: dict[str, Any]) -> None:
        if self.report is not None:
            with self.using("report"):
                self.report.write_text(json.dumps(report, indent=2) + "\n")

    def write_sbatch(self, text: str) -> None:
        if self.sbatch is not None:
            with self.using("sbatch"):
                self.sbatch.write_text(text, encoding="utf-8")


def _is_lasting(path: Path) -> bool:
    """Whether a later run finds the same regular file under this name. Not so for /dev/stdout or a pipe."""
    with _using("output", path):
        folder = os.path.realpath(path.parent)
        return (path.is_file() or not path.exists()) and folder != "/dev" and not folder.startswith("/proc/")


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
    """Whether it is an earlier run's report. Those and traces are the only files replaced without overwrite=true."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        if path.is_file() and path.stat().st_size < _LARGEST_REPORT:
            fields = set(json.loads(path.read_bytes()))
            return "ranks" in fields and not fields.isdisjoint(("load_s", "fits"))
    return False


def _is_trace(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(TRACE_START)) == TRACE_START.encode()
    return False


@contextmanager
def _using(key: str, path: Path | str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"Cannot use {key}={path}: {error.strerror}. Put that right, or name another file.") from error

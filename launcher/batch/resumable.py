"""An output file that a later run can carry on with, however this one ends.

The file itself says how far the run got. Its journal says what the rows were made with, and holds those that wait.
"""

import json
import os
import time
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import from_json

from launcher.batch.journal import VERSION, Journal, RunRecord
from launcher.batch.output import Output
from launcher.batch.prompts import Prompt
from launcher.settings.validation import changed_keys
from models.errors import FileChanged, UserError

_ROW_START = b'{"id": '
_STALE_ENTRIES = 1024  # that the journal may gather before it is rewritten
_SYNC_SHARE = 0.02  # of the time, at most, goes to waiting for the disk
_AFRESH = "name another output, or pass overwrite=true to start afresh"
_CARRY_ON = "Run the same command again, which carries on from the rows that it now has."


class Resumable(Output):
    """`recover` only reads. Nothing changes on disk before `start`, so a model that fails to load costs nothing."""

    def __init__(self, file: TextIO, path: Path, settings: dict[str, Any], seed: int) -> None:
        """`file` is `path`, locked and open for appending."""
        super().__init__(file)
        self.record = RunRecord(
            ggufrun_resume=VERSION, settings=settings, seed=seed, slurm_job=os.environ.get("SLURM_JOB_ID")
        )
        self._path, self._journal = path, Journal(path)
        self._found = os.fstat(file.fileno())
        self.watch(path, _CARRY_ON)
        self._whole_bytes = 0
        self._next_sync = 0.0

    def recover(self, prompts: Iterator[Prompt], overwrite: bool) -> None:
        """Take over an earlier run's rows and seed. `prompts` moves on past the rows that the file has."""
        if overwrite and not self._is_requeued():
            return
        if (earlier := self._journal.read_record()) is None:
            if self._found.st_size:
                raise self._foreign()
            return
        if not (self._found.st_size or self._journal.read_rows(0)):
            return
        self.require_same(earlier.settings, self.record.settings)
        self.record.seed = earlier.seed
        self._read_file(prompts)
        self.waiting = self._journal.read_rows(self.written)

    def require_same(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        if changes := [_change(key, value, now.get(key)) for key, value in changed_keys(before, now).items()]:
            raise UserError(f"Cannot resume output={self._path}: {'; '.join(changes)}. Put that back, {_AFRESH}.")

    def _foreign(self) -> UserError:
        return UserError(
            f"output={self._path} already exists, and has no {self._journal.path.name} of its own beside it to "
            "resume from. Name another file, or pass overwrite=true."
        )

    def _is_requeued(self) -> bool:
        """Whether Slurm has restarted the job that wrote the journal. Its overwrite=true was for the first run only."""
        if os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
            with suppress(UserError):
                earlier = self._journal.read_record()
                return earlier is not None and earlier.slurm_job == self.record.slurm_job
        return False

    def _read_file(self, prompts: Iterator[Prompt]) -> None:
        # Through the same descriptor: where NFS stands in for flock, closing another would drop the lock.
        with open(self.file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for line in filter(bytes.strip, (line.removeprefix(BOM_UTF8) for line in file)):  # as editors save it
                if _is_torn(line):
                    return
                row, prompt = None, next(prompts, None)
                with suppress(ValueError):
                    row = from_json(line)
                if prompt is None or not isinstance(row, dict) or not prompt.is_answered_by(row):
                    raise UserError(
                        f"Cannot resume output={self._path}: its row {self.written + 1} is not the one that ggufrun "
                        f"wrote. Put the file back as it was, {_AFRESH}."
                    )
                self._count(row)
                self._whole_bytes = file.tell()

    def start(self) -> None:
        if not self._found.st_size and os.fstat(self.file.fileno()).st_size:  # a load can take hours
            raise self._foreign()
        self.check()
        self.file.truncate(self._whole_bytes)
        self.watch(self._path, _CARRY_ON)
        self.compact()
        self._write_ready()

    def check(self, read_back: bool = False) -> None:
        super().check(read_back)
        try:
            self._journal.check()
        except FileChanged:
            # The rows are intact, and could not be resumed without it. What someone has put in its place stays.
            with suppress(OSError):
                if not self._journal.path.exists() or not self._journal.path.stat().st_size:
                    self._journal.rewrite(self.record, self.waiting)
            raise

    def put(self, index: int, row: dict[str, Any]) -> None:
        self.check()
        if index > self.written and not self.has(index):
            self._journal.add(index, row)
        super().put(index, row)
        if self._journal.entries > _STALE_ENTRIES + 2 * len(self.waiting):
            self.compact()
        elif (start := time.monotonic()) >= self._next_sync:
            os.fsync(self.file.fileno())
            self._journal.sync()
            self._next_sync = start + (time.monotonic() - start) / _SYNC_SHARE

    def close(self) -> None:
        self._journal.close()

    def compact(self) -> None:
        self.check()
        os.fsync(self.file.fileno())  # before the journal lets go of the rows that have moved there
        self._journal.rewrite(self.record, self.waiting)


def _is_torn(line: bytes) -> bool:
    """Whether it is a half-written row: cut by a full disk or a kill, or partly zeros after a power cut."""
    return (b"\0" in line or not line.endswith(b"\n")) and _ROW_START.startswith(line[: len(_ROW_START)].rstrip(b"\0"))


def _change(key: str, before: Any, now: Any) -> str:
    if key in ("input", "model", "lora", "chat_template"):  # digests, which would tell the user nothing
        return f"the contents of {key}= have changed"
    return f"{key} was {json.dumps(before)} and is now {json.dumps(now)}"

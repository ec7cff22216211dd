"""The side file of an output: what the rows were made with, then the rows that wait for an earlier one.

It is JSON Lines. The first line is a `RunRecord`, and each of the others is [a row's index, the row].
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from pydantic import BaseModel, TypeAdapter, ValidationError

from models.changes import Appender
from models.disk import write_whole
from models.errors import UserError

VERSION = 1
_LONGEST_RECORD = 1 << 24  # bytes
_ENTRY = TypeAdapter(tuple[int, dict[str, Any]])


class RunRecord(BaseModel):
    ggufrun_resume: int  # the version
    settings: dict[str, Any]  # all that must stay the same, by the name that the user knows
    seed: int  # the one in use, whether it was given or drawn
    slurm_job: str | None


def journal_path(output: Path) -> Path:
    """The journal is beside the output's real path, so that a link to the output finds the same one."""
    return Path(f"{os.path.realpath(output)}.resume")


def _line(entry: object) -> str:
    return json.dumps(entry) + "\n"


class Journal:
    def __init__(self, output: Path) -> None:
        self.path = journal_path(output)
        self.entries = 0
        self._file: TextIO | None = None
        self._appender: Appender | None = None

    def read_record(self) -> RunRecord | None:
        if not self.path.exists():
            return None
        with self.path.open("rb") as file, suppress(ValueError, TypeError, KeyError, RecursionError):
            first = json.loads(file.readline(_LONGEST_RECORD))
            if (version := first["ggufrun_resume"]) != VERSION:
                raise UserError(
                    f"{self.path} has version {version}, and this ggufrun reads {VERSION}. "
                    "Resume with the ggufrun that wrote it, or pass overwrite=true to start afresh."
                )
            return RunRecord.model_validate(first)
        raise UserError(f"{self.path} is not ggufrun's, or is damaged. Name another output, or pass overwrite=true.")

    def read_rows(self, first: int) -> dict[int, dict[str, Any]]:
        """The waiting rows from the index `first` on. A half-written one is left out, and so is run again."""
        rows = {}
        with self.path.open("rb") as file:
            for line in file:
                with suppress(ValidationError):
                    index, row = _ENTRY.validate_json(line)
                    if index >= first:
                        rows[index] = row
        return rows

    def discard(self) -> None:
        """Deletes the journal, unless the file of that name is not one of ours."""
        with suppress(UserError, OSError):
            if self.read_record() is not None:
                self.path.unlink()

    def rewrite(self, record: RunRecord, rows: dict[int, dict[str, Any]]) -> None:
        self.close()
        write_whole(self.path, (_line(entry).encode() for entry in (record.model_dump(), *rows.items())))
        self._file, self.entries = self.path.open("a+", encoding="utf-8"), len(rows)
        self._appender = Appender(self._file, self.path, "Run the same command again to carry on.")

    def check(self) -> None:
        if self._appender is not None:
            self._appender.check()

    def add(self, index: int, row: dict[str, Any]) -> None:
        assert self._appender is not None
        self._appender.write(_line((index, row)))
        self.entries += 1

    def sync(self) -> None:
        assert self._file is not None
        os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = self._appender = None

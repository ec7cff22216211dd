"""A run's folder: the result, the log of its steps, and the checkpoint from which the same command carries on."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from launcher.settings.validation import changed_keys
from launcher.training.hybrid import GGUF_NAME, RESULTS, Hybrid
from models.changes import Appender, Watch
from models.disk import lock
from models.errors import UserError
from parallel.training import checkpoint

log = logging.getLogger(__name__)

CHECKPOINT, LOG = "checkpoint.safetensors", "log.jsonl"


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise UserError(f"Cannot write to the folder {folder}: {cause}. Put that right, or name another.") from error


def make_folder(folder: Path, overwrite: bool) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if not overwrite and (taken := [name for name in sorted(RESULTS, reverse=True) if (folder / name).exists()]):
            raise UserError(f"{folder} already has {taken[0]}. Name another folder, or pass overwrite=true.")


class Folder:
    """A run's locked output folder. `identity` holds the settings that it must share with a run that it resumes."""

    def __init__(self, path: Path, identity: dict[str, Any], overwrite: bool) -> None:
        self.path, self._identity, self._checkpoint = path, identity, path / CHECKPOINT
        self._saved_steps = 0
        with writing(path), ExitStack() as stack:
            self._notes = self._earlier(overwrite)
            make_folder(path, overwrite or self._notes is not None)
            if (path / LOG).exists() and not (overwrite or self._notes or _is_ours(path / LOG)):
                raise UserError(f"{path} already has {LOG}. Name another folder, or pass overwrite=true.")
            self._log = stack.enter_context((path / LOG).open("a+", encoding="utf-8"))
            lock(self._log, f"Another run is training into {path}. Wait for it, or name another folder.")
            self._watch()
            stack.pop_all()

    def _watch(self) -> None:
        """From now on, `_check` fails if anyone else changes the log or the checkpoint."""
        remedy = "Run the same command again, which carries on from the folder's checkpoint if it has one."
        self._appender, self._saved = Appender(self._log, self.path / LOG, remedy), Watch([self._checkpoint])

    def _check(self) -> None:
        self._appender.check()
        self._saved.check()

    def _earlier(self, overwrite: bool) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            return None
        notes = checkpoint.read_notes(self._checkpoint)
        changed = list(changed_keys(notes["identity"], self._identity))
        if changed and not overwrite:
            raise UserError(
                f"{self._checkpoint} is from a run with another {changed[0]}. "
                "Give what that run had, name another folder, or pass overwrite=true to start again."
            )
        # A run that was cut short carries on even so, because a job that is requeued has the same command.
        if changed or (overwrite and notes["finished"]):
            return None
        checkpoint.read_state(self._checkpoint)  # so that damage is found before the model loads
        return notes

    def resume(self, hybrid: Hybrid) -> None:
        """Restores the checkpoint, if any, and cuts the log back to match. Always call it before the first step."""
        notes = self._notes
        self._check()
        if notes is not None:
            if notes["layout"] != [list(pair) for pair in hybrid.layout]:
                raise UserError(f"{self._checkpoint} is for another adapter than lora= now holds. Name another folder.")
            hybrid.restore(self._checkpoint, notes["steps"])
            self._saved_steps = hybrid.steps
            log.info("Carrying on from %s, after step %d of %d.", self._checkpoint, hybrid.steps, hybrid.planned_steps)
        with writing(self.path):
            if notes is None:
                self._checkpoint.unlink(missing_ok=True)
            self._log.truncate(min(self._log_bytes(), notes["log_bytes"] if notes else 0))
            self._watch()

    def record(self, row: dict[str, Any]) -> None:
        line = json.dumps(row)
        with writing(self.path):
            self._check()
            self._appender.write(f"{line}\n")
        print(line, flush=True)

    def checkpoint(self, hybrid: Hybrid, finished: bool = False) -> None:
        if finished or hybrid.steps > self._saved_steps:
            notes = {"identity": self._identity, "layout": hybrid.layout, "steps": hybrid.steps, "finished": finished}
            state = hybrid.gather("state")
            with writing(self.path):
                self._check()
                checkpoint.write(self._checkpoint, state, {**notes, "log_bytes": self._log_bytes()})
            self._saved = Watch([self._checkpoint])
            self._saved_steps = hybrid.steps

    def finish(self, hybrid: Hybrid) -> None:
        notes, saved = self._notes, all((self.path / name).exists() for name in RESULTS)
        if saved and notes is not None and notes["finished"] and notes["steps"] == hybrid.steps:
            log.info("This run had finished, so %s is left as it is. overwrite=true starts again.", self.path)
            return
        self.checkpoint(hybrid)  # first, so that a run which is killed among its results may replace them
        with writing(self.path):
            self._check()
            hybrid.save(self.path)
        self.checkpoint(hybrid, finished=True)
        log.info("The adapter is saved. Run it with lora=%s or lora=%s.", self.path, self.path / GGUF_NAME)

    def close(self) -> None:
        self._log.close()

    def _log_bytes(self) -> int:
        return os.fstat(self._log.fileno()).st_size


def _is_ours(path: Path) -> bool:
    """Whether it is a log of ours, as a run leaves that was killed before its first checkpoint."""
    with path.open("rb") as file:
        line = file.readline(1024)
    return not line or re.match(rb'{"step": 1, .*"generate_s": .*"switch_s": ', line) is not None

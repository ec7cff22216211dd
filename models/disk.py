"""What every file that a user names needs: to be found as typed, to be written by one job, and to appear whole."""

import fcntl
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from models.errors import UserError

log = logging.getLogger(__name__)


def user_path(text: str | os.PathLike[str]) -> Path:
    """Expands `~`, which a shell leaves as it is in `key=~/file`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises on an unknown user)


def lock(file: IO, refusal: str) -> None:
    """Locks the file until it is closed or this process dies. Raises `refusal` if another process has it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(refusal) from None
    except OSError as error:  # such as Lustre mounted without flock
        log.warning("Cannot lock %s (%s). See that no other job writes it.", file.name, error.strerror)


def commit(partial: Path, path: Path) -> None:
    """Renames `partial` to `path`. After any crash, `path` is the old file or all of the new one."""
    _sync(partial)
    partial.replace(path)
    with suppress(OSError):  # not every file system can sync a folder
        _sync(path.parent)


def write_whole(path: Path, pieces: Iterable[bytes]) -> None:
    """Writes atomically, for a file with one writer. A killed writer's temporary file is overwritten next time."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(pieces)
        commit(partial, path)
    finally:
        partial.unlink(missing_ok=True)  # or it would keep a full disk full


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""Notices that a file has changed under a run: one that the run reads, or one that it appends to."""

import errno
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from models.errors import FileChanged
from models.weights.mapped import faults

_SMALL = 16 << 20  # bytes. Such a file is compared whole when its times change.
_SAMPLES, _SAMPLE_BYTES = 64, 4096  # of a larger one
_PIECE = 1 << 20
_READ_BACK_SHARE = 0.02  # of the time, at most. Some file systems set the times late, after every write.
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


class Watch:
    """Files that must stay as they were when they were added. A check costs one `stat` for each."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._files: dict[Path, _Unchanged] = {}
        self._failure: str | None = None
        self.add(paths)

    def add(self, paths: Iterable[Path]) -> None:
        """Call it before the files are read. One that cannot be read is left out: its reader says what is wrong."""
        for path in map(Path.absolute, paths):
            with suppress(OSError):
                if path not in self._files and path.is_file():
                    self._files[path] = _Unchanged(path)

    @contextmanager
    def replacing(self, paths: Iterable[Path]) -> Iterator[None]:
        """Around this program's own writing of files, which may be among those watched."""
        written = set(map(os.path.realpath, paths))
        ours = [path for path in self._files if os.path.realpath(path) in written]
        try:
            yield
        finally:
            for path in ours:
                del self._files[path]
            self.add(ours)

    def check(self) -> None:
        """Raises if a file has changed. Call it before a result is used. Once it has raised, it always does."""
        for path, file in self._files.items():
            if self._failure is None and (change := file.change()):
                self._failure = f"{path} {change} while it was in use. Put it back as it was, and start again."
        if self._failure is not None:
            raise FileChanged(self._failure)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Checks at the end. A change is also the cause of whatever failed inside."""
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()


class _Unchanged:
    def __init__(self, path: Path) -> None:
        self._path, self._status = path, path.stat()
        self._faults = faults(self._status)
        self._faults_before, self._digest = self._faults.value, self._sample()

    def change(self) -> str | None:
        before = self._status
        try:
            now = self._path.stat()
            if change := _difference(now, before.st_ino, before.st_size):
                return change
            if _times(now) != _times(before):
                if now.st_mtime_ns != before.st_mtime_ns and now.st_size > _SMALL:
                    return "was overwritten or touched"
                # chmod and a new link change the ctime alone, but so does a copy that sets the mtime back.
                if self._sample() != self._digest:
                    return "was overwritten"
                self._status = now
        except OSError as error:
            if error.errno in _GONE:
                return "was removed or moved"
        return "was cut short, or its disk failed," if self._faults.value != self._faults_before else None

    def _sample(self) -> int:
        size = self._status.st_size
        with self._path.open("rb") as file:
            if size <= _SMALL:
                return _checksum(file.fileno(), size)
            starts = (n * (size - _SAMPLE_BYTES) // (_SAMPLES - 1) for n in range(_SAMPLES))
            return zlib.crc32(b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts))


class Appender:
    """Writes to the end of a file that nothing else may change. What it holds so far is taken as right."""

    def __init__(self, file: TextIO, path: Path, remedy: str) -> None:
        """`file` is `path`, open as UTF-8 for reading and appending."""
        self._file, self._path, self._remedy = file, path.absolute(), remedy
        status = os.fstat(file.fileno())
        self._inode, self._size, self._times = status.st_ino, status.st_size, _times(status)
        self._in_doubt, self._next_read_back = False, 0.0
        self._checksum = _checksum(file.fileno(), self._size)

    def write(self, text: str) -> None:
        self.check()
        self._file.write(text)
        self._file.flush()
        data = text.encode()
        self._size, self._checksum = self._size + len(data), zlib.crc32(data, self._checksum)
        self._times = _times(os.fstat(self._file.fileno()))

    def check(self, read_back: bool = False) -> None:
        """Only `read_back` sees a change that kept the size and came in the instant of a write of ours."""
        try:
            now = self._path.stat()
        except OSError as error:
            if error.errno in _GONE:
                raise self._changed("was removed or moved") from None
            now = os.fstat(self._file.fileno())  # as when its folder has been closed to us
        if change := _difference(now, self._inode, self._size):
            raise self._changed(change)
        self._in_doubt |= _times(now) != self._times
        start = time.monotonic()
        if read_back or (self._in_doubt and start >= self._next_read_back):
            if _checksum(self._file.fileno(), self._size) != self._checksum:
                raise self._changed("was overwritten")
            self._in_doubt, self._times = False, _times(now)
            self._next_read_back = start + (time.monotonic() - start) / _READ_BACK_SHARE

    def _changed(self, change: str) -> FileChanged:
        return FileChanged(f"{self._path} {change} during the run. {self._remedy}")


def _difference(now: os.stat_result, inode: int, size: int) -> str | None:
    if now.st_ino != inode:
        return "was replaced by another file"
    if now.st_size != size:
        return "was cut short or overwritten" if now.st_size < size else "was overwritten or added to"
    return None


def _times(status: os.stat_result) -> tuple[int, int]:
    return status.st_mtime_ns, status.st_ctime_ns


def _checksum(descriptor: int, size: int) -> int:
    checksum = 0
    for start in range(0, size, _PIECE):
        checksum = zlib.crc32(os.pread(descriptor, min(_PIECE, size - start), start), checksum)
    return checksum

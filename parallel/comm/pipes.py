"""A shortcut past gloo for short messages between the ranks of a Linux host.

gloo moves a message on a thread of its own. Where every core computes, that thread waits for a time slice, and a stage
with short steps stands idle for most of them. A pipe needs no thread.
"""

import fcntl
import os
import struct
import sys
import termios
from collections.abc import Iterable, Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

import torch

from models.errors import RankLost

Route = tuple[int, int]  # from a rank, to a rank

_LENGTH = struct.Struct("q")
_BY_GLOO = -1  # as a length


class Pipes:
    """Sending never waits. A message that the pipe has no room for goes by gloo, and leaves a note in its place."""

    def __init__(self, capacity: int = 1 << 16) -> None:
        self._capacity = capacity
        self._to: dict[int, FileIO] = {}
        self._from: dict[int, FileIO] = {}

    def open(self, routes: Iterable[Route], rank: int, hosts: Sequence[str], group: Any) -> None:
        """Both ends of each route call this together, with nothing under way in the gloo `group` of all ranks.

        A route stays with gloo if its sender cannot reach the receiver's pipe, as in another container.
        """
        local = sorted({(a, b) for a, b in routes if a != b and hosts[a] == hosts[b] and sys.platform == "linux"})
        made = {a: self._make() for a, b in local if b == rank and a not in self._from}
        receivers = [b for a, b in local if a == rank and b not in self._to]

        def swap(sent: dict[int, list[int]], senders: Iterable[int], size: int) -> dict[int, list[int]]:
            got = {peer: torch.empty(size, dtype=torch.int64) for peer in senders}
            works = [group.send([torch.tensor(values)], peer, 0) for peer, values in sent.items()]
            for work in works + [group.recv([values], peer, 0) for peer, values in got.items()]:
                work.wait()
            return {peer: values.tolist() for peer, values in got.items()}

        offers = {a: [os.getpid(), end.fileno(), os.fstat(end.fileno()).st_ino] for a, end in made.items()}
        reached = {b: _reach(*offer) for b, offer in swap(offers, receivers, 3).items()}
        answers = swap({b: [int(end is not None)] for b, end in reached.items()}, made, 1)
        self._to |= {b: end for b, end in reached.items() if end is not None}
        for a, end in made.items():
            if answers[a] == [1]:
                self._from[a] = end
            else:
                end.close()

    def send(self, peer: int, body: bytes | memoryview) -> bool:
        """Says whether it is sent. If not, the caller must send it by gloo."""
        if (pipe := self._to.get(peer)) is None:
            return False
        try:
            (waiting,) = struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
            # A pipe fills page by page, and may leave half of each empty.
            fits = waiting + len(body) <= fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) // 2 - os.sysconf("SC_PAGESIZE")
            os.writev(pipe.fileno(), [_LENGTH.pack(len(body)), body] if fits else [_LENGTH.pack(_BY_GLOO)])
        except ValueError as error:  # it is closed
            raise _lost(peer) from error
        return bool(fits)

    def receive(self, peer: int) -> bytearray | None:
        """The next message, or None if that comes by gloo."""
        if peer not in self._from:
            return None
        (length,) = _LENGTH.unpack(self._read(peer, _LENGTH.size))
        return None if length == _BY_GLOO else self._read(peer, length)

    def close(self) -> None:
        """This ends the other ranks' waits."""
        for pipe in (*self._to.values(), *self._from.values()):
            pipe.close()

    def _make(self) -> FileIO:
        reading, writing = os.pipe()
        os.close(writing)  # the sender opens its own, so that the pipe ends when the sender does
        with suppress(OSError):  # past the user's limit
            fcntl.fcntl(reading, fcntl.F_SETPIPE_SZ, self._capacity)
        return FileIO(reading)

    def _read(self, peer: int, size: int) -> bytearray:
        data, done, pipe = bytearray(size), 0, self._from[peer]
        with suppress(ValueError):  # another thread has closed it
            while done < size and (count := pipe.readinto(memoryview(data)[done:])):
                done += count
        if done < size:
            raise _lost(peer)
        return data


def _reach(pid: int, descriptor: int, inode: int) -> FileIO | None:
    """The writing end of another process's pipe. In another namespace that number may be some other process."""
    path = Path(f"/proc/{pid}/fd/{descriptor}")
    with suppress(OSError):
        if path.readlink().name == f"pipe:[{inode}]":
            # For reading too, or a write to a rank that has died would raise SIGPIPE. Receiving notices the loss.
            return FileIO(os.open(path, os.O_RDWR), "w")
    return None


def _lost(peer: int) -> RankLost:
    return RankLost(f"Lost contact with rank {peer}, which has ended or cannot be reached.")

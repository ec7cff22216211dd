"""Memory that the CPU ranks of one host share, and sums over them that a tape can hold (native/exchange.c)."""

import fcntl
import mmap
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from models.ops.cpu.library import Library
from models.ops.cpu.tape import Operation, Player

_SLOT = 1 << 16  # values of a round. A container may have only 64 MiB to share.
_GAP = 128  # bytes of a rank's `Member`
_FOLDER = Path("/dev/shm" if Path("/dev/shm").is_dir() else tempfile.gettempdir())


def shared_file(number: int) -> Path:
    return _FOLDER / f"ggufrun-{number:x}"


def make_shared_file(number: int, ranks: int) -> None:
    shared_file(number).touch(0o600, exist_ok=False)
    shared_file(number).write_bytes(bytes(_size(ranks)))  # were it sparse, a full file system would be a SIGBUS later


def _size(ranks: int) -> int:
    return ranks * (_GAP + 2 * 4 * _SLOT)


class SharedMemoryAllReduce:
    """Every rank must have it open before any sums, since one that has not counts as gone."""

    def __init__(self, library: Library, number: int, rank: int, ranks: int) -> None:
        self._address, self._player, self._rank = library.address("exchange"), Player(library), rank
        self._file = shared_file(number).open("r+b")
        memory = torch.frombuffer(mmap.mmap(self._file.fileno(), _size(ranks)), dtype=torch.uint8)
        self._members = memory[: ranks * _GAP].view(ranks, _GAP)
        self._slots = memory[ranks * _GAP :].view(torch.float32).view(ranks, 2, _SLOT)
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)

    def summing(self, x: Tensor, pauses: Tensor | None = None) -> Operation:
        """In place, of float32 or int32. It notes in `pauses` when it ran, and raises RankLost if a rank is gone."""
        assert x.dtype in (torch.float32, torch.int32)
        place = x.dtype == torch.int32, self._rank, self._file.fileno()
        return Operation(self._player, self._address, (x.view(-1), self._slots, self._members, pauses, *place))

    def close(self) -> None:
        self._file.close()

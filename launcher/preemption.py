"""A warning that the job's time is running out: a task stops at its next clean point, and Slurm runs it again.

Until `listen` is called the warning kills the process, so this module imports next to nothing.
"""

import os
import signal
from contextlib import suppress
from pathlib import Path

_WARNINGS = signal.SIGUSR1, signal.SIGUSR2  # submitit asks Slurm for the second

_requested = False


class Preempted(Exception):
    """Raised at a point from which the same command can carry on."""


def listen() -> None:
    """Blocks the signals, so that `requested` can poll for them. Slurm signals our children too, which inherit this."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _WARNINGS)
    for number in _WARNINGS:
        signal.signal(number, request)  # for a thread that was started before the block
    # A torchrun that was started with the same block holds the warning that came before this process did.
    if "TORCHELASTIC_RUN_ID" in os.environ and _is_pending_in(os.getppid()):
        request()


def _is_pending_in(pid: int) -> bool:
    with suppress(OSError, IndexError):
        pending = int(Path(f"/proc/{pid}/status").read_bytes().split(b"ShdPnd:")[1].split()[0], 16)
        return any(pending >> (number - 1) & 1 for number in _WARNINGS)
    return False


def request(*_: object) -> None:
    global _requested
    _requested = True


def requested() -> bool:
    if signal.sigtimedwait(_WARNINGS, 0):
        request()
    return _requested


def check() -> None:
    """Raises `Preempted` if a warning has come. Call it where all finished work is on disk."""
    global _requested
    if requested():
        _requested = False
        raise Preempted

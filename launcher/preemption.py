"""A warning that the job's time is running out: a task stops at its next clean point, and Slurm runs it again."""

import logging
import os
import signal
import subprocess

from parallel.starting.place import slurm_job

log = logging.getLogger(__name__)

_requested = False


class Preempted(Exception):
    """Raised at a point from which the same command can carry on."""


def listen() -> None:
    global _requested
    _requested = False
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # submitit asks Slurm for the second
        signal.signal(number, request)


def request(*_: object) -> None:
    global _requested
    _requested = True


def requested() -> bool:
    return _requested


def check() -> None:
    """Call wherever all that is finished is on disk."""
    if _requested:
        raise Preempted


def requeue() -> int:
    """Gives the exit status."""
    if (job := slurm_job()) is None:
        log.warning("Stopped by a pre-emption signal. The same command carries on from here.")
        return os.EX_TEMPFAIL
    log.warning("Stopped by a pre-emption signal. Requeueing job %s, which will carry on from here.", job)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm answers with one
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=60, stdout=subprocess.DEVNULL)
    except (OSError, subprocess.SubprocessError) as error:
        log.error("Requeueing failed: %s Submit the same command again.", error)
    return os.EX_TEMPFAIL

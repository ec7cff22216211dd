"""How signals reach the command line's rank 0, and end its job."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from parallel.place import slurm_job
from parallel.watchdog.guard import Guard

log = logging.getLogger(__name__)

_STUCK_S = 2


def _unwind(number: int, _: object) -> None:
    """Exits by an exception, so that the other ranks are stopped and half-written files are removed."""
    sys.exit(128 + number)


@contextmanager
def handling_signals() -> Iterator[None]:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _unwind)
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=_free_main_thread, args=(reader,), daemon=True).start()
    before = signal.set_wakeup_fd(writer.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        writer.close()


def _free_main_thread(signals: socket.socket) -> None:
    """Ends the run from this thread if the main one, which alone runs handlers, is stuck waiting for other ranks."""

    def ends_the_run(number: int) -> bool:  # a task that drains has its own handler
        return signal.getsignal(number) in (_unwind, signal.default_int_handler)

    with signals:
        while data := signals.recv(1):
            if ends_the_run(number := data[0]):
                time.sleep(_STUCK_S)
                if ends_the_run(number) and Guard.current is not None:
                    Guard.current.interrupt(128 + number)


@contextmanager
def on_signal(number: signal.Signals, action: Callable[[], None]) -> Iterator[None]:
    """`action` should only set a flag: a step that is cut short leaves the ranks out of step."""
    before = signal.signal(number, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(number, before)


@contextmanager
def held_interrupt() -> Iterator[Callable[[], bool]]:
    """Defers Ctrl-C, and yields a function that says whether it was pressed. A second one interrupts at once."""
    pressed = False

    def press() -> None:
        nonlocal pressed
        if pressed:
            raise KeyboardInterrupt
        pressed = True

    with on_signal(signal.SIGINT, press):
        yield lambda: pressed


def requeue() -> int:
    """After pre-emption, asks Slurm to run the job again. Returns the exit status."""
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

"""What every sentry does: watch its own rank, and see to it that the rank ends with the job.

A job ends with one verdict: ["fault", status, message], or ["end", status] when rank 0 says so.
"""

import os
import selectors
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from parallel.watchdog.wire import Line, Meeting

TICK_S = 0.5
FROZEN_S = 10  # stopped for so long, a rank is frozen
SILENT_S = 15  # unheard for so long, a host is cut off
KILL_S = 12  # after a fault, for a rank that has not ended by itself
# Ctrl-Z and its kin go to the rank's whole process group. Here they are blocked, and stay pending until `fg`.
SUSPENDING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


@dataclass
class Orders:
    """What a rank tells its sentry when it starts it."""

    rank: int
    size: int
    host: str
    pid: int
    versions: dict[str, str]
    patience_s: float  # for the next rank to arrive
    may_kill: bool
    attached: bool  # rank 0 started the others, and they do not stop when its process group is suspended


def name(rank: int, host: str) -> str:
    return f"Rank {rank} on {host}"


def tell_user(message: str) -> None:
    with suppress(OSError):
        os.write(2, f"ggufrun: error: {message}\n".encode(errors="replace"))


class Sentry:
    def __init__(self, meeting: Meeting, orders: Orders) -> None:
        self.meeting, self.orders = meeting, orders
        self.now = 0.0  # counts only the time in which this process ran, so that a suspended job loses nobody
        self.verdict: list[Any] | None = None
        self.verdict_at = self._running_at = 0.0
        self.rank_is_here, self.dismissed = True, False
        self.own = Line(socket.socket(fileno=sys.stdin.fileno()))
        self.selector = selectors.DefaultSelector()
        self.selector.register(self.own, selectors.EVENT_READ)

    def run(self) -> None:
        last, next_tick = time.monotonic(), 0.0
        while not self.dismissed and (self.rank_is_here or (self.lingers() and self.now < self.verdict_at + KILL_S)):
            ready = self.selector.select(max(0, next_tick - self.now))
            before, last = last, time.monotonic()
            self.now += min(last - before, 2 * TICK_S)
            for key, _ in ready:
                if key.fileobj is self.own:
                    self._hear_rank()
                else:
                    self.hear(key.fileobj)
            if self.now >= next_tick:
                next_tick = self.now + TICK_S
                self._look_at_rank()
                self.tick()

    def _hear_rank(self) -> None:
        for verb, *arguments in self.own.read():
            if verb == "bye":
                self.dismissed = True
            elif verb in ("fault", "end"):
                self.conclude([verb, *arguments])
            else:
                self.obey(verb, *arguments)
        if not self.own.open and not self.dismissed:
            self._lose_rank()

    def _look_at_rank(self) -> None:
        if not self.rank_is_here:
            return
        try:
            # A child that the rank has forked can keep its line open.
            alive = os.getppid() == self.orders.pid
            stopped = alive and psutil.Process(self.orders.pid).status() == psutil.STATUS_STOPPED
        except psutil.NoSuchProcess:
            alive = stopped = False
        if not stopped or SUSPENDING & signal.sigpending():
            self._running_at = self.now
        frozen = self.now - self._running_at > (2 * TICK_S if self.verdict else FROZEN_S)
        if frozen:
            self.blame_rank(f"is frozen: its process has been stopped for {FROZEN_S} seconds.")
        late = self.verdict is not None and self.verdict[0] == "fault" and self.now > self.verdict_at + KILL_S
        if not alive:
            self._lose_rank()
        elif (frozen or late) and self.orders.may_kill:
            self._lose_rank()
            with suppress(ProcessLookupError):
                os.kill(self.orders.pid, signal.SIGKILL)

    def _lose_rank(self) -> None:
        if self.rank_is_here:
            self.rank_is_here = False
            self.selector.unregister(self.own)
            self.blame_rank("was killed or has crashed. If its host ran out of memory, dmesg or sacct will say so.")
            self.speak_for_rank()

    def blame_rank(self, what: str) -> None:
        self.conclude(["fault", 1, f"{name(self.orders.rank, self.orders.host)} {what}"])

    def conclude(self, verdict: list[Any]) -> None:
        if self.verdict is None:
            self.verdict, self.verdict_at = verdict, self.now
            self.own.send(*verdict)
            self.spread(verdict)

    def add(self, connection: socket.socket) -> Line:
        connection.settimeout(TICK_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.selector.register(line := Line(connection, self.now), selectors.EVENT_READ)
        return line

    def drop(self, line: Line) -> None:
        self.selector.unregister(line)
        line.socket.close()

    def speak_for_rank(self) -> None:
        """Tells the user the verdict if need be, because the rank has gone without doing so."""

    def lingers(self) -> bool:
        """Whether some other sentry has yet to be reached with the verdict."""
        raise NotImplementedError

    def hear(self, source: Any) -> None:
        """Handles a socket that is ready to read, other than the one to its own rank."""
        raise NotImplementedError

    def obey(self, verb: str, value: Any) -> None:
        """Handles a request of its own rank."""
        raise NotImplementedError

    def tick(self) -> None:
        raise NotImplementedError

    def spread(self, verdict: list[Any]) -> None:
        """Sends the verdict on to the other sentries."""
        raise NotImplementedError

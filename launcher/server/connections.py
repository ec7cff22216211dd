"""Closes connections that send no request, so that they cannot use up the process's file descriptors."""

import asyncio
import resource
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

FIRST_REQUEST_S = 10
ACCEPTED_AT_ONCE = 32  # a few such batches are open before the first is counted
_WANTED_FILES = 1 << 16
_OTHER_FILES = 256  # those batches, the model, the other ranks and our child processes


def most_connections() -> int:
    """How many connections may be open. It first raises the process's limit on open files, as far as it may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_FILES)), hard))
    files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _WANTED_FILES)
    return max(files - _OTHER_FILES, files // 4)


def guarded_protocol(most: int) -> type[H11Protocol]:
    """uvicorn by itself times only the silence after a response, and any byte stops that clock."""
    idle: dict[H11Protocol, asyncio.TimerHandle] = {}  # the longest idle first; some may have begun a request since

    class Guarded(H11Protocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._expect_request(FIRST_REQUEST_S)
            while len(self.connections) > most and idle:
                oldest = next(iter(idle))
                assert isinstance(oldest, Guarded)
                oldest._close_if_idle()

        def on_response_complete(self) -> None:
            self._expect_request(self.timeout_keep_alive)
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._forget()
            super().connection_lost(exc)

        def _expect_request(self, seconds: float) -> None:
            self._forget()
            if not self.transport.is_closing():
                idle[self] = self.loop.call_later(seconds, self._close_if_idle)

        def _forget(self) -> None:
            if timer := idle.pop(self, None):
                timer.cancel()

        def _close_if_idle(self) -> None:
            self._forget()
            if self.cycle is None or self.cycle.response_complete:
                self.connections.discard(self)
                self.transport.close()

    return Guarded

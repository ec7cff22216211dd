"""Rank 0's handle on torchrun's agent, which starts the local workers. No torch, so that it can come first."""

import json
import os
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar

import psutil

from parallel.watchdog.guard import FOR_RANK_0, start_helper
from parallel.watchdog.wire import Meeting

END_S = 4


class Agent:
    """It imports torch, and then waits for `launch`."""

    _ahead: ClassVar["Agent | None"] = None

    def __init__(self) -> None:
        self.meeting, self._launched = Meeting(secrets.token_hex(16)), False
        # In its own session, so that Ctrl-Z stops only rank 0, and the others wait for it as they do when it is idle.
        options: dict[str, Any] = {"stdin": subprocess.PIPE, "bufsize": 0, "start_new_session": True}
        arguments = "parallel.launch.local_ranks", "agent", str(os.getpid())
        self.process = start_helper(
            *arguments, blocked=FOR_RANK_0, env={"GGUFRUN_MEETING": self.meeting.token}, **options
        )

    @classmethod
    @contextmanager
    def ahead(cls) -> Iterator[None]:
        """Start one for `take`, so that it imports torch while rank 0 does. A mistake still starts no rank."""
        cls._ahead = cls()
        try:
            yield
        finally:
            if cls._ahead is not None:
                cls.take().end()

    @classmethod
    def take(cls) -> "Agent":
        agent, cls._ahead = cls._ahead or cls(), None
        return agent

    def launch(self, workers: int, folder: str) -> None:
        assert self.process.stdin is not None
        self._launched = True
        with suppress(BrokenPipeError):  # the watchdog tells of an agent that is lost
            self.process.stdin.write(json.dumps([workers, folder]).encode() + b"\n")

    def end(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=END_S if self._launched else 0)  # which closes its input
        if self.process.poll() is None:
            parent = psutil.Process(self.process.pid)
            for process in (*parent.children(recursive=True), parent):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

"""The watchdog's connections: lines of JSON, of which an empty one is a heartbeat."""

import hashlib
import json
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_LONGEST_LINE = 1 << 20
_PORTS = range(20000, 29000)  # below torchrun's defaults, and those that the kernel hands out


@dataclass(frozen=True)
class Meeting:
    """Where the ranks of one job find each other."""

    token: str  # the same on all of them, and on no other job's
    master: str | None = None  # rank 0's host, or None if they share one

    @property
    def greeting(self) -> list[str]:
        return ["ggufrun", hashlib.sha256(self.token.encode()).hexdigest()]

    @property
    def ports(self) -> list[int]:
        """The hub takes the first that is free, and is known by its greeting."""
        return [_PORTS[int(self.greeting[1][at : at + 8], 16) % len(_PORTS)] for at in range(0, 48, 8)]

    def listen(self, port: int) -> socket.socket:
        if self.master is None:
            return socket.create_server(("127.0.0.1", port), backlog=1024)
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(("", port), family=family, backlog=1024, dualstack_ipv6=both)


class Line:
    def __init__(self, connection: socket.socket, now: float = 0) -> None:
        self.socket, self.heard, self.open, self._rest = connection, now, True, b""

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, *message: Any) -> None:
        with suppress(OSError):  # reading will show it, after whatever the other side said last
            self.socket.sendall((json.dumps(message).encode() if message else b"") + b"\n")

    def read(self) -> Iterator[list[Any]]:
        """The messages that one read completes. Anything else closes the line."""
        try:
            data = self.socket.recv(1 << 16)
            *lines, self._rest = (self._rest + data).split(b"\n")
            messages = [json.loads(line) for line in lines if line]
        except (OSError, ValueError, RecursionError):
            data, messages = b"", []
        well_formed = all(isinstance(message, list) and message for message in messages)
        self.open = bool(data) and well_formed and len(self._rest) < _LONGEST_LINE
        return iter(messages if well_formed else [])


def address(name: tuple[Any, ...]) -> str:
    """The IP address in a socket's name, with a mapped IPv4 address as plain IPv4."""
    return str(name[0]).removeprefix("::ffff:")

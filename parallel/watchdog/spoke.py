"""The sentry of any rank but 0."""

import ipaddress
import socket
from contextlib import suppress
from itertools import cycle
from typing import Any

from parallel.watchdog.sentry import SILENT_S, Orders, Sentry, name, tell_user
from parallel.watchdog.wire import Line, Meeting, address

_CONNECT_S = 2


class Spoke(Sentry):
    def __init__(self, meeting: Meeting, orders: Orders) -> None:
        super().__init__(meeting, orders)
        self._line: Line | None = None
        self._greeted, self._ports = False, cycle(meeting.ports)
        self._master = meeting.master or "127.0.0.1"
        self._hosts = [meeting.master or orders.host]
        self._speaks = orders.rank == 1  # for all, if the hub is lost

    def run(self) -> None:
        super().run()
        if not self._greeted and self.verdict is not None and not self.orders.attached:
            tell_user(self.verdict[2])

    def lingers(self) -> bool:
        return not self._greeted and (not self.orders.attached or self.now < self.verdict_at + _CONNECT_S)

    def spread(self, verdict: list[Any]) -> None:
        if self._line is not None and self._greeted:
            self._line.send(*verdict)

    def obey(self, verb: str, value: Any) -> None:
        self.spread([verb, value])

    def hear(self, source: Any) -> None:
        source.heard = self.now
        for message in source.read():
            if not self._greeted and message != self.meeting.greeting:
                source.open = False  # another job's hub, or another program
                break
            if not self._greeted:
                self._greeted = True
                source.send("hello", self.meeting.token, self.orders.rank, self.orders.host, self.orders.versions)
                if self.verdict is not None:
                    self.spread(self.verdict)
            elif message[0] == "roll":
                self._answer_roll(source, *message[1:])
            elif message[0] == "meet":
                self.own.send(*message, self._master)
            else:
                self.conclude(message)
        if not source.open:
            self._lose_hub("is gone: it was killed, or its host is down.")

    def _answer_roll(self, line: Line, rank: int, hosts: list[str], outside: str) -> None:
        self.orders.rank, self._hosts = rank, hosts
        self._speaks = rank == next((other for other, host in enumerate(hosts) if host != hosts[0]), 1)
        ours = address(line.socket.getsockname())
        self.own.send("roll", rank, hosts, outside if ipaddress.ip_address(ours).is_loopback else ours)

    def tick(self) -> None:
        if not self._greeted:
            self._seek()
        elif self._line is not None:
            self._line.send()
            if self.now - self._line.heard > SILENT_S and not self.orders.attached:
                self._lose_hub(f"has not answered {self.orders.host} for {SILENT_S} seconds: one of them is cut off.")

    def _seek(self) -> None:
        if self._line is not None and self.now - self._line.heard > _CONNECT_S:
            self._lose_hub("")
        if self._line is None:
            self._knock()
        if self.now > self.orders.patience_s:
            told = f"did not answer within {self.orders.patience_s} seconds. Check that it starts, and that "
            told += f"{self.orders.host} may reach its ports {self.meeting.ports}."
            self.conclude(["fault", 1, f"{name(0, self._hosts[0])} {told}"])

    def _knock(self) -> None:
        for _ in self.meeting.ports:
            with suppress(OSError):
                try:
                    connection = socket.create_connection((self._master, next(self._ports)), _CONNECT_S)
                except TimeoutError:
                    self.now += _CONNECT_S - 1  # the loop counts only a second of it
                    return
                self._line = self.add(connection)
                return

    def _lose_hub(self, what: str) -> None:
        assert self._line is not None
        self.drop(self._line)
        self._line = None
        if self._greeted and self.verdict is None:
            message = f"{name(0, self._hosts[0])} {what}"
            if self._speaks and not self.orders.attached:  # there, rank 0 says it, or was killed with its whole job
                tell_user(message)
            self.conclude(["fault", 1, message])

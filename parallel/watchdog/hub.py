"""Rank 0's sentry. The others report to it, so it also numbers the ranks and tells them where to meet."""

import ipaddress
import selectors
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from parallel.watchdog.sentry import SILENT_S, Orders, Sentry, name, tell_user
from parallel.watchdog.wire import Line, Meeting, address


@dataclass
class _Member:
    rank: int
    host: str
    versions: dict[str, str]
    line: Line
    ready: bool = False


class Hub(Sentry):
    def __init__(self, meeting: Meeting, orders: Orders) -> None:
        super().__init__(meeting, orders)
        self._members = {self.own: _Member(0, orders.host, orders.versions, self.own)}
        self._lines: list[Line] = []  # with those that have not said who they are
        self._arrival_at, self._store_port = 0.0, 0
        self._door: socket.socket | None = None
        for port in meeting.ports:
            with suppress(OSError):
                self._door = meeting.listen(port)
                self._door.setblocking(False)
                self.selector.register(self._door, selectors.EVENT_READ)
                return
        self.blame_rank(f"can listen on none of the ports {meeting.ports}. Start the job again.")

    def lingers(self) -> bool:
        return self._door is not None and not self.orders.attached

    def speak_for_rank(self) -> None:
        if self.verdict is not None and self.verdict[0] == "fault":
            tell_user(self.verdict[2])

    def spread(self, verdict: list[Any]) -> None:
        for line in self._members.keys() - {self.own}:
            line.send(*verdict)

    def obey(self, verb: str, value: Any) -> None:
        if verb == "patience":
            self.orders.patience_s, self._arrival_at = value, self.now
        else:
            self._store_port = value
            self._ready(self._members[self.own])

    def hear(self, source: Any) -> None:
        if not isinstance(source, Line):
            with suppress(OSError):
                self._lines.append(self.add(source.accept()[0]))
                self._lines[-1].send(*self.meeting.greeting)
            return
        source.heard = self.now
        for verb, *arguments in source.read():
            if source not in self._members:
                if verb == "hello" and len(arguments) == 4 and arguments[0] == self.meeting.token:
                    self._admit(_Member(arguments[1], arguments[2], arguments[3], source))
            elif verb == "ready":
                self._ready(self._members[source])
            elif verb == "fault":
                self.conclude([verb, *arguments])
        if not source.open:
            self._lose(source, "is gone: it was killed, or its host is down.")

    def tick(self) -> None:
        for line in list(self._lines):
            line.send()
            if self.now - line.heard > SILENT_S:
                self._lose(line, f"is cut off or frozen: it has not answered for {SILENT_S} seconds.")
        if self._door is not None and self.now - self._arrival_at > self.orders.patience_s:
            absent = sorted(set(range(self.orders.size)) - {member.rank for member in self._members.values()})
            host = self.orders.host if self.meeting.master is None else "an unknown host"
            others = f", nor did {len(absent) - 1} more" if absent[1:] else ""
            told = f"did not join the job{others}: it has ended, is frozen, or was never started."
            self.conclude(["fault", 1, f"{name(absent[0], host)} {told}"])

    def _lose(self, line: Line, what: str) -> None:
        if member := self._members.get(line):
            self.conclude(["fault", 1, f"{name(member.rank, member.host)} {what}"])
        self._lines.remove(line)
        self.drop(line)

    def _admit(self, member: _Member) -> None:
        if self._door is None:
            return
        if self.verdict is not None:
            member.line.send(*self.verdict)
        taken = member.rank in {other.rank for other in self._members.values()}
        self._members[member.line], self._arrival_at = member, self.now
        if taken:
            self.conclude(["fault", 2, f"{name(member.rank, member.host)} is the second of that number. Start one."])
        if len(self._members) == self.orders.size:
            self.selector.unregister(self._door)
            self._door.close()
            self._door = None
            self._call_roll()

    def _call_roll(self) -> None:
        """Ranks are numbered host by host, so that neighbours, which share a stage, share a host."""
        members = sorted(self._members.values(), key=lambda member: member.rank)
        order = list(dict.fromkeys(member.host for member in members))
        members.sort(key=lambda member: order.index(member.host))
        for rank, member in enumerate(members):
            member.rank = rank
            for package, ours in self.orders.versions.items():
                if (theirs := member.versions.get(package)) != ours:
                    told = f"has {package} {theirs}, and rank 0 has {ours}. Install the same on every host."
                    self.conclude(["fault", 2, f"{name(rank, member.host)} {told}"])
        if self.verdict is not None:
            return
        # The ranks of this host may have come by loopback. Others reach them as they reached the hub.
        outside = "127.0.0.1"
        for member in members[1:]:
            if not ipaddress.ip_address(ours := address(member.line.socket.getsockname())).is_loopback:
                outside = ours
        hosts = [member.host for member in members]
        for member in members:
            member.line.send("roll", member.rank, hosts, outside)

    def _ready(self, member: _Member) -> None:
        member.ready = True
        if sum(member.ready for member in self._members.values()) == self.orders.size:
            for line in self._members:
                line.send("meet", self._store_port)

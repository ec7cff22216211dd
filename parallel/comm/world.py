"""The ranks of a job, and the control messages between them: JSON or arrays over gloo or a pipe, never pickle."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from models.errors import RankLost, UserError
from parallel.comm import nccl
from parallel.comm.calls import Call, Result, plain, remote
from parallel.comm.network import choose_interface
from parallel.comm.pipes import Pipes, Route
from parallel.machine.cores import allowed_cpus, polite_threads
from parallel.place import Place
from parallel.watchdog.guard import Guard
from parallel.watchdog.sentry import name

# An idle rank waits for its next message for as long as it takes. The watchdog notices a rank that is lost.
PATIENCE = timedelta(days=20)
_FRAME = 16384  # bytes. Most messages fit in one, and so need no round for their length.


@contextmanager
def talking_to(peer: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "NCCL" in str(error):  # as often about shared memory or the network as about a peer
            cause = " ".join(str(error).split())
            raise UserError(f"Talking to {peer} failed: {cause} {nccl.REMEDIES}") from error
        if "gloo" not in str(error).lower() and not isinstance(error, dist.DistError):
            raise
        raise RankLost(f"Lost contact with {peer}, which has ended or cannot be reached.") from error


class World:
    def __init__(self, place: Place, guard: Guard | None = None) -> None:
        """A single rank has no `guard`."""
        self.place, self._guard = place, guard
        self._cut_short = False
        self._pipes = Pipes()

    @classmethod
    def join(cls, guard: Guard, folder: str | None = None) -> "World":
        """Ranks with a `folder` of their own meet in it, which spares them the TCP store's look-ups of host names."""
        guard.arrived()
        place, meeting = guard.place, guard.meeting
        choose_interface(meeting.master is None, guard.address)
        # Our own socket, because a store that binds one listens on every interface.
        door = meeting.listen(0) if place.rank == 0 and folder is None else None
        port, host = guard.meet(door.getsockname()[1] if door else 0)
        with guard.waiting(), talking_to("another rank"), polite_threads():
            options: dict[str, Any] = {"is_master": True, "master_listen_fd": door.detach()} if door else {}
            if folder is None:
                store: dist.Store = dist.TCPStore(host, port, timeout=PATIENCE, wait_for_workers=False, **options)
            else:
                store = dist.FileStore(f"{folder}/ranks", -1)
            dist.init_process_group("gloo", rank=place.rank, world_size=place.size, store=store, timeout=PATIENCE)
            place = replace(place, among_sharers=_among_sharers(place, store))
        world = cls(place, guard)
        guard.disconnect = world._disconnect
        return world

    def _disconnect(self) -> None:
        self._pipes.close()
        dist.destroy_process_group()

    @remote
    def open_pipes(self, routes: list[Route]) -> None:
        """For the routes that carry many messages. They stay open for later models."""
        if self.other_ranks:
            with talking_to("another rank"):
                self._pipes.open(routes, self.place.rank, self.place.hosts, _everyone())

    @property
    def other_ranks(self) -> range:
        return range(1, self.place.size)

    @property
    def in_step(self) -> bool:
        """Whether the ranks are all there, and agree on what comes next."""
        return not self._cut_short and (self._guard is None or self._guard.status is None)

    def name(self, rank: int) -> str:
        return name(rank, self.place.hosts[rank])

    @contextmanager
    def exchange(self) -> Iterator[None]:
        """On rank 0. If one is cut short, all that is left is to end the ranks."""
        if self._guard is None:
            yield
            return
        with self._guard.waiting():
            if self._cut_short:
                raise UserError("This engine was interrupted in the middle of a step. Close it and make a new one.")
            self._cut_short = True
            try:
                yield
            except UserError as error:
                raise UserError(f"{self.name(0)}: {error}") from error
            self._cut_short = False

    def ask(self, call: Call[Result], own: Callable[[], Result]) -> list[Result]:
        """The other ranks run `call` while this one runs `own`. Gives each rank's result, or raises the first error."""
        if self._guard is None:
            return [own()]
        with self.exchange():
            self.send([call.name, call.arguments, True], self.other_ranks)
            replies = [self._attempt(own), *map(self.receive, self.other_ranks)]
            if errors := [f"{self.name(n)}: {reply['error']}" for n, reply in enumerate(replies) if "error" in reply]:
                self.answered()
                self.tell(Call.of(World.answered), self.other_ranks)
        if errors:
            raise UserError(errors[0])
        return [replies[0]["value"], *(call.result_from(reply["value"]) for reply in replies[1:])]

    def tell(self, call: Call[None], ranks: Iterable[int]) -> None:
        """It does not wait for them to run it."""
        self.send([call.name, call.arguments, False], ranks)

    def obey(self, receiver_of: Callable[[type], object]) -> None:
        """On another rank: run rank 0's next call."""
        name, arguments, wants_reply = self.receive(0)
        call = Call.received(name, arguments)
        action = partial(call.on, self if call.owner is World else receiver_of(call.owner))
        if wants_reply:
            self.send(self._attempt(action), [0])
        else:
            action()

    @remote
    def answered(self) -> None:
        """All ranks came back from a call in which some failed, so the job can go on."""
        assert self._guard is not None
        self._guard.answered()

    def _attempt(self, action: Callable[[], Any]) -> dict[str, Any]:
        assert self._guard is not None
        try:
            return {"value": action()}
        except UserError as error:
            self._guard.fail_unless_answered(str(error))
            return {"error": str(error)}

    def send(self, message: Any, peers: Iterable[int]) -> None:
        wait(self.post_bytes(json.dumps(message, separators=(",", ":"), default=plain).encode(), peers))

    def receive(self, peer: int) -> Any:
        return json.loads(self.receive_bytes(peer))

    def post_bytes(self, body: bytes, peers: Iterable[int]) -> list[dist.Work]:
        """Start sending. The result must be kept until it has been waited for."""
        if not (peers := [peer for peer in peers if not self._pipes.send(peer, body)]):
            return []
        data = bytearray(max(_FRAME, 8 + len(body)))
        data[:8], data[8 : 8 + len(body)] = len(body).to_bytes(8, "little"), body
        whole = torch.frombuffer(data, dtype=torch.uint8)
        frames = [whole[:_FRAME], whole[_FRAME:]] if len(data) > _FRAME else [whole]
        works: list[Any] = []
        for peer in peers:
            with talking_to(f"rank {peer}"):
                works += [_everyone().send([frame], peer, 0) for frame in frames]
        return works

    def receive_bytes(self, peer: int) -> bytes:
        def frame(size: int) -> bytes:
            data = np.empty(size, np.uint8)
            with talking_to(f"rank {peer}"):
                _everyone().recv([torch.from_numpy(data)], peer, 0).wait()
            return data.tobytes()

        if (body := self._pipes.receive(peer)) is not None:
            return bytes(body)
        data = frame(_FRAME)
        end = 8 + int.from_bytes(data[:8], "little")
        return data[8:end] + (frame(end - _FRAME) if end > _FRAME else b"")


class Outbox:
    """Keeps the sends of the latest steps alive, and waits for older ones."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._sending: deque[list[dist.Work]] = deque()

    def keep(self, works: list[dist.Work]) -> None:
        self._sending.append(works)
        if len(self._sending) > self._steps:
            wait(self._sending.popleft())

    def flush(self) -> None:
        while self._sending:
            wait(self._sending.popleft())


def _everyone() -> Any:
    """The default group. Its own methods take half the time of `dist.isend` and `dist.recv`."""
    if dist.group.WORLD is None:
        raise RankLost("The other ranks have been ended.")
    return dist.group.WORLD


def _among_sharers(place: Place, store: dist.Store) -> tuple[int, int]:
    """srun or numactl may have given the ranks cores of their own already."""
    store.set(f"cpus/{place.rank}", own := str(allowed_cpus()))
    neighbours = [rank for rank, host in enumerate(place.hosts) if host == place.hosts[place.rank]]
    sharers = [rank for rank in neighbours if store.get(f"cpus/{rank}").decode() == own]
    return sharers.index(place.rank), len(sharers)


def wait(works: Iterable[dist.Work]) -> None:
    with talking_to("another rank"):
        for work in works:
            work.wait()

"""The ranks of a job, and the control messages between them: JSON over gloo, never pickle."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from models.errors import RankLost, UserError
from parallel.place import Place

# An idle rank waits for its next message for as long as it takes. A rank that exits is noticed at once.
PATIENCE = timedelta(days=20)
_FRAME = 4096  # bytes. Most messages fit in one, and so need no round for their length.


@contextmanager
def talking_to(peer: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "NCCL" in str(error):  # as often about shared memory or the network as about a peer
            cause = " ".join(str(error).split())
            raise UserError(f"Talking to {peer} failed: {cause} Set NCCL_DEBUG=WARN to learn more.") from error
        if "gloo" not in str(error).lower() and not isinstance(error, dist.DistError):
            raise
        raise RankLost(f"Lost contact with {peer}, which has ended or cannot be reached.") from error


@dataclass
class World:
    place: Place
    # False while ranks may be in the middle of an exchange, when an orderly goodbye would never be answered.
    in_step: bool = True
    exchanging: bool = False

    @classmethod
    def join(cls, place: Place, store: dist.Store | None = None) -> "World":
        """Without a `store`, ranks meet where torchrun's variables say."""
        if place.size > 1:
            if place.local_size == place.size:
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
            dist.init_process_group("gloo", rank=place.rank, world_size=place.size, store=store, timeout=PATIENCE)
        return cls(place)

    def leave(self) -> None:
        if self.place.size > 1:
            dist.destroy_process_group()

    @property
    def followers(self) -> range:
        return range(1, self.place.size)

    @contextmanager
    def exchange(self) -> Iterator[None]:
        """If one is cut short, ranks no longer agree on what comes next, and all that is left is to end them."""
        if not self.in_step:
            raise UserError("This engine was interrupted in the middle of a step. Close it and make a new one.")
        self.in_step, self.exchanging = not self.followers, True
        try:
            yield
            self.in_step = True
        finally:
            self.exchanging = False

    def post(self, message: Any, peers: Iterable[int]) -> list[dist.Work]:
        """Start sending. The result must be kept until it has been waited for."""
        if not (peers := list(peers)):
            return []
        body = json.dumps(message, separators=(",", ":")).encode()
        data = bytearray((len(body).to_bytes(8, "little") + body).ljust(_FRAME))
        whole = torch.frombuffer(data, dtype=torch.uint8)
        frames = [whole[:_FRAME], whole[_FRAME:]] if len(whole) > _FRAME else [whole]
        works: list[Any] = []
        for peer in peers:
            with talking_to(f"rank {peer}"):
                works += [dist.isend(frame, peer) for frame in frames]
        return works

    def send(self, message: Any, peers: Iterable[int]) -> None:
        wait(self.post(message, peers))

    def receive(self, peer: int) -> Any:
        def frame(size: int) -> bytes:
            data = np.empty(size, np.uint8)
            with talking_to(f"rank {peer}"):
                dist.recv(torch.from_numpy(data), peer)
            return data.tobytes()

        data = frame(_FRAME)
        end = 8 + int.from_bytes(data[:8], "little")
        return json.loads(data[8:end] + (frame(end - _FRAME) if end > _FRAME else b""))


def wait(works: Iterable[dist.Work]) -> None:
    with talking_to("another rank"):
        for work in works:
            work.wait()

"""What it costs this machine to send a control message to one more rank, measured between two real processes."""

import multiprocessing
import tempfile
import time
from typing import NamedTuple

import torch.distributed as dist

from parallel.starting.network import choose_interface
from parallel.starting.place import Place
from parallel.world import _FRAME as FRAME
from parallel.world import World

_SIZES = FRAME // 2, 2 * FRAME, 16 * FRAME  # bytes: one frame, two, and two with much to copy
_ROUNDS = 50


class Sends(NamedTuple):
    """CPU seconds of the thread that sends, for each of `_SIZES`."""

    small: float = 0
    medium: float = 0
    large: float = 0

    def seconds(self, size: int) -> float:
        if size < FRAME:
            return self.small
        return self.medium + max(0, self.large - self.medium) * (size - _SIZES[1]) / (_SIZES[2] - _SIZES[1])


def measure() -> Sends:
    with tempfile.TemporaryDirectory() as folder:
        peer = multiprocessing.get_context("fork").Process(target=_listen, args=(folder,), daemon=True)
        peer.start()
        world, seconds = _join(0, folder), []
        for size in _SIZES:
            rounds = []
            for _ in range(_ROUNDS):
                time.sleep(0.005)  # a follower is waiting already when its step comes
                start = time.thread_time()
                world.send("x" * size, [1])
                rounds.append(time.thread_time() - start)
            seconds.append(sorted(rounds)[_ROUNDS // 2])
        world.send(None, [1])
        peer.join()
        dist.destroy_process_group()
    return Sends(*seconds)


def _join(rank: int, folder: str) -> World:
    choose_interface(True, None)
    dist.init_process_group("gloo", rank=rank, world_size=2, store=dist.FileStore(f"{folder}/ranks", -1))
    return World(Place())


def _listen(folder: str) -> None:
    world = _join(1, folder)
    while world.receive(0) is not None:
        pass

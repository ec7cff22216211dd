"""Gets rank 0 its world: the one that the user's torchrun started, or local followers started for the occasion."""

import atexit
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

from models.errors import RankLost, UserError
from parallel.follower import Follower
from parallel.place import Place, given_place
from parallel.world import World

MOST_LOCAL_RANKS = 128
_GRACE_S = 3
_ROOT = Path(__file__).resolve().parent.parent


def follow_unless_first() -> None:
    """Under the user's torchrun, only rank 0 returns. The others serve it, and exit when it does."""
    if (place := given_place()) is not None and place.rank > 0:
        sys.exit(Follower(given_world()).serve())


def expected_place(ranks: int) -> Place:
    """Rank 0's place in the world that `open_world` will give, for a mapping that needs `ranks`."""
    if (place := given_place()) is not None:
        return place
    if ranks > MOST_LOCAL_RANKS:
        raise UserError(f"The mapping has {ranks} ranks, and at most {MOST_LOCAL_RANKS} start on one host. Lower it.")
    return Place(0, ranks, 0, ranks)


@contextmanager
def open_world(size: int) -> Iterator[World]:
    if given_place() is not None:
        yield given_world()
    elif size == 1:
        yield World(Place())
    else:
        with _local_world(size) as world:
            yield world


@cache
def given_world() -> World:
    """It lasts as long as the process, through any number of models."""
    world = World.join(given_place() or Place())
    if world.place.rank == 0:
        atexit.register(dismiss, world, 0)
    return world


def dismiss(world: World, status: int) -> None:
    """Have the followers exit with `status`. If ranks are out of step, they do so when this process ends."""
    if world.in_step:
        world.in_step = False
        with suppress(RankLost):
            world.send(["ending", None], world.followers)
            for follower in world.followers:
                world.receive(follower)
            world.send(["exit", status], world.followers)
            world.leave()


@contextmanager
def _local_world(size: int) -> Iterator[World]:
    """This process stays rank 0, so that it keeps the terminal and the exit status, or its caller's Python objects."""
    if dist.is_initialized():
        raise UserError("This process is already a rank of a torch.distributed job. Close the other engine first.")
    # Followers must import these very packages, and nothing from the working folder.
    paths = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": paths, "PYTHONSAFEPATH": "1"}
    with tempfile.TemporaryDirectory(prefix="ggufrun-") as folder:
        meeting = Path(folder, "ranks")  # a file and not a TCP store, which would listen on every interface
        store = dist.FileStore(str(meeting), -1)
        command = [sys.executable, "-m", "parallel.local_ranks", "agent", str(meeting), str(size - 1)]
        # Leaving the block closes the agent's input, which ends it. In its own session, Ctrl-C reaches only this rank.
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=env, start_new_session=True
        ) as agent:
            while store.add("arrived", 0) < size - 1:
                if agent.poll() is not None:
                    raise RankLost("The other ranks ended before they could join.")
                time.sleep(0.02)
            world = World.join(Place(0, size, 0, size), store)
            threading.Thread(target=_watch, args=(agent, world, folder), daemon=True).start()
            try:
                yield world
            finally:
                dismiss(world, 0)
                if dist.is_initialized():
                    world.leave()


def _watch(agent: subprocess.Popen[bytes], world: World, folder: str) -> None:
    """gloo notices a dead peer. NCCL may not, and a rank that waits for its card cannot even be interrupted."""
    agent.wait()
    while world.in_step or world.exchanging:
        time.sleep(_GRACE_S)
        if world.exchanging and torch.cuda.is_initialized():
            print("ggufrun: error: Another rank has ended, and this one's card would wait for it.", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            os._exit(1)


def finish(status: int) -> None:
    """Under the user's torchrun, end every rank with `status`, whether or not this one got as far as using them."""
    if status:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    dismiss(given_world(), status)

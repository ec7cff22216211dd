"""Gets rank 0 its world: the one that torchrun or srun started, or local followers started for the occasion."""

import atexit
import math
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache

import psutil
import torch.distributed as dist

from models.errors import UserError
from parallel.follower import follow
from parallel.starting.place import Place, given_place
from parallel.watchdog.given import SAME_HOST_S, given_guard
from parallel.watchdog.guard import FOR_RANK_0, Guard, start_helper
from parallel.watchdog.wire import Meeting
from parallel.world import World

MOST_LOCAL_RANKS = 128
_AGENT_S = 600  # to import torch, perhaps from a cold network disk
_AGENT_END_S = 4


def follow_unless_first() -> None:
    """Under the user's torchrun or srun, only rank 0 returns. The others serve it, and exit when it does."""
    if (place := given_place()) is not None and place.rank > 0:
        raise SystemExit(follow(given_guard(math.inf)))


def expected_place(ranks: int) -> Place:
    """Rank 0's place in the world that `open_world` will give, for a mapping that needs `ranks`."""
    if given_place() is not None:
        return given_world().place
    if ranks > MOST_LOCAL_RANKS:
        raise UserError(f"The mapping has {ranks} ranks, and at most {MOST_LOCAL_RANKS} start on one host. Lower it.")
    return Place(0, ranks, 0, ranks, (socket.gethostname(),) * ranks)


@contextmanager
def open_world(size: int) -> Iterator[World]:
    if given_place() is not None:
        yield given_world()
    elif size == 1:
        yield World(expected_place(1))
    else:
        with _local_world(size) as world:
            yield world


@cache
def given_world() -> World:
    """It lasts as long as the process, through any number of models."""
    place = given_place()
    assert place is not None
    if place.size == 1:
        return World(replace(place, hosts=(socket.gethostname(),)))
    # A user's script may reach its first engine much later on one rank than on another.
    guard = Guard.current or given_guard(math.inf)
    atexit.register(guard.finish, 0)
    return World.join(guard)


@contextmanager
def _local_world(size: int) -> Iterator[World]:
    """This process stays rank 0, so that it keeps the terminal and the exit status, or its caller's Python objects."""
    if dist.is_initialized():
        raise UserError("This process is already a rank of a torch.distributed job. Close the other engine first.")
    meeting = Meeting(secrets.token_hex(16))
    guard = Guard(Place(0, size, 0, size), meeting, _AGENT_S, {}, attached=True)
    # In its own session, so that Ctrl-Z stops only this rank, and the others wait for it as they do when it is idle.
    options = {"stdin": subprocess.PIPE, "start_new_session": True, "env": {"GGUFRUN_MEETING": meeting.token}}
    folder = tempfile.mkdtemp(prefix="ggufrun-")
    arguments = "agent", folder, str(size - 1), str(os.getpid())
    agent = start_helper("parallel.starting.local_ranks", *arguments, blocked=FOR_RANK_0, **options)
    try:
        told = f"{guard.name()} has lost torchrun's agent, process {agent.pid}: it was killed or is frozen."
        guard.watch(agent, lambda: guard.fail(1, told))
        _wait_for_followers(guard, agent)
        yield World.join(guard, folder)
    finally:
        guard.finish(0)
        _end(agent)
        shutil.rmtree(folder, ignore_errors=True)


def _wait_for_followers(guard: Guard, agent: subprocess.Popen[bytes]) -> None:
    patience_s = _AGENT_S
    while not guard.arrived(0.2):
        if agent.poll() is not None:
            limit_s = _AGENT_END_S
        else:
            limit_s = SAME_HOST_S if psutil.Process(agent.pid).children() else _AGENT_S
        if limit_s != patience_s:  # it rises again after a child that an import ran
            guard.set_patience(patience_s := limit_s)


def _end(agent: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        agent.communicate(timeout=_AGENT_END_S)  # which closes its input
    if agent.poll() is None:
        parent = psutil.Process(agent.pid)
        for process in (*parent.children(recursive=True), parent):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        agent.wait()

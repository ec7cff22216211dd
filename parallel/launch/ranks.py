"""Gets rank 0 its world: the one that torchrun or srun started, or local workers started for the occasion."""

import atexit
import math
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache

import psutil
import torch.distributed as dist

from models.errors import UserError
from parallel.comm.world import World
from parallel.launch.agent import END_S, Agent
from parallel.place import Place, given_place
from parallel.watchdog.given import SAME_HOST_S, given_guard
from parallel.watchdog.guard import Guard
from parallel.worker.process import run_worker

MOST_LOCAL_RANKS = 128
_AGENT_S = 600  # to import torch, perhaps from a cold network disk


def work_unless_first() -> None:
    """Under the user's torchrun or srun, only rank 0 returns. The others serve it, and exit when it does."""
    if (place := given_place()) is not None and place.rank > 0:
        raise SystemExit(run_worker(given_guard(math.inf)))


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
    agent, folder = Agent.take(), tempfile.mkdtemp(prefix="ggufrun-")
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.callback(agent.end)
        guard = Guard(Place(0, size, 0, size), agent.meeting, _AGENT_S, {}, attached=True)
        stack.callback(guard.finish, 0)
        agent.launch(size - 1, folder)
        told = f"{guard.name()} has lost torchrun's agent, process {agent.process.pid}: it was killed or is frozen."
        guard.watch(agent.process, lambda: guard.fail(1, told))
        _wait_for_workers(guard, agent.process)
        yield World.join(guard, folder)


def _wait_for_workers(guard: Guard, agent: subprocess.Popen[bytes]) -> None:
    patience_s = _AGENT_S
    while not guard.arrived(0.2):
        if agent.poll() is not None:
            limit_s = END_S
        else:
            limit_s = SAME_HOST_S if psutil.Process(agent.pid).children() else _AGENT_S
        if limit_s != patience_s:  # it rises again after a child that an import ran
            guard.set_patience(patience_s := limit_s)

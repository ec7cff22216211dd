"""Ranks started one by one, as a user's own launcher would, so that each can have its own command and folder."""

import secrets
import socket
import subprocess
from contextlib import contextmanager, suppress
from os import environ
from time import monotonic, sleep

import psutil

from tests.running import Finished

HOST = socket.gethostname()


def rank_environments(size):
    job = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "localhost", "MASTER_PORT": 0}
    job["TORCHELASTIC_RUN_ID"] = secrets.token_hex(8)
    ranks = [{**job, "RANK": rank, "LOCAL_RANK": rank} for rank in range(size)]
    return [environ | {key: str(value) for key, value in rank.items()} for rank in ranks]


@contextmanager
def started(commands, folders=None, environments=None):
    """Each is the leader of a process group, as a shell's job is."""
    environments = environments or rank_environments(len(commands))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [
        psutil.Popen(list(map(str, command)), cwd=folder, env=env, process_group=0, **pipes)
        for command, folder, env in zip(commands, folders or [None] * len(commands), environments, strict=False)
    ]
    try:
        yield ranks
    finally:
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                for process in (*rank.children(recursive=True), rank):
                    process.kill()


def finish(ranks, within_s=300):
    """Returns once every process that any of them started has closed its standard error."""
    deadline, done = monotonic() + within_s, []
    for rank in ranks:
        out, err = rank.communicate(timeout=deadline - monotonic())
        done.append(Finished(rank.returncode, out, err))
    return done


def errors(done):
    text = "".join(each.err for each in done)
    assert "Traceback" not in text, text
    return [line.removeprefix("ggufrun: error: ") for line in text.splitlines() if line.startswith("ggufrun: error:")]


def until(condition, within_s=300):
    deadline = monotonic() + within_s
    while not (value := condition()):
        assert monotonic() < deadline
        sleep(0.05)
    return value

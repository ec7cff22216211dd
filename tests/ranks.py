"""For tests of a job's processes: ranks started one by one, each with its own command and folder, and a batch."""

import json
import random
import secrets
import socket
import subprocess
from contextlib import contextmanager, suppress
from os import environ
from time import monotonic, sleep

import psutil

from launcher import Engine
from tests.running import Finished, write_rows

HOST = socket.gethostname()


class Batch:
    """Rows that finish out of order, and the tokens that a single rank gives for them."""

    def __init__(self, zoo, folder, rows):
        pick, model = random.Random(0), zoo.get("llama").path
        prompts = [{"prompt_ids": pick.choices(range(3, 290), k=pick.randint(1, 30))} for _ in range(20)]
        with Engine(model, threads=1, dtype="float32") as engine:
            answers = [row["token_ids"] for row in engine.generate(prompts, max_tokens=8, stop=["e"])]
        self._expected = [(f"row {n}", answers[n % 20]) for n in range(rows)]
        source = write_rows(folder / "it's, $HOME.jsonl", [{"id": f"row {n}", **prompts[n % 20]} for n in range(rows)])
        self.output = folder / "out *.jsonl"
        self.arguments = [f"model={model}", f"input={source}", f"output={self.output}", "threads=1", "dtype=float32"]
        self.arguments += ["sampling.max_tokens=8", "sampling.stop=e", "engine.max_seqs=4"]

    def written(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    def assert_complete(self):
        rows = map(json.loads, self.output.read_bytes().splitlines())
        assert [(row["id"], row["token_ids"]) for row in rows] == self._expected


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

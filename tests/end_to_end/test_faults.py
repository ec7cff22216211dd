"""A seeded signal to a random rank at a random moment of a batch, and then the same batch on another mapping.

FAULT_ROUNDS=50 pytest -n 4 -m slow tests/end_to_end/test_faults.py
"""

import os
import random
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.marks import slow
from tests.ranks import HOST, Batch, errors, finish, started, until
from tests.running import GGUFRUN

MAPPINGS = [{"pp_size": 2}, {"tp_size": 2}, {"dp_size": 2}, {"pp_size": 3}, {"pp_size": 2, "tp_size": 2}]


def process_of(job, rank):
    """Once its sentry has started."""
    with suppress(psutil.NoSuchProcess):
        for process in (job, *job.children(recursive=True)):
            # torchrun numbers the workers from 0.
            number = int(process.environ().get("RANK", -1)) + 1 if "worker" in process.cmdline() else None
            sentries = [child for child in process.children() if "parallel.watchdog" in child.cmdline()]
            if sentries and rank == (0 if process is job else number):
                return process
    return None


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, int(os.environ.get("FAULT_ROUNDS", 3))))])
def test_a_lost_rank_ends_the_job_and_the_next_run_loses_no_row(zoo, tmp_path, ggufrun, seed):
    pick, batch = random.Random(seed), Batch(zoo, tmp_path, rows=600)
    mapping = pick.choice(MAPPINGS[: 3 + seed // 3])  # the first rounds are the cheapest
    size = mapping.get("pp_size", 1) * mapping.get("tp_size", 1) * mapping.get("dp_size", 1)
    rank, number = pick.randrange(size), (signal.SIGKILL, signal.SIGSTOP)[seed % 2]
    rows_first = 0 if seed % 5 == 2 else pick.randrange(1, 200)  # none is in the middle of starting

    command = [*GGUFRUN, *batch.arguments, *(f"mapping.{key}={value}" for key, value in mapping.items())]
    with started([command], environments=[os.environ | {"TMPDIR": str(tmp_path)}]) as [job]:
        victim = until(lambda: process_of(job, rank))
        until(lambda: batch.written() >= rows_first)
        time.sleep(pick.uniform(0, 0.05 if rows_first else 2))
        processes = [job, *job.children(recursive=True)]
        victim.send_signal(number)
        [done] = finish([job], within_s=30)
    [told] = errors([done])
    causes = [("was killed", "is frozen")[seed % 2], *([] if rows_first else ["did not join"])]
    assert done.status and told.startswith(tuple(f"Rank {rank} on {HOST} {cause}" for cause in causes)), done
    until(lambda: not any(map(is_alive, processes)), within_s=5)
    assert not list(tmp_path.glob("ggufrun-*"))

    kept = batch.output.read_bytes().rpartition(b"\n")[0] if rows_first else b""
    assert ggufrun(*batch.arguments).status == 0
    assert batch.output.read_bytes().startswith(kept)
    batch.assert_complete()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

"""The processes behind a local world: torchrun's agent, and under it ranks 1 and up.

agent PID          read [COUNT, FOLDER] from rank 0, PID, and run COUNT workers until it closes standard input
worker FOLDER    one of them
"""

import json
import logging
import math
import os
import shutil
import sys
import threading
import time
from contextlib import suppress

import psutil

from parallel.launch.imports import importing_torch
from parallel.place import Place, given_place
from parallel.watchdog.guard import Guard
from parallel.watchdog.wire import Meeting

_YEAR_S = 365 * 24 * 3600


def agent(rank_0: str) -> int:
    with importing_torch():
        from torch.distributed import run as torchrun
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if not (order := sys.stdin.readline()):
        return 0
    count, folder = json.loads(order)
    logging.disable()  # torchrun's account of a failure is pages long, and numbers the ranks from 0
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    threading.Thread(target=_end_with_rank_0, daemon=True).start()
    options = ["--nnodes=1", f"--nproc-per-node={count}", "--local-addr=127.0.0.1", f"--log-dir={folder}/logs"]
    # A file and not a TCP store, which would listen on every interface.
    options += ["--rdzv-backend=c10d", f"--rdzv-endpoint={folder}/agent"]
    # By default it appends to that file every 5 seconds, and ends the ranks once the disk is full.
    options += [f"--rdzv-conf=store_type=file,keep_alive_interval={_YEAR_S}"]
    with suppress(ChildFailedError):
        torchrun.run(torchrun.parse_args([*options, "-m", "parallel.launch.local_ranks", "worker", folder]))
    if os.getppid() != int(rank_0):  # which was killed
        shutil.rmtree(folder, ignore_errors=True)
    return 0


def _end_with_rank_0() -> None:
    os.read(0, 1)  # returns when rank 0 closes the pipe, or is killed
    while True:
        time.sleep(1)  # most go by themselves, but not one that is still starting, or is stopped
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()


def worker(folder: str) -> int:
    given = given_place()
    assert given is not None
    rank, size = given.rank + 1, given.size + 1
    guard = Guard(Place(rank, size, rank, size), Meeting(os.environ["GGUFRUN_MEETING"]), math.inf, {}, attached=True)

    with importing_torch():
        from parallel.worker.process import run_worker  # and with it torch, under the watchdog's eye

    return run_worker(guard, folder=folder)


if __name__ == "__main__":
    sys.exit(agent(*sys.argv[2:]) if sys.argv[1] == "agent" else worker(*sys.argv[2:]))

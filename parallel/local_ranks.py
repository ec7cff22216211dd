"""The processes behind a local world: torchrun's agent, and under it ranks 1 and up.

agent MEETING COUNT    start COUNT followers through torchrun, until standard input closes
follower MEETING       one of them
"""

import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import torch.distributed as dist


def agent(meeting: str, count: str) -> int:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    def end_with_rank_0() -> None:
        os.read(0, 1)  # returns when rank 0 closes the pipe, or is killed
        time.sleep(1)  # for torchrun to notice a follower that died first, and for the others to go by themselves
        os.kill(os.getpid(), signal.SIGTERM)

    logging.disable()  # torchrun's account of a failure is pages long, and numbers the ranks from 0
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    options = [f"--nproc-per-node={count}", "--local-addr=127.0.0.1", f"--log-dir={meeting}.logs"]
    options += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={meeting}.agent"]
    threading.Thread(target=end_with_rank_0, daemon=True).start()
    try:
        with suppress(SignalException):
            torchrun.run(torchrun.parse_args([*options, "-m", "parallel.local_ranks", "follower", meeting]))
    except ChildFailedError as error:
        for index, failure in error.failures.items():
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
                print(f"Rank {index + 1} was ended by {failure.signal_name()}.", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return 0


def follower(meeting: str) -> int:
    from parallel.follower import Follower
    from parallel.place import Place, given_place
    from parallel.world import World

    given = given_place()
    assert given is not None
    rank, size = given.rank + 1, given.size + 1
    store = dist.FileStore(meeting, -1)
    store.add("arrived", 1)
    return Follower(World.join(Place(rank, size, rank, size), store)).serve()


if __name__ == "__main__":
    sys.exit(agent(*sys.argv[2:]) if sys.argv[1] == "agent" else follower(*sys.argv[2:]))

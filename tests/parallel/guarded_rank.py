"""A rank with a real watchdog and no torch. Rank 0 ends the job when its input closes."""

import ctypes
import os
import select
import socket
import sys
import threading

from models.errors import RankLost, UserError
from parallel.watchdog import given
from parallel.watchdog.guard import Guard

if "HOST" in os.environ:
    socket.gethostname = lambda: os.environ["HOST"]
if "RELEASE" in os.environ:
    given.release = lambda _: os.environ["RELEASE"]

Guard.owns_process = True
guard = given.given_guard()
try:
    guard.arrived()
    print(guard.place.rank, *guard.place.hosts, flush=True)
    if guard.place.rank:
        ctypes.PyDLL(None).sleep(int(os.environ.get("HOLD_THE_GIL_S", 0)))
        guard.leave_signals_to_rank_0()
        threading.Event().wait()
    with guard.waiting():
        while not select.select([sys.stdin], [], [], 0.2)[0]:
            pass
except (RankLost, UserError) as error:
    if guard.place.rank == 0:
        print(f"ggufrun: error: {error}", file=sys.stderr)
guard.finish(0)
sys.exit(guard.status)

"""Real sentries with their real time limits. The scenes are nearly all waiting, so they play side by side."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from parallel.watchdog.sentry import SILENT_S
from parallel.watchdog.wire import Meeting
from tests.ranks import HOST, errors, finish, rank_environments, started

RANK = [sys.executable, Path(__file__).with_name("guarded_rank.py")]
ROOT = {"PYTHONPATH": str(Path(__file__).parents[2])}
LONG_S = SILENT_S + 3


@contextmanager
def job(*changes, size=None, environments=None):
    environments = environments or rank_environments(size or len(changes))
    environments = [env | ROOT | change for env, change in zip(environments, changes, strict=False)]
    with started([RANK] * len(changes), environments=environments) as ranks:
        yield ranks


def roll(ranks):
    return [rank.stdout.readline().split() for rank in ranks]


def ends_with(ranks, message):
    assert not psutil.wait_procs(ranks, 30)[1]
    [told] = errors(finish(ranks))
    assert told.startswith(message), told


def carries_on(ranks):
    time.sleep(2)
    done = finish(ranks)
    assert [(each.status, each.err) for each in done] == [(0, "")] * len(ranks)


def a_frozen_worker_is_named_by_its_new_number_and_killed():
    with job({"HOST": "a"}, {"HOST": "b"}, {"HOST": "a"}) as ranks:
        assert roll(ranks) == [[rank, "a", "a", "b"] for rank in "021"]
        ranks[1].suspend()
        ends_with(ranks, "Rank 2 on b is frozen")


def a_frozen_rank_0_is_killed():
    with job({}, {}) as ranks:
        roll(ranks)
        ranks[0].suspend()
        ends_with(ranks, f"Rank 0 on {HOST} is frozen")


def a_frozen_sentry_is_not_left_behind():
    with job({}, {}) as ranks:
        roll(ranks)
        ranks[1].children()[0].suspend()
        ends_with(ranks, f"Rank 1 on {HOST} is ")


def rank_0_vanishes_with_its_sentry():
    with job({}, {}, {}) as ranks:
        roll(ranks)
        for process in (*ranks[0].children(), ranks[0]):
            process.suspend()
        os.killpg(ranks[0].pid, signal.SIGKILL)
        ends_with(ranks, f"Rank 0 on {HOST} is gone")


def a_host_falls_silent():
    with job({}, {"HOST": "b"}) as ranks:
        roll(ranks)
        os.killpg(ranks[1].pid, signal.SIGSTOP)
        ranks[0].wait(30)
        os.killpg(ranks[1].pid, signal.SIGCONT)
        ends_with(ranks, "Rank 1 on b is cut off")


def a_rank_never_starts():
    with job({}, size=2) as ranks:
        ranks[0].wait(120)
        ends_with(ranks, f"Rank 1 on {HOST} did not join")


def versions_differ():
    with job({}, {"HOST": "b", "RELEASE": "0.0.1"}) as ranks:
        ranks[0].wait(120)
        ends_with(ranks, "Rank 1 on b has ggufrun 0.0.1")


def a_rank_that_holds_the_gil_and_gets_signals_is_no_fault_nor_is_a_taken_port():
    environments = rank_environments(2)
    meeting = Meeting(f"0 {environments[0]['TORCHELASTIC_RUN_ID']} ")
    with meeting.listen(meeting.ports[0]), job({}, {"HOLD_THE_GIL_S": str(LONG_S)}, environments=environments) as ranks:
        roll(ranks)
        time.sleep(LONG_S + 3)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            os.killpg(ranks[1].pid, number)
        carries_on(ranks)


def ctrl_z_is_no_fault():
    with job({}, {}) as ranks:
        roll(ranks)
        os.killpg(ranks[0].pid, signal.SIGTSTP)
        time.sleep(LONG_S)
        assert ranks[0].status() == psutil.STATUS_STOPPED
        os.killpg(ranks[0].pid, signal.SIGCONT)
        carries_on(ranks)


def suspending_the_whole_job_is_no_fault():
    with job({}, {}) as ranks:
        roll(ranks)
        for number, pause_s in ((signal.SIGSTOP, LONG_S), (signal.SIGCONT, 0)):
            for rank in ranks:
                os.killpg(rank.pid, number)
            time.sleep(pause_s)
        carries_on(ranks)


@pytest.mark.slow
def test_what_is_a_fault_and_what_is_not():
    scenes = [
        a_frozen_worker_is_named_by_its_new_number_and_killed,
        a_frozen_rank_0_is_killed,
        a_frozen_sentry_is_not_left_behind,
        rank_0_vanishes_with_its_sentry,
        a_host_falls_silent,
        a_rank_never_starts,
        versions_differ,
        a_rank_that_holds_the_gil_and_gets_signals_is_no_fault_nor_is_a_taken_port,
        ctrl_z_is_no_fault,
        suspending_the_whole_job_is_no_fault,
    ]
    with ThreadPoolExecutor(len(scenes)) as pool:
        for played in [pool.submit(scene) for scene in scenes]:
            played.result()

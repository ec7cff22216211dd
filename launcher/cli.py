"""The program's entry: logging, the exit status, and whether this process is rank 0 or only a worker."""

# ruff: noqa: E402
from launcher import preemption

preemption.listen()  # before the other imports, which can take seconds on a network disk

import importlib
import io
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, NoReturn

from launcher.config import JobFailed, compose_all, for_each_job
from launcher.ending import handling_signals, requeue
from launcher.settings import Config, Form, flatten, keys_of
from models.errors import RankLost, UserError, is_out_of_memory, out_of_memory
from parallel.launch.agent import Agent
from parallel.launch.imports import importing_torch
from parallel.place import given_place
from parallel.watchdog.alarm import on_rank_lost
from parallel.watchdog.given import given_guard
from parallel.watchdog.guard import Guard
from parallel.watchdog.sentry import name

RunTask = Callable[[Config], int]  # returns the exit status

_WITHOUT_RANKS = ("tokenize", "plan", "convert")


def main() -> NoReturn:
    sys.exit(_program(lambda run_task: for_each_job(run_task, _submitted), compose_all)[0])


def _submitted(config: Config) -> None:
    """One job of a sweep, in each of the tasks that submitit has started for it."""
    status, message = _program(lambda run_task: run_task(config), lambda: [config])
    if status == os.EX_TEMPFAIL:
        sys.exit(status)  # with no result, for which the sweep goes on waiting
    if status:
        raise JobFailed(status, message)


def _program(run: Callable[[RunTask], int], own_configs: Callable[[], list[Config]]) -> tuple[int, str | None]:
    """Runs rank 0's tasks or another rank's worker. Returns the exit status, and the error that it has printed."""
    preemption.listen()  # again, since submitit puts in a handler of its own
    _set_up_output()
    lost: list[str] = []
    guard, message = None, None
    Guard.owns_process = True
    try:
        with on_rank_lost(lost.append):
            try:
                if (place := given_place()) is not None and place.size > 1:
                    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or each rank warns where there is no DNS
                    guard = given_guard()
                    if place.rank > 0:
                        return _run_worker(guard, own_configs), None
                with handling_signals():
                    status = run(_Tasks())
            except preemption.Preempted:
                status = requeue()
            except (UserError, RankLost) as error:
                status, message = 2 if isinstance(error, UserError) else 1, str(error)
            except JobFailed as error:
                status, message = error.status, str(error)
            except BrokenPipeError:  # as after `| head`
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                status = 128 + signal.SIGPIPE
            except KeyboardInterrupt:
                status = 128 + signal.SIGINT
            except SystemExit as stop:  # one of Hydra's flags, or SIGTERM
                status = int(stop.code or 0)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                status, message = 1, out_of_memory(name(0, socket.gethostname()))
            status, message = _conclude(status, message, lost, guard)
    finally:
        Guard.owns_process = False
        if guard is not None:
            guard.finish(1)  # after a traceback; otherwise it is finished already
    return status, message


def _conclude(status: int, message: str | None, lost: list[str], guard: Guard | None) -> tuple[int, str | None]:
    """Prints the error before the other ranks exit and Slurm reacts. A lost rank outranks the errors that followed."""
    if guard is not None:
        for number in (signal.SIGTERM, signal.SIGINT):  # torchrun sends one when the first rank exits with an error
            signal.signal(number, signal.SIG_IGN)
    if lost:
        status, message = 2 if status == 2 else 1, lost[0]
    if message:
        print(f"ggufrun: error: {message}", file=sys.stderr, flush=True)
    if guard is not None:
        guard.finish(status)
        if lost and not message:
            return _conclude(status, None, lost, None)
    return status, message


def _set_up_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    handler = logging.StreamHandler()
    for package in ("launcher", "parallel", "models"):
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [handler], False


def _run_worker(guard: Guard, own_configs: Callable[[], list[Config]]) -> int:
    logging.getLogger("launcher").setLevel(logging.ERROR)  # rank 0 gives the same warnings
    guard.leave_signals_to_rank_0()
    try:
        settings: list[dict[str, Any]] | str = list(map(_compared, own_configs()))
    except UserError as error:  # told only if rank 0 has not met the same
        settings = str(error)

    with importing_torch():
        from parallel.worker.process import run_worker

    return run_worker(guard, settings)


def _compared(config: Config) -> dict[str, Any]:
    """The keys on which all ranks must agree. Only rank 0 writes files, and their names may hold the time."""
    return {key: value for key, value in flatten(asdict(config)).items() if key not in keys_of(Form.OUTPUT)}


class _Tasks:
    """Runs one job after another, each once the ranks agree on its config."""

    number = 0

    def __call__(self, config: Config) -> int:
        if (place := given_place()) is not None and place.size > 1:
            with importing_torch():
                from parallel.comm.calls import Call
                from parallel.launch.ranks import given_world
                from parallel.worker.process import WorkerProcess

            given_world().ask(Call.of(WorkerProcess.compare, self.number, _compared(config)), lambda: None)
            self.number += 1
        return _run_task(config)


def _run_task(config: Config) -> int:
    starts_ranks = given_place() is None and config.task not in _WITHOUT_RANKS and config.mapping.fewest_ranks > 1
    with Agent.ahead() if starts_ranks else nullcontext():
        # Imported late, so that --help and task=tokenize do not wait for torch.
        with importing_torch():
            task = importlib.import_module(f"launcher.tasks.{config.task}")
        status: int = task.run(config)
    return status

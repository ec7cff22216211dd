"""Where this process stands among the ranks."""

import os
import re
from dataclasses import dataclass

import psutil

from models.errors import UserError

_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm numbers its batch, extern and interactive steps from here


@dataclass(frozen=True)
class Place:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    hosts: tuple[str, ...] = ()  # of every rank, once they have met. A host's ranks are neighbours.
    by_srun: bool = False  # which may show each task only its own GPUs
    cores: int | None = None  # that are this rank's alone
    # Its index among the host's ranks that may use the same cores, and their number, once they have met.
    among_sharers: tuple[int, int] | None = None


def given_place() -> Place | None:
    """What torchrun or srun says, or None if neither started this process as a rank."""
    env = os.environ
    try:
        if _by_torchrun():
            if env["WORLD_SIZE"] != "1" and not {"MASTER_ADDR", "MASTER_PORT"} <= env.keys():
                raise UserError(
                    "RANK and WORLD_SIZE are set, but not MASTER_ADDR and MASTER_PORT. Use torchrun, or unset them."
                )
            rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
            return Place(rank, size, int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1)))
        if _by_srun():
            rank, size = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
            local_size = _expand(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])]
            cores = int(env.get("SLURM_CPUS_PER_TASK", 0)) or None
            return Place(rank, size, int(env["SLURM_LOCALID"]), local_size, by_srun=True, cores=cores)
    except (ValueError, LookupError) as error:
        names = "RANK, WORLD_SIZE and their LOCAL_ forms" if _by_torchrun() else "The SLURM_ variables of a step"
        raise UserError(f"{names} must be numbers ({error}). Unset them.") from error
    return None


def slurm_job() -> str | None:
    env = os.environ
    if "SLURM_ARRAY_TASK_ID" in env:  # the plain id of an array's last job names the whole array
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env.get("SLURM_JOB_ID")


def _by_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE"} <= os.environ.keys()


def _by_srun() -> bool:
    """A lone task, or the shell of `srun --pty`, starts its own ranks as it would anywhere else."""
    env = os.environ
    in_step = 0 <= int(env.get("SLURM_STEP_ID", _SPECIAL_STEPS)) < _SPECIAL_STEPS
    return in_step and int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _from_interactive_shell()


def _from_interactive_shell() -> bool:
    """`srun --pty` gives task 0 a terminal, and a shell on a terminal gives each command its own process group.

    An srun from that shell inherits the variable, and a command under nohup has no terminal, so neither tells.
    """
    env = os.environ
    if "SLURM_PTY_PORT" not in env or env["SLURM_PROCID"] != "0":
        return False
    try:
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        return task.terminal() is not None and os.getpgid(task.pid) != os.getpgrp()
    except (KeyError, OSError, psutil.Error):  # the task is not this process, nor one that it can see
        return True


def _expand(counts: str) -> list[int]:
    """`2(x3),1` is 2, 2, 2, 1."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts) for _ in range(int(times or 1))]

"""The watchdog of a rank that torchrun or srun started. It is up before torch is imported, which can take minutes."""

import hashlib
import os
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from parallel.place import Place, given_place
from parallel.watchdog.guard import ROOT, Guard
from parallel.watchdog.wire import Meeting

# How long after one rank the next may start.
SAME_HOST_S = 20
_ACROSS_HOSTS_S = 600


def given_guard(patience_s: float | None = None) -> Guard:
    place = given_place()
    assert place is not None
    meeting = given_meeting(place)
    patience_s = patience_s or (SAME_HOST_S if meeting.master is None else _ACROSS_HOSTS_S)
    versions = {"ggufrun": f"{release('ggufrun')} (sources {_sources(ROOT)})", "torch": release("torch")}
    return Guard(place, meeting, patience_s, versions)


def given_meeting(place: Place) -> Meeting:
    env = os.environ
    if place.by_srun:
        names = "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"
        master = env.get("MASTER_ADDR") or _first_host(env.get("SLURM_STEP_NODELIST", ""))
    else:
        names = "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"
        master = env["MASTER_ADDR"]
    one_host = place.local_size == place.size or (not place.by_srun and master in ("127.0.0.1", "::1", "localhost"))
    return Meeting(" ".join(env.get(name, "") for name in names), None if one_host else master)


def _first_host(nodes: str) -> str:
    """The first host of a Slurm node list: rack1n07 of `rack[1-2]n[07,09-12],other`. Containers may lack scontrol."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def release(package: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package).split("+")[0]
    return "not installed"


def _sources(root: Path) -> str:
    """Two checkouts share a version number, whatever they hold."""
    files = sorted(file for package in ("launcher", "parallel", "models") for file in (root / package).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.is_file())).hexdigest()[:8]

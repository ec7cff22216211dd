"""The watchdog of a rank that torchrun or srun started. It is up before torch is imported, which can take minutes."""

import hashlib
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from parallel.starting.place import given_meeting, given_place
from parallel.watchdog.guard import ROOT, Guard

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


def release(package: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package).split("+")[0]
    return "not installed"


def _sources(root: Path) -> str:
    """Two checkouts share a version number, whatever they hold."""
    files = sorted(file for package in ("launcher", "parallel", "models") for file in (root / package).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.is_file())).hexdigest()[:8]

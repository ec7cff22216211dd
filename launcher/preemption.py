"""A warning that the job's time is running out: a task stops at its next clean point, and Slurm runs it again."""

_requested = False


class Preempted(Exception):
    """Raised at a point from which the same command can carry on."""


def request(*_: object) -> None:
    global _requested
    _requested = True


def requested() -> bool:
    return _requested


def check() -> None:
    """Call wherever all that is finished is on disk."""
    if _requested:
        raise Preempted
